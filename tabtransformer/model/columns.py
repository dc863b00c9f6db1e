"""A fixed value for each id of each column, in one lookup.

Pickles of release 0.1 name this module, so it must not move.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn


class IdLookup(nn.Module):
    """(rows, columns) ids -> (rows, columns) values."""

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
