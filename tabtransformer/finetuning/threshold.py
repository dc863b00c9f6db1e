"""Choosing the probability from which a model says yes, to meet an aim."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

import numpy as np

from tabtransformer.labels.target import Examples
from tabtransformer.scoring.model import Model
from tabtransformer.settings import Threshold

# The model's own probabilities count for as much as this many labeled positives.
MODEL_WEIGHT = 20.0
LEAST_RECALL = 0.05  # a precision that fewer of the positives give is luck


def with_threshold(
    model: Model,
    aim: Threshold | Literal["auto"],
    population: np.ndarray,
    held_out: Iterable[tuple[np.ndarray, Examples]],
    warn: Callable[[str], object],
) -> Model:
    """Return the model with a threshold that meets the aim.

    Args:
        population: The ids of rows like those that the model will score.
        held_out: Each cross-validation fold's probabilities and rows. Only read if needed.
        warn: Takes a message if the aim is out of reach.
    """
    if aim == "auto":
        return _flagging_enough(model, population)
    if not isinstance(aim, Mapping):
        return model.with_threshold(aim)
    if "false_positive" in aim:  # from here on, a yes has a lower expected cost than a no
        return model.with_threshold(aim["false_positive"] / sum(aim.values()))
    positive = model.target.positive
    chances = model.predict_encoded(population)[:, positive]
    folds = [
        (
            found[:, positive],
            rows.labels == positive,
            np.ones(len(found)) if rows.weights is None else rows.weights,
        )
        for found, rows in (() if "share" in aim else held_out)
    ]
    thresholds, recall, precision, share = _curve(chances, folds)
    if "recall" in aim:
        at = np.argmax(recall >= aim["recall"])
    elif "share" in aim:
        at = np.abs(share - aim["share"]).argmin()
    elif len(enough := np.flatnonzero(precision >= aim["precision"])):
        at = enough[-1]
    else:
        at = precision.argmax()
        warn(
            f"No threshold reaches a precision of {aim['precision']:g}. The model gets the one "
            f"with the highest, about {precision.max():.2f}."
        )
    return model.with_threshold(float(thresholds[at]))


def _curve(
    chances: np.ndarray, folds: list[tuple[np.ndarray, np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, ...]:
    """Return falling thresholds, with the recall, precision and share of rows that each flags.

    An unlabeled row counts as a positive by its probability, and a fold's row by its label. A fold
    has its rows' probabilities, which of them are positive, and their weights.
    """
    weight = MODEL_WEIGHT / max(chances.sum(), 1e-9)
    positive, negative = weight * chances, weight * (1 - chances)
    if folds:
        more, is_positive, weights = map(np.concatenate, zip(*folds, strict=True))
        yes, no = (own / own.max() for own in (weights * is_positive, weights * ~is_positive))
        yes *= yes.sum() / (yes @ yes)  # to their effective number, which uneven weights lower
        # The labeled negatives are weighted so that the share of positives stays the same.
        odds = negative.sum() / max(positive.sum(), 1e-9)
        negative = np.append(negative, no * odds * yes.sum() / no.sum())
        chances, positive = np.append(chances, more), np.append(positive, yes)
    values, places = np.unique(-chances, return_inverse=True)
    thresholds = (-values + np.append(-values[1:], 0)) / 2  # so that rounding flips no row
    found, false = (np.bincount(places, each).cumsum() for each in (positive, negative))
    recall, flagged = found / found[-1], found + false
    precision = np.divide(found, flagged, out=np.zeros(len(found)), where=recall >= LEAST_RECALL)
    return thresholds, recall, precision, flagged / flagged[-1]


def _flagging_enough(model: Model, population: np.ndarray) -> Model:
    """If a threshold of 0.5 flags under half the expected positives, lower it to flag as many."""
    chances = model.predict_encoded(population)[:, model.target.positive]
    expected, flagged = chances.sum(), (chances > 0.5).sum()
    if flagged >= expected / 2:
        return model
    thresholds, _, _, share = _curve(chances, [])
    threshold = float(thresholds[np.abs(share - chances.mean()).argmin()])
    # Where most rows have one probability, no threshold flags about so many.
    is_fair = (chances >= threshold).sum() <= 2 * expected + 1
    return model.with_threshold(threshold) if is_fair else model
