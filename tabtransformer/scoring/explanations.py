"""A row's score as a base value, plus a contribution from each column."""

from functools import cached_property, partial

import numpy as np
import torch

from tabtransformer.ids import MISSING
from tabtransformer.model.attribution import IntegratedGradients
from tabtransformer.model.heads import Network
from tabtransformer.model.inference import BATCH_ROWS, ROW_MULTIPLE, in_batches
from tabtransformer.model.student import Student
from tabtransformer.scoring.link import Link
from tabtransformer.table.vocabulary import Vocabulary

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
