"""The order in which pretraining meets the rows: arithmetic on the seed and the number of rows.

One random permutation gives each row of the table a *place*. The first places are held out, and
training goes round the others, so any part of a run is a random sample however the table is
sorted. Every seed holds out the same rows, so that backbones can be compared on them.

A *window* is the places of several steps. It is cut into one *lane* for each row of a batch, and a
step takes one place from every lane. So a worker's share of a window is a single run of places,
whatever the number of workers. Each lane is shuffled, which gives each pass other batches.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tabtransformer.settings import PretrainSettings

HELD_OUT_ROWS, HELD_OUT_SHARE = 2048, 0.05
ROUNDS = 6

_PLACES, _LANES = range(2)


def held_out_rows(table_rows: int) -> int:
    return min(HELD_OUT_ROWS, math.ceil(HELD_OUT_SHARE * table_rows))


class Window(NamedTuple):
    """One worker's share of some steps."""

    places: list[range]  # one run, unless a pass ends within it
    batches: np.ndarray  # (steps, rows), as indices into those places end to end


@dataclass(frozen=True)
class RowOrder:
    """Which rows of a table are held out, and which make up each step's batch."""

    table_rows: int
    seed: int
    settings: PretrainSettings
    set_aside: int = 0  # if given, so many first rows of the table are the ones to hold out

    @property
    def held_out(self) -> range:
        return range(self.set_aside or held_out_rows(self.table_rows))

    @property
    def pass_rows(self) -> int:
        return self.table_rows - len(self.held_out)

    @property
    def used_rows(self) -> int:
        """How many places the run reads: fewer than the table's rows, if the run is short."""
        trained = min(self.pass_rows, self.settings.steps * self.settings.batch_size)
        return len(self.held_out) + trained

    def places_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the places of some rows, which are numbered through the whole table."""
        if not self.set_aside:
            rows = _permuted(rows, self.table_rows, _keys(ROUNDS, 0, _PLACES))
            if not self.seed:
                return rows
        keys, first = _keys(ROUNDS, self.seed, _PLACES), len(self.held_out)
        others = first + _permuted((rows - first).clip(0), max(self.pass_rows, 1), keys)
        return np.where(rows < first, rows, others)

    def held_out_numbers(self) -> np.ndarray:
        """Return the held-out rows' numbers in the table, in the order of their places."""
        places, keys = np.arange(len(self.held_out)), _keys(ROUNDS, 0, _PLACES)
        return places if self.set_aside else _permuted(places, self.table_rows, keys, back=True)

    def windows(self, start: int, share: slice) -> Iterator[Window]:
        """Yield a worker's windows from step `start` on. `share` is its rows of each batch."""
        steps, size = self.settings.steps, self.settings.batch_size
        usual = max(1, min(self.settings.shuffle_rows, self.pass_rows) // size)
        for first in range(start - start % usual, steps, usual):
            length = min(usual, steps - first)
            own = np.arange(share.start * length, share.stop * length, dtype=np.uint32)
            (key,) = _keys(1, self.seed, _LANES, first)
            lanes = _hashed(own, key).reshape(-1, length).argsort(axis=1)
            lanes += length * np.arange(len(lanes))[:, None]
            places = self._going_round(first * size + share.start * length, len(own))
            yield Window(list(places), lanes.T[max(start - first, 0) :])

    def _going_round(self, position: int, count: int) -> Iterator[range]:
        place = len(self.held_out) + position % self.pass_rows
        while count:
            yield (run := range(place, min(place + count, self.table_rows)))
            place, count = len(self.held_out), count - len(run)


def _keys(count: int, *seeds: int) -> np.ndarray:
    # RandomState, unlike Generator, promises the same numbers in every version of numpy.
    return np.random.RandomState(seeds).randint(1 << 32, size=count, dtype=np.uint32)


def _hashed(values: np.ndarray, key: np.uint32) -> np.ndarray:
    """Return a distinct hash for each value. The high bits are the most random."""
    hashes = (values + key) * np.uint32(0x7FEB352D)
    hashes ^= hashes >> 15
    hashes *= np.uint32(0x846CA68B)
    return hashes


def _permuted(numbers: np.ndarray, length: int, keys: np.ndarray, back: bool = False) -> np.ndarray:
    """Return where a random permutation of `range(length)` sends these numbers, or its inverse.

    It is a Feistel network over the next power of two, applied again to what lands beyond the end.
    So a task needs neither the other rows nor a table of all places.
    """
    bits = max((length - 1).bit_length(), 4)
    low_bits = bits // 2

    def once(values: np.ndarray) -> np.ndarray:
        low = (values & ((1 << low_bits) - 1)).astype(np.uint32)
        high = (values >> low_bits).astype(np.uint32)
        for turn in reversed(range(len(keys))) if back else range(len(keys)):
            if turn % 2:
                low ^= _hashed(high, keys[turn]) >> (32 - low_bits)
            else:
                high ^= _hashed(low, keys[turn]) >> (32 - (bits - low_bits))
        return high.astype(np.int64) << low_bits | low

    places = once(numbers)
    beyond = np.flatnonzero(places >= length)
    while len(beyond):
        places[beyond] = again = once(places[beyond])
        beyond = beyond[again >= length]
    return places
