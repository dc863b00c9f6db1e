"""The head for few labels: every labeled row is an anchor."""

import torch
from torch import Tensor

from tabtransformer.finetuning.gp.basis import Basis
from tabtransformer.finetuning.gp.posterior import Posterior
from tabtransformer.model.gp_features import Design


def head_tensors(
    basis: Basis, design: Design, posterior: Posterior, signs: bool
) -> dict[str, Tensor]:
    """The outputs' rates must be the same."""
    prior, dual = posterior.prior, posterior.dual
    scale = posterior.probit_scale() if signs else torch.ones(len(dual))
    tensors = basis.fold(posterior.weights(design).T * scale)
    return tensors | {
        "bias": tensors["bias"] + prior.bias * dual.sum(dim=1) * scale,
        "anchors": design.met.bool(),
        "rates": prior.rates[0],
        "coefficients": prior.interactions.T.unsqueeze(1) * dual.T * scale,
    }
