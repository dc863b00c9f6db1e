"""Dates and timestamps: the instant, and its calendar parts in UTC, each as a number."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.backbone.ids import MISSING
from tabtransformer.data.schema import Column, Table
from tabtransformer.data.values import ValueType, as_series, read_numbers
from tabtransformer.errors import UserError
from tabtransformer.features.kinds.base import (
    ColumnCounter,
    Feature,
    LeftOut,
    ReadFile,
    uninformative,
)
from tabtransformer.features.kinds.numeric import Histogram, Numeric, from_seconds
from tabtransformer.settings import VocabularySettings

Part = Literal["time", "month", "day", "weekday", "hour"]  # all but the first are polars' names
_CALENDAR_CYCLE_SECONDS = 146_097 * 86_400  # 400 years, after which dates and weekdays repeat
_FIRST_DAY = -62_135_596_800  # 0001-01-01
MILLISECONDS = 1e11, 1e13  # numbers of 12 or 13 digits, which lie in 1973 to 2286


def feature_name(column: str, part: Part) -> str:
    return column if part == "time" else f"{column} ({part})"


def part_of(seconds: np.ndarray, part: Part) -> np.ndarray:
    """Return a calendar part of seconds since 1970, in a new array. January and Monday are 1."""
    if part == "time":
        return seconds.copy()
    # Databases write "infinity" as a year beyond polars' calendar.
    whole = pl.Series(np.floor(seconds), nan_to_null=True).cast(pl.Int64) % _CALENDAR_CYCLE_SECONDS
    moments = pl.from_epoch(whole, "s")
    return getattr(moments.dt, part)().cast(pl.Float64).to_numpy(writable=True)


def as_seconds(values: pl.Series | pa.Array, column: str) -> np.ndarray:
    """Return seconds since 1970. A bare number is refused, unless it can only be milliseconds."""
    seconds, held = read_numbers(cells := as_series(values), column)
    if held.pop(ValueType.NUMBER, None):
        cells = cells.str.strip_chars() if cells.dtype == pl.String else cells
        is_number = ~np.isnan(cells.cast(pl.Float64, strict=False).to_numpy())
        least, most = MILLISECONDS
        if len(others := seconds[is_number & ((seconds < least) | (seconds >= most))]):
            held[ValueType.NUMBER] = f"{others[0]:.15g}"
        seconds[is_number] /= 1000
    if other := min(held.keys() - {ValueType.TIME}, default=None):
        what = "a number" if other is ValueType.NUMBER else "no date"
        raise UserError(
            f"The column {column!r} holds times, but {held[other]} is {what}. Write it as an ISO "
            "date, such as 2026-01-31 or 2026-01-31T09:30:00Z."
        )
    return seconds


@dataclass(frozen=True)
class Datetime(Numeric):
    """The instant of a column of times, or one of its calendar parts."""

    calendar: tuple[str, Part]  # the column of times, and which part of it this is

    @property
    def column(self) -> str:
        return self.calendar[0]

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], read: ReadFile) -> Self | None:
        if "calendar" not in stored:
            return None
        return super().from_stored({**stored, "calendar": tuple(stored["calendar"])}, read)

    @property
    def is_clock(self) -> bool:
        """Cuts that all lie in the calendar's first day were counted from times like 09:30."""
        return (
            self.calendar[1] == "time" and bool(self.cuts) and self.cuts[-1] < _FIRST_DAY + 86_400
        )

    def parse(self, values: pl.Series | pa.Array, column: str) -> np.ndarray:
        if self.is_clock:
            seconds, held = read_numbers(as_series(values), column)
            if held.keys() == {ValueType.DURATION}:
                return seconds + _FIRST_DAY
        return as_seconds(values, column)

    def _takes(self, held: ValueType) -> bool:
        return held is ValueType.TIME

    @property
    def is_in_seconds(self) -> bool:
        return self.calendar[1] == "time"

    def encode(self, parsed: np.ndarray) -> np.ndarray:
        return super().encode(part_of(parsed, self.calendar[1]))

    def decode(self, ids: np.ndarray) -> pl.Series:
        """Return times. A calendar part's id stands for no one time, so it gives null."""
        known = ids if self.calendar[1] == "time" else np.full(len(ids), MISSING)
        return from_seconds(super().decode(known), ValueType.TIME)

    def shown(self, value: float) -> str:
        return str(np.datetime64(int(np.clip(value, -1e18, 1e18)), "s").astype("M8[D]"))

    def exported(self) -> dict[str, Any]:
        entry = {"column": self.column, "part": self.calendar[1]} | super().exported()
        return entry | ({"midnight": _FIRST_DAY} if self.is_clock else {})


@dataclass(frozen=True)
class DatetimeCounter(ColumnCounter):
    """A histogram for each part of a column of times."""

    feature: ClassVar = Datetime
    counted_as: ClassVar = "numbers"

    histograms: dict[Part, Histogram]

    @staticmethod
    def recognises(column: Column, role: str | None) -> bool:
        holds_times = column.value_types.keys() - {ValueType.TEXT} == {ValueType.TIME}
        return holds_times and role in (Datetime.role, None)

    @classmethod
    def empty(cls, table: Table, name: str, listed: bool, settings: VocabularySettings) -> Self:
        """Count every part, except one whose name another column of the table already has."""
        others = table.columns.keys() - {name}
        parts = [part for part in get_args(Part) if feature_name(name, part) not in others]
        return cls(name, listed, settings, dict.fromkeys(parts, Histogram()))

    @property
    def feature_names(self) -> list[str]:
        return [feature_name(self.name, part) for part in self.histograms]

    def adding(self, values: pa.ChunkedArray) -> Self:
        seconds = as_seconds(values, self.name)
        added = {part: own.adding(part_of(seconds, part)) for part, own in self.histograms.items()}
        return replace(self, histograms=added)

    def merge(self, other: Self) -> Self:
        merged = {part: own.merge(other.histograms[part]) for part, own in self.histograms.items()}
        return replace(self, histograms=merged)

    def emptied(self) -> Self:
        emptied = {part: own.emptied() for part, own in self.histograms.items()}
        return replace(self, histograms=emptied)

    def build(self) -> Mapping[str, Feature | LeftOut]:
        instants = self.histograms["time"]
        if not self.listed and (left_out := uninformative(len(instants.cells), instants.missing)):
            return {self.name: left_out}
        features = {}
        for part, found in self.histograms.items():
            # A missing time shows in the time itself, so a part with one value says nothing.
            if part == "time" or len(found.cells) > 1:
                name = feature_name(self.name, part)
                reason = "times, with their calendar parts" if part == "time" else "a calendar part"
                counted, typical = (found.missing, *found.levels()), found.commonest(part == "time")
                features[name] = Datetime(
                    name, reason, *counted, (self.name, part), typical=typical
                )
        return features
