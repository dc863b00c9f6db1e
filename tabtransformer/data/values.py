"""The one spelling of each category and number, whatever type it was stored in.

Columns are kept apart, and their series nameless, because polars reads a name such as `^a.*$` as
a pattern.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from tabtransformer.data.arrays import as_array, as_lists, plain_type
from tabtransformer.errors import UserError

MOST_COLUMNS = 20_000  # in a text file
MOST_FEATURES = 1_000  # attention's work grows with their square
LONGEST_CELL, LONGEST_LINE = 1_000_000, 16_000_000  # characters, in a text file
LONGEST_CATEGORY = 1_000  # characters; a longer one counts as its beginning

LARGEST = 1e300  # infinities become this, so that sums stay finite and JSON can hold them
EXACT_INTEGERS = 2**53  # above this, floats skip some

NOT_A_NUMBER = ("NaN", "nan")  # how a missing number is written as text
# Words that often mean missing, and a spreadsheet's errors.
MARKER = (
    r"(?i:na|n/a|n\.a\.|#n/a|#nv|<na>|nat|null|none|missing|\\n|\?|--?|\."
    r"|#(div/0|value|ref|num|null)!|#name\?)"
)
# A time of day or a length of time: 9:30 PM, 1 days 02:00:00 as in pandas, or PT26H as in ISO.
CLOCK = (
    r"(?P<days>-?[0-9]+) days?|((?P<more_days>-?[0-9]+) days?,? \+?|(?P<minus>-))?"
    r"(?P<hours>[0-9]{1,3}):(?P<minutes>[0-5][0-9])(:(?P<seconds>[0-5][0-9](\.[0-9]+)?))?"
    r"( ?(?P<half>[APap])[Mm])?"
)
ISO_DURATION = r"-?P([0-9]+D|([0-9]+D)?T([0-9]+(\.[0-9]+)?[HMS])+)"
_SECONDS = {"D": 86_400, "H": 3600, "M": 60, "S": 1}
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType

Columns = Mapping[str, pl.Series | pa.Array]  # a batch of rows
WRITTEN = "__written__"  # before a name: the column's cells as a text file has them


def as_written(columns: Columns, name: str) -> pl.Series | pa.Array:
    """Return cells as their file has them, as keys, codes and kept columns need."""
    return columns.get(WRITTEN + name, columns[name])


class ValueType(StrEnum):
    """What a column's cells hold. The values are the words that users see."""

    TEXT = "text"
    NUMBER = "number"
    BOOLEAN = "boolean"
    TIME = "time"
    DURATION = "duration"
    LIST = "list"  # of any of the above
    NESTED = "nested or binary"


def value_type_of(arrow_type: pa.DataType) -> ValueType | None:
    """Return what an Arrow type holds; None for the type of a column that is all null."""
    types, arrow_type = pa.types, plain_type(arrow_type)
    if types.is_dictionary(arrow_type):
        return value_type_of(arrow_type.value_type)
    if types.is_null(arrow_type):
        return None
    if arrow_type in (pa.string(), pa.large_string()):
        return ValueType.TEXT
    if types.is_boolean(arrow_type):
        return ValueType.BOOLEAN
    if any(test(arrow_type) for test in (types.is_integer, types.is_floating, types.is_decimal)):
        return ValueType.NUMBER
    if types.is_date(arrow_type) or types.is_timestamp(arrow_type):
        return ValueType.TIME
    if isinstance(arrow_type, _LISTS):
        is_plain = value_type_of(arrow_type.value_type) not in (ValueType.LIST, ValueType.NESTED)
        return ValueType.LIST if is_plain else ValueType.NESTED
    return ValueType.DURATION if types.is_temporal(arrow_type) else ValueType.NESTED


def as_series(values: Any) -> pl.Series:
    """Return any one-dimensional values as a nameless series; text, if they mix types."""
    if isinstance(values, pl.Series) and values.dtype in (pl.String, pl.Float64, pl.Int64):
        return values.alias("")
    if getattr(getattr(values, "dtype", None), "kind", None) == "c":
        raise UserError("Complex data not supported: give real and imaginary parts as columns.")
    array = as_array(values)
    if (held := value_type_of(array.type)) is ValueType.NESTED:  # polars lacks some of these types
        return (
            pl.repeat(b"", len(array), eager=True).set(pl.Series(array.is_null()), None).alias("")
        )
    if pa.types.is_dictionary(array.type):
        array = array.dictionary.take(array.indices)
    if held is ValueType.LIST:
        array = as_lists(as_series(array.flatten()).to_arrow(), pc.list_value_length(array))
    series = pl.Series(array)
    return series.cast(pl.String) if series.dtype == pl.Null else series


