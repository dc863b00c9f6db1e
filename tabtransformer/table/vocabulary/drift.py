"""How rows differ from those that a vocabulary was counted on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tabtransformer.ids import MISSING, UNSEEN
from tabtransformer.table.values import Columns, as_series, as_text
from tabtransformer.table.vocabulary.vocabulary import Vocabulary

NOTABLE_DISTANCE = 0.2  # the share of rows that would have to move, beyond what chance gives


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


def differences(vocabulary: Vocabulary, ids: np.ndarray, unseen: Unseen) -> Iterator[str]:
    """Describe each column in which these rows are spread much unlike the vocabulary's."""
    read = set(vocabulary.columns)
    for feature, column in zip(vocabulary.features, ids.T, strict=True):
        counts = feature.id_counts
        if feature.name not in read or not _is_shifted(counts, feature.drift_bins(), column):
            continue
        expected = counts / counts.sum()
        observed = np.bincount(column, minlength=len(counts)) / len(column)
        if np.abs(observed - expected).argmax() == MISSING:
            how = f"is missing in {observed[MISSING]:.0%} of them, against {expected[MISSING]:.0%}"
        else:
            how = feature.describe_shift(expected, observed, unseen.examples.get(feature.name))
        yield f"{feature.heading!r} {how}"


def _is_shifted(counts: np.ndarray, bins: np.ndarray, column: np.ndarray) -> bool:
    theirs = np.bincount(bins, counts / counts.sum())
    ours = np.bincount(bins[column], minlength=len(theirs)) / len(column)
    by_chance = np.sqrt(theirs * (1 - theirs) / len(column)).sum() / 2
    return bool(np.abs(ours - theirs).sum() / 2 > NOTABLE_DISTANCE + by_chance)
