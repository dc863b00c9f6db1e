"""What `predict` and `evaluate` notice of the rows that pass: drift, and unseen values."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tabtransformer.table.readers.base import File
from tabtransformer.table.readers.csv.dialect import setting
from tabtransformer.table.values import Columns
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.table.vocabulary.drift import EMPTY, Unseen, count_ids, differences, indented


@dataclass(frozen=True)
class Sighting:
    """Of one batch of one file. It travels from Ray's tasks."""

    file: File
    unseen: Unseen
    places: np.ndarray  # where `count_ids` is not 0
    counts: np.ndarray

    @classmethod
    def of(cls, vocabulary: Vocabulary, file: File, batch: Columns, ids: np.ndarray) -> "Sighting":
        unseen, counts = Unseen(), count_ids(vocabulary, ids)
        unseen.note(vocabulary, batch, ids)
        return cls(file, unseen, places := np.flatnonzero(counts), counts[places])


class Watch:
    """Takes sightings in the order of the files. It keeps counts of all rows and of one file's."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.unseen = vocabulary, Unseen()
        self._all = count_ids(vocabulary, np.zeros((0, len(vocabulary.features)), np.int32))
        self._own, self._files = self._all.copy(), 0
        self._file: File | None = None
        self._in_files: dict[str, list[tuple[str, str]]] = defaultdict(list)

    def add(self, seen: Sighting) -> None:
        if self._file != seen.file:
            self._close_file()
            self._file = seen.file
        self._own[seen.places] += seen.counts
        self.unseen.add(seen.unseen)

    def _close_file(self) -> None:
        if self._file is None:
            return
        for name, how in differences(self.vocabulary, self._own, self.unseen, True).items():
            if name not in dict(self._file.partition):
                self._in_files[name].append((self._file.uri, how))
        self._all += self._own
        self._own[:], self._files, self._file = 0, self._files + 1, None

    def warnings(self, source: str) -> Iterator[str]:
        self._close_file()
        found = differences(self.vocabulary, self._all, self.unseen, are_new=True)
        # Where most files differ in a column and the whole does not, they are sorted by it.
        counts = (len(each) for name, each in self._in_files.items() if name not in found)
        are_sorted = max(counts, default=0) > self._files / 2
        for name, each in self._in_files.items():
            each = [(uri, how) for uri, how in each if not are_sorted or EMPTY in how]
            if each and len(each) < self._files:
                (uri, how), others = each[0], len(each) - 1
                found[name] = f"{how}, in {uri}" + f" and {others:,} more files" * bool(others)
        if found:
            yield (
                f"The rows of {source} have drifted from those that the model knows, so its scores "
                f"may be off. Check these columns' units and codes:{indented(found.values())}"
            )
        for name, mark in self.unseen.marks.items():
            yield (
                f"{name!r} holds {mark}, which meant missing in training. Make it null, or for "
                f"text give {setting('null_values', mark)}."
            )
