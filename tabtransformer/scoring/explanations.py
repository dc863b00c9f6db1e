"""A row's score as a base value plus a contribution from each column, by integrated gradients."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tabtransformer.backbone.ids import MISSING
from tabtransformer.backbone.runtime import BATCH_ROWS, ROW_MULTIPLE, padded
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads.base import Head, Link

STEPS = 6  # of Gauss-Legendre quadrature; each costs about four scorings
BACKGROUND_ROWS = 128
CELLS_AT_ONCE = 8192  # the backward pass keeps every layer's activations


class Explainer:
    """Explains a regression's value, or the log odds of the class with this number."""

    def __init__(self, vocabulary: Vocabulary, head: Head, link: Link, number: int) -> None:
        self.vocabulary, self.head, self.link, self.number = vocabulary, head, link, number
        self.background = _background(vocabulary)
        self.base_value = float(link.scores(head, self.background, number).mean())
        with torch.no_grad():
            inputs = head.cell_inputs(torch.tensor(self.background))
        self._starts = [values.mean(dim=0, keepdim=True) for values, _ in inputs]

    def contributions(self, ids: np.ndarray) -> np.ndarray:
        """Return (rows, columns) contributions, in the order of the vocabulary's columns."""
        if not len(ids):
            return np.zeros((0, len(self.vocabulary.columns)))
        parts = self._by_column(ids) - self._usual
        scores = self.link.scores(self.head, ids, self.number)
        # What the quadrature misses is shared out by size, so that the sum is exact.
        missed = scores - self.base_value - parts.sum(axis=1)
        sizes = np.abs(parts) + 1e-300
        return parts + missed[:, None] * (sizes / sizes.sum(axis=1, keepdims=True))

    @cached_property
    def _usual(self) -> np.ndarray:
        return self._by_column(self.background).mean(axis=0)

    def _by_column(self, ids: np.ndarray) -> np.ndarray:
        size = min(BATCH_ROWS, ROW_MULTIPLE * (1 + CELLS_AT_ONCE // ids.shape[1] // ROW_MULTIPLE))
        batches = padded(ids, torch.device("cpu")).split(size)
        parts = torch.cat([self._by_feature(batch) for batch in batches])[: len(ids)]
        owners = np.array([feature.column for feature in self.vocabulary.features])
        return parts.double().numpy() @ (owners[:, None] == np.array(self.vocabulary.columns))

    def _by_feature(self, ids: Tensor) -> Tensor:
        """Integrate the score's gradients along the line from the background's mean to each row."""
        with torch.no_grad():
            ends, columns = zip(*self.head.cell_inputs(ids), strict=True)
        moves = [end - start for start, end in zip(self._starts, ends, strict=True)]
        total = torch.zeros(ids.shape)
        for node, weight in zip(*np.polynomial.legendre.leggauss(STEPS), strict=True):
            on_the_way = [
                start.add(move, alpha=(node + 1) / 2).requires_grad_()
                for start, move in zip(self._starts, moves, strict=True)
            ]
            score = self.link.score(self.head.from_cell_inputs(on_the_way), self.number).sum()
            slopes = torch.autograd.grad(score, on_the_way, materialize_grads=True)
            for slope, move, at in zip(slopes, moves, columns, strict=True):
                total.index_add_(1, at, (slope * move).sum(dim=2), alpha=weight / 2)
        return total


def _background(vocabulary: Vocabulary) -> np.ndarray:
    """Return made-up typical rows: each column's quantiles, shuffled independently.

    They need only the vocabulary's counts, which every model has.
    """
    random, ranks = np.random.RandomState(0), (np.arange(BACKGROUND_ROWS) + 0.5) / BACKGROUND_ROWS
    ids = np.full((BACKGROUND_ROWS, len(vocabulary.features)), MISSING, dtype=np.int32)
    for place, feature in enumerate(vocabulary.features):
        if feature.column not in vocabulary.unused:
            counts = feature.id_counts
            ids[:, place] = random.permutation(counts.cumsum().searchsorted(ranks * counts.sum()))
    return ids
