"""Numbers such as -999 that stand for "unknown" among real ones."""

import numpy as np

from tabtransformer.table.columns.histogram import Histogram

_NINES = 10.0 ** np.arange(1, 11) - 1
CODES = np.sort(np.r_[-_NINES, -1, _NINES[1:]])
LEAST_ROWS, LEAST_OTHERS = 3, 5  # rows with the code, and distinct values beside it
GAP = 2  # a code lies so many times the others' range away from them


def code_among(numbers: Histogram) -> float | None:
    """Return the commonest such code, if there is one.

    Several rows hold it, and it lies far from all other values or is negative where none of them
    is. A cap that the other values run up to is no code.
    """
    low, high = numbers.bounds()
    places = high.searchsorted(CODES)
    is_held = np.append(low, np.inf)[places] <= CODES
    if len(low) - is_held.sum() < LEAST_OTHERS:
        return None
    codes, counts = CODES[is_held], numbers.counts[places[is_held]]
    others, their_counts = (np.delete(each, places[is_held]) for each in (low, numbers.counts))
    gaps = np.maximum(others[0] - codes, codes - others[-1])
    # Whole numbers may simply start at -1. Then it is no commoner than the next ones.
    is_spike = counts > 2 * np.median(their_counts[:LEAST_OTHERS])
    is_negative = (codes < 0) & (others[0] >= 0) & ((codes < -1) | is_spike)
    is_code = (counts >= LEAST_ROWS) & (is_negative | (gaps > GAP * np.ptp(others)))
    return float(codes[(counts * is_code).argmax()]) if is_code.any() else None
