"""The cut-off at which each label was given. Its row is summarised from earlier events only.

A cut-off is held as text, in one spelling, so that equal ones compare as equal.
"""

import io
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.data.arrays import as_array, covered
from tabtransformer.data.keys import AMBIGUOUS, keys_in, read_rows, shown
from tabtransformer.data.names import match
from tabtransformer.data.reading import read_table
from tabtransformer.data.schema import Table
from tabtransformer.data.sources import mark_as_used
from tabtransformer.data.values import (
    Columns,
    ValueType,
    as_series,
    as_text,
    as_written,
    read_numbers,
)
from tabtransformer.errors import UserError, listing
from tabtransformer.related import AS_OF, Relations, related_columns
from tabtransformer.storage import formats, fs

if TYPE_CHECKING:
    from tabtransformer.labels.labeled_table import LabeledTable, Places

log = logging.getLogger(__name__)

PLAIN_AS_OF = "as_of"  # a file of labels may name its cut-offs so, too


def spelled(cells: object, name: str) -> pl.Series:
    """Return cut-offs as text: as in 2026-03-01, 2026-03-01 12:30:00 or 101."""
    numbers, held = read_numbers(as_series(cells), name)
    values = pl.Series(numbers, nan_to_null=True)
    if ValueType.TIME not in held:
        return values.cast(pl.String).str.strip_suffix(".0")
    if len(held) > 1:
        raise UserError(f"{name!r} mixes times and numbers: {listing(held.values())}.")
    times = (values * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us")).cast(pl.String)
    return times.str.strip_suffix(".000000").str.strip_suffix(" 00:00:00")


def seconds(cut_offs: pl.Series) -> np.ndarray:
    """Return spelled cut-offs as numbers, in which times are seconds; NaN where there is none."""
    return read_numbers(cut_offs, AS_OF)[0]


def no_cut_offs(count: int) -> pl.Series:
    return pl.repeat(None, count, dtype=pl.String, eager=True).alias("")


def fixed_cut_off(as_of: str | None) -> str | None:
    """Return `as_of` as a cut-off; None if it is no time or number, and so names a column."""
    try:
        return spelled([as_of], AS_OF)[0] if as_of else None
    except UserError:
        return None


def cut_offs_at(places: "Places", names: Sequence[str]) -> pl.Series:
    """Return each row's cell in the first of these columns that has one."""
    found = no_cut_offs(len(places.rows))
    for table, at in places.by_table():
        for name in match(names, table.columns).values():
            if len(at := at[found.gather(at).is_null().to_numpy()]):
                table.refuse_non_numbers(name)
                batches, order = read_rows(table, [name], places.rows[at]), at.argsort()
                cells = pl.concat(spelled(batch[name], name) for batch in batches)
                found = found.scatter(at[order], cells.gather(order))
    return found


def joining(relations: Relations) -> list[str]:
    """Return the columns that rows need besides their cut-off."""
    return [name for name in relations.needs if name != relations.as_of_column]


def rows_for(relations: Relations, cells: Iterable[pl.Series], cut_offs: pl.Series) -> Columns:
    """Return rows as `relations` take them, from the cells of `joining` and the cut-offs."""
    rows = dict(zip(joining(relations), cells, strict=True))
    return rows | dict.fromkeys(filter(None, [AS_OF, relations.as_of_column]), cut_offs)


def joining_text(relations: Relations, batch: Columns, name: str) -> pl.Series:
    """Return a column of `by` as text: as it is written, if its related table has text there."""
    tables = (relations.tables[each] for each in relations.children(None))
    is_text = any(own.key_types.get(own.link.by.get(name, "")) == "text" for own in tables)
    return as_text(as_series(as_written(batch, name) if is_text else batch[name]), name)


def find_dated_keys(
    shards: Table, key: Sequence[str], column: str, wanted: pl.DataFrame, texts: set[str]
) -> np.ndarray:
    """Return the one row of the shards with each `key` and `cut_off` of `wanted`, or AMBIGUOUS."""
    wanted, parts, start = wanted.with_row_index("place"), [], 0
    for batch in read_table(shards, list(dict.fromkeys([*key, column]))):
        own = {"key": keys_in(batch, key, texts), "cut_off": spelled(batch[column], column)}
        rows = pl.DataFrame(own).with_row_index("row", start)
        parts.append(rows.join(wanted, on=["key", "cut_off"]))
        start += len(rows)
    found, numbers = pl.concat(parts).unique("place", keep="none"), np.full(len(wanted), AMBIGUOUS)
    numbers[found["place"].to_numpy()] = found["row"].to_numpy()
    return numbers


@dataclass(frozen=True)
class Events:
    """The related tables from which labeled rows get more columns."""

    tables: Callable[[], Mapping[str, Table]]  # they are scanned only if they are needed
    as_of: str | None  # a time, a number or a column's name, for labels that have no cut-off
    folder: str | None = None  # keeps the columns, so that a rerun reads no event
    by: tuple[str, ...] = ()  # the columns that join the first table of events

    @property
    def names(self) -> list[str]:
        """The columns that hold a row's cut-off. The first one counts."""
        return [AS_OF, *filter(None, [self.as_of])]

    def cut_offs_of(self, rows: "Places") -> pl.Series:
        """Return the cut-offs that rows have now, whenever they were labeled."""
        found, fixed = cut_offs_at(rows, self.names), fixed_cut_off(self.as_of)
        is_column = any(match([self.as_of or ""], table.columns) for table in rows.tables)
        return found.fill_null(fixed) if fixed and not is_column else found

    def columns(self, rows: Columns, relations: Relations) -> dict[str, pa.Array]:
        """Return the columns that `relations` add to rows, which have their cut-offs in AS_OF."""
        tables = self.tables()
        if self.folder is None:
            return related_columns(rows, relations, tables, None)
        cells = {name: as_series(own).cast(pl.String).to_list() for name, own in rows.items()}
        read = {name: tables[name].fingerprint for name in relations.tables if name in tables}
        kept = f"{self.folder}/{formats.digest(relations.digest, read, cells)}"
        if not fs.exists(uri := f"{kept}/columns.parquet"):
            write_frame(uri, pl.DataFrame(related_columns(rows, relations, tables, None)))
        mark_as_used(kept, "")
        return {each.name: as_array(each) for each in pl.read_parquet(fs.read(uri))}


def related_to(table: "LabeledTable", relations: Relations) -> dict[str, pa.Array]:
    """Return the columns that `relations` add to labeled rows, each at its own cut-off."""
    if not table.events:
        raise UserError(f"The rows of {table.source} need {listing(relations.tables)}.")
    table.require(names := joining(relations), "which joins a related table")
    cells = table.cells(names, partial(joining_text, relations))
    return table.events.columns(rows_for(relations, cells, table.cut_offs), relations)


def check_keys(table: "LabeledTable", relations: Relations, name: str) -> None:
    """Check labels whose rows are the keys of the related table `name`.

    A key with no event is still a row, unless it is empty, or all are so.
    """
    if (keys := table.keys()).has_nulls():
        place = table.lines.describe(keys.is_null().arg_true()[0])
        raise UserError(f"The label in {place} has no {listing(table.key)}. Fill that in.")
    count = f"{name}.count"
    if not table.events or (counts := related_to(table, relations).get(count)) is None:
        return
    if not (is_idle := as_series(counts).fill_null(0) == 0).any():
        return
    idle = keys.filter(is_idle)
    which = f"labels of {table.source}, such as those of {listing(map(shown, idle[:3]))},"
    cause = f"{which} have no row in {name} before their cut-off."
    zeros = "Keys are compared as text, so check for leading zeros that a spreadsheet dropped."
    if is_idle.all():
        raise UserError(f"All {cause} Check the cut-off. {zeros}")
    log.warning("%s %s", f"{len(idle):,}", cause, extra={"once": True})


def entity_of(table: "LabeledTable") -> tuple[str, ...]:
    """Return the columns that name what several labels, at several cut-offs, may be about.

    That is the key without the cut-off. With no key, it is `by` if the rows are snapshots: one for
    each of many values of it, at few cut-offs.
    """
    if not (events := table.events):
        return table.key
    if table.key:
        dates = match(events.names, table.key).values()
        return tuple(name for name in table.key if name not in dates) or table.key
    rows = pl.DataFrame({"by": table.keys(key=events.by), "at": table.cut_offs}).drop_nulls()
    are_snapshots = rows["by"].n_unique() > rows["at"].n_unique() and rows.is_unique().all()
    return events.by if are_snapshots else ()


def are_stated(table: "LabeledTable") -> np.ndarray:
    """Return a mask of the labels that have their cut-off from their own file, or their round."""
    names = [*table.events.names, PLAIN_AS_OF] if table.events else []
    at = np.flatnonzero(~(is_stated := table.picks.rounds > 0))
    is_stated[at] = cut_offs_at(table.lines.take(at), names).is_not_null().to_numpy()
    return is_stated


def refuse_unread_times(table: "LabeledTable", known: Collection[str]) -> None:
    """Refuse a column of earlier times beside labels that state no cut-off: it may be theirs.

    `known` has the columns that are features, or ignored.
    """
    rest = table.take(np.flatnonzero(table.is_answered & ~are_stated(table)))
    for own, at in rest.lines.by_table():
        times = [n for n, column in own.columns.items() if ValueType.TIME in column.value_types]
        for name in sorted({*times} - {*covered(known, own.columns)}):
            cells = seconds(cut_offs_at(rest.lines.take(at), [name]))
            if (cells < seconds(rest.cut_offs.gather(at))).mean() > 0.5:
                raise UserError(
                    f"In {own.source}, {name!r} holds times before the labels' cut-off. If they "
                    f"say when each row was judged, name that column {AS_OF}, or later events "
                    "would give the labels away. If not, list it in data.ignore."
                )


def write_frame(uri: str, rows: pl.DataFrame) -> None:
    rows.write_parquet(sink := io.BytesIO())
    fs.write(uri, sink.getvalue())
