"""Related tables as Python and requests give them: frames, paths, or each row's own objects."""

import os
import tempfile
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from tabtransformer.data.arrays import as_array, column_names, frame_columns, is_struct, keys_of
from tabtransformer.data.names import match
from tabtransformer.data.reading import read_sample, read_table
from tabtransformer.data.scan import scan
from tabtransformer.data.schema import Table
from tabtransformer.data.sources import Files
from tabtransformer.data.values import Columns, as_series, without_marks
from tabtransformer.errors import UserError, listing, suggestion
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.related import Link, Relation, Relations, cut_offs, related_columns
from tabtransformer.related.cells import DAY, AsOf, Input, Rows, as_datetimes, as_keys, as_times

Related = Mapping[str, Any] | None  # by name: a frame, a path, or a pipeline file's entry

ENTRY_KEYS = ("path", "rows", "by", "time", "of")
# Events have ended if none came for twice their longest pause, and for this share of their span.
QUIET_SHARE = 0.05
FEWEST_TIMES = 3
_ROW, _PLACE, _OWNER = "_row", "_place", "_owner"  # keys that tie objects to what holds them


def used_relations(vocabulary: Vocabulary) -> Relations | None:
    """Return the relations without the tables that no feature is read from."""
    return vocabulary.used_relations


def refuse_unknown(vocabulary: Vocabulary, names: Collection[str], as_of: AsOf, given: str) -> None:
    """Refuse tables or a cut-off that would have no effect. `given` spells both arguments."""
    # A stored model has forgotten the tables that it ignores, but not their columns' names.
    ignored = {part for name in vocabulary.unused for part in name.split(".")[:-1]}
    if not (relations := vocabulary.relations):
        if not ignored.issuperset(names) or (as_of is not None and not names):
            raise UserError(f"The model was fitted with no related table. Leave out {given}.")
    elif unknown := [name for name in names if name not in {*relations.tables, *ignored}]:
        raise UserError(
            f"The model has no related table {listing(unknown)}, only {listing(relations.tables)}."
            + suggestion(str(unknown[0]), relations.tables)
        )


def with_related_columns(frame: Any, vocabulary: Vocabulary, related: Related, as_of: AsOf) -> Any:
    """Return a frame that has all of a vocabulary's columns. The related ones are computed anew."""
    given, links = split_entries(related)
    refuse_unknown(vocabulary, [*given, *links], as_of, "related and as_of")
    if not (relations := used_relations(vocabulary)):
        return frame
    for name in links.keys() & relations.tables.keys():
        if links[name] != (own := relations.link(name)):
            raise UserError(
                f"The model joins {name} by {listing(own.by)}, with time={own.time!r} and "
                f"of={own.of!r}. Give only its rows, as in related={{{name!r}: frame}}."
            )
    own_names = [name for name in vocabulary.columns if name not in relations.outputs]
    return frame_columns(frame, own_names) | added_columns(frame, relations, given, as_of)


def added_columns(
    frame: Any, relations: Relations, given: Mapping[str, Any], as_of: AsOf
) -> dict[str, pa.Array]:
    """Return the relations' outputs. A table that is not `given` is looked for in the frame."""
    links = {name: relations.link(name) for name in relations.tables}
    rows, carried = take_carried(frame, links, given)
    if carried:
        relations = _tied(rows, carried, relations)
    with opened({name: given[name] for name in links if name in given}) as tables:
        objects = {name: own.columns for name, own in carried.items()}
        added = related_columns(rows, relations, tables | objects, as_of)
        for doubt in doubts(rows, added, relations, tables, as_of):
            warnings.warn(doubt, stacklevel=5)
    return added


# Frames and paths


