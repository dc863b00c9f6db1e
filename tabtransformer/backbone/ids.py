"""The network's view of a row: one integer id per cell, and what each id stands for."""

from dataclasses import dataclass

import numpy as np

MISSING = 0
UNSEEN = 1  # a category that is rare, or that the vocabulary never met
FIRST_VALUE = 2  # categories follow by falling count, a number's levels by rising value


@dataclass(frozen=True, eq=False)
class ColumnSpec:
    """One feature as the network sees it. Each array has an entry per id."""

    counts: np.ndarray  # how many unlabeled rows hold the id
    tokens: np.ndarray  # which of the column's learned vectors it gets
    scores: np.ndarray | None = None  # how far it lies along a learned direction, if there is one
    is_token: bool = True  # if not, only the head takes it


def row_hashes(ids: np.ndarray) -> np.ndarray:
    """Return a hash of each row's ids, equal for rows that a model cannot tell apart.

    Models store these, so they must never change.
    """
    drawn = np.random.RandomState(0).randint(2**62, size=(ids.shape[1],))
    factors = drawn.astype(np.uint64) * 2 + 1
    mixed = (ids.astype(np.uint64) + 1) * factors
    return ((mixed ^ (mixed >> 29)) * factors[::-1]).sum(axis=1, dtype=np.uint64)
