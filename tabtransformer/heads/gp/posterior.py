"""A prior conditioned on labels. Classes need expectation propagation, under a probit link."""

import math
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tabtransformer.heads.base import Weights
from tabtransformer.heads.gp.basis import CONDITIONS, Basis, Kind, Source
from tabtransformer.heads.gp.leaning import Leaning
from tabtransformer.heads.gp.prior import ROUNDS, Prior, PriorNetwork, trained_network
from tabtransformer.heads.gp.process import Design

DAMPING = 0.8
WEIGHTED_STEPS = 10  # of expectation propagation, under a prior that stays as it is
ROUNDING = 1e-4  # keeps a float32 covariance positive when the labels have no noise
CELLS_AT_ONCE = 4_000_000  # of outputs x rows x features


class Rival(NamedTuple):
    """Another prior for rows with summaries of events, as factors on the network's.

    The network was trained on flat tables. Among many summaries it favours those that go with a
    few labels by chance, and misses a faint pull of many of a mix's directions.
    """

    log_odds: float  # against the network's prior, which has had the benefit of seeing the labels
    factors: tuple[float, float, float, float]  # on the variances, by `Source`
    means: float
    interactions: float
    mixes: float = 0.0  # a variance that the mixes share, whatever the labels say of each


RIVALS = (
    Rival(3.0, (1.0, 3.0, 1.0, 0.6), 1.0, 0.1),  # effects add up, and recency and frequency matter
    Rival(1.5, (3.0, 0.05, 0.05, 0.05), 0.3, 0.1),  # the events say little
    Rival(0.0, (0.1, 0.1, 0.1, 0.0), 0.0, 0.05, mixes=0.4),  # the label follows the mixes
)
# In all of them, the row's own columns move part of the way to this ratio to the summaries, so that
# neither drowns the other by its number.
SUMMARIES_PER_OWN, BALANCE, MOST_BALANCE = 2.0, 0.8, 4.0
OCCASIONS_POWER = 2.0  # the last one's odds grow with the occasions that a row's mix rests on


