"""Numbers: an id per quantile level, embedded as a coarser bin plus a normal score."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, ColumnSpec
from tabtransformer.data.schema import Column, Table
from tabtransformer.data.values import EXACT_INTEGERS, ValueType, as_series, read_numbers
from tabtransformer.errors import UserError, setting
from tabtransformer.features.kinds.base import ColumnCounter, Feature, LeftOut, uninformative
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.rounding import roundest, values_between
from tabtransformer.settings import ModelSettings, VocabularySettings

GRID_CELLS = 16_384
LEVELS = 1000  # a number is encoded as one of at most this many quantile levels
FEW_WHOLE_NUMBERS = 10  # a column of at most this many whole numbers holds categories
LEAST_ID_ROWS = 100
RANK_CLIP = 0.005
# Distinct whole numbers are an id if their range is below so many times the rows.
ID_RANGE, NAMED_ID_RANGE = 1.05, 2
_ID_NAME = (
    r"(?i:^(id|unnamed)(\b|_)|(\b|_)(id|key|index|idx|row|no|nr|number|column_1)$)"
    r"|[a-z](Id|ID|Number)$"
)
EPOCH_SECONDS = 3e7, 5e9  # 1971 to 2128
MOST_MICROSECONDS = 9.2e18  # that an int64 holds
_SIGN = np.uint64(1 << 63)

# Numbers such as -999 and 99 are often codes for "unknown".
_NINES = 10.0 ** np.arange(1, 11) - 1
CODES = np.sort(np.r_[-_NINES, -1, _NINES[1:]])
LEAST_ROWS, LEAST_OTHERS = 3, 5  # rows with the code, and distinct values beside it
GAP = 2  # a code lies so many times the others' range away from them


@dataclass(frozen=True)
class Numeric(Feature):
    """A column of numbers, cut into quantile levels. Each level has an id."""

    role: ClassVar = "numeric"
    unstored: ClassVar[tuple[str, ...]] = ("code",)

    missing: int
    cuts: list[float]  # a number's level is how many cuts lie at or below it
    counts: list[int]  # per level
    # The ValueType of the unlabeled rows' cells; None if a stored vocabulary does not say.
    holds: str | None = field(default=None, kw_only=True, compare=False)
    code: float | None = field(default=None, kw_only=True, compare=False)  # see `unknown_code`
    # Each level's commonest value; None if a stored vocabulary does not say.
    typical: list[float] | None = field(default=None, kw_only=True, compare=False)

    @property
    def id_counts(self) -> np.ndarray:
        return np.array([self.missing, 0, *self.counts])  # no number is unseen

    @staticmethod
    def check(table: Table, column: str) -> None:
        table.refuse_non_numbers(column)

    def check_scale(self, table: Table, column: str) -> None:
        """A cell such as 1.234 is read as a fraction, but may stand for 1234."""
        if not (cell := table.columns[column].inferred.point_or_group):
            return
        ends = np.sort(np.outer([float(cell), 1000 * float(cell)], [1 / 3, 3]))
        places, below = np.searchsorted(self.cuts, ends), np.cumsum([0, *self.counts])
        small, large = (below[places[:, 1]] - below[places[:, 0]]) / max(below[-1], 1)
        if large > 10 * small + 0.001:
            raise UserError(
                f"In {table.source}, {column!r} holds {cell}, but the model knows it in thousands. "
                f"Give {setting('thousands', '.')} if that point groups digits, or else "
                f"{setting('decimal', '.')}."
            )

    def parse(self, values: pl.Series | pa.Array, column: str) -> np.ndarray:
        numbers, held = read_numbers(as_series(values), column)
        for value_type, cell in held.items():
            if self.counts and not self._takes(value_type):
                known = "durations" if self.holds == ValueType.DURATION else "plain numbers"
                raise UserError(
                    f"The column {column!r} holds {cell}, but the model knows it as {known}. "
                    "Write it as the unlabeled rows have it."
                )
        return numbers

    def _takes(self, held: ValueType) -> bool:
        """Say whether this feature accepts cells of the type `held`.

        If its own type, `holds`, is unknown, it takes times only if its cuts look like Unix time.
        """
        if self.holds or held is not ValueType.TIME:
            return self.holds in (None, held) or held is ValueType.NUMBER
        sizes, (least, most) = np.abs(self.cuts), EPOCH_SECONDS
        return bool(((least <= sizes) & (sizes <= most)).sum() >= 0.9 * len(sizes))

    def encode(self, parsed: np.ndarray) -> np.ndarray:
        if not self.counts:  # it was always empty, and so has nothing to say about a number
            return np.full(len(parsed), MISSING)
        levels = np.searchsorted(self.cuts, parsed, side="right")
        return np.where(np.isnan(parsed), MISSING, FIRST_VALUE + levels)

    def decode(self, ids: np.ndarray) -> pl.Series:
        """Return the typical value of each id's level."""
        values = np.r_[[np.nan] * FIRST_VALUE, self.typical_values]
        numbers = pl.Series(values[ids], nan_to_null=True)
        return (
            from_seconds(numbers, ValueType(str(self.holds))) if _is_timed(self.holds) else numbers
        )

    @cached_property
    def typical_values(self) -> np.ndarray:
        """Per level, a number in it such as the column holds: its commonest, if that is stored."""
        if self.typical is not None:
            return np.array(self.typical, np.float64)
        if not self.cuts:
            return np.full(len(self.counts), np.nan)
        return values_between(np.array(self.cuts), self.is_in_seconds)

    @property
    def is_in_seconds(self) -> bool:
        return _is_timed(self.holds) or (not self.holds and self._takes(ValueType.TIME))

    def stored(self) -> dict[str, Any]:
        return {k: own for k, own in super().stored().items() if k != "typical" or own is not None}

    def spec(self, settings: ModelSettings) -> ColumnSpec:
        bins = np.arange(len(self.counts))
        if len(bins) > settings.numeric_bins:
            by_rank = (self.mid_ranks * settings.numeric_bins).astype(int)
            bins = np.unique(by_rank, return_inverse=True)[1]
        tokens = np.concatenate([[MISSING, MISSING], bins + 1])
        return ColumnSpec(self.id_counts, tokens, self.normal_scores)

    def earlier_ids(self, earlier: Self) -> np.ndarray:
        if (self.cuts, len(self.counts)) == (earlier.cuts, len(earlier.counts)):
            return np.arange(len(self.id_counts))
        return np.r_[:FIRST_VALUE, Numeric.encode(earlier, self.typical_values)]

    @property
    def mid_ranks(self) -> np.ndarray:
        """Per level, the share of the rows that lie below its middle."""
        counts = np.array(self.counts, dtype=np.float64)
        return (counts.cumsum() - counts / 2) / max(counts.sum(), 1)

    @cached_property
    def normal_scores(self) -> np.ndarray:
        """Per id, its rank through the inverse normal distribution; 0 for a missing number."""
        scores = np.zeros(FIRST_VALUE + len(self.counts), dtype=np.float32)
        ranks = self.mid_ranks.clip(RANK_CLIP, 1 - RANK_CLIP)
        scores[FIRST_VALUE:] = list(map(NormalDist().inv_cdf, ranks.tolist()))
        return scores

    def exported(self) -> dict[str, Any]:
        takes = [held for held in (ValueType.TIME, ValueType.DURATION) if self._takes(held)]
        return {"column": self.column, "cuts": self.cuts if self.counts else None, "takes": takes}

    def shown(self, value: float) -> str:
        """Return a parsed number, such as a cut, as users read it."""
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _is_timed(holds: str | None) -> bool:
    return holds in (ValueType.TIME, ValueType.DURATION)


