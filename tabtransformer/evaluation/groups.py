"""Columns in which the labeled rows come in bunches, so that a split by rows flatters a model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tabtransformer.backbone.ids import UNSEEN
from tabtransformer.evaluation.comparison import Methods, Trials
from tabtransformer.evaluation.metrics import Scored, metrics_of
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.splits import PLAIN, Fold, Layout
from tabtransformer.labels.target import Examples

SCREENED_ROWS, FITTED_ROWS = 2000, 400
LEAST_BUNCHES, LEAST_IDS, LEAST_SHARED = 5, 8, 0.2
LEAST_Z, ALIKE = 3.0, 0.3
MOST_TRIED = 3
NOTABLE = {"auc": 0.05, "rmse": 0.1}  # the latter as a share of the error


@dataclass(frozen=True)
class _Suspect:
    column: str
    bunches: np.ndarray  # each row's
    z: float
    likeness: float  # the correlation of two labels of one bunch


@dataclass(frozen=True)
class Bunches:
    column: str
    evidence: str  # a sentence


def _shared(cells: np.ndarray, folds: list[Fold]) -> float:
    """Return the share of rows whose value lies on the other side of a split too."""
    _, numbers, counts = np.unique(cells, return_inverse=True, return_counts=True)
    each = [np.isin(numbers[held], numbers[kept]).mean() for kept, held in folds]
    return float(min([(counts[numbers] > 1).mean(), *each]))


def _label_clustering(bunches: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return how much more alike two labels of one bunch are than any two: as z, and as r."""
    if labels.dtype.kind == "f":
        values = labels.argsort().argsort().astype(float)
    else:
        values = (labels == np.bincount(labels).argmax()).astype(float)
    values = (values - values.mean()) / (values.std() or 1)
    sizes = np.bincount(bunches)
    products = (np.bincount(bunches, values) ** 2 - np.bincount(bunches, values**2)) / sizes
    by_chance = max(np.sqrt(2 * ((sizes - 1) / sizes).sum()), 1e-9)
    return float(products.sum() / by_chance), float(products.sum() / max((sizes - 1).sum(), 1))


def _covers_the_table(vocabulary: Vocabulary, column: str, ids: np.ndarray) -> bool:
    """Say whether most unlabeled rows have a value that some labeled row has."""
    if column not in vocabulary.columns or column not in vocabulary.names:
        return False
    place = vocabulary.names.index(column)
    counts, held = vocabulary.features[place].id_counts, np.setdiff1d(ids[:, place], [UNSEEN])
    return bool(counts[held].sum() > counts.sum() / 2)


def _is_given_away(vocabulary: Vocabulary, suspect: _Suspect, ids: np.ndarray) -> bool:
    """Say whether the other columns mostly put a row nearest to one of its own bunch."""
    rows = _whole_bunches(suspect.bunches)
    distances = np.diag(np.full(len(rows), np.inf))
    for feature, cells in zip(vocabulary.features, ids[rows].T, strict=True):
        if feature.column != suspect.column:
            scores = trends[0][cells] if (trends := feature.trends()) else cells
            distances += np.abs(scores[:, None] - scores).clip(max=1)
    own = suspect.bunches[rows]
    by_chance = np.square(np.bincount(own) / len(own)).sum()
    return bool((own[distances.argmin(axis=1)] == own).mean() > (1 + by_chance) / 2)


def _whole_bunches(bunches: np.ndarray) -> np.ndarray:
    """Return few enough rows to fit on, and several of each bunch that they come from."""
    most = max(5, FITTED_ROWS // (bunches.max() + 1))
    order = bunches.argsort(kind="stable")
    turns = np.arange(len(order)) - bunches[order].searchsorted(bunches[order])
    return np.sort(order[turns < most][:FITTED_ROWS])


def find_bunches(
    methods: Methods, rows: Examples, columns: Mapping[str, np.ndarray], layout: Layout = PLAIN
) -> Bunches | None:
    """Return a column for which the score falls once each of its values is held out whole.

    Args:
        rows: Labeled rows, in random order.
        columns: Their cells as text, also in columns that are no feature. The likelier ids first.
        layout: Their groups and times, by which they are split already.
    """
    folds = [] if layout.is_plain else layout.folds(rows.labels, methods.seed)
    shared = {name: _shared(cells, folds) for name, cells in columns.items()}
    vocabulary, metric = methods.backbone.vocabulary, metrics_of(methods.target.task)[0]
    suspects = sorted(_suspects(rows.labels, columns, shared), key=lambda each: -round(each.z, 6))
    tried: list[np.ndarray] = []
    for suspect in suspects[: 10 * MOST_TRIED]:
        if len(tried) == MOST_TRIED or any(np.array_equal(suspect.bunches, b) for b in tried):
            continue
        bunches = suspect.bunches.max() + 1
        is_an_id = bunches >= LEAST_IDS and suspect.likeness > ALIKE
        is_an_id = is_an_id and _is_given_away(vocabulary, suspect, rows.ids)
        if not is_an_id and _covers_the_table(vocabulary, suspect.column, rows.ids):
            continue  # such a column predicts the label, and will for new rows too
        if bunches < LEAST_IDS and suspect.column not in vocabulary.columns:
            continue  # more likely it was left out for being derived from the label
        tried.append(suspect.bunches)
        taken = _whole_bunches(suspect.bunches)
        layouts = Layout(), Layout(suspect.bunches[taken])
        by_row, by_bunch = (_cross_validated(methods, rows.take(taken), each) for each in layouts)
        if not (by_row and by_bunch):
            continue
        flattered, honest = by_row.estimate(metric.key), by_bunch.estimate(metric.key)
        fall = metric.sign * (flattered.value - honest.value)
        if (
            metric.key == "auc" and is_an_id and suspect.likeness > 2 * ALIKE
        ):  # a dozen may pass by luck
            fall = max(fall, (flattered.low - honest.low) / 3)
        if fall > NOTABLE[metric.key] * (1 if metric.key == "auc" else flattered.value):
            return Bunches(
                suspect.column,
                f"In a trial on {len(taken):,} labels, {metric.title} was {flattered} with a split "
                f"by rows, but {honest} with each value held out whole.",
            )
    return None


def _suspects(
    labels: np.ndarray, columns: Mapping[str, np.ndarray], shared: Mapping[str, float]
) -> Iterator[_Suspect]:
    for column, cells in columns.items():
        _, firsts, numbers = np.unique(cells, return_index=True, return_inverse=True)
        bunches = firsts.argsort().argsort()[numbers]  # so that equal bunches get equal numbers
        is_bunched = len(firsts) >= LEAST_BUNCHES and shared[column] >= LEAST_SHARED
        if (
            is_bunched
            and (own := _Suspect(column, bunches, *_label_clustering(bunches, labels))).z > LEAST_Z
        ):
            yield own


def _cross_validated(methods: Methods, rows: Examples, layout: Layout) -> Scored | None:
    trials = Trials.folds(rows, layout, len(rows.labels), methods.seed)
    return methods.scored("pretrained", trials) if trials.each else None
