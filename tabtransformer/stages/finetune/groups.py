"""Groups that the pipeline does not name: a column in which the labels come in bunches."""

import logging
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from tabtransformer.evaluation.bunching import SCREENED_ROWS, find_bunches
from tabtransformer.evaluation.methods import Methods
from tabtransformer.finetuning.labels import Labels
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.records import OWN_COLUMNS
from tabtransformer.table.names import match
from tabtransformer.table.values import Columns, ValueType, as_series, as_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FoundGroups:
    column: str
    note: str  # for the user

    @classmethod
    def of(cls, labels: Labels, methods: Methods) -> Self | None:
        """Only the labeled rows have a say. Random rows are a sample, whatever the bunches."""
        pipeline, data = labels.pipeline, labels.pipeline.data
        if labels.are_chosen or not pipeline.report.find_groups:
            return None
        at = np.random.RandomState(pipeline.seed).permutation(len(labels.labeled))[:SCREENED_ROWS]
        rows = labels.labeled.take(at)
        skipped = match([rows.label, *OWN_COLUMNS, *data.group, data.time or ""], rows.columns)
        names = [n for n, own in rows.columns.items() if ValueType.NESTED not in own.value_types]
        cells = _cells(rows, [name for name in names if name not in skipped.values()])
        # The likelier ids first: those that hold no fractions.
        ordered = sorted(cells, key=lambda name: cells[name].str.contains(r"\.\d").any())
        columns = {name: cells[name].fill_null("").to_numpy() for name in ordered}
        examples = rows.encode(methods.backbone.vocabulary)
        if not (found := find_bunches(methods, examples, columns, labels.layout.take(at))):
            return None
        return cls(
            found.column,
            f"The labeled rows are bunched in {found.column!r}, so the scores are those on values "
            f"of it that the model was not fitted on. {found.evidence} If new rows will have the "
            "same values, set report.find_groups: false.",
        )

    def groups_of(self, table: LabeledTable) -> np.ndarray:
        return _cells(table, [self.column])[self.column].fill_null("").to_numpy()

    def held_apart(self, labels: Labels) -> Labels:
        """Return them without the test and validation rows of a labeled group."""
        known, kept = pl.Series(self.groups_of(labels.labeled)).unique().implode(), {}
        for name in ("test", "validation"):
            if (part := getattr(labels, name)) and match([self.column], part.columns):
                is_known = pl.Series(self.groups_of(part)).is_in(known).to_numpy()
                rest = part.take(np.flatnonzero(~is_known))
                kept[name] = rest if len(np.unique(rest.labels)) > 1 else None
                if count := len(part) - len(kept[name] or ()):
                    message = "Left %s rows of %s unscored: they share their %s with a fitted row."
                    log.warning(message, f"{count:,}", part.source, self.column)
        return replace(labels, **kept)  # type: ignore[arg-type]


def _cells(table: LabeledTable, names: list[str]) -> dict[str, pl.Series]:
    """Return these columns as text, with a time as its day."""
    columns = table.columns
    spelled = match(names, columns)

    def read(batch: Columns, name: str) -> pl.Series:
        text = as_text(as_series(batch[name]), name)
        is_time = ValueType.TIME in columns[spelled[name]].value_types
        return text.str.head(len("2026-01-31")) if is_time else text

    return dict(zip(names, table.cells(names, read), strict=True))
