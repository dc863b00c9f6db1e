"""Picking the rows whose labels would most lower the head's uncertainty about the pool."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tabtransformer.finetuning import gp
from tabtransformer.finetuning.gp.basis import Rows
from tabtransformer.finetuning.gp.embeddings import basis_for, embedded
from tabtransformer.finetuning.gp.posterior import Posterior, Sites
from tabtransformer.finetuning.gp.prior import Prior, trained_network
from tabtransformer.finetuning.selection.shortlist import Shortlist, row_hashes
from tabtransformer.model.gp_features import Design
from tabtransformer.model.isolation import reproducible_sums
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.link import Link
from tabtransformer.training.examples import Examples

MOST_COUNT = 2000
MOST_CELLS = 6e7  # of the covariances; with many classes, only the rarest are weighed
BLIND_NOISE = 1.0  # of a label, while the labels allow no fit
CHUNK_ROWS = 2048
SCARCE = 0.3  # a class is sought if it has less than this part of an even share of the labels
NEARBY = 0.5  # in standard deviations of the scores: rows so near each other may swap ranks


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
        return cls(backbone, labeled, gp.Fit.of(backbone, train, classes, seed))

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
        scarce, sought = self._scarce(rows, count)
        while len(picked) < count and is_open.any():
            total = covariance.diagonal(dim1=1, dim2=2).clamp(min=0) + noise
            if len(picked) < sought:
                gains = scarce
            else:  # a shift of all scores changes no ranking, so what counts is each row's spread
                spread = (weights.unsqueeze(1) @ covariance.square())[:, 0]
                spread -= (weights.unsqueeze(1) @ covariance)[:, 0].square() * self.scores_rows
                gains = (spread / total).sum(dim=0).numpy()
            picked.append(best := int(np.where(is_open, gains, -np.inf).argmax()))
            is_open &= hashes != hashes[best]
            update = covariance[:, best] / total[:, best : best + 1].sqrt()
            covariance.baddbmm_(update.unsqueeze(2), update.unsqueeze(1), alpha=-1)
        return picked

    def _scarce(self, rows: Rows, count: int) -> tuple[np.ndarray, int]:
        """Return the rows' scores for the rarest class, and how many picks go by those alone."""
        if not (self.fit and self.scores_rows):
            return np.zeros(len(rows.ids)), 0
        counts, scores = np.bincount(self.fit.train.labels), self.scores(rows)
        scores = np.concatenate([-scores, scores]) if len(counts) == 2 else scores
        lack = max(0.0, 1 - counts.min() / counts.mean() / SCARCE)
        # Of many classes some are always scarce, and the others must not starve.
        return scores[counts.argmin()], round(count * lack / (len(counts) - 1))

    def _uncertainty(self, rows: Rows, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return, per output: the rows' covariance, their weights, and their labels' noise."""
        if self.fit is None:
            return self._before_a_fit(rows, shares)
        fit, posterior = self.fit, self.fit.posterior
        design = fit.basis.design(rows)
        mean = fit.latent(design)
        rarest = (mean @ shares).argsort()[: max(1, int(MOST_CELLS / len(shares) ** 2))].tolist()
        covariance = torch.cat([_open_minded(fit, at, design) for at in rarest])
        if not self.scores_rows:
            return covariance, shares.unsqueeze(0), posterior.prior.noise.unsqueeze(1)
        variance = covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
        z = (mean[rarest] / (1 + variance).sqrt()).clamp(-5, 5)
        information = _density(z).square() / (torch.special.ndtr(z) * torch.special.ndtr(-z))
        # Without the division, a few outliers' large variances would be all that counts.
        weights = torch.stack([_stakes(own, shares) for own in z]) / (1 + variance)
        return covariance, weights, (1 + variance) / information - variance

    def _before_a_fit(self, rows: Rows, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rows that are labeled all alike only say where not to look again."""
        basis, network = basis_for(self.backbone, rows), trained_network()
        design, prior = basis.design(rows), network.prior(basis, network.start(basis, 1))
        covariance = prior.covariance(design, design)
        if not len(self.labeled.ids):  # outliers count for less
            variance = covariance[0].diagonal()
            shares = shares / (variance - 0.8 * variance.min())
        else:
            known = basis.design(embedded(self.backbone.encoders, self.labeled.ids))
            sites = Sites(*torch.full((2, 1, len(known.met)), BLIND_NOISE))
            covariance = _conditioned(prior, design, known, sites)
            # The class that has not shown up is more likely among unusual rows.
            shares = shares * covariance[0].diagonal().clamp(min=0).square()
        return covariance, shares.unsqueeze(0), torch.full((1, 1), BLIND_NOISE)


def _stakes(z: Tensor, shares: Tensor) -> Tensor:
    """Weigh each row by the pairs of unlike labels that an error in its probit would swap."""
    chances, shares = torch.special.ndtr(z), shares / shares.sum()
    spread = (shares @ (z - shares @ z).square()).sqrt()
    near = _density((z.unsqueeze(1) - z) / (NEARBY * spread + 1e-3)) * shares
    return shares * (chances * (near @ (1 - chances)) + (1 - chances) * (near @ chances))


def _open_minded(fit: gp.Fit, output: int, rows: Design) -> Tensor:
    """Return the rows' posterior covariance, under a prior that is half the first one.

    A few labels can make a useful column look useless, and no row would be chosen to test it.
    """
    network, prior, sites = trained_network(), fit.posterior.prior.of(output), fit.posterior.sites
    first = network.prior(fit.basis, network.start(fit.basis, 1))
    scale = prior.variance(rows).mean() / first.variance(rows).mean()
    prior = replace(prior, variances=(prior.variances + scale * first.variances) / 2)
    own = Sites(sites.values[output, None], sites.noise[output, None])
    return _conditioned(prior, rows, fit.design, own)


def _conditioned(prior: Prior, rows: Design, labeled: Design, sites: Sites) -> Tensor:
    inverse = Posterior.of(prior, labeled, prior.covariance(labeled, labeled), sites).inverse
    cross = prior.covariance(labeled, rows)
    return prior.covariance(rows, rows) - cross.mT @ (inverse @ cross)
