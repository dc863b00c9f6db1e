"""Fitting a process of the `gp` head to classes or to standardised values.

Weights say how much each row matters, not how much is known. So they are scaled to a mean of 1, and
only the predictions take them in full. For the prior and the intervals, a row is one label at most.
A regression tunes its prior without the `surplus` rows, or it would find that there is no noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tabtransformer.heads.base import Pretrained, Weights
from tabtransformer.heads.gp import low_rank
from tabtransformer.heads.gp import posterior as exact
from tabtransformer.heads.gp.basis import Basis, basis_for, embedded
from tabtransformer.heads.gp.multiclass import blended, in_logits
from tabtransformer.heads.gp.posterior import Posterior, Sites, fitted_posterior, orientation
from tabtransformer.heads.gp.process import Design, FittedProcess, Uncertainty
from tabtransformer.heads.gp.rules import with_rules
from tabtransformer.labels.hints import Hint, directions
from tabtransformer.labels.splits import draw_order, surplus, thinned
from tabtransformer.labels.target import Examples

# An exact fit's time and memory grow with outputs x rows**2.
MOST_ROWS, MOST_CELLS = 1000, 2e7


def exact_rows(classes: int) -> int:
    """Return the most labeled rows that an exact fit takes. More are fitted at a low rank."""
    return min(MOST_ROWS, round((MOST_CELLS / (classes if classes > 2 else 1)) ** 0.5))


def _targets(labels: np.ndarray, classes: int) -> Tensor:
    """Return (outputs, rows): a sign for each class against the rest, or the values."""
    values = torch.tensor(labels)
    if not classes:
        return values.float().unsqueeze(0)
    signs = 2.0 * torch.nn.functional.one_hot(values, classes).T - 1
    return signs[1:] if classes == 2 else signs


class Solved(NamedTuple):
    """A process that is fitted to all the labeled rows."""

    tensors: Weights  # of a `FittedProcess`
    left_out: Tensor  # (rows, outputs): each row's prediction, made without its own label
    variances: Tensor  # (outputs, rows of the exact fit), of the function without the row's label
    uncertainty: Uncertainty


@dataclass(frozen=True)
class Fit:
    """The posterior on as many of the labeled rows as an exact fit takes."""

    backbone: Pretrained
    classes: int
    train: Examples  # all the labeled rows; the posterior's come first
    basis: Basis
    design: Design
    posterior: Posterior
    flips: Tensor  # (outputs, 1), which undo the outputs' orientation

    @classmethod
    @torch.no_grad()
    def of(
        cls,
        backbone: Pretrained,
        train: Examples,
        classes: int,
        seed: int,
        hints: Sequence[Hint] = (),
    ) -> Self:
        """Fit to class numbers or, if `classes` is 0, to standardised values."""
        if len(train.ids) > (rows := exact_rows(classes)):
            train = train.take(draw_order(train.labels, seed))
        targets = _targets(train.labels[:rows], classes)
        labeled, flips = embedded(backbone.encoders, train.ids[:rows]), orientation(targets)
        basis, ways = basis_for(backbone, labeled, hints), torch.tensor(directions(hints, classes))
        design = basis.design(labeled)
        part = train.take(slice(rows))
        tuning = np.ones(len(part.ids), bool) if classes else ~surplus(part.ids)
        if part.is_even and tuning.all():
            posterior = fitted_posterior(basis, design, targets * flips, classes > 0, ways * flips)
        else:
            tuning[tuning] = thinned(part.take(tuning))
            kept, weights = torch.tensor(tuning), torch.tensor(part.relative_weights).float()
            flips = orientation(targets[:, kept])
            targets, signs = targets * flips, classes > 0
            prior = fitted_posterior(
                basis, design[kept], targets[:, kept], signs, ways * flips
            ).prior
            posterior = exact.weighted_posterior(prior, design, targets, signs, weights)
        return cls(backbone, classes, train, basis, design, posterior, flips)

    @property
    def rows(self) -> int:
        return len(self.design.met)

    def latent(self, design: Design) -> Tensor:
        """Return the posterior's (outputs, rows) mean. Multiply by `flips` for the true signs."""
        prior, dual = self.posterior.prior, self.posterior.dual
        weights = self.posterior.weights(self.design)
        similar = (prior.similarities(design, self.design).sum(dim=1) @ dual.unsqueeze(2))[..., 0]
        return weights @ design.features.T + similar + (prior.bias * dual.sum(dim=1)).unsqueeze(1)

    @torch.no_grad()
    def without_embeddings(self) -> FittedProcess:
        """Fit the same labels by the other terms alone, which are far quicker to compute."""
        prior, signs = self.posterior.prior, self.classes > 0
        kept = torch.arange(prior.means.shape[1]) >= self.basis.part_sizes[0]
        prior = replace(prior, means=prior.means * kept, variances=prior.variances * kept)
        covariance = prior.covariance(self.design, self.design)
        posterior = Posterior.of(prior, self.design, covariance, self.posterior.sites)
        tensors = exact.head_tensors(self.basis, self.design, posterior, signs)
        tensors |= {name: tensors[name] * self.flips[:, 0] for name in FittedProcess.PER_OUTPUT}
        return FittedProcess(self.basis.sizes, signs, conditions=self.basis.conditions, **tensors)

    @torch.no_grad()
    def solved(self, scales: Tensor | None = None) -> Solved:
        """Extend the fit to all the rows. `scales` says how noisy each row's value is."""
        posterior, prior, signs = self.posterior, self.posterior.prior, self.classes > 0
        noise = torch.zeros_like(prior.noise) if signs else prior.noise
        noises = torch.ones(len(self.train.ids)) if scales is None else scales.square()
        noises = noises / (usual := noises.mean())
        weights = torch.tensor(self.train.take(slice(self.rows)).relative_weights).float()
        if scales is not None:
            sites = Sites(posterior.sites.values, noise.outer(noises[: self.rows] / weights))
            covariance = prior.covariance(self.design, self.design)
            posterior = Posterior.of(prior, self.design, covariance, sites)
        left_out, variances = posterior.left_out()
        stretch, confidence = torch.ones_like(noise), prior.confidence
        if len(self.train.ids) == self.rows:
            tensors = exact.head_tensors(self.basis, self.design, posterior, signs)
            left_out, factor = left_out.T, 1 / confidence
            if signs:
                left_out = left_out * posterior.probit_scale()
                factor, stretch = confidence.square(), confidence / posterior.probit_scale()
        else:
            encoders, targets = self.backbone.encoders, _targets(self.train.labels, self.classes)
            features = low_rank.Features(encoders, self.basis, self.design, prior)
            tensors, found = low_rank.head_tensors(
                features, self.train, targets * self.flips, signs, noises
            )
            # The stored process has only the first rows, so it is less sure than all rows make it.
            left_out, factor = found.left_out, found.variance / (weights * variances).mean(dim=1)
            noise = found.noise / factor
        for name in FittedProcess.PER_OUTPUT:
            tensors[name] = tensors[name] * self.flips[:, 0]
        tensors["conditions"] = self.basis.conditions
        uncertainty = Uncertainty(
            features=self.basis.map,
            labeled=torch.tensor(self.train.ids[: self.rows]),
            label_noise=posterior.sites.noise * weights.clamp(min=1),
            variances=prior.variances,
            bias=prior.bias,
            interactions=prior.interactions,
            rates=prior.rates[0],
            noise=noise / usual,
            factor=factor,
            stretch=stretch,
        )
        return Solved(tensors, left_out * self.flips[:, 0], variances, uncertainty)


@torch.no_grad()
def fit_classes(
    backbone: Pretrained, train: Examples, classes: int, seed: int, hints: Sequence[Hint] = ()
) -> Solved:
    """Fit probits for two classes, and logits for more."""
    fit = Fit.of(backbone, train, classes, seed, hints)
    tensors, left_out, variances, uncertainty = fit.solved()
    if classes == 2:
        tensors = with_rules(tensors, fit.train, left_out[:, 0], variances[0])
        # The first class's probit is minus the second's.
        for name in tensors.keys() & {*FittedProcess.PER_OUTPUT, "rule_weight"}:
            tensors[name] = torch.cat([-tensors[name], tensors[name]], dim=-1)
        return Solved(tensors, left_out, variances, uncertainty)
    tensors = blended(backbone, fit.basis, fit.design, fit.train, tensors, left_out)
    return Solved(tensors, left_out, variances, in_logits(uncertainty))
