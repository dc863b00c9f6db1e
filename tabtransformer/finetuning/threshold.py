"""Choosing the probability from which a model says yes, to meet an aim."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from tabtransformer.labels.splits import Fold
from tabtransformer.labels.target import Examples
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
        """Take the model at its word."""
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


def threshold_for(aim: Mapping[str, float], evidence: Evidence) -> tuple[float, str | None]:
    """Return it, and a warning if the aim is out of reach."""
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


def flagging_enough(model: Model, population: np.ndarray) -> Model:
    """Where a half flags under half the expected positives, lower it to flag that number."""
    chances = model.predict_encoded(population)[:, model.target.positive]
    expected, flagged = chances.sum(), (chances > 0.5).sum()
    if flagged >= expected / 2:
        return model
    threshold, _ = threshold_for({"share": chances.mean()}, Evidence.expected(chances))
    # Where most rows have one probability, no threshold flags about so many.
    is_fair = (chances >= threshold).sum() <= 2 * expected + 1
    return model.with_threshold(threshold) if is_fair else model


def with_threshold(
    model: Model,
    aim: Threshold,
    population: np.ndarray,
    train: Examples,
    folds: list[Fold],
    refit: Callable[[Examples], Callable[[np.ndarray], np.ndarray]],
) -> tuple[Model, str | None]:
    """Return the model with a threshold, and a warning if the aim is out of reach.

    Args:
        population: Rows like those that it will score. Their labels are not used.
        folds: Of `train`, the model's own labels. Give none if those are no random sample.
        refit: Fits such a model on other rows, and returns its probabilities.
    """
    if not isinstance(aim, Mapping):
        return model.with_threshold(aim), None
    if "false_positive" in aim:  # a yes then costs less than a no, as expected
        return model.with_threshold(aim["false_positive"] / sum(aim.values())), None
    positive = model.target.positive
    evidence = Evidence.expected(model.predict_encoded(population)[:, positive])
    if folds and "share" not in aim:
        chances = [refit(train.take(kept))(train.ids[held])[:, positive] for kept, held in folds]
        is_positive = np.concatenate([train.labels[held] == positive for _, held in folds])
        evidence = evidence.adding(np.concatenate(chances), is_positive)
    threshold, warning = threshold_for(aim, evidence)
    return model.with_threshold(threshold), warning
