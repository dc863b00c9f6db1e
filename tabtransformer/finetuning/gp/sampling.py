"""Drawing variances from their posterior, with the function integrated out."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tabtransformer.finetuning.gp.prior import Kernel, Prior, Variances

STEPS, BURN_IN, SAMPLES = 240, 60, 16
STEP_SIZE, MOMENTUM = 0.5, 0.85
TEMPERATURE = 0.7  # below 1, a chain this short finds sparse rules more surely
DAMPING = 0.7
ROUNDING = 1e-4  # keeps a float32 covariance positive when the labels have no noise


@dataclass(frozen=True)
class Sample:
    variances: Variances
    dual: Tensor  # (rows, outputs): the prediction is the kernel times this


def probit_slopes(signs: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope of the signs' log chances at the latent values, and minus its own slope."""
    z = (signs * latent).clamp(-20, 5)
    hazard = (-z.square() / 2 - torch.special.log_ndtr(z)).exp() / math.sqrt(2 * math.pi)
    return signs * hazard, hazard * (z + hazard)


class Evidence:
    """Labels as Gaussian observations of the function. A regression's are that already.

    A class's sign is approximated by expectation propagation under a probit link. The sampler moves
    slowly enough for one parallel update per step.
    """

    def __init__(self, targets: Tensor, signs: bool) -> None:
        self.targets, self.signs = targets.T.double(), signs  # (outputs, rows)
        self.means = self.targets * (1.5 if signs else 1)
        self.noise = torch.full_like(self.means, 2.0 if signs else 0.0)

    def update(self, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the dual weights, and the log evidence's gradient by the covariance."""
        factor = torch.linalg.cholesky(covariance.double() + self.noise.diag_embed())
        inverse = torch.cholesky_inverse(factor)
        dual = (inverse @ self.means.unsqueeze(2)).squeeze(2)
        gradient = (dual.T @ dual - inverse.sum(dim=0)) / 2
        if self.signs:
            diagonal = inverse.diagonal(dim1=1, dim2=2)
            left_out = (1 / diagonal - self.noise).clamp(min=1e-6)
            self._match_moments(self.means - dual / diagonal, left_out)
            # A new row is as uncertain as a left-out one, which pulls its probit toward 0.
            dual = dual / (1 + left_out.mean(dim=1, keepdim=True)).sqrt()
        return dual.T.float(), gradient.float()

    def _match_moments(self, mean: Tensor, variance: Tensor) -> None:
        spread = (1 + variance).sqrt()
        slope, curvature = probit_slopes(self.targets, mean / spread)
        new_precision = 1 / (spread.square() / curvature - variance)
        new_mean = mean + spread * slope / curvature
        precision = torch.lerp(1 / self.noise, new_precision, DAMPING)
        shift = torch.lerp(self.means / self.noise, new_mean * new_precision, DAMPING)
        self.noise, self.means = 1 / precision, shift / precision


@torch.enable_grad()
def sample(
    prior: Prior, kernel: Kernel, targets: Tensor, signs: bool, generator: torch.Generator
) -> list[Sample]:
    """Run one chain of Langevin dynamics with momentum. `targets` is (rows, outputs)."""
    kept = torch.linspace(BURN_IN, STEPS - 1, SAMPLES).long().tolist()
    evidence = Evidence(targets, signs)
    position = torch.zeros(prior.size, requires_grad=True)
    velocity, curvature = torch.zeros(prior.size), torch.zeros(prior.size)
    samples = []
    for step in range(STEPS):
        variances = prior(position)
        covariance = kernel(variances)
        if not signs:
            noise = variances.noise + ROUNDING * covariance.diagonal().mean()
            covariance = covariance + noise * torch.eye(len(targets))
        dual, slope = evidence.update(covariance.detach())
        (gradient,) = torch.autograd.grad(covariance, position, slope)
        with torch.no_grad():
            if step in kept:
                samples.append(Sample(prior(position), dual))
            gradient -= position
            # The mean squared gradient estimates each coordinate's curvature, which sets its step.
            squared = gradient.square() / TEMPERATURE
            curvature = torch.lerp(curvature, squared, max(0.1, 1 / (step + 1)))
            size = STEP_SIZE * curvature.clamp(min=1).rsqrt()
            kick = torch.randn(prior.size, generator=generator)
            velocity = MOMENTUM * velocity + size * gradient
            velocity += math.sqrt((1 - MOMENTUM**2) * TEMPERATURE) * kick
            position += size * velocity
    return samples
