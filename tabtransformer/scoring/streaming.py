"""Scoring a table batch by batch, and watching its rows for drift."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tabtransformer.data.dialect import setting
from tabtransformer.data.readers.base import File
from tabtransformer.data.values import Columns
from tabtransformer.features.drift import FileDrift, Unseen, count_ids, far_cells, indented
from tabtransformer.features.vocabulary import Vocabulary


@dataclass(frozen=True)
class BatchCounts:
    """Of one batch of one file. It travels from Ray's tasks."""

    file: File
    unseen: Unseen
    places: np.ndarray  # where `count_ids` is not 0
    counts: np.ndarray
    far: dict[str, tuple[int, str]]  # per column, how many cells are, and one of them in words

    @classmethod
    def of(cls, vocabulary: Vocabulary, file: File, batch: Columns, ids: np.ndarray) -> Self:
        unseen, counts = Unseen(), count_ids(vocabulary, ids)
        unseen.note(vocabulary, batch, ids)
        far = {
            each.known.feature.name: (len(each.rows), each.known.describe(each.example))
            for each in far_cells(vocabulary, batch)
        }
        return cls(file, unseen, places := np.flatnonzero(counts), counts[places], far)


class DriftWatch:
    """Takes sightings in the order of the files. It keeps counts of all rows and of one file's."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.unseen = vocabulary, Unseen()
        self._drift = FileDrift(vocabulary)
        self._file: File | None = None
        self._own = np.zeros_like(self._drift.counts)
        self._far: Counter[str] = Counter()
        self._far_examples: dict[str, str] = {}

    def add(self, seen: BatchCounts) -> None:
        if self._file != seen.file:
            self._close_file()
            self._file = seen.file
        self._own[seen.places] += seen.counts
        self.unseen.add(seen.unseen)
        for name, (count, example) in seen.far.items():
            self._far[name] += count
            self._far_examples.setdefault(name, example)

    def _close_file(self) -> None:
        if self._file is not None:
            self._drift.add(self._file.uri, self._own, self.unseen, dict(self._file.partition))
            self._own[:], self._file = 0, None

    def warnings(self, source: str) -> Iterator[str]:
        self._close_file()
        if found := self._drift.differences(self.unseen):
            yield (
                f"The rows of {source} have drifted from those that the model knows, so its scores "
                f"may be off. Check these columns' units and codes:{indented(found.values())}"
            )
        if self._far:
            lines = (
                f"{n}: {count:,}, {self._far_examples[n]}" for n, count in self._far.most_common()
            )
            yield (
                "Cells far outside the known range, which count as its nearer end. If one means "
                "missing, make it null. If they are new, as later dates are, pretrain and "
                f"fine-tune again:{indented(lines)}"
            )
        for name, mark in self.unseen.marks.items():
            yield (
                f"{name!r} holds {mark}, which meant missing in training. Make it null, or for "
                f"text give {setting('null_values', mark)}."
            )
