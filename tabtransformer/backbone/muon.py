"""Muon (Keller Jordan and others, 2024): a matrix moves along its orthogonalised momentum.

The momentum is AdamW's own, so a checkpoint holds nothing more.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tabtransformer.backbone import kernel
from tabtransformer.backbone.adamw import AdamW
from tabtransformer.backbone.distributed import FlatParameters

STEP_SIZE = 0.3  # of a weight, as a root mean square, per unit of the learning rate
ITERATIONS = 4
COEFFICIENTS = 3.4445, -4.775, 2.0315  # of a polynomial that takes singular values towards 1


def orthogonalised(matrices: Tensor) -> Tensor:
    """Return (n, size, size) matrices with the same singular vectors, and values near 1."""
    linear, cubic, quintic = COEFFICIENTS
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    if kernel.can_orthogonalise(x):
        return kernel.orthogonalise(x.contiguous(), ITERATIONS, COEFFICIENTS)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear
        )
    return x


class Muon:
    """Moves the layers' matrices. They are cut into square blocks, so that one batch holds all."""

    def __init__(self, parameters: FlatParameters, adamw: AdamW) -> None:
        self.flat, self.adamw = parameters.flat, adamw
        places = parameters.split(torch.arange(len(self.flat), device=self.flat.device))
        matrices = [own for name, own in places.items() if ".layers." in name and own.ndim == 2]
        self.size = size = min(matrices[0].shape)
        blocks = (
            block for own in matrices for rows in own.split(size) for block in rows.split(size, 1)
        )
        self.starts = torch.stack(list(blocks))[:, :, 0].flatten()  # of each block's rows

    def _rows(self, flat: Tensor) -> Tensor:
        """Return a view of the row that starts at each place. Whole rows are quicker to copy."""
        return flat.data.unfold(0, self.size, 1)

    @contextmanager
    def replacing_step(self) -> Iterator[None]:
        """Let AdamW take a step, and then take the matrices' part of it anew."""
        before = self._rows(self.flat).index_select(0, self.starts)
        yield
        adamw, size = self.adamw, self.size
        momentum = self._rows(adamw.moments["exp_avg"]).index_select(0, self.starts)
        step = orthogonalised(momentum.view(-1, size, size)).view_as(before)
        after = before.mul_(1 - adamw.rate * adamw.weight_decay)
        after.sub_(step, alpha=adamw.rate * STEP_SIZE * size**0.5)
        self._rows(self.flat).index_copy_(0, self.starts, after)
