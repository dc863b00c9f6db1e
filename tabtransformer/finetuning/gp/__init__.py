"""The default head: a Gaussian process on the frozen encoders. docs/method.md explains it."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tabtransformer.finetuning.draws import draw_order
from tabtransformer.finetuning.gp import exact, low_rank
from tabtransformer.finetuning.gp.adaptation import fitted_posterior, orientation
from tabtransformer.finetuning.gp.basis import Basis
from tabtransformer.finetuning.gp.blend import blended, in_logits
from tabtransformer.finetuning.gp.embeddings import basis_for, embedded
from tabtransformer.finetuning.gp.posterior import Posterior, Sites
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


def head_of(
    backbone: Backbone, tensors: dict[str, Tensor], has_probits: bool = False
) -> GaussianProcessHead:
    columns = backbone.vocabulary.specs(backbone.encoders.settings)
    return GaussianProcessHead(columns, has_probits, **tensors)


class Solved(NamedTuple):
    tensors: dict[str, Tensor]  # of a head
    left_out: Tensor  # (rows, outputs), each without that row's label
    uncertainty: Uncertainty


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

    @torch.no_grad()
    def solved(self, unsure: Tensor | None = None) -> Solved:
        """Fit all the rows. A regression's noise may have a (rows,) factor on its deviation."""
        posterior, signs, noises = self.posterior, self.classes > 0, torch.ones(len(self.train.ids))
        noise = torch.zeros_like(posterior.prior.noise) if signs else posterior.prior.noise
        usual = 1.0 if unsure is None else unsure.square().mean()
        if unsure is not None:
            noises, prior = unsure.square() / usual, posterior.prior
            sites = Sites(posterior.sites.values, noise.outer(noises[: self.rows]))
            covariance = prior.covariance(self.design, self.design)
            posterior = Posterior.of(prior, self.design, covariance, sites)
        left_out, variances = posterior.left_out()
        stretch, confidence = torch.ones_like(noise), posterior.prior.confidence
        if len(self.train.ids) == self.rows:
            tensors = exact.head_tensors(self.basis, self.design, posterior, signs)
            left_out, factor = left_out.T, 1 / confidence
            if signs:
                left_out = left_out * posterior.probit_scale()
                factor, stretch = confidence.square(), confidence / posterior.probit_scale()
        else:
            encoders, targets = self.backbone.encoders, targets_of(self.train.labels, self.classes)
            features = low_rank.Features(encoders, self.basis, self.design, posterior.prior)
            tensors, found = low_rank.head_tensors(
                features, self.train.ids, targets * self.flips, signs, noises
            )
            # The stored process has only the first rows, so it is less sure than all rows make it.
            left_out, factor = found.left_out, found.variance / variances.mean(dim=1)
            noise = found.noise / factor
        for name in GaussianProcessHead.PER_OUTPUT:
            tensors[name] = tensors[name] * self.flips[:, 0]
        tensors["conditions"] = self.basis.conditions
        uncertainty = self._uncertainty(posterior, noise / usual, factor, stretch)
        return Solved(tensors, left_out * self.flips[:, 0], uncertainty)

    @torch.no_grad()
    def head(self) -> tuple[GaussianProcessHead, Uncertainty]:
        """Return the head of all the rows, for classes."""
        tensors, left_out, uncertainty = self.solved()
        if self.classes == 2:  # the first class's probit is minus the second's
            for name in GaussianProcessHead.PER_OUTPUT:
                tensors[name] = torch.cat([-tensors[name], tensors[name]], dim=-1)
            return head_of(self.backbone, tensors, has_probits=True), uncertainty
        tensors = blended(self.backbone, self.basis, self.design, self.train, tensors, left_out)
        return head_of(self.backbone, tensors), in_logits(uncertainty)

    def _uncertainty(
        self, posterior: Posterior, noise: Tensor, factor: Tensor, stretch: Tensor
    ) -> Uncertainty:
        prior = posterior.prior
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
