"""Picking rows from a shortlist, one at a time, by what the `gp` head knows so far.

Most are those whose labels would most lower its uncertainty. While a class is scarce, some are the
rows likeliest to be of it. docs/reference/method.md#choosing-rows explains both.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tabtransformer.backbone.ids import row_hashes
from tabtransformer.backbone.runtime import in_batches, reproducible_sums
from tabtransformer.finetuning.shortlist import Shortlist
from tabtransformer.heads.base import Link
from tabtransformer.heads.gp import fit as gp
from tabtransformer.heads.gp.basis import Rows, basis_for, embedded
from tabtransformer.heads.gp.leaning import Leaning
from tabtransformer.heads.gp.posterior import Posterior, Sites, probit_slopes, weighted_posterior
from tabtransformer.heads.gp.prior import Prior, first_prior
from tabtransformer.heads.gp.process import Design, FittedProcess
from tabtransformer.labels.hints import Hint
from tabtransformer.labels.splits import draw_order
from tabtransformer.labels.target import Examples
from tabtransformer.scoring.backbone import Backbone

MOST_CELLS = 6e7  # of the covariances; with many classes, only the rarest are weighed
# A larger round is picked from several parts of its shortlist, so its time grows in step.
PART_COUNT = 400
BLIND_NOISE = 1.0  # of a label, while the labels allow no fit
UNSEEN_PROBIT = -1.2  # of a class of which there is no label yet, in a usual row
SCARCE_SHARE = 0.2  # of the labels, or of two even classes' half
# The share of a round that searches: with no label yet, with one class, and with a scarce one.
FIRST_SEARCH, BLIND_SEARCH, SCARCE_SEARCH = 0.25, 1.0, 0.5


class _Belief(NamedTuple):
    """What is known of the function at some rows."""

    covariance: Tensor  # (outputs, rows, rows)
    weights: Tensor  # (outputs, rows): how much an error at each row matters
    noise: Tensor  # (outputs, rows), of a label


class _Search(NamedTuple):
    """The function of a class that is sought, at some rows."""

    share: float  # of the round
    mean: Tensor  # (rows,)
    covariance: Tensor  # (rows, rows)


@dataclass(frozen=True)
class Selector:
    """Picks the rows to label next, with a Gaussian process on the labels so far."""

    backbone: Backbone
    labeled: Examples
    fit: gp.Fit | None  # None with no labels, or with labels that are all the same
    hints: Sequence[Hint] = ()

    @classmethod
    @reproducible_sums()
    @torch.no_grad()
    def of(
        cls, backbone: Backbone, labeled: Examples, seed: int, hints: Sequence[Hint] = ()
    ) -> Self:
        """Fit on the labeled rows: a regression's values, or any whole numbers for classes.

        Hints name classes by the same numbers. They may name one that has no label yet.
        """
        distinct, numbers = np.unique(labeled.labels, return_inverse=True)
        if len(distinct) < 2:
            return cls(backbone, labeled.take(slice(gp.MOST_ROWS)), None, hints)
        classes = 0 if labeled.is_regression else len(distinct)
        train, fitted = labeled, hints
        if classes:
            train, seen = Examples(labeled.ids, numbers), distinct.tolist()
            fitted = [replace(h, number=seen.index(h.number)) for h in hints if h.number in seen]
        train = Link.of(classes, train.labels).standardise(train)
        kept = train.take(draw_order(train.labels, seed)[: gp.exact_rows(classes)])
        return cls(backbone, labeled, gp.Fit.of(backbone, kept, classes, seed, fitted), hints)

    @property
    def scores_rows(self) -> bool:
        """Whether classes were fitted, so that rows near a boundary can be favoured."""
        return self.fit is not None and not self.labeled.is_regression

    @property
    def _to_unseen(self) -> np.ndarray:
        """Per hint: 1 if its class is sought, -1 if its class has all the labels, and else 0.

        The first hinted class that has no label yet is the one that is sought.
        """
        if self.labeled.is_regression:
            return np.zeros(len(self.hints))
        numbers = np.array([hint.number for hint in self.hints])
        is_seen = np.isin(numbers, self.labeled.labels)
        return np.isin(numbers, numbers[~is_seen][:1]) - 1.0 * (is_seen & (self.fit is None))

    @torch.no_grad()
    def scores(self, rows: Rows) -> np.ndarray:
        """Return (outputs, rows) probits, or standardised values."""
        assert self.fit
        latent = self.fit.latent(self.fit.basis.design(rows)) * self.fit.flips
        scale = self.fit.posterior.probit_scale().unsqueeze(1) if self.scores_rows else 1
        return (latent * scale).numpy()

    @cached_property
    def _screen(self) -> FittedProcess:
        assert self.fit
        return self.fit.without_embeddings()

    @reproducible_sums()
    def interest(self, ids: np.ndarray) -> np.ndarray:
        """Return what favours a row for the shortlist: how near it is to a boundary.

        It runs no encoder. For a class with no label yet, the hints say where that boundary is.
        """
        probits = []
        if self.scores_rows and len(ids):
            probits += list(in_batches(partial(self._screen.latent, None), ids).T)
        if (ways := self._to_unseen).any():
            along = ways @ np.array([hint(ids) for hint in self.hints]) / np.linalg.norm(ways)
            probits.append((UNSEEN_PROBIT + along / 3).clip(max=0))
        if not probits:
            return np.ones(len(ids))
        return np.exp(-np.square(probits, dtype=np.float64)).max(axis=0) + 1e-6

    @reproducible_sums()
    @torch.no_grad()
    def pick(self, shortlist: Shortlist, rows: Rows, count: int) -> list[int]:
        """Return places in the shortlist, best first. No two are alike."""
        hashes = row_hashes(shortlist.ids)
        _, distinct, alike = np.unique(hashes, return_index=True, return_inverse=True)
        shares = torch.tensor(np.bincount(alike, shortlist.weights)).float() + 1e-9
        count = min(count, len(distinct))
        parts, picked = math.ceil(count / PART_COUNT), []
        for part in range(parts):
            own, quota = distinct[part::parts], len(range(part, count, parts))
            belief, search = self._beliefs(rows[own], shares[part::parts])
            found = _likeliest(search, round(search.share * quota)) if search else []
            picked += own[_most_telling(belief, quota, found, self.scores_rows)].tolist()
        return picked

    def _beliefs(self, rows: Rows, shares: Tensor) -> tuple[_Belief, _Search | None]:
        """Return what is known of some rows, each of which stands for `shares` of the pool.

        If the covariances would exceed MOST_CELLS, only the rarest classes' outputs are kept.
        """
        if self.fit is None:
            return self._before_a_fit(rows, shares)
        fit, prior, inverse = self.fit, self.fit.posterior.prior, self.fit.posterior.inverse
        design = fit.basis.design(rows)
        mean = fit.latent(design)
        rarest = (mean @ shares).argsort()[: max(1, int(MOST_CELLS / len(shares) ** 2))].tolist()
        covariance = torch.cat(
            [_conditioned(prior.of(at), design, fit.design, inverse[at]) for at in rarest]
        )
        if not self.scores_rows:
            return _Belief(covariance, shares[None], prior.noise.expand(1, len(shares))), None
        variance = covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
        z = (mean[rarest] / (1 + variance).sqrt()).clamp(-5, 5)
        information = _density(z).square() / (torch.special.ndtr(z) * torch.special.ndtr(-z))
        # An error in a score costs more where the chance is steep in it.
        belief = _Belief(covariance, shares * _density(z), (1 + variance) / information - variance)
        if self._to_unseen.any():
            return belief, _Search(SCARCE_SEARCH, *self._unseen_class(*self._blind(rows)))
        counts = np.bincount(fit.train.labels)
        if counts.min() >= SCARCE_SHARE * 2 * counts.mean():
            return belief, None
        at = int(counts[rarest].argmin()) if len(counts) > 2 else 0
        return belief, _Search(SCARCE_SEARCH, mean[rarest[at]], covariance[at])

    def _blind(self, rows: Rows) -> tuple[Prior, Design, Design | None]:
        """Return the prior of a class with no label yet, with some rows and the labeled ones."""
        basis, known = basis_for(self.backbone, rows, self.hints), None
        design, ways = basis.design(rows), torch.tensor(self._to_unseen).float().unsqueeze(0)
        if len(ids := self.labeled.ids[-gp.MOST_ROWS :]):
            known = basis.design(embedded(self.backbone.encoders, ids))
        return first_prior(basis, Leaning.of(basis, design, ways)), design, known

    @staticmethod
    def _unseen_class(prior: Prior, design: Design, known: Design | None) -> tuple[Tensor, Tensor]:
        """Return its function's mean and covariance, given that no labeled row is of it."""
        if known is None:
            return prior.mean(design)[0] + UNSEEN_PROBIT, prior.covariance(design, design)[0]
        ones = torch.ones(len(known.met))
        posterior = weighted_posterior(prior, known, -ones.unsqueeze(0), True, ones)
        covariance = _conditioned(prior, design, known, posterior.inverse[0])
        return posterior.at(design, known)[0][0], covariance[0]

    def _before_a_fit(self, rows: Rows, shares: Tensor) -> tuple[_Belief, _Search | None]:
        """Return `_beliefs` under the starting prior, for no labels or labels of one value."""
        prior, design, known = self._blind(rows)
        if known is None:
            covariance = prior.covariance(design, design)
            share = FIRST_SEARCH if self._to_unseen.any() else 0
        else:
            sites = Sites(*torch.full((2, 1, len(known.met)), BLIND_NOISE))
            inverse = Posterior.of(prior, known, prior.covariance(known, known), sites).inverse
            covariance, share = _conditioned(prior, design, known, inverse[0]), BLIND_SEARCH
        belief = _Belief(covariance, shares[None], torch.full((1, len(shares)), BLIND_NOISE))
        return belief, _Search(share, *self._unseen_class(prior, design, known)) if share else None


