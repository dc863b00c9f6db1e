"""Summaries of a key's events before a cut-off, as columns of the main table.

`events` have KEY, TIME (unless the table has none) and value columns, which are Float64 or String.
`rows` have KEY and CUT_OFF. `planning` chooses the summaries, and `accumulators` computes them.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import chain, zip_longest
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from tabtransformer.errors import listing
from tabtransformer.related import planning
from tabtransformer.related.accumulators import (
    CUT_OFF,
    KEY,
    TIME,
    Counts,
    Numbers,
    Rhythm,
    Slots,
    places_in,
)
from tabtransformer.related.mixes import Directions, Mixes
from tabtransformer.related.planning import DAY, Subject, as_categories, as_numbers, times_of

__all__ = ["CUT_OFF", "KEY", "TIME", "Output", "Summariser"]

MOST_OUTPUTS, MOST_TOKENS = 152, 32  # of one table; the former counts those of its value columns
JUDGED_ROWS = 10_000  # on which summaries that say nothing new are found
FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Output:
    """A column that a related table adds to the main table."""

    # Float32, String, Array(Float32, n), or a looked-up cell, whose role is inferred as any other's
    kind: Literal["number", "category", "mix", "cell"]
    group: str  # the outputs of one source column or measurement share it
    is_token: bool  # the encoders take it; else only the head does
    occasions: float = 0  # of a mix: at how many distinct times a typical key has events


@dataclass(frozen=True)
class Summariser:
    """How one table's events are summarised."""

    name: str
    is_dated: bool  # then lengths of time are given in days; else in the times' own unit
    scales: dict[str, float]  # by name, the half-lives with which recent events are weighed
    subjects: list[Subject]  # the first is the events as such
    left_out: dict[str, str]  # column: reason
    occasions: float  # the median number of distinct times of a key that has events

    @classmethod
    def fit(
        cls,
        name: str,
        rows: pl.DataFrame,
        events: pl.DataFrame,
        *,
        is_dated: bool,
        roles: Mapping[str, str],
    ) -> Self:
        """Choose the summaries from a sample of whole keys. `roles` has the user's, by column."""
        rows = rows.select(KEY, CUT_OFF).drop_nulls().unique().sort(KEY, CUT_OFF)
        at = (slots := Slots(rows)).of_events(events[KEY], times_of(events))
        events, at = events.filter(at >= 0), at[at >= 0]
        scales = planning.scales_for(slots, at, events, is_dated)
        subjects, left_out = planning.subjects_of(slots.key[at], events, list(scales), roles)
        for own in planning.CALENDAR if is_dated and scales else ():
            subjects.append(Subject("value", own, ["share"], by=TIME, value=own))
        every = cls(name, is_dated, scales, subjects, left_out, planning.occasions_in(events))
        judged = Slots(rows.gather_every(len(rows) // JUDGED_ROWS + 1))
        plain = replace(every, subjects=[each for each in subjects if not each.directions])
        found = plain._computed(judged, [events])
        subjects = planning.without_repeats(subjects, found, judged)
        # Of two with one name, as a column `a.b` and the value `b` of `a` may have, one stays.
        named = {each.named(own): (each, own) for each, own in _by_importance(subjects)}
        kept = {pair for pair in named.values() if pair[0].kind == "events"}
        kept.update([pair for pair in named.values() if pair not in kept][:MOST_OUTPUTS])
        subjects = [each.only(s for s in each.statistics if (each, s) in kept) for each in subjects]
        return replace(every, subjects=[each for each in subjects if each.statistics])

    @property
    def columns(self) -> list[str]:
        """The value columns that it reads."""
        names = {name for each in self.subjects for name in (each.column, each.by)}
        return sorted(names - {"", TIME})

    @property
    def outputs(self) -> dict[str, Output]:
        """The summaries by their full names, the most important first."""
        found: dict[str, Output] = {}
        for subject, statistic in _by_importance(self.subjects):
            group = ".".join(filter(None, [self.name, subject.group]))
            kind: Any = "category" if subject.kind == "category" else "number"
            kind = "mix" if statistic == "mix" else kind
            name = f"{self.name}.{subject.named(statistic)}"
            found[name] = Output(
                kind, group, len(found) < MOST_TOKENS, self.occasions * (kind == "mix")
            )
        return found

    def only(self, outputs: Container[str]) -> Self:
        """Return it without the subjects that give none of these outputs. The events stay."""
        events, *others = self.subjects
        kept = [
            each
            for each in others
            if any(f"{self.name}.{each.named(own)}" in outputs for own in each.statistics)
        ]
        return replace(self, subjects=[events, *kept])

    def describe(self) -> str:
        """Say in a line or two what was inferred."""
        phrases = [f"{len(self.outputs)} summaries"]
        if self.scales:
            phrases.append(f"recent events at half-lives of {', '.join(self.scales)}")
        if long := [each for each in self.subjects if each.kind == "number" and each.by]:
            named = f"{long[0].column!r} for each of {len(long)} names in {long[0].by!r}"
            phrases.append(f"long form, with {named}")
        if mixed := [each.column for each in self.subjects if each.directions]:
            phrases.append(f"mixes of {listing(mixed)}")
        for why in dict.fromkeys(self.left_out.values()):
            names = (name for name, own in self.left_out.items() if own == why)
            phrases.append(f"left out {listing(names)} ({why})")
        return "; ".join(phrases)

    def summarise(self, rows: pl.DataFrame, slices: Iterable[pl.DataFrame]) -> pl.DataFrame:
        """Return the `outputs` of each row, in order, from the events before its cut-off.

        No slice may have an earlier event of a key than a slice before it. Otherwise the result
        depends neither on the slices, nor on the order within them, nor on the other rows.
        """
        slots = Slots(rows)
        found = self._computed(slots, slices)
        return pl.DataFrame(
            _column(found.pop(each), each[0]).alias(name).gather(slots.of_row)
            for name, each in zip(self.outputs, _by_importance(self.subjects), strict=True)
        )

    def _computed(
        self, slots: Slots, slices: Iterable[pl.DataFrame]
    ) -> dict[tuple[Subject, str], np.ndarray]:
        """Return each subject's statistics, with a value per slot."""
        accumulators = {each: self._accumulator(each, slots) for each in self.subjects}
        for events in slices:
            at = slots.of_events(events[KEY], times := times_of(events))
            if not (is_due := at >= 0).all():
                events, at, times = events.filter(is_due), at[is_due], times[is_due]
            if len(events):
                self._add(accumulators, events, at, times)
        found, total = {}, accumulators[self.subjects[0]].count
        with np.errstate(all="ignore"):  # a statistic of no event is NaN
            for subject in self.subjects:
                accumulator = accumulators.pop(subject)
                for statistic in subject.statistics:
                    own = (
                        accumulator.count / total
                        if statistic == "share"
                        else accumulator.get(statistic)
                    )
                    own = np.where(np.isfinite(own), own.clip(-FLOAT32, FLOAT32), np.nan)
                    found[subject, statistic] = own.astype(np.float32)
        return found

    def _accumulator(self, subject: Subject, slots: Slots) -> Any:
        if subject.directions:
            return Mixes(slots, subject.directions)
        used = {statistic.rpartition("_")[2] for statistic in subject.statistics}
        scales = {name: scale for name, scale in self.scales.items() if name in used}
        kind = {"events": Rhythm, "value": Counts}.get(subject.kind, Numbers)
        return kind(slots, scales, DAY if self.is_dated else 1.0)

    def _add(
        self,
        accumulators: Mapping[Subject, Any],
        events: pl.DataFrame,
        at: np.ndarray,
        times: np.ndarray,
    ) -> None:
        cells = {each.name: each for each in events}
        picked: dict[tuple[str, str], np.ndarray] = {}
        for name in (each.value for each in self.subjects if each.by == TIME):
            picked[TIME, name] = planning.on_calendar(times, name)
        for by in {each.by for each in self.subjects} - {"", TIME}:
            values = sorted({each.value for each in self.subjects if each.by == by})
            places = places_in(as_categories(cells[by]), pl.Series(values)).astype(np.int16)
            order = places.argsort(kind="stable")
            parts = np.split(order, places[order].searchsorted(range(len(values))))[1:]
            picked |= {(by, value): part for value, part in zip(values, parts, strict=True)}
        for subject, accumulator in accumulators.items():
            own: Any = picked[subject.by, subject.value] if subject.by else slice(None)
            if subject.kind == "mix":
                accumulator.add(at, as_categories(cells[subject.column]))
            elif subject.kind == "category":
                known = pl.Series(subject.values)
                places = places_in(spelled := as_categories(cells[subject.column]), known)
                accumulator.add(at, times, np.where(spelled.is_null(), np.nan, places))
            elif subject.kind == "number":
                column = cells[subject.column]
                accumulator.add(at[own], times[own], as_numbers(column[own]))
            else:
                accumulator.add(at[own], times[own])

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        subjects = [
            Subject(
                **each | {"directions": each["directions"] and Directions(**each["directions"])}
            )
            for each in stored["subjects"]
        ]
        return cls(**{**stored, "subjects": subjects})


def _by_importance(subjects: list[Subject]) -> Iterator[tuple[Subject, str]]:
    """Yield each subject's first statistic, then its second, and so on.

    The events as such get three in each turn.
    """
    events, *others = ([(each, own) for own in each.statistics] for each in subjects)
    return filter(None, chain(*zip_longest(*(events[at::3] for at in range(3)), *others)))


def _column(values: np.ndarray, subject: Subject) -> pl.Series:
    if values.ndim > 1:
        is_held = pl.Series(~np.isnan(values[:, 0]))
        return pl.select(pl.when(is_held).then(pl.Series(np.nan_to_num(values)))).to_series()
    numbers = pl.Series(values, nan_to_null=True)
    if subject.kind != "category":
        return numbers
    return pl.Series([*subject.values, planning.OTHER]).gather(numbers.cast(pl.Int64))
