"""The `gp` head for many labels: the same prior at a fixed rank, so time is linear in the rows.

The prior was adapted to a part of the rows. All rows then rescale its variances group by group, by
MacKay's evidence update, and can give single ids an effect of their own.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tabtransformer.backbone.encoder import Encoders
from tabtransformer.heads.base import Weights
from tabtransformer.heads.gp.basis import Basis, embedded
from tabtransformer.heads.gp.posterior import probit_slopes
from tabtransformer.heads.gp.prior import LEAST_NOISE, Prior
from tabtransformer.heads.gp.process import Design, similarity
from tabtransformer.labels.splits import surplus
from tabtransformer.labels.target import Examples

EMBEDDING_RANK, MOST_SINGLE_FEATURES = 256, 1536
NEWTON_STEPS, PLAIN_STEPS = 9, 3  # the first few leave the variances alone
CHUNK_ROWS = 1024
ID_VARIANCES = torch.logspace(-5, 0, 16)


class Features:
    """Turns ids into a fixed number of features, whose weights are standard normal a priori."""

    def __init__(self, encoders: Encoders, basis: Basis, part: Design, prior: Prior) -> None:
        """Choose the features on `part`, the rows that the prior was adapted to."""
        self.encoders, self.basis, self.anchors = encoders, basis, part.met
        self.bias, self.noise = prior.bias.mean().sqrt(), float(prior.noise.mean())
        self.rates, self.interactions = prior.rates[0], prior.interactions.mean(dim=0)
        self.scales = (prior.variances + prior.means.square()).mean(dim=0).sqrt()

        self.embedded = width = basis.part_sizes[0]
        scaled = part.features * self.scales
        directions = torch.linalg.svd(scaled[:, :width], full_matrices=False).Vh
        self.projection = (directions[:EMBEDDING_RANK] * self.scales[:width]).T
        strongest = scaled[:, width:].square().sum(dim=0).argsort(descending=True, stable=True)
        self.single = width + strongest[:MOST_SINGLE_FEATURES].sort().values
        values, vectors = torch.linalg.eigh(self._similarity(self.anchors).double())
        kept = values > 1e-3 * self.interactions.sum()
        self.nystrom = (vectors[:, kept] * values[kept].rsqrt()).float()

        self.sizes = [1, self.projection.shape[1], self.nystrom.shape[1], len(self.single)]
        whole_parts = torch.arange(3).repeat_interleave(torch.tensor(self.sizes[:3]))
        columns = basis.terms.columns.repeat_interleave(basis.terms.sizes)[self.single]
        self.groups = torch.cat([whole_parts, 3 + columns])

    def _similarity(self, met: Tensor) -> Tensor:
        return torch.einsum(
            "s,sra->ra", self.interactions, similarity(met, self.anchors, self.rates)
        )

    def __call__(self, ids: np.ndarray) -> Tensor:
        design = self.basis.design(embedded(self.encoders, ids))
        parts = [
            self.bias.expand(len(ids), 1),
            design.features[:, : self.embedded] @ self.projection,
            self._similarity(design.met) @ self.nystrom,
            design.features[:, self.single] * self.scales[self.single],
        ]
        return torch.cat(parts, dim=1)

    def fold(self, weights: Tensor) -> Weights:
        """Turn (features, outputs) weights into the tensors of a `FittedProcess`."""
        bias, embedding, interactions, single = weights.split(self.sizes)
        linear = torch.zeros(len(self.scales), weights.shape[1])
        linear[: self.embedded] = self.projection @ embedding
        linear[self.single] = single * self.scales[self.single].unsqueeze(1)
        tensors = self.basis.fold(linear)
        return tensors | {
            "bias": tensors["bias"] + self.bias * bias[0],
            "anchors": self.anchors.bool(),
            "rates": self.rates,
            "coefficients": self.interactions.view(-1, 1, 1) * (self.nystrom @ interactions),
        }


class Solution(NamedTuple):
    """The fit of one output, or of several, stacked along the last dimension."""

    weights: Tensor
    per_id: Tensor
    left_out: Tensor  # the function at each row, about as it would be without that row's label
    variance: Tensor  # of that, on average
    noise: Tensor  # of a regression's label


def head_tensors(
    features: Features, train: Examples, targets: Tensor, signs: bool, noises: Tensor
) -> tuple[Weights, Solution]:
    """Fit (outputs, rows) targets. `noises` has a factor on each row's noise, 1 on average."""
    ids, copies = train.ids, torch.tensor(train.relative_weights).float()
    matrix = torch.empty(len(ids), sum(features.sizes))
    for start in range(0, len(ids), CHUNK_ROWS):
        matrix[start : start + CHUNK_ROWS] = features(ids[start : start + CHUNK_ROWS])
    evidence = copies.clamp(max=1)
    if not signs:
        evidence[torch.tensor(surplus(ids))] = 1e-6  # and not 0, since the noise is divided by it
    cells, sizes = torch.tensor(ids).long(), features.basis.sizes
    solver = _Solver(matrix, features.groups, cells, sizes, noises, copies, evidence)
    each = (solver.fit(target, None if signs else features.noise) for target in targets)
    solution = Solution(*(torch.stack(parts, dim=-1) for parts in zip(*each, strict=True)))
    tensors = features.fold(solution.weights)
    return tensors | {"per_id": tensors["per_id"] + solution.per_id}, solution


