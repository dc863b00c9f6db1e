"""Telling which rows of a table a backbone has met: by their shards, or else by their ids."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from tabtransformer.backbone.ids import FIRST_VALUE, row_hashes
from tabtransformer.data.schema import Piece, Shard, Table
from tabtransformer.features.encoding import piece_ids
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.datetime import Datetime
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.pretrain.shuffle import MOST_CELLS_HERE, Map
from tabtransformer.pipeline.related import links_of
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.seen import Seen
from tabtransformer.storage import formats

MOST_HASHES = 1 << 18  # that a backbone stores, in 1 MB


def state_of(pipeline: Pipeline, table: Table | None, related: Mapping[str, Table]) -> Seen:
    """Return all of a `Seen` that needs no row to be read."""
    data = pipeline.data
    features = data.label, sorted(data.left_out), data.roles, pipeline.vocabulary.text_model
    network = pipeline.recipe, asdict(pipeline.model), pipeline.pretrain.objective
    links = {name: [dict(own.by), own.time, own.of] for name, own in links_of(data).items()}
    return Seen(
        rows=table.rows if table else 0,
        shards=[_entry(shard) for shard in table.shards] if table else [],
        events={name: (own.fingerprint, own.rows) for name, own in related.items()},
        as_of=data.as_of if data.is_timed else None,
        settings=formats.digest(features, network, links),
    )


def _entry(shard: Shard) -> list[str]:
    name, partition, *_ = shard.fingerprint
    state = shard.fingerprint, shard.reader.settings()
    return [formats.digest(name, partition), formats.digest(state)]


def hashes_of(batches: Iterable[np.ndarray]) -> np.ndarray:
    """Return a hash of each row of some batches of ids."""
    return np.concatenate([(row_hashes(ids) >> 32).astype(np.int32) for ids in batches])


def seen_by(backbone: Backbone, table: Table | None) -> Seen:
    """Return what a backbone stores of its rows.

    Releases 0.1 and 0.2 stored one fingerprint for all shards. It still finds them if they are the
    first or the oldest of this table.
    """
    if backbone.seen:
        return backbone.seen
    rows = int(backbone.lineage.get("data_rows", backbone.vocabulary.rows))
    sizes: Counter[str] = Counter()
    for piece in table.row_groups if table else ():
        sizes[piece.shard.file.uri] += piece.rows
    files = table.files if table else []
    for order in (files, sorted(files, key=lambda file: file.mtime_ns or 0)):
        totals = accumulate(sizes[file.uri] for file in order)
        first = {file.uri for file, total in zip(order, totals, strict=True) if total <= rows}
        shards = [shard for shard in table.shards if shard.file.uri in first] if table else []
        found = table and replace(table, shards=shards).fingerprint
        if found == backbone.lineage.get("data_fingerprint"):
            return Seen(rows, [_entry(shard) for shard in shards])
    return Seen(rows, [])


class _Stock:
    """Some hashes, each of which can be taken as often as it occurs."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.hashes, self.left = np.unique(hashes, return_counts=True)

    def take(self, hashes: np.ndarray) -> np.ndarray:
        """Take these, in order, and return a mask of those that were still there."""
        is_taken = np.zeros(len(hashes), bool)
        rows = np.flatnonzero(np.isin(hashes, self.hashes))
        rows = rows[hashes[rows].argsort(kind="stable")]
        places = self.hashes.searchsorted(hashes[rows])
        is_left = np.arange(len(rows)) - places.searchsorted(places) < self.left[places]
        np.subtract.at(self.left, places[is_left], 1)
        is_taken[rows[is_left]] = True
        return is_taken


def has_same_rows(backbone: Backbone, seen: Seen, table: Table) -> bool:
    """Say whether a table holds the rows that a backbone has seen, in whatever files and order.

    Of a large table, it compares the number of rows and the stored sample. With no hashes, it
    compares how often each id occurs.
    """
    if table.rows != seen.rows:
        return False
    vocabulary, stock = backbone.vocabulary.for_pretraining(), _Stock(seen.hashes)
    exact = [] if len(seen.hashes) else [Categorical, Numeric, Datetime]
    features = enumerate(vocabulary.features)
    left = {at: own.id_counts.copy() for at, own in features if type(own) in exact}
    for ids in piece_ids(table.row_groups, vocabulary):
        stock.take(hashes_of([ids]))
        for at, counts in left.items():
            counts -= np.bincount(ids[:, at], minlength=len(counts))
    is_known = bool(len(seen.hashes) or left)
    return is_known and not (stock.left.any() or any(own.any() for own in left.values()))


def has_unseen_rows(backbone: Backbone, table: Table) -> bool:
    """Say whether a table has a row that a backbone's had not. In a large one, any change does."""
    seen = seen_by(backbone, table)
    if table.rows > seen.rows or not seen.is_complete:
        return not has_same_rows(backbone, seen, table)
    stock = _Stock(seen.hashes)
    batches = piece_ids(table.row_groups, backbone.vocabulary.for_pretraining())
    return not all(stock.take(hashes_of([ids])).all() for ids in batches)


