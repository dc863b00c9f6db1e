"""Keys, times and values of tables to be joined, spelled alike whatever holds them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from itertools import permutations
from numbers import Real
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.data import cells
from tabtransformer.data.arrays import as_array, column_names, frame_columns, keys_of
from tabtransformer.data.cells import Pattern
from tabtransformer.data.keys import joined
from tabtransformer.data.names import lacking, match
from tabtransformer.data.reading import BATCH_ROWS, read_piece
from tabtransformer.data.schema import Column, Piece, Table, schema_of
from tabtransformer.data.values import (
    EXACT_INTEGERS,
    LARGEST,
    WRITTEN,
    Columns,
    ValueType,
    as_series,
    as_text,
    as_written,
    read_numbers,
    with_values,
    without_marks,
)
from tabtransformer.errors import UserError, suggestion
from tabtransformer.related.partitions import Parts, part_rows
from tabtransformer.related.relations import UNKNOWN_ZONE, CellType, Clock, Dates

AsOf = str | int | float | date | None  # text names a column if the rows have it
Rows = Table | Any  # or a pandas, polars or Arrow frame
Convert = Callable[[Columns, int], pl.DataFrame]  # takes a batch, and its first row's number

DAY, QUARTER_HOUR = 86_400, 900
FEWEST_MONTHS = 3  # whose first days show that a table is monthly
_TIMES = Pattern.TIME, Pattern.UTC_TIME
_MILLISECONDS = 1e11, 1e13  # as JSON often has a time: a number of 12 or 13 digits


@dataclass(frozen=True)
class Input:
    """A scanned table or a frame, behind one way to read it."""

    name: str  # for messages
    given: Rows

    @property
    def table(self) -> Table | None:
        return self.given if isinstance(self.given, Table) else None

    @cached_property
    def names(self) -> list[str]:
        if self.table:
            return list(self.table.columns)
        if keys_of(self.given) is None:
            kind = type(self.given).__name__
            raise UserError(f"Give {self.name} as a pandas, polars or Arrow frame, not as {kind}.")
        return [name for name in column_names(self.given) if not name.startswith(WRITTEN)]

    @cached_property
    def rows(self) -> int:
        if self.table:
            return self.table.rows
        return len(self._columns(self.names[:1])[self.names[0]]) if self.names else 0

    def require(self, names: Sequence[str], wanted_as: str) -> dict[str, str]:
        """Return each name as it is spelled here, or refuse."""
        if self.table:
            return self.table.require(names, wanted_as)
        found = match(names, self.names)
        if absent := [name for name in names if name not in found]:
            raise UserError(lacking(self.name, absent, {*self.names} - {*names}, wanted_as))
        return found

    def column(self, name: str) -> Column:
        return (self.table or schema_of(self._columns([name]), self.name)).columns[name]

    def is_single(self, name: str) -> bool:
        """Say whether a column is float32, in any shard."""
        own = self.column(name).arrow_types if self.table else [self._columns([name])[name].type]
        return pa.float32() in own

    def _columns(self, names: Sequence[str]) -> dict[str, pa.Array]:
        return frame_columns(self.given, names, self.name)

    def parts(self, names: Sequence[str], wanted_as: str, convert: Convert, width: int) -> Parts:
        """Return these columns, converted. With no rows, it need not have them."""
        names, size = list(dict.fromkeys(names)), part_rows(width)
        makers: list[Callable[[], pl.DataFrame]] = []
        held = self.require(names, wanted_as) if self.rows else {}
        if self.table and self.rows:
            padded = [name for name in names if self.table.columns[held[name]].zero_padded]
            first = 0
            for pieces in self.table.tasks(size):
                makers.append(partial(_read, pieces, names, padded, convert, first))
                first += sum(piece.rows for piece in pieces)
        elif self.rows:
            keys = set(keys_of(self.given) or ())  # a batch of a text file has its cells as written
            held |= {WRITTEN + n: WRITTEN + own for n, own in held.items() if WRITTEN + own in keys}
            own = self._columns(list(held.values()))
            for at in range(0, self.rows, size):
                batch = {name: own[held[name]][at : at + size] for name in held}
                makers.append(partial(convert, batch, at))
        makers = makers or [partial(convert, dict.fromkeys(names, pa.nulls(0)), 0)]
        return Parts(makers, self.rows, width, self.rows * len(names))

    def batches(self, name: str) -> Iterator[pl.Series]:
        """Yield a column's cells that are not null, a few at a time, so that a search may stop."""
        if self.table:
            own = (b[name] for piece in self.table.row_groups for b in read_piece(piece, [name]))
        else:
            whole = self._columns([name])[name]
            own = (whole[at : at + BATCH_ROWS] for at in range(0, len(whole), BATCH_ROWS))
        return filter(len, (as_series(each).drop_nulls() for each in own))

    def cell_type(self, name: str) -> CellType | None:
        """Return what a column holds; None if that is nothing, or no single values."""
        column = self.column(name)
        held = set(column.value_types)
        if ValueType.LIST in held:  # of words, such as tags; a list of numbers is no text
            is_text = next(self.batches(name), pl.Series()).dtype == pl.List(pl.String)
            return "text" if is_text and len(held) == 1 else None
        if not held or ValueType.NESTED in held:
            return None
        if ValueType.TEXT in held or column.is_category:
            if held <= {ValueType.TEXT, ValueType.TIME} and self._all_fit(name, *_TIMES):
                return "time"
            is_mixed = ValueType.NUMBER in held and not column.is_category
            return "number" if is_mixed and self._all_fit(name, Pattern.NUMBER) else "text"
        if ValueType.TIME in held:
            return "time" if len(held) == 1 else "text"
        return "boolean" if held == {ValueType.BOOLEAN} else "number"

    def _all_fit(self, name: str, *patterns: Pattern) -> bool:
        is_seen = False
        for batch in self.batches(name):
            if batch.dtype == pl.String:
                batch = cells.trimmed(batch.unique()).drop_nulls()
                batch = batch.filter(~cells.fit(batch, Pattern.MARKER))
                if not cells.fit(batch, *patterns).all():
                    return False
            is_seen |= bool(len(batch))
        return is_seen

    def clock(self, name: str) -> Clock | None:
        """Say whether a column of times holds dates or numbers; None if it is empty."""
        if self.table:
            self.table.refuse_doubt(name)
        for batch in self.batches(name):
            if held := _read_numbers(batch[:1000], f"{name} of {self.name}")[1]:
                return "time" if ValueType.TIME in held else "number"
        return None

    def dates(self, name: str) -> Dates | None:
        """Say how a column's times are only dates, if two thirds of them are.

        A few with a time of day do not make the others any more exact.
        """
        total, zones, others, months = 0, set[str](), Counter[str](), set[float]()
        quarters, is_monthly = np.zeros(DAY // QUARTER_HOUR), True
        for batch in self.batches(name):
            seconds = as_times(batch, f"{name!r} of {self.name}", "time")
            total += len(seconds := seconds[~np.isnan(seconds)])
            zones = zones or {"UTC", getattr(batch.dtype, "time_zone", None) or "UTC"}
            for zone in zones:
                others[zone] += int((_days(seconds, zone)[0] != seconds).sum())
            round_times = seconds[seconds % QUARTER_HOUR == 0] % DAY // QUARTER_HOUR
            quarters += np.bincount(round_times.astype(int), minlength=len(quarters))
            others[UNKNOWN_ZONE] = total - int((quarters + np.roll(quarters, 4)).max())  # with DST
            if min(others.values()) > self.rows / 3:
                return None
            if is_monthly := is_monthly and bool((_local_dates(seconds).dt.day() == 1).all()):
                months.update(seconds // DAY)
        for zone in sorted(
            others, key=lambda own: (own == UNKNOWN_ZONE, others[own], own != "UTC")
        ):
            if others[zone] <= total / 3:
                return Dates(zone, is_monthly and len(months) >= FEWEST_MONTHS)
        return None

    def remark(self, name: str) -> str | None:
        """Describe one of the few cells that keep a column from being numbers or times."""
        if self.table and (remark := self.column(name).inferred.remark):
            return remark
        if (first := next(self.batches(name), pl.Series())).dtype != pl.String:
            return None
        return cells.infer_type(cells.patterns_of(first.alias("value").value_counts())).remark


def _read(
    pieces: Sequence[Piece], names: list[str], padded: list[str], convert: Convert, first: int
) -> pl.DataFrame:
    found = []
    for batch in (batch for piece in pieces for batch in read_piece(piece, names)):
        for name in padded:  # a folder named month=06 holds the number 6
            batch[name] = as_series(batch[name]).cast(pl.Int64, strict=False).to_arrow()
        found.append(convert(batch, first))
        first += len(batch[names[0]])
    return pl.concat(found, rechunk=True)


def _read_numbers(values: pl.Series, name: str) -> tuple[np.ndarray, dict[ValueType, str]]:
    """As `read_numbers`, but one time is the same float to the last bit, whatever its type."""
    if values.dtype in (pl.Date, pl.Datetime):  # polars would multiply by a rounded millionth
        seconds = values.dt.epoch("us").cast(pl.Float64).to_numpy() / 1e6
        return seconds, {ValueType.TIME: "a date"} if values.null_count() < len(values) else {}
    if values.dtype in (pl.Float32, pl.Decimal):
        values = values.cast(pl.String)
    try:
        return read_numbers(values, name)
    except UserError as error:
        raise UserError(str(error).replace("The numeric column", "The column")) from None


def as_times(values: Any, name: str, clock: Clock) -> np.ndarray:
    """Return seconds since 1970, or the user's own numbers, with NaN for missing.

    A later time never gives a smaller float, so rounding lets no event slip before a cut-off.
    """
    times, held = _read_numbers(series := as_series(values), name)
    if clock == "time" and held.keys() == {ValueType.NUMBER}:
        least, most = _MILLISECONDS
        if least <= np.nanmin(times) and np.nanmax(times) < most:
            return times / 1000
    wrong = held.keys() - {ValueType.TIME} if clock == "time" else held.keys() & {ValueType.TIME}
    if wrong or (series.dtype == pl.Boolean and held):
        kinds = "dates or times, such as 2026-01-31" if clock == "time" else "numbers"
        raise UserError(
            f"{name} holds {held[min(wrong or held)]}, but the events' times and the cut-off are "
            f"{kinds}. A time cannot be compared with a number: write all of them one way."
        )
    return times


def read_as_of(as_of: AsOf, clock: Clock | None, columns: Sequence[str]) -> float:
    """Return a cut-off that is the same for all rows. `columns` are for a hint."""
    value = np.nan
    if isinstance(as_of, str | date | np.datetime64 | Real) and not isinstance(as_of, bool):
        with suppress(UserError):
            (value,), held = _read_numbers(as_series([as_of]), "as_of")
    if not abs(value) < LARGEST:
        raise UserError(
            f"as_of (--as-of) is {as_of!r:.60}, which is no ISO time such as 2026-03-01, no number "
            f"and no column of the rows.{suggestion(str(as_of), columns)}"
        )
    if (own := "time" if ValueType.TIME in held else "number") != clock:
        raise UserError(
            f"as_of (--as-of) is the {own} {as_of}, but the events' times are {clock}s. A time "
            "cannot be compared with a number: write both one way."
        )
    return float(value)


def _days(seconds: np.ndarray, zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Return when each time's day starts, and when the next does."""
    if zone == "UTC":
        return (starts := seconds // DAY * DAY), starts + DAY
    days = as_datetimes(seconds).dt.convert_time_zone(zone).dt.truncate("1d")
    return _read_numbers(days, "")[0], _read_numbers(days.dt.offset_by("1d"), "")[0]


def _local_dates(seconds: np.ndarray) -> pl.Series:
    """Return times whose dates are those of these midnights, in nearly any zone."""
    return as_datetimes(seconds + DAY / 2)


def last_moments(seconds: np.ndarray, dates: Dates) -> np.ndarray:
    """Return the last microsecond of each time's day, or of its month."""
    ends = seconds + DAY if dates.zone == UNKNOWN_ZONE else _days(seconds, dates.zone)[1]
    if dates.are_months:
        own = _local_dates(ends - DAY)
        ends += DAY * (own.dt.days_in_month() - own.dt.day()).cast(pl.Float64).to_numpy()
    return (ends * 1e6 - 1) / 1e6


def as_datetimes(seconds: np.ndarray) -> pl.Series:
    microseconds = pl.Series(np.round(seconds * 1e6)).cast(pl.Int64, strict=False)
    return microseconds.cast(pl.Datetime("us", "UTC"))


def _spelled(values: pl.Series, name: str) -> pl.Series:
    """`as_text`, but quick for numbers."""
    if values.dtype.is_float():
        values = values.fill_nan(None)
        if not ((values == values.floor()) & (values.abs() < EXACT_INTEGERS)).all():
            distinct = values.unique()
            return values.replace_strict(distinct, as_text(distinct, name), return_dtype=pl.String)
        values = values.cast(pl.Int64)
    return values.cast(pl.String) if values.dtype.is_integer() else as_text(values, name)


def as_keys(batch: Columns, types: Mapping[str, CellType | None]) -> pl.Series:
    """Return each row's key as a category is spelled; null if any part of it is missing."""
    parts = []
    for name, held in types.items():
        values = as_series(as_written(batch, name) if held == "text" else batch[name])
        if held == "time":
            values = pl.Series(np.round(as_times(values, repr(name), "time") * 1e6))
        parts.append(_spelled(values, name))
    return parts[0] if len(parts) == 1 else joined(parts)


def refuse_damaged_keys(*sides: tuple[Input, str]) -> None:
    """Refuse joining columns that would match only in part, judged by their first cells."""
    first = [
        (f"{name!r} of {source.name}", next(source.batches(own), pl.Series()))
        for source, name in sides
        for own in match([name], source.names).values()
        if not (source.table and source.column(own).zero_padded)  # those are read as numbers
    ]
    for (ours, keys), (theirs, others) in permutations(first, 2):
        if keys.dtype.is_float() and (keys.abs() >= EXACT_INTEGERS).any():
            raise UserError(
                f"{ours} holds keys that are too long for floats, so their last digits are lost. "
                "Save it again from its source, as text or integers."
            )
        if others.dtype != pl.String or keys.dtype.is_nested():
            continue
        if len(padded := others.filter(others.str.contains(r"^0\d+$"))):
            texts, width = _spelled(keys.unique().sort(), ours), len(padded[0])
            short = texts.filter(texts.str.contains(rf"^(0|[1-9]\d{{0,{width - 2}}})$"))
            lost = short.filter(short.str.zfill(width).is_in(padded.implode()))
            if len(lost := lost.filter(~lost.is_in(others.implode()))):
                raise UserError(
                    f"{theirs} holds keys with leading zeros, such as {lost[0].zfill(width)!r}, "
                    f"but {ours} has lost them, as in {lost[0]!r}. Write both one way."
                )


def as_cells(batch: Columns, name: str, held: CellType, marks: Sequence[str]) -> pl.Series:
    """Return a value column as String or Float64, with null for missing and for these marks."""
    values = as_series(as_written(batch, name) if held == "text" else batch[name])
    if held == "text" and values.dtype == pl.List:
        values = with_values(values, partial(as_text, name=name)).list.join(", ")
    values = without_marks(values, marks)
    if held == "text":
        return _spelled(values, name)
    if held == "boolean" and values.dtype == pl.String:
        values = as_text(values, name).replace(["true", "false"], ["1", "0"])
    if held == "time":
        return pl.Series(as_times(values, repr(name), "time"), nan_to_null=True)
    read = read_numbers if values.dtype == pl.Float32 else _read_numbers  # which would be slow
    return pl.Series(read(values, name)[0], nan_to_null=True)


def taken(batch: Columns, mask: pl.Series) -> Columns:
    if mask.all():
        return batch
    chosen = mask.to_arrow()
    return {name: as_array(values).filter(chosen) for name, values in batch.items()}
