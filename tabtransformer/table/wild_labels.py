"""A regression's labels that lie far beyond all the others."""

import numpy as np

from tabtransformer.table.columns.unknown_codes import CODES

WILD_GAP = 10  # a label so many times as far from the median as the next one is wild
LEAST_LABELS = 10


def are_wild(labels: np.ndarray) -> np.ndarray:
    """Return a mask of at most a tenth of the labels, or two."""
    if len(labels) < LEAST_LABELS:
        return np.zeros(len(labels), bool)
    distances = np.abs(labels - np.median(labels))
    far = np.sort(distances)[-max(len(labels) // 10, 2) - 1 :]
    gaps = np.flatnonzero((far[1:] > WILD_GAP * far[:-1]) & (far[:-1] > 0))
    return distances > (far[gaps[0]] if len(gaps) else np.inf)


def are_mistakes(labels: np.ndarray) -> np.ndarray:
    """Return which wild labels no model is fitted on: codes such as 99999, and a lone one.

    Several others are a real tail, as of rare claims, and belong in the mean.
    """
    is_wild = are_wild(labels)
    is_code = is_wild & np.isin(labels, CODES)
    return is_wild if (is_wild & ~is_code).sum() == 1 else is_code
