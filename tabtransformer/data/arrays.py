"""Frames and columns of Arrow, pandas, polars, numpy or Python, as Arrow arrays of plain types.

The plain types are text, numbers, booleans, times and durations, and dictionaries of those. A
struct's fields are columns, named as in `account.spend`. All else stays a list, or binary.
"""

import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from tabtransformer.data.names import lacking, match
from tabtransformer.errors import UserError, listing

DAYS_IN_A_MONTH = 365.2425 / 12
MOST_FIELDS = 1_000  # objects with more keys than this are a map, whose keys are data
_POLARS_DIGITS = 38
_POLARS_CELLS = {pl.String, pl.Boolean, pl.Categorical, pl.Enum, pl.Null}
_NUMPY_CELLS = {np.dtype(code).type for code in "?bhilqBHILQfd"}  # booleans and numbers


def as_array(values: Any) -> pa.Array:
    if isinstance(values, pl.Series):
        values = _from_polars(values)
    elif not isinstance(values, pa.Array | pa.ChunkedArray):
        values = _from_python(values)
    if isinstance(values, pa.ChunkedArray):
        if values.num_chunks == 1:
            return _plain(values.chunk(0))
        chunks = [_plain(chunk) for chunk in values.chunks or [pa.nulls(0, values.type)]]
        if pa.types.is_string(chunks[0].type):  # which holds 2 GB at most
            chunks = [chunk.cast(pa.large_string()) for chunk in chunks]
        return pa.concat_arrays(chunks)
    return _plain(values)


