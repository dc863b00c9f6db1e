"""A pipeline's hints: counting the words that they name, and refusing a wrong one early."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import polars as pl
import yaml

from tabtransformer.cluster.session import RaySession
from tabtransformer.data.names import match
from tabtransformer.data.reading import read_sample
from tabtransformer.data.schema import Table
from tabtransformer.data.values import Columns
from tabtransformer.errors import UserError
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.hints import check_columns, hints_of, with_words
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.target import Target
from tabtransformer.pipeline.config import Pipeline, scan_source
from tabtransformer.pipeline.config_data import Data
from tabtransformer.pipeline.related import RelatedStage
from tabtransformer.scoring.backbone import Backbone


def check_hints(
    pipeline: Pipeline, vocabulary: Vocabulary, table: Table, target: Target | None
) -> None:
    """Refuse a hint that a backbone of this table could not take. `target` is the labels' own."""
    given = pipeline.finetune.hints
    vocabulary = with_words(vocabulary, given, lambda name: read_sample(table.sample(), [name]))
    refuse_wrong_hints(pipeline, vocabulary, target)


def refuse_wrong_hints(pipeline: Pipeline, vocabulary: Vocabulary, target: Target | None) -> None:
    """Check the hints against a vocabulary that has their words, and the classes if known."""
    if not (given := pipeline.finetune.hints):
        return
    if target := target or named_target(pipeline.data):
        hints_of(given, vocabulary, target)
    else:
        check_columns(given, vocabulary, pipeline.data.label)


def named_target(data: Data) -> Target | None:
    """Return the target that data.classes gives, with no label read."""
    if not (data.label and data.classes):
        return None
    classes = pl.Series(data.classes)
    if (numbers := classes.cast(pl.Int64, strict=False)).cast(pl.String).equals(classes):
        classes = numbers
    return Target.of_classes(classes, data.label, data.positive)


def hints_example(pipeline: Pipeline, vocabulary: Vocabulary, target: Target | None) -> str:
    """Return the comment that `init` writes under `finetune`: a hint on a number and a category."""
    if pipeline.finetune.hints or pipeline.finetune.kind(pipeline.recipe) != "gp":
        return ""
    found: dict[type, dict[str, Any]] = {}
    for feature in vocabulary.features:
        values = feature.values[:1] if isinstance(feature, Categorical) else []
        hint = {feature.name: {values[0]: "down"} if values else "up"}
        # A line break in a name would end the comment.
        if type(feature) in (Numeric, Categorical) and "".join([*hint, *values]).isprintable():
            with suppress(UserError):
                check_columns(hint, vocabulary, pipeline.data.label)
                found.setdefault(type(feature), hint)
    hints, about = (
        found.get(Numeric, {}) | found.get(Categorical, {}),
        "the positive class likelier",
    )
    if target and target.task == "multiclass":
        names = [name for name in map(str, target.classes) if name.isprintable()]
        hints, about = {names[0]: hints} if names and hints else {}, "the class likelier"
    elif target and target.task == "regression":
        about = "the label larger"
    if not hints:
        return ""
    lines = yaml.safe_dump({"hints": hints}, sort_keys=False, allow_unicode=True, width=10_000)
    note = f"# What you know beforehand: `up` makes {about}. These directions are made up."
    return f"  {note}\n" + "".join(f"  # {line}\n" for line in lines.splitlines())


def unlabeled_table(pipeline: Pipeline, backbone: Backbone) -> Table:
    """Return the unlabeled rows, with the related tables' columns as the backbone has them."""
    with RaySession(pipeline.workdir) as ray:
        return RelatedStage(pipeline).take_relations_of(backbone).build(ray).table


def sample_of(
    pipeline: Pipeline, backbone: Backbone, rows: Table | LabeledTable, column: str
) -> Iterator[Columns]:
    """Yield a column's cells in a sample of the unlabeled rows or, failing that, in `rows`."""
    relations, table = backbone.vocabulary.relations, None
    if relations and column in relations.outputs:
        table = unlabeled_table(pipeline, backbone)
    elif pipeline.data.unlabeled:
        table = scan_source(pipeline, "unlabeled")
    if not (table and match([column], table.columns)):
        table = next(rows.rows.by_table())[0] if isinstance(rows, LabeledTable) else rows
        table.require([column], "named in a hint")
    return read_sample(table.sample(), [column])
