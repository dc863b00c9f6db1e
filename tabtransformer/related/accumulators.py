"""Running totals of events, from which the summaries at every cut-off follow.

A *slot* is a key with one of its cut-offs. Each event is added to its key's next slot, and a scan
then carries the totals on to the key's later slots. So the work grows with the events plus the
rows, and no event can reach a slot that it does not precede.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl
import pyarrow.compute as pc

KEY, TIME, CUT_OFF = "_key", "_time", "_cut_off"
LARGEST = 1e30  # values are clipped to it, so that their squares stay finite
# A recent level counts the overall mean as so many fresh events, and so returns to it in a silence.
PRIOR_EVENTS = 0.05
KEPT_BITS = 36  # of a sum; the others depend on the order of adding


def places_in(values: pl.Series, known: pl.Series) -> np.ndarray:
    """Return each value's place among the known ones, or -1."""
    found = pc.index_in(values.to_arrow(), value_set=known.to_arrow(), skip_nulls=True)
    return np.asarray(found.fill_null(-1), dtype=np.int64)


def _scan(totals: np.ndarray, kept: np.ndarray, how: Literal["sum", "max"]) -> None:
    """Join each total with the one before it, times `kept`. In place, by halving."""
    if not kept[1:].any():
        return

    def join(own: slice, before: slice) -> None:
        if how == "sum":
            totals[own] += (totals[before].T * kept[own]).T
        else:
            totals[own] = np.maximum(totals[own], np.where(kept[own], totals[before], totals[own]))

    join(slice(1, None, 2), slice(0, -1, 2))
    _scan(totals[1::2], kept[1::2] * kept[:-1:2], how)
    join(slice(2, None, 2), slice(1, -1, 2))


class Slots:
    """The distinct keys and cut-offs of some rows, sorted by key and then by cut-off."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self.keys = rows[KEY].cast(pl.String).drop_nulls().unique().sort()
        self._moments, ranks = np.unique(rows[CUT_OFF].to_numpy(), return_inverse=True)
        self._stride = len(self._moments) + 1
        keys = places_in(rows[KEY].cast(pl.String), self.keys)
        self._codes, self.of_row = np.unique(keys * self._stride + ranks, return_inverse=True)
        self.key, ranks = np.divmod(self._codes, self._stride)  # -1 for a null key
        self.cut_off = self._moments[ranks].astype(np.float64)
        self.follows = np.diff(self.key, prepend=-2) == 0  # another slot of its key

    def __len__(self) -> int:
        return len(self.key)

    def of_events(self, keys: pl.Series, times: np.ndarray) -> np.ndarray:
        """Return each event's slot: its key's first cut-off that is later. -1 if there is none."""
        key = places_in(keys, self.keys)
        codes = key * self._stride + self._moments.searchsorted(times, side="right")
        slots = self._codes.searchsorted(codes)
        return np.where((key >= 0) & (np.append(self.key, -1)[slots] == key), slots, -1)

    def summed(self, own: np.ndarray, scale: float | None = None) -> np.ndarray:
        """Add to each slot its key's earlier ones, which halve with every `scale` of time."""
        kept = self.follows.astype(np.float64)
        if scale:
            kept *= np.exp2(-np.diff(self.cut_off, prepend=0).clip(min=0) / scale)
        _scan(totals := own.astype(np.float64), kept, "sum")
        return totals

    def greatest(self, own: np.ndarray) -> np.ndarray:
        _scan(totals := own.copy(), self.follows, "max")
        return totals

    def latest(self, own: np.ndarray, is_filled: np.ndarray) -> np.ndarray:
        """Return the value of the key's latest filled slot so far, or NaN."""
        places = self.greatest(np.where(is_filled, np.arange(len(self)), -1))
        return np.append(own, np.nan)[places]


def rounded(sums: np.ndarray, sizes: np.ndarray | float) -> np.ndarray:
    """Round away the bits that depend on the order in which terms of these sizes were added."""
    exponents = np.frexp(sizes)[1] - KEPT_BITS
    return np.ldexp(np.round(np.ldexp(sums, -exponents)), exponents) + 0.0


class Counts:
    """How many events each slot has, and how recent they are.

    Args:
        scales: By name, the half-lives with which recent events are weighed.
        unit: Lengths of time are given in it.
    """

    def __init__(self, slots: Slots, scales: Mapping[str, float], unit: float) -> None:
        self.slots, self.scales, self.unit = slots, scales, unit
        self._count, self._last_time = np.zeros(len(slots)), np.full(len(slots), -np.inf)
        self._recent = {name: np.zeros(len(slots)) for name in scales}

    def _add_times(self, at: np.ndarray, times: np.ndarray) -> dict[str, np.ndarray]:
        """Count events, and return their weights at each scale."""
        ages = times - self.slots.cut_off[at]
        weights = {name: np.exp2(ages / scale) for name, scale in self.scales.items()}
        np.add.at(self._count, at, 1.0)
        np.maximum.at(self._last_time, at, times)
        for name, own in weights.items():
            np.add.at(self._recent[name], at, own)
        return weights

    def add(self, at: np.ndarray, times: np.ndarray, values: np.ndarray | None = None) -> None:
        """Take in events, given their slots. None is earlier than one that its key has had."""
        self._add_times(at, times)

    def get(self, statistic: str) -> np.ndarray:
        """Return a statistic per slot, by a name such as `mean` or `recent_count_7d`."""
        method, _, scale = statistic.rpartition("_")
        return getattr(self, method)(scale) if scale in self.scales else getattr(self, statistic)

    @cached_property
    def count(self) -> np.ndarray:
        return self.slots.summed(self._count)

    @cached_property
    def last_time(self) -> np.ndarray:
        return self.slots.latest(self._last_time, self._count > 0)

    @property
    def recency(self) -> np.ndarray:
        return (self.slots.cut_off - self.last_time) / self.unit

    def recent_count(self, scale: str) -> np.ndarray:
        return rounded(self.slots.summed(self._recent[scale], self.scales[scale]), 1.0)


