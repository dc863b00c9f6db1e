"""Between a network's outputs and a label's own scale."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tabtransformer.model.inference import in_batches
from tabtransformer.training.examples import Examples


@dataclass(frozen=True)
class Link:
    """Networks learn class numbers as they are, and a regression's values standardised."""

    classes: int  # 0 for a regression
    mean: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, classes: int, labels: np.ndarray) -> Self:
        return cls(classes) if classes else cls(0, float(labels.mean()), float(labels.std()) or 1.0)

    @property
    def outputs(self) -> int:
        return self.classes or 1

    def standardise(self, examples: Examples) -> Examples:
        if self.classes:
            return examples
        return Examples(examples.ids, (examples.labels - self.mean) / self.spread)

    def predict(self, network: Callable[[Tensor], Tensor], ids: np.ndarray) -> np.ndarray:
        """Return (rows, classes) probabilities, or (rows,) values."""
        outputs = torch.from_numpy(in_batches(network, ids)).double()
        if self.classes:
            return outputs.softmax(dim=1).numpy()
        return (self.mean + self.spread * outputs[:, 0]).numpy()
