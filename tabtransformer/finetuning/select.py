"""Choosing the rows whose labels would most lower the `gp` head's uncertainty.

A pool of any size is first cut to a shortlist, from which rows are then picked one at a time.
docs/reference/method.md#choosing-rows explains it.
"""

import math
import warnings
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from sklearn.utils import check_random_state
from torch import Tensor

from tabtransformer.backbone.ids import row_hashes
from tabtransformer.backbone.runtime import default_settings, reproducible_sums
from tabtransformer.data.values import as_numbers, as_text
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning.fit import refuse_leak
from tabtransformer.finetuning.in_memory import as_labels
from tabtransformer.heads.base import Link
from tabtransformer.heads.gp import fit as gp
from tabtransformer.heads.gp.basis import Rows, basis_for, embedded
from tabtransformer.heads.gp.leaning import Leaning
from tabtransformer.heads.gp.posterior import Posterior, Sites
from tabtransformer.heads.gp.prior import Prior, first_prior
from tabtransformer.heads.gp.process import Design
from tabtransformer.labels.splits import draw_order
from tabtransformer.labels.target import Examples, Target, Task, is_quantity
from tabtransformer.registry.loading import load_backbone
from tabtransformer.related import AsOf
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.related import Related, with_related_columns

SHORTLISTED = 800  # rows in each of a shortlist's samples, at least
MOST_COUNT = 2000
MOST_CELLS = 6e7  # of the covariances; with many classes, only the rarest are weighed
BLIND_NOISE = 1.0  # of a label, while the labels allow no fit
CHUNK_ROWS = 2048
FEW_NUMBERS = 5  # so few distinct numbers are taken for classes


@default_settings()
def select_rows(
    backbone: Any,
    pool: Any,
    count: int,
    labeled: tuple[Any, Any] | None = None,
    random_state: int | np.random.RandomState | None = 0,
    *,
    related: Related = None,
    as_of: AsOf = None,
) -> np.ndarray:
    """Choose the rows of a pool whose labels would teach a model the most.

    Args:
        backbone: A loaded backbone, a registry URI or a pulled folder.
        pool: A pandas, polars or Arrow frame. It may hold the labeled rows too.
        count: How many rows to choose. Rounds of 10 to 50 work best.
        labeled: `(X, y)`, all that is labeled so far. A null label marks a row that was skipped.
            Neither these rows nor their duplicates are chosen.
        random_state: The seed.
        related: The backbone's related tables, if it has any, by name: each a frame or a path.
        as_of: Only events before this time or number count. Text may name a column. A labeled row
            keeps an earlier cut-off if it has that in the column `_as_of`.

    Returns:
        Positions in `pool`, best first. There are fewer than `count` only if no more rows differ.

    Example:
        first = select_rows(backbone, pool, 20)
        second = select_rows(backbone, pool, 20, labeled=(pool[first], labels_of_first))
    """
    check_count(count)
    if isinstance(backbone, Model):
        raise UserError("select_rows needs a backbone, not a model. Give it `model.backbone`.")
    if not isinstance(backbone, Backbone):
        backbone = load_backbone(backbone)
    vocabulary, random = backbone.vocabulary, check_random_state(random_state)
    ids = frame_ids(with_related_columns(pool, vocabulary, related, as_of), vocabulary)
    seen, known = ids[:0], Examples(ids[:0], np.zeros(0, dtype=np.int64))
    if labeled is not None and len(labels := as_labels(labeled[1])):
        refuse_leak(backbone, name := str(getattr(labeled[1], "name", None) or ""))
        cells = with_related_columns(labeled[0], vocabulary, related, as_of)
        seen, has_label = frame_ids(cells, vocabulary), as_text(labels, name).is_not_null()
        if len(seen) != len(labels):
            raise UserError(f"labeled has {len(seen)} rows but {len(labels)} labels.")
        numbers, _ = numbered(labels.filter(has_label), name or "y")
        known = Examples(seen[has_label.to_numpy()], numbers)
    # Each round gets a shortlist of its own.
    random = np.random.RandomState([random.randint(2**31), len(seen)])
    selector = Selector.of(backbone, known, random.randint(2**31))
    shortlist = shortlist_of(
        selector, ids, np.arange(len(ids)), row_hashes(seen), size_for(count), random
    )
    chosen = choose(selector, shortlist, count)
    if len(chosen) < count:
        message = f"Only {len(chosen)} rows are left that differ from the others."
        warnings.warn(message, stacklevel=3)
    return chosen


