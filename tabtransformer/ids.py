"""What `table` hands to `model`: one integer id per cell, and how often each id occurs."""

from dataclasses import dataclass

MISSING = 0
UNSEEN = 1  # a category that is rare, or that the vocabulary never met
FIRST_VALUE = 2  # categories follow by falling count, a number's levels by rising value


@dataclass(frozen=True)
class IdCounts:
    """One column as the model sees it: `counts[i]` unlabeled rows hold id `i`."""

    numeric: bool
    counts: tuple[int, ...]
