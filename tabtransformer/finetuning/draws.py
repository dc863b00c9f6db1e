"""Which labeled rows a budget uses: seeded, stratified and nested."""

import numpy as np

LEAST_PER_CLASS = 2  # one to learn from and one to validate on


def draw_order(classes: np.ndarray, seed: int) -> np.ndarray:
    """Order rows so that every prefix is a stratified sample. A budget takes a prefix.

    The order starts with LEAST_PER_CLASS rows of each class, however rare.
    """
    shuffled = np.random.RandomState(seed).permutation(len(classes))
    due = np.empty(len(classes))
    for number in np.unique(classes):
        members = classes[shuffled] == number
        turns = np.arange(members.sum())
        evenly = (turns + 0.5) / len(turns)
        due[members] = np.where(turns < LEAST_PER_CLASS, turns - LEAST_PER_CLASS, evenly)
    return shuffled[due.argsort(kind="stable")]


def split_validation(classes: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return training rows and stratified validation rows. Every class stays in training."""
    order = draw_order(classes, seed)
    first_of_each = len(np.unique(classes))
    count = max(first_of_each, round(share * len(order)))
    validation = order[first_of_each : first_of_each + count]
    return np.setdiff1d(order, validation), np.sort(validation)