def plain_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type that `as_array` gives such a column."""
    return _plain(pa.nulls(0, arrow_type)).type


def _from_polars(values: pl.Series) -> pa.Array:
    if values.dtype == pl.Object:
        return _from_cells(values.to_list())
    if values.dtype in (pl.Int128, pl.UInt128):
        values = values.cast(pl.String)
    try:
        return values.to_arrow()
    except pa.ArrowInvalid:  # such integers in a list
        return _opaque(values.to_list())


def _from_python(values: Any) -> pa.Array | pa.ChunkedArray:
    if hasattr(dtype := getattr(values, "dtype", None), "fill_value"):  # pandas' sparse columns
        values = np.asarray(values)
        dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        if dtype.kind == "c":
            return _opaque(list(values))
        if dtype.kind in "Mm" and np.datetime_data(dtype)[0] not in ("s", "ms", "us", "ns"):
            values = values.astype(f"{dtype.kind}8[us]")
        elif dtype.kind == "f" and dtype.itemsize > 8:
            values = values.astype(np.float64)
        elif not dtype.isnative:
            values = values.astype(dtype.newbyteorder("="))
    elif dtype is None or isinstance(dtype, np.dtype):
        return _from_cells(list(values))
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        cells = _from_cells(list(values))
        return cells.dictionary_encode() if dtype == "category" else cells


def _from_cells(cells: list[Any]) -> pa.Array:
    """Return Python objects as an array. Mixed types become text, which Arrow would convert."""
    types = set(map(type, cells)) - {type(None)}
    if types - {str, int, bool}:
        cells = [None if _is_missing(cell) else cell for cell in cells]
        types = {type(cell) for cell in cells if cell is not None}
    if types and all(issubclass(each, Mapping) for each in types):
        return _from_objects(cells)
    if types and all(issubclass(each, list | tuple | Set | np.ndarray) for each in types):
        return _from_lists(cells)
    if len(types) <= 1 or types == {int, float}:
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pa.array(cells, from_pandas=True)
    texts = [None if cell is None else cell_text(cell) for cell in cells]
    if texts.count(None) > sum(cell is None for cell in cells):
        return _opaque(cells)
    return pa.array(texts, pa.large_string())


def _from_objects(cells: list[Any]) -> pa.Array:
    keys = dict.fromkeys(key for cell in cells if cell for key in cell)
    if not 0 < len(keys) <= MOST_FIELDS:
        return _opaque(cells) if keys else pa.nulls(len(cells))
    fields = [as_array([cell.get(key) if cell else None for cell in cells]) for key in keys]
    is_missing = pa.array([cell is None for cell in cells])
    return pa.StructArray.from_arrays(fields, list(map(str, keys)), mask=is_missing)


def _from_lists(cells: list[Any]) -> pa.Array:
    if any(getattr(cell, "ndim", 1) != 1 for cell in cells):
        return _opaque(cells)
    values = as_array([value for cell in cells if cell is not None for value in cell])
    return as_lists(values, pa.array([None if c is None else len(c) for c in cells], pa.int64()))


def as_lists(values: pa.Array, lengths: pa.Array) -> pa.Array:
    """Cut values into lists of these lengths. A null length gives a missing list."""
    ends = np.r_[0, lengths.fill_null(0).to_numpy().cumsum(dtype=np.int64)]
    return pa.LargeListArray.from_arrays(ends, values, mask=lengths.is_null())


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, float | np.floating | Decimal | datetime | np.datetime64 | np.timedelta64):
        return bool(cell != cell)
    pandas = sys.modules.get("pandas")
    return pandas is not None and cell is pandas.NA


def cell_text(cell: Any) -> str | None:
    """Return a Python object as text; None if it is no single value, as a list is not."""
    if isinstance(cell, np.datetime64 | np.timedelta64):
        cell = cell.astype(f"{cell.dtype.kind}8[us]").item()
    if isinstance(cell, timedelta):
        return f"{'-' * (cell < timedelta())}PT{abs(cell).total_seconds():f}S"
    if hasattr(cell, "start_time"):  # pandas' Period
        return str(cell.start_time)
    if isinstance(cell, Real) and not isinstance(cell, Integral):
        number: Any = cell if isinstance(cell, np.floating) else float(cell)
        return str(int(number)) if number.is_integer() else str(number)
    if isinstance(cell, str):
        return str.__str__(cell)  # a subclass, such as an enum, may show itself otherwise
    is_value = isinstance(cell, Integral | np.bool_ | Decimal | date | time | UUID | Enum)
    return str(cell) if is_value or type(cell).__name__ == "Interval" else None


def _opaque(cells: list[Any]) -> pa.Array:
    return pa.array([None if cell is None else repr(cell).encode() for cell in cells], pa.binary())


def _plain(values: pa.Array) -> pa.Array:
    own, types = values.type, pa.types
    if isinstance(own, pa.BaseExtensionType):
        return _from_extension(values)
    if types.is_dictionary(own):
        dictionary = _plain(values.dictionary)
        if dictionary.type == own.value_type:
            return values
        return pa.DictionaryArray.from_arrays(values.indices, dictionary)
    if types.is_run_end_encoded(own):
        runs = np.arange(values.offset, values.offset + len(values))
        return _plain(values.values).take(values.run_ends.to_numpy().searchsorted(runs, "right"))
    if types.is_string_view(own):
        return values.cast(pa.large_string())
    if types.is_decimal(own) and not 0 <= own.scale <= own.precision <= _POLARS_DIGITS:
        cells = values.to_pylist()
        return pa.array([x if x is None else _digits(x) for x in cells], pa.large_string())
    if types.is_decimal256(own):
        return values.cast(pa.decimal128(own.precision, own.scale))
    if types.is_date64(own):
        return values.cast(pa.date32(), safe=False)
    if types.is_timestamp(own) and (own.tz or "").startswith(("+", "-")):  # polars needs a name
        return values.cast(pa.timestamp(own.unit, "UTC"))
    if own == pa.month_day_nano_interval():
        return pa.array([x and _length(x) for x in values.to_pylist()], pa.duration("us"))
    if types.is_union(own):
        return _from_cells(values.to_pylist()) if len(values) else pa.nulls(0, pa.large_string())
    return values


def _digits(number: Decimal) -> str:
    text = format(number, "f")
    return text.rstrip("0").rstrip(".") if "." in text else text


def _length(interval: pa.MonthDayNano) -> timedelta:
    days = interval.months * DAYS_IN_A_MONTH + interval.days
    return timedelta(days, microseconds=interval.nanoseconds // 1000)


def _from_extension(values: pa.ExtensionArray) -> pa.Array:
    name = values.type.extension_name
    if name == "arrow.bool8":
        return pc.not_equal(values.storage, 0)
    if name == "pandas.period":
        periods = values.type.to_pandas_dtype().__from_arrow__(values)
        return pa.array(periods.to_timestamp(), from_pandas=True).cast(pa.timestamp("us"))
    if name == "pandas.interval":
        cells = values.type.to_pandas_dtype().__from_arrow__(values)
    elif name == "arrow.uuid":
        cells = values.to_pylist()
    else:
        return _plain(values.storage)
    texts = [None if cell is None or cell != cell else str(cell) for cell in cells]
    return pa.array(texts, pa.large_string())


# The fields of structs


def is_struct(arrow_type: pa.DataType) -> bool:
    if isinstance(arrow_type, pa.BaseExtensionType):
        arrow_type = plain_type(arrow_type)
    return pa.types.is_struct(arrow_type) and arrow_type.num_fields > 0


def fields_of(name: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Yield a struct's fields at any depth, by their full names. Any other column yields itself."""
    if not is_struct(values.type):
        yield name, values
        return
    struct = as_array(values)
    for field, cells in zip(struct.type, struct.flatten(), strict=True):
        yield from fields_of(f"{name}.{field.name}", cells)


