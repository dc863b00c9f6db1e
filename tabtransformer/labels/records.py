"""Handing out a round: the file for the expert, and the product's own record of its rows.

A record is a parquet file of the rows, in their own types, so that a label outlives any change to
the shards. Its footer has each row's id, which the round's file shows beside the label.
"""

import json
import posixpath
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.data.keys import names_of, read_rows
from tabtransformer.data.names import match
from tabtransformer.data.reading import open_shard
from tabtransformer.data.scan import scan
from tabtransformer.data.schema import Table, common_type, converted
from tabtransformer.data.sources import Files
from tabtransformer.data.values import WRITTEN, ValueType, as_series, as_written, lists_as_text
from tabtransformer.data.writing import EXACT_DIGITS, TextStyle, as_workbook, writing
from tabtransformer.errors import UserError
from tabtransformer.related.relations import AS_OF
from tabtransformer.storage import formats, fs

LABEL_ID, ROUND, ORDER, CHOSEN_BY = "_label_id", "_round", "_order", "_chosen_by"
ROW = "_row"  # a round of format 1 has this, the row's name in the shards, in place of an id
OWN_COLUMNS = LABEL_ID, ROUND, ORDER, CHOSEN_BY, ROW, AS_OF
BY_MODEL, AT_RANDOM = "model", "random"
FOLDER = "_rounds"  # beside the rounds' files. A folder of rows is listed without it
_FOOTER = b"tabtransformer.round"
# A spreadsheet takes nothing made of these for a number, a date, or a series to continue.
_ID_LETTERS, _ID_LENGTH = "bcdfghjkmnpqrstvwxz", 8


@dataclass(frozen=True)
class Record:
    """The rows that one round handed out, with a list entry each. The chosen rows come first."""

    rows: Table
    label: str
    number: int
    file: str  # the name that the round's file was given
    chosen: int  # how many rows the model chose; the others are random
    label_ids: list[str]
    row_names: list[str]  # in the shards, as long as those stay the same
    newest_by: str | None = None  # with `select --newest`, the column that told the time

    @property
    def uri(self) -> str:
        return self.rows.source

    @classmethod
    def read(cls, uri: str) -> Self:
        rows = scan(Files([uri]))
        with open_shard(rows.shards[0]) as parquet:
            footer = (parquet.metadata.metadata or {}).get(_FOOTER, b"")
        own = formats.parse(footer, "round", uri)
        return cls(rows, **{key: own[key] for key in own.keys() - formats.stamp("round").keys()})


@dataclass(frozen=True)
class AnswerColumn:
    """The empty column that the expert fills in."""

    name: str
    dtype: pl.DataType
    classes: Sequence[str]  # for a workbook's drop-down
    is_closed: bool  # then the drop-down takes no other answer


