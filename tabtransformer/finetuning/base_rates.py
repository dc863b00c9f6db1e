"""Undoing what a draw does to a rare class: it holds two of each, however rare."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from tabtransformer.finetuning.draws import LEAST_PER_CLASS
from tabtransformer.training.examples import Examples

SAMPLED_ROWS = 2000
ROUNDS = 200


def shifted(probabilities: np.ndarray, offsets: list[float]) -> np.ndarray:
    return softmax(np.log(probabilities.clip(min=1e-300)) + offsets, axis=1)


@dataclass(frozen=True)
class BaseRates:
    """The labeled file's class shares, and some of its rows without their labels."""

    shares: np.ndarray
    ids: np.ndarray

    @classmethod
    def of(cls, labeled: Examples, seed: int) -> Self:
        rows = np.random.RandomState(seed).permutation(len(labeled.ids))[:SAMPLED_ROWS]
        return cls(np.bincount(labeled.labels) / len(labeled.labels), labeled.ids[rows])

    def distort(self, drawn: np.ndarray) -> bool:
        """Say whether a draw was forced to hold more of some class than its share."""
        due = self.shares * len(drawn)
        held = np.bincount(drawn, minlength=len(due))
        return bool(((due < LEAST_PER_CLASS) & (held > due + 0.25)).any())

    def offsets(self, predict: Callable[[np.ndarray], np.ndarray]) -> list[float]:
        """Return what to add to the logits, so that the mean probabilities are the shares."""
        probabilities, offsets = predict(self.ids), np.zeros(len(self.shares))
        for _ in range(ROUNDS):
            step = np.log(self.shares / shifted(probabilities, offsets.tolist()).mean(axis=0))
            offsets += step
            if np.abs(step).max() < 1e-4:
                break
        return offsets.tolist()
