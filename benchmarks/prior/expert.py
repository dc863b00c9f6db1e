"""A made-up expert, whose hints are right, idle or wrong, and who may choose the rows to label."""

import numpy as np
from scipy.special import ndtr

from tabtransformer.backbone.ids import FIRST_VALUE
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.kinds.text import Text
from tabtransformer.labels.hints import Hint, standardised

COMMONEST = 8  # of a column's categories, those that a hint may name
COUNTS = (1, 2, 3, 4, 5, 5, 6, 8, 12)
MISLED, GUESSING = 0.13, 0.06  # the shares of experts who have all reversed, or know nothing
FIRST_ROUND, PENALTY = 0.35, 3.0


def possible_hints(features: list[Feature]) -> list[Hint]:
    """Return the hints that could be given on these features, each as `up`."""
    hints = []
    for place, feature in enumerate(features):
        ids = np.arange(len(feature.id_counts))
        if isinstance(feature, Numeric):
            ways = [] if isinstance(feature, Text) else [feature.normal_scores]
        else:
            ways = [1.0 * (ids == own) for own in ids[FIRST_VALUE:][:COMMONEST]]
        is_of_value = not isinstance(feature, Numeric)
        hints += [Hint("", place, standardised(way, feature), 1, is_of_value) for way in ways]
    return hints


def given_hints(
    possible: list[Hint], ids: np.ndarray, labels: np.ndarray, random: np.random.Generator
) -> list[Hint]:
    """Return a few hints, by an expert who has seen these rows and remembers them vaguely."""
    along = np.array([hint(ids) for hint in possible])
    centred = (labels - labels.mean()) / (labels.std() + 1e-9)
    found = along @ centred / len(labels) / (along.std(axis=1) + 0.05)
    places = np.array([hint.place for hint in possible])
    kind = random.choice(3, p=[1 - MISLED - GUESSING, MISLED, GUESSING])
    found = random.permutation(found) * random.choice([-1, 1], len(found)) if kind == 2 else found
    noticed = (np.abs(found) + 0.04) ** random.uniform(0.5, 3) / np.bincount(places)[places] ** 0.7
    count = min(random.choice(COUNTS), len(possible))
    vagueness, slips = random.uniform(0.02, 0.1), random.choice([0, 0, 0.1, 0.2])
    hints = []
    for at in random.choice(len(possible), count, replace=False, p=noticed / noticed.sum()):
        is_up = random.random() < ndtr(found[at] / vagueness)
        is_up ^= (random.random() < slips) ^ (kind == 1)
        hint = possible[at]
        hints.append(Hint("", hint.place, hint.per_id * (2 * is_up - 1), 1, hint.is_of_value))
    return hints


def chosen_rows(
    features: np.ndarray, signs: np.ndarray, count: int, random: np.random.Generator
) -> np.ndarray:
    """Choose rows roughly as `select` does, but far faster, for (tasks, rows) signs.

    The first are unusual ones. In three more rounds, they lie near a ridge regression's boundary.
    """
    covariance = features @ features.T
    covariance /= covariance.diagonal().mean()
    keys = random.gumbel(size=len(features)) + random.uniform(0, 3) * np.log(covariance.diagonal())
    chosen = np.argsort(-keys)[: max(round(FIRST_ROUND * count), 3)]
    sharpness = random.uniform(0.5, 3)
    for end in np.linspace(len(chosen), count, 4)[1:].round().astype(int):
        means = signs[:, chosen].mean(axis=1, keepdims=True)
        system = covariance[np.ix_(chosen, chosen)] + PENALTY * np.eye(len(chosen))
        scores = np.linalg.solve(system, (signs[:, chosen] - means).T).T @ covariance[chosen]
        distances = np.abs(scores + means) / (scores.std(axis=1, keepdims=True) + 1e-3)
        distances -= distances.min(axis=1, keepdims=True)
        keys = random.gumbel(size=len(features)) - sharpness * distances.min(axis=0)
        keys[chosen] = -np.inf
        chosen = np.append(chosen, np.argsort(-keys)[: end - len(chosen)])
    return chosen
