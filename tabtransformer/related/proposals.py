"""What stands in where the user gives no rows, or does not say how a table joins them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import PurePosixPath

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.data.keys import parts_of
from tabtransformer.data.names import match
from tabtransformer.data.reading import read_sample
from tabtransformer.data.scan import scan
from tabtransformer.data.schema import SAMPLE_ROWS, Table
from tabtransformer.data.sources import NOTE, Files, mark_as_used
from tabtransformer.data.values import as_series, read_numbers
from tabtransformer.errors import UserError
from tabtransformer.related.cells import AsOf, Input, as_keys, read_as_of
from tabtransformer.related.fitting import linked
from tabtransformer.related.joiner import related_rows
from tabtransformer.related.joining import METHOD
from tabtransformer.related.partitions import (
    Cut,
    Run,
    Sorted,
    scratch,
)
from tabtransformer.related.relations import CellType, Link, Relation
from tabtransformer.related.summaries import KEY, TIME
from tabtransformer.storage import formats, fs

MATCHED_ROWS, LEAST_MATCHED = 50_000, 0.1
_ID = r"(?i:(^|[_ ])(id|key|no|number|code))$|I[Dd]$"  # the end of a key's name
_ENTITY = "(?i)customer|user|client|account|patient|member|household|device|stay|student"
_TIME = r"(?i)time|date|(^|_)(at|ts|day|week|month|year|hour|minute|second|step|period)s?($|_)"
_NOT_WHEN = "(?i)sched|plan|due|expect|expir|until|next|updat|modif|load|ingest|export|sync"


def key_rows(link: Link, table: Table, as_of: AsOf, folder: str, run: Run = map) -> Table:
    """Return a table of each key that has an event before `as_of`, in order.

    It is kept in `folder`, and the same inputs find it there again.
    """
    source, theirs = Input(table.source, table), list(link.by.values())
    if not table.rows:
        raise UserError(f"{table.source} has no event, so there are no rows.")
    relation, clock = linked(table.source, Link.parse(theirs, link.time), source, source)
    if clock and (as_of is None or match([str(as_of)], table.columns)):
        raise UserError(
            f"The rows are the keys of {table.source}, so they need one cut-off for all. Give "
            "as_of (--as-of) as a time or a number, or give the rows."
        )
    cut_off = read_as_of(as_of, clock, []) if clock else np.inf
    digest = formats.digest(METHOD, table.fingerprint, list(link.by.items()), link.time, cut_off)
    state = f"{folder}/keys/{digest}"
    if not fs.exists(f"{state}/{NOTE}"):
        types = [_key_type(source, name, relation) for name in theirs]
        convert = partial(related_rows, table.source, relation, clock, {}, None)
        parts = source.parts([*theirs, *filter(None, [link.time_column])], "`by`", convert, 8)
        with scratch(folder, run) as work:
            keys = work.sort(parts.then(partial(_keys_before, cut_off, len(types))), _natural_order)
            if not keys.rows:
                before = f" before {as_of}" if clock else ""
                raise UserError(f"{table.source} has no event{before}, so there are no rows.")
            cuts = [Cut(place) for place in dict.fromkeys(cut.place for cut in keys.cuts())]
            write = partial(_write_keys, state, pa.schema(zip(link.by, types, strict=True)), keys)
            work.each(write, list(enumerate(pairwise([None, *cuts, None]))), keys.rows * 8)
    mark_as_used(state, digest)
    # The files' names stand for their content, so their times do not count.
    files = [replace(file, mtime_ns=None) for file in Files([state]).files(folder)]
    return scan(Files([]).only(files, f"the keys of {table.source}"), folder)


def _key_type(source: Input, name: str, relation: Relation) -> pa.DataType:
    if relation.key_types.get(name) == "time":
        return pa.timestamp("us", "UTC")
    held = source.column(source.require([name], "`by`")[name]).arrow_types
    return (
        pa.int64()
        if all(map(pa.types.is_integer, held)) and pa.uint64() not in held
        else pa.string()
    )


def _keys_before(cut_off: float, count: int, events: pl.DataFrame) -> pl.DataFrame:
    events = events.filter(pl.col(TIME) < cut_off) if TIME in events else events
    return pl.DataFrame(parts_of(events[KEY].unique(), count))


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
    with fs.writing(f"{state}/{number:06}-{PurePosixPath(state).name}.parquet") as file:
        pq.write_table(pa.table(columns, schema), file, row_group_size=65_536)


def _sampled_keys(table: Table, types: Mapping[str, CellType | None], rows: int) -> pl.Series:
    batches = read_sample(table.sample(rows), list(types))
    return pl.concat([pl.Series(dtype=pl.String), *(as_keys(each, types) for each in batches)])


def match_rate(rows: Table, link: Link, table: Table) -> float:
    """Return the share of the rows that find any row of the table, judged by a sample of them."""
    source = Input(table.source, table)
    types = linked(table.source, Link(link.by), Input(rows.source, rows), source)[0].key_types
    theirs = {name: types.get(name) for name in link.by.values()}
    keys = _sampled_keys(rows, {ours: theirs[name] for ours, name in link.by.items()}, MATCHED_ROWS)
    unmatched = keys.drop_nulls()
    for part in source.parts([*theirs], "`by`", lambda own, _: as_keys(own, theirs).to_frame(), 1):
        if not len(unmatched := unmatched.filter(~unmatched.is_in(part.to_series().implode()))):
            break
    return (keys.count() - len(unmatched)) / max(len(keys), 1)


def propose_link(rows: Table | None, table: Table, key: Sequence[str]) -> Link:
    """Guess how a table joins the rows, whose `key` may be empty. A UserError says that it cannot.

    `time` is None for a lookup, and also if a table of many rows per key shows no time.
    """
    source = Input(table.source, table)
    types = {name: source.cell_type(name) for name in table.flat_columns}
    pairs = _by(rows, table, key, [n for n, held in types.items() if held in ("text", "number")])
    is_unique = _repeats(table, pairs.values()) == 1
    if is_unique and set(pairs) != set(key):
        return Link(pairs)
    # One dated row per key, such as a cancellation, is an event too: looked up, it could leak.
    others = {name: held for name, held in types.items() if name not in pairs.values()}
    times = [name for name, held in others.items() if held == "time"]
    if not times and not is_unique:
        times = [
            name for name, held in others.items() if held == "number" and re.search(_TIME, name)
        ]
    return Link(pairs, max(times, key=partial(_merit_as_time, table), default=None))


def _by(rows: Table | None, table: Table, key: Sequence[str], ids: list[str]) -> dict[str, str]:
    """Pair columns whose names mean the same thing and whose values match. Values alone would
    not do: any two columns of ids from 1 upwards match."""
    found = match(list(key), table.columns)
    if key and len(found) == len(key) and (rows is None or _stem(key[0]) or len(key) > 1):
        return found
    if rows is None:
        named = [name for name in ids if re.search(_ID, name) and _repeats(table, [name]) >= 1.5]
        if key or not named:
            raise UserError(f"Name the column of {table.source} that its events belong to: --key.")
        best = max(
            named, key=lambda name: (bool(re.search(_ENTITY, name)), _repeats(table, [name]))
        )
        return {best: best}
    pairs = [
        {ours: theirs}
        for ours in rows.flat_columns
        for theirs in ids
        if _meaning(ours, rows) == _meaning(theirs, table)
    ]
    matching = [each for each in pairs if match_rate(rows, Link(each), table) >= LEAST_MATCHED]
    of_key = [each for each in matching if list(each) == list(key)]
    if key and len(found) == len(key) and not of_key and _repeats(table, found.values()) > 1:
        return found
    if not matching:
        raise UserError(f"{table.source} has no column whose values are those of {rows.source}.")
    return min(of_key or matching, key=lambda by: _repeats(rows, by) * _repeats(table, by.values()))


def _stem(name: str) -> str:
    return re.sub(r"[\W_]|s$", "", re.sub(_ID, "", name).casefold())


def _meaning(name: str, table: Table) -> str:
    """Return `customer` for customer_id, and for the column `id` of customers.parquet."""
    return _stem(name) or _stem(PurePosixPath(table.source).name.partition(".")[0])


def _repeats(table: Table, names: Iterable[str]) -> float:
    """Return the rows per distinct value of these columns, in a sample."""
    keys = _sampled_keys(table, dict.fromkeys(names), SAMPLE_ROWS).drop_nulls()
    return len(keys) / max(keys.n_unique(), 1)


def _merit_as_time(table: Table, name: str) -> tuple[float, bool, float]:
    """Prefer the column that is filled in most often, then one that is no plan or edit.

    Of those take the latest, since an earlier one would let events in before they were known.
    """
    batches = read_sample(table.sample(MATCHED_ROWS), [name])
    own = np.concatenate([read_numbers(as_series(batch[name]), name)[0] for batch in batches])
    is_held = ~np.isnan(own)
    latest = float(np.median(own[is_held])) if is_held.any() else -np.inf
    is_dated = Input(table.source, table).cell_type(name) == "time"  # numbers differ in their units
    merit = latest if is_dated else len(np.unique(own))
    return round(float(is_held.mean()), 2), not re.search(_NOT_WHEN, name), merit
