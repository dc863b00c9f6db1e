"""Choosing the probability from which a model says yes, to meet an aim."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from tabtransformer.scoring.model import Model
from tabtransformer.settings import Threshold

# The model's own probabilities count for as much as this many labeled positives.
MODEL_WEIGHT = 20.0
LEAST_RECALL = 0.05  # a precision that fewer of the positives give is luck


@dataclass(frozen=True)
class Evidence:
    """Rows with their probability, and how far each counts as a positive and as a negative."""

    chances: np.ndarray
    positive: np.ndarray
    negative: np.ndarray

    @classmethod
    def expected(cls, chances: np.ndarray) -> Self:
        """Count each row as a positive by its predicted probability."""
        weight = MODEL_WEIGHT / max(chances.sum(), 1e-9)
        return cls(chances, weight * chances, weight * (1 - chances))

    def adding(self, chances: np.ndarray, is_positive: np.ndarray) -> Self:
        """Add labeled rows. Their negatives are weighed to keep the share of positives."""
        odds = self.negative.sum() / max(self.positive.sum(), 1e-9)
        negative = ~is_positive * odds * is_positive.sum() / (~is_positive).sum()
        new = chances, is_positive, negative
        return type(self)(*map(np.concatenate, zip(vars(self).values(), new, strict=True)))

    def curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return falling thresholds, and the positives and negatives that each flags."""
        values, places = np.unique(-self.chances, return_inverse=True)
        thresholds = (-values + np.append(-values[1:], 0)) / 2  # so that rounding flips no row
        found, false = (np.bincount(places, w).cumsum() for w in (self.positive, self.negative))
        return thresholds, found, false


def with_threshold(
    model: Model,
    aim: Threshold | Literal["auto"],
    population: np.ndarray,
    held_out: Iterable[tuple[np.ndarray, np.ndarray]],
    warn: Callable[[str], object],
) -> Model:
    """Return the model with a threshold that meets the aim.

    Args:
        population: The ids of rows like those that the model will score.
        held_out: Each cross-validation fold's probabilities and labels. Only read if needed.
        warn: Takes a message if the aim is out of reach.
    """
    if aim == "auto":
        return _flagging_enough(model, population)
    if not isinstance(aim, Mapping):
        return model.with_threshold(aim)
    if "false_positive" in aim:  # from here on, a yes has a lower expected cost than a no
        return model.with_threshold(aim["false_positive"] / sum(aim.values()))
    positive = model.target.positive
    evidence = Evidence.expected(model.predict_encoded(population)[:, positive])
    if "share" not in aim and (folds := list(held_out)):
        chances, labels = map(np.concatenate, zip(*folds, strict=True))
        evidence = evidence.adding(chances[:, positive], labels == positive)
    threshold, warning = threshold_for(aim, evidence)
    if warning:
        warn(warning)
    return model.with_threshold(threshold)


def threshold_for(aim: Mapping[str, float], evidence: Evidence) -> tuple[float, str | None]:
    """Return the threshold that best meets the aim, and a warning if it is out of reach."""
    thresholds, found, false = evidence.curve()
    recall, flagged = found / found[-1], found + false
    if "recall" in aim:
        return float(thresholds[np.argmax(recall >= aim["recall"])]), None
    if "share" in aim:
        return float(thresholds[np.abs(flagged / flagged[-1] - aim["share"]).argmin()]), None
    precision = np.where(recall >= LEAST_RECALL, found / flagged, 0)
    if len(enough := np.flatnonzero(precision >= aim["precision"])):
        return float(thresholds[enough[-1]]), None
    return float(thresholds[precision.argmax()]), (
        f"No threshold reaches a precision of {aim['precision']:g}. The model gets the one with "
        f"the highest, about {precision.max():.2f}."
    )


def _flagging_enough(model: Model, population: np.ndarray) -> Model:
    """If a threshold of 0.5 flags under half the expected positives, lower it to flag as many."""
    chances = model.predict_encoded(population)[:, model.target.positive]
    expected, flagged = chances.sum(), (chances > 0.5).sum()
    if flagged >= expected / 2:
        return model
    threshold, _ = threshold_for({"share": chances.mean()}, Evidence.expected(chances))
    # Where most rows have one probability, no threshold flags about so many.
    is_fair = (chances >= threshold).sum() <= 2 * expected + 1
    return model.with_threshold(threshold) if is_fair else model
