"""Putting values into a column's gaps, in the column's own type or, for text, its own notation.

*Values* are a series of categories as text, of numbers, of times in UTC, or of durations. They are
null in the rows that stay as they are.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from tabtransformer.data import notation
from tabtransformer.data.arrays import (
    as_array,
    frame_columns,
    frame_like,
    keys_of,
    parents_of,
    plain_type,
)
from tabtransformer.data.reading import open_shard, read_table
from tabtransformer.data.schema import Table, common_type
from tabtransformer.data.values import (
    EXACT_INTEGERS,
    LARGEST,
    ValueType,
    as_numbers,
    as_series,
    value_type_of,
)
from tabtransformer.errors import UserError

EXAMPLES = 2000  # of a column's cells, which show its notation
_ISO = "%Y-%m-%dT%H:%M:%S%.f"
_ISO_FORMATS = [
    "%Y-%m-%d",
    *(
        f"%Y-%m-%d{gap}%H:%M{seconds}{zone}"
        for gap in " T"
        for seconds in (":%S", "", ":%S%.3f", ":%S%.6f")
        for zone in ("", "Z", "+00:00", " UTC")
    ),
]
_TYPES = pa.int64(), pa.float64(), pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC")
_FLAGS = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class Spelling:
    """How a column of text writes its values."""

    categories: Mapping[str, str] = field(default_factory=dict)  # as `true` may be TRUE
    decimal: str = notation.POINT
    decimals: int = 0  # that every number has, as in 1.50
    currency: tuple[str, str] = ("", "")  # before and after a number
    time_format: str | None = None
    clock_parts: int = 0  # 2 for 09:30, and 3 for 09:30:00

    @classmethod
    def of(
        cls, written: pl.Series, plain: pl.Series, meant: pl.Series, table: Table | None
    ) -> Self:
        """Learn from some cells: as written, as respelled, and as the values that they mean."""
        spelling = cls(decimal=(table and table.dialect.decimal_mark) or notation.POINT)
        if written.dtype != pl.String:
            return spelling
        known = pl.DataFrame({"written": written, "plain": plain, "meant": meant}).drop_nulls()
        if meant.dtype == pl.String:
            pairs = known.group_by("meant", "written").len().sort("len", "written")
            return replace(spelling, categories=dict(pairs.select("meant", "written").rows()))
        written, plain, _ = known.head(EXAMPLES)
        if known.is_empty():
            return spelling
        if plain.cast(pl.Float64, strict=False).is_not_null().all():
            return spelling._of_numbers(written, plain)
        if meant.dtype == pl.Duration:
            return replace(
                spelling, clock_parts=int(written.str.count_matches(":").mode().sort()[0]) + 1
            )
        given = table.dialect.date_formats if table else ()
        return replace(spelling, time_format=_time_format(written, plain, given))

    def _of_numbers(self, written: pl.Series, plain: pl.Series) -> Self:
        digits = plain.str.extract(r"\.(\d+)$").str.len_chars().fill_null(0).unique()
        marks = written.filter(plain.str.contains(".", literal=True)).str.extract(r".*([.,])")
        before, after = (
            written.str.extract(pattern).fill_null("").mode().sort()[-1]
            for pattern in (r"^[-(]?(\p{Sc}\s*)", r"(\s*\p{Sc})\)?$")
        )
        decimal = next(iter(marks.drop_nulls()), self.decimal)
        decimals = digits[0] if len(digits) == 1 else 0
        return replace(self, decimal=decimal, decimals=decimals, currency=(before, after))

    def __call__(self, values: pl.Series) -> pl.Series:
        """Return values as text."""
        if values.dtype == pl.String:
            return values.replace(dict(self.categories))
        if self.time_format and values.dtype != pl.Duration:
            return _as_times(values).dt.to_string(self.time_format)
        if values.dtype == pl.Datetime:
            return values.dt.to_string(f"{_ISO}Z").str.strip_suffix("T00:00:00Z")
        if values.dtype != pl.Duration:
            return _each(values, self._number)
        if self.clock_parts < 2:
            return values.dt.to_string("iso")
        return _each(values.dt.total_seconds(), self._clock)

    def _number(self, number: float) -> str:
        is_short = not number.is_integer() and float(np.float32(number)) == number
        size = np.float32(abs(number)) if is_short else abs(number)
        whole, _, fraction = np.format_float_positional(size, trim="-").partition(".")
        fraction, (before, after) = fraction.ljust(self.decimals, "0"), self.currency
        return f"{'-' * (number < 0)}{before}{whole}{fraction and self.decimal}{fraction}{after}"

    def _clock(self, seconds: int) -> str:
        parts = abs(seconds) // 3600, abs(seconds) // 60 % 60, abs(seconds) % 60
        return "-" * (seconds < 0) + ":".join(f"{each:02}" for each in parts[: self.clock_parts])


def _each(values: pl.Series, spell: Callable[[Any], str]) -> pl.Series:
    distinct = values.drop_nulls().unique()
    texts = pl.Series([spell(each) for each in distinct], dtype=pl.String)
    return values.replace_strict(distinct, texts, default=None, return_dtype=pl.String)


def _microseconds(values: pl.Series) -> pl.Series:
    seconds = pl.Series(as_numbers(values, ""), nan_to_null=True)
    return (seconds * 1e6).round().cast(pl.Int64, strict=False)


def _as_times(values: pl.Series) -> pl.Series:
    return _microseconds(values).cast(pl.Datetime("us", "UTC"))


def _time_format(written: pl.Series, plain: pl.Series, given: Iterable[str]) -> str | None:
    """Return the format that gives most of these cells as they are written, if any gives one."""
    guessed = [notation.format_of(cell, first) for cell in written[:3] for first in (True, False)]
    own = [each.replace(notation.EPOCH_MS, "%s%3f") for each in (*given, *guessed) if each]
    own += [each.replace("%B", "%b") for each in own]
    own += [re.sub("%([dmI])", r"%-\1", each) for each in own]
    own += [each.replace("%H", "%-H") for each in own]
    times, hits = _as_times(plain), {}
    for each in dict.fromkeys([*_ISO_FORMATS, *own]):
        with suppress(pl.exceptions.PolarsError):
            hits[each] = (times.dt.to_string(each) == written).sum()
    best = max(hits, key=hits.__getitem__)
    return best if hits[best] else None


# Types


def _is_text(own: pa.DataType) -> bool:
    return value_type_of(own) is ValueType.TEXT


def _of_values(own: pa.DataType) -> pa.DataType:
    return plain_type(own.value_type if pa.types.is_dictionary(own) else own)


def as_type(values: pl.Series, own: pa.DataType, spelling: Spelling) -> pa.Array:
    """Return values as a column of this type has them; null for one that it cannot hold."""
    own, held = _of_values(own), value_type_of(own)
    if held is ValueType.TEXT:
        return spelling(values).to_arrow().cast(own)
    distinct = values.drop_nulls().unique()
    plain = _for_casting(distinct, own, held)
    try:
        cast = plain.cast(own, safe=values.dtype == pl.String or pa.types.is_integer(own))
    except pa.ArrowException:
        cast = pa.concat_arrays([pa.nulls(0, own), *(_cast(each, own) for each in plain)])
    return cast.take(pc.index_in(values.to_arrow(), distinct.to_arrow()))


def _for_casting(values: pl.Series, own: pa.DataType, held: ValueType | None) -> pa.Array:
    if values.dtype == pl.String:
        if held is ValueType.NUMBER:
            return values.replace(_FLAGS).to_arrow()
        if pa.types.is_duration(own):  # as a category, it is a count of its units
            return values.cast(pl.Int64, strict=False).to_arrow()
        if held not in (ValueType.TIME, ValueType.DURATION):
            return values.to_arrow()
    if held in (ValueType.TIME, ValueType.DURATION):
        try:
            counted = _microseconds(values).to_arrow()
        except UserError:
            return pa.nulls(len(values))
        if pa.types.is_time(own):
            return pa.array(counted.to_numpy() % 86_400_000_000).cast(pa.time64("us"))
        return counted.cast(pa.timestamp("us") if held is ValueType.TIME else pa.duration("us"))
    numbers = pl.Series(as_numbers(values, ""))
    if pa.types.is_decimal(own):
        return _each(numbers, lambda number: f"{number:.{max(own.scale, 0)}f}").to_arrow()
    if pa.types.is_floating(own):
        return (
            pl.select(pl.when(numbers.abs() < LARGEST).then(numbers).otherwise(numbers * np.inf))
            .to_series()
            .to_arrow()
        )
    return (
        pl.select(pl.when(numbers.abs() < EXACT_INTEGERS).then(numbers.round()))
        .to_series()
        .to_arrow()
    )


def _cast(value: pa.Scalar, own: pa.DataType) -> pa.Array:
    try:
        return pa.array([value]).cast(own)
    except pa.ArrowException:
        return pa.nulls(1, own)


def type_for(own: pa.DataType, possible: pl.Series) -> pa.DataType:
    """Return the type of a column once it is filled: its own, unless that holds no such value."""
    if value_type_of(own) is None and possible.dtype != pl.String:
        return possible.to_arrow().type
    if value_type_of(own) is None:
        return type_of_text([possible])
    return own if as_type(possible, own, Spelling()).null_count < len(possible) else pa.string()


def type_of_text(batches: Iterable[pl.Series]) -> pa.DataType:
    """Return the first type that holds all these cells with no loss, as of a long id's digits."""
    fitting = [*_TYPES, pa.bool_()]
    for batch in batches:
        cells = batch.drop_nulls().unique()
        if cells.str.contains(r"^[+-]?0[0-9x]").any():
            return pa.string()
        is_long = cells.str.contains(r"^-?\d{16,}$").any()
        for own in list(fitting):
            try:
                cells.to_arrow().cast(own)
            except pa.ArrowException:
                fitting.remove(own)
        fitting = [own for own in fitting if not (is_long and own == pa.float64())]
    return next(iter(fitting), pa.string())


