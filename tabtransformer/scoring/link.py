"""Between a network's outputs and a label's own scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
    offsets: Sequence[float] = ()  # added to the classes' logits
    floor: float | None = None  # no value is lower
    shift: float | None = None  # if there is one, the network learns log(value + shift)
    gain: float = 1.0  # from the exponential of an expected log to an expected value
    ceiling: float | None = None  # no expected value is higher

    @classmethod
    def of(cls, classes: int, labels: np.ndarray) -> Self:
        if classes:
            return cls(classes)
        return cls(0, float(labels.mean()), float(labels.std()) or 1.0)

    def floored(self, labels: np.ndarray) -> Self:
        """Where no label is negative, no value will be."""
        return (
            self
            if self.classes or labels.min() < 0
            else replace(self, floor=float(labels.min()) / 2)
        )

    @classmethod
    def logarithmic(cls, labels: np.ndarray) -> Self:
        """No label may be negative."""
        shift = 0.0 if labels.min() > 0 else float(np.median(labels[labels > 0])) / 2
        link = cls.of(0, np.log(labels + shift)).floored(labels)
        return replace(link, shift=shift, ceiling=1.25 * float(labels.max()))

    def matching(self, outputs: Tensor, labels: np.ndarray) -> Self:
        """Return a logarithmic link under which these outputs have the labels' mean."""
        assert self.shift is not None
        medians = replace(self, floor=None).median(outputs.double()) + self.shift
        return replace(self, gain=float((labels.mean() + self.shift) / medians.mean()))

    @property
    def outputs(self) -> int:
        return self.classes or 1

    def standardise(self, examples: Examples) -> Examples:
        if self.classes:
            return examples
        values = examples.labels
        if self.shift is not None:
            values = np.log(values + self.shift)
        return Examples(examples.ids, (values - self.mean) / self.spread)

    def median(self, outputs: Tensor, gain: float = 1.0) -> Tensor:
        """Undo `standardise`."""
        values = self.mean + self.spread * outputs
        if self.shift is not None:
            values = gain * values.exp() - self.shift
        return values if self.floor is None else values.clamp(min=self.floor)

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs + outputs.new_tensor(self.offsets) if self.offsets else outputs

    def expected(self, outputs: Tensor) -> Tensor:
        """(rows, outputs) -> (rows, classes) probabilities, or (rows,) values."""
        if self.classes:
            return self.logits(outputs).softmax(dim=1)
        values = self.median(outputs[:, 0].double(), self.gain)
        return values if self.ceiling is None else values.clamp(max=self.ceiling)

    def score(self, outputs: Tensor, number: int) -> Tensor:
        """Return the (rows,) log odds of the class with this number, or the values."""
        if not self.classes:
            return self.expected(outputs)
        logits = self.logits(outputs)
        others = logits[:, torch.arange(self.classes) != number]
        return logits[:, number] - others.logsumexp(dim=1)

    def predict(self, network: Callable[[Tensor], Tensor], ids: np.ndarray) -> np.ndarray:
        return self.expected(torch.from_numpy(in_batches(network, ids)).double()).numpy()
