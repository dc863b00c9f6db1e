"""Checks of labels before a fit: enough for the budget, and no column that gives them away."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from numbers import Real

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import gammaln
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tabtransformer.backbone.ids import MISSING
from tabtransformer.errors import UserError, listing
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads.gp.basis import trends_of
from tabtransformer.labels.splits import LEAST_PER_CLASS, draw_order, least_budget
from tabtransformer.labels.target import MOST_CLASSES, Examples, Target

MOST_ROWS, ORDERED_ROWS = 20_000, 300  # so few that a number's levels tell most of them apart
SLIPS = 0.03  # of the rows outside the commonest class, in which a copy may differ
CHANCE = 1e-5  # that any column of a table matches so well by luck
LEAST_ROWS, GIVEAWAY_ROWS = 20, 5000
SUSPECT_SCORE = 0.97  # of balanced accuracy, or of R²


def check_budgets(
    target: Target, labels: np.ndarray, budgets: Iterable[int | str], source: str, in_order: bool
) -> None:
    """Refuse a budget that the labels cannot fill. `in_order`: a budget takes the first labels."""
    classes, least = target.classes, least_budget(target)
    if classes and (counts := np.bincount(labels, minlength=len(classes))).min() < LEAST_PER_CLASS:
        may_be_amounts = len(classes) > 2 and isinstance(classes[0], Real)
        raise UserError(
            f"The class {classes[counts.argmin()]!r} has only {counts.min()} row(s) in {source}. "
            f"Each class needs at least {LEAST_PER_CLASS}."
            + (" For a quantity, set data.task: regression." if may_be_amounts else "")
        )
    for budget in budgets:
        count = len(labels) if budget == "all" else int(budget)
        if count > len(labels):
            raise UserError(
                f"The budget {budget} is above the {len(labels):,} labels in {source}. "
                "Lower finetune.budgets, or use `all`."
            )
        if count < least:
            task = f"{len(classes)} classes" if classes else "a regression"
            raise UserError(
                f"The budget {budget} is too small for {task}: at least {least} labels are needed."
            )
        if classes and in_order:
            counts = np.bincount(labels[:count], minlength=len(classes))
            if counts.min() < LEAST_PER_CLASS:
                raise UserError(
                    f"The first {count:,} labels hold only {counts.min()} of the class "
                    f"{classes[counts.argmin()]!r}. Take that budget out of finetune.budgets."
                )


def label_copies(vocabulary: Vocabulary, labeled: Examples) -> list[str]:
    """Return the columns that match the label one to one, on enough rows to rule out chance."""
    ids, labels = labeled.take(draw_order(labeled.labels, seed=0)[:MOST_ROWS])
    most, copies = math.log(CHANCE / len(vocabulary.columns)), []
    for feature, cells in zip(vocabulary.features, ids.T, strict=True):
        is_ordered, is_filled = labeled.is_regression and bool(trends_of(feature)), cells != MISSING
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


def _log_chance(numbers: np.ndarray, slips: int) -> float:
    """Return the log probability that shuffled labels match these, with up to `slips` misses.

    Returns 0, which means no evidence, if there are too many misses.
    """
    counts = np.bincount(numbers)
    if slips > SLIPS * (len(numbers) - counts.max()):
        return 0.0
    return float(
        gammaln(counts + 1).sum() - gammaln(len(numbers) + 1) + 2 * slips * math.log(len(numbers))
    )


def _of_pairing(cells: np.ndarray, labels: np.ndarray) -> float:
    """Return the log probability that cells map one to one to classes this well by chance."""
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