def parents_of(name: str) -> list[str]:
    """Return the structs that a column may be a field of: `a` and `a.b` for `a.b.c`."""
    return [name[:at] for at, character in enumerate(name) if character == "."]


def with_fields(names: Collection[str], held: Iterable[str]) -> dict[str, list[str]]:
    """Return the columns that each name stands for: the one that has it, or else its fields.

    So `account` stands for `account.spend`, but a column `spend` does not for `spend.1`.
    """
    held = list(held)
    found = {name: [column] for name, column in match(names, held).items()}
    others = [name for name in names if name not in found]
    for column in held if others else ():
        for name in match(others, parents_of(column)):
            found.setdefault(name, []).append(column)
    return found


def covered(names: Collection[str], held: Iterable[str]) -> list[str]:
    """Return all the columns that these names stand for. See `with_fields`."""
    return list(dict.fromkeys(each for own in with_fields(names, held).values() for each in own))


def clash(source: str, name: str) -> str:
    return f"{source} has {name!r} twice, as a column and as a field. Rename or drop one."


# Frames


def keys_of(frame: Any) -> list[Any] | None:
    """Return the column names of a frame or of a dict of columns, and None for anything else."""
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return list(frame.column_names)
    if isinstance(frame, pl.LazyFrame):
        return frame.collect_schema().names()
    if isinstance(frame, Mapping):
        return list(frame)
    return list(frame.columns) if hasattr(frame, "columns") else None


def _fields_in(frame: Any, key: Any) -> list[tuple[str, pa.Array]]:
    """Return the fields of a frame's column; none if it holds no structs or dicts."""
    is_lazy = isinstance(frame, pl.LazyFrame)
    cells = pl.Series(dtype=frame.collect_schema()[key]) if is_lazy else frame[key]
    dtype = str(getattr(cells, "dtype", getattr(cells, "type", "object"))).lower()
    holds_dicts = dtype == "object" and any(issubclass(t, Mapping) for t in {*map(type, cells)})
    is_nested = holds_dicts or dtype.startswith("struct")
    return list(fields_of(str(key), as_array(cells))) if is_nested else []


