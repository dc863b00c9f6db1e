"""Fitting in rounds: condition on the labels, see how each term fares, and revise the prior."""

import math
from dataclasses import fields, replace

import torch
from torch import Tensor

from tabtransformer.finetuning.gp.basis import Basis
from tabtransformer.finetuning.gp.posterior import Posterior, Sites
from tabtransformer.finetuning.gp.prior import ROUNDS, Prior, PriorNetwork, trained_network
from tabtransformer.finetuning.gp.terms import CONDITIONS, SIGNED
from tabtransformer.model.gp_features import Design

CELLS_AT_ONCE = 4_000_000  # of outputs x rows x features


def orientation(targets: Tensor) -> Tensor:
    """Return (outputs, 1) signs that make the rarer class, or the longer tail, the positive one."""
    skew = (targets - targets.mean(dim=1, keepdim=True)).double().pow(3).mean(dim=1, keepdim=True)
    return torch.where(skew.abs() > 1e-9, skew, targets[:, :1] + 1e-9).sign().float()


def fitted_posterior(basis: Basis, design: Design, targets: Tensor, signs: bool) -> Posterior:
    """Adapt a prior to each output. They then share their rates, so a row is compared once."""
    at_once = max(1, CELLS_AT_ONCE // design.features.numel())
    parts = [adapt(trained_network(), basis, design, own, signs) for own in targets.split(at_once)]
    if len(targets) == 1:
        return parts[0]
    priors = [part.prior for part in parts]
    prior = Prior(*(torch.cat([getattr(p, f.name) for p in priors]) for f in fields(Prior)))
    shares = (prior.interactions / prior.interactions.sum(dim=0)).unsqueeze(2)
    rates = (shares * prior.rates).sum(dim=0, keepdim=True)
    prior = replace(prior, rates=rates)
    values, noise = (torch.cat([getattr(p.sites, f.name) for p in parts]) for f in fields(Sites))
    covariance = torch.cat([prior.of(each).linear(design, design) for each in range(len(targets))])
    covariance += prior.similarities(design, design).sum(dim=1)
    first = Posterior.of(prior, design, covariance, Sites(values, noise))
    return Posterior.of(prior, design, covariance, first.better_sites(targets))


def adapt(
    network: PriorNetwork, basis: Basis, design: Design, targets: Tensor, signs: bool
) -> Posterior:
    """`targets` are (outputs, rows) signs or standardised values, times their `orientation`."""
    state = network.start(basis, len(targets))
    marginal = _marginal_statistics(basis, design, targets)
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
            _weight_statistics(basis, design, posterior),
            _rate_statistics(basis, met, spread, prior.rates, slopes),
        ]
        of_task = _task_statistics(basis, posterior, slopes, targets, signs, turn)
        state = network(basis, state, torch.cat(of_terms, dim=2), of_task)
    return Posterior.of(prior, design, covariance, sites) if sites else posterior


def _marginal_statistics(basis: Basis, design: Design, targets: Tensor) -> Tensor:
    """How each term alone goes with the labels: (outputs, terms, 3)."""
    terms, rows = basis.terms, targets.shape[1]
    centred = targets - targets.mean(dim=1, keepdim=True)
    pull = centred / (centred.square().mean(dim=1, keepdim=True) + 1e-6).sqrt() @ design.features
    spread = terms.summed(design.features.var(dim=0, correction=0).unsqueeze(0)) * rows
    spread = spread + 0.01 * terms.variances
    size = (terms.summed(pull.square()) / spread + 0.01).sqrt()
    signed = terms.summed(pull) / spread.sqrt() * terms.are(SIGNED)
    return torch.stack([(size / 2).asinh() * 2 - 1, (signed / 2).asinh(), 3 * size / rows**0.5], 2)


def _weight_statistics(basis: Basis, design: Design, posterior: Posterior) -> Tensor:
    """What each term explains, beside all the others: (outputs, terms, 7)."""
    terms, features, prior = basis.terms, design.features, posterior.prior
    pull = posterior.dual @ features
    information = (posterior.inverse @ features).mul_(features).sum(dim=1).clamp(min=0)
    determined = terms.summed(prior.variances * information)
    effect = terms.summed(prior.variances * pull.square())
    information = terms.summed(information) + 0.01 * terms.variances
    # The z score that the term would have if its own variance were 0.
    left_out = information * (1 - determined / terms.sizes).clamp(min=0.02)
    size = (terms.summed(pull.square()) / left_out + 0.01).sqrt()
    signed = terms.summed(pull) / left_out.sqrt() * terms.are(SIGNED)
    statistics = [
        (size / 2).asinh() * 4 - 1.5,
        (signed / 2).asinh() * 2,
        (information / terms.variances / len(features)).log() / 2 + 1,
        (determined + 1e-5).log() / 3 + 1.5,
        (5 * (effect - determined)).asinh(),
        (terms.summed(prior.variances) / terms.sizes).log() / 3,
        3 * terms.summed(prior.means * prior.variances.rsqrt()),
    ]
    return torch.stack(statistics, dim=2)


def _rate_statistics(
    basis: Basis, met: Tensor, spread: Tensor, rates: Tensor, slopes: Tensor
) -> Tensor:
    """How the evidence would change with each condition's rates: (outputs, terms, 6)."""
    slope = 2 * ((slopes @ met).mul_(met).sum(dim=2) - slopes.sum(dim=2) @ met)
    even = slope / spread
    even = even / (even.square().sum(dim=2, keepdim=True) / max(met.shape[1], 1) + 1e-10).sqrt()
    own = torch.cat(
        [even.asinh(), (10 * slope * rates).asinh(), (rates / basis.rates).log() / 3], 1
    )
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
    return torch.cat(
        [torch.tensor(constant).expand(len(targets), -1), torch.stack(statistics, 1)], 1
    )
