"""The product's scores on the tasks."""

import numpy as np
import polars as pl
from sklearn.metrics import average_precision_score

from benchmarks.cleaning.tasks import Fault, Task
from tabtransformer.cleaning.audit import SAMPLE_ROWS, Audit, Findings
from tabtransformer.cleaning.imputation import Imputation
from tabtransformer.data.arrays import frame_columns
from tabtransformer.features.encoding import frame_ids
from tabtransformer.scoring.backbone import Backbone


def filling(backbone: Backbone, task: Task) -> dict[str, float]:
    imputation, filled, held = Imputation(backbone), task.blanked.to_dict(), []
    found = imputation.fill(frame_ids(task.blanked, backbone.vocabulary), imputation.columns)
    for name, own in found.items():
        filled[name] = filled[name].cast(own.values.dtype).clone().scatter(own.rows, own.values)
        if name in task.numbers:
            truth = task.truth[name].gather(own.rows)
            held.append(((own.certainty["low"] <= truth) & (truth <= own.certainty["high"])).mean())
    scores = {name: task.scores(filled[name]) for name in task.numbers}
    return task.judge_filling({**filled, **scores}) | {"coverage": float(np.mean(np.array(held)))}


def audited(backbone: Backbone, rows: pl.DataFrame) -> tuple[np.ndarray, Findings]:
    """Audit rows as the command does. Returns each cell's chance, and the findings."""
    audit, vocabulary = Audit(backbone), backbone.vocabulary
    sample, every = (
        (frame_ids(own, vocabulary), frame_columns(own, vocabulary.columns))
        for own in (rows.sample(min(SAMPLE_ROWS, len(rows)), seed=0), rows)
    )
    findings, chances = audit.findings(*every, audit.survey(*sample)), np.zeros(rows.shape)
    chances[:, [rows.get_column_index(name) for name in audit.columns]] = findings.chances
    return chances, findings


def listing(chances: np.ndarray, is_wrong: np.ndarray) -> dict[str, float]:
    """Score the ranking, and the default list."""
    is_listed = chances > 0.5
    found = (is_listed & is_wrong).sum()
    return {
        "average_precision": float(average_precision_score(is_wrong.ravel(), chances.ravel())),
        "precision": found / max(is_listed.sum(), 1),
        "recall": found / is_wrong.sum(),
    }


def spotting(backbone: Backbone, task: Task, fault: Fault) -> dict[str, float]:
    rows, is_wrong = task.spoiled(fault)
    return listing(audited(backbone, rows)[0], is_wrong)


def listed_share(backbone: Backbone, rows: pl.DataFrame) -> float:
    return float((audited(backbone, rows)[0] > 0.5).mean())


def mending(backbone: Backbone, dirty: pl.DataFrame, clean: pl.DataFrame) -> dict[str, float]:
    """Also score how many of the true errors on the default list get the right value."""
    chances, findings = audited(backbone, dirty)
    is_wrong = np.column_stack([dirty[name].ne_missing(clean[name]) for name in dirty.columns])
    is_found = is_wrong & (chances > 0.5)
    mended = sum(
        own.cast(pl.String).eq(clean[name]).filter(is_found[:, dirty.get_column_index(name)]).sum()
        for name, own in findings.expected.items()
    )
    f1 = 2 * is_found.sum() / ((chances > 0.5).sum() + is_wrong.sum())
    return listing(chances, is_wrong) | {"f1": f1, "mended": mended / is_found.sum()}
