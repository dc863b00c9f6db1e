"""Reading a source of labels: each of them once, on its own row, or a refusal."""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tabtransformer.data.filters import WHERE
from tabtransformer.data.keys import (
    AMBIGUOUS,
    content_hashes,
    find_keys,
    keys_in,
    read_rows,
    shown,
    text_parts,
)
from tabtransformer.data.names import match
from tabtransformer.data.reading import read_table
from tabtransformer.data.schema import File, Table
from tabtransformer.data.values import as_text, written_text
from tabtransformer.errors import UserError, listing
from tabtransformer.labels.cut_offs import (
    PLAIN_AS_OF,
    Events,
    cut_offs_at,
    find_dated_keys,
    no_cut_offs,
)
from tabtransformer.labels.diary import Diary
from tabtransformer.labels.files import LabelFiles, one_type, read_label
from tabtransformer.labels.labeled_table import LabeledTable, Picks, Places, is_record
from tabtransformer.labels.records import FOLDER, LABEL_ID, OWN_COLUMNS, Record
from tabtransformer.labels.rounds import Line, line_of, read_round, recognised, same_cells
from tabtransformer.related.relations import AS_OF
from tabtransformer.storage import fs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelReader:
    """Reads files of labels, and finds the row that each label is about."""

    label: str
    relabel: Mapping[str, str | None]
    key: tuple[str, ...] = ()
    shards: Callable[[], Table | None] = lambda: None  # the unlabeled rows
    # Whether a file has every feature, so that its rows need not be in the shards.
    has_features: Callable[[Table], bool] = lambda table: True
    classes: Sequence[str] | None = None  # of a label that has some; empty if they have no names
    events: Events | None = None
    diary: Diary | None = None
    are_keys: bool = False  # whether a row is only a key, so that any key has one

    def read(self, files: LabelFiles, more_records: Sequence[Record] = ()) -> LabeledTable:
        """Return every row of the files, also those with no label."""
        records, parts, others = [*files.records, *more_records], [], []
        for table in files.rounds:
            table.require([self.label], "the label")
            lines = read_round(table, self.label, records, self.key, self.shards)
            parts.append(self._of_round(table, lines))
        for file in files.others:
            if found := self._round_without_ids(files, file, records):
                parts.append(found)
            else:
                others.append(file)
        if others:
            files.refuse_several_sheets(others)
            rounds = self._joined(files.source, parts)
            parts.insert(0, self._of_others(files.scan(others), files.records, rounds))
        return _once_each(self._dated(self._joined(files.source, parts)), self.are_keys)

    def _stated(self, table: LabeledTable) -> pl.Series:
        """Return the cut-offs that labels have in their own file, or in their round's record."""
        if self.events is None:
            return table.cut_offs
        names, lines = self.events.names, table.lines
        # A column that the shards have too is a feature, unless the user has named it.
        if any(match([PLAIN_AS_OF], each.columns) for each in lines.tables) and (
            self.are_keys or not match([PLAIN_AS_OF], getattr(self.shards(), "columns", ()))
        ):
            names = [*names, PLAIN_AS_OF]
        at = np.arange(len(table)) + len(table) * table.rows.are_in(is_record)
        return cut_offs_at(Places.joined([lines, table.rows]).take(at), names)

    def _dated(self, table: LabeledTable) -> LabeledTable:
        """Settle each label's cut-off: as it is stated, or as it was when it was first seen."""
        if self.events is None:
            return table
        as_of, stated = self.events.as_of, self._stated(table)
        now = stated.fill_null(self.events.cut_offs_of(table.rows))
        if as_of and (is_lacking := now.is_null().to_numpy() & table.is_answered).any():
            raise UserError(
                f"The label in {table.lines.describe(int(is_lacking.argmax()))} has no cut-off. "
                f"{as_of!r} is no time or number, and its row has no value in such a column. "
                f"Give one there, or in a column {AS_OF} beside the label."
            )
        # An answer that came back by its key alone must not pass to a later round with that key.
        marks = [*self.events.names, PLAIN_AS_OF, LABEL_ID]
        is_open = table.lines.are_in(lambda each: not match(marks, each.columns))
        is_open = (is_open | stated.is_null().to_numpy()) & table.is_answered
        is_open &= now.is_not_null().to_numpy()
        if self.diary and len(at := np.flatnonzero(is_open)):
            now = self.diary.settle(replace(table, cut_offs=now), at)
        return replace(table, cut_offs=now)

    def _round_without_ids(
        self, files: LabelFiles, file: File, records: Sequence[Record]
    ) -> LabeledTable | None:
        if not (records and fs.exists(posixpath.join(posixpath.dirname(file.uri), FOLDER))):
            return None
        table = files.scan([file])
        if not (table.rows and match([self.label], table.columns)):
            return None
        stem = posixpath.basename(file.uri).partition(".")[0]
        is_keyed = self.key and len(match(self.key, table.columns)) == len(self.key)
        named = [r for r in records if not is_keyed or r.file.partition(".")[0] == stem]
        # A round's keys in another file may be next month's labels, or other rows of those keys.
        if self.diary or (len(named) < len(records) and self._has_shared_keys(table)):
            records = named
        lines = recognised(table, self.label, records, self.key)
        return self._of_round(table, lines) if lines else None

    def _has_shared_keys(self, table: Table) -> bool:
        texts = set(self.key)
        keys = pl.concat(keys_in(batch, self.key, texts) for batch in read_table(table, self.key))
        return bool(self._are_shared(keys).any())

    def _are_shared(self, keys: pl.Series) -> np.ndarray:
        """Return a mask of the keys, as they are written, that several unlabeled rows have."""
        if self.are_keys or (shards := self.shards()) is None:
            return np.zeros(len(keys), dtype=bool)
        return find_keys(shards, self.key, keys, set(self.key)) == AMBIGUOUS

    def with_unanswered(self, table: LabeledTable, records: Sequence[Record]) -> LabeledTable:
        """Add the rows that `select` handed out but that no file holds, with no label."""
        parts, seen = [table], set(table.picks.label_ids.tolist())
        for record in records:
            rows = np.flatnonzero([each not in seen for each in record.label_ids])
            places = Places.of(record.rows, rows)
            lines = [line_of(record, row) for row in rows.tolist()]
            blank = pl.repeat(None, len(rows), dtype=pl.String, eager=True)
            parts.append(
                self._dated(self._table(record.uri, blank, places, places, Picks.of(lines)))
            )
        return self._joined(table.source, parts)

    def _table(
        self, source: str, answers: pl.Series, lines: Places, rows: Places, picks: Picks
    ) -> LabeledTable:
        own = answers, lines, rows, picks, self.key, self.shards
        return LabeledTable(source, self.label, *own, no_cut_offs(len(answers)), self.events)

    def _joined(self, source: str, parts: Sequence[LabeledTable]) -> LabeledTable:
        whole = self._table(
            source,
            one_type([part.answers for part in parts]),
            Places.joined([part.lines for part in parts]),
            Places.joined([part.rows for part in parts]),
            Picks.joined([part.picks for part in parts]),
        )
        return replace(whole, cut_offs=pl.concat([no_cut_offs(0), *(p.cut_offs for p in parts)]))

    def _on_own_lines(self, table: Table, picks: Picks) -> LabeledTable:
        places = Places.of(table, np.arange(table.rows))
        answers = read_label(table, self.label, self.relabel, self.classes)
        return self._table(table.source, answers, places, places, picks)

    def _of_round(self, table: Table, lines: list[Line]) -> LabeledTable:
        read = self._on_own_lines(table, Picks.of(lines))
        _refuse_labels_elsewhere(table, as_text(read.answers, self.label), self.label, lines)
        places = [
            Places.of(line.table or table, np.array([line.row if line.table else at]))
            for at, line in enumerate(lines)
        ]
        read = replace(read, rows=Places.joined(places))
        has_row = np.array([line.table is not None for line in lines], dtype=bool)
        is_filler = ~has_row & ~read.is_answered & (read.picks.rounds == 0)
        lost = read.take(np.flatnonzero(~has_row & ~is_filler))
        if len(lost) and self.key and not self.are_keys and self.shards():
            lost = self._by_key(lost, table, each_by_itself=True)
        return self._joined(table.source, [read.take(np.flatnonzero(has_row)), lost])

    def _of_others(
        self, table: Table, records: Sequence[Record], rounds: LabeledTable
    ) -> LabeledTable:
        name = table.require([self.label], "the label")[self.label]
        # The shards themselves may be the source of labels, and only the newer ones have them.
        gap = table.columns[name].first_gap
        if gap and table.source != getattr(self.shards(), "source", "").partition(WHERE)[0]:
            raise UserError(
                f"{gap} lacks the column {self.label!r}, which other files of {table.source} have. "
                "If it was renamed, name it so again. If that file has no labels, move it away."
            )
        read = self._on_own_lines(table, Picks.none(table.rows))
        if not self.key:
            return read
        if self.are_keys:
            table.require(self.key, "data.key")
        records = [record for record in records if record.label == self.label]
        answers, read = self._of_handed_out(read, table, records, rounds)
        if self.are_keys or not len(read):
            return self._joined(table.source, [read, answers]) if len(read) else answers
        return self._joined(
            table.source, [self._by_key(read, table, each_by_itself=False), answers]
        )

    def _of_handed_out(
        self, read: LabeledTable, table: Table, records: Sequence[Record], rounds: LabeledTable
    ) -> tuple[LabeledTable, LabeledTable]:
        """Split lines into those whose row `select` handed out, and the others."""
        none = np.zeros(0, dtype=int)
        if not records:
            return read.take(none), read
        given = self.with_unanswered(read.take(none), records)
        ours, theirs = (each.keys(set(self.key)).to_list() for each in (read, given))
        if self.events:
            rows = self._at_the_same_cut_off(read, ours, given, theirs, rounds)
        else:
            rows = self._with_the_same_key(read, table, ours, given, theirs)
        at, own = np.flatnonzero(rows >= 0), given.take(rows[rows >= 0])
        others = read.take(np.flatnonzero(rows < 0))
        return replace(read.take(at), rows=own.rows, picks=own.picks), others

    def _with_the_same_key(
        self,
        read: LabeledTable,
        table: Table,
        ours: list[str | None],
        given: LabeledTable,
        theirs: list[str | None],
    ) -> np.ndarray:
        """Return the `given` row with each line's key, or -1.

        Where a key does not name one row, the line's other cells must be that row's too.
        """
        rows_of: dict[str | None, list[int]] = defaultdict(list)
        for row, key in enumerate(theirs):
            if key is not None:
                rows_of[key].append(row)
        lines = [line for line, key in enumerate(ours) if key in rows_of]
        rows = np.full(len(ours), -1)
        if not lines:
            return rows
        is_shared = self._are_shared(pl.Series([ours[line] for line in lines], dtype=pl.String))
        doubted = []
        for line, shared in zip(lines, is_shared, strict=True):
            if shared or len(rows_of[ours[line]]) > 1:
                doubted += [(line, row) for row in rows_of[ours[line]]]
            else:
                rows[line] = rows_of[ours[line]][0]
        pairs = np.array(doubted, dtype=int).reshape(-1, 2)
        places, is_answered = given.rows.take(pairs[:, 1]), read.is_answered
        for record, at in places.by_table():
            is_same = same_cells(table, pairs[at, 0], record, places.rows[at], self.label, self.key)
            for line, row in pairs[at[is_same]].tolist():
                if rows[line] >= 0 and is_answered[line]:
                    raise UserError(
                        f"`select` handed out several rows with the key {shown(ours[line])!r}, so "
                        f"the label in {read.lines.describe(line)} fits no single one. Give it in "
                        f"the round's own file, or add the column {LABEL_ID} from there."
                    )
                rows[line] = row
        return rows

    def _at_the_same_cut_off(
        self,
        read: LabeledTable,
        ours: list[str | None],
        given: LabeledTable,
        theirs: list[str | None],
        rounds: LabeledTable,
    ) -> np.ndarray:
        """Return the `given` row with each line's key and cut-off, or -1.

        A new line that states no cut-off answers the last row of its key that has no answer yet.
        """
        cut_offs = self._stated(read)
        is_open = cut_offs.is_null().to_numpy() & read.is_answered
        if self.diary and len(at := np.flatnonzero(is_open)):
            cut_offs = cut_offs.scatter(at, self.diary.recall(read.take(at))["cut_off"])
        pairs = zip(theirs, given.cut_offs, strict=True)
        row_of = {pair: row for row, pair in enumerate(pairs) if pair[0] is not None}
        rows = np.array([row_of.get(pair, -1) for pair in zip(ours, cut_offs, strict=True)], int)
        label_ids = given.picks.label_ids
        done = {*rounds.picks.label_ids[rounds.is_answered], *label_ids[rows[rows >= 0]]}
        waiting = {key: row for (key, _), row in row_of.items() if label_ids[row] not in done}
        return np.where(cut_offs.is_null(), [waiting.get(key, -1) for key in ours], rows)

    def _by_key(self, read: LabeledTable, table: Table, each_by_itself: bool) -> LabeledTable:
        """Join labels to the shards' rows by key. A file with all features may keep its own."""
        key, shards = self.key, self.shards()
        if shards is None:
            raise UserError("data.key joins the labels to data.unlabeled, which is not set.")
        if len(match(key, table.columns)) < len(key) and self.has_features(table):
            return read
        texts = text_parts(key, table, shards)
        keys, is_answered = read.keys(texts), read.is_answered
        rows = find_keys(shards, key, keys, texts)
        dated = match(self.events.names, shards.columns) if self.events else {}
        if dated and len(at := np.flatnonzero(rows == AMBIGUOUS)):  # a row per key and cut-off
            wanted = pl.DataFrame({"key": keys, "cut_off": self._stated(read)})[at]
            rows[at] = find_dated_keys(shards, key, next(iter(dated.values())), wanted, texts)
        is_lost = (rows < 0) & is_answered
        if is_lost.any() and self.has_features(table):
            if not each_by_itself:
                return read
            found = np.flatnonzero(rows >= 0)
            joined = replace(read.take(found), rows=Places.of(shards, rows[found]))
            return self._joined(read.source, [joined, read.take(np.flatnonzero(rows < 0))])
        if len(twice := keys.filter(is_answered & (rows == AMBIGUOUS))):
            raise UserError(
                f"The key {shown(twice[0])!r} is in more than one row of {shards.source}, so "
                "its label fits no single row. Remove a repeated row, or add a column to data.key"
                + (", or give each label its row's cut-off." if dated else ".")
            )
        if is_lost.any():
            examples = listing(map(shown, keys.filter(is_lost)[:3]))
            zeros = (
                "Keys are compared as text, so check for leading zeros that a spreadsheet dropped."
            )
            if WHERE in shards.source:
                zeros = f"If data.where leaves their rows out, widen it. {zeros}"
            if rows.max() < 0:
                raise UserError(
                    f"No key of {table.source}, such as {examples}, is in {shards.source}. {zeros}"
                )
            read.take(np.flatnonzero(is_answered)).refuse_many_lost(
                is_lost[is_answered],
                f"have keys, such as {examples}, that are not in {shards.source}",
                f"{zeros} Or add those rows to the shards, or delete their labels.",
            )
            message = "Left out %s labels of %s whose keys, such as %s, are not in the shards."
            log.warning(message, f"{is_lost.sum():,}", table.source, examples)
        found = np.flatnonzero(rows >= 0)
        return replace(read.take(found), rows=Places.of(shards, rows[found]))


