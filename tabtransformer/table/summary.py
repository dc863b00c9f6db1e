"""Summaries of blocks of rows that merge to the same result in any order and grouping."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import polars as pl

from tabtransformer.table.reading import Columns
from tabtransformer.table.values import as_numbers, as_text

GRID_CELLS = 16_384
_SIGN = np.uint64(1 << 63)

Counting = Literal["categories", "numbers"]


@dataclass(frozen=True)
class CategoryCounts:
    """Exact counts, given up for good once there are more than `limit` distinct values.

    Whether that happens depends only on the whole column, and it bounds the memory of an id.
    """

    counts: pl.DataFrame | None  # value, count
    missing: int
    limit: int

    @classmethod
    def of(cls, values: pl.Series, name: str, limit: int) -> Self:
        raw = values.alias("value").value_counts()
        counts = pl.DataFrame(
            {"value": as_text(raw["value"], name), "count": raw["count"].cast(pl.Int64)}
        )
        missing = int(counts.filter(pl.col("value").is_null())["count"].sum())
        return cls._grouped(counts.drop_nulls(), missing, limit)

    @classmethod
    def _grouped(cls, counts: pl.DataFrame, missing: int, limit: int) -> Self:
        counts = counts.group_by("value").agg(pl.col("count").sum())
        return cls(counts if len(counts) <= limit else None, missing, limit)

    def merge(self, other: Self) -> Self:
        missing = self.missing + other.missing
        if self.counts is None or other.counts is None:
            return type(self)(None, missing, self.limit)
        return self._grouped(pl.concat([self.counts, other.counts]), missing, self.limit)


@dataclass(frozen=True)
class NumberCounts:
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
    def of(cls, values: pl.Series, name: str) -> Self:
        numbers = as_numbers(values, name)
        present = numbers[~np.isnan(numbers)]
        bits = present.view(np.uint64)
        cells, counts = np.unique(np.where(present < 0, ~bits, bits | _SIGN), return_counts=True)
        whole = bool((present == np.floor(present)).all())
        return cls._coarsened(cells, counts, 0, len(numbers) - len(present), whole)

    @classmethod
    def _coarsened(
        cls, cells: np.ndarray, counts: np.ndarray, shift: int, missing: int, whole: bool
    ) -> Self:
        # Neighbours stay apart while the shift leaves a bit in which they differ.
        differences = cells[1:] ^ cells[:-1]
        if len(cells) > GRID_CELLS:
            extra = int(np.partition(differences, -GRID_CELLS)[-GRID_CELLS]).bit_length()
            cells, shift = cells >> extra, shift + extra
        cells, starts = np.unique(cells, return_index=True)
        return cls(cells, np.add.reduceat(counts, starts), shift, missing, whole)

    def merge(self, other: Self) -> Self:
        shift = max(self.shift, other.shift)
        cells = np.concatenate([part.cells >> (shift - part.shift) for part in (self, other)])
        order = cells.argsort(kind="stable")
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


@dataclass(frozen=True)
class Summary:
    rows: int
    categories: dict[str, CategoryCounts]
    numbers: dict[str, NumberCounts]

    def merge(self, other: Self) -> Self:
        return type(self)(
            self.rows + other.rows,
            {name: part.merge(other.categories[name]) for name, part in self.categories.items()},
            {name: part.merge(other.numbers[name]) for name, part in self.numbers.items()},
        )


def summarise(batches: Iterable[Columns], plan: Mapping[str, Counting], limit: int) -> Summary:
    """Summarise at least one batch, holding only one at a time."""
    summary = None
    for batch in batches:
        part = Summary(len(next(iter(batch.values()))), {}, {})
        for name, counting in plan.items():
            if counting == "numbers":
                part.numbers[name] = NumberCounts.of(batch[name], name)
            else:
                part.categories[name] = CategoryCounts.of(batch[name], name, limit)
        summary = part if summary is None else summary.merge(part)
    assert summary is not None
    return summary
