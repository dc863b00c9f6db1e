"""The prior over functions: how much each column, and each condition on it, may matter."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tabtransformer.finetuning.gp.basis import Basis, Design
from tabtransformer.model.gp_head import similarity

BIAS_VARIANCE = 2.0
# The median variance of each part of the function. The last two grow to it with the labels.
EMBEDDINGS, NUMBERS, STEPS, INTERACTIONS = 0.5, 0.25, 0.1, 0.5
GROWN_ROWS = 200
NOISE, LEAST_NOISE = 0.2, 1e-3  # of a regression's standardised label
# Standard deviations of the log of a share of a part's variance. Wide ones favour few columns.
COLUMN_SPREAD, OWN_SPREAD = 1.5, 0.5  # a column's in all parts, and within one


@dataclass(frozen=True)
class Variances:
    """One draw from the prior: the variance of each weight."""

    tokens: Tensor  # (tokens,)
    numbers: Tensor  # (numbers,)
    steps: Tensor  # (conditions,)
    rates: Tensor  # (conditions,), how fast similarity falls when two rows differ on one
    interactions: Tensor  # ()
    noise: Tensor  # ()


class Prior:
    """Maps a standard normal vector of `size` to variances, so the sampler sees no scales."""

    def __init__(self, basis: Basis, rows: int) -> None:
        grown = min(rows / GROWN_ROWS, 1)
        self.medians = torch.tensor([EMBEDDINGS, NUMBERS, grown * STEPS, 1, grown * INTERACTIONS])
        self.token_at, self.number_at = basis.encoders.token_at, basis.number_at
        self.condition_at = basis.conditions[:, 0]
        columns = len(basis.columns)
        self.sizes = [5, 1, columns, 4 * columns, len(self.number_at), len(self.condition_at)]
        self.size = sum(self.sizes)
        # Every column starts with the same share, however many conditions it has.
        self.variation = basis.chances * (1 - basis.chances)
        per_column = torch.zeros(columns).index_add(0, self.condition_at, self.variation)
        self.log_share = (self.variation / per_column[self.condition_at].clamp(min=0.1)).log()
        self.spread = basis.spreads

    def __call__(self, normal: Tensor) -> Variances:
        amplitudes, noise, shared, own, per_number, per_condition = normal.split(self.sizes)
        totals = self.medians * amplitudes.exp()
        columns = COLUMN_SPREAD * shared + OWN_SPREAD * own.view(4, -1)
        conditions = columns[2:, self.condition_at] + self.log_share + self.spread * per_condition
        steps, rates = totals[2:4, None] * conditions.softmax(dim=1) / self.variation
        return Variances(
            tokens=totals[0] * columns[0, self.token_at].softmax(dim=0),
            numbers=totals[1]
            * (columns[1, self.number_at] + OWN_SPREAD * per_number).softmax(dim=0),
            steps=steps,
            rates=rates,
            interactions=totals[4],
            noise=LEAST_NOISE + NOISE * (2 * noise[0]).exp(),
        )


class Kernel:
    """The covariance of the function's values at some rows, for any variances."""

    def __init__(self, basis: Basis, design: Design) -> None:
        self.met = design.met
        self.features = torch.cat([design.numbers, design.met - basis.chances], dim=1)
        by_token = design.tokens.transpose(0, 1)
        self.grams = (by_token @ by_token.mT).flatten(1)

    def __call__(self, variances: Variances) -> Tensor:
        embeddings = (variances.tokens @ self.grams).view(len(self.met), -1)
        weighted = self.features * torch.cat([variances.numbers, variances.steps])
        interactions = variances.interactions * similarity(self.met, self.met, variances.rates)
        return embeddings.addmm(weighted, self.features.T) + interactions + BIAS_VARIANCE