class Rhythm(Counts):
    """The counts of all of a key's events, with the gaps between their distinct times."""

    def __init__(self, slots: Slots, scales: Mapping[str, float], unit: float) -> None:
        super().__init__(slots, scales, unit)
        self._times = Counts(slots, scales, unit)
        self._squares, self._first_time = np.zeros(len(slots)), np.full(len(slots), np.inf)
        self._previous = np.full(len(slots.keys), np.nan)  # by key, its latest time so far

    def add(self, at: np.ndarray, times: np.ndarray, values: np.ndarray | None = None) -> None:
        self._add_times(at, times)
        distinct = pl.DataFrame({"at": at, TIME: times}).unique().sort("at", TIME)
        at, times = distinct["at"].to_numpy(), distinct[TIME].to_numpy()
        keys = self.slots.key[at]
        is_first, is_last = np.diff(keys, prepend=-1) != 0, np.diff(keys, append=-1) != 0
        gaps = times - np.where(is_first, self._previous[keys], np.roll(times, 1))
        self._previous[keys[is_last]] = times[is_last]
        self._times.add(at[gaps != 0], times[gaps != 0])
        np.add.at(self._squares, at, np.nan_to_num(gaps) ** 2)
        np.minimum.at(self._first_time, at, times)

    @property
    def times(self) -> np.ndarray:
        return self._times.count

    def recent_times(self, scale: str) -> np.ndarray:
        return self._times.recent_count(scale)

    @cached_property
    def _start(self) -> np.ndarray:
        return -self.slots.greatest(-self._first_time)

    @property
    def since_first(self) -> np.ndarray:
        return (self.slots.cut_off - self._start) / self.unit

    @property
    def rate(self) -> np.ndarray:
        return np.where(self.count > 0, self.times / self.since_first, 0)

    @property
    def gap(self) -> np.ndarray:
        """The mean time between two distinct times."""
        return (self.last_time - self._start) / (self.times - 1) / self.unit

    @property
    def irregularity(self) -> np.ndarray:
        """The gaps' standard deviation, over their mean."""
        ratio = self.slots.summed(self._squares) / (self.times - 1) / (self.gap * self.unit) ** 2
        return np.where(self.times > 2, np.sqrt(rounded(ratio - 1, ratio).clip(min=0)), np.nan)


class Numbers(Counts):
    """The level, range, spread and trend of a number. NaN and infinite cells are missing."""

    def __init__(self, slots: Slots, scales: Mapping[str, float], unit: float) -> None:
        super().__init__(slots, scales, unit)
        self._sum, self._squares = np.zeros((2, len(slots)))
        self._last, self._max, self._minus_min = np.full((3, len(slots)), -np.inf)
        self._recent_sum = {name: np.zeros(len(slots)) for name in scales}

    def add(self, at: np.ndarray, times: np.ndarray, values: np.ndarray | None = None) -> None:
        assert values is not None
        if not (is_held := np.isfinite(values)).all():
            at, times, values = at[is_held], times[is_held], values[is_held]
        values = values.clip(-LARGEST, LARGEST) + 0.0
        self._last[at[times > self._last_time[at]]] = -np.inf
        for name, weights in self._add_times(at, times).items():
            np.add.at(self._recent_sum[name], at, weights * values)
        is_last = times == self._last_time[at]  # of several at that time, the greatest counts
        np.maximum.at(self._last, at[is_last], values[is_last])
        np.add.at(self._sum, at, values)
        np.add.at(self._squares, at, values**2)
        np.maximum.at(self._max, at, values)
        np.maximum.at(self._minus_min, at, -values)

    @property
    def last(self) -> np.ndarray:
        return self.slots.latest(self._last, self._count > 0)

    @cached_property
    def max(self) -> np.ndarray:
        return self.slots.greatest(self._max)

    @cached_property
    def min(self) -> np.ndarray:
        return -self.slots.greatest(self._minus_min)

    @cached_property
    def _size(self) -> np.ndarray:
        return np.where(self.count > 0, np.maximum(self.max, -self.min), 0)

    @cached_property
    def _total(self) -> np.ndarray:
        return self.slots.summed(self._sum)

    @property
    def sum(self) -> np.ndarray:
        return rounded(self._total, self._size)

    @property
    def mean(self) -> np.ndarray:
        return rounded(self._total / self.count, self._size)

    @property
    def spread(self) -> np.ndarray:
        variance = self.slots.summed(self._squares) / self.count - (self._total / self.count) ** 2
        deviation = np.sqrt(rounded(variance, self._size**2).clip(min=0))
        return np.where(self.count > 1, deviation, np.nan)

    def _level(self, scale: str) -> np.ndarray:
        sums, weights = (
            self.slots.summed(own[scale], self.scales[scale])
            for own in (self._recent_sum, self._recent)
        )
        return (sums + PRIOR_EVENTS * self._total / self.count) / (weights + PRIOR_EVENTS)

    def recent(self, scale: str) -> np.ndarray:
        return rounded(self._level(scale), self._size)

    def recent_sum(self, scale: str) -> np.ndarray:
        return rounded(self.slots.summed(self._recent_sum[scale], self.scales[scale]), self._size)

    def trend(self, scale: str) -> np.ndarray:
        """How far the recent level lies above the mean."""
        return rounded(self._level(scale) - self._total / self.count, self._size)