def hand_out(
    shards: Table,
    chosen: np.ndarray,
    random: np.ndarray,
    number: int,
    key: Sequence[str],
    answer: AnswerColumn,
    uri: str,
    style: TextStyle,
    related: Mapping[str, pa.Array],
    newest_by: str | None = None,
) -> None:
    """Write round `number` to `uri`: the shards' rows at the `chosen` and `random` positions.

    `related` has more columns of those rows: their cut-offs, and what the expert sees of their
    events. A model takes only the cut-offs from them.
    """
    positions, label = np.concatenate([chosen, random]), answer.name
    keys = list(shards.require(key, "data.key").values())
    kept = [n for n in shards.flat_columns if n not in match([label], shards.columns).values()]
    shown = [name for name in kept if name not in (*keys, *OWN_COLUMNS)]
    rows, count = copy_rows(shards, kept, positions), len(positions)
    # The ids are not seeded, so that a round of another project is never taken for this one.
    letters = ("".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_LENGTH)) for _ in positions)
    label_ids = [f"r{number}-{each}" for each in letters]

    def cells(name: str, may_be_numbers: bool) -> pa.ChunkedArray | pa.Array:
        if ValueType.LIST in shards.columns[name].value_types:
            return lists_as_text(as_series(rows[name])).to_arrow()
        if may_be_numbers and shards.columns[name].value_types.keys() == {ValueType.NUMBER}:
            return _sortable(rows[name])
        return rows[WRITTEN + name if WRITTEN + name in rows.column_names else name]

    is_workbook = uri.lower().endswith(".xlsx")
    columns = {name: cells(name, False) for name in keys} | {LABEL_ID: label_ids}
    columns[label] = pl.repeat(None, count, dtype=answer.dtype, eager=True).to_arrow()
    columns |= {AS_OF: related[AS_OF]} if AS_OF in related else {}
    columns |= {name: cells(name, is_workbook) for name in shown} | dict(related)
    replaced = {*related, *(WRITTEN + name for name in related)}
    rows = pa.table({n: rows[n] for n in rows.column_names if n not in replaced} | dict(related))
    columns |= {ROUND: [number] * count, ORDER: range(1, count + 1)}
    table = pa.table(columns | {CHOSEN_BY: [BY_MODEL] * len(chosen) + [AT_RANDOM] * len(random)})
    if fs.exists(uri):
        raise UserError(f"{uri} has appeared in the meantime. Name another file.")

    # The record comes first: a file without it would have ids that lead nowhere.
    folder, file = posixpath.split(uri)
    record = posixpath.join(folder, FOLDER, f"{file}.{secrets.token_hex(2)}.parquet")
    footer = formats.stamp("round") | {"label": label, "number": number, "file": file}
    footer |= {"chosen": len(chosen), "label_ids": label_ids}
    footer |= {"newest_by": newest_by} if newest_by else {}
    footer["row_names"] = names_of(shards, positions)
    with fs.writing(record) as sink:
        pq.write_table(rows.replace_schema_metadata({_FOOTER: json.dumps(footer)}), sink)
    try:
        if is_workbook:
            fs.write(uri, as_workbook(table, label, list(answer.classes), answer.is_closed))
        else:
            if style.separator == "," and shards.dialect.separator == ";":
                style = replace(style, separator=";")  # which the expert's spreadsheet expects
            with writing(uri, table.schema, style) as write:
                write(table)
    except BaseException:
        fs.delete(record)
        raise


def _sortable(cells: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    """Return numbers that are held as text as numbers, unless a spreadsheet would round them."""
    text = pl.Series(cells)
    numbers = text.cast(pl.Float64, strict=False)
    is_exact = numbers.null_count() == text.null_count() and (numbers.abs() < EXACT_DIGITS).all()
    return numbers.to_arrow() if text.dtype == pl.String and is_exact else cells


def records_in(folders: Iterable[str]) -> list[Record]:
    """Return the records of the rounds in these folders, oldest first. A copy counts once."""
    places = sorted({posixpath.join(folder, FOLDER) for folder in folders})
    uris = (f"{place}/{name}" for place in places for name in fs.names_in(place))
    found = (Record.read(uri) for uri in uris if _is_record(posixpath.basename(uri)))
    return sorted({each.label_ids[0]: each for each in found}.values(), key=lambda r: r.number)


def _is_record(name: str) -> bool:
    return name.endswith(".parquet") and not name.startswith(".")


def copy_rows(table: Table, names: Sequence[str], rows: np.ndarray) -> pa.Table:
    """Return these rows, with one type per column. Respelled cells also come as written."""
    order = rows.argsort()
    batches, columns = list(read_rows(table, names, rows[order])), {}
    for name in names:
        field = pa.field(name, common_type(name, table.columns[name]))
        columns[name] = pa.chunked_array([converted(batch[name], field) for batch in batches])
        if any(WRITTEN + name in batch for batch in batches):
            written = (as_series(as_written(batch, name)).to_arrow() for batch in batches)
            columns[WRITTEN + name] = pa.chunked_array([w.cast(pa.string()) for w in written])
    return pa.table(columns).take(order.argsort())
