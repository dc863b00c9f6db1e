"""Counts of numbers, in bounded memory, that merge to the same result in any order."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

GRID_CELLS = 16_384
LEVELS = 1000  # a number is encoded as one of at most this many quantile levels
_SIGN = np.uint64(1 << 63)


@dataclass(frozen=True)
class Histogram:
    """Exact counts on the finest floating-point grid that needs at most GRID_CELLS cells.

    A cell is a float's bits without the last `shift`. Coarser grids nest finer ones, so the final
    grid depends only on the whole column. With few distinct values, `shift` is 0 and all is exact.
    """

    cells: np.ndarray  # rising
    counts: np.ndarray
    shift: int
    missing: int
    whole: bool  # every value is a whole number

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros(0, np.uint64), np.zeros(0, np.int64), 0, 0, True)

    def emptied(self) -> Self:
        return replace(self, cells=self.cells[:0], counts=self.counts[:0], missing=0)

    def adding(self, values: np.ndarray) -> Self:
        """`values` are float64, with NaN for missing. They are sorted in place."""
        values.sort()  # quicker than hashing, and puts NaN last
        numbers = values[: values.searchsorted(np.nan)]
        starts = _run_starts(numbers.view(np.uint64) >> self.shift if self.shift else numbers)
        distinct = numbers if self.shift else numbers[starts]
        whole = self.whole and bool((np.floor(distinct) == distinct).all())
        bits, counts = numbers[starts].view(np.uint64), np.diff(starts, append=len(numbers))
        cells = np.where(bits & _SIGN, ~bits, bits | _SIGN) >> self.shift
        return self.merge(type(self)(cells, counts, self.shift, len(values) - len(numbers), whole))

    @classmethod
    def _coarsened(
        cls, cells: np.ndarray, counts: np.ndarray, shift: int, missing: int, whole: bool
    ) -> Self:
        # Neighbours stay apart while the shift leaves a bit in which they differ.
        differences = cells[1:] ^ cells[:-1]
        if len(cells) > GRID_CELLS:
            extra = int(np.partition(differences, -GRID_CELLS)[-GRID_CELLS]).bit_length()
            cells, shift = cells >> extra, shift + extra
        starts = _run_starts(cells)
        return cls(cells[starts], np.add.reduceat(counts, starts), shift, missing, whole)

    def merge(self, other: Self) -> Self:
        shift = max(self.shift, other.shift)
        cells = np.concatenate([part.cells >> (shift - part.shift) for part in (self, other)])
        order = cells.argsort(kind="stable")  # merges the two rising runs
        counts = np.concatenate([self.counts, other.counts])[order]
        missing, whole = self.missing + other.missing, self.whole and other.whole
        return self._coarsened(cells[order], counts, shift, missing, whole)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest and the highest number that each cell can hold."""
        first = self.cells << self.shift
        low, high = (
            np.where(bits & _SIGN, bits ^ _SIGN, ~bits).view(np.float64)
            for bits in (first, first + ((1 << self.shift) - 1))
        )
        return low, high

    def levels(self) -> tuple[list[float], list[int]]:
        """Return the cuts between at most LEVELS quantile levels, and each level's count."""
        starts = np.arange(len(self.cells))
        if len(starts) > LEVELS:
            twice_mid_ranks = 2 * self.counts.cumsum() - self.counts
            levels = twice_mid_ranks * LEVELS // (2 * self.counts.sum())
            starts = np.unique(levels, return_index=True)[1]
        low, high = self.bounds()
        below, above = high[starts[1:] - 1], low[starts[1:]]
        cuts = np.maximum((below + above) / 2, np.nextafter(below, np.inf))
        return cuts.tolist(), np.add.reduceat(self.counts, starts).tolist()


def _run_starts(rising: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.concatenate([[len(rising) > 0], rising[1:] != rising[:-1]]))
