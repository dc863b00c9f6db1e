"""The plan of the joins, which is the same for frames in memory and for tables of any size."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from tabtransformer.data.keys import shown
from tabtransformer.data.names import match
from tabtransformer.data.values import Columns, as_series, without_marks
from tabtransformer.errors import UserError, listing
from tabtransformer.related.cells import (
    DAY,
    AsOf,
    Input,
    Rows,
    as_cells,
    as_datetimes,
    as_keys,
    as_times,
    last_moments,
    read_as_of,
    refuse_damaged_keys,
    taken,
)
from tabtransformer.related.partitions import (
    Parts,
    Sorted,
    Work,
    meet,
    stable_hashes,
)
from tabtransformer.related.relations import (
    AS_OF,
    CellType,
    Dates,
    Relation,
    Relations,
)
from tabtransformer.related.summaries import CUT_OFF, KEY, TIME, Output, Summariser

log = logging.getLogger(__name__)

ROW, OWNER, SINCE = "_row", "_owner", "_since"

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
            otherwise = read_as_of(as_of, relations.clock, rows.names)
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
    """Rows with their related tables. The `Parts` that it returns are computed only when read."""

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
        for name, own in relations.tables.items():
            parent = self.inputs[own.link.of] if own.link.of else self.main
            for ours, theirs in own.link.by.items():
                refuse_damaged_keys((parent, ours), (self.inputs[name], theirs))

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
        convert = partial(related_rows, name, relation, self.relations.clock, keys, wanted)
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
                width = output_width(summariser.outputs)
                yield meet(*self.with_events(name), partial(_summarised, summariser), width)

    def no_match(self, name: str) -> UserError:
        link = self.relations.link(name)

        def examples(source: Input, names: Iterable[str]) -> str:
            held = source.require(list(names), "").values()
            found = ((own, next(source.batches(own), pl.Series()).head(99)) for own in held)
            return " and ".join(
                f"{own!r} holds {listing(first.unique(maintain_order=True).head(3)) or 'nothing'}"
                for own, first in found
            )

        ours = examples(self.inputs[link.of] if link.of else self.main, link.by)
        theirs = examples(self.inputs[name], link.by.values())
        return UserError(
            f"No row of {name} matches any of {link.of or 'the main table'}. There {ours}, and in "
            f"{name} {theirs}. Check `by`, and that both write it alike."
        )


def output_width(outputs: Mapping[str, Output]) -> int:
    """Count a row of outputs in cells of an input. A summary is small, and a mix holds many."""
    return int(1 + sum({"cell": 1, "mix": 12}.get(own.kind, 0.25) for own in outputs.values()))


# What is done to each part


def _main_rows(
    keys: Mapping[str, Mapping[str, CellType | None]], cut_offs: CutOffs, batch: Columns, first: int
) -> pl.DataFrame:
    own = pl.DataFrame({column: as_keys(batch, types) for column, types in keys.items()})
    numbers = np.arange(first, first + len(own))
    return own.with_columns(pl.Series(ROW, numbers), _cut_off=cut_offs.read(batch, len(own)))


def related_rows(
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
        times = last_moments(times, relation.dates) if relation.dates else times
        columns[TIME] = pl.Series(times, nan_to_null=True)
    columns |= {column: as_keys(batch, types) for column, types in keys.items()}
    prefix = f"{name}." if link.is_lookup else ""
    try:
        for column, held in relation.types.items():
            own = as_cells(batch, column, held, marks)
            is_single = column in relation.singles
            columns[prefix + column] = own.cast(pl.Float32).cast(pl.Float64) if is_single else own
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
    """Other times become seconds from the event's."""
    columns = {name: rows[name] for name in (KEY, TIME, *types) if name in rows}
    for name, held in types.items() if TIME in rows and clock == "time" else ():
        if held == "time":
            own = rows[name].to_numpy()
            own = np.where(own % DAY == 0, last_moments(own, Dates()), own) - rows[TIME].to_numpy()
            columns[name] = pl.Series(own.round(6), nan_to_null=True)
    return pl.DataFrame(columns)


def _as_outputs(types: Mapping[str, CellType], rows: pl.DataFrame) -> pl.DataFrame:
    columns = {name: rows[name] for name in (ROW, *types)}
    for name, held in types.items():
        if held == "boolean":
            columns[name] = rows[name] != 0
        elif held == "time":
            columns[name] = as_datetimes(rows[name].to_numpy())
    return pl.DataFrame(columns)


def _summarised(
    summariser: Summariser, rows: pl.DataFrame, slices: Iterable[pl.DataFrame]
) -> pl.DataFrame:
    return summariser.summarise(rows.select(KEY, CUT_OFF), slices).with_columns(rows[ROW])
