"""Columns that are the label itself, under another name or in another coding."""

import math
from bisect import bisect_right

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import gammaln

from tabtransformer.errors import listing
from tabtransformer.finetuning.draws import draw_order
from tabtransformer.ids import MISSING
from tabtransformer.table.target import MOST_CLASSES
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.training.examples import Examples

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
