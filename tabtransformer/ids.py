"""What `table` hands to `model`: one integer id per cell, and what each id stands for."""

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


class IdCounts:
    """Only for opening pickles of release 0.1, which name it. See `scoring/pickles.py`."""