@dataclass(frozen=True)
class _Solver:
    """Newton's method for the features' weights, and for an effect of each single id."""

    matrix: Tensor  # (rows, features)
    groups: Tensor  # (features,)
    ids: Tensor  # (rows, columns)
    sizes: list[int]  # each column's number of ids
    noises: Tensor  # (rows,)
    copies: Tensor  # (rows,), the rows' weights, 1 on average
    evidence: Tensor  # (rows,), what they count for the variances: 1 at most

    def fit(self, target: Tensor, noise: float | None) -> Solution:
        """Fit one output. `noise` is a regression's first noise variance, and None for classes."""
        # Once the variances are settled, further steps count each row fully.
        counts, further = self.evidence, PLAIN_STEPS * bool((self.copies > self.evidence).any())

        def slopes(latent: Tensor) -> tuple[Tensor, Tensor]:
            if noise is None:
                slope, curvature = probit_slopes(target, latent)
                return counts * slope, counts * curvature
            noises = noise * self.noises / counts
            return (target - latent) / noises, 1 / noises

        weights = torch.zeros(len(self.groups), dtype=torch.float64)
        scales = torch.ones(int(self.groups.max()) + 1, dtype=torch.float64)
        effects = [torch.zeros(size) for size in self.sizes]
        latent, variance = torch.zeros(2, len(target))
        for turn in range(NEWTON_STEPS + further):
            if turn == NEWTON_STEPS:
                counts = self.copies
            slope, curvature = slopes(latent)
            precision = 1 / scales[self.groups]
            covariance = torch.linalg.inv(self._gram(curvature) + precision.diag())
            step = covariance @ ((slope @ self.matrix).double() - precision * weights)
            weights += step
            latent += self.matrix @ step.float()
            if not PLAIN_STEPS <= turn + 1 < NEWTON_STEPS:
                continue
            determined = 1 - precision * covariance.diagonal()
            # One made-up weight of the prior's size keeps a group from vanishing.
            squares = self.groups.bincount(weights.square()) + 1
            scales = squares / (self.groups.bincount(determined) + 1)
            if noise is not None:
                # The ids' effects use up rows too, or they would take the noise for their own.
                free = max(float(counts.sum() - determined.sum() - curvature @ variance), 1)
                misses = counts * (target - latent).square() / self.noises
                noise = LEAST_NOISE + float(misses.sum()) / free
            variance = torch.zeros(len(target))
            for cells, effect in zip(self.ids.T, effects, strict=True):
                better, unsure = _id_effects(cells, *slopes(latent), effect)
                effect += (change := better - effect)
                latent += change[cells]
                variance += unsure[cells]
        variance *= self.evidence / self.copies.clamp(max=1)  # a surplus row's ids are well known
        chunks, single = self.matrix.split(CHUNK_ROWS), covariance.float()
        variance += torch.cat([(rows @ single * rows).sum(dim=1) for rows in chunks])
        slope, curvature = slopes(latent)
        variance /= (1 - curvature * variance).clamp(min=0.05)  # without the row's own label
        left_out, found = latent - slope * variance, torch.tensor(noise or 0.0)
        usual = (self.copies * variance).mean()
        return Solution(weights.float(), torch.cat(effects), left_out, usual, found)

    def _gram(self, curvature: Tensor) -> Tensor:
        gram = torch.zeros(len(self.groups), len(self.groups), dtype=torch.float64)
        chunks = zip(self.matrix.split(CHUNK_ROWS), curvature.split(CHUNK_ROWS), strict=True)
        for rows, weights in chunks:
            gram += (rows.T * weights) @ rows
        return gram


def _id_effects(
    cells: Tensor, slope: Tensor, curvature: Tensor, effects: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a Newton step's effect per id and its variance, under the likeliest prior."""
    information = cells.bincount(curvature, len(effects))
    pull = cells.bincount(slope, len(effects)) + information * effects
    variances = ID_VARIANCES.unsqueeze(1)
    shrinkage = 1 + variances * information
    evidence = (variances * pull.square() / shrinkage - shrinkage.log()).sum(dim=1)
    best = evidence.argmax()
    return (variances * pull / shrinkage)[best], (variances / shrinkage)[best]
