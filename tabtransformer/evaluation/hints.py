"""Whether the labels bear out each hint."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.stats import rankdata
from scipy.stats import t as student

from tabtransformer.evaluation.baselines import linear_features
from tabtransformer.evaluation.results import HintCheck, Support
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.hints import Hint
from tabtransformer.labels.splits import Copies
from tabtransformer.labels.target import Examples

RISK = 0.05  # that a hint on a column which says nothing gets a verdict
ENOUGH_PLAIN_ROWS = 100  # to judge by them alone
MOST_ROWS = 1000  # on which the other columns are held equal
PENALTIES = np.logspace(-2, 4, 25)


def check_hints(
    hints: Sequence[Hint],
    vocabulary: Vocabulary,
    rows: Examples,
    units: np.ndarray,
    is_chosen: np.ndarray,
) -> list[HintCheck]:
    """Test whether the label goes the way that each hint says.

    Rows that `select` chose lie near a boundary, where a column that raises the label goes with
    others that lower it. So the other rows decide if there are enough. Otherwise all rows do,
    once the other columns' effect is taken out of both the hint and the label.

    Args:
        units: Each row's group, or its own number.
    """
    if copies := Copies.among(rows):  # they are no further evidence
        rows, units, is_chosen = rows.take(copies.kept), units[copies.kept], is_chosen[copies.kept]
    is_adjusted = bool((~is_chosen).sum() < min(is_chosen.sum(), ENOUGH_PLAIN_ROWS))
    kept = np.flatnonzero(~is_chosen)
    if is_adjusted:
        kept = np.random.RandomState(0).permutation(len(units))[:MOST_ROWS]
    (ids, labels), units = rows.take(kept), np.unique(units[kept], return_inverse=True)[1]
    checks, bar = [], float(student.isf(RISK / 2, max(units.max(), 1)))
    for hint in hints:
        label = rankdata(labels) if rows.is_regression else labels == hint.number
        both = np.stack([hint(ids), label], axis=1).astype(float)
        both -= both.mean(axis=0)
        if is_adjusted:
            both = _unexplained(both, _other_columns(vocabulary, hint, ids))
        z = _z(both[:, 0], both[:, 1], units)
        support: Support = "too few labels to tell"
        if abs(z) > bar:
            support = "borne out" if z > 0 else "contradicted"
        checks.append(HintCheck(hint.name, support, z, len(labels), is_adjusted))
    return checks


def _other_columns(vocabulary: Vocabulary, hint: Hint, ids: np.ndarray) -> np.ndarray:
    """Return the (rows, rows) products of the rows' centred features, but for the hint's column."""
    column = vocabulary.features[hint.place].column
    parts = [
        linear_features(feature)[cells] * (feature.column != column)
        for feature, cells in zip(vocabulary.features, ids.T, strict=True)
    ]
    features = sparse.hstack(parts, format="csr", dtype=np.float64)
    products = (features @ features.T).toarray()
    products -= products.mean(axis=0)
    return products - products.mean(axis=1, keepdims=True)


def _unexplained(values: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Return what ridge regressions leave of each column of values, at their best penalties."""
    sizes, vectors = np.linalg.eigh(products)
    rotated, squares, left, errors = vectors.T @ values, vectors**2, [], []
    for penalty in PENALTIES:
        kept = penalty / (sizes.clip(min=0) + penalty)
        left.append(vectors @ (kept[:, None] * rotated))
        unfitted = (squares @ kept - 1 / len(values)).clip(min=1e-9)  # the mean is fitted too
        errors.append(np.square(left[-1] / unfitted[:, None]).sum(axis=0))  # leaving one out
    return np.stack([left[best][:, at] for at, best in enumerate(np.argmin(errors, axis=0))], 1)


def _z(first: np.ndarray, second: np.ndarray, units: np.ndarray) -> float:
    """Return the covariance of two centred values, in standard errors.

    With a rare value or a rare class, either usual estimate of that error may be far too small. So
    the larger one counts: that for independent values, or the one measured from the units.
    """
    products = np.bincount(units, first * second)
    variance = max(np.square(products).sum(), np.square(first).sum() * np.square(second).mean())
    return float(products.sum() / np.sqrt(variance)) if variance > 1e-12 else 0.0
