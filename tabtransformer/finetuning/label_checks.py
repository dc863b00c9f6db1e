"""Labels that would give a wrong model: a column that copies them, or shares unlike the table's."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.special import gammaln, logit, softmax
from scipy.stats import norm
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tabtransformer.backbone.ids import MISSING
from tabtransformer.errors import listing
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.splits import LEAST_PER_CLASS, draw_order
from tabtransformer.labels.target import MOST_CLASSES, Examples

MOST_ROWS, ORDERED_ROWS = 20_000, 300  # so few that a number's levels tell most of them apart
SLIPS = 0.03  # of the rows outside the commonest class, in which a copy may differ
CHANCE = 1e-5  # that any column of a table matches so well by luck


def label_copies(vocabulary: Vocabulary, labeled: Examples) -> list[str]:
    """Return the columns that match the label one to one, on enough rows to rule out chance."""
    ids, labels = labeled.take(draw_order(labeled.labels, seed=0)[:MOST_ROWS])
    most, copies = math.log(CHANCE / len(vocabulary.columns)), []
    for feature, cells in zip(vocabulary.features, ids.T, strict=True):
        is_ordered, is_filled = labeled.is_regression and bool(feature.trends()), cells != MISSING
        # Being empty may itself be the coding, or the copy may have gaps.
        chances = [_of_pairing(cells, labels), _of_pairing(cells[is_filled], labels[is_filled])]
        chances.append(_of_pairing(is_filled, labels))
        if is_ordered:
            chances.append(_of_order(cells[is_filled], labels[is_filled]))
        if min(chances) < most:
            copies.append(feature.column)
    return list(dict.fromkeys(copies))


def describe_copies(copies: list[str], label: str) -> str:
    return (
        f"{listing(copies)} {'matches' if len(copies) == 1 else 'match'} the label {label!r} one "
        "to one. A model would only read the answer there, and its score would mean nothing."
    )


def _log_chance(numbers: np.ndarray, slips: int) -> float:
    """Of putting these labels in their very order by luck, but for so many slips."""
    counts = np.bincount(numbers)
    if slips > SLIPS * (len(numbers) - counts.max()):
        return 0.0
    return float(
        gammaln(counts + 1).sum() - gammaln(len(numbers) + 1) + 2 * slips * math.log(len(numbers))
    )


def _of_pairing(cells: np.ndarray, labels: np.ndarray) -> float:
    """Return the log chance of a match in which each label has a value of its own."""
    (values, own), (classes, numbers) = (np.unique(a, return_inverse=True) for a in (cells, labels))
    if not 1 < len(classes) <= MOST_CLASSES or len(values) > 2 * MOST_CLASSES:
        return 0.0
    both = np.zeros((len(values), len(classes)), dtype=int)
    np.add.at(both, (own, numbers), 1)
    slips = len(labels) - both[linear_sum_assignment(both, maximize=True)].sum()
    return _log_chance(numbers, slips) + gammaln(len(classes) + 1)


def _of_order(cells: np.ndarray, values: np.ndarray) -> float:
    """Return the log chance of a match in which a number rises, or falls, with the label."""
    cells, numbers = cells[:ORDERED_ROWS], np.unique(values[:ORDERED_ROWS], return_inverse=True)[1]
    fewer, more = sorted(len(np.unique(each)) for each in (cells, numbers))
    if fewer < max(2, more / 2):  # one of them is a coarse summary of the other
        return 0.0
    numbers_of_cells = np.unique(cells, return_inverse=True)[1]
    in_order = max(_longest_rise(own[np.lexsort((own, numbers))]) for own in (cells, -cells))
    return max(_log_chance(own, len(cells) - in_order) for own in (numbers, numbers_of_cells))


def _longest_rise(cells: np.ndarray) -> int:
    """Return the length of the longest subsequence that never falls."""
    ends: list[int] = []
    for cell in cells.tolist():
        place = bisect_right(ends, cell)
        ends[place : place + 1] = [cell]
    return len(ends)


GIVEAWAY_ROWS = 5000
SUSPECT_SCORE = 0.97  # of balanced accuracy, or of R²


def giveaways(vocabulary: Vocabulary, labeled: Examples) -> list[str]:
    """Return the features from which alone a tree predicts held-out labels almost perfectly."""
    ids, labels = labeled.take(draw_order(labeled.labels, seed=0)[:GIVEAWAY_ROWS])
    if len(labels) < LEAST_ROWS:
        return []
    is_quantity, folds = labeled.is_regression, KFold(10, shuffle=True, random_state=0)
    if is_quantity:  # as ranks, or a few large values would decide
        labels = np.unique(labels, return_inverse=True)[1].astype(float)

    def score(column: np.ndarray) -> float:
        tree = DecisionTreeRegressor if is_quantity else DecisionTreeClassifier
        guesses = cross_val_predict(tree(random_state=0), column[:, None], labels, cv=folds)
        if is_quantity:
            return float(r2_score(labels, guesses))
        return float(np.mean([(guesses[labels == c] == c).mean() for c in np.unique(labels)]))

    shown = zip((feature.heading for feature in vocabulary.features), ids.T, strict=True)
    return [name for name, column in shown if name and score(column) >= SUSPECT_SCORE]


SAMPLED_ROWS, LEAST_ROWS = 2000, 20
ROUNDS = 200
FALSE_ALARMS = 0.001  # how often a plain sample lies so far from its table
WIDE_MARGIN = 2.5  # as a ratio of odds
PENALTY, FOLDS = 10.0, 5


def shifted(probabilities: np.ndarray, offsets: list[float]) -> np.ndarray:
    return softmax(np.log(probabilities.clip(min=1e-300)) + offsets, axis=1)


@dataclass(frozen=True)
class BaseRates:
    """The table's class shares, and some rows like the table's, without their labels."""

    shares: np.ndarray
    ids: np.ndarray
    are_given: bool = False  # by the user. Otherwise they are the labeled file's

    @classmethod
    def of(cls, labeled: Examples, seed: int) -> Self:
        rows = np.random.RandomState(seed).permutation(len(labeled.ids))[:SAMPLED_ROWS]
        return cls(np.bincount(labeled.labels) / len(labeled.labels), labeled.ids[rows])

    def distort(self, drawn: np.ndarray) -> bool:
        """Say whether a draw has other shares. It holds two of each class, however rare."""
        due = self.shares * len(drawn)
        held = np.bincount(drawn, minlength=len(due))
        return self.are_given or bool(((due < LEAST_PER_CLASS) & (held > due + 0.25)).any())

    def offsets(self, predict: Callable[[np.ndarray], np.ndarray]) -> list[float]:
        """Return what to add to the logits, so that the mean probabilities are the shares."""
        probabilities, offsets = predict(self.ids), np.zeros(len(self.shares))
        for _ in range(ROUNDS):
            step = np.log(self.shares / shifted(probabilities, offsets.tolist()).mean(axis=0))
            offsets += step
            if np.abs(step).max() < 1e-4:
                break
        return offsets.tolist()


def resampled(labeled: Examples, shares: np.ndarray, rows: int, seed: int) -> np.ndarray:
    """Return so many of the rows, with repeats, in which the classes have these shares."""
    weights = (shares / np.bincount(labeled.labels))[labeled.labels]
    return labeled.ids[np.random.RandomState(seed).choice(len(weights), rows, p=weights)]


def contradicted_share(
    vocabulary: Vocabulary,
    labeled: Examples,
    units: np.ndarray,
    is_sample: np.ndarray | None = None,
) -> tuple[int, float] | None:
    """Return a class whose share among the unlabeled rows must be far from that in the labels.

    A linear score for the class has a mean in each class, and one in the unlabeled rows, which
    follows from the vocabulary's counts. Where that lies between them is the rough share that is
    returned too. It is too unsure to correct a model with.

    Args:
        units: Each row's group, or its own number.
        is_sample: Which rows claim to be a plain sample; else all. The others only teach the score.
    """
    rows = np.random.RandomState(0).permutation(len(units))[:SAMPLED_ROWS]
    (ids, labels), units = labeled.take(rows), np.unique(units[rows], return_inverse=True)[1]
    classes = np.unique(labels)
    is_sample = np.ones(len(rows), dtype=bool) if is_sample is None else is_sample[rows]
    if len(np.unique(units[is_sample])) < LEAST_ROWS or len(classes) < 2:
        return None
    is_of = (labels[:, None] == classes).astype(float)
    features, usual = _features(vocabulary, ids)
    scores = np.zeros_like(is_of)  # of held-out rows, less the unlabeled rows' mean
    for _, held_units in KFold(FOLDS).split(np.arange(units.max() + 1)):
        is_held = np.isin(units, held_units)
        fitted = Ridge(PENALTY).fit(features[~is_held], is_of[~is_held])
        scores[is_held] = (features[is_held] @ fitted.coef_.T) - usual @ fitted.coef_.T
    least_z, found = norm.isf(FALSE_ALARMS / 2 / (len(classes) - 1)), []
    for number, own, score in zip(classes.tolist(), is_of.T, scores.T, strict=True):
        sampled, count = score[is_sample], is_sample.sum()
        share, gap = (own[is_sample].sum() + 0.5) / (count + 1), sampled.mean()
        error = np.linalg.norm(np.bincount(units[is_sample], sampled - gap)) / count
        # A small sample that happens to lack a class also understates its own error.
        error = max(error, score.std() / count**0.5, 1e-12)
        apart = score[own > 0].mean() - score[own == 0].mean()
        tells_apart = apart * np.sqrt(len(score) * own.var()) > least_z * score.std()
        if tells_apart and abs(gap) > least_z * error:
            implied = share - gap / apart
            ratio = abs(logit(share) - logit(np.clip(implied, 1e-3, 1 - 1e-3)))
            # Far outside 0 and 1, the rows differ in another way than by their classes. But chosen
            # rows lie near the boundary, and so make the classes seem closer.
            is_possible = abs(implied - 0.5) < 0.5 + least_z * error / apart or not is_sample.all()
            if ratio > np.log(WIDE_MARGIN) and is_possible:
                found.append((implied / share, number, float(np.clip(implied, 0, 1))))
    return min(found)[1:] if found else None


def _features(vocabulary: Vocabulary, ids: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the rows as one-hot categories and normal scores, and the unlabeled rows' mean."""
    parts, means = [], []
    for feature, cells in zip(vocabulary.features, ids.T, strict=True):
        counts = feature.id_counts
        by_id = sparse.eye_array(len(counts), format="csr")
        if trends := feature.trends():
            by_id = sparse.csr_array(np.stack([*trends, np.arange(len(counts)) == MISSING], axis=1))
        if feature.column not in vocabulary.unused:
            parts.append(by_id[cells])
            means.append(by_id.T @ (counts / counts.sum()))
    return sparse.hstack(parts, format="csr", dtype=np.float64), np.concatenate(means)
