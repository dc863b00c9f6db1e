"""The stored form of a fitted Gaussian-process head."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from tabtransformer.ids import ColumnSpec
from tabtransformer.model.kernel import libraries
from tabtransformer.model.kernel.similarities import Similarities


def holds(conditions: Tensor, ids: Tensor) -> Tensor:
    """Return (rows, conditions). A condition is a column, its lowest id and its highest."""
    cells = ids.index_select(1, conditions[:, 0])
    return ((cells >= conditions[:, 1]) & (cells <= conditions[:, 2])).float()


def similarity(rows: Tensor, anchors: Tensor, rates: Tensor) -> Tensor:
    """Return exp(-sum of the rates of the conditions on which two rows differ).

    (..., conditions) rates give (..., rows, anchors).
    """
    own = (rates @ rows.T).unsqueeze(-1) + (rates @ anchors.T).unsqueeze(-2)
    return ((rows * (2 * rates).unsqueeze(-2)) @ anchors.T - own).exp()


class GaussianProcessHead(nn.Module):
    """(rows, width) embeddings and (rows, columns) ids -> (rows, outputs).

    The sum of a linear function of the embeddings, a value per id of each column, and the row's
    similarity to each anchor under each sample of rates. With two classes, each output is a
    probit, and the head returns its log chance. So it is with more in format 2 and before.
    """

    PER_OUTPUT = "weight", "bias", "per_id", "coefficients"  # the outputs are linear in these

    weight: Tensor  # (width, outputs)
    bias: Tensor  # (outputs,)
    per_id: Tensor  # (ids of all columns, outputs)
    conditions: Tensor  # (conditions, 3)
    anchors: Tensor  # (anchors, conditions), true where a labeled row meets a condition
    rates: Tensor  # (samples, conditions)
    coefficients: Tensor  # (samples, anchors, outputs)
    starts: Tensor

    def __init__(self, columns: Sequence[ColumnSpec], has_probits: bool, **tensors: Tensor) -> None:
        super().__init__()
        self.has_probits = has_probits
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.contiguous())
        starts = np.cumsum([0, *(len(column.counts) for column in columns)])[:-1]
        self.register_buffer("starts", torch.from_numpy(starts), persistent=False)

    def forward(self, embeddings: Tensor, ids: Tensor) -> Tensor:
        return self.outputs(self.latent(embeddings, ids))

    def latent(self, embeddings: Tensor, ids: Tensor) -> Tensor:
        """Return (rows, outputs) probits, logits, or what a regression's link takes."""
        if torch.compiler.is_compiling() or not ids.is_cpu or not self._compiled:
            return self.latent_of(embeddings, self.id_values(ids), holds(self.conditions, ids))
        by_id = nn.functional.embedding_bag(ids + self.starts, self.per_id, mode="sum")
        return embeddings @ self.weight + self.bias + by_id + self._compiled(ids)

    @cached_property
    def _compiled(self) -> Similarities | None:
        if not (library := libraries.library(torch.float32)) or not len(self.conditions):
            return None
        edges = [*self.starts.tolist(), len(self.per_id)]
        return Similarities(
            library, edges, self.conditions, self.anchors, self.rates, self.coefficients
        )

    def id_values(self, ids: Tensor) -> Tensor:
        """(rows, columns) -> (rows, columns, outputs)."""
        return self.per_id[ids + self.starts]

    def latent_of(self, embeddings: Tensor, id_values: Tensor, met: Tensor) -> Tensor:
        """A row may meet a condition in part."""
        latent = embeddings @ self.weight + self.bias + id_values.sum(dim=1)
        anchors = self.anchors.float()
        for rates, coefficients in zip(self.rates, self.coefficients, strict=True):
            latent = latent + similarity(met, anchors, rates) @ coefficients
        return latent

    def outputs(self, latent: Tensor) -> Tensor:
        return torch.special.log_ndtr(latent) if self.has_probits else latent
