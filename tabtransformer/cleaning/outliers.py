"""How far out a number lies. The encoders see only ranks, so to them it is merely the largest."""

import numpy as np
import polars as pl

from tabtransformer.features.drift import KnownRange
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.datetime import Datetime
from tabtransformer.features.kinds.numeric import Numeric

INNER, OUTER = 0.2, 0.05  # shares of one side's rows, between which its tail is measured
LEAST_ROWS = 40  # on that side
LEAST_SCALE = 0.3  # of a tail, in natural logarithms
FAR = 1e-6  # the chance of a value outside the known range's fences
FEW_NUMBERS, MOST_SPANS = 20, 10  # of a column of categories; how far outside them is far
NEAR_SECONDS = 10 * 365 * 86_400  # dates go on, so none within this of the middle is far


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def tail_chances(feature: Numeric, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two chances that a right value lies as far out: by a power law, and as counted.

    The power law continues the bulk of the rows, so wrong values among them hardly move it.
    """
    continued, counted = np.ones(len(numbers)), np.ones(len(numbers))
    if not (known := KnownRange.of(feature)):
        return continued, counted
    is_time, is_far = isinstance(feature, Datetime), known.excess(numbers) > 0
    values, counts = feature.typical_values, np.array(feature.counts)
    middle = values[counts.cumsum().searchsorted(counts.sum() / 2)]
    for sign in (-1, 1):
        beyond = counts[is_side := sign * (values - middle) > 0][::-sign].cumsum()[::-1]
        if not len(beyond) or beyond[0] < LEAST_ROWS:
            continue
        at = np.flatnonzero(sign * (numbers - middle) > 0)
        outwards, own = values[is_side][::sign], numbers[at]
        is_positive = outwards[np.flatnonzero(beyond >= OUTER * beyond[0])[-1]] > 0
        if sign < 0 and is_positive and not is_time:  # amounts end at 0
            positive, nothing = own > 0, counts[values <= 0].sum()
            continued[at[~positive]] = counted[at[~positive]] = (nothing + 1) / counts.sum()
            steps, at, own = -np.log(outwards.clip(1e-300)), at[positive], -np.log(own[positive])
        else:
            steps, own = np.log(np.abs(outwards - middle)), np.log(np.abs(own - middle))
        inner, outer = (steps[np.flatnonzero(beyond >= s * beyond[0])[-1]] for s in (INNER, OUTER))
        scale = max((outer - inner) / np.log(INNER / OUTER), LEAST_SCALE)
        counted[at] = np.r_[beyond, 1][steps.searchsorted(own - 1e-9)] / counts.sum()
        tail = OUTER * beyond[0] / counts.sum() * np.exp((outer - own) / scale)
        continued[at] = np.where(own > outer, tail, 1)
    continued, counted = (
        np.where(is_far, continued.clip(max=FAR), continued),
        np.where(is_far, FAR, counted),
    )
    return np.where(is_time & (np.abs(numbers - middle) < NEAR_SECONDS), 1, continued), counted


def far_from_few(feature: Categorical, texts: pl.Series) -> np.ndarray:
    """Return a mask of the cells that are far from a column of a few numbers, or are no number."""
    known = pl.Series(feature.values, dtype=pl.String).cast(pl.Float64, strict=False)
    if known.has_nulls() or not 1 < feature.distinct <= FEW_NUMBERS:
        return np.zeros(len(texts), bool)
    counts = np.array(feature.counts)
    usual = known.to_numpy()[counts >= OUTER / 2 * counts.sum()]
    reach, own = MOST_SPANS * max(np.ptp(usual), 1), texts.cast(pl.Float64, strict=False).to_numpy()
    return ~((usual.min() - reach <= own) & (own <= usual.max() + reach))
