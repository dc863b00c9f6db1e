"""The head of the budget 0: the plain sum of the hints, fitted on no label."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import scipy
import torch
from scipy.special import ndtr
from torch import Tensor, nn

from tabtransformer.errors import UserError
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads.base import (
    Bounds,
    Head,
    Link,
    Manifest,
    Pretrained,
    Training,
    Weights,
    id_sizes,
)
from tabtransformer.labels.hints import Hint

SLOPE = 0.5  # in probits per standard deviation of the sum


class HintSum(Head):
    """(rows, columns) ids -> the (rows, 2) logits of two classes, from a number per cell.

    If it `only_ranks`, the positive class's log odds are the sum itself, which has no scale.
    Otherwise the sum is scaled and shifted, to be the probit of that class's probability.
    """

    name = "hints"
    batch_rows = 4096

    def __init__(self, vocabulary: Vocabulary, positive: int, only_ranks: bool) -> None:
        super().__init__()
        sizes, self.only_ranks, self.positive = id_sizes(vocabulary), only_ranks, positive
        self.table = nn.Parameter(torch.zeros(sum(sizes), 1), requires_grad=False)
        self.line = nn.Buffer(torch.tensor([1.0, 0.0]))  # a slope, and a shift
        self.starts = nn.Buffer(torch.tensor([0, *sizes[:-1]]).cumsum(0), persistent=False)

    @classmethod
    def of(cls, vocabulary: Vocabulary, hints: Sequence[Hint], positive: int) -> Self:
        """Return a head that only ranks."""
        head = cls(vocabulary, positive, only_ranks=True)
        for hint in hints:
            start, sign = int(head.starts[hint.place]), 1 if hint.number == positive else -1
            head.table[start : start + len(hint.per_id), 0] += sign * torch.tensor(hint.per_id)
        return head

    def meet_base_rate(self, rate: float, ids: np.ndarray) -> None:
        """Give probabilities from now on, whose mean over these rows is the rate."""
        sums = self.cell_inputs(torch.tensor(ids))[0][0].sum(dim=(1, 2)).double().numpy()
        slope = SLOPE / max(sums.std(), 0.1)  # as when the sample has hardly a hinted row
        reach = 10 + slope * np.abs(sums).max()
        shift = scipy.optimize.brentq(
            lambda own: ndtr(slope * sums + own).mean() - rate, -reach, reach
        )
        self.line[:], self.only_ranks = torch.tensor([slope, shift]), False

    @classmethod
    def fit(cls, backbone: Pretrained, training: Training) -> tuple[Self, Link]:
        raise UserError("The hints head learns from no label. Use the budget 0.")

    @classmethod
    def load(cls, manifest: Manifest, vocabulary: Vocabulary, weights: Weights) -> Self:
        head = cls(vocabulary, manifest["target"]["positive"], manifest["only_ranks"])
        head.load_state_dict(weights)
        return head

    def stored(self) -> tuple[Manifest, Weights]:
        return {"only_ranks": self.only_ranks}, self.state_dict()

    def pretrained(self) -> Pretrained:
        raise UserError("A model from hints alone has no encoders. Give the backbone itself.")

    def intervals(self, link: Link) -> Bounds:
        raise UserError("A model from hints alone has no intervals. Those need labels.")

    def forward(self, ids: Tensor) -> Tensor:
        return self.from_cell_inputs([nn.functional.embedding(ids + self.starts, self.table)])

    def cell_inputs(self, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [(self.table[ids + self.starts], torch.arange(ids.shape[1]))]

    def from_cell_inputs(self, inputs: list[Tensor]) -> Tensor:
        sums = self.line[0] * inputs[0].sum(dim=1) + self.line[1]
        if self.only_ranks:
            no, yes = torch.zeros_like(sums), sums
        else:
            no, yes = torch.special.log_ndtr(-sums), torch.special.log_ndtr(sums)
        return torch.cat([no, yes] if self.positive else [yes, no], dim=1)