def split_entries(related: Related) -> tuple[dict[str, Any], dict[str, Link]]:
    """Return each table's frame or path, and the links of those that are given with `by`."""
    if related is not None and not isinstance(related, Mapping):
        raise UserError('Give related as a dict by name, as in related={"purchases": frame}.')
    tables, links = {}, {}
    for name, entry in (related or {}).items():
        if is_entry(entry):
            if unknown := [key for key in entry if key not in ENTRY_KEYS]:
                hint = suggestion(str(unknown[0]), ENTRY_KEYS)
                raise UserError(
                    f"related[{name!r}] takes {listing(ENTRY_KEYS)}, not {listing(unknown)}.{hint}"
                )
            if "by" in entry:
                links[name] = Link.parse(entry["by"], entry.get("time"), entry.get("of"))
            if "path" in entry and "rows" in entry:
                raise UserError(f"related[{name!r}] has both path and rows. Give one.")
            entry = entry.get("rows", entry.get("path"))
        if entry is not None:
            tables[name] = entry
    return tables, links


def is_entry(given: Any) -> bool:
    """Tell `{"rows": frame, "by": "id"}` from a frame that is a dict of columns."""
    if not isinstance(given, Mapping):
        return False
    return given.keys() <= {*ENTRY_KEYS} or any(isinstance(each, str) for each in given.values())


def paths_in(given: Any) -> list[str]:
    """Return a table's path or paths; none if it is a frame."""
    each = given if isinstance(given, list | tuple) else [given]
    are_paths = all(isinstance(path, str | os.PathLike) for path in each)
    return [os.path.expanduser(path) for path in each] if are_paths else []


@contextmanager
def opened(given: Mapping[str, Any]) -> Iterator[dict[str, Rows]]:
    """Yield the tables, with a scanned one for each path. Copies of text files go afterwards."""
    with ExitStack() as held:
        tables = dict(given)
        for name, table in given.items():
            if paths := paths_in(table):
                copies = held.enter_context(tempfile.TemporaryDirectory(prefix="tt-related-"))
                tables[name] = scan(Files(paths), copies)
            elif isinstance(table, pl.LazyFrame):
                tables[name] = table.collect()
        yield tables


# Each row's own objects


@dataclass(frozen=True)
class Carried:
    """A related table whose rows came as objects, in the main rows or in another table's."""

    columns: dict[str, pa.Array]
    holder: str | None  # that other table
    lengths: np.ndarray  # how many objects each of the holder's rows has

    @classmethod
    def of(cls, name: str, link: Link, cells: pa.Array, holder: str | None) -> Self:
        """Flatten lists of objects. A lookup may also be one object, or null for none."""
        is_list = hasattr(cells.type, "value_field")
        if cells.null_count and not link.is_lookup:
            raise UserError(
                f"{name!r} is absent in {cells.null_count:,} of {len(cells):,} row(s). Give each "
                "its events as a list of objects, and [] if it has none."
            )
        if is_list:
            objects = as_array(cells.flatten())
            lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        else:
            objects, lengths = cells.drop_null(), cells.is_valid().to_numpy(False).astype(int)
        are_objects = is_struct(objects.type) and not objects.null_count
        if len(objects) and not (are_objects and (is_list or link.is_lookup)):
            what = "one object" if link.is_lookup else "a list of objects, one for each event"
            raise UserError(f"Each cell of {name!r} must hold {what}.")
        fields = zip(objects.type.names, objects.flatten(), strict=True) if len(objects) else ()
        columns = dict(fields)
        if (time := columns.get(link.time_column)) is not None and time.null_count:
            raise UserError(
                f"{link.time!r} is absent in {time.null_count:,} of the objects under {name!r}. "
                "Give each event its time, or leave it out."
            )
        return cls(columns, holder, lengths)

    @property
    def owners(self) -> np.ndarray:
        """For each object, the holder's row that has it."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)


def carries(frame: Any, name: str) -> bool:
    """Say whether a frame has objects, or lists of them, under this name."""
    if name not in (keys_of(frame) or ()):
        return False
    return pa.types.is_nested(frame_columns(frame, [name])[name].type)


def take_carried(
    frame: Any, links: Mapping[str, Link], given: Collection[str]
) -> tuple[dict[str, Any], dict[str, Carried]]:
    """Return a frame's other columns, and the tables that it holds in place of `given` ones."""
    frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
    rows = {str(key): frame[key] for key in keys_of(frame) or ()}
    carried: dict[str, Carried] = {}
    for name in sorted(links, key=lambda name: _depth(name, links)):
        if name in given:
            continue
        parent = carried.get(of := links[name].of or "")
        if parent and (name in parent.columns or not parent.lengths.any()):
            cells = as_array(parent.columns.pop(name, []))
            carried[name] = Carried.of(name, links[name], cells, of)
        elif name in rows:
            carried[name] = Carried.of(name, links[name], as_array(rows.pop(name)), None)
        else:
            inner = f", or each of its {of} an object" if parent and links[name].is_lookup else ""
            raise UserError(
                f"The related table {name!r} is needed, and a model stores none of its rows. Give "
                f"related={{{name!r}: frame}}. Or, as in a request, give each row a list of "
                f"objects{inner} under {name!r}."
            )
    return rows, carried


