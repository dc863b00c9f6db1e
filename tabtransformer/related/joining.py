"""Adding the related tables' columns to rows. One plan serves frames and tables of any size."""

import logging
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.data.arrays import as_array, covered
from tabtransformer.data.keys import shown
from tabtransformer.data.names import match
from tabtransformer.data.reading import read_sample
from tabtransformer.data.scan import scan
from tabtransformer.data.schema import Added, Table
from tabtransformer.data.sources import NOTE, Files, mark_as_used
from tabtransformer.data.values import Columns, ValueType, as_series, without_marks
from tabtransformer.errors import UserError, listing
from tabtransformer.related.partitions import (
    HASH,
    Cut,
    Parts,
    Run,
    Sorted,
    Work,
    key_spans,
    key_start,
    meet,
    part_rows,
    scrambled,
    stable_hashes,
)
from tabtransformer.related.relations import (
    AS_OF,
    DAY,
    AsOf,
    CellType,
    Clock,
    Input,
    Link,
    Relation,
    Relations,
    Rows,
    as_cells,
    as_datetimes,
    as_keys,
    as_times,
    check_links,
    end_of_day,
    read_as_of,
    taken,
)
from tabtransformer.related.summaries import CUT_OFF, KEY, TIME, Output, Summariser
from tabtransformer.storage import formats, fs

log = logging.getLogger(__name__)

METHOD = 1  # raise it when the same inputs would give other columns
ROW, OWNER, SINCE = "_row", "_owner", "_since"
GROUP_ROWS = 16_384  # in a row group of added columns

# Which keys' rows to read: these, or those whose hash lies in a range, or all.
Wanted = pl.Series | range | None


def by(name: str) -> str:
    """Return the column that holds the key by which a table's rows find those of `name`."""
    return f"_by {name}"


@dataclass(frozen=True)
class CutOffs:
    """Where the rows' cut-offs come from."""

    relations: Relations
    columns: Sequence[str]  # the first that is not null counts
    otherwise: float  # NaN if there is none

    @classmethod
    def of(cls, rows: Input, relations: Relations, as_of: AsOf) -> "CutOffs":
        if not relations.is_any_timed:
            return cls(relations, [], np.inf)
        columns, otherwise = [AS_OF] * (AS_OF in rows.names), np.nan
        named = relations.as_of_column if as_of is None else as_of
        if isinstance(named, str) and match([named], rows.names):
            columns.append(named)
        elif as_of is not None:
            otherwise, clock = read_as_of(as_of, rows.names)
            if clock != relations.clock:
                raise UserError(
                    f"as_of (--as-of) is the {clock} {as_of}, but the events' times are "
                    f"{relations.clock}s. A time cannot be compared with a number."
                )
        elif not columns and rows.rows:
            column = f" Or give the rows the column {named!r}." if named else ""
            raise UserError(
                "Only events before a cut-off may count, or later ones would give the label away. "
                f"Give one with --as-of, or as_of= in Python: a {relations.clock}, or a column "
                f"that has one per row.{column}"
            )
        for name in match(columns, rows.names).values() if rows.table else ():
            rows.given.refuse_doubt(name)
        return cls(relations, columns, otherwise)

    def read(self, batch: Columns, count: int) -> np.ndarray:
        found = np.full(count, self.otherwise)
        for name in reversed(self.columns):
            own = as_times(batch[name], f"The column {name!r}", self.relations.clock or "time")
            found = np.where(np.isnan(own), found, own)
        if np.isnan(found).any():
            raise UserError(
                f"Some rows have no cut-off: {listing(self.columns)} is empty in them. Fill it in, "
                "leave those rows out, or give one cut-off for all with --as-of or as_of=."
            )
        return found


