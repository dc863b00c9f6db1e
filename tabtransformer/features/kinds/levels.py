"""Growing a number's levels for later rows.

Old cuts stay, and a level is cut further only where many rows now lie in a range that it did not
know. Ids rise with the value, so new levels at the top leave every old id as it is, and others move
the ids above them. `Numeric.earlier_ids` says which old id each one comes from.
"""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from tabtransformer.features.kinds.numeric import LEVELS, Histogram, Numeric
from tabtransformer.features.kinds.rounding import roundest

MOST_LEVELS = 2 * LEVELS  # beyond these, neighbours merge into LEVELS again
DEVIATIONS = 6  # by which chance may overfill a level

Number = TypeVar("Number", bound=Numeric)


def with_new_ranges(feature: Number, found: Histogram, scale: float | None) -> Number:
    """Return the feature with levels for the new ranges among the values that were `found`.

    With no `scale`, those are all the rows that there are, and their counts replace the old ones.
    Otherwise old levels keep their counts, and those of new levels are multiplied by it.
    """
    if not len(found.cells):
        return feature
    in_seconds, (low, high) = feature.is_in_seconds, found.bounds()
    if not feature.counts:  # it was always empty
        cuts, counts = found.levels()
        own = found.commonest(in_seconds)
        return replace(feature, missing=found.missing, cuts=cuts, counts=counts, typical=own)
    values = roundest(low, high, in_seconds)
    typical = _own_values(feature, values, found.counts)
    added = _new_cuts(feature, found, values, typical)
    if scale is not None and not len(added):
        return feature

    edges = np.union1d(feature.cuts, added)
    levels = edges.searchsorted(values, side="right")
    rows = np.bincount(levels, found.counts, len(edges) + 1)
    commonest = np.full(len(rows), np.nan)
    by_count = found.counts.argsort(kind="stable")
    commonest[levels[by_count]] = values[by_count]
    commonest[old := edges.searchsorted(typical, side="right")] = typical
    if scale is not None:
        rows = np.ceil(scale * rows)
        rows[old] = feature.counts
    first, last = np.flatnonzero(rows)[[0, -1]]  # a range that no row reaches any more is dropped
    edges, rows, commonest = edges[first:last], rows[first : last + 1], commonest[first : last + 1]
    kept = _merged(rows) if len(rows) > MOST_LEVELS else np.arange(len(rows))
    fullest = [at + own.argmax() for at, own in zip(kept, np.split(rows, kept[1:]), strict=True)]
    return replace(
        feature,
        missing=found.missing if scale is None else feature.missing,
        cuts=edges[kept[1:] - 1].tolist(),
        counts=np.add.reduceat(rows, kept).astype(int).tolist(),
        typical=commonest[fullest].tolist(),
    )


def _own_values(feature: Numeric, values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return a value that each old level has held: its stored one, or else the likeliest."""
    own, cuts = feature.typical_values.copy(), np.array(feature.cuts)
    if feature.typical is not None:
        return own
    if not len(cuts):
        return values[[counts.argmax()]]
    # An end level's value lies no further from its cut than the next cut does.
    reach = np.diff(cuts)[[0, -1]] if len(cuts) > 1 else (np.inf, np.inf)
    is_near = np.flatnonzero((cuts[0] - reach[0] <= values) & (values <= cuts[-1] + reach[1]))
    near = values[is_near[counts[is_near].argsort(kind="stable")]]
    own[cuts.searchsorted(near, side="right")] = near
    if len(below := near[near < cuts[0]]):
        own[0] = below.max()
    if len(above := near[near >= cuts[-1]]):
        own[-1] = above.min()
    return own


def _new_cuts(
    feature: Numeric, found: Histogram, values: np.ndarray, typical: np.ndarray
) -> np.ndarray:
    """Return cuts within the levels that hold far more than their share, beside their own value."""
    cuts, (low, high) = np.array(feature.cuts), found.bounds()
    levels = cuts.searchsorted(values, side="right")
    is_own = (low <= typical[levels]) & (typical[levels] <= high)
    before, now = max(sum(feature.counts), 1), found.counts.sum()
    chance = DEVIATIONS * max(now / before, 1) * (np.sqrt(max(before / LEVELS, 1)) + 2)
    others = np.bincount(levels, found.counts * ~is_own, len(typical))
    fresh, added = np.array(found.levels()[0]), []
    for level in np.flatnonzero(others > 2 * now / LEVELS + chance):
        held, counts, own = values[levels == level], found.counts[levels == level], typical[level]
        inner = fresh[(held[0] < fresh) & (fresh <= held[-1])]
        if own < held[0] or held[-1] < own:  # its old rows are not among these
            below, above = sorted([own, own.clip(held[0], held[-1])])
            inner = np.r_[inner, max(below / 2 + above / 2, np.nextafter(below, np.inf))]
        elif level == len(cuts) > 0:  # the highest old rows keep their id
            old_rows = min(feature.counts[level], 2 * before / LEVELS)
            inner = inner[counts.cumsum()[held.searchsorted(inner) - 1] >= old_rows]
        added.extend(inner)
    return np.array(added, np.float64)


def _merged(rows: np.ndarray) -> np.ndarray:
    """Return the first level of each of at most LEVELS runs with about as many rows."""
    ranks = (rows.cumsum() - rows / 2) / rows.sum()
    return np.unique((ranks * LEVELS).astype(int).clip(max=LEVELS - 1), return_index=True)[1]
