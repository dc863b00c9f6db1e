"""The prior over functions: how much each column, and each condition on it, may matter."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tabtransformer.finetuning.gp.basis import Basis, Design
from tabtransformer.model.gp_head import similarity

BIAS_VARIANCE = 2.0
LEAST_NOISE = 1e-3


@dataclass(frozen=True)
class Belief:
    """What is expected of a label before seeing it. Spreads are of log variances."""

    variances: tuple[float, float, float, float] = (1.0, 0.5, 0.1, 0.25)  # of the four parts
    distance: float = 1.0  # the interaction part's summed rates, times the conditions' variances
    amplitude_spread: float = 1.0
    column_spread: float = 1.0  # shared by the parts
    part_spread: float = 0.5  # a column's, within one part
    threshold_spread: float = 2.0
    category_spread: float = 0.5
    tail: float = 0.3
    temperature: float = 1.0
    norm: float = 1.0
    steps: int = 120


@dataclass(frozen=True)
class Variances:
    """One draw from a belief: the prior variance of each weight."""

    tokens: Tensor  # (tokens,)
    numbers: Tensor  # (numbers,)
    steps: Tensor  # (conditions,)
    rates: Tensor  # (conditions,)
    interactions: Tensor  # ()
    noise: Tensor  # (), of a regression's label


class Prior:
    """Maps a standard normal vector of `size` to variances, so the sampler sees no scales."""

    def __init__(self, basis: Basis, belief: Belief) -> None:
        self.belief = belief
        self.token_at, self.number_at = basis.encoders.token_at, basis.number_at
        self.condition_at = basis.conditions[:, 0]
        columns = len(basis.columns)
        self.sizes = [6, columns, 4 * columns, len(self.number_at), len(self.condition_at)]
        self.size = sum(self.sizes)
        # Every column starts with the same share, however many conditions it has.
        self.variation = basis.chances * (1 - basis.chances)
        per_column = torch.zeros(columns).index_add(0, self.condition_at, self.variation)
        self.log_share = (self.variation / per_column[self.condition_at].clamp(min=0.1)).log()
        numeric = torch.tensor([column.numeric for column in basis.columns])[self.condition_at]
        self.spread = torch.where(numeric, belief.threshold_spread, belief.category_spread)

    def __call__(self, normal: Tensor) -> Variances:
        belief = self.belief
        amplitudes, shared, own, per_number, per_condition = normal.split(self.sizes)

        def heavy(x: Tensor) -> Tensor:
            return x + belief.tail * x.relu().square()

        columns = belief.column_spread * heavy(shared) + belief.part_spread * own.view(4, -1)
        conditions = self.log_share + self.spread * heavy(per_condition)
        scale = (belief.amplitude_spread * amplitudes).exp()
        total = scale[:4] * torch.tensor(belief.variances)

        def shares(x: Tensor, base: Tensor) -> Tensor:
            return (x - belief.norm * x.logsumexp(0) - (1 - belief.norm) * base.logsumexp(0)).exp()

        def per_unit(part: int) -> Tensor:
            x = columns[part, self.condition_at] + conditions
            return shares(x, self.log_share + self.spread**2 / 2) / self.variation

        tokens = columns[0, self.token_at]
        numbers = columns[1, self.number_at] + belief.part_spread * per_number
        return Variances(
            total[0] * shares(tokens, 0 * tokens.detach()),
            total[1] * shares(numbers, 0 * numbers.detach()),
            total[2] * per_unit(2),
            belief.distance * scale[4] * per_unit(3),
            total[3],
            LEAST_NOISE + 0.2 * (2 * amplitudes[5]).exp(),
        )


class Kernel:
    """The covariance of the function's values at some rows, for any variances."""

    def __init__(self, basis: Basis, design: Design) -> None:
        self.design = design
        self.centred = design.met - basis.chances
        by_token = design.tokens.transpose(0, 1)
        self.grams = (by_token @ by_token.mT).flatten(1)

    def __call__(self, variances: Variances) -> Tensor:
        met = self.design.met
        features = torch.cat([self.design.numbers, self.centred], dim=1)
        weighted = features * torch.cat([variances.numbers, variances.steps])
        linear = (variances.tokens @ self.grams).view(len(met), -1).addmm(weighted, features.T)
        interactions = variances.interactions * similarity(met, met, variances.rates)
        return linear + interactions + BIAS_VARIANCE
