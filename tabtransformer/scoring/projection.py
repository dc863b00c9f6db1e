"""Compact embeddings: scores on the principal directions of the unlabeled rows' embeddings."""

import numpy as np
import torch
from torch import Tensor

from tabtransformer.backbone.encoder import Encoders
from tabtransformer.backbone.runtime import in_batches, reproducible_sums
from tabtransformer.heads.base import Weights

MOST_WIDTH = 256
MOST_ROWS, MOST_CELLS = 4096, 1 << 25  # that it is fitted on
SPARE_DIRECTIONS, ITERATIONS = 16, 2


@reproducible_sums()
def fit_projection(encoders: Encoders, ids: np.ndarray) -> Weights:
    """Return the `mean`, and the `directions` by falling variance. Few rows give fewer of them."""
    rows = torch.from_numpy(
        in_batches(encoders, ids[: min(MOST_ROWS, MOST_CELLS // encoders.width)])
    )
    rows = rows - (mean := rows.mean(dim=0))
    count = min(MOST_WIDTH + SPARE_DIRECTIONS, *rows.shape)
    span = torch.randn(encoders.width, count, generator=torch.Generator().manual_seed(0))
    for _ in range(ITERATIONS):
        span = torch.linalg.qr(rows.T @ (rows @ span)).Q
    scores = rows @ span
    directions = (span @ torch.linalg.eigh(scores.T @ scores).eigenvectors.flip(1))[:, :MOST_WIDTH]
    signs = directions.gather(0, directions.abs().argmax(dim=0, keepdim=True)).sign()
    return {"mean": mean, "directions": (directions * signs).half().contiguous()}


class Projected(torch.nn.Module):
    """The encoders, then the first directions: (rows, columns) ids -> (rows, width)."""

    def __init__(self, encoders: Encoders, projection: Weights, width: int) -> None:
        super().__init__()
        device, directions = encoders.token_at.device, projection["directions"][:, :width].float()
        self.encoders, self.mean = encoders, projection["mean"].to(device)
        self.directions = torch.nn.functional.pad(directions, (0, width - directions.shape[1])).to(
            device
        )

    def forward(self, ids: Tensor) -> Tensor:
        return (self.encoders(ids) - self.mean) @ self.directions
