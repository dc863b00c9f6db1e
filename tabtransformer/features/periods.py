"""Cutting a table's time into months, or into what stands for months where it is a number."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from tabtransformer.data.reading import read_sample
from tabtransformer.data.schema import Table
from tabtransformer.data.values import Columns, ValueType, as_numbers, as_series
from tabtransformer.errors import UserError
from tabtransformer.features.counting import unit_in

STEPS = {"week": 4, "day": 30}  # in a month
MOST_VALUES, PARTS = 36, 12  # a number with more values is cut into about so many parts
LEAST_DAYS = 45  # dates of a shorter span are taken day by day


def times_in(batch: Columns, name: str) -> np.ndarray:
    return as_numbers(as_series(batch[name]), name)


def sampled_times(table: Table, name: str) -> np.ndarray:
    """Return the known times of a fair sample of the rows, rising."""
    table.refuse_non_numbers(name)
    times = np.concatenate([times_in(each, name) for each in read_sample(table.sample(), [name])])
    times = np.sort(times[np.isfinite(times)])
    if not (len(times) and np.ptp(times)):
        raise UserError(f"data.time is {name!r}, which has under two values in {table.source}.")
    return times


def holds_dates(table: Table, name: str) -> bool:
    return ValueType.TIME in table.columns[name].value_types


@dataclass(frozen=True)
class Periods:
    """A rule that gives each time the start of its period."""

    column: str
    calendar: Literal["M", "D"] | None  # numpy's unit, for dates
    width: float = 0  # for numbers; with 0, each is a period

    @classmethod
    def of(cls, column: str, times: np.ndarray, are_dates: bool) -> Self:
        span = float(np.ptp(times))
        if are_dates:
            return cls(column, "M" if span >= LEAST_DAYS * 86_400 else "D")
        if span >= (steps := STEPS.get(unit_in(column) or "", np.inf)):
            return cls(column, None, steps)
        if len(np.unique(times)) <= MOST_VALUES:
            return cls(column, None)
        return cls(column, None, float(f"{span / PARTS:.1g}"))

    def starts(self, times: np.ndarray) -> np.ndarray:
        """Return when each time's period starts; NaN for a row with no time."""
        if self.calendar:
            moments = np.where(np.isfinite(times), times, 0).astype("M8[s]")
            starts = moments.astype(f"M8[{self.calendar}]").astype("M8[s]").astype(float)
            return np.where(np.isfinite(times), starts, np.nan)
        first = float(self.width > 1)  # weeks are counted from 1
        return first + (times - first) // self.width * self.width if self.width else times

    def newest(self, times: np.ndarray) -> float:
        """Return the start of the last period or, if that has only begun, of the one before."""
        starts, counts = np.unique(self.starts(times), return_counts=True)
        is_enough = counts[::-1].cumsum() >= np.median(counts.repeat(counts)) / 4
        return float(starts[::-1][is_enough.argmax()])

    def title(self, start: float) -> str:
        if self.calendar:
            return str(np.datetime64(int(start), "s").astype(f"M8[{self.calendar}]"))
        end = f" to {start + self.width - 1:.15g}" if self.width > 1 else ""
        return f"{self.column} {start:.15g}{end}"