def _likeliest(search: _Search, count: int) -> list[int]:
    """Pick the rows likeliest to be of the class. Each is taken to turn out not to be."""
    mean, variance = search.mean.clone(), search.covariance.diagonal().clone()
    updates = torch.zeros(count, len(mean))
    picked: list[int] = []
    for turn in range(count):
        spread = (1 + variance.clamp(min=0)).sqrt()
        probits = (mean / spread).index_fill(0, torch.tensor(picked, dtype=torch.long), -math.inf)
        picked.append(best := int(probits.argmax()))
        slope, curvature = probit_slopes(torch.tensor(-1.0), probits[best])
        with_best = (search.covariance[best] - updates[:, best] @ updates) / spread[best]
        mean += slope * with_best
        updates[turn] = curvature.clamp(0, 1).sqrt() * with_best
        variance -= updates[turn].square()
    return picked


def _most_telling(belief: _Belief, count: int, first: list[int], ranks: bool) -> list[int]:
    """Add to the `first` picks the rows whose labels most lower the weighted variance.

    With `ranks`, a shift of all scores counts for nothing. A pick lowers the covariance by a
    product of two vectors, so only those are kept, with each row's sums.
    """
    covariance, weights = belief.covariance, belief.weights / belief.weights.sum(1, keepdim=True)
    updates = torch.zeros(len(covariance), count, covariance.shape[1])
    picked: list[int] = []

    def times(vectors: Tensor) -> Tensor:
        """Multiply the present covariance by (outputs, rows) vectors."""
        own = vectors.unsqueeze(1)
        return (own @ covariance - own @ updates.mT @ updates)[:, 0].double()

    squares = (weights.unsqueeze(1) @ covariance.square())[:, 0].double()
    sums, variance = times(weights), covariance.diagonal(dim1=1, dim2=2).double()
    for turn in range(count):
        total = variance.clamp(min=0) + belief.noise
        gains = ((squares - sums.square() * ranks) / total).sum(dim=0)
        gains[picked] = -math.inf
        picked.append(best := first[turn] if turn < len(first) else int(gains.argmax()))
        with_best = covariance[:, best] - (updates[:, None, :, best] @ updates)[:, 0]
        update = with_best / total[:, best, None].sqrt()
        weighted = weights * update
        squares += update * (
            update * (weighted * update).sum(1, True) - 2 * times(weighted.float())
        )
        sums -= update * weighted.sum(dim=1, keepdim=True)
        variance, updates[:, turn] = variance - update.square(), update
    return picked


def _density(z: Tensor) -> Tensor:
    return (-z.square() / 2).exp() / math.sqrt(2 * math.pi)


def _conditioned(prior: Prior, rows: Design, labeled: Design, inverse: Tensor) -> Tensor:
    """Return the posterior covariance of some rows, given the labeled ones."""
    cross = prior.covariance(labeled, rows)
    return prior.covariance(rows, rows) - cross.mT @ (inverse @ cross)