def _depth(name: str, links: Mapping[str, Link]) -> int:
    return 1 + _depth(parent, links) if (parent := links[name].of) else 0


def _tied(rows: dict[str, Any], carried: Mapping[str, Carried], relations: Relations) -> Relations:
    """Give objects keys that tie them to their holders, so that no row sees another's.

    The keys are added in place, and the returned relations join by them.
    """
    tables = dict(relations.tables)
    for name, own in carried.items():
        link, owners = relations.link(name), own.owners
        holder = carried[own.holder].columns if own.holder else rows
        if own.holder == link.of:
            _refuse_strangers(name, relations.tables[name], holder, own)
            link = replace(link, by={_PLACE: _OWNER})
        elif not link.is_lookup and relations.link(str(link.of)).is_lookup:
            link = replace(link, by={_PLACE: _OWNER}, of=None)
        elif link.of in carried:
            link = replace(link, by={_ROW: _ROW, **link.by})
        else:
            raise UserError(f"Give {name} as {link.of} is given: as a whole table, in related.")
        holder[_PLACE] = pa.array(np.arange(len(own.lengths)))
        rows[_ROW] = rows[_PLACE]
        own.columns.update({_OWNER: pa.array(owners), _ROW: holder[_ROW].take(owners)})
        tables[name] = replace(tables[name], link=link)
    return replace(relations, tables=tables)


def _refuse_strangers(name: str, relation: Relation, holder: Columns, own: Carried) -> None:
    """Refuse an object whose `by`, which it need not have, says that it is another row's."""
    for ours, theirs in relation.link.by.items():
        if ours in holder and theirs in own.columns:
            held = relation.key_types.get(theirs)
            expected = as_keys(holder, {ours: held}).gather(own.owners)
            found = as_keys(own.columns, {theirs: held})
            if len(at := (expected != found).arg_true()):
                raise UserError(
                    f"A row whose {ours!r} is {expected[at[0]]!r} has, under {name!r}, an object "
                    f"whose {theirs!r} is {found[at[0]]!r}. Give each row only its own."
                )


def as_tables(
    rows: Columns, carried: Mapping[str, Carried], links: Mapping[str, Link]
) -> dict[str, Columns]:
    """Return carried objects as whole tables, with their holders' `by`, for fitting.

    Rows with one key would repeat its events, so only the longest of their lists counts.
    """
    tables: dict[str, Columns] = {}
    for name, own in carried.items():
        link, columns = links[name], own.columns
        if own.holder == link.of:
            holder = carried[own.holder].columns if own.holder else rows
            keys = frame_columns(holder, list(link.by), f"The rows that hold {name}")
            columns |= {link.by[ours]: cells.take(own.owners) for ours, cells in keys.items()}
            order = np.argsort(-own.lengths, kind="stable")
            is_first = as_keys(keys, dict.fromkeys(keys)).gather(order).is_first_distinct()
            kept = np.flatnonzero(np.isin(own.owners, order[is_first.to_numpy()]))
            columns = {key: as_array(cells).take(kept) for key, cells in columns.items()}
        tables[name] = columns
    return tables