def with_values(lists: pl.Series, change: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Return the lists with `change` applied to all their values at once."""
    array = lists.to_arrow()
    changed = change(pl.Series(array.flatten()))
    return pl.Series(as_lists(changed.to_arrow(), pc.list_value_length(array)))


def lists_as_text(values: pl.Series) -> pl.Series:
    """Return lists as JSON, as in ["milk","eggs"], for people and for CSV. Other cells stay."""
    if values.dtype != pl.List:
        return values

    def spelled(each: pl.Series) -> pl.Series:
        return as_text(each.cast(pl.String) if each.dtype.is_float() else each, "")

    objects = pl.DataFrame({"": with_values(values, spelled)}).to_struct().struct.json_encode()
    # A backslash before a quote would look like the escape of a CSV file that holds the text.
    objects = objects.str.replace_many({r"\\": r"\u005c", r"\"": r"\u0022"})
    return objects.str.strip_prefix('{"":').str.strip_suffix("}").replace("null", None).alias("")


def _refuse_nested(values: pl.Series, name: str) -> None:
    if values.dtype == pl.List:
        raise UserError(f"The column {name!r} holds lists, where single values are needed.")
    if values.dtype.is_nested() or values.dtype in (pl.Binary, pl.Object):
        raise UserError(
            f"The column {name!r} holds nested or binary values, not categories or numbers."
        )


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


def written_text(columns: Columns, name: str) -> pl.Series:
    """Return a column as text, as ids and codes need it."""
    return as_text(lists_as_text(as_series(as_written(columns, name))), name)


def find_mark(values: pl.Series, marks: Sequence[str]) -> str | None:
    """Return the first of these marks for missing that the values hold, as text or as a number."""
    if values.dtype != pl.String and not values.dtype.is_numeric():
        return None
    text = values.unique().cast(pl.String).str.strip_chars()
    numbers, own = (x.cast(pl.Float64, strict=False) for x in (text, pl.Series(marks)))
    found = (
        m for m, n in zip(marks, own, strict=True) if m in text or (n is not None and n in numbers)
    )
    return next(found, None)


def without_marks(values: pl.Series, marks: Sequence[str]) -> pl.Series:
    """Return the values, with null in place of any of these marks for missing."""
    if not marks or find_mark(values, marks) is None:
        return values
    text = values.cast(pl.String).str.strip_chars()
    numbers, own = (x.cast(pl.Float64, strict=False) for x in (text, pl.Series(marks)))
    is_mark = text.is_in(list(marks)) | numbers.is_in(own.drop_nulls().to_list()).fill_null(False)
    return pl.select(pl.when(~is_mark).then(values)).to_series().alias("")


def as_numbers(values: pl.Series, name: str) -> np.ndarray:
    """Return float64 with NaN for missing. Times give seconds; with no zone they count as UTC."""
    return read_numbers(values, name)[0]


def read_numbers(values: pl.Series, name: str) -> tuple[np.ndarray, dict[ValueType, str]]:
    """Return the values as numbers, and an example of each type among them, such as a time."""
    _refuse_nested(values, name)
    if values.dtype == pl.String:
        values, held = _from_text(values.str.strip_chars().replace("", None), name)
    elif values.dtype in (pl.Date, pl.Datetime):
        values = values.dt.epoch("us") / 1e6
        held = _example(ValueType.TIME, values, shown="a date")
    elif values.dtype.is_temporal():
        values = values.cast(pl.Duration("us")).to_physical() / 1e6
        held = _example(ValueType.DURATION, values, shown="a duration or a time of day")
    else:
        held = _example(ValueType.NUMBER, values := values.cast(pl.Float64))
    numbers = values.to_numpy(writable=True)
    numbers += 0.0  # -0.0 becomes 0.0
    return numbers.clip(-LARGEST, LARGEST, out=numbers), held


def _example(held: ValueType, numbers: pl.Series, shown: str = "") -> dict[ValueType, str]:
    first = numbers[0] if len(numbers) else None
    if first is None or first != first:
        first = next(iter(numbers.drop_nans().drop_nulls()), None)
    return {} if first is None else {held: shown or f"{first:.15g}"}


def _from_text(text: pl.Series, name: str) -> tuple[pl.Series, dict[ValueType, str]]:
    numbers = text.cast(pl.Float64, strict=False)
    held = _example(ValueType.NUMBER, numbers)
    others = text.filter(numbers.is_null()).drop_nulls().unique(maintain_order=True)
    others = others.filter(~others.str.contains(f"^{MARKER}$"))
    if not len(others):
        return numbers, held
    is_duration = others.str.contains(f"^(?:{CLOCK}|{ISO_DURATION})$")
    durations, times = others.filter(is_duration), others.filter(~is_duration)
    seconds = np.concatenate(
        [
            list(map(_duration_seconds, durations)),
            _iso_seconds(times.str.strip_suffix(" UTC"), name),
        ]
    )
    for value_type, cells in ((ValueType.DURATION, durations), (ValueType.TIME, times)):
        if len(cells):
            held[value_type] = repr(cells[0])
    both = pl.concat([durations, times])
    return text.replace_strict(both, pl.Series(seconds), default=numbers), held


def _duration_seconds(text: str) -> float:
    if clock := re.fullmatch(CLOCK, text):
        hours = int(clock["hours"] or 0)
        if clock["half"]:
            hours = hours % 12 + 12 * (clock["half"] in "Pp")
        days = int(clock["days"] or clock["more_days"] or 0)
        whole = ((days * 24 + hours) * 60 + int(clock["minutes"] or 0)) * 60
        seconds, is_negative = whole + float(clock["seconds"] or 0), bool(clock["minus"])
    else:
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(r"([0-9.]+)(.)", text))
        is_negative = text.startswith("-")
    return round(seconds * 1e6) / (-1e6 if is_negative else 1e6)


def _iso_seconds(texts: pl.Series, name: str) -> np.ndarray:
    """Return ISO times as seconds. Python parses the mixed or rare forms that Arrow refuses."""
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
            "ISO date. Write missing values as null or leave them empty."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
