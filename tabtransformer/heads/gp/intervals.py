"""Bounds on a row's value or probability, from the posterior of the `gp` head."""

from collections.abc import Sequence
from functools import cache, partial
from typing import cast

import numpy as np
import torch
from scipy.special import expit, logit
from scipy.stats import norm, t
from torch import Tensor

from tabtransformer.backbone.ids import FIRST_VALUE
from tabtransformer.backbone.runtime import in_batches
from tabtransformer.features.drift import FarCells
from tabtransformer.heads.base import Link, Network
from tabtransformer.heads.gp.head import GaussianProcessHead, Uncertainty

FREEDOM = 10  # the prior network learned the size of a value's error under Student's t


class Intervals:
    def __init__(self, network: Network, link: Link, uncertainty: Uncertainty) -> None:
        self.encoders, self.head = network.encoders, cast(GaussianProcessHead, network.head)
        self.network, self.link, self.stretch = network, link, uncertainty.stretch
        self.deviation = cache(partial(uncertainty.deviation, network.encoders))

    def bounds(self, ids: np.ndarray, number: int, level: float) -> np.ndarray:
        """Return (rows, 2), for the class with this number or for a regression's value."""
        output = number if self.link.classes > 2 else 0
        deviation = self.deviation(output)

        def with_deviation(batch: Tensor) -> Tensor:
            embeddings = self.encoders(batch)
            latent = self.head.latent(embeddings, batch)
            unsure = 1.0 if self.link.tilt is None else self.link.unsureness(latent)
            return torch.cat([latent, deviation(embeddings, batch, unsure).unsqueeze(1)], dim=1)

        both = torch.from_numpy(in_batches(with_deviation, ids)).double()
        errors = norm() if self.link.classes else t(FREEDOM)
        latent, reach = both[:, :-1], float(errors.ppf((1 + level) / 2)) * both[:, -1]
        middle = latent[:, number] * self.stretch[output]
        low, high = (self._at(latent, number, middle + side * reach) for side in (-1, 1))
        # A mean can lie outside its quantiles, where the distribution is very skewed.
        expected = self.link.expected(self.head.outputs(latent))
        expected = expected[:, number] if self.link.classes else expected
        return torch.stack([low.minimum(expected), high.maximum(expected)], dim=1).numpy()

    def widened(
        self, bounds: np.ndarray, ids: np.ndarray, number: int, far: Sequence[FarCells]
    ) -> np.ndarray:
        """Allow for far cells, whose rows are scored as if they lay at the end of the known range.

        The score may go on moving as it does within the range, in either direction, or by what
        no label has shown: that doubles its variance.
        """
        rows = np.unique(np.concatenate([each.rows for each in far]))
        ids, moves = ids[rows], np.zeros(len(rows))
        scores = self._scores(ids, number)
        for cells in (each.among(rows) for each in far):
            swings, highest = [], len(cells.known.feature.id_counts) - 1
            for other, spans in ((cells.known.middle_id, 1), (FIRST_VALUE, 2), (highest, 2)):
                moved = ids[cells.rows]
                moved[:, cells.place] = other
                swings.append(np.abs(self._scores(moved, number) - scores[cells.rows]) / spans)
            moves[cells.rows] += (1 + cells.excess) * np.max(swings, axis=0)
        own = logit(bounds[rows]) if self.link.classes else bounds[rows]
        reaches = np.hypot(2**0.5 * (own - scores[:, None]), moves[:, None])
        own, bounds = scores[:, None] + reaches * [-1, 1], bounds.copy()
        bounds[rows] = expit(own) if self.link.classes else own.clip(min=self.link.floor)
        return bounds

    def _scores(self, ids: np.ndarray, number: int) -> np.ndarray:
        outputs = torch.from_numpy(in_batches(self.network, ids)).double()
        return self.link.score(outputs, number).numpy()

    def _at(self, latent: Tensor, number: int, own: Tensor) -> Tensor:
        """Return the value, or the class's probability, if its function were `own`."""
        if not self.link.classes:
            return self.link.median(own)
        moved = -own.unsqueeze(1).repeat(1, 2) if self.link.classes == 2 else latent.clone()
        moved[:, number] = own
        return self.link.expected(self.head.outputs(moved))[:, number]
