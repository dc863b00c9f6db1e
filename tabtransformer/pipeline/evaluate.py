"""`evaluate`: a model's scores on a file of labeled rows."""

import json
import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from tabtransformer.cluster import process
from tabtransformer.data.schema import Table
from tabtransformer.data.sources import Files
from tabtransformer.data.values import written_text
from tabtransformer.errors import UserError, listing
from tabtransformer.evaluation.metrics import Estimate, Flags, Predictions, metrics_of
from tabtransformer.labels.classes import spelled_as
from tabtransformer.labels.cut_offs import Events, are_stated, fixed_cut_off, related_to
from tabtransformer.labels.files import LabelFiles
from tabtransformer.labels.held_out import held_out, split_by_of
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.reading import LabelReader
from tabtransformer.labels.target import Target
from tabtransformer.pipeline.predict import needed_relations, scan_related
from tabtransformer.related import AS_OF, Relations
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.related import doubts
from tabtransformer.scoring.streaming import BatchCounts, DriftWatch

log = logging.getLogger(__name__)

MOST_SLICES = 50


@dataclass(frozen=True)
class Slice:
    """A model's scores on all rows, or on the rows with one value of a column."""

    value: str | None
    rows: int
    positives: int | None  # of over two classes, the rarest one's rows
    scores: dict[str, Estimate]  # by metric; rows of one class have no AUC
    expected: float | None  # the positives, by the model's probabilities
    flags: Flags | None


def evaluate(
    model: Model,
    source: Files,
    label: str | None,
    by: str | None,
    group: Sequence[str],
    related: Mapping[str, Files] = {},
    as_of: str | None = None,
) -> list[Slice]:
    """Return all rows' scores, then those of each value of the column `by`."""
    target, relabel = model.target, json.loads(model.lineage.get("relabel", "{}"))
    relations = needed_relations(model.vocabulary, related, as_of)
    with tempfile.TemporaryDirectory(prefix="tt-evaluate-") as copies:
        files = LabelFiles.find(source, label or target.name, copies)
        tables, events = scan_related(relations, related, copies), None
        if relations:
            events = Events(lambda: tables, as_of or relations.as_of_column, f"{copies}/related")
        classes = list(map(str, target.classes)) or None
        reader = LabelReader(label or target.name, relabel, classes=classes, events=events)
        labeled = _answered(reader.read(files), target)
        if relations:
            _check_events(labeled, relations, tables)
        if as_of and fixed_cut_off(as_of) and (count := int((~are_stated(labeled)).sum())):
            log.warning(
                "%s label(s) state no cut-off, and get %s. If they were given for an earlier one, "
                "the events since then give them away: give that one.",
                f"{count:,}",
                as_of,
            )
        labeled = _new_to(model, labeled)
        labeled.require(group, "given to --group")
        labeled.require([by] if by else [], "given to --by")
        (values,) = labeled.cells([by], written_text) if by else (None,)
        if values is not None and (count := values.n_unique()) > MOST_SLICES:
            raise UserError(f"--by takes at most {MOST_SLICES} values, but {by!r} has {count:,}.")
        if remark := target.remark_on(labeled.labels, source.name):
            log.warning("%s", remark)
        units = split_by_of(labeled, group or model.fitted.group, None).units(len(labeled))
        rows = Predictions(labeled.labels, _predicted(model, labeled), units)
    slices = [_slice(model, None, rows)]
    if values is not None:
        values = values.fill_null("(empty)")
        numbers = (distinct := values.unique().sort()).cast(pl.Float64, strict=False)
        for value in distinct.gather(numbers.fill_null(np.inf).to_numpy().argsort(kind="stable")):
            slices.append(_slice(model, value, rows.take((values == value).to_numpy())))
    return slices


def _answered(table: LabeledTable, target: Target) -> LabeledTable:
    if not table.is_answered.any():
        raise UserError(f"{table.source} has no row with a value in {table.label!r}.")
    table, at = spelled_as(table, target.classes) if target.classes else (table, None)
    if at is not None:
        raise UserError(
            f"In {table.lines.describe(at)}, {table.label!r} is {table.answers[at]!r}, but the "
            f"model has only the classes {listing(target.classes)}. Correct or empty that cell."
        )
    return table.answered(target)


def _check_events(table: LabeledTable, relations: Relations, tables: Mapping[str, Table]) -> None:
    """Refuse a label with no cut-off, and warn of events that look incomplete."""
    if relations.is_any_timed and len(at := table.cut_offs.is_null().arg_true()):
        raise UserError(
            f"The label in {table.lines.describe(at[0])} has no cut-off, and later events "
            f"would give it away. Give --as-of, or a column {AS_OF} beside the label."
        )
    for doubt in doubts(
        {AS_OF: table.cut_offs}, related_to(table, relations), relations, tables, None
    ):
        log.warning("%s", doubt)


def _new_to(model: Model, table: LabeledTable) -> LabeledTable:
    fitted = model.fitted
    table.require(fitted.group, "the model's data.group, by which its own rows are left out")
    table.require(
        [fitted.time] if fitted.time else [], "the model's data.time, to score later rows"
    )
    rows, why_none = held_out(table, fitted, model.vocabulary)
    if why_none:
        raise UserError(f"{why_none} Give other rows.")
    return rows


def _predicted(model: Model, table: LabeledTable) -> np.ndarray:
    vocabulary, places, parts = model.vocabulary, [], []
    watch, ids = DriftWatch(model), table.encode(vocabulary).ids
    with process.progress("Scoring rows", len(table), log_seconds=10) as show:
        for at, batch in table.feature_batches(vocabulary):
            file = table.lines.tables[table.lines.numbers[at[0]]].file_of(table.lines.rows[at[0]])
            watch.add(BatchCounts.of(model, file, batch, ids[at]))
            places.append(at)
            parts.append(model.predict_encoded(ids[at]))
            show(sum(map(len, parts)))
    for warning in watch.warnings(table.source):
        log.warning("%s", warning)
    return np.concatenate(parts)[np.concatenate(places).argsort()]


def _slice(model: Model, value: str | None, rows: Predictions) -> Slice:
    target, count = model.target, len(rows.labels)
    is_varied = len(np.unique(rows.labels)) > 1
    scores = {
        metric.key: rows.estimate(metric.key)
        for metric in metrics_of(target.task, model.only_ranks)
        if len(np.unique(rows.units)) > 1 and (is_varied or metric.key != "auc")
    }
    positives = target.positives_among(rows.labels)
    if target.positive is None or model.only_ranks:
        return Slice(value, count, positives, scores, None, None)
    flags = Flags.at(model.threshold, rows, target.positive)
    expected = float(rows.predicted[:, target.positive].sum())
    return Slice(value, count, positives, scores, expected, flags)
