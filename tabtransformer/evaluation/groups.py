"""Finding a column that groups the labeled rows, so that a split by rows flatters a model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tabtransformer.backbone.ids import UNSEEN
from tabtransformer.data.names import match
from tabtransformer.data.values import ValueType
from tabtransformer.evaluation.comparison import Methods, Trials
from tabtransformer.evaluation.metrics import TrialPredictions, metrics_of
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads.gp.basis import trends_of
from tabtransformer.labels.labeled_table import LabeledTable
from tabtransformer.labels.records import OWN_COLUMNS
from tabtransformer.labels.splits import BY_ROW, Fold, SplitBy
from tabtransformer.labels.target import Examples

SCREENED_ROWS, FITTED_ROWS = 2000, 400
LEAST_GROUPS, LEAST_IDS, LEAST_SHARED = 5, 8, 0.2
LEAST_Z, ALIKE = 3.0, 0.3
MOST_TRIED = 3
NOTABLE = {"auc": 0.05, "rmse": 0.1}  # the latter as a share of the error


@dataclass(frozen=True)
class _Suspect:
    column: str
    groups: np.ndarray  # each row's
    z: float
    likeness: float  # the correlation of two labels of one group


@dataclass(frozen=True)
class HiddenGroup:
    """A column that groups the labeled rows, though the user did not name it in `data.group`."""

    column: str
    note: str  # for the user


def hidden_group_of(
    methods: Methods, table: LabeledTable, split_by: SplitBy, skipped: Sequence[str]
) -> HiddenGroup | None:
    """Search a sample of the labeled rows, in all columns but the label and the `skipped` ones."""
    at = np.random.RandomState(methods.seed).permutation(len(table))[:SCREENED_ROWS]
    rows = table.take(at)
    known = match([rows.label, *OWN_COLUMNS, *skipped], rows.columns).values()
    names = [n for n, own in rows.columns.items() if ValueType.NESTED not in own.value_types]
    # A round's copies of summaries are no cells of its rows.
    related = tuple(
        f"{name}." for name in getattr(methods.backbone.vocabulary.relations, "tables", ())
    )
    names = [name for name in names if name not in known and not name.startswith(related)]
    cells = dict(zip(names, rows.group_texts(names), strict=True))
    # The likelier ids first: those that hold no fractions.
    ordered = sorted(cells, key=lambda name: cells[name].str.contains(r"\.\d").any())
    columns = {name: cells[name].fill_null("").to_numpy() for name in ordered}
    examples = rows.encode(methods.backbone.vocabulary)
    return find_hidden_group(methods, examples, columns, split_by.take(at))


def find_hidden_group(
    methods: Methods, rows: Examples, columns: Mapping[str, np.ndarray], split_by: SplitBy = BY_ROW
) -> HiddenGroup | None:
    """Return a column for which the score falls once each of its values is held out whole.

    Args:
        rows: Labeled rows, in random order.
        columns: Their cells as text, also in columns that are no feature. The likelier ids first.
        split_by: Their groups and times, by which they are split already.
    """
    folds = [] if split_by.is_by_row else split_by.folds(rows.labels, methods.seed)
    vocabulary, metric = methods.backbone.vocabulary, metrics_of(methods.target.task)[0]
    suspects = sorted(_suspects(rows.labels, columns, folds), key=lambda each: -round(each.z, 6))
    tried: list[np.ndarray] = []
    for suspect in suspects[: 10 * MOST_TRIED]:
        if len(tried) == MOST_TRIED or any(np.array_equal(suspect.groups, b) for b in tried):
            continue
        count = suspect.groups.max() + 1
        is_an_id = count >= LEAST_IDS and suspect.likeness > ALIKE
        is_an_id = is_an_id and _is_given_away(vocabulary, suspect, rows.ids)
        if not is_an_id and _covers_the_table(vocabulary, suspect.column, rows.ids):
            continue  # such a column predicts the label, and will for new rows too
        if count < LEAST_IDS and suspect.column not in vocabulary.columns:
            continue  # more likely it was left out for being derived from the label
        tried.append(suspect.groups)
        taken = _whole_groups(suspect.groups)
        known = SplitBy(split_by.take(taken).groups)  # or what these explain would be blamed on it
        ways = known, known.with_groups(suspect.groups[taken])
        by_row, by_group = (_cross_validated(methods, rows.take(taken), each) for each in ways)
        if not (by_row and by_group):
            continue
        flattered, honest = by_row.estimate(metric.key), by_group.estimate(metric.key)
        fall = metric.sign * (flattered.value - honest.value)
        if metric.key == "auc" and is_an_id and suspect.likeness > 2 * ALIKE:
            # With a dozen groups, the held-out score may be high by luck.
            fall = max(fall, (flattered.low - honest.low) / 3)
        if fall > NOTABLE[metric.key] * (1 if metric.key == "auc" else flattered.value):
            return HiddenGroup(
                suspect.column,
                f"The labeled rows come in groups by {suspect.column!r}, so the scores are those "
                "on values of it that the model was not fitted on. In a trial on "
                f"{len(taken):,} labels, {metric.title} was {flattered} with a split by rows, but "
                f"{honest} with each value held out whole. If new rows will have the same values, "
                "set report.find_groups: false.",
            )
    return None


def _suspects(
    labels: np.ndarray, columns: Mapping[str, np.ndarray], folds: list[Fold]
) -> Iterator[_Suspect]:
    """Yield the columns whose values cross the splits, and go with alike labels."""
    for column, cells in columns.items():
        shared = _shared(cells, folds)
        _, firsts, numbers = np.unique(cells, return_index=True, return_inverse=True)
        groups = firsts.argsort().argsort()[numbers]  # so that equal groups get equal numbers
        if len(firsts) >= LEAST_GROUPS and shared >= LEAST_SHARED:
            suspect = _Suspect(column, groups, *_label_clustering(groups, labels))
            if suspect.z > LEAST_Z:
                yield suspect


def _cross_validated(
    methods: Methods, rows: Examples, split_by: SplitBy
) -> TrialPredictions | None:
    trials = Trials.folds(rows, split_by, len(rows.labels), methods.seed)
    return methods.scored("pretrained", trials) if trials.each else None


def _shared(cells: np.ndarray, folds: list[Fold]) -> float:
    """Return the share of rows whose value lies on the other side of a split too."""
    _, numbers, counts = np.unique(cells, return_inverse=True, return_counts=True)
    each = [np.isin(numbers[held], numbers[kept]).mean() for kept, held in folds]
    return float(min([(counts[numbers] > 1).mean(), *each]))


def _label_clustering(groups: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return how much more alike two labels of one group are than any two: as z, and as r."""
    if labels.dtype.kind == "f":
        values = labels.argsort().argsort().astype(float)
    else:
        values = (labels == np.bincount(labels).argmax()).astype(float)
    values = (values - values.mean()) / (values.std() or 1)
    sizes = np.bincount(groups)
    products = (np.bincount(groups, values) ** 2 - np.bincount(groups, values**2)) / sizes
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
    """Say whether the other columns reveal a row's group: its nearest row is mostly in it too."""
    rows = _whole_groups(suspect.groups)
    distances = np.diag(np.full(len(rows), np.inf))
    for feature, cells in zip(vocabulary.features, ids[rows].T, strict=True):
        if feature.column != suspect.column:
            scores = trends[0][cells] if (trends := trends_of(feature)) else cells
            distances += np.abs(scores[:, None] - scores).clip(max=1)
    own = suspect.groups[rows]
    by_chance = np.square(np.bincount(own) / len(own)).sum()
    return bool((own[distances.argmin(axis=1)] == own).mean() > (1 + by_chance) / 2)


def _whole_groups(groups: np.ndarray) -> np.ndarray:
    """Return a sample that is quick to fit on, with several rows of each group in it."""
    most = max(5, FITTED_ROWS // (groups.max() + 1))
    order = groups.argsort(kind="stable")
    turns = np.arange(len(order)) - groups[order].searchsorted(groups[order])
    return np.sort(order[turns < most][:FITTED_ROWS])
