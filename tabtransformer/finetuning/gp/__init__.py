"""The default head: a Gaussian process on the frozen encoders. docs/method.md explains it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tabtransformer.finetuning.draws import draw_order
from tabtransformer.finetuning.gp import exact, low_rank
from tabtransformer.finetuning.gp.adaptation import fitted_posterior, orientation
from tabtransformer.finetuning.gp.basis import Basis
from tabtransformer.finetuning.gp.embeddings import basis_for, embedded
from tabtransformer.finetuning.gp.posterior import Posterior
from tabtransformer.model.gp_features import Design
from tabtransformer.model.gp_head import GaussianProcessHead
from tabtransformer.model.gp_uncertainty import Uncertainty
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.training.examples import Examples

# An exact fit's time and memory grow with outputs x rows**2.
MOST_ROWS, MOST_CELLS = 1000, 2e7


def _outputs(classes: int) -> int:
    return classes if classes > 2 else 1


def exact_rows(classes: int) -> int:
    return min(MOST_ROWS, round((MOST_CELLS / _outputs(classes)) ** 0.5))


def targets_of(labels: np.ndarray, classes: int) -> torch.Tensor:
    """Return (outputs, rows): a sign for each class against the rest, or the values."""
    values = torch.tensor(labels)
    if not classes:
        return values.float().unsqueeze(0)
    return 2.0 * torch.nn.functional.one_hot(values, classes).T[-_outputs(classes) :] - 1


@dataclass(frozen=True)
class Fit:
    """The posterior on as many of the labeled rows as an exact fit takes."""

    backbone: Backbone
    classes: int
    train: Examples  # those rows come first
    basis: Basis
    design: Design
    posterior: Posterior
    flips: Tensor  # (outputs, 1), which undo the outputs' orientation

    @classmethod
    @torch.no_grad()
    def of(cls, backbone: Backbone, train: Examples, classes: int, seed: int) -> Self:
        """The labels are class numbers or, with `classes` 0, standardised values."""
        if len(train.ids) > (rows := exact_rows(classes)):
            train = train.take(draw_order(train.labels, seed))
        targets = targets_of(train.labels[:rows], classes)
        labeled, flips = embedded(backbone.encoders, train.ids[:rows]), orientation(targets)
        basis = basis_for(backbone, labeled)
        design = basis.design(labeled)
        posterior = fitted_posterior(basis, design, targets * flips, classes > 0)
        return cls(backbone, classes, train, basis, design, posterior, flips)

    @property
    def rows(self) -> int:
        return len(self.design.met)

    def latent(self, design: Design) -> Tensor:
        """Return the (outputs, rows) mean, oriented."""
        prior, dual = self.posterior.prior, self.posterior.dual
        weights = self.posterior.weights(self.design)
        similar = (prior.similarities(design, self.design).sum(dim=1) @ dual.unsqueeze(2))[..., 0]
        return weights @ design.features.T + similar + (prior.bias * dual.sum(dim=1)).unsqueeze(1)

    def left_out(self) -> Tensor:
        """Return a regression's (rows,) predictions, each made without that row's label."""
        return (self.posterior.left_out()[0] * self.flips)[0]

    @torch.no_grad()
    def head(self) -> tuple[GaussianProcessHead, Uncertainty]:
        """Return the head of all the rows."""
        encoders, signs, error = self.backbone.encoders, self.classes > 0, None
        if len(self.train.ids) == self.rows:
            tensors = exact.head_tensors(self.basis, self.design, self.posterior, signs)
        else:
            features = low_rank.Features(encoders, self.basis, self.design, self.posterior.prior)
            targets = targets_of(self.train.labels, self.classes) * self.flips
            tensors, error = low_rank.head_tensors(features, self.train.ids, targets, signs)
        for name in ("weight", "bias", "per_id", "coefficients"):
            tensors[name] = tensors[name] * self.flips[:, 0]
            if self.classes == 2:  # the first class's probit is minus the second's
                tensors[name] = torch.cat([-tensors[name], tensors[name]], dim=-1)
        columns = self.backbone.vocabulary.specs(encoders.settings)
        head = GaussianProcessHead(columns, conditions=self.basis.conditions, **tensors)
        return head, self._uncertainty(error)

    def _uncertainty(self, error: float | None) -> Uncertainty:
        """`error` is the squared one that a regression on more rows than these expects."""
        posterior, prior = self.posterior, self.posterior.prior
        noise, stretch = torch.zeros_like(prior.noise), torch.ones_like(prior.noise)
        if not self.classes:
            noise, usual = prior.noise, posterior.left_out()[1].mean() + prior.noise
            factor = 1 / prior.confidence if error is None else error / usual
        elif len(self.train.ids) == self.rows:
            factor, stretch = prior.confidence.square(), prior.confidence / posterior.probit_scale()
        else:
            factor = stretch
        return Uncertainty(
            features=self.basis.map,
            labeled=torch.tensor(self.train.ids[: self.rows]),
            label_noise=posterior.sites.noise,
            variances=prior.variances,
            bias=prior.bias,
            interactions=prior.interactions,
            rates=prior.rates[0],
            noise=noise,
            factor=factor,
            stretch=stretch,
        )
