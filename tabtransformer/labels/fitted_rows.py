"""What a model remembers of the rows that it was fitted on, so that it is never scored on them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import torch
from scipy.stats import poisson
from torch import Tensor

from tabtransformer.backbone.ids import row_hashes
from tabtransformer.features.vocabulary import Vocabulary

COMMON = 5  # so many rows alike may be a kind of row that the table often has
FALSE_ALARMS = 0.001  # even if the number that chance gives was estimated a third too low
FINE_LEVELS, STEPS, MOST_MOVED = 50, 5, 50_000


def text_hashes(texts: Iterable[str | None]) -> np.ndarray:
    """Return a number for each text, and 0 for None."""
    digests = (
        hashlib.blake2b(t.encode(), digest_size=8).digest() if t else bytes(8) for t in texts
    )
    return np.frombuffer(b"".join(digests), "<i8").copy()


def _no_hashes() -> np.ndarray:
    return np.zeros(0, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class FittedRows:
    """The arrays have an entry per row, or none. A hash is 0 where a row has no such value."""

    contents: np.ndarray = field(default_factory=_no_hashes)  # of its ids
    chances: np.ndarray = field(default_factory=_no_hashes)  # that another row has those ids
    label_ids: np.ndarray = field(default_factory=_no_hashes)
    keys: np.ndarray = field(default_factory=_no_hashes)
    groups: np.ndarray = field(default_factory=_no_hashes)
    bunches: np.ndarray = field(default_factory=_no_hashes)
    key: tuple[str, ...] = ()
    group: tuple[str, ...] = ()
    bunched_in: str | None = None  # a group that was found, and not named
    time: str | None = None
    latest: float | None = None  # of the rows' times

    @classmethod
    def of(cls, vocabulary: Vocabulary, ids: np.ndarray) -> Self:
        chances = _shares(vocabulary, ids).prod(axis=0).astype(np.float32)
        return cls(row_hashes(ids).view(np.int64), chances)

    def repeated_in(self, vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
        """Say of each row whether it is one of these, going by its features alone.

        Different rows can be alike too. That is assumed of a common kind of row, and of all if
        chance explains their number.
        """
        contents = row_hashes(ids).view(np.int64)
        if len(contents) and np.array_equal(np.sort(contents), np.sort(self.contents)):
            return np.ones(len(ids), dtype=bool)
        at = np.flatnonzero(np.isin(contents, self.contents))
        distinct, counts = np.unique(np.append(contents[at], self.contents), return_counts=True)
        alike, rows = counts[distinct.searchsorted(contents[at])], len(ids) + len(self.contents)
        at_most = 3 * rows * _shares(vocabulary, ids[at]).min(axis=0)  # by its rarest cell
        is_common = (alike >= COMMON) & (alike - 1 <= at_most)
        others = ~np.isin(self.contents, contents[at[is_common]])
        by_chance = len(ids) * float(self.chances[others].sum())  # if columns are independent
        if not is_common.all():
            by_chance = max(by_chance, _near_misses(vocabulary, ids, self.contents[others]))
        is_repeated = np.zeros(len(ids), dtype=bool)
        is_repeated[at[~is_common]] = (~is_common).sum() > poisson.isf(
            FALSE_ALARMS, 1.5 * by_chance + 1e-12
        )
        return is_repeated

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return its entry of a manifest, and its tensors."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        tensors = {n: torch.tensor(a) for n, a in own.items() if isinstance(a, np.ndarray)}
        return {name: value for name, value in own.items() if name not in tensors}, tensors

    @classmethod
    def from_stored(cls, entry: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        own: dict[str, Any] = {n: tuple(v) if isinstance(v, list) else v for n, v in entry.items()}
        own.update({name: tensor.numpy() for name, tensor in tensors.items()})
        return cls(**own)


def _near_misses(vocabulary: Vocabulary, ids: np.ndarray, contents: np.ndarray) -> float:
    """Count the rows that would be among `contents` if their finest number were a little off.

    Chance gives as many of those as of exact matches, however the columns go together.
    """
    levels = [
        len(each.id_counts) * bool(each.trends() and each.column not in vocabulary.unused)
        for each in vocabulary.features
    ]
    if max(levels) < FINE_LEVELS:
        return 0.0
    moved, finest, counts = ids[:: 1 + len(ids) // MOST_MOVED].copy(), np.argmax(levels), []
    cells = moved[:, finest].copy()
    for step in (*range(-STEPS, 0), *range(1, STEPS + 1)):
        moved[:, finest] = cells + step
        counts.append(np.isin(row_hashes(moved).view(np.int64), contents).mean())
    return len(ids) * float(np.mean(counts))


def _shares(vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
    """Return (features, rows): the share of the unlabeled rows that has each cell's id."""
    shares = np.ones(ids.T.shape, dtype=np.float32)
    for place, feature in enumerate(vocabulary.features):
        if feature.column not in vocabulary.unused:
            counts = feature.id_counts
            shares[place] = (counts[ids[:, place]] + 1) / (counts.sum() + 1)
    return shares
