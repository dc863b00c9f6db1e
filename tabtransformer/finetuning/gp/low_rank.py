"""The head for many labels: the same prior at a fixed rank, so time grows in step with the rows.

The sampled variances came from a part of the rows. All rows then rescale them group by group, by
MacKay's evidence update, and can give single ids an effect of their own.
"""

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from tabtransformer.finetuning.gp.basis import Basis, Design
from tabtransformer.finetuning.gp.prior import BIAS_VARIANCE, LEAST_NOISE, Variances
from tabtransformer.finetuning.gp.sampling import Sample, probit_slopes
from tabtransformer.model.gp_head import similarity

EMBEDDING_RANK, ANCHORS = 256, 1024
ROUNDS, PLAIN_ROUNDS = 9, 3  # Newton steps; the first few leave the variances alone
CHUNK_ROWS = 4096
ID_VARIANCES = torch.logspace(-5, 0, 16)


class _Features:
    """Rows as features whose weights are standard normal under the prior."""

    def __init__(self, basis: Basis, part: Design, variances: Variances, anchors: Tensor) -> None:
        self.basis, self.variances, self.anchors = basis, variances, anchors
        scale = variances.tokens.sqrt().unsqueeze(1).expand(part.tokens.shape[1:]).flatten()
        directions = torch.linalg.svd(part.tokens.flatten(1) * scale, full_matrices=False).Vh
        self.projection = (directions[:EMBEDDING_RANK] * scale).T
        values, vectors = torch.linalg.eigh(similarity(anchors, anchors, variances.rates).double())
        kept = values > 1e-3
        self.nystrom = (vectors[:, kept] * (variances.interactions / values[kept]).sqrt()).float()
        self.sizes = [
            1,
            self.projection.shape[1],
            self.nystrom.shape[1],
            len(variances.numbers),
            len(variances.steps),
        ]
        whole_parts = torch.arange(3).repeat_interleave(torch.tensor(self.sizes[:3]))
        self.groups = torch.cat([whole_parts, 3 + basis.number_at, 3 + basis.conditions[:, 0]])

    def __call__(self, design: Design) -> Tensor:
        parts = [
            torch.full((len(design.met), 1), BIAS_VARIANCE**0.5),
            design.tokens.flatten(1) @ self.projection,
            similarity(design.met, self.anchors, self.variances.rates) @ self.nystrom,
            design.numbers * self.variances.numbers.sqrt(),
            (design.met - self.basis.chances) * self.variances.steps.sqrt(),
        ]
        return torch.cat(parts, dim=1)

    def fold(self, weights: Tensor) -> dict[str, Tensor]:
        bias, embedding, interactions, numbers, steps = weights.split(self.sizes)
        tensors = self.basis.fold(
            (self.projection @ embedding).unflatten(0, (len(self.variances.tokens), -1)),
            numbers * self.variances.numbers.sqrt().unsqueeze(1),
            steps * self.variances.steps.sqrt().unsqueeze(1),
        )
        return tensors | {
            "bias": tensors["bias"] + BIAS_VARIANCE**0.5 * bias[0],
            "anchors": self.anchors.bool(),
            "rates": self.variances.rates.unsqueeze(0),
            "coefficients": (self.nystrom @ interactions).unsqueeze(0),
        }


def head_tensors(
    basis: Basis, part: Design, samples: list[Sample], ids: np.ndarray, targets: Tensor, signs: bool
) -> dict[str, Tensor]:
    """`part` is the design that the samples came from; `ids` are all rows, in random order."""
    mean = Variances(
        *(
            torch.stack([getattr(sample.variances, field.name) for sample in samples]).mean(dim=0)
            for field in fields(Variances)
        )
    )
    features = _Features(basis, part, mean, basis.design(ids[:ANCHORS]).met)
    matrix = torch.empty(len(ids), sum(features.sizes))
    for start in range(0, len(ids), CHUNK_ROWS):
        matrix[start : start + CHUNK_ROWS] = features(basis.design(ids[start : start + CHUNK_ROWS]))
    sizes = [len(column.counts) for column in basis.columns]
    solver = _Solver(matrix, features.groups, torch.tensor(ids).long(), sizes)
    noise = None if signs else float(mean.noise)
    weights, per_id = zip(*(solver.fit(target, noise) for target in targets.T), strict=True)
    tensors = features.fold(torch.stack(weights, dim=1))
    return tensors | {"per_id": tensors["per_id"] + torch.stack(per_id, dim=1)}


@dataclass(frozen=True)
class _Solver:
    matrix: Tensor  # (rows, features)
    groups: Tensor  # (features,)
    ids: Tensor  # (rows, columns)
    sizes: list[int]  # each column's number of ids

    def fit(self, target: Tensor, noise: float | None) -> tuple[Tensor, Tensor]:
        """Return one output's weights and its ids' effects. With no noise, targets are signs."""

        def slopes(latent: Tensor) -> tuple[Tensor, Tensor]:
            if noise is None:
                return probit_slopes(target, latent)
            return (target - latent) / noise, torch.full_like(latent, 1 / noise)

        weights = torch.zeros(len(self.groups), dtype=torch.float64)
        scales = torch.ones(int(self.groups.max()) + 1, dtype=torch.float64)
        effects = [torch.zeros(size) for size in self.sizes]
        latent = torch.zeros(len(target))
        for turn in range(ROUNDS):
            slope, curvature = slopes(latent)
            precision = 1 / scales[self.groups]
            covariance = torch.linalg.inv(self._gram(curvature) + precision.diag())
            step = covariance @ ((slope @ self.matrix).double() - precision * weights)
            weights += step
            latent += self.matrix @ step.float()
            if not PLAIN_ROUNDS <= turn + 1 < ROUNDS:
                continue
            determined = 1 - precision * covariance.diagonal()
            # One made-up weight of the sampled size keeps a group from vanishing.
            squares = self.groups.bincount(weights.square()) + 1
            scales = squares / (self.groups.bincount(determined) + 1)
            if noise is not None:
                free = max(len(target) - float(determined.sum()), 1)
                noise = LEAST_NOISE + float((target - latent).square().sum()) / free
            for cells, effect in zip(self.ids.T, effects, strict=True):
                change = _id_effects(cells, *slopes(latent), effect) - effect
                effect += change
                latent += change[cells]
        return weights.float(), torch.cat(effects)

    def _gram(self, curvature: Tensor) -> Tensor:
        gram = torch.zeros(len(self.groups), len(self.groups), dtype=torch.float64)
        chunks = zip(self.matrix.split(CHUNK_ROWS), curvature.split(CHUNK_ROWS), strict=True)
        for rows, weights in chunks:
            gram += (rows.T * weights) @ rows
        return gram


def _id_effects(cells: Tensor, slope: Tensor, curvature: Tensor, effects: Tensor) -> Tensor:
    """Return a Newton step's effect per id, under the variance with the highest evidence."""
    information = cells.bincount(curvature, len(effects))
    pull = cells.bincount(slope, len(effects)) + information * effects
    variances = ID_VARIANCES.unsqueeze(1)
    shrinkage = 1 + variances * information
    evidence = (variances * pull.square() / shrinkage - shrinkage.log()).sum(dim=1)
    return (variances * pull / shrinkage)[evidence.argmax()]
