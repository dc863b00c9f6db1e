"""Splitting labeled rows: a budget's draw, and folds that respect groups, time and copies."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
from scipy import sparse

from tabtransformer.backbone.ids import row_hashes
from tabtransformer.errors import UserError
from tabtransformer.labels.target import Examples, Target

LEAST_PER_CLASS = 2  # one to learn from and one to validate on
VALUE_STRATA = 5  # a regression's values are stratified by quantile
VALIDATION_SHARE = 0.2
FOLDS = 5
TIME_CUTS = (1 / 2, 2 / 3, 5 / 6)  # quantiles; a fold is tested from one of them to the next
LEAST_TIMES = 10

LEAST_COPIES = 0.1  # as a share of the rows; fewer hardly move a fit
LEAST_COPIED = 3  # different rows. One that is common may be a kind, such as an unused account
BEYOND_CHANCE = 3  # copies are so many times as frequent as chance explains
MOST_CHANCE = 10  # or one near miss in an almost constant column would explain any repeats
FINE_COMBINATIONS = 1000  # of all columns but the finest; a table with fewer is coarse
MOST_MIXED = 0.03  # if more sets of equal rows differ in their labels, they are repeated trials

Fold = tuple[np.ndarray, np.ndarray]  # the rows to train on, and those to test on


def strata(labels: np.ndarray) -> np.ndarray:
    """Return each row's class or, for a regression, the quantile range of its value."""
    if labels.dtype.kind != "f":
        return labels
    return np.searchsorted(np.quantile(labels, np.arange(1, VALUE_STRATA) / VALUE_STRATA), labels)


def draw_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """Order rows so that every prefix is a stratified sample. A budget takes a prefix.

    The order starts with LEAST_PER_CLASS rows of each class, however rare.
    """
    classes = strata(labels)
    shuffled = np.random.RandomState(seed).permutation(len(classes))
    due = np.empty(len(classes))
    for number in np.unique(classes):
        members = classes[shuffled] == number
        turns = np.arange(members.sum())
        evenly = (turns + 0.5) / len(turns)
        due[members] = np.where(turns < LEAST_PER_CLASS, turns - LEAST_PER_CLASS, evenly)
    return shuffled[due.argsort(kind="stable")]