def _refuse_labels_elsewhere(
    table: Table, answers: pl.Series, label: str, lines: list[Line]
) -> None:
    """Refuse a column that the expert has added, if it has answers for rows that lack one."""
    handed_out = next((line.table for line in lines if line.table), None)
    if handed_out is None or not answers.has_nulls():
        return
    known = match([label, *OWN_COLUMNS, *handed_out.columns], table.columns).values()
    given = answers.drop_nulls().str.to_lowercase()
    are_numbers = not given.cast(pl.Float64, strict=False).has_nulls()
    for name in sorted(set(table.flat_columns) - {*known}):
        cells = pl.concat(written_text(batch, name) for batch in read_table(table, [name]))
        cells = cells.filter(answers.is_null()).drop_nulls().str.to_lowercase()
        are_like = cells.is_in(given.implode())
        if are_numbers:
            are_like = cells.cast(pl.Float64, strict=False).is_not_null()
        if len(cells) and (not len(given) or are_like.sum() >= len(cells) / 2):
            raise UserError(
                f"In {table.source}, the new column {name!r} is filled where {label!r} is empty. "
                f"If those are labels, move them to {label!r}. If not, delete that column."
            )


def _once_each(table: LabeledTable, are_keys: bool) -> LabeledTable:
    """Merge the lines that are about the same row, and refuse them if their labels differ."""
    label_ids = pl.Series(table.picks.label_ids.tolist(), dtype=pl.String)
    identities = "id " + label_ids
    if table.key and label_ids.has_nulls():
        keys = "key " + table.keys() + " at " + table.cut_offs.fill_null("")
        keys = keys if are_keys else keys + _own_contents(table)
        is_keyed = keys.is_in(keys.filter(label_ids.is_null()).implode()).fill_null(False)
        identities = keys.zip_with(is_keyed, identities)
    if identities.null_count() == len(table):
        return table
    lines = pl.DataFrame(
        {
            "row": identities,
            "answer": as_text(table.answers, table.label),
            "is_other": table.picks.rounds == 0,
            "is_random": table.picks.is_random,
        }
    ).with_row_index("at")
    answers = lines.drop_nulls().unique(["row", "answer"], keep="first", maintain_order=True)
    if len(twice := answers.filter(pl.col("row").is_duplicated()).sort("row", "at")):
        first, second = (
            f"{answer!r} in {table.lines.describe(at)}"
            for at, answer in twice["at", "answer"][:2].rows()
        )
        raise UserError(f"One row has different labels: {first}, and {second}. Make them agree.")
    ranked = lines.sort("is_other", pl.col("answer").is_null(), "is_random", "at")
    kept = ranked.filter(pl.col("row").is_null() | pl.col("row").is_first_distinct())
    kept = kept.join(answers.select("row", answered="at"), on="row", how="left").sort("at")
    given = table.answers.gather(kept["answered"].fill_null(kept["at"]))
    return replace(table.take(kept["at"].to_numpy()), answers=given)


def _own_contents(table: LabeledTable) -> pl.Series:
    """Return a hash of each row's cells, as text, to tell apart rows that share a key.

    It is 0 for the rows of a round, and for those whose features are not in the labels' file.
    """
    contents = np.zeros(len(table), dtype=np.uint64)
    for own, at in table.rows.by_table():
        if any(own is each for each in table.lines.tables) and not table.picks.rounds[at].any():
            names = [name for name in own.flat_columns if name not in (table.label, AS_OF)]
            batches = read_rows(own, names, table.rows.rows[at])
            contents[at] = np.concatenate([content_hashes(b, names, own) for b in batches])
    return pl.Series(contents).cast(pl.String).str.pad_start(21)


def refuse_unused_rounds(records: Sequence[Record], tables: Sequence[LabeledTable]) -> None:
    """Refuse a round that was handed out but whose rows are in none of these tables."""
    seen = {label_id for table in tables for label_id in table.picks.label_ids.tolist()}
    for record in records:
        if seen.isdisjoint(record.label_ids):
            raise UserError(
                f"Round {record.number} was written as {record.file}, but no file of "
                f"{tables[0].source} has its rows, so its labels would go unused. Put that file "
                f"back, or list it in data.labeled. To give the round up, delete {record.uri}."
            )
