"""Finding, by key, the shards' rows that a file of labels is about."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from tabtransformer.errors import UserError
from tabtransformer.table.files.reading import read_piece, read_table
from tabtransformer.table.schema import Table
from tabtransformer.table.values import Columns, ValueType, as_series, as_text, as_written

_BETWEEN = " \x1f"  # the parts of a key of several columns


def _batches_of_keys(table: Table, key: Sequence[str], other: Table) -> Iterator[pl.Series]:
    """A part that is text in either table is taken as it is written, not as a number."""
    texts = {
        name
        for each in (table, other)
        for name, held in each.require(key, "data.key").items()
        if ValueType.TEXT in each.columns[held].value_types
    }
    for batch in read_table(table, key):
        cells = (as_written(batch, name) if name in texts else batch[name] for name in key)
        parts = [as_text(as_series(part), key[i]).alias(str(i)) for i, part in enumerate(cells)]
        yield pl.select(pl.concat_str(parts, separator=_BETWEEN)).to_series()


def read_keys(table: Table, key: Sequence[str], shards: Table) -> pl.Series:
    """Return each row's key, spelled as a category is; null if any part of it is missing."""
    return pl.concat(_batches_of_keys(table, key, shards))


def find_rows(shards: Table, key: Sequence[str], wanted: pl.Series, table: Table) -> np.ndarray:
    """Return the shards' row number for each key of `table`, or -1. Memory follows `wanted`."""
    rows, start = np.full(len(wanted), -1), 0
    places = pl.DataFrame({"key": wanted}).with_row_index("place").drop_nulls()
    for keys in _batches_of_keys(shards, key, table):
        found = pl.DataFrame({"key": keys}).with_row_index("row").join(places, on="key")
        place = found["place"].to_numpy()
        again = found["place"].is_duplicated() | pl.Series(rows[place] >= 0)
        if again.any():
            raise UserError(
                f"The key {shown(found['key'].filter(again)[0])!r} is in more than one row of "
                f"{shards.source}, so its label fits no single row. Add a column to data.key."
            )
        rows[place] = start + found["row"].to_numpy().astype(np.int64)
        start += len(keys)
    return rows


def shown(key: str | None) -> str:
    return (key or "").replace(_BETWEEN, ", ")


def read_rows(table: Table, names: Sequence[str], rows: np.ndarray) -> Iterator[Columns]:
    """Yield the rows with these rising numbers. Row groups that hold none are not read."""
    start = 0
    for piece in table.row_groups:
        first, last = rows.searchsorted([start, start + piece.rows])
        mine = rows[first:last] - start
        start += piece.rows
        for batch in read_piece(piece, names) if len(mine) else ():
            length = len(batch[names[0]])
            if len(taken := mine[mine < length]):
                yield {name: values.take(taken) for name, values in batch.items()}
            mine = mine[len(taken) :] - length
