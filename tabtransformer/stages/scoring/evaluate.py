"""`evaluate`: a model's scores on a file of labeled rows."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from tabtransformer.config.schema import Data
from tabtransformer.errors import UserError
from tabtransformer.evaluation.decisions import Flags
from tabtransformer.evaluation.estimates import Estimate, Predictions, Scored
from tabtransformer.evaluation.metrics import metrics_of
from tabtransformer.finetuning.labeled_table import LabeledTable, read_label
from tabtransformer.process import console
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.watch import Sighting, Watch
from tabtransformer.table.files.reading import read_piece
from tabtransformer.table.files.scan import scan
from tabtransformer.table.readers.csv.dialect import Dialect
from tabtransformer.table.schema import Table
from tabtransformer.table.values import written_text

log = logging.getLogger(__name__)

MOST_SLICES = 50


@dataclass(frozen=True)
class Slice:
    """All rows, or those with one value of a column."""

    value: str | None
    rows: int
    positives: int | None  # of over two classes, the rarest one's rows
    scores: dict[str, Estimate]  # by metric; rows of one class have no AUC
    expected: float | None  # the positives, by the model's probabilities
    flags: Flags | None


def evaluate(
    model: Model,
    source: str,
    dialect: Dialect,
    label: str | None,
    by: str | None,
    group: Sequence[str],
) -> list[Slice]:
    """Return all rows' scores, then those of each value of the column `by`."""
    target, data = model.target, Data(group=tuple(group))
    with tempfile.TemporaryDirectory(prefix="tt-evaluate-") as copies:
        table = scan([source], dialect, copies)
        model.vocabulary.check(table)
        table.require(group, "given to --group")
        table.require([by] if by else [], "given to --by")
        labels = read_label(table, label or target.name, data)
        labeled = LabeledTable.of(table, labels, target, (), None)
        (values,) = labeled.cells([by], written_text) if by else (None,)
        if values is not None and (count := values.n_unique()) > MOST_SLICES:
            raise UserError(f"--by takes at most {MOST_SLICES} values, but {by!r} has {count:,}.")
        if labeled.picks.is_chosen.any():
            log.warning("`select` chose rows of %s, so their score is not the table's.", source)
        if remark := target.remark_on(labeled.labels, table.source):
            log.warning("%s", remark)
        units = labeled.layout(data).units(len(labeled.rows))
        rows = Predictions(labeled.labels, _predicted(model, table)[labeled.rows], units)
    slices = [_slice(model, None, rows)]
    if values is not None:
        values = values.fill_null("(empty)")
        numbers = (distinct := values.unique().sort()).cast(pl.Float64, strict=False)
        for value in distinct.gather(numbers.fill_null(np.inf).to_numpy().argsort(kind="stable")):
            slices.append(_slice(model, value, rows.take((values == value).to_numpy())))
    return slices


def _predicted(model: Model, table: Table) -> np.ndarray:
    vocabulary, parts = model.vocabulary, []
    watch = Watch(vocabulary)
    with console.progress("Scoring rows", table.rows, log_seconds=10) as show:
        for piece in table.row_groups:
            for batch in read_piece(piece, vocabulary.columns):
                ids = vocabulary.encode(batch)
                watch.add(Sighting.of(vocabulary, piece.shard.file, batch, ids))
                parts.append(model.predict_encoded(ids))
                show(sum(map(len, parts)))
    for warning in watch.warnings(table.source):
        log.warning("%s", warning)
    return np.concatenate(parts)


def _slice(model: Model, value: str | None, rows: Predictions) -> Slice:
    target, count = model.target, len(rows.labels)
    is_varied = len(np.unique(rows.labels)) > 1
    scores = {
        metric.key: Scored([rows]).estimate(metric.key)
        for metric in metrics_of(target.task)
        if len(np.unique(rows.units)) > 1 and (is_varied or metric.key != "auc")
    }
    positives = target.positives_among(rows.labels)
    if target.positive is None:
        return Slice(value, count, positives, scores, None, None)
    flags = Flags.at(0.5 if model.threshold is None else model.threshold, rows, target.positive)
    expected = float(rows.predicted[:, target.positive].sum())
    return Slice(value, count, positives, scores, expected, flags)