@dataclass(frozen=True)
class RowSet:
    """Some of a table's rows, which are numbered through the whole table, as rising runs."""

    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of_mask(cls, mask: np.ndarray, first: int) -> Self:
        edges = first + np.flatnonzero(np.diff(mask, prepend=False, append=False))
        return cls(edges[::2], edges[1::2])

    @classmethod
    def joined(cls, parts: Sequence["RowSet"]) -> Self:
        ends = ([own.starts for own in parts], [own.stops for own in parts])
        return cls(*(np.sort(np.concatenate([np.zeros(0, int), *own])) for own in ends))

    def __len__(self) -> int:
        return int((self.stops - self.starts).sum())

    def others(self, table_rows: int) -> Self:
        return type(self)(np.r_[0, self.stops], np.r_[self.starts, table_rows])

    def drawn(self, count: int, random: np.random.RandomState) -> np.ndarray:
        """Return so many of the rows, one from each of as many equal parts; at most all."""
        if not (count := min(count, len(self))):
            return np.zeros(0, int)
        edges = np.arange(count + 1) * len(self) // count
        picked, ends = random.randint(edges[:-1], edges[1:]), (self.stops - self.starts).cumsum()
        runs = ends.searchsorted(picked, side="right")
        return self.stops[runs] - (ends[runs] - picked)


class NewRows(NamedTuple):
    """The rows of a table that are new to a backbone."""

    rows: RowSet
    held_out: np.ndarray | None = None  # the old rows that it held out, if they are known


def find_new_rows(
    backbone: Backbone, now: Seen, table: Table, grown: Vocabulary, on_ray: Map
) -> NewRows:
    """Return the rows that a backbone has not seen. `now` is the table's state.

    If shards were only added, their rows are the new ones. Otherwise hashes tell, and where the
    backbone lacks those, the rows in a number's new ranges do. Failing that too, all rows of the
    changed shards count as new.
    """
    seen = seen_by(backbone, table)
    known = _known_files(seen, now, table)
    firsts = accumulate((piece.rows for piece in table.row_groups), initial=0)
    groups = list(zip(firsts, table.row_groups, strict=False))
    old = [(first, piece) for first, piece in groups if piece.shard.file.uri in known]
    changed = [(first, piece) for first, piece in groups if piece.shard.file.uri not in known]
    starts, sizes = np.array([(at, piece.rows) for at, piece in changed], int).reshape(-1, 2).T
    new = RowSet(starts, starts + sizes)
    was_only_added = table.rows - len(new) == seen.rows

    if seen.is_complete:
        stock, kept, parts, held_out = _Stock(seen.hashes), _Stock(seen.held_out), [], []
        read = old if was_only_added else old + changed
        for first, ids in _numbered(read, backbone.vocabulary.for_pretraining()):
            is_old = stock.take(hashes := hashes_of([ids]))
            parts.append(RowSet.of_mask(~is_old, first))
            held_out.append(first + np.flatnonzero(is_old)[kept.take(hashes[is_old])])
        return NewRows(new if was_only_added else RowSet.joined(parts), np.concatenate(held_out))
    if was_only_added or not (is_new := _new_levels(backbone.vocabulary, grown)):
        return NewRows(new)
    few = replace(grown, features=[each for each in grown.features if each.name in is_new])
    tasks = on_ray if len(new) * len(is_new) > MOST_CELLS_HERE else map
    found = RowSet.joined(list(tasks(partial(_in_new_levels, few, is_new), changed)))
    return NewRows(found if len(found) > max(table.rows - seen.rows, 0) / 2 else new)


def _known_files(seen: Seen, now: Seen, table: Table) -> set[str]:
    """Return the URIs of a table's shards that are as they were."""
    is_comparable = (seen.events, seen.as_of) == (now.events, now.as_of)
    unmatched = Counter(state for _, state in seen.shards if is_comparable)
    known = set()
    for shard, (_, state) in zip(table.shards, now.shards, strict=True):
        if unmatched[state] > 0:
            unmatched[state] -= 1
            known.add(shard.file.uri)
    return known


def added_files(backbone: Backbone, now: Seen, table: Table) -> set[str]:
    """Return the URIs of the shards that came after a backbone, if none has changed or gone."""
    known = _known_files(seen := seen_by(backbone, table), now, table)
    old_rows = sum(piece.rows for piece in table.row_groups if piece.shard.file.uri in known)
    return {file.uri for file in table.files} - known if old_rows == seen.rows else set()


def _numbered(
    groups: Iterable[tuple[int, Piece]], vocabulary: Vocabulary
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield batches of ids, each with the number of its first row."""
    for first, piece in groups:
        for ids in piece_ids([piece], vocabulary):
            yield first, ids
            first += len(ids)


def _new_levels(earlier: Vocabulary, grown: Vocabulary) -> dict[str, np.ndarray]:
    """Return, for each number that has new levels, a mask of their ids."""
    before, masks = dict(zip(earlier.names, earlier.features, strict=True)), {}
    for feature in grown.features:
        old = before.get(feature.name)
        if isinstance(feature, Numeric) and isinstance(old, Numeric) and feature.cuts != old.cuts:
            is_new = np.arange(len(feature.id_counts)) >= FIRST_VALUE
            is_new[Numeric.encode(feature, old.typical_values)] = False
            masks[feature.name] = is_new
    return masks


def _in_new_levels(
    vocabulary: Vocabulary, is_new: Mapping[str, np.ndarray], group: tuple[int, Piece]
) -> RowSet:
    parts = []
    for first, ids in _numbered([group], vocabulary):
        masks = [is_new[name][own] for name, own in zip(vocabulary.names, ids.T, strict=True)]
        parts.append(RowSet.of_mask(np.any(masks, axis=0), first))
    return RowSet.joined(parts)
