"""A user's pandas, polars or Arrow frame, as columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from tabtransformer.data.arrays import as_array
from tabtransformer.data.names import lacking
from tabtransformer.data.schema import Column, Table
from tabtransformer.data.values import value_type_of
from tabtransformer.errors import UserError, listing


def keys_of(frame: Any) -> list[Any] | None:
    """Return the column names of a frame or of a dict of columns, and None for anything else."""
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return list(frame.column_names)
    if isinstance(frame, pl.LazyFrame):
        return frame.collect_schema().names()
    if isinstance(frame, Mapping):
        return list(frame)
    return list(frame.columns) if hasattr(frame, "columns") else None


def frame_columns(
    frame: Any, names: Sequence[str], source: str = "The input"
) -> dict[str, pa.Array]:
    if (keys := keys_of(frame)) is None:
        raise UserError(
            f"Give the rows as a pandas, polars or Arrow frame, not as {type(frame).__name__}: "
            "columns are matched by name."
        )
    by_text, counts = {str(key): key for key in keys}, Counter(map(str, keys))
    if absent := [name for name in names if name not in by_text]:
        raise UserError(lacking(source, absent, by_text.keys() - names, "needed as features"))
    if repeated := [name for name in names if counts[name] > 1]:
        raise UserError(f"{source} has more than one column named {listing(repeated)}.")
    if isinstance(frame, pl.LazyFrame):
        frame = frame.select(pl.nth([keys.index(name) for name in names])).collect()
    columns = {name: as_array(frame[by_text[name]]) for name in names}
    if len({len(column) for column in columns.values()}) > 1:
        raise UserError(f"{source} has columns of different lengths.")
    return columns


def frame_like(given: Any, columns: pl.DataFrame) -> Any:
    """Return new columns for a frame's rows. For pandas they get its index and names."""
    if not hasattr(given, "iloc"):
        return columns
    names = {str(key): key for key in given.columns}
    return columns.to_pandas().set_axis(given.index).rename(columns=names)


def schema_of(columns: Mapping[str, pa.Array], source: str) -> Table:
    """Describe columns in memory as `scan` does shards."""
    described = {}
    for name in sorted(columns):
        arrow_type = columns[name].type
        value_types = {held: source} if (held := value_type_of(arrow_type)) else {}
        described[name] = Column(value_types, 1, is_category=pa.types.is_dictionary(arrow_type))
    return Table(source, [], [], described, rows=max(map(len, columns.values()), default=0))