def from_seconds(seconds: pl.Series, held: ValueType) -> pl.Series:
    """Return seconds as durations or, counted from 1970, as times in UTC."""
    microseconds = (seconds * 1e6).round().clip(-MOST_MICROSECONDS, MOST_MICROSECONDS)
    dtype = pl.Datetime("us", "UTC") if held is ValueType.TIME else pl.Duration("us")
    return microseconds.cast(pl.Int64).cast(dtype)


@dataclass(frozen=True)
class Histogram:
    """Exact counts on the finest floating-point grid that needs at most GRID_CELLS cells.

    A cell is a float's bits without the last `shift`. Coarser grids nest finer ones, so the final
    grid depends only on the whole column. With few distinct values, `shift` is 0 and all is exact.
    """

    cells: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # rising
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    shift: int = 0
    missing: int = 0
    whole: bool = True  # every value is a whole number

    def emptied(self) -> Self:
        return replace(self, cells=self.cells[:0], counts=self.counts[:0], missing=0)

    def adding(self, values: np.ndarray) -> Self:
        """Count more float64 values, with NaN for missing. They are sorted in place."""
        values.sort()  # quicker than hashing, and puts NaN last
        numbers = values[: values.searchsorted(np.nan)]
        starts = _run_starts(numbers.view(np.uint64) >> self.shift if self.shift else numbers)
        distinct = numbers if self.shift else numbers[starts]
        whole = self.whole and bool((np.floor(distinct) == distinct).all())
        bits, counts = numbers[starts].view(np.uint64), np.diff(starts, append=len(numbers))
        cells = np.where(bits & _SIGN, ~bits, bits | _SIGN) >> self.shift
        return self.merge(type(self)(cells, counts, self.shift, len(values) - len(numbers), whole))

    def merge(self, other: Self) -> Self:
        shift = max(self.shift, other.shift)
        cells = np.concatenate([part.cells >> (shift - part.shift) for part in (self, other)])
        order = cells.argsort(kind="stable")  # merges the two rising runs
        cells, counts = cells[order], np.concatenate([self.counts, other.counts])[order]
        if len(cells) > GRID_CELLS:
            # Neighbours stay apart while the shift leaves a bit in which they differ.
            differences = cells[1:] ^ cells[:-1]
            extra = int(np.partition(differences, -GRID_CELLS)[-GRID_CELLS]).bit_length()
            cells, shift = cells >> extra, shift + extra
        starts = _run_starts(cells)
        missing, whole = self.missing + other.missing, self.whole and other.whole
        return type(self)(cells[starts], np.add.reduceat(counts, starts), shift, missing, whole)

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
        starts, (low, high) = self._level_starts(), self.bounds()
        below, above = high[starts[1:] - 1], low[starts[1:]]
        cuts = np.maximum((below + above) / 2, np.nextafter(below, np.inf))
        return cuts.tolist(), np.add.reduceat(self.counts, starts).tolist()

    def commonest(self, in_seconds: bool = False) -> list[float]:
        """Return each level's commonest value. Of several, it is the one in their middle."""
        starts, (low, high) = self._level_starts(), self.bounds()
        places = []
        for start, counts in zip(starts, np.split(self.counts, starts[1:]), strict=False):
            tied = np.flatnonzero(counts == counts.max())
            places.append(start + tied[(len(tied) - 1) // 2])
        return roundest(low[places], high[places], in_seconds).tolist()

    def _level_starts(self) -> np.ndarray:
        if len(self.cells) <= LEVELS:
            return np.arange(len(self.cells))
        twice_mid_ranks = 2 * self.counts.cumsum() - self.counts
        return np.unique(twice_mid_ranks * LEVELS // (2 * self.counts.sum()), return_index=True)[1]


def _run_starts(rising: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.concatenate([[len(rising) > 0], rising[1:] != rising[:-1]]))


@dataclass(frozen=True)
class NumericCounter(ColumnCounter):
    """A histogram of a column of numbers, which may turn out to be categories or an id."""

    feature: ClassVar = Numeric
    counted_as: ClassVar = "numbers"

    histogram: Histogram = field(default_factory=Histogram)
    held: dict[ValueType, str] = field(default_factory=dict)  # each with one of its cells
    is_amount: bool = False  # written as in $5, which a category of that number would not match

    @staticmethod
    def recognises(column: Column, role: str | None) -> bool:
        if role is None and column.is_category:
            return ValueType.DURATION in column.value_types
        if role is None:
            return bool(column.value_types.keys() & {ValueType.NUMBER, ValueType.DURATION})
        return role == Numeric.role

    @classmethod
    def empty(cls, table: Table, name: str, listed: bool, settings: VocabularySettings) -> Self:
        return cls(name, listed, settings, is_amount=table.columns[name].inferred.is_amount)

    def adding(self, values: pa.ChunkedArray) -> Self:
        numbers, held = read_numbers(as_series(values), self.name)
        return replace(self, histogram=self.histogram.adding(numbers), held=held | self.held)

    def merge(self, other: Self) -> Self:
        histogram = self.histogram.merge(other.histogram)
        return replace(self, histogram=histogram, held=other.held | self.held)

    def emptied(self) -> Self:
        return replace(self, histogram=self.histogram.emptied())

    def build(self) -> Mapping[str, Feature | LeftOut]:
        return {self.name: self._outcome()}

    def _outcome(self) -> Feature | LeftOut:
        found = self.histogram
        if ValueType.TIME in self.held and len(self.held) > 1:
            cells = " and ".join(cell for _, cell in sorted(self.held.items()))
            raise UserError(
                f"The column {self.name!r} mixes dates with other values: {cells}. A spreadsheet "
                "may have turned dates into serial numbers. Write them all as dates."
            )
        holds = next(iter(self.held.keys() - {ValueType.NUMBER}), ValueType.NUMBER).value
        if self.listed:
            return self._numeric("listed", holds)
        if left_out := uninformative(len(found.cells), found.missing):
            return left_out
        low, high = found.bounds()
        if found.whole and holds == ValueType.NUMBER and np.abs(low).max() < EXACT_INTEGERS:
            if len(found.cells) <= FEW_WHOLE_NUMBERS and not self.is_amount:
                counts = pl.DataFrame({"value": [str(int(x)) for x in low], "count": found.counts})
                return Categorical.from_counts(
                    self.name, "a few whole numbers", counts, found.missing, self.settings
                )
            rows, room = found.counts.sum(), np.floor(high) - np.ceil(low) + 1
            may_be_distinct = (found.counts <= room).all()
            widest = rows * (NAMED_ID_RANGE if re.search(_ID_NAME, self.name) else ID_RANGE)
            if rows >= LEAST_ID_ROWS and may_be_distinct and high[-1] - low[0] < widest:
                return LeftOut("whole numbers that count the rows: an id", is_id=True)
        return self._numeric("numbers", holds)

    def _numeric(self, reason: str, holds: str) -> Numeric:
        found = self.histogram
        code = _code_among(found) if holds == ValueType.NUMBER else None
        counted, typical = (found.missing, *found.levels()), found.commonest(_is_timed(holds))
        return Numeric(self.name, reason, *counted, holds=holds, code=code, typical=typical)


def _code_among(numbers: Histogram) -> float | None:
    """Return the commonest of CODES that seems to stand for "unknown", if one does.

    Several rows hold it, and it lies far from all other values or is negative where none of them
    is. A cap that the other values run up to is no code.
    """
    low, high = numbers.bounds()
    places = high.searchsorted(CODES)
    is_held = np.append(low, np.inf)[places] <= CODES
    if len(low) - is_held.sum() < LEAST_OTHERS:
        return None
    codes, counts = CODES[is_held], numbers.counts[places[is_held]]
    others, their_counts = (np.delete(each, places[is_held]) for each in (low, numbers.counts))
    gaps = np.maximum(others[0] - codes, codes - others[-1])
    # Whole numbers may simply start at -1. Then it is no commoner than the next ones.
    is_spike = counts > 2 * np.median(their_counts[:LEAST_OTHERS])
    is_negative = (codes < 0) & (others[0] >= 0) & ((codes < -1) | is_spike)
    is_code = (counts >= LEAST_ROWS) & (is_negative | (gaps > GAP * np.ptp(others)))
    return float(codes[(counts * is_code).argmax()]) if is_code.any() else None


def unknown_code(feature: Feature) -> float | None:
    """Return a number such as -999 that seems to stand for "unknown" in a feature, if any does.

    Only a vocabulary that was just counted knows: a stored one has no count of each value.
    """
    return feature.code if isinstance(feature, Numeric) else None