@dataclass(frozen=True)
class Shortlist:
    """Three samples of a pool: a plain one, one of distinct rows, and one of interesting rows.

    Each keeps the rows with the lowest random keys, so shortlists merge in any grouping.
    """

    size: int
    pool_rows: int
    pool_interest: float
    positions: np.ndarray
    ids: np.ndarray
    interest: np.ndarray
    keys: np.ndarray  # (rows, 2), exponential

    @classmethod
    def of(
        cls,
        size: int,
        positions: np.ndarray,
        ids: np.ndarray,
        interest: np.ndarray,
        random: np.random.RandomState,
    ) -> Self:
        keys = random.standard_exponential((len(ids), 2))
        return cls(size, len(ids), float(interest.sum()), positions, ids, interest, keys)._thinned()

    def merge(self, other: Self) -> Self:
        names = "positions", "ids", "interest", "keys"
        arrays = (np.concatenate([getattr(each, name) for each in (self, other)]) for name in names)
        totals = self.pool_rows + other.pool_rows, self.pool_interest + other.pool_interest
        return type(self)(self.size, *totals, *arrays)._thinned()

    def take(self, rows: np.ndarray) -> Self:
        names = "positions", "ids", "interest", "keys"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    @property
    def plain(self) -> np.ndarray:
        """The places of a plain random sample of the pool, in random order."""
        return self.keys[:, 0].argsort(kind="stable")[: self.size]

    @property
    def _favoured(self) -> np.ndarray:
        return (self.keys[:, 1] / self.interest).argsort(kind="stable")[: self.size]

    def _thinned(self) -> Self:
        # Where most rows are alike, the other samples may hold too few different ones.
        order = self.keys[:, 0].argsort(kind="stable")
        distinct = first_distinct(order, row_hashes(self.ids), self.size)
        return self.take(np.unique(np.concatenate([self.plain, self._favoured, distinct])))

    @property
    def weights(self) -> np.ndarray:
        """How many of the pool's rows each stands for: one over its chance to be sampled."""
        plain = min(self.size / self.pool_rows, 1)
        favoured = 1 - np.exp(-self.size * self.interest / self.pool_interest)
        is_sampled = np.isin(np.arange(len(self.ids)), [self.plain, self._favoured])
        return is_sampled / (1 - (1 - plain) * (1 - favoured))


@dataclass(frozen=True)
class Selector:
    """Picks the rows to label next, with a Gaussian process on the labels so far."""

    backbone: Backbone
    labeled: Examples
    fit: gp.Fit | None  # None with no labels, or with labels that are all the same

    @classmethod
    @reproducible_sums()
    @torch.no_grad()
    def of(cls, backbone: Backbone, labeled: Examples, seed: int) -> Self:
        """Fit on the labeled rows: a regression's values, or any whole numbers for classes."""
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
        """Whether classes were fitted, so that rows near a boundary can be favoured."""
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
        """Return `interest_in` for rows that are not embedded yet; ones if all are equal."""
        if not (self.scores_rows and len(ids)):
            return np.ones(len(ids))
        chunks = np.array_split(ids, math.ceil(len(ids) / CHUNK_ROWS))
        each = (embedded(self.backbone.encoders, chunk) for chunk in chunks)
        return np.concatenate([self.interest_in(rows) for rows in each])

    @reproducible_sums()
    @torch.no_grad()
    def pick(self, shortlist: Shortlist, rows: Rows, count: int, taken: np.ndarray) -> list[int]:
        """Return places in the shortlist, best first. No two are alike, nor like those `taken`."""
        shares = torch.tensor(shortlist.weights).float()
        covariance, weights, noise = self._uncertainty(rows, shares)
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
        """Return, per output: the posterior covariance, each row's importance, and label noise.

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
            return covariance, shares.unsqueeze(0), prior.noise.unsqueeze(1)
        variance = covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
        z = (mean[rarest] / (1 + variance).sqrt()).clamp(-5, 5)
        information = _density(z).square() / (torch.special.ndtr(z) * torch.special.ndtr(-z))
        # An error in a score costs more where the chance is steep in it.
        weights = shares * _density(z)
        return covariance, weights, (1 + variance) / information - variance

    def _before_a_fit(self, rows: Rows, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `_uncertainty` under the starting prior, for no labels or labels of one value."""
        design = (basis := basis_for(self.backbone, rows)).design(rows)
        prior = first_prior(basis, Leaning.of(basis, design, torch.zeros(1, 0)))
        covariance = prior.covariance(design, design)
        if len(self.labeled.ids):
            known = basis.design(embedded(self.backbone.encoders, self.labeled.ids))
            sites = Sites(*torch.full((2, 1, len(known.met)), BLIND_NOISE))
            inverse = Posterior.of(prior, known, prior.covariance(known, known), sites).inverse
            covariance = _conditioned(prior, design, known, inverse[0])
            # The class that has not shown up is more likely among unusual rows.
            shares = shares * covariance[0].diagonal().clamp(min=0).square()
        return covariance, shares.unsqueeze(0), torch.full((1, 1), BLIND_NOISE)


