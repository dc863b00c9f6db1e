"""Names for a table's rows, which find them again whatever a spreadsheet does to their cells.

A name is a digest of the row's file, and the row's number in it. It holds while that file stays
the same, also if the folder moves or gains other files.
"""

import posixpath
from collections import Counter

import numpy as np
import polars as pl

from tabtransformer.storage import formats, fs
from tabtransformer.table.schema import Table

_ENDS = 1 << 14  # bytes of a file's start and end, which stand for its content


def _shard_rows(table: Table) -> np.ndarray:
    rows: Counter[str] = Counter()
    for piece in table.row_groups:
        rows[piece.shard.file.uri] += piece.rows
    return np.array([rows[file.uri] for file in table.files])


def _place(table: Table, index: int) -> str:
    file = table.files[index]
    return formats.digest(posixpath.basename(file.uri), file.partition, file.size)[:6]


def _content(table: Table, index: int) -> str:
    filesystem, path = fs.locate(table.shards[index].file.uri)
    with filesystem.open_input_file(path) as file:
        ends = [file.read_at(_ENDS, start) for start in (0, max(file.size() - _ENDS, 0))]
    return formats.digest([each.hex() for each in ends], table.shards[index].reader.settings())[:6]


def names_of(table: Table, rows: np.ndarray) -> list[str]:
    starts = np.cumsum([0, *_shard_rows(table)])
    shards = (starts.searchsorted(rows, side="right") - 1).tolist()
    digests = {index: _place(table, index) + _content(table, index) for index in set(shards)}
    return [f"r{digests[at]}-{row - starts[at]}" for at, row in zip(shards, rows, strict=True)]


def find_named(table: Table, names: pl.Series) -> np.ndarray:
    """Return each name's row number in the table, or -1."""
    parts = names.str.extract_groups(r"^r([0-9a-f]{12})-([0-9]{1,15})$").struct.unnest()
    digests, offsets = parts[:, 0], parts[:, 1].cast(pl.Int64).fill_null(0).to_numpy()
    places, sizes = set(digests.drop_nulls().str.head(6)), _shard_rows(table)
    rows = np.full(len(names), -1)
    for index, start in enumerate(np.cumsum([0, *sizes])[:-1]):
        if (place := _place(table, index)) in places:
            is_own = (digests == place + _content(table, index)).fill_null(False).to_numpy()
            rows = np.where(is_own & (offsets < sizes[index]), start + offsets, rows)
    return rows
