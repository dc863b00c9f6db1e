"""`tabtransformer init`: a pipeline file for a user's table."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from tabtransformer import storage
from tabtransformer.config import Budget, Data, Finetune
from tabtransformer.errors import UserError
from tabtransformer.finetuning.labels import Labels
from tabtransformer.settings import VocabularySettings
from tabtransformer.table.builder import Builder
from tabtransformer.table.schema import scan
from tabtransformer.table.vocabulary import Vocabulary

_HEADING = "# Paths are relative to this file. Check the column roles: they were inferred.\n"


def write_pipeline(
    data: str, label: str, unlabeled: str | None, output: Path, name: str | None
) -> Vocabulary:
    """Write the file, and return the vocabulary of the sample that its roles came from."""
    if output.exists():
        raise UserError(f"{output} exists already. Name another with --output, or delete it.")
    name = name or re.sub(r"[^A-Za-z0-9_-]+", "-", Path(data).stem).strip("-_")[:100] or "table"
    labels = Labels.read(Data(labeled=(data,), label=label), ())
    labeled, target = labels.labeled.table, labels.target
    table = scan([unlabeled]) if unlabeled else labeled
    absent = [column for column in table.columns if column not in labeled.columns]
    if len(absent) == len(table.columns):
        raise UserError(f"{data} and {unlabeled} have no column name in common.")
    sample = Builder.for_table(table, VocabularySettings(), label, ignore=absent).preview(table)
    sample.left_out.update(dict.fromkeys(absent, "not in the labeled rows"))
    for column in labeled.columns.keys() - table.columns.keys():
        sample.left_out[column] = "not in the unlabeled rows"
    sample.left_out[label] = f"the label, {target.task}"

    def relative(source: str) -> str:
        return source if storage.is_remote(source) else os.path.relpath(source, output.parent)

    section: dict[str, Any] = {
        "unlabeled": relative(unlabeled or data),
        "labeled": relative(data),
        "label": label,
        "task": target.task,
    }
    if target.positive is not None:
        section["positive"] = target.classes[target.positive]
    for role in ("categorical", "numeric"):
        section[role] = [feature.name for feature in sample.features if feature.role == role]
    section["ignore"] = [c for c in sorted(sample.left_out) if c != label and c in table.columns]

    count, least = len(labels.labeled.labels), labels.least_budget
    budgets: list[Budget] = [b for b in Finetune.budgets if least <= int(b) <= count]
    if not budgets or int(budgets[-1]) < count < int(Finetune.budgets[-1]):
        budgets.append("all")
    document = {
        "name": name,
        "workdir": f"runs/{name}",
        "recipe": "default",
        "seed": 0,
        "data": section,
        "finetune": {"budgets": budgets},
        "compute": {"workers": 1, "gpu": False},
    }
    text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
    storage.write(str(output), (_HEADING + text).encode())
    return sample
