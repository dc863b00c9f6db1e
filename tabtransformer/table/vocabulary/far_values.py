"""Numbers and times far beyond those that a vocabulary was counted on. They get an end's id.

The range is read off a feature's cuts and counts, which the vocabularies of every release have.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tabtransformer.ids import FIRST_VALUE
from tabtransformer.table.columns.base import Feature
from tabtransformer.table.columns.histogram import LEVELS
from tabtransformer.table.columns.numeric import Numeric
from tabtransformer.table.columns.unknown_codes import CODES
from tabtransformer.table.values import Columns
from tabtransformer.table.vocabulary.vocabulary import Vocabulary

# A value is far if a table of RARITY times the rows would hardly hold one such, and if it lies at
# least LEAST_REACH times as far from the median as the known ones on its side.
RARITY, LEAST_REACH = 100, 1.5
TINY, MOST_EXCESS = 1e-300, 1e12  # they keep ratios finite


@dataclass(frozen=True)
class KnownRange:
    """Each pair is of the lower side and the upper one."""

    feature: Numeric
    middle: float
    middle_id: int
    ends: np.ndarray
    spans: np.ndarray  # from the middle to each end
    fences: np.ndarray  # a value outside them is far

    @classmethod
    @np.errstate(over="ignore")  # a fence may be infinite
    def of(cls, feature: Feature) -> Self | None:
        """A date's calendar parts and a text's directions have none. Nor do two values."""
        if not isinstance(feature, Numeric) or feature.name != feature.column:
            return None
        if len(feature.cuts) < 2:
            return None
        cuts, counts = np.array(feature.cuts), np.array(feature.counts)
        # A cut lies midway between two values, so a level of one value is no further out than this.
        ends = 2 * cuts[[0, -1]] - cuts[[1, -2]]
        values = np.r_[ends[0], (cuts[1:] + cuts[:-1]) / 2, ends[1]]
        at = int(counts.cumsum().searchsorted(counts.sum() / 2))
        sides = np.arange(at)[::-1], np.arange(at + 1, len(counts))
        tails = [_Tail(np.abs(values[side] - values[at]), counts[side]) for side in sides]
        # Where most rows hold the value at one end, that side is measured by the other.
        usual = min(tail.reached_by(tail.counts.sum() / 2) for tail in tails if len(tail.counts))
        spans = np.abs(ends - values[at]).clip(min=max(usual, TINY))
        reaches = spans * [max(LEAST_REACH, tail.growth(counts.sum())) for tail in tails]
        if cuts[0] < 0 < cuts[-1] and not feature.is_time:  # a refund may be as large as a bill
            reaches = reaches.clip(min=spans.max())
        fences = values[at] + reaches * [-1, 1]
        return cls(feature, float(values[at]), FIRST_VALUE + at, ends, spans, fences)

    @np.errstate(over="ignore")
    def excess(self, values: np.ndarray) -> np.ndarray:
        """Return how far each far value lies beyond its end, in spans. Any other gets 0."""
        is_far = (values < self.fences[0]) | (values > self.fences[1])
        if self.feature.cuts[0] > 0 and (is_below := values < min(self.ends[0], 0)).any():
            is_far |= is_below & np.isin(values, CODES)  # -1 is far from any amounts
        excess, side = np.zeros(len(values)), (values[is_far] > self.middle).astype(int)
        beyond = np.abs(values[is_far] - self.ends[side]) / self.spans[side]
        excess[is_far] = beyond.clip(LEAST_REACH - 1, MOST_EXCESS)
        return excess

    def describe(self, example: float) -> str:
        shown, cuts = self.feature.shown, self.feature.cuts
        return f"such as {shown(example)}, against about {shown(cuts[0])} to {shown(cuts[-1])}"


@dataclass(frozen=True)
class _Tail:
    """The levels on one side of the middle, from the inside out."""

    distances: np.ndarray
    counts: np.ndarray

    def reached_by(self, rows: float) -> float:
        return float(self.distances[::-1][self.counts[::-1].cumsum().searchsorted(rows)])

    def growth(self, all_rows: int) -> float:
        """Return how many times as far as the last level a rare value may lie.

        The tail is continued as a power law, which lighter tails stay within.
        """
        if (rows := self.counts.sum()) < 2:
            return 1.0
        # A last level with well over its share of the rows is one value, and none lies beyond it.
        last = 1 if self.counts[-1] > 2 * all_rows / LEVELS else self.counts[-1]
        inner = np.sqrt(last * max(rows, 4 * last))
        ratio = self.distances[-1] / max(self.reached_by(min(inner, rows)), TINY)
        return float(ratio ** (np.log(RARITY * last) / np.log(inner / last)))


@dataclass(frozen=True)
class FarCells:
    """Of one feature, in some rows."""

    place: int  # of the feature
    known: KnownRange
    rows: np.ndarray
    excess: np.ndarray
    example: float

    def among(self, rows: np.ndarray) -> Self:
        """Return those in some rows, which rise, numbered by their places there."""
        kept = np.isin(self.rows, rows)
        return replace(self, rows=rows.searchsorted(self.rows[kept]), excess=self.excess[kept])


def far_cells(vocabulary: Vocabulary, columns: Columns) -> Iterator[FarCells]:
    read = set(vocabulary.columns)
    for place, feature in enumerate(vocabulary.features):
        if feature.column in read and (known := KnownRange.of(feature)):
            values = feature.parse(vocabulary.cells_of(columns, feature.column), feature.column)
            if len(rows := np.flatnonzero(excess := known.excess(values))):
                yield FarCells(place, known, rows, excess[rows], float(values[rows[0]]))
