"""What the head may use of a row: embeddings, numbers, and conditions on single cells."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tabtransformer.ids import ColumnSpec
from tabtransformer.model.columns import IdLookup
from tabtransformer.model.encoder import Encoders
from tabtransformer.model.gp_head import holds
from tabtransformer.model.inference import in_batches
from tabtransformer.table.vocabulary import Vocabulary

LEAST_CHANCE = 1e-4
WHITENING, SHRINKAGE = 0.15, 0.1  # 1 would make all of a token's directions equally strong


@dataclass(frozen=True)
class Design:
    """Rows in the basis."""

    tokens: Tensor  # (rows, tokens, size)
    numbers: Tensor  # (rows, numbers)
    met: Tensor  # (rows, conditions)


class Basis:
    """Features centred and scaled on some labeled rows, and the way back from their weights."""

    def __init__(
        self, vocabulary: Vocabulary, encoders: Encoders, ids: np.ndarray, values: bool
    ) -> None:
        """Each number gives its normal score and, with `values`, its standardised value too."""
        self.encoders = encoders
        self.columns = vocabulary.specs(encoders.settings)

        tokens = self._embed(ids)
        self.token_mean = tokens.mean(dim=0)
        self.whitening = _whitening(tokens - self.token_mean, len(encoders.members))

        numbers = [
            (position, per_id)
            for position, feature in enumerate(vocabulary.features)
            for per_id in feature.trends(values)
        ]
        self.number_at = torch.tensor([position for position, _ in numbers], dtype=torch.long)
        self.number_of = IdLookup([per_id for _, per_id in numbers])

        conditions = [
            (position, *bounds)
            for position, feature in enumerate(vocabulary.features)
            for bounds in feature.conditions(ids[:, position])
        ]
        self.conditions = torch.tensor(conditions, dtype=torch.long).view(-1, 3)
        spreads = torch.tensor([feature.condition_spread for feature in vocabulary.features])
        self.spreads = spreads[self.conditions[:, 0]]
        self.chances = torch.tensor(
            [_chance(self.columns[position], low, high) for position, low, high in conditions]
        )

    def _embed(self, ids: np.ndarray) -> Tensor:
        """Return (rows, tokens, size): a token's embeddings from all encoders, end to end."""
        flat = torch.from_numpy(in_batches(self.encoders, ids))
        by_member = flat.view(len(ids), len(self.encoders.members), len(self.encoders.token_at), -1)
        return by_member.transpose(1, 2).flatten(2)

    def design(self, ids: np.ndarray) -> Design:
        tokens = torch.einsum("rts,tsk->rtk", self._embed(ids) - self.token_mean, self.whitening)
        cells = torch.tensor(ids)
        numbers = self.number_of(cells.index_select(1, self.number_at))
        return Design(tokens, numbers, holds(self.conditions, cells))

    def fold(self, tokens: Tensor, numbers: Tensor, steps: Tensor) -> dict[str, Tensor]:
        """Turn weights of a design's parts, each with a last axis of outputs, into a head's."""
        raw = self.whitening @ tokens  # (tokens, size, outputs)
        bias = -torch.einsum("ts,tso->o", self.token_mean, raw) - self.chances @ steps
        weight = raw.unflatten(1, (len(self.encoders.members), -1)).transpose(0, 1).flatten(0, 2)
        per_id = [torch.zeros(len(column.counts), len(bias)) for column in self.columns]
        lookups = zip(self.number_at, self.number_of.starts, numbers, strict=True)
        for position, start, slope in lookups:
            values = self.number_of.values[start : start + len(per_id[position])]
            per_id[position] += values.outer(slope)
        for (position, low, high), step in zip(self.conditions.tolist(), steps, strict=True):
            per_id[position][low : high + 1] += step
        return {"weight": weight, "bias": bias, "per_id": torch.cat(per_id)}


def _whitening(centred: Tensor, members: int) -> Tensor:
    """Return (tokens, size, size) maps after which a token's variance is 1, on average.

    They whiten a little, so a token's few strong directions do not drown the others.
    """
    rows, tokens, size = centred.shape
    per_member = centred.view(rows, tokens, members, -1).square().mean(dim=(0, 1, 3))
    even = per_member.clamp(min=1e-8).rsqrt().repeat_interleave(size // members)
    scaled = (centred * even).double()
    variances, directions = torch.linalg.eigh(torch.einsum("rts,rtk->tsk", scaled, scaled) / rows)
    factors = (variances.clamp(min=0) + SHRINKAGE) ** -WHITENING
    total = (variances * factors).sum(dim=1).mean().clamp(min=1e-6)
    return even.unsqueeze(1) * (directions * (factors / total).sqrt().unsqueeze(1)).float()


def _chance(column: ColumnSpec, low: int, high: int) -> float:
    share = float(column.counts[low : high + 1].sum() / column.counts.sum())
    return min(max(share, LEAST_CHANCE), 1 - LEAST_CHANCE)
