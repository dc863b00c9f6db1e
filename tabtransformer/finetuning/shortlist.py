"""The shortlist: a weighted sample of a pool of any size, from which `select` picks."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tabtransformer.backbone.ids import row_hashes

SHORTLISTED = 800  # rows in each of a shortlist's samples, at least


@dataclass(frozen=True)
class Shortlist:
    """Three samples of a pool: a plain one, one of distinct rows, and one of interesting rows.

    Each keeps the rows with the lowest random keys, so shortlists merge in any grouping.
    """

    size: int
    pool_rows: int
    pool_interest: float
    positions: np.ndarray
    ids: np.ndarray
    interest: np.ndarray
    keys: np.ndarray  # (rows, 2), exponential

    @classmethod
    def of(
        cls,
        size: int,
        positions: np.ndarray,
        ids: np.ndarray,
        interest: np.ndarray,
        random: np.random.RandomState,
    ) -> Self:
        keys = random.standard_exponential((len(ids), 2))
        return cls(size, len(ids), float(interest.sum()), positions, ids, interest, keys)._thinned()

    def merge(self, other: Self) -> Self:
        names = "positions", "ids", "interest", "keys"
        arrays = (np.concatenate([getattr(each, name) for each in (self, other)]) for name in names)
        totals = self.pool_rows + other.pool_rows, self.pool_interest + other.pool_interest
        return type(self)(self.size, *totals, *arrays)._thinned()

    def take(self, rows: np.ndarray) -> Self:
        names = "positions", "ids", "interest", "keys"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    @property
    def plain(self) -> np.ndarray:
        """The places of a plain random sample of the pool, in random order."""
        return self.keys[:, 0].argsort(kind="stable")[: self.size]

    @property
    def _favoured(self) -> np.ndarray:
        return (self.keys[:, 1] / self.interest).argsort(kind="stable")[: self.size]

    def _thinned(self) -> Self:
        # Where most rows are alike, the other samples may hold too few different ones.
        order = self.keys[:, 0].argsort(kind="stable")
        distinct = first_distinct(order, row_hashes(self.ids), self.size)
        return self.take(np.unique(np.concatenate([self.plain, self._favoured, distinct])))

    @property
    def weights(self) -> np.ndarray:
        """How many of the pool's rows each stands for: one over its chance to be sampled."""
        plain = min(self.size / self.pool_rows, 1)
        favoured = 1 - np.exp(-self.size * self.interest / self.pool_interest)
        is_sampled = np.isin(np.arange(len(self.ids)), [self.plain, self._favoured])
        return is_sampled / (1 - (1 - plain) * (1 - favoured))


def size_for(count: int) -> int:
    """Return the size of a shortlist's samples, for choosing so many rows."""
    return max(SHORTLISTED, 2 * count)


def first_distinct(order: np.ndarray, hashes: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` rows in this order, skipping duplicates."""
    return order[np.sort(np.unique(hashes[order], return_index=True)[1])[:count]]
