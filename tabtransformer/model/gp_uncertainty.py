"""What a fitted Gaussian process does not know, in the form that a model stores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from tabtransformer.model.encoder import Encoders
from tabtransformer.model.gp_features import Design, FeatureMap, by_token
from tabtransformer.model.gp_head import similarity
from tabtransformer.model.inference import in_batches


@dataclass(frozen=True)
class Uncertainty:
    """The prior and the labeled rows' ids. The posterior's covariance would be far larger."""

    features: FeatureMap
    labeled: Tensor  # (rows, columns)
    label_noise: Tensor  # (outputs, rows), the variances with which they observe the function
    variances: Tensor  # (outputs, features)
    bias: Tensor  # (outputs,)
    interactions: Tensor  # (outputs, similarities)
    rates: Tensor  # (similarities, conditions)
    noise: Tensor  # (outputs,), of a regression's new label; 0 for classes
    factor: Tensor  # (outputs,), on the whole variance
    stretch: Tensor  # (outputs,): the head's probit times this is the function's mean

    def tensors(self) -> dict[str, Tensor]:
        own = vars(self.features) | vars(self)
        del own["features"]
        return {name: t.clone(memory_format=torch.contiguous_format) for name, t in own.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        own = dict(tensors)
        return cls(FeatureMap(*(own.pop(each.name) for each in fields(FeatureMap))), **own)

    def _covariance(self, output: int, rows: Design, others: Design) -> Tensor:
        similar = similarity(rows.met, others.met, self.rates)
        linear = rows.features * self.variances[output] @ others.features.T + self.bias[output]
        return linear + torch.einsum("s,sro->ro", self.interactions[output], similar)

    @torch.no_grad()
    def deviation(self, encoders: Encoders, output: int) -> Callable[..., Tensor]:
        """Return a function from embeddings and ids to one output's (rows,) standard deviations.

        It also takes a factor on each row's noise.
        """
        embedded = torch.from_numpy(in_batches(encoders, self.labeled.numpy()))
        labeled = self.features(by_token(encoders, embedded), self.labeled)
        covariance = self._covariance(output, labeled, labeled) + self.label_noise[output].diag()
        root = torch.linalg.cholesky(covariance.double())
        constant = self.bias[output] + self.interactions[output].sum()

        def at(embeddings: Tensor, ids: Tensor, unsure: Tensor | float) -> Tensor:
            rows = self.features(by_token(encoders, embeddings), ids)
            cross = self._covariance(output, labeled, rows).double()
            explained = torch.linalg.solve_triangular(root, cross, upper=False).square().sum(dim=0)
            prior = rows.features.square() @ self.variances[output] + constant
            variance = (prior - explained).clamp(min=0) + self.noise[output] * unsure**2
            return (self.factor[output] * variance).sqrt().float()

        return at