def drawn_rows(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return a budget's rows, in the order that they have among all labeled rows."""
    return np.sort(draw_order(labels, seed)[:count])


def thinned(rows: Examples) -> np.ndarray:
    """Return a mask of rows that, unweighted, stand for the weighted ones. None counts twice.

    It has every row of average weight or more, lighter ones in proportion to their weight, and
    the heaviest of each class.
    """
    chances, kept = rows.relative_weights.clip(max=1), np.zeros(len(rows.labels), bool)
    order = np.random.RandomState(0).permutation(len(kept))
    order = order[np.argsort(-chances[order], kind="stable")]
    classes = np.zeros(len(kept)) if rows.is_regression else rows.labels
    for own in (order[classes[order] == number] for number in np.unique(classes)):
        kept[own] = np.diff(np.ceil(chances[own].cumsum()), prepend=0) > 0
    return kept


def least_budget(target: Target) -> int:
    return LEAST_PER_CLASS * (len(target.classes) or VALUE_STRATA)


def for_early_stopping(
    train: Examples, validation: Examples | None, seed: int
) -> tuple[Examples, Examples]:
    """Return training and validation rows. With no validation rows, take them from `train`."""
    if validation is not None:
        return train, validation
    order, first = draw_order(train.labels, seed), len(np.unique(strata(train.labels)))
    # The first row of each class stays in training.
    held = np.sort(order[first : first + max(first, round(VALIDATION_SHARE * len(order)))])
    if not len(held):
        raise UserError("Early stopping needs more labels: at least two of some class.")
    return train.take(np.setdiff1d(order, held)), train.take(held)


@dataclass(frozen=True)
class SplitBy:
    """Each row's group and time, which a split must respect. With neither, it splits by row."""

    groups: np.ndarray | None = None  # text
    times: np.ndarray | None = None  # NaN where a row has none

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(*(a if a is None else a[rows] for a in (self.groups, self.times)))

    @property
    def is_by_row(self) -> bool:
        return self.groups is None and self.times is None

    def units(self, rows: int) -> np.ndarray:
        """Give each row the number of its independent unit: its group, its time, or itself."""
        if self.groups is not None:
            return np.unique(self.groups, return_inverse=True)[1]
        if self.times is not None and len(np.unique(self.times)) >= LEAST_TIMES:
            return np.unique(self.times, return_inverse=True, equal_nan=False)[1]
        return np.arange(rows)

    def folds(self, labels: np.ndarray, seed: int) -> list[Fold]:
        """Return the cross-validation folds that have varied labels on both sides, if any do."""
        folds = self._by_group(labels, seed) if self.groups is not None else []
        if self.times is not None:
            folds = _by_time(self.times, None if self.groups is None else folds)
        elif self.groups is None:
            folds = _by_row(labels, seed)
        least_tested = 1 if labels.dtype.kind == "f" else 2
        return [
            (train, test)
            for train, test in folds
            if len(np.unique(labels[train])) > 1 and len(np.unique(labels[test])) >= least_tested
        ]

    def stopping_fold(self, labels: np.ndarray, seed: int) -> Fold | None:
        """Return the last fold that trains on every class; None if rows may be split at random."""
        classes = len(np.unique(labels)) if labels.dtype.kind != "f" else 0
        folds = [] if self.is_by_row else self.folds(labels, seed)
        whole = [fold for fold in folds if len(np.unique(labels[fold[0]])) >= classes]
        return whole[-1] if whole else None

    def stopping_rows(
        self, train: Examples, validation: Examples | None, seed: int
    ) -> tuple[Examples, Examples | None]:
        """Return rows to train on and to stop early on; None if a random split will do."""
        if validation is None and (fold := self.stopping_fold(train.labels, seed)):
            return train.take(fold[0]), train.take(fold[1])
        return train, validation

    def with_groups(self, more: np.ndarray) -> Self:
        """Add a second grouping. Rows that share a group in either one stay together."""
        if self.groups is None:
            return replace(self, groups=more)
        ours, theirs = (np.unique(each, return_inverse=True)[1] for each in (self.groups, more))
        size = 2 * len(ours)
        links = sparse.coo_array((np.ones(len(ours)), (ours, len(ours) + theirs)), (size, size))
        return replace(
            self, groups=sparse.csgraph.connected_components(links, directed=False)[1][ours]
        )

    def _by_group(self, labels: np.ndarray, seed: int) -> list[Fold]:
        from sklearn.model_selection import StratifiedGroupKFold

        groups, classes = self.units(len(labels)), strata(labels)
        holding = sorted(len(np.unique(groups[classes == c])) for c in np.unique(classes))
        count = min(FOLDS, groups.max() + 1 if labels.dtype.kind == "f" else holding[-2:][0])
        if count < 2 or np.bincount(classes).max() < count:
            return []
        splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
        with warnings.catch_warnings(action="ignore"):  # of a class with fewer rows than folds
            return list(splitter.split(classes, classes, _pooled(groups, seed)))


BY_ROW = SplitBy()


def _pooled(groups: np.ndarray, seed: int, most: int = 500) -> np.ndarray:
    """Join groups at random, since the splitter weighs them one by one."""
    return np.random.RandomState(seed).permutation(groups.max() + 1)[groups] % most


def _by_row(labels: np.ndarray, seed: int) -> list[Fold]:
    from sklearn.model_selection import KFold, StratifiedKFold

    if labels.dtype.kind == "f":
        return list(KFold(min(FOLDS, len(labels)), shuffle=True, random_state=seed).split(labels))
    if (count := min(FOLDS, np.unique(labels, return_counts=True)[1].min())) < 2:
        return []
    return list(StratifiedKFold(count, shuffle=True, random_state=seed).split(labels, labels))


def _by_time(times: np.ndarray, by_group: list[Fold] | None) -> list[Fold]:
    """Train on earlier rows and test on later ones. A row with no time is never tested on."""
    if len(distinct := np.unique(known := times[~np.isnan(times)])) < 2:
        return []
    cuts = np.quantile(known, TIME_CUTS, method="higher").clip(min=distinct[1])
    if by_group is not None:
        is_late = times >= cuts[1]
        return [(train[~is_late[train]], test[is_late[test]]) for train, test in by_group]
    return [
        (np.flatnonzero(~(times >= first)), np.flatnonzero((times >= first) & (times < last)))
        for first, last in pairwise([*np.unique(cuts), np.inf])
    ]


# Copies of rows


@dataclass(frozen=True)
class Copies:
    """The rows that are copies of others, as a join or a log that was exported twice gives.

    A copy gives its row away wherever that is left out to judge a fit. But in a table of few,
    coarse columns, rows are equal by chance, and each is evidence of its own.
    """

    originals: np.ndarray  # (rows,): the first row of which each is a copy, or else itself

    @classmethod
    def among(cls, rows: Examples) -> Self | None:
        """Find the copies, if many rows repeat in ids and label, and chance does not explain it."""
        cells = np.column_stack([rows.ids, np.unique(rows.labels, return_inverse=True)[1]])
        _, firsts, kinds, counts = np.unique(
            row_hashes(cells), return_index=True, return_inverse=True, return_counts=True
        )
        repeats, repeated = len(cells) - len(firsts), (counts > 1).sum()
        if repeats < LEAST_COPIES * len(cells) or repeated < LEAST_COPIED:
            return None
        # How many equal rows count as one.
        sizes = np.full(
            len(counts), _evident_multiple(counts, _counts(row_hashes(rows.ids))[firsts])
        )
        if _is_fine(rows.ids[firsts]):
            chances = _chance_repeats(cells[firsts])
            if repeated >= BEYOND_CHANCE * chances.sum():
                sizes = np.where(chances < 1, counts, sizes)
        order, originals = kinds.argsort(kind="stable"), np.arange(len(cells))
        turns = originals - (counts.cumsum() - counts).repeat(counts)
        originals[order] = order[originals - turns % sizes.repeat(counts)]
        return cls(originals) if (np.minimum(sizes, counts) > 1).any() else None

    @property
    def kept(self) -> np.ndarray:
        """The rows that are no copy of an earlier one."""
        return np.unique(self.originals)

    def merged(self, rows: Examples) -> Examples:
        """Return the kept rows, each with its copies' weight. The mean weight stays the same."""
        kept = self.kept
        weights = np.bincount(self.originals, rows.weights)[kept] * len(kept) / len(self.originals)
        return Examples(rows.ids[kept], rows.labels[kept]).weighted(weights)

    def folds(self, folds: Sequence[Fold], labels: np.ndarray) -> list[Fold]:
        """Return folds of all rows as folds of the merged ones, but none that loses a class."""
        kept = self.kept
        return [
            (np.flatnonzero(np.isin(kept, train)), np.flatnonzero(np.isin(kept, test)))
            for train, test in folds
            if all(
                set(labels[np.intersect1d(own, kept)]) == set(labels[own]) for own in (train, test)
            )
        ]


def surplus(ids: np.ndarray) -> np.ndarray:
    """Return a mask of the rows, but one of each kind, whose ids many rows of a fine table share.

    Unused accounts are such a kind. They are no copies, but say nothing of the other rows' noise.
    """
    hashes = row_hashes(ids)
    is_surplus = _counts(hashes) >= LEAST_COPIES * len(ids)
    is_surplus[firsts := np.unique(hashes, return_index=True)[1]] = False
    return is_surplus & (is_surplus.any() and _is_fine(ids[firsts]))


def _evident_multiple(counts: np.ndarray, with_any_label: np.ndarray) -> int:
    """Return k if far more rows are there k times than k - 1 or k + 1 times, or else 1.

    Independent rows give no such peak, whatever their distribution: each count is then about as
    frequent as the geometric mean of its neighbours, or less. The arguments say how often each
    distinct row is there, with its own label and with any.
    """
    found = np.append(np.bincount(counts), 0)
    peaks = found[2:-1] / np.sqrt((found[1:-2] + 2) * (found[3:] + 2))
    multiple = 2 + int(peaks.argmax())
    mixed = counts[(with_any_label == multiple) & (counts < multiple)].sum() / multiple
    return multiple if peaks.max() >= BEYOND_CHANCE and mixed <= MOST_MIXED * found[multiple] else 1


def _is_fine(ids: np.ndarray) -> bool:
    """Say whether rows differ in many ways besides their finest column, which may set the rest."""
    values = np.sort([len(ids) / _counts(column).mean() for column in ids.T])  # if equally common
    return bool(np.log(values[:-1]).sum() >= np.log(FINE_COMBINATIONS))


def _chance_repeats(cells: np.ndarray) -> np.ndarray:
    """Return how often chance would repeat each distinct row, going by those one cell away.

    Each of those could as well have had the row's own value there. Unlike a product of the values'
    shares, this allows for correlated columns. The column that explains the most counts.
    """
    factors = np.random.RandomState(0).randint(2**62, size=(cells.shape[1],))
    hashes, most = cells @ factors, np.zeros(len(cells))
    for column, factor in zip(cells.T, factors, strict=True):
        near, alike = _counts(hashes - column * factor) - 1, _counts(column)
        chances = near * alike / np.maximum(len(cells) - alike, 1)
        most = max(most, chances.clip(max=MOST_CHANCE), key=np.sum)
    return most


def _counts(values: np.ndarray) -> np.ndarray:
    """Return how often each value is there."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[places]
