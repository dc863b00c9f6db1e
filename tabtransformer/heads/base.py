"""What every head shares: the network that puts it on the encoders, and the label's scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Generator, Tensor, nn

from tabtransformer.backbone.encoder import Encoders, Linear
from tabtransformer.backbone.runtime import in_batches
from tabtransformer.errors import UserError
from tabtransformer.heads.gp.head import GaussianProcessHead, Uncertainty
from tabtransformer.labels.target import Examples

EXCEPTIONS = 0.02  # so small a share of the labels, or one, does not change how others are treated
UNSURENESS = 0.15, 4.0


def _are_exceptions(are_such: np.ndarray) -> bool:
    return bool(are_such.sum() <= max(len(are_such) >= 10, EXCEPTIONS * len(are_such)))


def _logarithms(labels: np.ndarray, shift: float) -> np.ndarray:
    """A label that is too low for one counts as the lowest of the others."""
    lowest = 0 if shift else labels[labels > 0].min(initial=max(labels.max(), 1e-300))
    return np.log(labels.clip(min=lowest) + shift)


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
    # With a tilt, a second output is the row's `unsureness`, with which its gain's log rises at
    # this slope. A third is a factor on that gain.
    tilt: float | None = None

    @classmethod
    def of(cls, classes: int, labels: np.ndarray) -> Self:
        if classes:
            return cls(classes)
        return cls(0, float(labels.mean()), float(labels.std()) or 1.0)

    def floored(self, labels: np.ndarray, predicted: np.ndarray) -> Self:
        """Where hardly a label is negative, no value will be, unless the model finds those rows."""
        is_negative, is_below = labels < 0, predicted < 0
        are_found = (is_negative & is_below).sum() > 1 and labels[is_below].mean() < 0
        if are_found or not _are_exceptions(is_negative):
            return self
        return replace(self, floor=float(labels[~is_negative].min()) / 2)

    @classmethod
    def logarithmic(cls, labels: np.ndarray) -> Self:
        """Some label must be positive."""
        needs_shift = not (_are_exceptions(labels == 0) and _are_exceptions(labels < 0))
        shift = float(np.median(labels[labels > 0])) / 2 if needs_shift else 0.0
        link = cls.of(0, _logarithms(labels, shift))
        return replace(link, shift=shift, ceiling=1.25 * float(labels.max()))

    @property
    def outputs(self) -> int:
        return self.classes or (1 if self.tilt is None else 3)

    def standardise(self, examples: Examples) -> Examples:
        if self.classes:
            return examples
        values = examples.labels if self.shift is None else _logarithms(examples.labels, self.shift)
        return Examples(examples.ids, (values - self.mean) / self.spread)

    @staticmethod
    def unsureness(outputs: Tensor) -> Tensor:
        """Return how far a row's label strays, as a multiple of how far the usual row's does."""
        return outputs[:, 1].clamp(*UNSURENESS)

    def median(self, outputs: Tensor, gain: Tensor | float = 1.0) -> Tensor:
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
        outputs, gain = outputs.double(), self.gain
        if self.tilt is None:
            values = self.median(outputs[:, 0], gain)
        else:
            by_row = (self.tilt * (self.unsureness(outputs) - 1)).exp() * outputs[:, 2]
            values = self.median(outputs[:, 0], gain * by_row)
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


def mlp(inputs: int, width: int, outputs: int, generator: Generator) -> nn.Sequential:
    """The paper's MLP: (rows, inputs) -> (rows, outputs), through 4 and 2 times the width."""
    return nn.Sequential(
        Linear(inputs, 4 * width, generator),
        nn.BatchNorm1d(4 * width),
        nn.SELU(),
        Linear(4 * width, 2 * width, generator),
        nn.BatchNorm1d(2 * width),
        nn.SELU(),
        Linear(2 * width, outputs, generator),
    )


def new_head(kind: str, encoders: Encoders, outputs: int, seed: int = 0) -> nn.Module:
    """Return an untrained head of a fixed shape."""
    width, generator = encoders.feature_width, Generator().manual_seed(seed)
    if kind == "linear":
        return Linear(width, outputs, generator)
    if kind == "mlp":
        return mlp(width, width, outputs, generator)
    raise UserError(f"There is no head {kind!r} in this release. Upgrade tabtransformer.")


class Network(nn.Module):
    """(rows, columns) ids -> (rows, classes) logits, or (rows, 1) standardised values."""

    def __init__(self, encoders: Encoders, head_kind: str, head: nn.Module) -> None:
        super().__init__()
        self.encoders = encoders
        self.name = self.head_kind = head_kind
        self.uncertainty: Uncertainty | None = None
        self.head = head

    @property
    def number_weight(self) -> float:
        """A token is `width` values of unit variance. An MLP on few labels would overlook less."""
        return self.encoders.settings.width**0.5 if self.head_kind == "mlp" else 1.0

    def forward(self, ids: Tensor) -> Tensor:
        if isinstance(self.head, GaussianProcessHead):
            return self.head(self.encoders(ids), ids)
        return self.head(self.encoders.features(ids, self.number_weight))
