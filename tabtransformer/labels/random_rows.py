"""The random rows of `select`, which score a model: their draw, and their two halves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tabtransformer.data.keys import joined
from tabtransformer.data.names import match
from tabtransformer.data.reading import read_table
from tabtransformer.data.schema import Table
from tabtransformer.data.values import Columns, written_text
from tabtransformer.errors import UserError
from tabtransformer.features.periods import Periods, holds_dates, sampled_times, times_in
from tabtransformer.labels.held_out import FittedRows, fitted_rows, held_out, value_hashes
from tabtransformer.labels.labeled_table import LabeledTable

PARTS = 5  # one of so many parts of the time, and of the groups, is kept for scoring


def contest_half(random: LabeledTable) -> LabeledTable:
    """Return the random rows that choose the champion, if there is no validation file.

    A round has them in random order, and a row keeps its place there, so it never changes sides.
    """
    return random.take(np.flatnonzero(random.picks.orders % 2 == 1))


def report_half(random: LabeledTable, has_validation: bool) -> LabeledTable:
    """Return the random rows that the report scores on: all that the contest does not take."""
    return random if has_validation else random.take(np.flatnonzero(random.picks.orders % 2 == 0))


@dataclass(frozen=True)
class PoolSplit:
    """Which unlabeled rows `select` may choose for training, and which it may draw for scoring.

    With a group or a time, a fifth of the groups and the latest fifth of the time are for scoring.
    """

    taken: np.ndarray  # the positions of rows that are handed out or labeled already
    group: tuple[str, ...]
    time: str | None
    first_late: float  # the time from which rows are for scoring
    first_scored: float  # of the rows that are there to score on already
    scored_groups: np.ndarray  # of those rows
    fitted: FittedRows  # the rows to train on so far
    newest: tuple[float, str] | None = None  # with `--newest`, when the rows begin, and their month

    @classmethod
    def of(
        cls,
        shards: Table,
        group: tuple[str, ...],
        time: str | None,
        training: LabeledTable,
        scoring: Sequence[LabeledTable],
        taken: np.ndarray,
    ) -> Self:
        """Split the shards so that rows chosen for training overlap no row held out so far.

        `scoring` has the held-out rows. Overlap goes by group and by time.
        """
        group = group if len(match(group, shards.columns)) == len(group) else ()
        time = next(iter(match([time], shards.columns).values()), None) if time else None
        fitted = fitted_rows(training, None, group, time) if len(training) else FittedRows()
        first_scored, groups = np.inf, np.zeros(0, dtype=np.int64)
        for table in filter(len, scoring):
            rows = held_out(table, fitted, None, quietly=True)[0]
            if time and len(rows):
                first_scored = min(first_scored, np.nan_to_num(rows.times(time), nan=np.inf).min())
            if group and len(rows):
                groups = np.union1d(groups, value_hashes(rows.groups(group)))
        first_late = _first_late(sampled_times(shards, time)) if time else np.inf
        return cls(taken, group, time, first_late, first_scored, groups[groups != 0], fitted)

    def only_newest(self, shards: Table, chooses: bool, draws: bool) -> Self:
        """Keep to the latest month. A round that does both draws from its end, and chooses before.

        Earlier rows to score on set no limit, since only later ones will score the next model.
        """
        assert self.time
        times = sampled_times(shards, self.time)
        periods = Periods.of(self.time, times, holds_dates(shards, self.time))
        first = periods.newest(times)
        times, first_late, first_scored = times[times >= first], first, np.inf
        if chooses and draws and np.ptp(times):
            first_late = first_scored = _first_late(times)
        newest = first, periods.title(first)
        return replace(self, first_late=first_late, first_scored=first_scored, newest=newest)

    @property
    def columns(self) -> list[str]:
        return [*self.group, *filter(None, [self.time])]

    def describe(self, shards: Table) -> str | None:
        """Say which times are kept from the choice."""
        if not self.time:
            return None
        if self.newest:
            return f"The rows are from {self.newest[1]} on. Only later ones will score their model."
        cut = min(self.first_late, self.first_scored)
        shown = np.datetime64(int(cut), "s") if holds_dates(shards, self.time) else f"{cut:g}"
        text = f"Rows are chosen from before {self.time} {shown}, so that later ones can score."
        if self.first_scored < self.first_late:
            text += (
                " To choose later ones, give --newest, or train on the earlier random rows: change "
                "their _chosen_by to model."
            )
        return text

    def taking(self, positions: np.ndarray) -> Self:
        return replace(self, taken=np.union1d(self.taken, positions))

    def of_rows(self, batch: Columns, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which rows may be chosen, and which may be drawn."""
        may_choose = may_draw = ~np.isin(positions, self.taken)
        if self.time:
            times = times_in(batch, self.time)
            is_late = times >= self.first_late
            is_later = times > (-np.inf if self.fitted.latest is None else self.fitted.latest)
            is_open = times >= self.newest[0] if self.newest else ~is_late
            may_choose = may_choose & is_open & ~(times >= self.first_scored)
            may_draw = may_draw & is_late & is_later
        if self.group:
            groups = value_hashes(joined([written_text(batch, name) for name in self.group]))
            is_kept = np.where(groups == 0, positions, groups) % PARTS == 0
            is_kept &= (groups == 0) | ~np.isin(groups, self.fitted.groups)
            may_choose = may_choose & ~is_kept & ~np.isin(groups, self.scored_groups)
            may_draw = may_draw & is_kept
        return may_choose, may_draw

    def draw(self, shards: Table, count: int, random: np.random.RandomState) -> np.ndarray:
        """Return the positions of a plain sample, in which rows repeat as they do in the table."""
        if not count:
            return np.zeros(0, dtype=np.int64)
        if not self.columns:
            most = min(count + len(self.taken), shards.rows)
            generator = np.random.default_rng(random.randint(2**31))
            positions = generator.choice(shards.rows, most, replace=False)
            return positions[~np.isin(positions, self.taken)][:count]
        positions = self._sample(shards, count, random, to_score=True)
        if not len(positions) and self.newest:
            raise UserError(
                f"No row can be drawn to score on: from {self.newest[1]} on, none is later than "
                "all rows to train on and new to the labels. Leave out --random until the table "
                "has later rows."
            )
        if not len(positions):
            named = ["data.group"] * bool(self.group) + ["data.time"] * bool(self.time)
            raise UserError(
                f"No row can be drawn to score on: by {' and '.join(named)}, none is both among "
                "the fifth that is kept for that and new to the labels so far. Leave out --random "
                "until the table has such rows, or set data.test."
            )
        return positions

    def candidates(self, shards: Table, count: int, seed: Sequence[int]) -> np.ndarray:
        """Return the positions of a plain sample of the rows that may be chosen."""
        return self._sample(shards, count, np.random.RandomState([*seed, 1]), to_score=False)

    def _sample(
        self, shards: Table, count: int, random: np.random.RandomState, to_score: bool
    ) -> np.ndarray:
        positions, keys, start = np.zeros(0, dtype=np.int64), np.zeros(0), 0
        for batch in read_table(shards, list(dict.fromkeys(self.columns))):
            own = np.arange(start, start := start + len(batch[self.columns[0]]))
            own = own[self.of_rows(batch, own)[to_score]]
            positions, keys = np.append(positions, own), np.append(keys, random.rand(len(own)))
            lowest = keys.argsort()[:count]
            positions, keys = positions[lowest], keys[lowest]
        return positions


def _first_late(times: np.ndarray) -> float:
    return float(max(np.quantile(times, 1 - 1 / PARTS, method="higher"), np.unique(times)[1]))
