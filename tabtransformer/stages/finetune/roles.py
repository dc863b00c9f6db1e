"""Holding a backbone, which has its columns already, to what a pipeline says of them."""

import logging
from collections.abc import Iterable
from dataclasses import replace

from tabtransformer.config.schema import Data, Pipeline
from tabtransformer.config.sources import scan_source
from tabtransformer.errors import UserError, listing, suggestion
from tabtransformer.finetuning.new_columns import builder_of, lacking_in, with_head_columns
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.table.columns.text import Text
from tabtransformer.table.names import match
from tabtransformer.table.schema import Table
from tabtransformer.table.values import as_series, find_mark

log = logging.getLogger(__name__)


def with_roles(backbone: Backbone, data: Data, others: Iterable[str]) -> Backbone:
    """Return it without the ignored columns. Roles that it cannot take get a warning.

    `others` are the columns of the labeled rows.
    """
    vocabulary, columns = backbone.vocabulary, backbone.vocabulary.columns
    if ignored := list(match(data.left_out, columns).values()):
        if set(ignored) == set(columns):
            raise UserError(f"data.ignore leaves none of the columns of {backbone.source}.")
        log.info("The model won't use %s, though the backbone has them.", listing(ignored))
    known = {*columns, *vocabulary.left_out, *others}
    for name in sorted(set(data.ignore) - match(data.ignore, known).keys()):
        if hint := suggestion(name, set(columns) - set(ignored)):  # a slip would let it through
            raise UserError(f"data.ignore lists {name!r}, which is no column here.{hint}")
        log.warning("data.ignore lists %r, which is no column here.", name)
    roles = vocabulary.roles
    for role, names in data.roles.items():
        held = match(names, columns)
        if unlike := [name for name, own in held.items() if role not in (roles[own], Text.role)]:
            log.warning(
                "data.%s lists %s, which %s has in another role. Pretrain again to change it.",
                role,
                listing(unlike),
                backbone.source,
            )
    return replace(backbone, vocabulary=vocabulary.without(ignored))


def with_marks(backbone: Backbone, data: Data, labeled: LabeledTable) -> Backbone:
    """Return it with the marks that meant missing in the pipeline's files, for scoring.

    They are settings of text files. One that the labeled rows still hold, as rows of parquet may,
    is a value to the backbone and to the head alike.
    """
    marks = {*data.csv.of("labeled").null_values, *data.csv.of("unlabeled").null_values}
    names = backbone.vocabulary.columns
    for _, batch in labeled.batches(names) if marks else ():
        for cells in (as_series(batch[name]) for name in names):
            marks = {mark for mark in marks if not find_mark(cells, [mark])}
    vocabulary = replace(backbone.vocabulary, null_values=tuple(sorted(marks)), takes_marks=True)
    return replace(backbone, vocabulary=vocabulary)


def with_new_columns(
    backbone: Backbone, pipeline: Pipeline, rows: Table | LabeledTable
) -> Backbone:
    """Return it with the listed columns that it lacks, for the head.

    They are counted in a sample of the unlabeled rows or, failing that, of the labeled ones.
    """
    listed = lacking_in(backbone, pipeline.data.roles)
    names = [name for own in listed.values() for name in own]
    if not names:
        return backbone
    held = match(names, rows.features if isinstance(rows, LabeledTable) else rows.columns)
    if absent := [name for name in names if name not in held]:
        log.warning(
            "Left out %s, which %s and %s lack.", listing(absent), backbone.source, rows.source
        )
    if not (names := [name for name in names if name not in absent]):
        return backbone
    log.info("The head also takes %s, which the backbone lacks.", listing(names))
    labeled = next(rows.rows.by_table())[0] if isinstance(rows, LabeledTable) else rows
    shards = scan_source(pipeline, "unlabeled") if pipeline.data.unlabeled else labeled
    in_shards = match(names, shards.columns)
    for table, own in ((shards, in_shards.keys()), (labeled, set(names) - in_shards.keys())):
        if own:
            chosen = {role: [name for name in each if name in own] for role, each in listed.items()}
            builder = builder_of(table, pipeline.vocabulary, chosen)
            backbone = with_head_columns(backbone, builder, builder.summarise(table.sample()))
    return backbone
