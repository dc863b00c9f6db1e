"""Labels with the rows that they are about, wherever each of those lies."""

import logging
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import polars as pl

from tabtransformer.backbone.ids import UNSEEN
from tabtransformer.data.keys import (
    ABSENT,
    content_hashes,
    find_contents,
    find_keys,
    find_named,
    joined,
    keys_in,
    read_rows,
    text_parts,
)
from tabtransformer.data.names import lacking, match
from tabtransformer.data.schema import Column, Table
from tabtransformer.data.values import (
    WRITTEN,
    Columns,
    ValueType,
    as_numbers,
    as_series,
    as_text,
    lists_as_text,
    written_text,
)
from tabtransformer.data.writing import without_apostrophes
from tabtransformer.errors import UserError, listing
from tabtransformer.features.drift import Unseen, count_ids, differences, indented
from tabtransformer.features.encoding import batch_ids
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.cut_offs import Events, related_to, seconds
from tabtransformer.labels.records import CHOSEN_BY, FOLDER, OWN_COLUMNS, copy_rows
from tabtransformer.labels.rounds import Line
from tabtransformer.labels.target import Examples, Target
from tabtransformer.related import AS_OF

log = logging.getLogger(__name__)

MOST_LOST = 0.1  # of a class's rows. With more, those that are left would give a skewed model


@dataclass(frozen=True)
class Places:
    """Where each label, or its row, lies: in which of several tables, and in which row of it."""

    tables: list[Table]
    numbers: np.ndarray  # of its table
    rows: np.ndarray

    @classmethod
    def of(cls, table: Table, rows: np.ndarray) -> Self:
        return cls([table], np.zeros(len(rows), dtype=int), rows)

    @classmethod
    def joined(cls, each: Sequence[Self]) -> Self:
        tables = list({id(table): table for part in each for table in part.tables}.values())
        number_of = {id(table): number for number, table in enumerate(tables)}
        numbers = [np.array([number_of[id(t)] for t in p.tables], int)[p.numbers] for p in each]
        none = np.zeros(0, dtype=int)
        return cls(
            tables,
            np.concatenate([none, *numbers]),
            np.concatenate([none, *(p.rows for p in each)]),
        )

    def take(self, at: np.ndarray) -> Self:
        return type(self)(self.tables, self.numbers[at], self.rows[at])

    def by_table(self) -> Iterator[tuple[Table, np.ndarray]]:
        """Yield each table with the indices of the labels in it, ordered by their rows."""
        for number in np.unique(self.numbers).tolist():
            at = np.flatnonzero(self.numbers == number)
            yield self.tables[number], at[self.rows[at].argsort(kind="stable")]

    def are_in(self, test: Callable[[Table], bool]) -> np.ndarray:
        """Return a mask of the labels whose table passes a test."""
        return np.array([test(table) for table in self.tables], dtype=bool)[self.numbers]

    def describe(self, at: int) -> str:
        return self.tables[self.numbers[at]].describe_row(int(self.rows[at]))


@dataclass(frozen=True)
class Picks:
    """How `select` handed out each label's row. Other labels are of round 0, and have no id."""

    label_ids: np.ndarray
    rounds: np.ndarray
    orders: np.ndarray  # within the round
    is_random: np.ndarray
    row_names: np.ndarray
    was_drawn: np.ndarray  # at random, even if it is now trained on
    newest_by: np.ndarray  # the column by which its round took the newest rows, or None

    @classmethod
    def none(cls, count: int) -> Self:
        blank, zeros = np.full(count, None), np.zeros(count, dtype=int)
        return cls(blank, zeros, zeros, zeros > 0, blank, zeros > 0, blank)

    @classmethod
    def of(cls, lines: Sequence[Line]) -> Self:
        types = {"label_id": "O", "round": "i8", "order": "i8", "is_random": "?", "row_name": "O"}
        types |= {"was_drawn": "?", "newest_by": "O"}
        return cls(*(np.array([getattr(each, n) for each in lines], t) for n, t in types.items()))

    @classmethod
    def joined(cls, each: Sequence[Self]) -> Self:
        parts = [cls.none(0), *each]
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def take(self, at: np.ndarray) -> Self:
        return type(self)(*(getattr(self, each.name)[at] for each in fields(self)))

    @property
    def is_chosen(self) -> np.ndarray:
        return (self.rounds > 0) & ~self.is_random

    @property
    def newest_time(self) -> str | None:
        """The column by which any of these rows were taken as the newest."""
        return next(filter(None, self.newest_by), None)


def is_record(table: Table) -> bool:
    return posixpath.basename(posixpath.dirname(table.source)) == FOLDER


