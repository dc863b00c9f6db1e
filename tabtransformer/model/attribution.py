"""Integrated gradients: how far each cell moves a network's score from that of an average row."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tabtransformer.model.gp_head import GaussianProcessHead, holds
from tabtransformer.model.heads import Network
from tabtransformer.model.student import Student

STEPS = 6  # of Gauss-Legendre quadrature; each costs about four scorings


def _inputs(network: Network | Student, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return all that the network reads of single cells: (rows, n, size) values, and n columns."""
    if isinstance(network, Student):
        return [(network.cells(ids), torch.arange(ids.shape[1]))]
    encoders, head = network.encoders, network.head
    tokens = encoders.token_ids(ids)
    inputs = [(member.embedding(tokens), encoders.token_at) for member in encoders.each()]
    if isinstance(head, GaussianProcessHead):
        met = holds(head.conditions, ids).unsqueeze(2), head.conditions[:, 0]
        return [*inputs, (head.id_values(ids), torch.arange(ids.shape[1])), met]
    columns = torch.cat([encoders.number_at, encoders.one_hot[:, 0]])
    return [*inputs, (encoders.plain_features(ids).unsqueeze(2), columns)]


def _outputs(network: Network | Student, inputs: list[Tensor]) -> Tensor:
    if isinstance(network, Student):
        return network.from_sums(inputs[0].sum(dim=1))
    members, head = network.encoders.each(), network.head
    each = zip(members, inputs, strict=False)
    embeddings = torch.cat([member.contextualise(x).flatten(1) for member, x in each], dim=1)
    if isinstance(head, GaussianProcessHead):
        return head.outputs(head.latent_of(embeddings, inputs[-2], inputs[-1].squeeze(2)))
    return head(torch.cat([embeddings, network.number_weight * inputs[-1].squeeze(2)], dim=1))


class IntegratedGradients:
    """(rows, columns) ids -> (rows, columns) contributions to a score."""

    def __init__(
        self, network: Network | Student, score: Callable[[Tensor], Tensor], background: Tensor
    ) -> None:
        """`score` maps the network's outputs to (rows,). The path starts at the rows' mean."""
        self.network, self.score = network, score
        with torch.no_grad():
            self.starts = [x.mean(dim=0, keepdim=True) for x, _ in _inputs(network, background)]

    def __call__(self, ids: Tensor) -> Tensor:
        with torch.no_grad():
            ends, columns = zip(*_inputs(self.network, ids), strict=True)
        moves = [end - start for start, end in zip(self.starts, ends, strict=True)]
        total = torch.zeros(ids.shape)
        for node, weight in zip(*np.polynomial.legendre.leggauss(STEPS), strict=True):
            on_the_way = [
                start.add(move, alpha=(node + 1) / 2).requires_grad_()
                for start, move in zip(self.starts, moves, strict=True)
            ]
            score = self.score(_outputs(self.network, on_the_way)).sum()
            slopes = torch.autograd.grad(score, on_the_way, materialize_grads=True)
            for slope, move, at in zip(slopes, moves, columns, strict=True):
                total.index_add_(1, at, (slope * move).sum(dim=2), alpha=weight / 2)
        return total
