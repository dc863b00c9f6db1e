"""The head for few labels: every row is an anchor, and the samples' predictions are averaged."""

import torch
from torch import Tensor

from tabtransformer.finetuning.gp.basis import Basis, Design
from tabtransformer.finetuning.gp.prior import BIAS_VARIANCE
from tabtransformer.finetuning.gp.sampling import Sample


def head_tensors(basis: Basis, design: Design, samples: list[Sample]) -> dict[str, Tensor]:
    duals = torch.stack([sample.dual for sample in samples]) / len(samples)

    def stacked(name: str) -> Tensor:
        return torch.stack([getattr(sample.variances, name) for sample in samples])

    def weights(name: str, features: Tensor) -> Tensor:
        """(rows, parts, size) features -> (parts, size, outputs)."""
        return torch.einsum(
            "rpk,pro->pko", features, torch.einsum("sp,sro->pro", stacked(name), duals)
        )

    tensors = basis.fold(
        weights("tokens", design.tokens),
        weights("numbers", design.numbers.unsqueeze(2)).squeeze(1),
        weights("steps", (design.met - basis.chances).unsqueeze(2)).squeeze(1),
    )
    return tensors | {
        "bias": tensors["bias"] + BIAS_VARIANCE * duals.sum(dim=(0, 1)),
        "anchors": design.met.bool(),
        "rates": stacked("rates"),
        "coefficients": stacked("interactions").view(-1, 1, 1) * duals,
    }
