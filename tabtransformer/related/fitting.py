"""Settling `Relations` from the tables, and refusing those that would leak or match nothing."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from tabtransformer.data.arrays import covered
from tabtransformer.data.keys import shown
from tabtransformer.data.names import match
from tabtransformer.data.values import ValueType
from tabtransformer.errors import UserError, listing
from tabtransformer.related.cells import AsOf, Input, Rows
from tabtransformer.related.joiner import OWNER, ROW, SINCE, Joiner, by, one_row_each
from tabtransformer.related.partitions import (
    HASH,
    Cut,
    Run,
    Sorted,
    key_spans,
    meet,
    scratch,
)
from tabtransformer.related.relations import (
    AS_OF,
    CellType,
    Clock,
    Link,
    Relation,
    Relations,
    check_links,
)
from tabtransformer.related.sample import sample
from tabtransformer.related.summaries import CUT_OFF, KEY, TIME, Summariser
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

_RESERVED = {"", KEY, TIME, CUT_OFF, AS_OF, HASH, OWNER, ROW, SINCE}  # no name, or one of ours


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
        own, clocks[name] = linked(name, link, inputs[link.of] if link.of else main, source)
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
        types = dict(sorted(types.items()))
        singles = tuple(n for n in types if types[n] == "number" and source.is_single(n))
        own = replace(own, types=types, null_values=tuple(marks), singles=singles)
        tables[name] = replace(own, held=tuple(sorted(source.names)))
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


def linked(name: str, link: Link, parent: Input, source: Input) -> tuple[Relation, Clock | None]:
    """Settle how a table's keys and times are read."""
    ours = parent.require(list(link.by), f"`by` of {name}")
    theirs = source.require(list(link.by.values()), f"`by` of {name}")
    key_types: dict[str, CellType] = {}
    for our, their in link.by.items():
        both = [parent.column(ours[our]).value_types, source.column(theirs[their]).value_types]
        if both[0].keys() | both[1].keys() in ({ValueType.TIME}, {ValueType.TIME, ValueType.TEXT}):
            key_types[their] = "time"
        elif all(ValueType.TEXT in held for held in both):
            key_types[their] = "text"
    if not link.time_column:
        return Relation(link, key_types=key_types), None
    (time,) = source.require([link.time_column], f"`time` of {name}").values()
    if (clock := source.clock(time)) is None:
        raise UserError(f"The column {time!r}, the `time` of {name}, is empty in every row.")
    dates = source.dates(time) if clock == "time" else None
    return Relation(link, key_types=key_types, dates=dates), clock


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
    if held == "text" and role is None and (remark := source.remark(name)):
        log.warning("In %s, the column %r holds %s.", source.name, name, remark)
    if held is None or role in ("categorical", "text"):
        return held and "text"
    if role == "numeric":
        return "number" if held == "text" else held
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
        keys = parents.then(lambda rows: rows.select(pl.col(by(name)).alias(KEY).unique()))
        is_matched = len(_matching(next(iter(keys)), own.slices())) or any(
            map(len, meet(work.by_key(keys, KEY, np.inf), own, _matching, 1))
        )
        if not is_matched:
            raise joiner.no_match(name)
    elif link.of and not joiner.relations.link(link.of).is_lookup:
        owners = joiner.owners(name, None)
        work.each(partial(_check_owners, name, link, owners), key_spans(owners), owners.rows * 3)


def _matching(keys: pl.DataFrame, slices: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Return the keys that are in the first slice that has any."""
    return next(filter(len, (keys.join(each, on=KEY, how="semi") for each in slices)), keys.clear())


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
    rows, events = sample(joiner, name)
    # A time after its event was filled in later, and even which cells have one tells the future.
    times = [column for column, held in relations.cells(name).items() if held == "time"]
    later = [c for c in times if is_dated and c not in by_column and (events[c] > 0).any()]
    summariser = Summariser.fit(name, rows, events.drop(later), is_dated=is_dated, roles=by_column)
    why = dict.fromkeys(later, "later than its event, so it may tell the future")
    summariser = replace(summariser, left_out=summariser.left_out | why)
    tables = {**relations.tables, name: replace(relations.tables[name], summariser=summariser)}
    for full in sources.keys() - set(summariser.columns):
        own, column = sources[full]
        types = {each: held for each, held in tables[own].types.items() if each != column}
        tables[own] = replace(tables[own], types=types)
    return replace(relations, tables=tables)
