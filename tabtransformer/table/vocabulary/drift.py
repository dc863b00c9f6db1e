"""How rows differ from those that a vocabulary was counted on."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tabtransformer.ids import MISSING, UNSEEN
from tabtransformer.table.columns.base import DRIFT_BINS, Feature
from tabtransformer.table.values import Columns, as_series, as_text
from tabtransformer.table.vocabulary.vocabulary import Vocabulary

NOTABLE_DISTANCE = 0.12  # the share of rows that would have to move, beyond what chance gives
LEAST_EMPTY_ROWS = 10
MOST_NAMED = 8
EMPTY = "so it has gone empty"


@dataclass
class Unseen:
    """Per column, the cells with a rare or unseen category, and one such value."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)  # values that meant missing in training

    def note(self, vocabulary: Vocabulary, columns: Columns, ids: np.ndarray) -> None:
        counts = vocabulary.count_unseen(ids)
        self.counts += counts
        self.marks |= vocabulary.marks_in(columns)
        for name in counts.keys() - self.examples.keys():
            row = int((ids[:, vocabulary.names.index(name)] == UNSEEN).argmax())
            self.examples[name] = as_text(as_series(columns[name][row : row + 1]), name).item()

    def add(self, later: "Unseen") -> None:
        self.counts += later.counts
        self.marks |= later.marks
        self.examples = later.examples | self.examples

    def lines(self, vocabulary: Vocabulary) -> Iterator[str]:
        features = {feature.name: feature for feature in vocabulary.features}
        for name, count in self.counts.most_common():
            yield f"{name}: {count:,}, {features[name].describe_unseen(self.examples[name])}"


def _starts(vocabulary: Vocabulary) -> np.ndarray:
    return np.cumsum([0, *(len(feature.id_counts) for feature in vocabulary.features)])


def count_ids(vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
    """Return how many rows hold each id, for all features end to end."""
    starts = _starts(vocabulary)
    return np.bincount((ids + starts[:-1]).ravel(), minlength=starts[-1])


def differences(
    vocabulary: Vocabulary, counts: np.ndarray, unseen: Unseen, are_new: bool = False
) -> dict[str, str]:
    """Describe each column in which the counted rows are spread much unlike the vocabulary's.

    Rows that `are_new` have later times as a matter of course.
    """
    read, found = set(vocabulary.columns), {}
    each = np.split(counts, _starts(vocabulary)[1:-1])
    for feature, own in zip(vocabulary.features, each, strict=True):
        if feature.name not in read or not (rows := own.sum()):
            continue
        expected, observed = feature.id_counts / feature.id_counts.sum(), own / rows
        blanks = f"is missing in {observed[MISSING]:.0%} of them, against {expected[MISSING]:.0%}"
        if own[MISSING] == rows >= LEAST_EMPTY_ROWS and expected[MISSING] ** rows < 1e-4:
            how = f"{blanks}, {EMPTY}"
        elif not _is_shifted(feature, own, only_blanks=are_new and feature.is_time):
            continue
        elif _blanks_decide(feature, expected, observed) or (are_new and feature.is_time):
            how = blanks
        else:
            how = feature.describe_shift(expected, observed, unseen.examples.get(feature.name))
        found[feature.name] = f"{feature.heading!r} {how}"
    return found


def indented(lines: Iterable[str]) -> str:
    """Return a few lines to follow a colon."""
    lines = list(lines)
    if len(lines) > MOST_NAMED:
        lines[MOST_NAMED:] = [f"and {len(lines) - MOST_NAMED} more"]
    return "".join(f"\n  {line}" for line in lines)


def _blanks_decide(feature: Feature, expected: np.ndarray, observed: np.ndarray) -> bool:
    return bool(np.abs(np.bincount(feature.drift_bins(), observed - expected)).argmax() == MISSING)


def _is_shifted(feature: Feature, own: np.ndarray, only_blanks: bool) -> bool:
    counts, bins = feature.id_counts, feature.drift_bins()
    if only_blanks:
        return _are_far_apart(counts, own, bins > MISSING)
    if _are_far_apart(counts, own, bins):
        return True
    # A column that is mostly zero or blank shows a new unit only in its other values.
    is_other = np.arange(len(counts)) != counts.argmax()
    counts, own = counts * is_other, own * is_other
    if not (feature.trends() and min(own.sum(), counts.sum())):
        return False
    bins = (counts.cumsum() - counts) * DRIFT_BINS // counts.sum()
    return bins.max() > 0 and _are_far_apart(counts, own, bins, 2 * NOTABLE_DISTANCE)


def _are_far_apart(
    counts: np.ndarray, own: np.ndarray, bins: np.ndarray, notable: float = NOTABLE_DISTANCE
) -> bool:
    theirs, ours = (np.bincount(bins, each / each.sum()) for each in (counts, own))
    deviations = np.sqrt(theirs * (1 - theirs).clip(min=0)).sum() / 2 + 0.8
    by_chance = deviations * np.sqrt(1 / own.sum() + 1 / counts.sum())
    return bool(np.abs(ours - theirs).sum() / 2 > notable + by_chance)
