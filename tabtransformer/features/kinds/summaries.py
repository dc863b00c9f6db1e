"""The columns that summarise a related table's events: numbers, and mixes of categories or words.

A mix's cells are arrays: a row's score on each of the directions that `related.mixes` has learned.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.backbone.ids import FIRST_VALUE
from tabtransformer.data.arrays import as_array
from tabtransformer.data.schema import Column
from tabtransformer.data.values import ValueType
from tabtransformer.features.kinds.base import ColumnCounter, Feature, LeftOut, uninformative
from tabtransformer.features.kinds.numeric import Histogram, Numeric, NumericCounter
from tabtransformer.features.kinds.text import LEVELS, Text

MIX_TOKENS = 3  # of a mix's directions, the strongest
REASON = "a summary of events"


@dataclass(frozen=True)
class SummaryCounter(NumericCounter):
    """A histogram of a summary, which is a number however few or many values it has."""

    counted_as: ClassVar = "summary"

    def _outcome(self) -> Feature | LeftOut:
        found = self.histogram
        return uninformative(len(found.cells), found.missing) or Numeric(
            self.name, REASON, found.missing, *found.levels(), holds=ValueType.NUMBER.value
        )


def _scores(values: pl.Series | pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a mix's cells as (rows, directions), with NaN where a row has none."""
    cells = as_array(values)
    is_held = cells.is_valid().to_numpy(zero_copy_only=False)
    if not is_held.any():
        return np.zeros((len(cells), 0))
    held = cells.flatten().to_numpy(zero_copy_only=False).reshape(is_held.sum(), -1)
    scores = np.full((len(cells), held.shape[1]), np.nan)
    scores[is_held] = held + 0.0  # -0.0 becomes 0.0
    return scores


@dataclass(frozen=True)
class Mix(Text):
    """A row's score on one direction of a mix. A head weighs all of them as one column."""

    role: ClassVar = "mix"

    @property
    def heading(self) -> str | None:
        return None if self.rank else self.column

    def parse(self, values: pl.Series | pa.Array, column: str) -> np.ndarray:
        return _scores(values)

    def encode(self, parsed: np.ndarray) -> np.ndarray:
        own = parsed[:, self.rank] if parsed.shape[1] else np.full(len(parsed), np.nan)
        return Numeric.encode(self, own)

    def exported(self) -> dict[str, Any]:
        return Feature.exported(self)


@dataclass(frozen=True)
class MixCounter(ColumnCounter):
    """A histogram of each of a mix's directions."""

    feature: ClassVar = Mix
    counted_as: ClassVar = "mix"

    histograms: tuple[Histogram, ...] = ()
    rows: int = 0

    @staticmethod
    def recognises(column: Column, role: str | None) -> bool:
        return False  # only the relations know which lists are mixes

    def adding(self, values: pa.ChunkedArray) -> Self:
        histograms = tuple(Histogram().adding(own.copy()) for own in _scores(values).T)
        return self.merge(replace(self, histograms=histograms, rows=len(values)))

    def merge(self, other: Self) -> Self:
        pairs = zip_longest(self.histograms, other.histograms, fillvalue=Histogram())
        histograms = tuple(ours.merge(theirs) for ours, theirs in pairs)
        return replace(self, histograms=histograms, rows=self.rows + other.rows)

    def emptied(self) -> Self:
        return replace(self, histograms=(), rows=0)

    def build(self) -> Mapping[str, Feature | LeftOut]:
        first = self.histograms[0] if self.histograms else Histogram()
        if left_out := uninformative(len(first.cells), 0):
            return {self.name: left_out}
        features = {}
        for rank, own in enumerate(self.histograms):
            values = np.mean(own.bounds(), axis=0)
            mean = np.average(values, weights=own.counts)
            spread = np.sqrt(np.average((values - mean) ** 2, weights=own.counts))
            blank = Mix(
                name=f"{self.name} ({rank + 1:02})",
                reason=REASON,
                missing=self.rows - int(own.counts.sum()),
                counts=[1],
                text=self.name,
                rank=rank,
                mean=round(float(mean), 4),
                spread=max(round(float(spread), 4), 1e-4),
                head_only=rank >= MIX_TOKENS,
            )
            levels = np.bincount(Numeric.encode(blank, values) - FIRST_VALUE, own.counts, LEVELS)
            features[blank.name] = replace(blank, counts=levels.astype(int).tolist())
        return features
