"""The product's own copy of each round's rows, so that a label outlives any change to the shards.

A record is a parquet file of the rows, in their own types. Its footer has each row's id, which the
round's file shows beside the label.
"""

import json
import posixpath
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.data.keys import read_rows
from tabtransformer.data.reading import open_shard
from tabtransformer.data.schema import Table, common_type, converted
from tabtransformer.data.sources import scan
from tabtransformer.data.values import WRITTEN, as_series, as_written
from tabtransformer.storage import formats, fs

LABEL_ID, ROUND, ORDER, CHOSEN_BY = "_label_id", "_round", "_order", "_chosen_by"
ROW = "_row"  # a round of format 1 has this, the row's name in the shards, in place of an id
OWN_COLUMNS = LABEL_ID, ROUND, ORDER, CHOSEN_BY, ROW
BY_MODEL, AT_RANDOM = "model", "random"
FOLDER = "_rounds"  # beside the rounds' files. A folder of rows is listed without it
_FOOTER = b"tabtransformer.round"
# A spreadsheet takes nothing made of these for a number, a date, or a series to continue.
_ID_LETTERS, _ID_LENGTH = "bcdfghjkmnpqrstvwxz", 8


@dataclass(frozen=True)
class Record:
    """Its lists have an entry per row. The chosen rows come first, in their order."""

    rows: Table
    label: str
    number: int
    file: str  # the name that the round's file was given
    chosen: int  # how many rows the model chose; the others are random
    label_ids: list[str]
    row_names: list[str]  # in the shards, as long as those stay the same

    @property
    def uri(self) -> str:
        return self.rows.source

    @classmethod
    def read(cls, uri: str) -> Self:
        rows = scan([uri])
        with open_shard(rows.shards[0]) as parquet:
            footer = (parquet.metadata.metadata or {}).get(_FOOTER, b"")
        own = formats.parse(footer, "round", uri)
        return cls(rows, **{key: own[key] for key in own.keys() - formats.stamp("round").keys()})


def new_label_ids(number: int, count: int) -> list[str]:
    """They are not seeded, so that a round of another project is never taken for one of these."""
    letters = (
        "".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_LENGTH)) for _ in range(count)
    )
    return [f"r{number}-{each}" for each in letters]


def write_record(
    rows: pa.Table,
    label: str,
    number: int,
    output: str,
    chosen: int,
    label_ids: list[str],
    row_names: list[str],
) -> str:
    """Write it for the round's file `output`, and return where."""
    folder, file = posixpath.split(output)
    uri = posixpath.join(folder, FOLDER, f"{file}.{secrets.token_hex(2)}.parquet")
    own = {"label": label, "number": number, "file": file, "chosen": chosen}
    footer = formats.stamp("round") | own | {"label_ids": label_ids, "row_names": row_names}
    with fs.writing(uri) as sink:
        pq.write_table(rows.replace_schema_metadata({_FOOTER: json.dumps(footer)}), sink)
    return uri


def records_in(folders: Iterable[str]) -> list[Record]:
    """Return those beside the rounds of these folders, oldest first. A copy counts once."""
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
