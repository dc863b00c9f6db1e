"""A row's score as a base value, plus a contribution from each column."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from tabtransformer.backbone.ids import MISSING
from tabtransformer.backbone.runtime import BATCH_ROWS, ROW_MULTIPLE, in_batches
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads.base import Link, Network
from tabtransformer.heads.gp.head import GaussianProcessHead, holds
from tabtransformer.heads.student import Student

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


BACKGROUND_ROWS = 128
CELLS_AT_ONCE = 8192  # the way back keeps every layer's activations


def background_of(vocabulary: Vocabulary) -> np.ndarray:
    """Return rows in which each column has its own quantiles, in an order of its own.

    They need only the vocabulary's counts, which every model has.
    """
    random, ranks = np.random.RandomState(0), (np.arange(BACKGROUND_ROWS) + 0.5) / BACKGROUND_ROWS
    ids = np.full((BACKGROUND_ROWS, len(vocabulary.features)), MISSING, dtype=np.int32)
    for place, feature in enumerate(vocabulary.features):
        if feature.column not in vocabulary.unused:
            counts = feature.id_counts
            ids[:, place] = random.permutation(counts.cumsum().searchsorted(ranks * counts.sum()))
    return ids


class Explainer:
    """Of a regression's value, or of the log odds of the class with this number."""

    def __init__(
        self, vocabulary: Vocabulary, network: Network | Student, link: Link, number: int
    ) -> None:
        self.vocabulary, self.network = vocabulary, network
        self.score = partial(link.score, number=number)
        self.background = background_of(vocabulary)
        self.base_value = float(self._scores(self.background).mean())

    def _scores(self, ids: np.ndarray) -> np.ndarray:
        return self.score(torch.from_numpy(in_batches(self.network, ids)).double()).numpy()

    @cached_property
    def _gradients(self) -> IntegratedGradients:
        return IntegratedGradients(self.network, self.score, torch.tensor(self.background))

    def _by_column(self, ids: np.ndarray) -> np.ndarray:
        size = min(BATCH_ROWS, ROW_MULTIPLE * (1 + CELLS_AT_ONCE // ids.shape[1] // ROW_MULTIPLE))
        padded = torch.tensor(np.pad(ids, ((0, -len(ids) % ROW_MULTIPLE), (0, 0))))
        parts = torch.cat([self._gradients(batch) for batch in padded.split(size)])[: len(ids)]
        owners = np.array([feature.column for feature in self.vocabulary.features])
        return parts.double().numpy() @ (owners[:, None] == np.array(self.vocabulary.columns))

    @cached_property
    def _usual(self) -> np.ndarray:
        return self._by_column(self.background).mean(axis=0)

    def contributions(self, ids: np.ndarray) -> np.ndarray:
        """Return (rows, columns), in the order of the vocabulary's columns."""
        if not len(ids):
            return np.zeros((0, len(self.vocabulary.columns)))
        parts = self._by_column(ids) - self._usual
        # What the quadrature misses is shared out by size, so that the sum is exact.
        missed = self._scores(ids) - self.base_value - parts.sum(axis=1)
        sizes = np.abs(parts) + 1e-300
        return parts + missed[:, None] * (sizes / sizes.sum(axis=1, keepdims=True))