@dataclass(frozen=True)
class LabeledTable:
    """The labels of one source. Their features may lie in other files, and are read on demand."""

    source: str
    label: str
    answers: pl.Series  # as they were given; null for a row that was skipped
    lines: Places  # where each was given
    rows: Places  # where its features are: in the shards, in a round's record, or on its own line
    picks: Picks
    key: tuple[str, ...]
    shards: Callable[[], Table | None]  # they are scanned only if they are needed
    cut_offs: pl.Series  # null without `events`
    events: Events | None
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0))  # see `answered`
    _encoded: dict[str, tuple[np.ndarray, Unseen]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.answers)

    def take(self, at: np.ndarray) -> Self:
        return replace(
            self,
            answers=self.answers.gather(at),
            lines=self.lines.take(at),
            rows=self.rows.take(at),
            picks=self.picks.take(at),
            cut_offs=self.cut_offs.gather(at),
            labels=self.labels[at] if len(self.labels) else self.labels,
            _encoded={key: (ids[at], unseen) for key, (ids, unseen) in self._encoded.items()},
        )

    @property
    def is_answered(self) -> np.ndarray:
        return as_text(self.answers, self.label).is_not_null().to_numpy()

    def answered(self, target: Target) -> Self:
        """Return the rows that have a label, with their class numbers or values as `labels`."""
        has_label, labels = target.encode(self.answers, self.source)
        if skipped := len(self) - len(labels):
            log.warning("Left out %s rows of %s with no label.", f"{skipped:,}", self.source)
        return replace(self.take(np.flatnonzero(has_label)), labels=labels)

    @property
    def fingerprint(self) -> list[str]:
        """A value that changes whenever one of the files of labels does."""
        return [table.fingerprint for table in self.lines.tables]

    @property
    def features(self) -> dict[str, Column]:
        """The columns that its rows have, or may get from the shards."""
        tables = [table for table, _ in self.rows.by_table()]
        if any(map(is_record, tables)) and (shards := self.shards()):
            tables.append(shards)
        return _columns_of(tables)

    @property
    def columns(self) -> dict[str, Column]:
        """The columns that the rows had when they were labeled."""
        return _columns_of([t for own in (self.rows, self.lines) for t, _ in own.by_table()])

    def require(self, names: Sequence[str], wanted_as: str) -> None:
        names = [name for name in names if not (self.events and name == AS_OF)]
        if len(match(names, self.columns)) < len(set(names)):
            held = self.features | self.columns
            if absent := [name for name in names if name not in match(names, held)]:
                raise UserError(lacking(self.source, absent, held, wanted_as))

    def in_shards(self, by_cells: bool = True) -> np.ndarray:
        """Return each row's number in the shards as they are now; below 0 if it is not there."""
        found, shards = np.full(len(self), ABSENT), self.shards()
        if shards is None or not len(self):
            return found
        found = find_named(shards, pl.Series(self.picks.row_names.tolist(), dtype=pl.String))
        for table, at in self.rows.by_table():
            found[at] = self.rows.rows[at] if table is shards else found[at]
        if self.key and len(lost := np.flatnonzero(found < 0)):
            texts = text_parts(self.key, shards)
            if (keys := self.take(lost).keys(texts)).null_count() < len(keys):
                found[lost] = find_keys(shards, self.key, keys, texts)
        return self._by_cells(shards, found) if by_cells else found

    def _by_cells(self, shards: Table, found: np.ndarray) -> np.ndarray:
        """Find the rows not yet `found` in the shards, by their cells."""
        flat = [name for name in shards.flat_columns if name not in (self.label, *OWN_COLUMNS)]
        passes: dict[tuple[str, ...], list[tuple[np.ndarray, np.ndarray]]] = {}
        for table, at in self.rows.by_table():
            if len(at := at[found[at] < 0]) and (names := tuple(match(flat, table.columns))):
                batches = read_rows(table, names, self.rows.rows[at])
                hashes = np.concatenate([content_hashes(b, names, shards) for b in batches])
                passes.setdefault(names, []).append((at, hashes))
        for names, parts in passes.items():
            at, hashes = map(np.concatenate, zip(*parts, strict=True))
            found[at] = find_contents(shards, names, hashes, found[found >= 0])
        return found

    def _added(self, names: Sequence[str]) -> tuple[np.ndarray, dict[str, Any]]:
        """Fetch from the shards the columns that were added after a round was handed out.

        Returns a mask of the rows that need such a column but are no longer in the shards, and the
        fetched cells by column.
        """
        lacks = np.zeros(len(self), dtype=bool)
        for table, at in self.rows.by_table():
            lacks[at] = is_record(table) and len(match(names, table.columns)) < len(names)
        if not lacks.any() or (shards := self.shards()) is None:
            return lacks, {}
        rows = np.full(len(self), ABSENT)
        rows[lacks] = self.take(np.flatnonzero(lacks)).in_shards()
        spelled, is_found = match(names, shards.columns), rows >= 0
        if not (spelled and is_found.any()):
            return lacks, {}
        copied = copy_rows(shards, list(spelled.values()), rows[is_found])
        places = pl.Series(is_found.cumsum() - 1).set(pl.Series(~is_found), None).to_arrow()
        cells = {name: copied[name].take(places).combine_chunks() for name in copied.column_names}
        return lacks & ~is_found, cells | {name: cells[own] for name, own in spelled.items()}

    def batches(
        self, names: Sequence[str], added: dict[str, Any] | None = None
    ) -> Iterator[tuple[np.ndarray, Columns]]:
        """Yield some labels' indices with their rows' cells. A column they lack is null."""
        added = self._added(names)[1] if added is None else added
        for table, at in self.rows.by_table():
            gained = [n for n in added if not match([n.removeprefix(WRITTEN)], table.columns)]
            for batch in read_rows(table, names, self.rows.rows[at]):
                here, at = np.split(at, [len(batch[names[0]])])
                if CHOSEN_BY in table.columns:  # a round's own cells
                    batch = {name: without_apostrophes(as_series(c)) for name, c in batch.items()}
                yield here, {**batch, **{name: added[name].take(here) for name in gained}}

    def cells(self, names: Sequence[str], read: Callable[[Columns, str], Any]) -> list[pl.Series]:
        """Return these columns, from the rows or else from the labels' own files.

        `read` converts one column of a batch.
        """
        of_rows = match(names, _columns_of([table for table, _ in self.rows.by_table()]))
        on_lines = [name for name in match(names, self.columns) if name not in of_rows]
        found = {}
        for table, own in (
            (self, [name for name in names if name not in on_lines]),
            (replace(self, rows=self.lines), on_lines),
        ):
            batches = list(table.batches(own)) if own else []
            order = np.concatenate([np.zeros(0, int), *(at for at, _ in batches)]).argsort()
            for name in own:
                parts = [pl.Series(read(batch, name)) for _, batch in batches]
                found[name] = (
                    pl.concat(parts).gather(order) if parts else pl.Series(dtype=pl.String)
                )
        return [found[name] for name in names]

    def keys(self, texts: set[str] | None = None, key: Sequence[str] | None = None) -> pl.Series:
        """Return each row's key; null where it has none. `texts` are its parts that are text."""
        key = self.key if key is None else key
        if not key or len(match(key, self.columns)) < len(key):
            return pl.repeat(None, len(self), dtype=pl.String, eager=True)
        if texts is None:
            held = match(key, self.columns)
            texts = {n for n in key if ValueType.TEXT in self.columns[held[n]].value_types}
        batches = list(self.batches(key, added={}))
        order = np.concatenate([at for at, _ in batches]).argsort()
        return pl.concat(keys_in(batch, key, texts) for _, batch in batches).gather(order)

    def groups(self, names: Sequence[str], wanted_as: str = "data.group") -> pl.Series:
        """Return each row's group as text; null where it has none."""
        self.require(names, wanted_as)
        return joined(self.cells(names, written_text))

    def group_texts(self, names: Sequence[str]) -> list[pl.Series]:
        """Return these columns as text, with a time as its day."""
        columns = self.columns
        spelled = match(names, columns)

        def read(batch: Columns, name: str) -> pl.Series:
            text = as_text(lists_as_text(as_series(batch[name])), name)
            is_time = name in spelled and ValueType.TIME in columns[spelled[name]].value_types
            return text.str.head(len("2026-01-31")) if is_time else text

        return self.cells(names, read)

    def times(self, name: str) -> np.ndarray:
        """Return each row's `data.time`; NaN where it has none."""
        if self.events and name in self.events.names:
            return seconds(self.cut_offs)
        self.require([name], "data.time")
        for table, _ in self.rows.by_table():
            for own in match([name], table.columns).values():
                table.refuse_non_numbers(own)
        (times,) = self.cells([name], lambda batch, n: as_numbers(as_series(batch[n]), n))
        return times.cast(pl.Float64).to_numpy()

    def encode(self, vocabulary: Vocabulary) -> Examples:
        return Examples(self._read_once(vocabulary)[0], self.labels)

    def _read_once(self, vocabulary: Vocabulary) -> tuple[np.ndarray, Unseen]:
        if (key := f"{vocabulary.digest} {vocabulary.null_values}") not in self._encoded:
            ids, unseen = np.zeros((len(self), len(vocabulary.features)), np.int32), Unseen()
            for at, columns in self.feature_batches(vocabulary):
                ids[at] = batch_ids(columns, vocabulary)
                unseen.note(vocabulary, columns, ids[at])
            self._encoded[key] = ids, unseen
        return self._encoded[key]

    def feature_batches(self, vocabulary: Vocabulary) -> Iterator[tuple[np.ndarray, Columns]]:
        """Return `batches` of a vocabulary's columns, or refuse rows that lack one."""
        if not (relations := vocabulary.relations):
            return self._own_batches(vocabulary, vocabulary.columns)
        if not len(self):
            return iter(())
        added, own = related_to(self, relations), vocabulary.without(relations.outputs)
        whole: list[tuple[np.ndarray, Columns]] = [(np.arange(len(self)), {})]
        return (
            (at, {**batch, **{name: each.take(at) for name, each in added.items()}})
            for at, batch in (self._own_batches(own, own.columns) if own.columns else whole)
        )

    def _own_batches(
        self, vocabulary: Vocabulary, names: Sequence[str]
    ) -> Iterator[tuple[np.ndarray, Columns]]:
        for table, _ in self.rows.by_table():
            held = table.columns
            if {*match([self.label], held).values()} & {*match(names, held).values()}:
                raise UserError(f"The label {self.label!r} is a feature of the backbone.")
            if not is_record(table):
                vocabulary.check(table)
            elif len(match(names, held)) < len(names):
                vocabulary.check(self.shards() or table)
        is_lost, added = self._added(names)
        if is_lost.any() and len(self.labels):
            tables = [table for table, _ in self.take(np.flatnonzero(is_lost)).rows.by_table()]
            new = listing(n for n in names if not all(match([n], t.columns) for t in tables))
            self.refuse_many_lost(
                is_lost,
                f"were handed out before the shards had {new}, and are not found in them now",
                f"Put {new} in data.ignore or, if the rows are there, name their data.key.",
            )
            message = "%d labeled row(s), the first in %s, are no longer in the shards, so lack %s."
            first = self.lines.describe(int(is_lost.argmax()))
            log.warning(message, is_lost.sum(), first, new, extra={"once": True})
        return self.batches(names, added)

    def are_many(self, is_lost: np.ndarray) -> bool:
        """Say whether a mask takes so many labels, or so many of one class, as to bias the rest."""
        classes = as_text(self.answers, self.label).rank("dense").fill_null(0).to_numpy()
        lost = np.append(np.bincount(classes, is_lost), is_lost.sum())
        most = np.maximum(MOST_LOST * np.append(np.bincount(classes), len(self)), 1)
        return bool((lost > most).any())

    def refuse_many_lost(self, is_lost: np.ndarray, cause: str, remedy: str) -> None:
        if self.are_many(is_lost):
            raise UserError(
                f"{is_lost.sum():,} of the {len(self):,} labeled rows of {self.source} {cause}. "
                f"That is too many for a fair model. {remedy}"
            )

    def check_likeness(self, vocabulary: Vocabulary, counting: Sequence[str] = ()) -> None:
        """Warn if the labeled rows differ from the unlabeled ones; refuse respelled categories."""
        ids, unseen = self._read_once(vocabulary)
        for place, feature in enumerate(vocabulary.features):
            if isinstance(feature, Categorical) and (example := unseen.examples.get(feature.name)):
                usual = feature.id_counts[UNSEEN] / feature.id_counts.sum()
                share = np.mean(ids[:, place] == UNSEEN)
                if share > usual + MOST_LOST and (known := feature.respelled(example)):
                    raise UserError(
                        f"In {self.source}, {feature.name!r} has {example!r} where the unlabeled "
                        f"rows have {known!r}, and {share:.0%} of its cells are unknown so. A "
                        "model would not apply what it learns of them. Spell them alike, or join "
                        "the labels to the shards with data.key."
                    )
        counts = count_ids(vocabulary, ids[self.picks.rounds == 0])
        if found := differences(vocabulary, counts, unseen, counting=counting):
            lines = indented(found.values())
            log.warning("The rows of %s look unlike the unlabeled ones:%s", self.source, lines)


def _columns_of(tables: Sequence[Table]) -> dict[str, Column]:
    """Return the columns of all these tables. Where they share one, the first table's counts."""
    return {name: column for table in reversed(tables) for name, column in table.columns.items()}