class Joiner:
    """The plan of the joins. Its methods return tables that are computed only when read."""

    def __init__(
        self, rows: Rows, relations: Relations, tables: Mapping[str, Rows], as_of: AsOf, work: Work
    ) -> None:
        if absent := [name for name in relations.tables if tables.get(name) is None]:
            raise UserError(
                f"The features are made from the related table {listing(absent)}. Give it with "
                f"--related {absent[0]}=PATH, or related={{{absent[0]!r}: frame}} in Python."
            )
        self.main, self.relations, self.work = Input("The input", rows), relations, work
        self.inputs = {name: Input(name, tables[name]) for name in relations.tables}
        self.cut_offs = CutOffs.of(self.main, relations, as_of)

    def width(self, parent: str | None) -> int:
        return len(self.relations.cells(parent)) + len(self.relations.children(parent)) + 3

    def _keys_of_children(self, parent: str | None) -> dict[str, dict[str, CellType | None]]:
        children = {name: self.relations.tables[name] for name in self.relations.children(parent)}
        return {
            by(name): {ours: own.key_types.get(theirs) for ours, theirs in own.link.by.items()}
            for name, own in children.items()
        }

    def read(self, name: str, wanted: Wanted = None, bare: bool = False) -> Parts:
        """Return a related table's own rows: KEY, TIME, its children's keys, and its values.

        `bare` leaves the values out.
        """
        relation, source = self.relations.tables[name], self.inputs[name]
        relation = replace(relation, types={} if bare else relation.types, summariser=None)
        keys, link = self._keys_of_children(name), relation.link
        time = [link.time_column] if link.time_column else []
        names = [*link.by.values(), *time, *(each for own in keys.values() for each in own)]
        names += relation.types
        if source.table and source.rows:
            exact = [*time, *(column for column, held in relation.types.items() if held != "text")]
            for column in match(exact, source.names).values():
                source.table.refuse_doubt(column)
            source.table.warn_of_gaps(names)
        convert = partial(_related_rows, name, relation, self.relations.clock, keys, wanted)
        return source.parts(names, f"read from {name}", convert, self.width(name))

    def rows(self, with_lookups: bool = True) -> Parts:
        """Return the main table's rows: ROW, CUT_OFF, its children's keys and looked-up cells."""
        keys = self._keys_of_children(None)
        names = [*(each for own in keys.values() for each in own), *self.cut_offs.columns]
        convert = partial(_main_rows, keys, self.cut_offs)
        width = self.width(None) if with_lookups else len(keys) + 2
        parts = self.main.parts(names, "which joins it to a related table", convert, width)
        return self._looked_up(parts, None) if with_lookups else parts

    def _looked_up(self, parts: Parts, parent: str | None) -> Parts:
        for name in self.relations.lookups_of(parent):
            join, right = partial(_look_up, name, self.relations.tables[name]), self.read(name)
            if right.is_small:
                whole = one_row_each(name, self.relations.tables[name], right)
                parts = parts.then(partial(_join, name, whole))
            else:
                left = self.work.by_key(parts, by(name), np.inf)
                right = self.read(name, self.work.few_keys(left, by(name)))
                parts = meet(left, self.work.by_key(right, KEY, 0), join, parts.width)
        return parts

    def judged(self, name: str) -> Parts:
        """Return ROW, CUT_OFF, and as KEY what each row finds its events of `name` by."""
        top = [each for each in self.relations.lineage(name) if not self._is_lookup(each)][-1]
        parts = self.rows(with_lookups=self.relations.link(top).of is not None)
        cut_off = CUT_OFF if self.relations.is_timed(name) else pl.lit(np.inf).alias(CUT_OFF)
        chosen = parts.then(lambda rows: rows.select(ROW, cut_off, pl.col(by(top)).alias(KEY)))
        return replace(chosen, width=3)

    def _is_lookup(self, name: str | None) -> bool:
        return name is None or self.relations.link(name).is_lookup

    def owned(self, name: str, wanted: Wanted, bare: bool = False) -> Parts:
        """Return a table's events. Those `of` other events get their key, and the later time."""
        parent = self.relations.link(name).of
        if parent is None or self._is_lookup(parent):
            return self.read(name, wanted, bare=bare)
        owners = self.owners(name, wanted)
        own = self.read(name, self.work.few_keys(owners, KEY), bare=bare)
        return meet(self.work.by_key(own, KEY, np.inf), owners, _take_over, own.width)

    def owners(self, name: str, wanted: Wanted) -> Sorted:
        """Return OWNER and any SINCE of the events that `name` is of, by its key."""
        parts = self.owned(str(self.relations.link(name).of), wanted, bare=True)
        return self.work.by_key(replace(parts.then(partial(_as_owners, name)), width=3), KEY, 0)

    def events(self, name: str, wanted: Wanted) -> Sorted:
        """Return events as a `Summariser` takes them, sorted by key and time."""
        parts = self._looked_up(self.owned(name, wanted), name)
        parts = parts.then(partial(_as_events, self.relations.cells(name), self.relations.clock))
        return self.work.by_key(parts, KEY, TIME if self.relations.is_timed(name) else 0)

    def with_events(self, name: str) -> tuple[Sorted, Sorted]:
        rows = self.work.by_key(self.judged(name), KEY, CUT_OFF)
        events = self.events(name, self.work.few_keys(rows, KEY))
        if events.left_out:
            note = "Left out %s row(s) of %s that have no time."
            log.warning(note, f"{events.left_out:,}", name, extra={"once": True})
        return rows, events

    def results(self) -> Iterator[Parts]:
        """Yield tables of ROW and some of the outputs, with each row once."""
        if looked_up := self.relations.cells(None):
            yield self.rows().then(partial(_as_outputs, looked_up))
        for name, relation in self.relations.tables.items():
            if summariser := relation.summariser:
                width = _width(summariser.outputs)
                yield meet(*self.with_events(name), partial(_summarised, summariser), width)


# What is done to each part


def _main_rows(
    keys: Mapping[str, Mapping[str, CellType | None]], cut_offs: CutOffs, batch: Columns, first: int
) -> pl.DataFrame:
    own = pl.DataFrame({column: as_keys(batch, types) for column, types in keys.items()})
    numbers = np.arange(first, first + len(own))
    return own.with_columns(pl.Series(ROW, numbers), _cut_off=cut_offs.read(batch, len(own)))


def _related_rows(
    name: str,
    relation: Relation,
    clock: str | None,
    keys: Mapping[str, Mapping[str, CellType | None]],
    wanted: Wanted,
    batch: Columns,
    first: int,
) -> pl.DataFrame:
    link, marks = relation.link, relation.null_values
    key = as_keys(batch, {own: relation.key_types.get(own) for own in link.by.values()})
    is_kept = key.is_not_null()
    if isinstance(wanted, range):
        hashes = stable_hashes(key).astype(np.int64)
        is_kept &= pl.Series((hashes >= wanted.start) & (hashes < wanted.stop))
    elif wanted is not None:
        is_kept &= key.is_in(wanted.implode())
    batch = taken(batch, is_kept)
    columns = {KEY: pl.Series(key.filter(is_kept).to_arrow())}  # a copy, which frees the others
    if time := link.time_column:
        own = without_marks(as_series(batch[time]), marks)
        times = as_times(own, f"{time!r} of {name}", "time" if clock == "time" else "number")
        times = end_of_day(times, relation.day_zone) if relation.day_zone else times
        columns[TIME] = pl.Series(times, nan_to_null=True)
    columns |= {column: as_keys(batch, types) for column, types in keys.items()}
    prefix = f"{name}." if link.is_lookup else ""
    try:
        for column, held in relation.types.items():
            columns[prefix + column] = as_cells(batch, column, held, marks)
    except UserError as error:
        raise UserError(f"In {name}: {error}") from None
    return pl.DataFrame(columns)


