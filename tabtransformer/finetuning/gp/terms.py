"""The terms of the head's function. A term is a few features that share one prior variance."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np
import torch
from torch import Tensor


class Kind(IntEnum):
    """The prior network was trained on these numbers."""

    EMBEDDING = 0  # some principal directions of a token
    SURPRISE = 1  # how likely RTD finds it that the cell was replaced
    TREND = 2
    RARITY = 3
    THRESHOLD = 4
    CATEGORY = 5
    BLANK = 6  # a missing or an unseen cell
    RARE_CATEGORIES = 7


# More of these features means a more unusual row, so their sign says something.
SIGNED = (Kind.SURPRISE, Kind.RARITY, Kind.THRESHOLD, Kind.CATEGORY, Kind.BLANK)
CONDITIONS = (Kind.THRESHOLD, Kind.CATEGORY, Kind.BLANK)
DETAILS = 6


@dataclass(frozen=True)
class Terms:
    """Each tensor has an entry per term. None of them depends on a label."""

    kinds: Tensor
    columns: Tensor
    sizes: Tensor  # how many features it has
    variances: Tensor  # what it adds to the function's variance, before the labels are seen
    details: Tensor  # (terms, DETAILS), which mean something else for each kind

    @classmethod
    def of(
        cls, rows: Sequence[tuple[Kind, int, int, float, Sequence[float]]], units: Sequence[int]
    ) -> Self:
        """Each row has a term's fields. Columns that share a number in `units` become one."""
        kinds, columns, sizes, variances, details = zip(*rows, strict=True)
        padded = np.array([[*each, *[0.0] * (DETAILS - len(each))] for each in details])
        return cls(
            torch.tensor(kinds),
            torch.tensor([units[column] for column in columns]).unique(return_inverse=True)[1],
            torch.tensor(sizes),
            torch.tensor(variances, dtype=torch.float32).clamp(min=1e-9),
            torch.tensor(padded, dtype=torch.float32),
        )

    def are(self, kinds: Sequence[Kind]) -> Tensor:
        return torch.isin(self.kinds, torch.tensor(kinds))

    def summed(self, per_feature: Tensor) -> Tensor:
        """(outputs, features) -> (outputs, terms)."""
        sums = per_feature.new_zeros(len(per_feature), len(self.sizes))
        return sums.index_add(1, torch.repeat_interleave(self.sizes), per_feature)

    def spread(self, per_term: Tensor) -> Tensor:
        """(outputs, terms) -> (outputs, features)."""
        return per_term.index_select(1, torch.repeat_interleave(self.sizes))
