"""Which labeled rows a budget uses: seeded, stratified and nested."""

import numpy as np

from tabtransformer.errors import UserError
from tabtransformer.training.examples import Examples

LEAST_PER_CLASS = 2  # one to learn from and one to validate on
VALUE_STRATA = 5  # a regression's values are stratified by quantile
VALIDATION_SHARE = 0.2


def strata(labels: np.ndarray) -> np.ndarray:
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


def draw(labeled: Examples, count: int, seed: int) -> Examples:
    return labeled.take(drawn_rows(labeled.labels, count, seed))


def split_validation(labels: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return training rows and stratified validation rows. Every class stays in training."""
    order = draw_order(labels, seed)
    first_of_each = len(np.unique(strata(labels)))
    count = max(first_of_each, round(share * len(order)))
    validation = order[first_of_each : first_of_each + count]
    return np.setdiff1d(order, validation), np.sort(validation)


def for_early_stopping(
    train: Examples, validation: Examples | None, seed: int
) -> tuple[Examples, Examples]:
    """Return training and validation rows. Unless given, the latter come out of the former."""
    if validation is not None:
        return train, validation
    kept, held = split_validation(train.labels, VALIDATION_SHARE, seed)
    if not len(held):
        raise UserError("Early stopping needs more labels: at least two of some class.")
    return train.take(kept), train.take(held)