def one_row_each(name: str, relation: Relation, slices: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Return a lookup's rows without repeats, or refuse if two with one key differ."""
    held: list[pl.DataFrame] = []
    for rows in slices:
        held = [rows := pl.concat([*held, rows])]
        if rows[KEY].n_unique() < len(rows):
            held = [rows := rows.unique()]
            if len(twice := rows[KEY].filter(rows[KEY].is_duplicated())):
                is_time = "time" in relation.key_types.values()
                example = "" if is_time else f", such as {shown(str(twice.min()))!r}"
                raise UserError(
                    f"{name} is looked up, since it has no `time`, but it has different rows for "
                    f"one {listing(relation.link.by.values())}{example}. If they are events, give "
                    "`time`: the column that says when each was known. If all were known before "
                    "any row's label, give `time: none`. Else remove the repeats, or add to `by`."
                )
    return held[0]


def _join(name: str, lookup: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    return rows.join(lookup, left_on=by(name), right_on=KEY, how="left", coalesce=True)


def _look_up(
    name: str, relation: Relation, rows: pl.DataFrame, slices: Iterable[pl.DataFrame]
) -> pl.DataFrame:
    keys = rows[by(name)].unique().implode()
    used = (each.filter(each[KEY].is_in(keys)) for each in slices)
    return _join(name, one_row_each(name, relation, used), rows)


def _as_owners(name: str, parents: pl.DataFrame) -> pl.DataFrame:
    since = [pl.col(TIME).alias(SINCE)] if TIME in parents else []
    own = parents.select(pl.col(by(name)).alias(KEY), pl.col(KEY).alias(OWNER), *since)
    return own.drop_nulls(KEY)


def _take_over(rows: pl.DataFrame, slices: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """An order that is listed twice, as when its state changes, counts from its first time."""
    owners = pl.concat(each.group_by(KEY, OWNER).min() for each in slices)
    rows = rows.join(owners.group_by(KEY, OWNER).min(), on=KEY).drop(KEY).rename({OWNER: KEY})
    if SINCE not in rows:
        return rows
    times = [pl.col(each) for each in (TIME, SINCE) if each in rows]
    are_known = pl.all_horizontal(each.is_not_null() for each in times)
    return rows.with_columns(_time=pl.when(are_known).then(pl.max_horizontal(times))).drop(SINCE)


def _as_events(
    types: Mapping[str, CellType], clock: str | None, rows: pl.DataFrame
) -> pl.DataFrame:
    """Other times become seconds from the event's. A later one may tell the future, so it goes."""
    columns = {name: rows[name] for name in (KEY, TIME, *types) if name in rows}
    for name, held in types.items() if TIME in rows and clock == "time" else ():
        if held in ("time", "any time"):
            own = rows[name].to_numpy()
            own = np.where(own % DAY == 0, end_of_day(own), own) - rows[TIME].to_numpy()
            own = np.where(own > 0, np.nan, own) if held == "time" else own
            columns[name] = pl.Series(own.round(6), nan_to_null=True)
    return pl.DataFrame(columns)


def _as_outputs(types: Mapping[str, CellType], rows: pl.DataFrame) -> pl.DataFrame:
    columns = {name: rows[name] for name in (ROW, *types)}
    for name, held in types.items():
        if held == "boolean":
            columns[name] = rows[name] != 0
        elif held in ("time", "any time"):
            columns[name] = as_datetimes(rows[name].to_numpy())
    return pl.DataFrame(columns)


def _summarised(
    summariser: Summariser, rows: pl.DataFrame, slices: Iterable[pl.DataFrame]
) -> pl.DataFrame:
    return summariser.summarise(rows.select(KEY, CUT_OFF), slices).with_columns(rows[ROW])


# Rows in memory


def related_columns(
    rows: Rows, relations: Relations, tables: Mapping[str, Rows], as_of: AsOf
) -> dict[str, pa.Array]:
    """Return the columns that related tables add to these rows, in the rows' order.

    A scanned table is streamed, and only the events of these rows' keys are held.
    """
    found: dict[str, pl.Series] = {}
    for parts in Joiner(rows, relations, tables, as_of, Work()).results():
        found |= pl.concat(parts).sort(ROW).to_dict()
    return {name: as_array(found[name]) for name in relations.outputs}


def cut_offs(rows: Rows, relations: Relations, as_of: AsOf) -> np.ndarray:
    """Return each row's cut-off, in seconds or as the user's own number; inf if none is needed."""
    own = CutOffs.of(source := Input("The input", rows), relations, as_of)
    if not own.columns:
        return np.full(source.rows, own.otherwise)

    def read(batch: Columns, first: int) -> pl.DataFrame:
        return pl.DataFrame({CUT_OFF: own.read(batch, len(batch[own.columns[0]]))})

    return pl.concat(source.parts(own.columns, "the cut-off", read, 1))[CUT_OFF].to_numpy()


def latest_events(
    rows: Rows, relations: Relations, tables: Mapping[str, Rows], as_of: AsOf, count: int = 3
) -> dict[str, pa.Array]:
    """Return, as `NAME.latest`, each row's last events before its cut-off, as text for people."""
    joiner, found = Joiner(rows, relations, tables, as_of, Work()), {}
    for name, relation in relations.tables.items():
        if relation.summariser and relations.is_timed(name):
            shown = [column for column, held in relations.cells(name).items() if "time" not in held]
            spell = partial(_spell_event, shown, relations.clock, relation.day_zone)
            parts = meet(*joiner.with_events(name), partial(_latest, spell, count), count + 1)
            found[f"{name}.latest"] = as_array(pl.concat(parts).sort(ROW)["text"])
    return found


def _latest(
    spell: partial[str], count: int, rows: pl.DataFrame, slices: Iterable[pl.DataFrame]
) -> pl.DataFrame:
    held: list[list[tuple[float, str]]] = [[] for _ in range(len(rows))]
    for events in slices:
        events = events.sort(pl.all())  # by key, time and values
        starts, stops = (events[KEY].search_sorted(rows[KEY], side) for side in ("left", "right"))
        times = events[TIME].to_numpy()
        for own, start, stop, cut_off in zip(held, starts, stops, rows[CUT_OFF], strict=True):
            stop = start + int(times[start:stop].searchsorted(cut_off))
            if start < stop:  # all at the time of the earliest one, so that slices do not matter
                start += int(times[start:stop].searchsorted(times[max(stop - count, start)]))
                own += ((e[TIME], spell(e)) for e in events[start:stop].iter_rows(named=True))
                own[:] = sorted(own, reverse=True)[:count]
    texts = pl.Series(
        "text", [" | ".join(text for _, text in own) or None for own in held], pl.String
    )
    return rows.select(ROW, texts)


def _spell_event(
    columns: Sequence[str], clock: str | None, day_zone: str | None, event: Mapping[str, float]
) -> str:
    when = f"{event[TIME]:.15g}"
    if clock == "time":
        moment = as_datetimes(np.array([event[TIME]])).dt.convert_time_zone(day_zone or "UTC")
        when = moment.dt.to_string("%F" if day_zone else "%F %R")[0]
    values = {name: own for name in columns if (own := event[name]) is not None}
    said = [f"{n}={v[:40] if isinstance(v, str) else format(v, '.7g')}" for n, v in values.items()]
    return f"{when}: {', '.join(said[:8])}{', ...' * (len(said) > 8)}" if said else when


# Tables of any size


@contextmanager
def scratch(folder: str | None, run: Run) -> Iterator[Work]:
    """Give work a folder of its own for sorting, which is deleted afterwards."""
    own = folder and f"{folder}/sorting/{uuid.uuid4().hex[:8]}"
    try:
        if own:
            mark_as_used(own, "")  # which also deletes what killed commands left
        yield Work(own, run)
    finally:
        if own:
            fs.delete_folder(own)


def with_related(
    table: Table,
    relations: Relations,
    tables: Mapping[str, Table],
    as_of: AsOf,
    folder: str,
    run: Run = map,
) -> Table:
    """Return the table with the related tables' columns. Its shards and its rows stay the same.

    The new columns are kept in `folder`, and the same inputs find them there again.
    """
    if not relations.outputs:
        return table
    joiner = Joiner(table, relations, tables, as_of, Work())
    own = joiner.cut_offs
    prints = {name: tables[name].fingerprint for name in relations.tables}
    inputs = table.fingerprint, prints, relations.digest, own.columns, repr(own.otherwise)
    digest, file_rows = formats.digest(METHOD, *inputs), part_rows(_width(relations.outputs))
    state = f"{folder}/columns/{digest}-{file_rows}"
    added = Added(state, frozenset(relations.outputs), file_rows)
    if not fs.exists(f"{state}/{NOTE}"):
        with scratch(folder, run) as joiner.work:
            results = [joiner.work.sort(parts, _row_numbers) for parts in joiner.results()]
            files = range(max(-(-table.rows // added.file_rows), 1))
            effort = sum(each.rows * each.width for each in results)
            joiner.work.each(partial(_write_added, added, results), files, effort)
    mark_as_used(state, digest)
    filesystem, path = fs.locate(added.uri(0))
    return table.adding(added, pq.read_schema(path, filesystem=filesystem), digest)


def _width(outputs: Mapping[str, Output]) -> int:
    """Count a row of outputs in cells of an input. A summary is small, and a mix holds many."""
    return int(1 + sum({"cell": 1, "mix": 12}.get(own.kind, 0.25) for own in outputs.values()))


def _row_numbers(rows: pl.DataFrame) -> np.ndarray:
    return rows[ROW].to_numpy()


def _write_added(added: Added, results: Sequence[Sorted], number: int) -> None:
    low, high = Cut(number * added.file_rows), Cut((number + 1) * added.file_rows)
    parts = [each.read(low, high).sort(ROW).drop(ROW).to_dict() for each in results]
    table = pl.DataFrame({name: own for part in parts for name, own in part.items()}).to_arrow()
    with fs.writing(added.uri(number)) as file:
        pq.write_table(table, file, row_group_size=GROUP_ROWS, use_dictionary=False)


# Fitting

SAMPLE_EVENTS, SAMPLE_CELLS, SAMPLE_ROWS = 1_500_000, 15_000_000, 200_000
FEWEST_KEYS, MOST_KEYS = 10, 200  # a key may fill such a part of the sample, if there are so many
MATCHED_ROWS = 50_000
_ALL_HASHES = 1 << 32
_RESERVED = {KEY, TIME, CUT_OFF, AS_OF, HASH, OWNER, "_row", "_since"}
_TIME_NAME = r"(?i)time|date|(^|_)(at|ts|day|week|month|year|hour|minute|second|step|period)s?($|_)"


def fit_relations(
    rows: Rows,
    links: Mapping[str, Link],
    tables: Mapping[str, Rows],
    as_of: AsOf,
    *,
    label: str | None,
    ignore: Sequence[str] = (),
    roles: Mapping[str, str] = {},
    folder: str | None = None,
    run: Run = map,
) -> Relations:
    """Settle what is read from each related table, and how its events are summarised.

    Args:
        label: A column of this name is read from no related table.
        ignore: Columns to leave out, such as `purchases.amount`.
        roles: "categorical", "numeric" or "text", by such names.
        folder: Where large tables are sorted, by tasks of `run`. With none, they are held.
    """
    check_links(links, tables)
    main = Input("The input", rows)
    if absent := [name for name in links if tables.get(name) is None]:
        raise UserError(f"Give the rows of the related table {listing(absent)}.")
    inputs = {name: Input(name, tables[name]) for name in links}
    relations = _settled(main, links, inputs, as_of, label, ignore, roles)
    with scratch(folder, run) as work:
        joiner = Joiner(rows, relations, tables, as_of, work)
        for name in links:
            _check_rows(joiner, name)
        for name in (name for name, link in links.items() if not link.is_lookup):
            relations = _with_summariser(relations, joiner, name, roles)
    if not relations.outputs:
        raise UserError(f"{listing(links)} has no column to add to the rows, besides `by`.")
    if twice := [name for name in relations.outputs if name in main.names]:
        raise UserError(
            f"The rows have a column {twice[0]!r} already, which a related table would add. Give "
            "that table another name."
        )
    return relations


def _settled(
    main: Input,
    links: Mapping[str, Link],
    inputs: Mapping[str, Input],
    as_of: AsOf,
    label: str | None,
    ignore: Sequence[str],
    roles: Mapping[str, str],
) -> Relations:
    """Return the relations with all columns that may be read, and no summarisers."""
    column = match([as_of], main.names).get(as_of) if isinstance(as_of, str) else None
    bare = Relations(column, {name: Relation(link) for name, link in links.items()})
    tables, clocks = {}, {}
    for name, link in links.items():
        source = inputs[name]
        if not source.rows:
            raise UserError(f"{name} has no rows to learn from.")
        if label and match([label], [*link.by, *link.by.values(), link.time_column or ""]):
            raise UserError(f"{name} joins by the label {label!r}, which would give it away.")
        own, clocks[name] = _linked(name, link, inputs[link.of] if link.of else main, source)
        others = [link.time_column or "", *link.by.values()]
        unread = {*_RESERVED, *match(others, source.names).values()}
        unread.update(covered([label] if label else [], source.names))
        if _is_own_file(main, source, label):
            unread.update(covered(ignore, source.names))
        keys = match([k for n in bare.children(name) for k in links[n].by], source.names).values()
        types = {}
        for each in (each for each in source.names if each not in unread):
            spellings = bare.names_of(name, each)
            role = next((roles[key] for key in match(list(roles), spellings)), None)
            if not covered(ignore, spellings) and (held := _type(source, each, role, each in keys)):
                types[each] = held
        marks = source.table.given_null_values if source.table else ()
        held_names = tuple(sorted(source.names))
        types = dict(sorted(types.items()))
        tables[name] = replace(own, types=types, null_values=tuple(marks), held=held_names)
    timed = {clock: name for name, clock in clocks.items() if clock}
    if len(timed) > 1:
        raise UserError(
            f"The times of {timed['time']} are dates, and those of {timed['number']} are numbers. "
            "One cut-off cannot be compared with both: write them one way."
        )
    clock = next(iter(timed), None)
    if clock and column and (own_clock := main.clock(column)) not in (None, clock):
        raise UserError(
            f"as_of is the column {column!r} of {own_clock}s, but the times of {timed[clock]} are "
            f"{clock}s. A time cannot be compared with a number."
        )
    return Relations(column if clock else None, tables, clock)


def _linked(name: str, link: Link, parent: Input, source: Input) -> tuple[Relation, Clock | None]:
    """Settle how a table's keys and times are read."""
    ours = parent.require(list(link.by), f"`by` of {name}")
    theirs = source.require(list(link.by.values()), f"`by` of {name}")
    key_types: dict[str, CellType] = {}
    for our, their in link.by.items():
        both = [parent.column(ours[our]).value_types, source.column(theirs[their]).value_types]
        if any(ValueType.TIME in held for held in both):
            key_types[their] = "time"
        elif all(ValueType.TEXT in held for held in both):
            key_types[their] = "text"
    if not link.time_column:
        return Relation(link, key_types=key_types), None
    (time,) = source.require([link.time_column], f"`time` of {name}").values()
    if (clock := source.clock(time)) is None:
        raise UserError(f"The column {time!r}, the `time` of {name}, is empty in every row.")
    zone = source.day_zone(time) if clock == "time" else None
    return Relation(link, key_types=key_types, day_zone=zone), clock


def _is_own_file(main: Input, source: Input, label: str | None) -> bool:
    """Say whether a table is the main one again. A filtered one is a copy, known by its columns."""
    own = [name for name in main.names if name not in (label, AS_OF)]
    files = [
        {fs.identity(f.uri) for f in s.table.files} if s.table else set() for s in (main, source)
    ]
    return bool(files[0] & files[1]) or (len(own) > 1 and len(match(own, source.names)) == len(own))


def _type(source: Input, name: str, role: str | None, is_key: bool) -> CellType | None:
    if source.table and role not in ("categorical", "text"):
        source.table.refuse_doubt(name, f" Or list {source.name}.{name} in data.ignore.")
    held = source.cell_type(name)
    if held is None or role in ("categorical", "text"):
        return held and "text"
    if role == "numeric":
        return "any time" if held == "time" else "number" if held == "text" else held
    return "text" if is_key and held == "number" else held


def _check_rows(joiner: Joiner, name: str) -> None:
    """Refuse a lookup that has two rows for a key or matches nothing, and items of two owners."""
    relation, work = joiner.relations.tables[name], joiner.work
    link = relation.link
    if link.is_lookup:
        own = work.by_key(joiner.read(name), KEY, 0)
        check = partial(_check_lookup, name, relation, own)
        work.each(check, key_spans(own), own.rows * own.width)
        parents = joiner.read(link.of, bare=True) if link.of else joiner.rows(with_lookups=False)
        for rows in parents:
            if any(rows[by(name)].is_in(each[KEY].implode()).any() for each in own.slices()):
                return
        raise _no_match(joiner, name)
    if link.of and not joiner.relations.link(link.of).is_lookup:
        owners = joiner.owners(name, None)
        work.each(partial(_check_owners, name, link, owners), key_spans(owners), owners.rows * 3)


def _check_lookup(name: str, relation: Relation, rows: Sorted, span: tuple[Cut, Cut]) -> None:
    one_row_each(name, relation, rows.slices(*span))


def _check_owners(name: str, link: Link, owners: Sorted, span: tuple[Cut, Cut]) -> None:
    pairs = pl.concat(each.select(KEY, OWNER).unique() for each in owners.slices(*span)).unique()
    if len(shared := pairs[KEY].filter(pairs[KEY].is_duplicated())):
        raise UserError(
            f"{name} has many rows for one {listing(link.by)}, and so has {link.of}, such as "
            f"{shown(str(shared.min()))!r}. So its rows belong to no one row of {link.of}, as an "
            f"order's items would. Reduce {name} to one row for each, and remove its `time`."
        )


def _no_match(joiner: Joiner, name: str) -> UserError:
    link = joiner.relations.link(name)

    def examples(source: Input, names: Iterable[str]) -> str:
        held = source.require(list(names), "").values()
        found = ((own, next(source.batches(own), pl.Series()).head(99)) for own in held)
        return " and ".join(
            f"{own!r} holds {listing(first.unique(maintain_order=True).head(3)) or 'nothing'}"
            for own, first in found
        )

    ours = examples(joiner.inputs[link.of] if link.of else joiner.main, link.by)
    theirs = examples(joiner.inputs[name], link.by.values())
    return UserError(
        f"No row of {name} matches any of {link.of or 'the main table'}. There {ours}, and in "
        f"{name} {theirs}. Check `by`, and that both write it alike."
    )


def _with_summariser(
    relations: Relations, joiner: Joiner, name: str, roles: Mapping[str, str]
) -> Relations:
    """Fit a table's summariser, and forget the columns that it does not read."""
    by_column, sources = {}, {}
    for own in (name, *relations.lookups_of(name)):
        for column in relations.tables[own].types:
            sources[full := column if own == name else f"{own}.{column}"] = own, column
            for key in match(list(roles), relations.names_of(own, column)):
                by_column[full] = roles[key]
    is_dated = relations.clock == "time" and relations.is_timed(name)
    summariser = Summariser.fit(name, *_sample(joiner, name), is_dated=is_dated, roles=by_column)
    tables = {**relations.tables, name: replace(relations.tables[name], summariser=summariser)}
    for full in sources.keys() - set(summariser.columns):
        own, column = sources[full]
        types = {each: held for each, held in tables[own].types.items() if each != column}
        tables[own] = replace(tables[own], types=types)
    return replace(relations, tables=tables)


def _sample(joiner: Joiner, name: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the rows and the events of the keys with the least hashes, as many as fit."""
    most = min(SAMPLE_EVENTS, SAMPLE_CELLS // (len(joiner.relations.cells(name)) + 2))
    judged = joiner.judged(name).then(lambda rows: rows.select(KEY, CUT_OFF).drop_nulls().unique())
    rows = joiner.work.by_key(judged, KEY, CUT_OFF)
    seen: set[str] = set()
    for each in rows.slices():
        seen.update(each[KEY].unique().head(MOST_KEYS))
        if len(seen) >= MOST_KEYS:
            break
    share = max(min(len(seen), MOST_KEYS), FEWEST_KEYS)
    kept_rows, kept_events, is_matched = [], [], False
    room = np.array([most, SAMPLE_ROWS, SAMPLE_ROWS])  # events, rows with some, and other rows
    for events, low, high in _stretches(joiner, name, rows, most):
        own = reduce(partial(_some_rows, SAMPLE_ROWS // share), rows.slices(low, high), rows.empty)
        last = own.group_by(KEY).agg(pl.col(CUT_OFF).max())
        held = events.empty
        for each in events.slices(low, high):
            each = each.join(last, on=KEY)
            is_matched |= bool(len(each))
            each = each.filter(pl.col(TIME) < pl.col(CUT_OFF)) if TIME in each else each
            held = _last_events(most // share, pl.concat([held, each.drop(CUT_OFF)]))
        if TIME in held:  # rows from before a long history's kept events would seem to have none
            since = pl.when(pl.len() >= most // share).then(pl.col(TIME).min()).alias("since")
            own = own.join(held.group_by(KEY).agg(since), on=KEY, how="left")
            own = own.filter(pl.col("since").lt(pl.col(CUT_OFF)).fill_null(True)).drop("since")
        keys = own.group_by(HASH, KEY).len("rows").join(
            held.group_by(KEY).len("events"), on=KEY, how="left"
        )  # fmt: skip
        keys = keys.fill_null(0).sort(HASH, KEY)
        counts, rows_of = keys["events"].to_numpy(), keys["rows"].to_numpy()
        costs = np.c_[counts, rows_of * (counts > 0), rows_of * (counts == 0)].astype(int)
        fits = costs.cumsum(axis=0) - costs < room
        chosen = keys[KEY].filter(fits[:, 0] & fits[:, 1] & (fits[:, 2] | (counts > 0))).implode()
        kept_rows.append(own.filter(own[KEY].is_in(chosen)).drop(HASH))
        kept_events.append(held.filter(held[KEY].is_in(chosen)).drop(HASH))
        if ((room := room - costs.sum(axis=0))[:2] <= 0).any():
            break
    if not is_matched:
        raise _no_match(joiner, name)
    if not sum(map(len, kept_events)):
        raise UserError(
            f"No event of {name} is before its row's cut-off, so there is nothing to learn from. "
            "Check as_of, and the table's `time`."
        )
    return pl.concat(kept_rows).sort(pl.all()), pl.concat(kept_events).sort(pl.all())


def _stretches(
    joiner: Joiner, name: str, rows: Sorted, most: int
) -> Iterator[tuple[Sorted, Cut | None, Cut | None]]:
    """Yield stretches of whole keys, by rising hash. Only as many are sorted as are likely used."""
    start, stop = 0, int(_ALL_HASHES * min(1.5 * most / joiner.inputs[name].rows, 1)) + 1
    keys = joiner.work.few_keys(rows, KEY)
    while start < _ALL_HASHES:
        wanted: pl.Series | range = range(start, stop)
        if keys is not None:
            hashes = pl.Series(stable_hashes(keys))
            wanted = keys.filter(hashes.cast(pl.Int64).is_between(start, stop, "left"))
        events = joiner.events(name, wanted)
        inner = {low.place.real for low, _ in key_spans(rows, events) if low}
        edges = [start, *sorted(each for each in inner if start < each < stop), stop]
        yield from ((events, *ends) for ends in pairwise(map(key_start, edges)))
        start, stop = stop, 4 * stop


def _some_rows(most: int, held: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    """Keep of each key's distinct cut-offs the last, and others from all over."""
    rows = pl.concat([held, more]).unique()
    chance = pl.lit(pl.Series(scrambled(rows[CUT_OFF].to_numpy().view(np.uint64))))
    is_last = pl.col(CUT_OFF) == pl.col(CUT_OFF).max().over(KEY)
    ranked = rows.sort(~is_last, chance, CUT_OFF)
    return ranked.filter(pl.int_range(pl.len()).over(KEY) < most)


def _last_events(most: int, events: pl.DataFrame) -> pl.DataFrame:
    """Keep each key's latest events. Among those at one time, their values decide."""
    if TIME in events and len(events) > most:
        events = events.filter(pl.col(TIME).rank("min", descending=True).over(KEY) <= most)
    is_long = events.select(pl.len().over(KEY) > most).to_series()
    if not is_long.any():
        return events
    long = events.filter(is_long)
    texts = long.select(pl.concat_str(pl.all().cast(pl.String).fill_null(""))).to_series()
    order = [*([long[TIME]] if TIME in long else []), pl.Series(stable_hashes(texts)), texts]
    long = long.sort([pl.lit(each) for each in order], descending=True)
    return pl.concat(
        [events.filter(~is_long), long.filter(pl.int_range(pl.len()).over(KEY) < most)]
    )


# Where the user gives no rows, or no link


def key_rows(link: Link, table: Table, as_of: AsOf, folder: str, run: Run = map) -> Table:
    """Return a table of each key that has an event before `as_of`, in order.

    It is kept in `folder`, and the same inputs find it there again.
    """
    source = Input(table.source, table)
    held = table.require(list(link.by.values()), "`by`")
    as_main = replace(link, by={own: own for own in held}, of=None)
    relation, clock = _linked(table.source, as_main, source, source) if table.rows else (None, None)
    cut_off = np.inf
    if clock:
        if as_of is None or (isinstance(as_of, str) and match([as_of], table.columns)):
            raise UserError(
                f"The rows are the keys of {table.source}, so they need one cut-off for all. Give "
                "as_of (--as-of) as a time or a number, or give the rows."
            )
        cut_off = cut_offs({"": [0]}, Relations(None, {"": Relation(link)}, clock), as_of)[0]
    digest = formats.digest(METHOD, table.fingerprint, list(link.by.items()), link.time, cut_off)
    state = f"{folder}/keys/{digest}"
    if relation and not fs.exists(f"{state}/{NOTE}"):
        types = {
            ours: pa.int64()
            if all(map(pa.types.is_integer, own := table.columns[held[theirs]].arrow_types))
            and pa.uint64() not in own
            else pa.timestamp("us", "UTC")
            if relation.key_types.get(theirs) == "time"
            else pa.string()
            for ours, theirs in link.by.items()
        }
        names = [*held, *filter(None, [link.time_column])]
        convert = partial(_keys_before, link, relation, clock, cut_off)
        parts = source.parts(names, "`by`", convert, 8).then(pl.DataFrame.unique)
        with scratch(folder, run) as work:
            keys = work.sort(parts, _natural_order)
            cuts = [Cut(place) for place in dict.fromkeys(cut.place for cut in keys.cuts())]
            spans = list(enumerate(pairwise([None, *cuts, None]))) if keys.rows else []
            work.each(partial(_write_keys, state, pa.schema(types), keys), spans, keys.rows * 8)
        if spans:
            mark_as_used(state, digest)
    if not fs.exists(f"{state}/{NOTE}"):
        before = f" before {as_of}" if clock else ""
        raise UserError(f"{table.source} has no event with a key{before}, so there are no rows.")
    mark_as_used(state, digest)
    # The files' names stand for their content, so their times do not count.
    files = [replace(file, mtime_ns=None) for file in Files([state]).files(folder)]
    return scan(Files([]).only(files, f"the keys of {table.source}"), folder)


def _keys_before(
    link: Link, relation: Relation, clock: Clock | None, cut_off: float, batch: Columns, first: int
) -> pl.DataFrame:
    if clock and (time := link.time_column):
        times = as_times(batch[time], repr(time), clock)
        times = end_of_day(times, relation.day_zone) if relation.day_zone else times
        batch = taken(batch, pl.Series(times < cut_off))
    parts = ({own: relation.key_types.get(own)} for own in link.by.values())
    keys = {str(place): as_keys(batch, part) for place, part in enumerate(parts)}
    return pl.DataFrame(keys).drop_nulls().unique()


def _natural_order(keys: pl.DataFrame) -> np.ndarray:
    """Order keys as text, but whole numbers first and by their size."""
    text = pl.all()
    length = text.str.len_bytes().cast(pl.String).str.zfill(4)
    padded = pl.when(text.str.contains("^[0-9]+$")).then(length).otherwise(pl.lit("_")) + text
    return keys.select(pl.concat_str(padded, separator="\t")).to_series().to_numpy()


def _write_keys(
    state: str, schema: pa.Schema, keys: Sorted, task: tuple[int, tuple[Cut, Cut]]
) -> None:
    number, span = task
    own = keys.read(*span).unique()
    columns = [
        (each.cast(pl.Int64) if pa.types.is_timestamp(held) else each).to_arrow().cast(held)
        for each, held in zip(own[np.argsort(_natural_order(own))], schema.types, strict=True)
    ]
    with fs.writing(f"{state}/{number:06}-{state[-16:]}.parquet") as file:
        pq.write_table(pa.table(columns, schema), file, row_group_size=65_536)


def match_rate(rows: Table, link: Link, table: Table) -> float:
    """Return the share of the rows that find any row of the table, judged by a sample of them."""
    source = Input(table.source, table)
    relation, _ = _linked(table.source, replace(link, time=None), Input(rows.source, rows), source)
    ours, theirs = (
        {pair[side]: relation.key_types.get(pair[1]) for pair in link.by.items()} for side in (0, 1)
    )
    batches = read_sample(rows.sample(MATCHED_ROWS), list(ours))
    keys = pl.concat([pl.Series(dtype=pl.String), *(as_keys(b, ours) for b in batches)])
    unmatched = keys.drop_nulls()
    for part in source.parts(list(theirs), "`by`", lambda b, _: as_keys(b, theirs).to_frame(), 1):
        if not len(unmatched := unmatched.filter(~unmatched.is_in(part.to_series().implode()))):
            break
    return (keys.count() - len(unmatched)) / max(len(keys), 1)


def propose_link(rows: Table | None, table: Table, key: Sequence[str]) -> Link:
    """Guess how a table joins the rows, whose `key` may be empty. A UserError says that it cannot.

    `time` is None for a lookup, and also if a table of many rows per key shows no time.
    """
    source = Input(table.source, table)
    types = {name: source.cell_type(name) for name in table.flat_columns}
    ids = [name for name, held in types.items() if held in ("text", "number")]
    if key and len(found := match(list(key), table.columns)) == len(key):
        pairs = {name: found[name] for name in key}
    elif rows is None:
        named = [name for name in ids if re.search(r"(?i:(^|[_ ])(id|key))$|I[Dd]$", name)]
        repeated = [name for name in named if _repeats(table, [name]) >= 1.5]
        if key or not repeated:
            raise UserError(f"Name the column of {table.source} that its events belong to: --key.")
        best = max(
            repeated, key=lambda name: (bool(re.search(_ENTITY, name)), _repeats(table, [name]))
        )
        pairs = {best: best}
    else:
        candidates = [{ours: theirs} for ours, theirs in match(rows.flat_columns, ids).items()]
        if len(key) == 1:
            candidates += [{key[0]: name} for name in ids if re.search("(?i)id|key|no|code", name)]
        rated = [(match_rate(rows, Link(each), table), each) for each in candidates]
        if not (matching := [each for rate, each in rated if rate >= 0.1]):
            raise UserError(
                f"{table.source} has no column whose values are those of {rows.source}."
            )
        pairs = min(
            matching,
            key=lambda each: _repeats(rows, list(each)) * _repeats(table, [*each.values()]),
        )
    is_unique = _repeats(table, list(pairs.values())) == 1
    others = {name: held for name, held in types.items() if name not in pairs.values()}
    times = [name for name, held in others.items() if held == "time"]
    if is_unique and set(pairs) != set(key):
        return Link(pairs)
    if not times and not is_unique:
        times = [n for n, held in others.items() if held == "number" and re.search(_TIME_NAME, n)]
    return Link(pairs, _event_time(table, times) if times else None)


_ENTITY = "(?i)customer|user|client|account|patient|member|household|device|stay|student"


def _repeats(table: Table, names: list[str]) -> float:
    """Return the rows per distinct value of these columns, in a sample."""
    batches = read_sample(table.sample(), names)
    keys = pl.concat(
        [pl.Series(dtype=pl.String), *(as_keys(b, dict.fromkeys(names)) for b in batches)]
    )
    return keys.count() / max(keys.drop_nulls().n_unique(), 1)


def _event_time(table: Table, names: list[str]) -> str:
    """Choose the column that is filled in most often, and of those the one that varies most."""
    batches = list(read_sample(table.sample(MATCHED_ROWS), names))

    def merit(name: str) -> tuple[float, int]:
        own = pl.concat(as_keys(batch, {name: None}) for batch in batches)
        return round(own.count() / len(own), 2), own.n_unique()

    return max(names, key=merit)
