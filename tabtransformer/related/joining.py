"""Adding the related tables' columns to rows in memory, or to a scanned table."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.data.arrays import as_array
from tabtransformer.data.schema import Added, Table
from tabtransformer.data.sources import mark_as_used
from tabtransformer.data.values import Columns
from tabtransformer.related.cells import DAY, AsOf, Input, Rows, as_datetimes
from tabtransformer.related.joiner import ROW, CutOffs, Joiner, output_width
from tabtransformer.related.partitions import (
    Cut,
    Run,
    Sorted,
    Work,
    meet,
    part_rows,
    scratch,
)
from tabtransformer.related.relations import UNKNOWN_ZONE, Dates, Relations
from tabtransformer.related.summaries import CUT_OFF, KEY, TIME
from tabtransformer.storage import formats, fs

METHOD = 1  # raise it when the same inputs would give other columns
GROUP_ROWS = 16_384  # in a row group of added columns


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
            spell = partial(_spell_event, shown, relations.clock, relation.dates)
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
    columns: Sequence[str], clock: str | None, dates: Dates | None, event: Mapping[str, float]
) -> str:
    when = f"{event[TIME]:.15g}"
    if clock == "time":
        zone = dates.zone if dates and dates.zone != UNKNOWN_ZONE else "UTC"
        moment = as_datetimes(np.array([event[TIME] - DAY / 2 * bool(dates)]))  # a date's noon
        when = moment.dt.convert_time_zone(zone).dt.to_string("%F" if dates else "%F %R")[0]
    values = {name: own for name in columns if (own := event[name]) is not None}
    said = [f"{n}={v[:40] if isinstance(v, str) else format(v, '.7g')}" for n, v in values.items()]
    return f"{when}: {', '.join(said[:8])}{', ...' * (len(said) > 8)}" if said else when


# Tables of any size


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
    digest, file_rows = formats.digest(METHOD, *inputs), part_rows(output_width(relations.outputs))
    state = f"{folder}/columns/{digest}-{file_rows}"
    added = Added(state, frozenset(relations.outputs), file_rows)
    files = range(max(-(-table.rows // file_rows), 1))
    if not {f"{state}/{name}" for name in fs.names_in(state)}.issuperset(map(added.uri, files)):
        with scratch(folder, run) as joiner.work:
            results = [joiner.work.sort(parts, _row_numbers) for parts in joiner.results()]
            effort = sum(each.rows * each.width for each in results)
            joiner.work.each(partial(_write_added, added, results), files, effort)
    mark_as_used(state, digest)
    filesystem, path = fs.locate(added.uri(0))
    return table.adding(added, pq.read_schema(path, filesystem=filesystem), digest)


def _row_numbers(rows: pl.DataFrame) -> np.ndarray:
    return rows[ROW].to_numpy()


def _write_added(added: Added, results: Sequence[Sorted], number: int) -> None:
    low, high = Cut(number * added.file_rows), Cut((number + 1) * added.file_rows)
    parts = [each.read(low, high).sort(ROW).drop(ROW).to_dict() for each in results]
    table = pl.DataFrame({name: own for part in parts for name, own in part.items()}).to_arrow()
    with fs.writing(added.uri(number)) as file:
        pq.write_table(table, file, row_group_size=GROUP_ROWS, use_dictionary=False)
