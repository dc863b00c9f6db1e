"""Groups that the pipeline does not name: a column in which the labels come in bunches."""

import logging
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tabtransformer.evaluation.bunching import SCREENED_ROWS, find_bunches
from tabtransformer.evaluation.methods import Methods
from tabtransformer.finetuning.labels import Labels
from tabtransformer.labels.held_out import held_out, with_bunches
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.records import OWN_COLUMNS
from tabtransformer.scoring.fitted_rows import FittedRows
from tabtransformer.table.names import match
from tabtransformer.table.values import ValueType

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FoundGroups:
    column: str
    note: str  # for the user

    @classmethod
    def of(cls, labels: Labels, methods: Methods) -> Self | None:
        """Only the labeled rows have a say. Random rows are a sample, whatever the bunches."""
        pipeline, data = labels.pipeline, labels.pipeline.data
        is_exposed = labels.test or labels.validation or not labels.are_chosen
        if not (is_exposed and pipeline.report.find_groups):
            return None
        at = np.random.RandomState(pipeline.seed).permutation(len(labels.labeled))[:SCREENED_ROWS]
        rows = labels.labeled.take(at)
        skipped = match([rows.label, *OWN_COLUMNS, *data.group, data.time or ""], rows.columns)
        names = [n for n, own in rows.columns.items() if ValueType.NESTED not in own.value_types]
        names = [name for name in names if name not in skipped.values()]
        cells = dict(zip(names, rows.bunches(names), strict=True))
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
        return table.bunches([self.column])[0].fill_null("").to_numpy()

    def held_apart(self, labels: Labels) -> Labels:
        """Return them without the test and validation rows of a labeled group."""
        fitted, kept = with_bunches(FittedRows(), labels.labeled, self.column), {}
        for name in ("test", "validation"):
            if part := getattr(labels, name):
                rest, why_none = held_out(part, fitted, None)
                kept[name] = rest if len(np.unique(rest.labels)) > 1 else None
                if not kept[name]:
                    log.warning(
                        "%s", why_none or f"Too few rows of {part.source} are left to score."
                    )
        return replace(labels, **kept)  # type: ignore[arg-type]
