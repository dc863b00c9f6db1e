"""The features of a Gaussian-process head, from a row's embeddings and ids."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tabtransformer.model.encoder import Encoders
from tabtransformer.model.gp_head import holds


def by_token(encoders: Encoders, embeddings: Tensor) -> Tensor:
    """(rows, width) -> (rows, tokens, size): a token's embeddings from all encoders, end to end."""
    shape = len(encoders.members), len(encoders.token_at), encoders.settings.width
    return embeddings.unflatten(1, shape).transpose(1, 2).flatten(2)


@dataclass(frozen=True)
class Design:
    """Rows in the basis."""

    features: Tensor  # (rows, features), term by term
    met: Tensor  # (rows, conditions)


@dataclass(frozen=True)
class FeatureMap:
    """Directions of the embeddings, then trends, then steps. Models store these fields."""

    token_mean: Tensor  # (tokens, size)
    projection: Tensor  # (tokens, size, directions)
    trend_at: Tensor  # (trends,), each one's column
    trend_starts: Tensor  # (trends,), where its values per id begin
    trend_values: Tensor
    ranges: Tensor  # (steps, 3): a column, its lowest id and its highest
    chances: Tensor  # (steps,)
    step_scales: Tensor  # (steps,)
    is_condition: Tensor  # (steps,)

    def __call__(self, tokens: Tensor, ids: Tensor) -> Design:
        met = holds(self.ranges, ids)
        parts = [
            torch.einsum("rts,tsk->rtk", tokens - self.token_mean, self.projection).flatten(1),
            self.trend_values[ids.index_select(1, self.trend_at) + self.trend_starts],
            (met - self.chances) * self.step_scales,
        ]
        return Design(torch.cat(parts, dim=1), met[:, self.is_condition])
