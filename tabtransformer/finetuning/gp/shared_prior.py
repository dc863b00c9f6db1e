"""One prior for all classes, so that what a few labels of each say about a column adds up.

Its variances follow MacKay's evidence update, for a regression on the classes' indicators.
"""

from dataclasses import replace

import torch
from torch import Tensor

from tabtransformer.finetuning.gp.basis import Basis
from tabtransformer.finetuning.gp.prior import Prior, trained_network
from tabtransformer.finetuning.gp.terms import Kind
from tabtransformer.model.gp_features import Design

UPDATES, RATE_STEP = 12, 0.3
FIRST_NOISE, LOWEST_NOISE = 0.5, 0.02


def _groups(basis: Basis) -> Tensor:
    """Number the features by their column, and by whether they are embeddings, trends or steps."""
    terms = basis.terms
    parts = (terms.kinds >= Kind.TREND).long() + (terms.kinds >= Kind.THRESHOLD)
    return (3 * terms.columns + parts).unique(return_inverse=True)[1].repeat_interleave(terms.sizes)


def shared_prior(basis: Basis, rows: Design, labels: Tensor, classes: int) -> Prior:
    network, groups, met = trained_network(), _groups(basis), rows.met
    prior = network.prior(basis, network.start(basis, 1))
    prior = replace(prior, bias=torch.zeros(1), noise=torch.full((1,), FIRST_NOISE))
    columns = basis.conditions[:, 0].unique(return_inverse=True)[1]
    targets = torch.eye(classes)[labels]
    targets = (targets - targets.mean(dim=0)) / (targets.var(dim=0).mean().sqrt() + 1e-6)
    for _ in range(UPDATES):
        similar, variances = prior.similarities(rows, rows)[0], prior.variances[0]
        covariance = prior.linear(rows, rows)[0] + similar.sum(dim=0)
        covariance.diagonal().add_(prior.noise + 1e-4 * covariance.diagonal().mean())
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
        dual = inverse @ targets
        # One made-up weight of the prior's size keeps a variance from vanishing.
        squares = groups.bincount(variances * (rows.features.T @ dual).square().sum(dim=1))
        determined = groups.bincount(variances * (inverse @ rows.features * rows.features).sum(0))
        factors = (squares + 1) / (classes * determined.clamp(min=0) + 1)
        explained, expected = dual @ dual.T * similar, classes * inverse * similar
        # The slope of the log evidence by the log of each column's rates.
        slopes = explained - expected
        slopes = ((slopes @ met * met).sum(dim=1) - slopes.sum(dim=1) @ met) * prior.rates[0]
        slopes = torch.zeros(len(slopes), len(columns.unique())).index_add(1, columns, slopes)
        steps = slopes / (1 + slopes.abs() + 0.2 * slopes.abs().mean(dim=1, keepdim=True))
        noise = prior.noise * dual.square().sum() / (classes * inverse.trace())
        prior = replace(
            prior,
            variances=prior.variances * factors[groups],
            interactions=prior.interactions
            * (explained.sum((1, 2)) + 1)
            / (expected.sum((1, 2)) + 1),
            rates=prior.rates * (RATE_STEP * steps).exp()[:, columns],
            noise=noise.clamp(min=LOWEST_NOISE),
        )
    return prior
