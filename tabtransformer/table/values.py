"""The one spelling of each category and number, whatever type it was stored in.

Columns are kept apart, and their series nameless, because polars reads a name such as `^a.*$` as
a pattern.
"""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.errors import UserError
from tabtransformer.table.limits import LONGEST_CATEGORY

LARGEST = 1e300  # infinities become this, so that sums stay finite and JSON can hold them
EXACT_INTEGERS = 2**53  # above this, floats skip some

Columns = Mapping[str, pl.Series | pa.Array]  # a batch of rows


class ValueType(StrEnum):
    """What a column's cells hold. The values are the words that users see."""

    TEXT = "text"
    NUMBER = "number"
    BOOLEAN = "boolean"
    TIME = "time"
    DURATION = "duration"
    NESTED = "nested or binary"


def value_type_of(arrow_type: pa.DataType) -> ValueType | None:
    """Return what an Arrow type holds; None for the type of a column that is all null."""
    types = pa.types
    if types.is_dictionary(arrow_type):
        return value_type_of(arrow_type.value_type)
    if types.is_null(arrow_type):
        return None
    if arrow_type in (pa.string(), pa.large_string(), pa.string_view()):
        return ValueType.TEXT
    if types.is_boolean(arrow_type):
        return ValueType.BOOLEAN
    if any(test(arrow_type) for test in (types.is_integer, types.is_floating, types.is_decimal)):
        return ValueType.NUMBER
    if types.is_date(arrow_type) or types.is_timestamp(arrow_type):
        return ValueType.TIME
    return ValueType.DURATION if types.is_temporal(arrow_type) else ValueType.NESTED


def as_series(values: Any) -> pl.Series:
    """Return any one-dimensional values as a nameless series; text, if they mix types."""
    if getattr(getattr(values, "dtype", None), "kind", None) == "c":
        raise UserError("Complex data not supported: give real and imaginary parts as columns.")
    if not isinstance(values, pl.Series):
        try:
            if not isinstance(values, pa.Array | pa.ChunkedArray):
                values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            values = pa.array([_cell_text(value) for value in values], pa.string())
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        values = pl.Series(values)
    series: pl.Series = values.alias("")
    return series.cast(pl.String) if series.dtype in (pl.Categorical, pl.Enum, pl.Null) else series


def _cell_text(value: Any) -> str | None:
    if isinstance(value, str | int):
        return str(value)
    text: str | None = as_text(pl.Series(pa.array([value], from_pandas=True)), "a cell").item()
    return text


def _refuse_nested(values: pl.Series, name: str) -> None:
    if values.dtype.is_nested() or values.dtype in (pl.Binary, pl.Object):
        raise UserError(f"The column {name!r} holds {values.dtype}, not categories or numbers.")


def as_text(values: pl.Series, name: str) -> pl.Series:
    """Return categories as text: 3, 3.0, "3.0" and " 3" give "3"; "003" stays; blanks give null."""
    _refuse_nested(values, name)
    if values.dtype.is_float():
        # numpy gives the shortest digits for the value's own width, so a float32 0.1 is "0.1".
        spelled = [
            None if np.isnan(x) else str(int(x)) if x.is_integer() else str(x)
            for x in values.to_numpy()
        ]
        return pl.Series(spelled, dtype=pl.String)
    text = (values.to_physical() if values.dtype == pl.Duration else values).cast(pl.String)
    if values.dtype.is_decimal():
        text = text.str.replace(r"(\.\d+?)0+$", "${1}")
    text = text.str.strip_chars()
    if text.str.len_bytes().sum() != text.str.len_chars().sum():  # not all ASCII
        text = text.str.normalize("NFC").str.replace_all("\xa0", " ", literal=True)
    text = text.str.head(LONGEST_CATEGORY)
    if text.str.contains(".0", literal=True).any():  # far quicker than the pattern
        text = text.str.replace(r"^(0|-?[1-9]\d*)\.0+$", "${1}")
    return text.replace(
        ["", "True", "TRUE", "False", "FALSE"], [None, "true", "true", "false", "false"]
    )


def as_numbers(values: pl.Series, name: str) -> np.ndarray:
    """Return float64 with NaN for missing. Times give seconds; with no zone they count as UTC."""
    _refuse_nested(values, name)
    if values.dtype == pl.String:
        text = values.str.strip_chars().replace("", None)
        values = text.cast(pl.Float64, strict=False)
        if len(others := text.filter(values.is_null()).drop_nulls().unique(maintain_order=True)):
            seconds = pl.Series(_iso_seconds(others, name))
            values = text.replace_strict(others, seconds, default=values, return_dtype=pl.Float64)
    elif values.dtype in (pl.Date, pl.Datetime):
        values = values.dt.epoch("us") / 1e6
    elif values.dtype.is_temporal():
        values = values.cast(pl.Duration("us")).to_physical() / 1e6
    numbers = values.cast(pl.Float64).to_numpy(writable=True)
    numbers += 0.0  # -0.0 becomes 0.0
    return numbers.clip(-LARGEST, LARGEST, out=numbers)


def _iso_seconds(texts: pl.Series, name: str) -> np.ndarray:
    """Arrow parses times that all have a zone or all lack one. Python knows ISO's rarer forms."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            microseconds = texts.to_arrow().cast(pa.timestamp("us", zone)).cast(pa.int64())
            seconds = microseconds.to_numpy() / 1e6
            for far in np.flatnonzero(np.abs(seconds) >= EXACT_INTEGERS // 10**6).tolist():
                seconds[far] = _one_iso_time(texts[far], name)  # or it would be rounded twice
            return seconds
    return np.array([_one_iso_time(text, name) for text in texts])


def _one_iso_time(text: str, name: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise UserError(
            f"The numeric column {name!r} holds {text[:40]!r}, which is neither a number nor an "
            "ISO date. Write missing values as null or leave them empty. For a text file, "
            "--null-values, --decimal, --thousands and --date-format (data.csv.*) say how it is "
            "written."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