def _density(z: Tensor) -> Tensor:
    return (-z.square() / 2).exp() / math.sqrt(2 * math.pi)


def _conditioned(prior: Prior, rows: Design, labeled: Design, inverse: Tensor) -> Tensor:
    """Return the posterior covariance of some rows, given the labeled ones."""
    cross = prior.covariance(labeled, rows)
    return prior.covariance(rows, rows) - cross.mT @ (inverse @ cross)


def size_for(count: int) -> int:
    """Return the size of a shortlist's samples, for choosing so many rows."""
    return max(SHORTLISTED, 2 * count)


def first_distinct(order: np.ndarray, hashes: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` rows in this order, skipping duplicates."""
    return order[np.sort(np.unique(hashes[order], return_index=True)[1])[:count]]


def check_count(count: int, random: int = 0) -> None:
    if not isinstance(count, Integral) or min(count, random) < 0 or not count + random:
        raise UserError(f"The number of rows to choose must be 1 or more, not {count}.")
    if count + random > MOST_COUNT:
        raise UserError(f"A round has at most {MOST_COUNT:,} rows. Small rounds choose better.")


def numbered(
    labels: pl.Series, name: str, task: Task | None = None
) -> tuple[np.ndarray, list[str]]:
    """Return labels, none of which is null, as values or as numbers of the returned classes.

    A few whole numbers of which most differ are a quantity, though so few could be classes.
    """
    text = as_text(labels, name)
    is_numeric = not text.cast(pl.Float64, strict=False).has_nulls()
    is_spread = is_numeric and text.n_unique() > max(FEW_NUMBERS, 0.6 * len(text))
    if task == "regression" or (task is None and (is_spread or is_quantity(labels, name))):
        return as_numbers(labels, name), []
    classes, numbers = np.unique(np.array(text.to_list(), dtype=object), return_inverse=True)
    if len(classes) > 1:
        Target.of_classes(labels, name)  # refuses what `finetune` would, such as Yes beside yes
    return numbers, classes.tolist()


def shortlist_of(
    selector: Selector,
    ids: np.ndarray,
    positions: np.ndarray,
    handed_out: np.ndarray,
    size: int,
    random: np.random.RandomState,
) -> Shortlist:
    """Return the shortlist of some rows, without any whose hash is in `handed_out`."""
    is_new = ~np.isin(row_hashes(ids), handed_out)
    ids = ids[is_new]
    return Shortlist.of(size, positions[is_new], ids, selector.interest(ids), random)


def choose(selector: Selector, shortlist: Shortlist, count: int) -> np.ndarray:
    """Return the chosen rows' positions, best first."""
    if not shortlist.pool_rows:
        raise UserError(
            "No row is left to choose: each is like one that is labeled or handed out or, with "
            "data.group or data.time, is kept for scoring."
        )
    rows = embedded(selector.backbone.encoders, shortlist.ids)
    return shortlist.positions[selector.pick(shortlist, rows, count, np.zeros(0, dtype=int))]
