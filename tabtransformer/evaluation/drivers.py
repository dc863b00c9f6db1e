"""Which columns move a model's score, and how."""

from dataclasses import dataclass

import numpy as np

from tabtransformer.model.isolation import default_settings
from tabtransformer.scoring.model import Model
from tabtransformer.table.columns.base import Feature

EXPLAINED_ROWS, MOST_CLASSES = 400, 4
SHAPES, STRETCHES = 6, 8
LEAST_SHARE = 0.02  # of all that moves the score, for a column to have a shape


@dataclass(frozen=True)
class Shape:
    """A column's mean contribution, along its values."""

    values: list[str]
    effects: dict[str, list[float]]  # by the class whose log odds they add to, or by the label


@dataclass(frozen=True)
class Driver:
    column: str
    share: float  # of the contributions' absolute sum
    shape: Shape | None


@default_settings()
def drivers(model: Model, ids: np.ndarray, labels: np.ndarray) -> list[Driver]:
    """Return every column, the strongest first. Of many classes, the commonest are explained."""
    target, ids = model.target, ids[:EXPLAINED_ROWS]
    numbers = [target.positive or 0]
    if target.task == "multiclass":
        numbers = sorted(np.argsort(-np.bincount(labels), kind="stable")[:MOST_CLASSES].tolist())
    parts = {
        str(target.classes[n]) if target.classes else target.name: model.explainer(n).contributions(
            ids
        )
        for n in numbers
    }
    sizes = sum(np.abs(each - each.mean(axis=0)).mean(axis=0) for each in parts.values())
    shares, found = np.asarray(sizes) / (np.sum(sizes) or 1), []
    vocabulary = model.vocabulary
    for rank, at in enumerate(np.argsort(-shares, kind="stable")):
        column, shape = vocabulary.columns[at], None
        if rank < SHAPES and shares[at] >= LEAST_SHARE and column in vocabulary.names:
            place = vocabulary.names.index(column)
            own = {name: each[:, at] for name, each in parts.items()}
            shape = _shape(vocabulary.features[place], ids[:, place], own)
        found.append(Driver(column, float(shares[at]), shape))
    return found


def _shape(feature: Feature, ids: np.ndarray, parts: dict[str, np.ndarray]) -> Shape:
    numbers, names = feature.stretches(STRETCHES)
    held = np.unique(numbers[ids]).tolist()
    effects = {
        name: [float(own[numbers[ids] == number].mean()) for number in held]
        for name, own in parts.items()
    }
    return Shape([names[number] for number in held], effects)
