"""The `gp` head as a model holds it: its scores, its stored form and its intervals."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Self

import numpy as np
import scipy
import torch
from scipy.special import expit, logit
from torch import Tensor

from tabtransformer.backbone.ids import FIRST_VALUE
from tabtransformer.backbone.runtime import in_batches
from tabtransformer.errors import UserError
from tabtransformer.features.drift import FarCells
from tabtransformer.heads import base
from tabtransformer.heads.base import EncoderHead, Link, Manifest, Pretrained, Training, Weights
from tabtransformer.heads.gp.fit import MOST_ROWS, fit_classes
from tabtransformer.heads.gp.noise import FREEDOM
from tabtransformer.heads.gp.process import FittedProcess, Uncertainty, holds
from tabtransformer.heads.gp.values import fit_values
from tabtransformer.labels.splits import draw_order

# Widths multiply a logarithm, so a few wild labels could lift a bound by orders of magnitude. They
# lift it to this many times the link's ceiling at most.
MOST_CEILINGS = 2.0
IDLE_SHARE = 0.1  # of a standard deviation, and so a hundredth of the variance
UNCERTAINTY = "uncertainty."  # the prefix of its stored tensors


class GaussianProcessHead(EncoderHead):
    """A Gaussian process on the frozen encoders' embeddings and on the ids themselves."""

    name = "gp"
    head: FittedProcess

    def __init__(
        self, backbone: Pretrained, tensors: Weights, probits: bool, uncertainty: Uncertainty | None
    ) -> None:
        sizes = base.id_sizes(backbone.vocabulary)
        super().__init__(backbone, FittedProcess(sizes, probits, **tensors))
        self.uncertainty = uncertainty

    @classmethod
    def fit(cls, backbone: Pretrained, training: Training) -> tuple[Self, Link]:
        classes, train, seed = training.classes, training.train, training.seed
        if classes:
            link, solved = (
                Link(classes),
                fit_classes(backbone, train, classes, seed, training.hints),
            )
        else:
            link, solved = fit_values(backbone, train, seed, training.hints)
        head = cls(backbone, solved.tensors, classes == 2, solved.uncertainty)
        noise = 1.0 if classes else float(solved.uncertainty.deviation(0, torch.zeros(()), 1.0))
        head._drop_idle_embeddings(train.ids[draw_order(train.labels, seed)[:MOST_ROWS]], noise)
        return head, link

    @torch.no_grad()
    def _drop_idle_embeddings(self, ids: np.ndarray, noise: float) -> None:
        """Replace the embeddings' part of the scores by its mean, if it hardly varies on some rows.

        It must be small beside both the scores and a label's `noise`. Scoring then skips the
        encoders, which are most of its work.
        """
        head, embeddings = self.head, torch.from_numpy(in_batches(self.encoders, ids))
        own, whole = embeddings @ head.weight, head.latent(embeddings, torch.tensor(ids))
        limit = IDLE_SHARE * whole.std(dim=0, correction=0).clamp(max=noise)
        if (own.std(dim=0, correction=0) <= limit).all():
            head.bias, head.weight = head.bias + own.mean(dim=0), torch.zeros_like(head.weight)
            head.needs_embeddings = False

    @classmethod
    def blank(cls, backbone: Pretrained, manifest: Manifest, weights: Weights) -> Self:
        stored = base.pop_prefixed(UNCERTAINTY, weights)
        uncertainty = Uncertainty.from_tensors(stored) if stored else None
        tensors = base.pop_prefixed("head.", dict(weights))  # the labeled rows set their shapes
        return cls(backbone, tensors, manifest["probits"], uncertainty)

    def stored(self) -> tuple[Manifest, Weights]:
        manifest, weights = super().stored()
        if self.uncertainty:
            weights |= base.prefixed(UNCERTAINTY, self.uncertainty.tensors())
        return manifest | {"probits": self.head.has_probits}, weights

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.encoders(ids) if self.head.needs_embeddings else None, ids)

    def cell_inputs(self, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
        by_id = self.head.id_values(ids), torch.arange(ids.shape[1])
        met = holds(self.head.conditions, ids).unsqueeze(2), self.head.conditions[:, 0]
        return [*(self.tokens(ids) if self.head.needs_embeddings else ()), by_id, met]

    def from_cell_inputs(self, inputs: list[Tensor]) -> Tensor:
        *tokens, by_id, met = inputs
        embeddings = self.contextualised(tokens) if tokens else None
        latent = self.head.latent_of(embeddings, by_id, met.squeeze(2))
        return self.head.outputs(latent)

    def intervals(self, link: Link) -> base.Bounds:
        if self.uncertainty is None:
            raise UserError(
                "This model was stored without the uncertainty of its gp head. For intervals, "
                "fine-tune it again."
            )
        return Intervals(self, link, self.uncertainty)


class Intervals:
    """Bounds on each row's value or probability, from the posterior's variance."""

    def __init__(self, network: GaussianProcessHead, link: Link, uncertainty: Uncertainty) -> None:
        self.network, self.head, self.link = network, network.head, link
        self.uncertainty, self.stretch = uncertainty, uncertainty.stretch
        self.variance = cache(partial(uncertainty.variance, network.encoders))

    def __call__(
        self, ids: np.ndarray, number: int, level: float, far: Sequence[FarCells]
    ) -> np.ndarray:
        """Return (rows, 2) bounds, for the class with this number or for a regression's value."""
        bounds = self._bounds(ids, number, level)
        return self._widened(bounds, ids, number, far) if far else bounds

    def _bounds(self, ids: np.ndarray, number: int, level: float) -> np.ndarray:
        output = number if self.link.classes > 2 else 0
        variance = self.variance(output)

        def with_deviation(batch: Tensor) -> Tensor:
            embeddings = self.network.encoders(batch)
            latent = self.head.latent(embeddings, batch)
            noise = 1.0 if self.link.tilt is None else self.link.noise_scale(latent)
            deviation = self.uncertainty.deviation(output, variance(embeddings, batch), noise)
            return torch.cat([latent, deviation.unsqueeze(1)], dim=1)

        both = torch.from_numpy(in_batches(with_deviation, ids)).double()
        errors = scipy.stats.norm() if self.link.classes else scipy.stats.t(FREEDOM)
        latent, reach = both[:, :-1], float(errors.ppf((1 + level) / 2)) * both[:, -1]
        middle = latent[:, number] * self.stretch[output]
        low, high = (self._at(latent, number, middle + side * reach) for side in (-1, 1))
        if (log_widths := self.uncertainty.log_widths) is not None:
            reach = reach * log_widths[torch.tensor(ids) + self.head.starts].sum(dim=1).exp()
            most = high.clamp(min=MOST_CEILINGS * (self.link.ceiling or np.inf))
            low, high = (self.link.median(middle + side * reach) for side in (-1, 1))
            high = high.minimum(most)
        # A mean can lie outside its quantiles, where the distribution is very skewed.
        expected = self.link.expected(self.head.outputs(latent))
        expected = expected[:, number] if self.link.classes else expected
        return torch.stack([low.minimum(expected), high.maximum(expected)], dim=1).numpy()

    def _widened(
        self, bounds: np.ndarray, ids: np.ndarray, number: int, far: Sequence[FarCells]
    ) -> np.ndarray:
        """Widen the bounds of rows with a cell far outside the known range.

        Such a cell is scored as if it lay at the range's end. The true score may go on moving as it
        does within the range, in either direction, or in a way that no label has shown, which
        doubles its variance.
        """
        rows = np.unique(np.concatenate([each.rows for each in far]))
        ids, moves = ids[rows], np.zeros(len(rows))
        scores = self.link.scores(self.network, ids, number)
        for cells in (each.among(rows) for each in far):
            swings, highest = [], len(cells.known.feature.id_counts) - 1
            for other, spans in ((cells.known.middle_id, 1), (FIRST_VALUE, 2), (highest, 2)):
                moved = ids[cells.rows]
                moved[:, cells.place] = other
                change = self.link.scores(self.network, moved, number) - scores[cells.rows]
                swings.append(np.abs(change) / spans)
            moves[cells.rows] += (1 + cells.excess) * np.max(swings, axis=0)
        own = logit(bounds[rows]) if self.link.classes else bounds[rows]
        reaches = np.hypot(2**0.5 * (own - scores[:, None]), moves[:, None])
        own, bounds = scores[:, None] + reaches * [-1, 1], bounds.copy()
        bounds[rows] = expit(own) if self.link.classes else own.clip(min=self.link.floor)
        return bounds

    def _at(self, latent: Tensor, number: int, own: Tensor) -> Tensor:
        """Return the value, or the class's probability, if the process had the value `own`."""
        if not self.link.classes:
            return self.link.median(own)
        moved = -own.unsqueeze(1).repeat(1, 2) if self.link.classes == 2 else latent.clone()
        moved[:, number] = own
        return self.link.expected(self.head.outputs(moved))[:, number]
