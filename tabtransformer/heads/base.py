"""What a head takes (`Pretrained`), what it must do (`Head`), and how to read it (`Link`)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from tabtransformer.backbone.encoder import Encoders
from tabtransformer.backbone.runtime import in_batches
from tabtransformer.errors import UserError
from tabtransformer.features.drift import FarCells
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.hints import Hint
from tabtransformer.labels.target import Examples
from tabtransformer.settings import HeadSettings, ModelSettings, Recipe

EXCEPTIONS = 0.02  # so small a share of the labels, or one, does not change how others are treated
NOISE_SCALES = 0.15, 4.0  # the least and the most that `Link.noise_scale` gives
OBJECTIVES = "objectives."  # the prefix of their stored weights

Manifest = dict[str, Any]
Weights = dict[str, Tensor]
# (ids, class number, level, the cells far outside the known range) -> (rows, 2) bounds
Bounds = Callable[[np.ndarray, int, float, Sequence[FarCells]], np.ndarray]


@dataclass(repr=False, eq=False)
class Pretrained:
    """The parts of a backbone that a head is fitted on."""

    vocabulary: Vocabulary
    encoders: Encoders
    recipe: Recipe
    # The weights of the objectives' output layers. The `gp` head uses RTD's.
    objectives: Weights = field(default_factory=dict, kw_only=True)

    def described(self) -> Manifest:
        """Return the manifest's entries from which `new_encoders` rebuilds the encoders' shape."""
        settings, names = asdict(self.encoders.settings), list(self.encoders.members)
        return {"model": settings, "encoders": names, "recipe": self.recipe}


class Training(NamedTuple):
    """The labeled rows and the settings of one fit."""

    classes: int  # how many; 0 for a regression
    train: Examples
    validation: Examples | None  # for a head that stops early
    settings: HeadSettings
    seed: int
    hints: Sequence[Hint] = ()


class Head(nn.Module, ABC):
    """A network from (rows, columns) ids to (rows, outputs), which fits, stores and loads itself.

    The outputs are the classes' logits, or standardised values. A `Link` makes predictions of them.
    """

    name: ClassVar[str]  # in `finetune.head` and in a model's manifest

    @classmethod
    @abstractmethod
    def fit(cls, backbone: Pretrained, training: Training) -> tuple[Self, "Link"]:
        """Return a fitted head and its link. The head keeps the encoders, and may change them."""

    @classmethod
    @abstractmethod
    def load(cls, manifest: Manifest, vocabulary: Vocabulary, weights: Weights) -> Self:
        """Rebuild a head from a model's manifest and the weights that `stored` gave."""

    def stored(self) -> tuple[Manifest, Weights]:
        """Return the head's entries of a model's manifest, and its weights."""
        return {}, self.state_dict()

    @abstractmethod
    def pretrained(self) -> Pretrained:
        """Return the head's encoders, with all else that another fit on them takes."""

    @abstractmethod
    def cell_inputs(self, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return what is looked up for single cells, for explanations to differentiate by.

        Each item has (rows, n, size) values, and the n columns that they come from.
        """

    @abstractmethod
    def from_cell_inputs(self, inputs: list[Tensor]) -> Tensor:
        """Return what `forward` does, from the values of `cell_inputs`."""

    def intervals(self, link: "Link") -> Bounds:
        """Return the function that bounds predictions. A head that has none refuses."""
        raise UserError(
            f"This model has the {self.name} head, which does not know how sure it is. For "
            "intervals, fine-tune with the gp head: finetune.head=gp."
        )


class EncoderHead(Head):
    """A module on top of the encoders. By default it takes their embeddings and plain features."""

    plain_weight = 1.0  # a factor on the plain features

    def __init__(self, backbone: Pretrained, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.encoders, self.head = backbone, backbone.encoders, head

    @classmethod
    @abstractmethod
    def blank(cls, backbone: Pretrained, manifest: Manifest, weights: Weights) -> Self:
        """Return a head of the right shape for `load` to put the stored weights into."""

    @classmethod
    def load(cls, manifest: Manifest, vocabulary: Vocabulary, weights: Weights) -> Self:
        encoders, objectives = new_encoders(manifest, vocabulary), pop_prefixed(OBJECTIVES, weights)
        backbone = Pretrained(vocabulary, encoders, manifest["recipe"], objectives=objectives)
        head = cls.blank(backbone, manifest, weights)
        head.load_state_dict(weights)
        return head

    def stored(self) -> tuple[Manifest, Weights]:
        objectives = prefixed(OBJECTIVES, self.backbone.objectives)
        return self.backbone.described(), self.state_dict() | objectives

    def pretrained(self) -> Pretrained:
        return self.backbone

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.encoders.features(ids, self.plain_weight))

    def cell_inputs(self, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
        columns = torch.cat([self.encoders.number_at, self.encoders.one_hot[:, 0]])
        return [*self.tokens(ids), (self.encoders.plain_features(ids).unsqueeze(2), columns)]

    def from_cell_inputs(self, inputs: list[Tensor]) -> Tensor:
        *tokens, plain = inputs
        features = [self.contextualised(tokens), self.plain_weight * plain.squeeze(2)]
        return self.head(torch.cat(features, dim=1))

    def tokens(self, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each encoder's column embeddings, as items of `cell_inputs`."""
        cells, columns = self.encoders.token_ids(ids), self.encoders.token_at
        return [(member.embedding(cells), columns) for member in self.encoders.each()]

    def contextualised(self, tokens: list[Tensor]) -> Tensor:
        """Return the rows' (rows, width) embeddings, from the values of `tokens`."""
        pairs = zip(self.encoders.each(), tokens, strict=True)
        return torch.cat([member.contextualise(own).flatten(1) for member, own in pairs], dim=1)


@dataclass(frozen=True)
class Link:
    """The map between labels and a head's outputs, which are logits or standardised values."""

    classes: int  # 0 for a regression
    mean: float = 0.0
    spread: float = 1.0
    offsets: Sequence[float] = ()  # added to the classes' logits
    floor: float | None = None  # no value is lower
    shift: float | None = None  # if there is one, the network learns log(value + shift)
    gain: float = 1.0  # from the exponential of an expected log to an expected value
    ceiling: float | None = None  # no expected value is higher
    # With a tilt there are two more outputs: the row's `noise_scale`, with which the log of its
    # gain rises at this slope, and a factor on that gain.
    tilt: float | None = None

    @classmethod
    def of(cls, classes: int, labels: np.ndarray, weights: np.ndarray | None = None) -> Self:
        """Return the plain link for these labels."""
        if classes:
            return cls(classes)
        mean = np.average(labels, weights=weights)
        spread = np.sqrt(np.average(np.square(labels - mean), weights=weights))
        return cls(0, float(mean), float(spread) or 1.0)

    def floored(self, labels: np.ndarray, predicted: np.ndarray) -> Self:
        """Return the link with predictions floored at half the smallest label that is 0 or more.

        It stays unchanged if negative labels are common, or if the model does predict them.
        """
        is_negative, is_below = labels < 0, predicted < 0
        are_found = (is_negative & is_below).sum() > 1 and labels[is_below].mean() < 0
        if are_found or not _are_exceptions(is_negative):
            return self
        return replace(self, floor=float(labels[~is_negative].min()) / 2)

    def floored_for(self, head: Head, train: Examples) -> Self:
        """Return a regression's link `floored` by what a head predicts for its training rows."""
        if self.classes:
            return self
        return self.floored(train.labels, self.predict(head.eval(), train.ids))

    @classmethod
    def logarithmic(cls, labels: np.ndarray, weights: np.ndarray | None = None) -> Self:
        """Return a link under which a head learns logarithms. Some label must be positive."""
        needs_shift = not (_are_exceptions(labels == 0) and _are_exceptions(labels < 0))
        shift = float(np.median(labels[labels > 0])) / 2 if needs_shift else 0.0
        link = cls.of(0, _logarithms(labels, shift), weights)
        return replace(link, shift=shift, ceiling=1.25 * float(labels.max()))

    @property
    def outputs(self) -> int:
        return self.classes or (1 if self.tilt is None else 3)

    def standardise(self, examples: Examples) -> Examples:
        """Return the rows with their labels as a head learns them."""
        if self.classes:
            return examples
        values = examples.labels if self.shift is None else _logarithms(examples.labels, self.shift)
        return replace(examples, labels=(values - self.mean) / self.spread)

    @staticmethod
    def noise_scale(outputs: Tensor) -> Tensor:
        """Return how noisy each row's label is, as a multiple of the usual row's noise."""
        return outputs[:, 1].clamp(*NOISE_SCALES)

    def median(self, outputs: Tensor, gain: Tensor | float = 1.0) -> Tensor:
        """Return standardised values in the label's own units."""
        values = self.mean + self.spread * outputs
        if self.shift is not None:
            values = gain * values.exp() - self.shift
        return values if self.floor is None else values.clamp(min=self.floor)

    def _logits(self, outputs: Tensor) -> Tensor:
        return outputs + outputs.new_tensor(self.offsets) if self.offsets else outputs

    def expected(self, outputs: Tensor) -> Tensor:
        """Turn a head's outputs into (rows, classes) probabilities, or (rows,) expected values."""
        if self.classes:
            return self._logits(outputs).softmax(dim=1)
        outputs, gain = outputs.double(), self.gain
        if self.tilt is None:
            values = self.median(outputs[:, 0], gain)
        else:
            by_row = (self.tilt * (self.noise_scale(outputs) - 1)).exp() * outputs[:, 2]
            values = self.median(outputs[:, 0], gain * by_row)
        return values if self.ceiling is None else values.clamp(max=self.ceiling)

    def score(self, outputs: Tensor, number: int) -> Tensor:
        """Return the (rows,) log odds of the class with this number, or the values."""
        if not self.classes:
            return self.expected(outputs)
        logits = self._logits(outputs)
        others = logits[:, torch.arange(self.classes) != number]
        return logits[:, number] - others.logsumexp(dim=1)

    def predict(self, network: Callable[[Tensor], Tensor], ids: np.ndarray) -> np.ndarray:
        """Run a network on ids, and return the `expected` probabilities or values."""
        return self.expected(torch.from_numpy(in_batches(network, ids)).double()).numpy()

    def scores(self, head: Head, ids: np.ndarray, number: int) -> np.ndarray:
        """Run a head on ids, and return each row's `score`."""
        return self.score(torch.from_numpy(in_batches(head, ids)).double(), number).numpy()


def _are_exceptions(is_odd: np.ndarray) -> bool:
    return bool(is_odd.sum() <= max(len(is_odd) >= 10, EXCEPTIONS * len(is_odd)))


def _logarithms(labels: np.ndarray, shift: float) -> np.ndarray:
    """Return log(label + shift). A label too low to have one counts as the lowest of the others."""
    lowest = 0 if shift else labels[labels > 0].min(initial=max(labels.max(), 1e-300))
    return np.log(labels.clip(min=lowest) + shift)


def new_encoders(manifest: Manifest, vocabulary: Vocabulary, seed: int = 0) -> Encoders:
    """Return untrained encoders of the shape that a manifest describes."""
    settings = ModelSettings(**manifest["model"])
    return Encoders(vocabulary.specs(settings), settings, manifest["encoders"], seed)


def id_sizes(vocabulary: Vocabulary) -> list[int]:
    """Return each feature's number of ids."""
    return [len(feature.id_counts) for feature in vocabulary.features]


def prefixed(prefix: str, weights: Weights) -> Weights:
    return {prefix + name: tensor for name, tensor in weights.items()}


def pop_prefixed(prefix: str, weights: Weights) -> Weights:
    """Remove the weights whose names have a prefix, and return them without it."""
    names = [name for name in weights if name.startswith(prefix)]
    return {name.removeprefix(prefix): weights.pop(name) for name in names}