def column_names(frame: Any) -> list[str]:
    """Return the names of a frame's columns, with a struct's fields in its place."""
    names, keys = [], Counter(keys_of(frame) or ())
    for key, count in keys.items():
        fields = _fields_in(frame, key) if count == 1 else []
        names += [name for name, _ in fields] or [str(key)]
    return names


def frame_columns(
    frame: Any, names: Sequence[str], source: str = "The input"
) -> dict[str, pa.Array]:
    """Return a frame's columns or fields by name. The fields of a missing struct are missing."""
    if (keys := keys_of(frame)) is None:
        raise UserError(
            f"Give the rows as a pandas, polars or Arrow frame, not as {type(frame).__name__}: "
            "columns are matched by name."
        )
    by_text, counts = {str(key): key for key in keys}, Counter(map(str, keys))
    wanted, parents = set(names), {parent for name in names for parent in parents_of(name)}
    needed = [name for name in by_text if name in wanted or name in parents]
    if repeated := [name for name in needed if counts[name] > 1]:
        raise UserError(f"{source} has more than one column named {listing(repeated)}.")
    if isinstance(frame, pl.LazyFrame):
        frame = frame.select(pl.nth([keys.index(name) for name in needed])).collect()
    held = {name: as_array(frame[by_text[name]]) for name in needed}
    if len({len(column) for column in held.values()}) > 1:
        raise UserError(f"{source} has columns of different lengths.")
    for parent in [name for name in needed if is_struct(held[name].type)]:
        for name, cells in fields_of(parent, held[parent]):
            if name in held and name in wanted:
                raise UserError(clash(source, name))
            held[name] = as_array(cells)
    for name in wanted - held.keys():
        for parent in filter(held.__contains__, parents_of(name)):
            if held[parent].null_count == len(held[parent]) and not is_struct(held[parent].type):
                held[name] = pa.nulls(len(held[parent]))
    if absent := [name for name in names if name not in held]:
        others = {*by_text, *held} - wanted - parents
        raise UserError(lacking(source, absent, others, "needed as features"))
    return {name: held[name] for name in names}


def few_cells(frame: Any, names: Sequence[str], most_rows: int) -> dict[str, list[Any]] | None:
    """Return a short pandas or polars frame's columns as lists, if it has each name just once.

    Only Python's own numbers, text, booleans and None are to be taken at their word.
    """
    is_polars = isinstance(frame, pl.DataFrame)
    if not (is_polars or hasattr(frame, "iloc")) or len(frame.shape) != 2:
        return None
    rows, width = frame.shape
    if not 0 < rows <= most_rows or rows * width > most_rows * 2 * len(names):
        return None
    keys = [str(key) for key in (frame.columns if is_polars else frame.columns.to_numpy())]
    places = {key: place for place, key in enumerate(keys)}
    if len(places) < width or not places.keys() >= set(names):
        return None
    if any(parent in places for name in names if "." in name for parent in parents_of(name)):
        return None
    if is_polars:
        columns = frame.get_columns()
        return {name: _listed(columns[places[name]]) for name in names}
    try:
        if rows == 1:  # a third of the time of `to_numpy`
            cells = [[c.item() if type(c) in _NUMPY_CELLS else c] for c in frame.iloc[0].tolist()]
        else:
            cells = frame.to_numpy(object).T.tolist()
    except Exception:  # some cell, maybe an unused one, fits no common type or no Python object
        return None
    return {name: cells[places[name]] for name in names}


def _listed(values: pl.Series) -> list[Any]:
    is_plain = type(dtype := values.dtype) in _POLARS_CELLS or dtype.is_numeric()
    return values.to_list() if is_plain else [...] * len(values)


def frame_like(given: Any, columns: pl.DataFrame) -> Any:
    """Return new columns for a frame's rows. For pandas they get its index and names."""
    if not hasattr(given, "iloc"):
        return columns
    names = {str(key): key for key in given.columns}
    return columns.to_pandas().set_axis(given.index).rename(columns=names)
