"""A network without the transformer, for `export --fast` to teach."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tabtransformer.backbone.encoder import Linear

HIDDEN = 32


class Student(nn.Module):
    """(rows, columns) ids -> (rows, outputs): the sum of a vector per cell, through a small MLP.

    The vector's last numbers go straight to the outputs.
    """

    name = head_kind = "student"
    batch_rows = 4096
    starts: Tensor

    def __init__(self, sizes: Sequence[int], outputs: int, generator: torch.Generator) -> None:
        """`sizes` has each column's number of ids."""
        super().__init__()
        self.table = nn.Parameter(torch.zeros(sum(sizes), HIDDEN + outputs))
        self.mix = Linear(HIDDEN, HIDDEN, generator)
        self.output = Linear(HIDDEN, outputs, generator)
        self.register_buffer(
            "starts", torch.from_numpy(np.cumsum([0, *sizes])[:-1]), persistent=False
        )

    def forward(self, ids: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # ONNX would make a loop of the other
            return self.from_sums(self.cells(ids).sum(dim=1))
        return self.from_sums(
            nn.functional.embedding_bag(ids + self.starts, self.table, mode="sum")
        )

    def cells(self, ids: Tensor) -> Tensor:
        """(rows, columns) -> (rows, columns, size)."""
        return nn.functional.embedding(ids + self.starts, self.table)

    def from_sums(self, sums: Tensor) -> Tensor:
        hidden = sums[:, :HIDDEN].relu()
        return sums[:, HIDDEN:] + self.output(hidden + self.mix(hidden).relu())
