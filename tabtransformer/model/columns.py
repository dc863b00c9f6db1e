"""What follows from a column's id counts: its tokens, and a number's normal scores.

Stored backbones rebuild these tables when they load, so the rules here are part of their format.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor, nn

from tabtransformer.ids import FIRST_VALUE, MISSING, IdCounts

RANK_CLIP = 0.005


def _mid_ranks(column: IdCounts) -> np.ndarray:
    counts = np.array(column.counts[FIRST_VALUE:], dtype=np.float64)
    return (counts.cumsum() - counts / 2) / max(counts.sum(), 1)


def normal_scores(column: IdCounts) -> np.ndarray:
    """Return, per id, its rank through the inverse normal distribution; 0 where there is none."""
    scores = np.zeros(len(column.counts), dtype=np.float32)
    if column.numeric:
        ranks = _mid_ranks(column).clip(RANK_CLIP, 1 - RANK_CLIP)
        scores[FIRST_VALUE:] = [NormalDist().inv_cdf(rank) for rank in ranks]
    return scores


def tokens(column: IdCounts, bins: int) -> np.ndarray:
    """Return, per id, its token within the column: a category's own, a number's quantile bin."""
    own = np.arange(len(column.counts))
    if not column.numeric:
        return own
    levels = own[FIRST_VALUE:] - FIRST_VALUE
    if len(levels) > bins:
        levels = np.unique((_mid_ranks(column) * bins).astype(int), return_inverse=True)[1]
    return np.concatenate([[MISSING, MISSING], levels + 1])  # no number is unseen


class IdLookup(nn.Module):
    """A fixed value for each id of each column: (rows, columns) ids -> (rows, columns) values."""

    values: Tensor
    starts: Tensor

    def __init__(self, per_column: Sequence[np.ndarray]) -> None:
        super().__init__()
        values = np.concatenate(per_column) if per_column else np.zeros(0, dtype=np.float32)
        starts = np.cumsum([0, *map(len, per_column)])[:-1]
        self.register_buffer("values", torch.from_numpy(values), persistent=False)
        self.register_buffer("starts", torch.from_numpy(starts), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.values[ids + self.starts]