def probit_slopes(signs: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first derivative of the probit log likelihood, and minus the second."""
    z = (signs * latent).clamp(-20, 5)
    hazard = (-z.square() / 2 - torch.special.log_ndtr(z)).exp() / math.sqrt(2 * math.pi)
    return signs * hazard, hazard * (z + hazard)


@dataclass(frozen=True)
class Sites:
    """The labels as Gaussian observations: exact for values, and approximate for classes."""

    values: Tensor  # (outputs, rows)
    noise: Tensor  # (outputs, rows), their variances

    @classmethod
    def of_signs(cls, signs: Tensor) -> Self:
        """Return first sites for classes, by expanding the probit at each output's base rate."""
        base = torch.special.ndtri(
            ((signs > 0).sum(dim=1, keepdim=True) + 1) / (signs.shape[1] + 2)
        )
        slope, curvature = probit_slopes(signs, base.expand_as(signs))
        return cls(base + slope / curvature, 1 / curvature)


@dataclass(frozen=True)
class Posterior:
    """A Gaussian process per output, given the labeled rows."""

    prior: Prior
    sites: Sites
    inverse: Tensor  # (outputs, rows, rows), of the covariance of the sites
    dual: Tensor  # (outputs, rows): the mean moves by the covariance with the rows, times this

    @classmethod
    def of(cls, prior: Prior, design: Design, covariance: Tensor, sites: Sites) -> Self:
        """Condition a prior on the rows in `design`, at which it has this `covariance`."""
        rounding = ROUNDING * covariance.diagonal(dim1=1, dim2=2).mean(dim=1, keepdim=True)
        sites = Sites(sites.values, sites.noise + rounding)
        factor = torch.linalg.cholesky(covariance + sites.noise.diag_embed())
        identity = torch.eye(factor.shape[1]).expand_as(factor)
        root = torch.linalg.solve_triangular(factor, identity, upper=False)
        residuals = (sites.values - prior.mean(design)).unsqueeze(2)
        return cls(prior, sites, root.mT @ root, (root.mT @ (root @ residuals)).squeeze(2))

    def left_out(self) -> tuple[Tensor, Tensor]:
        """Return the function's mean and variance at each labeled row, given the other rows."""
        diagonal = self.inverse.diagonal(dim1=1, dim2=2)
        variance = (1 / diagonal - self.sites.noise).clamp(min=1e-4)
        return self.sites.values - self.dual / diagonal, variance

    def better_sites(self, signs: Tensor, weights: Tensor | None = None) -> Sites:
        """Take one parallel step of expectation propagation. A weight is a number of copies."""
        mean, variance = self.left_out()
        if weights is not None:  # only one copy of a row is left out
            others = (1 - 1 / weights).clamp(min=0) * variance / self.sites.noise
            mean, variance = (
                (mean + others * self.sites.values) / (1 + others),
                variance / (1 + others),
            )
        spread = (1 + variance).sqrt()
        slope, curvature = probit_slopes(signs, (mean / spread).clamp(-6, 6).double())
        noise = (spread.square() / curvature - variance).float()
        values = mean + spread * (slope / curvature).float()
        old, noise = self.sites, noise if weights is None else noise / weights
        precision = torch.lerp(1 / old.noise, 1 / noise, DAMPING).clamp(min=1e-3)
        shift = torch.lerp(old.values / old.noise, values / noise, DAMPING)
        return Sites(shift / precision, 1 / precision)

    def log_evidence(self, labeled: Design) -> Tensor:
        """Return the (outputs,) log density of the sites under the prior, up to a constant."""
        residuals = self.sites.values - self.prior.mean(labeled)
        return (self.inverse.slogdet()[1] - (self.dual * residuals).sum(dim=1)) / 2

    def weights(self, labeled: Design) -> Tensor:
        """Return the (outputs, features) means of the features' weights."""
        return self.prior.means + self.prior.variances * (self.dual @ labeled.features)

    def probit_scale(self) -> Tensor:
        """Return (outputs,) factors from the mean to a probit, which allow for its uncertainty."""
        return self.prior.confidence / (1 + self.left_out()[1].mean(dim=1)).sqrt()

    def at(self, rows: Design, labeled: Design) -> tuple[Tensor, Tensor]:
        """Return the function's (outputs, rows) mean and variance."""
        cross = self.prior.covariance(labeled, rows)
        mean = self.prior.mean(rows) + (self.dual.unsqueeze(1) @ cross).squeeze(1)
        explained = (self.inverse @ cross * cross).sum(dim=1)
        return mean, (self.prior.variance(rows) - explained).clamp(min=0)


def orientation(targets: Tensor) -> Tensor:
    """Return (outputs, 1) signs that make the rarer class, or the longer tail, the positive one."""
    skew = (targets - targets.mean(dim=1, keepdim=True)).double().pow(3).mean(dim=1, keepdim=True)
    return torch.where(skew.abs() > 1e-9, skew, targets[:, :1] + 1e-9).sign().float()


def fitted_posterior(
    basis: Basis, design: Design, targets: Tensor, signs: bool, directions: Tensor | None = None
) -> Posterior:
    """Return the posterior of all outputs. They share their rates, so that scoring is quick.

    `directions` says which way each of the basis's hints moves each output.
    """
    directions = torch.zeros(len(targets), len(basis.hints)) if directions is None else directions
    at_once = max(1, CELLS_AT_ONCE // design.features.numel())
    pairs = zip(targets.split(at_once), directions.split(at_once), strict=True)
    parts = [adapt(trained_network(), basis, design, own, signs, ways) for own, ways in pairs]
    if (basis.sources != Source.OWN).any():
        each = zip(parts, targets.split(at_once), strict=True)
        parts = [_with_rivals(basis, design, part.prior, own, signs) for part, own in each]
    if len(targets) == 1:
        return parts[0]
    priors = [part.prior for part in parts]
    prior = Prior(*(torch.cat([getattr(p, f.name) for p in priors]) for f in fields(Prior)))
    shares = (prior.interactions / prior.interactions.sum(dim=0)).unsqueeze(2)
    rates = (shares * prior.rates).sum(dim=0, keepdim=True)
    prior = replace(prior, rates=rates)
    values, noise = (torch.cat([getattr(p.sites, f.name) for p in parts]) for f in fields(Sites))
    covariance = _covariance(prior, design)
    first = Posterior.of(prior, design, covariance, Sites(values, noise))
    return Posterior.of(prior, design, covariance, first.better_sites(targets))


def _with_rivals(
    basis: Basis, design: Design, prior: Prior, targets: Tensor, signs: bool
) -> Posterior:
    """Blend the network's prior with the `RIVALS`, by how likely each is given the labels."""
    terms, is_mix = basis.terms, basis.sources == Source.MIX
    priors, log_odds = [prior], [0.0]
    is_own, are_hints = basis.sources == Source.OWN, terms.spread(terms.are([Kind.HINT])[None])
    own_units = len(terms.columns[is_own].unique())
    balance = ((basis.width - own_units) / max(own_units, 1) / SUMMARIES_PER_OWN) ** BALANCE
    balance = min(max(balance, 1 / MOST_BALANCE), MOST_BALANCE)
    balanced = prior.variances * terms.spread(torch.where(is_own, balance, 1.0)[None])
    for rival in (each for each in RIVALS if is_mix.any() or not each.mixes):
        variances = balanced * terms.spread(torch.tensor(rival.factors)[None, basis.sources])
        log_odds.append(rival.log_odds)
        if rival.mixes:
            variances += terms.spread(is_mix[None]) * rival.mixes / terms.variances[is_mix].sum()
            log_odds[-1] += OCCASIONS_POWER * math.log(max(basis.occasions, 1))
        means, interactions = rival.means * prior.means, rival.interactions * prior.interactions
        means = means.where(~are_hints, prior.means)
        variances = variances.where(~are_hints, prior.variances)
        priors.append(replace(prior, means=means, variances=variances, interactions=interactions))
    noise = prior.noise.unsqueeze(1).expand_as(targets)
    sites = Sites.of_signs(targets) if signs else Sites(targets, noise)
    each = (Posterior.of(own, design, _covariance(own, design), sites) for own in priors)
    evidence = torch.stack([posterior.log_evidence(design) for posterior in each])
    chances = (evidence + torch.tensor(log_odds).unsqueeze(1)).softmax(dim=0).unsqueeze(2)
    blended = {
        name: (chances * torch.stack([getattr(own, name) for own in priors])).sum(dim=0)
        for name in ("means", "variances", "interactions")
    }
    weights = torch.ones(targets.shape[1])
    return weighted_posterior(replace(prior, **blended), design, targets, signs, weights)


def weighted_posterior(
    prior: Prior, design: Design, targets: Tensor, signs: bool, weights: Tensor
) -> Posterior:
    """Condition a prior on rows, each as if it were there as often as its weight says."""
    covariance = _covariance(prior, design)
    if not signs:
        return Posterior.of(
            prior, design, covariance, Sites(targets, prior.noise.outer(1 / weights))
        )
    first = Sites.of_signs(targets)
    sites = Sites(first.values, (first.noise / weights).clamp(max=1e3))
    for _ in range(WEIGHTED_STEPS):
        sites = Posterior.of(prior, design, covariance, sites).better_sites(targets, weights)
    return Posterior.of(prior, design, covariance, sites)


def _covariance(prior: Prior, design: Design) -> Tensor:
    """Return the rows' covariance, an output at a time, which takes less memory."""
    linear = [prior.of(each).linear(design, design) for each in range(len(prior.bias))]
    return torch.cat(linear) + prior.similarities(design, design).sum(dim=1)


def adapt(
    network: PriorNetwork,
    basis: Basis,
    design: Design,
    targets: Tensor,
    signs: bool,
    directions: Tensor,
) -> Posterior:
    """Let the prior network adapt a prior to the labels in rounds, and return the posterior.

    `targets` are (outputs, rows) signs or standardised values, times their `orientation`, and so
    are the hints' (outputs, hints) `directions`.
    """
    state = network.start(basis, leaning := Leaning.of(basis, design, directions))
    marginal = _marginal_statistics(basis, design, targets, leaning)
    sites, met = Sites.of_signs(targets) if signs else None, design.met
    spread = (met.var(dim=0, correction=0) + 0.02).sqrt() if met.numel() else torch.ones(0)
    for turn in range(ROUNDS + 1):
        prior = network.prior(basis, state)
        similarities = prior.similarities(design, design)
        covariance = prior.linear(design, design) + similarities.sum(dim=1)
        observed = sites or Sites(targets, prior.noise.unsqueeze(1).expand_as(targets))
        posterior = Posterior.of(prior, design, covariance, observed)
        if signs:
            sites = posterior.better_sites(targets)
        if turn == ROUNDS:
            break
        dual = posterior.dual
        # The slope of the log evidence by the covariance, times each similarity.
        slopes = (dual.unsqueeze(2) * dual.unsqueeze(1) - posterior.inverse).unsqueeze(1) / 2
        slopes = slopes * similarities
        of_terms = [
            marginal,
            _weight_statistics(basis, design, posterior, leaning),
            _rate_statistics(basis, met, spread, prior.rates, slopes),
        ]
        of_task = [
            _task_statistics(basis, posterior, slopes, targets, signs, turn),
            _hint_statistics(basis, posterior, targets, leaning),
        ]
        state = network(basis, state, torch.cat(of_terms, dim=2), torch.cat(of_task, dim=1))
    return Posterior.of(prior, design, covariance, sites) if sites else posterior


def head_tensors(basis: Basis, design: Design, posterior: Posterior, signs: bool) -> Weights:
    """Return the posterior's mean as a `FittedProcess`'s tensors. Outputs must share rates."""
    prior, dual = posterior.prior, posterior.dual
    scale = posterior.probit_scale() if signs else torch.ones(len(dual))
    tensors = basis.fold(posterior.weights(design).T * scale)
    return tensors | {
        "bias": tensors["bias"] + prior.bias * dual.sum(dim=1) * scale,
        "anchors": design.met.bool(),
        "rates": prior.rates[0],
        "coefficients": prior.interactions.T.unsqueeze(1) * dual.T * scale,
    }


# What the prior network sees of a round


def _marginal_statistics(basis: Basis, design: Design, targets: Tensor, leaning: Leaning) -> Tensor:
    """Measure how each term alone goes with the labels: (outputs, terms, 3)."""
    terms, rows = basis.terms, targets.shape[1]
    centred = targets - targets.mean(dim=1, keepdim=True)
    pull = centred / (centred.square().mean(dim=1, keepdim=True) + 1e-6).sqrt() @ design.features
    spread = terms.summed(design.features.var(dim=0, correction=0).unsqueeze(0)) * rows
    spread = spread + 0.01 * terms.variances
    size = (terms.summed(pull.square()) / spread + 0.01).sqrt()
    signed = terms.summed(pull) / spread.sqrt() * leaning.signs
    return torch.stack([(size / 2).asinh() * 2 - 1, (signed / 2).asinh(), 3 * size / rows**0.5], 2)


def _weight_statistics(
    basis: Basis, design: Design, posterior: Posterior, leaning: Leaning
) -> Tensor:
    """Measure what each term explains, beside all the others: (outputs, terms, 7)."""
    terms, features, prior = basis.terms, design.features, posterior.prior
    pull = posterior.dual @ features
    information = (posterior.inverse @ features).mul_(features).sum(dim=1).clamp(min=0)
    determined = terms.summed(prior.variances * information)
    effect = terms.summed(prior.variances * pull.square())
    information = terms.summed(information) + 0.01 * terms.variances
    # The z score that the term would have if its own variance were 0.
    left_out = information * (1 - determined / terms.sizes).clamp(min=0.02)
    size = (terms.summed(pull.square()) / left_out + 0.01).sqrt()
    signed = terms.summed(pull) / left_out.sqrt() * leaning.signs
    statistics = [
        (size / 2).asinh() * 4 - 1.5,
        (signed / 2).asinh() * 2,
        (information / terms.variances / len(features)).log() / 2 + 1,
        (determined + 1e-5).log() / 3 + 1.5,
        (5 * (effect - determined)).asinh(),
        (terms.summed(prior.variances) / terms.sizes).log() / 3,
        3 * terms.summed(prior.means * prior.variances.rsqrt()).clamp(-2, 2) * leaning.signs,
    ]
    return torch.stack(statistics, dim=2)


def _rate_statistics(
    basis: Basis, met: Tensor, spread: Tensor, rates: Tensor, slopes: Tensor
) -> Tensor:
    """Return the marginal likelihood's gradients in the similarity's per-condition rates.

    They come rescaled for the prior network, with how far each rate has moved: (outputs, terms, 6).
    Terms that are not conditions get zeros.
    """
    slope = 2 * ((slopes @ met).mul_(met).sum(dim=2) - slopes.sum(dim=2) @ met)
    even = slope / spread
    even = even / (even.square().sum(dim=2, keepdim=True) / max(met.shape[1], 1) + 1e-10).sqrt()
    moved = (rates / basis.rates).log() / 3
    own = torch.cat([even.asinh(), (10 * slope * rates).asinh(), moved], 1)
    statistics = own.new_zeros(len(own), len(basis.terms.sizes), own.shape[1])
    return statistics.index_copy(1, basis.terms.are(CONDITIONS).nonzero()[:, 0], own.mT)


def _task_statistics(
    basis: Basis, posterior: Posterior, slopes: Tensor, targets: Tensor, signs: bool, turn: int
) -> Tensor:
    """Return (outputs, 12): the task's size and balance, and how well the round has fitted."""
    rows, (mean, variance) = targets.shape[1], posterior.left_out()
    centred = targets - targets.mean(dim=1, keepdim=True)
    spread = centred.square().mean(dim=1) + 0.01
    predicted = 2 * torch.special.ndtr(mean / (1 + variance).sqrt()) - 1 if signs else mean
    diagonal = posterior.inverse.diagonal(dim1=1, dim2=2)
    constant = [math.log(rows / 100), math.log(basis.width / 16), float(not signs)]
    constant += [2 * turn / ROUNDS - 1, float(turn == ROUNDS - 1)]
    statistics = [
        (centred.pow(3).mean(dim=1) / spread**1.5).asinh(),
        2 * (2 * ((targets - predicted).square().mean(dim=1) / spread + 1e-3).log()).asinh() / 3,
        variance.mean(dim=1).log() / 2,
        2 * (posterior.dual.square().sum(dim=1) / diagonal.sum(dim=1) + 1e-3).log().asinh(),
        posterior.prior.noise.log() / 3 * (not signs),
        *slopes.sum(dim=(2, 3)).asinh().T,
    ]
    shared = torch.tensor(constant).expand(len(targets), -1)
    return torch.cat([shared, torch.stack(statistics, 1)], 1)


def _hint_statistics(
    basis: Basis, posterior: Posterior, targets: Tensor, leaning: Leaning
) -> Tensor:
    """Measure how well all of an output's hints together are borne out: (outputs, 6)."""
    pooled, counts, terms = leaning.pooled, leaning.counts[:, 0], basis.terms
    centred = targets - targets.mean(dim=1, keepdim=True)
    alone = (centred * pooled).mean(dim=1) / (centred.square().mean(dim=1) + 1e-6).sqrt()
    information = (pooled * (posterior.inverse @ pooled.unsqueeze(2))[..., 0]).sum(dim=1)
    beyond = (posterior.dual * pooled).sum(dim=1) / (information + 1e-6).sqrt()
    means = terms.summed(posterior.prior.means)[:, terms.are([Kind.HINT])]
    statistics = [
        counts.clamp(max=1),
        counts.clamp(max=12).log1p() / 2,
        3 * alone,
        (alone * targets.shape[1] ** 0.5).asinh(),
        beyond.asinh(),
        (means * leaning.directions).sum(dim=1) / counts.clamp(min=1),
    ]
    return torch.stack(statistics, dim=1)