def put(cells: pa.Array, values: pa.Array) -> pa.Array:
    """Return the cells with the values put in. Categories keep their order."""
    if values.null_count == len(values):
        return cells
    if not pa.types.is_dictionary((plain := as_array(cells)).type):
        is_empty = plain.null_count == len(plain)
        filled = values if is_empty else pc.coalesce(values, plain.cast(values.type))
        with suppress(pa.ArrowException):
            return (
                filled
                if value_type_of(cells.type) != value_type_of(values.type)
                else filled.cast(cells.type)
            )
        return filled
    known, new = plain.dictionary.cast(values.type), values.drop_null().unique()
    known = pa.concat_arrays([known, new.filter(pc.invert(pc.is_in(new, known)))])
    places = pc.coalesce(
        pc.index_in(values, known, skip_nulls=True), plain.indices.cast(pa.int32())
    )
    return pa.DictionaryArray.from_arrays(places, known, ordered=plain.type.ordered)


def put_within(name: str, cells: pa.Array, values: Mapping[str, pa.Array]) -> pa.Array:
    """Return a column with its values put in or, for a struct, with those of its fields."""
    if name in values:
        return put(cells, values[name])
    own = [each for key, each in values.items() if name in parents_of(key)]
    if not own or not pa.types.is_struct(cells.type):
        return cells
    is_empty = cells.is_null()
    for each in own:
        is_empty = pc.and_(is_empty, each.is_null())
    names = cells.type.names
    fields = (
        put_within(f"{name}.{n}", f, values) for n, f in zip(names, cells.flatten(), strict=True)
    )
    return pa.StructArray.from_arrays(list(fields), names, mask=is_empty)


