"""Picking the rows whose labels would most lower the head's uncertainty about the pool."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tabtransformer.finetuning import gp
from tabtransformer.finetuning.draws import draw_order
from tabtransformer.finetuning.gp.basis import Rows
from tabtransformer.finetuning.gp.embeddings import basis_for, embedded
from tabtransformer.finetuning.gp.posterior import Posterior, Sites
from tabtransformer.finetuning.gp.prior import Prior, trained_network
from tabtransformer.finetuning.selection.shortlist import Shortlist
from tabtransformer.ids import row_hashes
from tabtransformer.model.gp_features import Design
from tabtransformer.model.isolation import reproducible_sums
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.link import Link
from tabtransformer.training.examples import Examples

MOST_COUNT = 2000
MOST_CELLS = 6e7  # of the covariances; with many classes, only the rarest are weighed
BLIND_NOISE = 1.0  # of a label, while the labels allow no fit
CHUNK_ROWS = 2048


def _density(z: Tensor) -> Tensor:
    return (-z.square() / 2).exp() / math.sqrt(2 * math.pi)


@dataclass(frozen=True)
class Selector:
    backbone: Backbone
    labeled: Examples
    fit: gp.Fit | None  # None with no labels, or with labels that are all the same

    @classmethod
    @reproducible_sums()
    @torch.no_grad()
    def of(cls, backbone: Backbone, labeled: Examples, seed: int) -> Self:
        """Labels are a regression's values, or any numbers for classes."""
        distinct, numbers = np.unique(labeled.labels, return_inverse=True)
        if len(distinct) < 2:
            return cls(backbone, labeled.take(slice(gp.MOST_ROWS)), None)
        classes = 0 if labeled.is_regression else len(distinct)
        train = Examples(labeled.ids, numbers) if classes else labeled
        train = Link.of(classes, train.labels).standardise(train)
        kept = train.take(draw_order(train.labels, seed)[: gp.exact_rows(classes)])
        return cls(backbone, labeled, gp.Fit.of(backbone, kept, classes, seed))

    @property
    def scores_rows(self) -> bool:
        """Then rows differ in their `interest`."""
        return self.fit is not None and not self.labeled.is_regression

    @torch.no_grad()
    def scores(self, rows: Rows) -> np.ndarray:
        """Return (outputs, rows) probits, or standardised values."""
        assert self.fit
        latent = self.fit.latent(self.fit.basis.design(rows)) * self.fit.flips
        scale = self.fit.posterior.probit_scale().unsqueeze(1) if self.scores_rows else 1
        return (latent * scale).numpy()

    def interest_in(self, rows: Rows) -> np.ndarray:
        """Return what favours a row for the shortlist: how near it is to a boundary."""
        return np.exp(-np.square(self.scores(rows), dtype=np.float64)).max(axis=0) + 1e-6

    @reproducible_sums()
    def interest(self, ids: np.ndarray) -> np.ndarray:
        if not (self.scores_rows and len(ids)):
            return np.ones(len(ids))
        chunks = np.array_split(ids, math.ceil(len(ids) / CHUNK_ROWS))
        return np.concatenate(
            [self.interest_in(embedded(self.backbone.encoders, c)) for c in chunks]
        )

    @reproducible_sums()
    @torch.no_grad()
    def pick(self, shortlist: Shortlist, rows: Rows, count: int, taken: np.ndarray) -> list[int]:
        """Return places in the shortlist, best first. No two are alike, nor like those `taken`."""
        covariance, weights, noise = self._uncertainty(
            rows, torch.tensor(shortlist.weights).float()
        )
        weights = weights / weights.sum(dim=1, keepdim=True)
        hashes = row_hashes(shortlist.ids)
        is_open = ~np.isin(hashes, hashes[taken])
        picked: list[int] = []
        while len(picked) < count and is_open.any():
            # A shift of all scores changes no ranking, so what counts is each row's spread.
            spread = (weights.unsqueeze(1) @ covariance.square())[:, 0]
            spread -= (weights.unsqueeze(1) @ covariance)[:, 0].square() * self.scores_rows
            total = covariance.diagonal(dim1=1, dim2=2).clamp(min=0) + noise
            gains = (spread / total).sum(dim=0).numpy()
            picked.append(best := int(np.where(is_open, gains, -np.inf).argmax()))
            is_open &= hashes != hashes[best]
            update = covariance[:, best] / total[:, best : best + 1].sqrt()
            covariance.baddbmm_(update.unsqueeze(2), update.unsqueeze(1), alpha=-1)
        return picked

    def _uncertainty(self, rows: Rows, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return, per output: the rows' covariance, their weights, and their labels' noise."""
        if self.fit is None:
            return self._before_a_fit(rows, shares)
        fit, posterior = self.fit, self.fit.posterior
        design = fit.basis.design(rows)
        mean = fit.latent(design)
        rarest = (mean @ shares).argsort()[: max(1, int(MOST_CELLS / len(shares) ** 2))].tolist()
        covariance = torch.cat(
            [
                _conditioned(posterior.prior.of(at), design, fit.design, posterior.inverse[at])
                for at in rarest
            ]
        )
        if not self.scores_rows:
            return covariance, shares.unsqueeze(0), posterior.prior.noise.unsqueeze(1)
        variance = covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
        z = (mean[rarest] / (1 + variance).sqrt()).clamp(-5, 5)
        information = _density(z).square() / (torch.special.ndtr(z) * torch.special.ndtr(-z))
        # An error in a score costs more where the chance is steep in it.
        weights = shares * _density(z)
        return covariance, weights, (1 + variance) / information - variance

    def _before_a_fit(self, rows: Rows, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rows that are labeled all alike only say where not to look again."""
        basis, network = basis_for(self.backbone, rows), trained_network()
        design, prior = basis.design(rows), network.prior(basis, network.start(basis, 1))
        covariance = prior.covariance(design, design)
        if len(self.labeled.ids):
            known = basis.design(embedded(self.backbone.encoders, self.labeled.ids))
            sites = Sites(*torch.full((2, 1, len(known.met)), BLIND_NOISE))
            inverse = Posterior.of(prior, known, prior.covariance(known, known), sites).inverse
            covariance = _conditioned(prior, design, known, inverse[0])
            # The class that has not shown up is more likely among unusual rows.
            shares = shares * covariance[0].diagonal().clamp(min=0).square()
        return covariance, shares.unsqueeze(0), torch.full((1, 1), BLIND_NOISE)


def _conditioned(prior: Prior, rows: Design, labeled: Design, inverse: Tensor) -> Tensor:
    cross = prior.covariance(labeled, rows)
    return prior.covariance(rows, rows) - cross.mT @ (inverse @ cross)
