"""Guessing which number a column held, where only bounds on it were kept."""

import numpy as np

CLOCK_STEPS = 86_400, 3600, 60
MOST_DECIMALS = 4  # values with more are not recovered from their midpoints


def roundest(low: np.ndarray, high: np.ndarray, in_seconds: bool = False) -> np.ndarray:
    """Return the roundest number from each `low` to its `high`, both included.

    It has no more digits than any other in that range. Of seconds, whole days are the roundest.
    """
    middles = low / 2 + high / 2
    found = middles.clip(low, high)
    with np.errstate(all="ignore"):
        places = range(0 if in_seconds else -18, 16)
        # A middle that lies halfway between two round numbers may round to the one outside.
        options = [each.round(decimals) for decimals in places for each in (middles, low)]
    if in_seconds:
        options[:0] = [0 * middles, *((middles / step).round() * step for step in CLOCK_STEPS)]
    for option in reversed(options):
        found = np.where((low <= option) & (option <= high), option, found)
    return found + 0.0  # -0.0 becomes 0.0


def values_between(cuts: np.ndarray, in_seconds: bool) -> np.ndarray:
    """Return a likely value of each level, from the cuts between the levels alone.

    A cut lies midway between two values. So if each level holds one value, the first fixes all the
    others, and it must leave each of them within its level. Otherwise each is its level's roundest.
    """
    gaps = np.diff(cuts) if len(cuts) > 1 else np.maximum(np.abs(cuts) * 1.5, 1)
    low, high = np.r_[cuts[0] - gaps[0], cuts], np.r_[cuts, cuts[-1] + gaps[-1]]
    top = np.maximum(np.nextafter(high, -np.inf), low)  # a cut belongs to the level above it
    signs = (-1.0) ** np.arange(len(low))
    offsets = signs * np.r_[0, (2 * cuts * signs[1:]).cumsum()]  # the values, if the first is 0
    ends = np.sort([signs * (low - offsets), signs * (high - offsets)], axis=0)
    least, most = ends[0].max(keepdims=True), ends[1].min(keepdims=True)
    if least < most:
        margin = (most - least) / 1000
        chain = offsets + signs * roundest(least + margin, most - margin, in_seconds)
        with np.errstate(all="ignore"):
            values = chain.round(MOST_DECIMALS) + 0.0
        is_round = np.allclose(values, chain, rtol=1e-12, atol=1e-9)
        if is_round and ((low <= values) & (values <= top)).all():
            return values
    return roundest(low, top, in_seconds)