# Whole tables


def own_schema(table: Table, is_text: bool) -> pa.Schema:
    """Return a table's columns in its files' order and types, for an output that is text or not.

    If the output has types and the table is text, its columns get the types that their cells show.
    """
    first = pa.schema([])
    if table.shards and not is_text:
        with open_shard(table.shards[0]) as parquet:
            first = parquet.schema_arrow
    fields = []
    for name in table.order:
        own = table.columns.get(name) or table.structs[name]
        is_one = len(own.arrow_types) == 1 and not is_text
        if name not in table.columns and not is_one:
            inner = (
                n for n, each in table.columns.items() if each.is_field and name in parents_of(n)
            )
            fields += [pa.field(n, common_type(n, table.columns[n])) for n in inner]
        elif own.is_inferred and not is_text and own.value_types.keys() != {ValueType.TEXT}:
            fields.append(pa.field(name, type_of_text(_texts(table, name))))
        elif own.value_types.keys() == {ValueType.NUMBER} and len(own.arrow_types) > 1:
            common = common_type(name, own)  # text, if only some shards have it as whole numbers
            is_mixed = common == pa.string() and not own.is_inferred
            fields.append(pa.field(name, type_of_text(_texts(table, name)) if is_mixed else common))
        elif is_one and name in first.names:
            fields.append(first.field(name).with_nullable(True))
        else:
            fields.append(pa.field(name, common_type(name, own)))
    table.require([each.name for each in fields if each.name in table.columns], "")
    # pandas describes its index and its own types here.
    index = [each for each in first if each.name.startswith("__index_level_")]
    if len(table.shards) == 1 or not index:
        described = {
            key: own for key, own in (first.metadata or {}).items() if key in (b"pandas", b"geo")
        }
        return pa.schema([*fields, *index], described)
    return pa.schema(fields)