# Events that look incomplete


def doubts(
    rows: Rows, added: Rows, relations: Relations, tables: Mapping[str, Rows], as_of: AsOf
) -> Iterator[str]:
    """Yield a warning for each table that no row finds, or that ends long before the cut-offs.

    `added` has the rows' outputs.
    """
    for name, table in tables.items():
        relation, outputs = relations.tables[name], list(relations.outputs_of(name))
        by, count = listing(relation.link.by), f"{name}.count"
        if count in outputs and relation.summariser:
            if _is_blank(as_series(each[count]) > 0 for each in _batches(added, [count])):
                before = " before its cut-off" * relations.is_timed(name)
                yield (
                    f"No row has any event in {name}{before}, so all are scored as having none. "
                    f"Check the table and its {by}{', and as_of (--as-of)' * bool(before)}."
                )
            elif relation.link.time_column:
                yield from _early_end(name, rows, relations, table, as_of)
        elif outputs and not relation.summariser:
            cells = (each[own] for each in _batches(added, outputs) for own in outputs)
            if _is_blank(as_series(each).is_not_null() for each in cells):
                yield f"No row is found in {name}, so its columns are missing. Check its {by}."
        elif relation.link.of in tables and not _is_found(name, relation, tables):
            yield (
                f"None of the first rows of {relation.link.of} is found in {name}, so its columns "
                f"are missing. Check its {by}."
            )


def _is_found(name: str, relation: Relation, tables: Mapping[str, Rows]) -> bool:
    """Say whether a table has a row for any of the first keys of the table that it is `of`."""

    def keys(table: str, side: int) -> Iterator[pl.Series]:
        types = {pair[side]: relation.key_types.get(pair[1]) for pair in relation.link.by.items()}
        source, width = Input(table, tables[table]), 32  # for parts of some 65,000 rows
        parts = source.parts(list(types), "`by`", lambda b, _: as_keys(b, types).to_frame(), width)
        return (part.to_series().drop_nulls() for part in parts)

    ours = next(keys(str(relation.link.of), 0))
    return not len(ours) or any(each.is_in(ours.implode()).any() for each in keys(name, 1))


def _batches(rows: Rows, names: Sequence[str]) -> Iterable[Columns]:
    return read_table(rows, names) if isinstance(rows, Table) else [rows]


def _is_blank(masks: Iterable[pl.Series]) -> bool:
    """Say whether there are cells, and none is true."""
    has_cells = False
    for mask in masks:
        if mask.any():
            return False
        has_cells |= bool(len(mask))
    return has_cells


def _early_end(
    name: str, rows: Rows, relations: Relations, table: Rows, as_of: AsOf
) -> Iterator[str]:
    relation, clock = relations.tables[name], relations.clock or "number"
    column, marks = str(relation.link.time), relation.null_values
    if isinstance(table, Table):
        cells = [batch[column] for batch in read_sample(table.sample(), [column])]
    else:
        cells = [*Input(name, table).batches(*match([column], column_names(table)).values())]
    each = (as_times(without_marks(as_series(own), marks), column, clock) for own in cells)
    times = np.unique(np.concatenate([[], *each]))
    if len(times := times[np.isfinite(times)]) < FEWEST_TIMES:
        return
    allowed = max(2 * np.diff(times).max(), QUIET_SHARE * np.ptp(times))
    gaps = cut_offs(rows, relations, as_of) - times[-1]
    if late := int((gaps > allowed).sum()):
        end, gap = f"at {times[-1]:.15g}", f"{gaps.max():,.6g}"
        if clock == "time":
            end, gap = f"on {as_datetimes(times[-1:])[0]:%F %R}", f"{gaps.max() / DAY:,.1f} days"
        yield (
            f"The events of {name} end {end}, long before the cut-off of {late:,} row(s): up to "
            f"{gap} before it. Those rows look inactive since. If later events are missing, give "
            "them, or an earlier as_of (--as-of)."
        )
