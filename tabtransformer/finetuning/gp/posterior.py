"""A prior conditioned on labels. Classes need expectation propagation, under a probit link."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tabtransformer.finetuning.gp.prior import Prior
from tabtransformer.model.gp_features import Design

DAMPING = 0.8
ROUNDING = 1e-4  # keeps a float32 covariance positive when the labels have no noise


def probit_slopes(signs: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope of the signs' log chances at the latent values, and minus its own slope."""
    z = (signs * latent).clamp(-20, 5)
    hazard = (-z.square() / 2 - torch.special.log_ndtr(z)).exp() / math.sqrt(2 * math.pi)
    return signs * hazard, hazard * (z + hazard)


@dataclass(frozen=True)
class Sites:
    """Labels as Gaussian observations of the function. A regression's are that already."""

    values: Tensor  # (outputs, rows)
    noise: Tensor  # (outputs, rows), their variances

    @classmethod
    def of_signs(cls, signs: Tensor) -> Self:
        """Start from the expansion of the probit at each output's base rate."""
        base = torch.special.ndtri(
            ((signs > 0).sum(dim=1, keepdim=True) + 1) / (signs.shape[1] + 2)
        )
        slope, curvature = probit_slopes(signs, base.expand_as(signs))
        return cls(base + slope / curvature, 1 / curvature)


@dataclass(frozen=True)
class Posterior:
    prior: Prior
    sites: Sites
    inverse: Tensor  # (outputs, rows, rows), of the covariance of the sites
    dual: Tensor  # (outputs, rows): the mean moves by the covariance with the rows, times this

    @classmethod
    def of(cls, prior: Prior, design: Design, covariance: Tensor, sites: Sites) -> Self:
        """`covariance` is the prior's at the labeled rows, which `design` holds."""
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

    def better_sites(self, signs: Tensor) -> Sites:
        """Take one parallel step of expectation propagation."""
        mean, variance = self.left_out()
        spread = (1 + variance).sqrt()
        slope, curvature = probit_slopes(signs, (mean / spread).clamp(-6, 6).double())
        noise = (spread.square() / curvature - variance).float()
        values = mean + spread * (slope / curvature).float()
        old = self.sites
        precision = torch.lerp(1 / old.noise, 1 / noise, DAMPING).clamp(min=1e-3)
        shift = torch.lerp(old.values / old.noise, values / noise, DAMPING)
        return Sites(shift / precision, 1 / precision)

    def weights(self, labeled: Design) -> Tensor:
        """Return the (outputs, features) means of the features' weights."""
        return self.prior.means + self.prior.variances * (self.dual @ labeled.features)

    def probit_scale(self) -> Tensor:
        """Return (outputs,) factors. A new row is as uncertain as a left-out one."""
        return self.prior.confidence / (1 + self.left_out()[1].mean(dim=1)).sqrt()

    def at(self, rows: Design, labeled: Design) -> tuple[Tensor, Tensor]:
        """Return the function's (outputs, rows) mean and variance."""
        cross = self.prior.covariance(labeled, rows)
        mean = self.prior.mean(rows) + (self.dual.unsqueeze(1) @ cross).squeeze(1)
        explained = (self.inverse @ cross * cross).sum(dim=1)
        return mean, (self.prior.variance(rows) - explained).clamp(min=0)