def _texts(table: Table, name: str) -> Iterable[pl.Series]:
    return (as_series(batch[name]).unique().cast(pl.String) for batch in read_table(table, [name]))


# Frames


def filled_frame(
    frame: Any,
    values: Mapping[str, pl.Series],
    meant: Mapping[str, pl.Series],
    possible: Mapping[str, pl.Series],
) -> Any:
    """Return a copy of a frame with the values put in.

    By column, `meant` has what its cells stand for, and `possible` all values that it may get.
    """
    typed = {}
    for name, cells in frame_columns(frame, list(values)).items():
        text = as_series(cells) if _is_text(cells.type) else pl.Series()
        spelling = Spelling.of(text, text, meant[name], None)
        is_number = values[name].dtype == pl.Float64
        if cells.null_count == len(cells) and pa.types.is_floating(cells.type) and not is_number:
            cells = pa.nulls(len(cells))  # pandas has any empty column as floats
        typed[name] = as_type(values[name], type_for(cells.type, possible[name]), spelling)
    touched = {*typed, *(parent for name in typed for parent in parents_of(name))}
    keys = keys_of(frame) or []
    changed = {at: key for at, key in enumerate(keys) if str(key) in touched}
    filled = {at: put_within(str(key), as_array(frame[key]), typed) for at, key in changed.items()}
    if isinstance(frame, pa.Table | pa.RecordBatch):
        for at, cells in filled.items():
            with suppress(pa.ArrowException):
                is_same = value_type_of(cells.type) == value_type_of(frame.schema[at].type)
                cells = cells.cast(frame.schema[at].type) if is_same else cells
            frame = frame.set_column(at, frame.schema[at].with_type(cells.type), cells)
        return frame
    if isinstance(frame, pl.DataFrame):
        frame = frame.clone()
        for at, cells in filled.items():
            series = pl.Series(keys[at], cells)
            if frame.dtypes[at] in (pl.Categorical, pl.Enum, pl.Int128, pl.UInt128):
                series = series.cast(pl.String).cast(frame.dtypes[at], strict=False)
            frame.replace_column(at, series)
        return frame
    if not hasattr(frame, "iloc"):
        return {**frame} | {keys[at]: cells.to_pylist() for at, cells in filled.items()}
    frame = frame.copy()
    for at, cells in filled.items():
        own = (each for name, each in typed.items() if str(keys[at]) in (name, *parents_of(name)))
        rows = np.flatnonzero(np.any([each.is_valid() for each in own], axis=0))
        frame.isetitem(at, _in_pandas(frame.iloc[:, at], rows, cells))
    return frame


def _in_pandas(column: Any, rows: np.ndarray, filled: pa.Array) -> Any:
    """Return a pandas column with these rows of `filled`. Its other cells are not converted."""
    import pandas as pd

    if isinstance(column.dtype, pd.CategoricalDtype):
        new = filled.dictionary[len(column.cat.categories) :].to_pylist()
        dtype = column.cat.add_categories(new).dtype if new else column.dtype
        return pd.Categorical.from_codes(filled.indices.fill_null(-1).to_numpy(), dtype=dtype)
    dtype, cells = getattr(column.dtype, "subtype", column.dtype), filled.take(rows).to_pylist()
    is_kept = value_type_of(as_array(column[:0]).type) == value_type_of(filled.type)
    own = column.astype(dtype if is_kept else object).copy()
    own.iloc[rows] = pd.Series(cells, dtype=own.dtype).array
    return own.astype(column.dtype) if is_kept else own


def frame_of_kind(given: Any, columns: pl.DataFrame) -> Any:
    """Return new columns for a frame's rows, as Arrow if that is, and else as `frame_like` does."""
    if isinstance(given, pa.Table | pa.RecordBatch):
        return type(given).from_arrays(
            [each.rechunk().to_arrow() for each in columns], columns.columns
        )
    return frame_like(given, columns)
