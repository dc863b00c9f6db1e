"""Choosing a table's summaries from a sample of its events: time scales, roles and long form."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
import polars as pl

from tabtransformer.related.accumulators import KEY, TIME, Slots
from tabtransformer.related.mixes import LEAST_KEYS, Directions, has_phrases

DAY = 86_400.0
_UNITS = {"d": DAY, "h": 3600.0, "min": 60.0, "s": 1.0}
# Half-lives start at a few typical gaps between events, and end at a part of a typical history.
SHORTEST_GAPS, LONGEST_SHARE, SCALE_STEP, MOST_SCALES = 4, 1 / 6, 8, 3
FEW_VALUES, MOST_SHARES = 8, 16  # a category has a mix above one, and shares up to the other
LEAST_EVENTS = 3  # with a value, for it to be named
MOST_LAST_VALUES = 32  # for a category's last value to be a summary
MOST_NAMES = 64  # of measurements in long form
MOST_MIXES = 8
LEAST_MIXED_KEYS = 20  # to learn directions from
LEAST_EXPLAINED = 0.5  # of the variance of a number's ranks, by the names of a long form
STEADY_SHARE = 0.95  # of the keys with several events have one value: the column describes the key
SAME_RANKS = 0.98  # the correlation with an earlier summary
# A summary only tells the date if a key and one of so many periods explain this share of it.
PERIODS, LEAST_IN_PERIOD, CALENDAR_SHARE = 12, 20, 0.8
LEAST_JUDGED = 100  # rows, for a correlation to count
OTHER = "(other)"  # a rare last category

_THINGS = (
    "item|product|article|movie|user|store|shop|merchant|brand|category|page|channel|campaign|"
    "device|event|action|country|region|zip|post|bar"
)
_CODE = re.compile(
    rf"(?i:(^|[^a-z])(id|key|code|sku|zip|mcc|type)$|(^|\.)id[^a-z]|[^a-z](no|nr|number)$"
    rf"|(^|\.)({_THINGS})(id|code)?$)|[a-z](Id|ID|Key|Code|No|Number|Type)$"
)
_NAME = re.compile(r"(?i)name|variable|param|measure|metric|sensor|signal|test|item|channel|tag")
_VALUE = re.compile(r"(?i)(^|[^a-z])(val|value|valuenum|reading|result|measurement)($|[^a-z])")
_AMOUNT = re.compile(
    r"(?i)amount|amt|price|cost|spen[dt]|sale|revenue|total|paid|order|quantity|qty"
)

# Each kind's statistics, the most important first. `{long}` stands for the longest time scale, and
# `{short}` for each of the others.
OF_EVENTS = (
    "count recency recent_times_{long} times recent_times_{short} since_first gap rate "
    "recent_count_{long} recent_count_{short} irregularity"
)
OF_NUMBER = "mean last recent_{long} spread recent_{short} max min sum trend_{long} count recency"
OF_VALUE = "share count recent_count_{long} recency recent_count_{short}"
# Dated events have a share in each of these, by UTC: a period in hours, and a range within it.
# Time starts on a Thursday.
CALENDAR = {"weekend": (168, 48, 96)} | {
    f"hours_{h}_{h + 6}": (24, h, h + 6) for h in range(0, 24, 6)
}
TIMELESS = ("count", "mean", "min", "max", "sum", "spread", "share")


@dataclass(frozen=True)
class Subject:
    """What some summaries are about.

    That is the `events` as such, a `number`, the events with one `value` of a category, a
    `category`'s last value, or a column's `mix`.
    """

    kind: Literal["events", "number", "value", "category", "mix"]
    name: str  # between the table's name and a statistic's
    statistics: list[str] = field(hash=False)
    column: str = ""
    by: str = ""  # only the events with `value` in this column count; of TIME, one of CALENDAR
    value: str = ""
    values: list[str] = field(default_factory=list, hash=False)  # a category's known ones
    directions: Directions | None = field(default=None, hash=False)

    @property
    def group(self) -> str:
        return self.by if self.kind == "value" else self.name

    def named(self, statistic: str) -> str:
        return f"{self.name}.{statistic}" if self.name else statistic

    def only(self, statistics: Iterable[str]) -> Self:
        return replace(self, statistics=list(statistics))


def times_of(events: pl.DataFrame) -> np.ndarray:
    return events[TIME].to_numpy() if TIME in events.columns else np.zeros(len(events))


def as_numbers(cells: pl.Series) -> np.ndarray:
    return cells.cast(pl.Float64, strict=False).to_numpy()


def as_categories(cells: pl.Series) -> pl.Series:
    """Return text as it is, and codes spelled as categories are: 3.0 gives "3"."""
    if not cells.dtype.is_float():
        return cells.cast(pl.String)
    whole, own = pl.lit(cells.cast(pl.Int64, strict=False)), pl.lit(cells)
    others = pl.when(own.is_finite() & whole.ne_missing(own)).then(own)
    return pl.select(
        others.cast(pl.String).fill_null(pl.when(whole == own).then(whole).cast(pl.String))
    ).to_series()


def scales_for(
    slots: Slots, at: np.ndarray, events: pl.DataFrame, is_dated: bool
) -> dict[str, float]:
    """Return half-lives by name, as in `7d`. `at` has each event's slot."""
    if TIME not in events.columns:
        return {}
    times = times_of(events)
    starts = np.full(len(slots), -np.inf)
    np.maximum.at(starts, at, -times)
    histories = slots.cut_off + slots.greatest(starts)
    if not len(histories := histories[np.isfinite(histories)]):
        return {}
    distinct = pl.DataFrame({KEY: slots.key[at], TIME: times}).unique().sort(KEY, TIME)
    gaps = np.diff(distinct[TIME])[np.diff(distinct[KEY]) == 0]
    longest = LONGEST_SHARE * float(np.median(histories))
    shortest = min(SHORTEST_GAPS * float(np.median(gaps)), longest) if len(gaps) else longest
    count = 1 + round(np.log(longest / shortest) / np.log(SCALE_STEP))
    lengths = np.geomspace(longest, shortest, min(count, MOST_SCALES))[::-1]
    return dict(_named(length, is_dated) for length in lengths.tolist())


def on_calendar(times: np.ndarray, name: str) -> np.ndarray:
    """Return a mask of the times that lie in this part of the `CALENDAR`."""
    period, first, end = CALENDAR[name]
    hours = times // 3600 % period
    return (first <= hours) & (hours < end)


def occasions_in(events: pl.DataFrame) -> float:
    """Return the median over the keys of their distinct times or, with no time, of their events."""
    each = events.group_by(KEY).agg(n=pl.col(TIME).n_unique() if TIME in events else pl.len())
    return float(np.median(each["n"])) if len(each) else 0.0


def _named(length: float, is_dated: bool) -> tuple[str, float]:
    """Round a length of time to one digit, and name it."""
    units = [each for each in _UNITS.items() if is_dated and length >= each[1]]
    suffix, unit = units[0] if units else ("s" * is_dated, 1.0)
    number = float(f"{length / unit:.1g}")
    return f"{number:g}{suffix}".replace(".", "p"), number * unit


# The columns' roles


def subjects_of(
    keys: np.ndarray, events: pl.DataFrame, scales: list[str], roles: Mapping[str, str]
) -> tuple[list[Subject], dict[str, str]]:
    """Return all that could be summarised, and why the other columns cannot be.

    `keys` has a number for each event's key.
    """
    is_timed = TIME in events.columns

    def spelled(templates: str) -> list[str]:
        if not scales:
            return [name for name in templates.split() if name in TIMELESS]
        shorter = {own: scales[:-1] if "{short}" in own else [""] for own in templates.split()}
        return [own.format(long=scales[-1], short=s) for own in shorter for s in shorter[own]]

    numbers, categories = {}, {}
    for cells in (each for each in events if each.name not in (KEY, TIME)):
        if _is_number(cells, roles.get(cells.name)):
            numbers[cells.name] = as_numbers(cells)
        else:
            categories[cells.name] = as_categories(cells)
    held = {column: np.isfinite(own) for column, own in numbers.items()}
    left_out = {column: "always empty" for column, own in held.items() if not own.any()}
    numbers = {column: own for column, own in numbers.items() if column not in left_out}
    measured = {Subject("number", c, spelled(OF_NUMBER), c): held[c].sum() for c in numbers}
    if long := _long_form(keys, times_of(events), numbers, categories):
        by, column = long
        names = _common_values(keys[held[column]], categories[by].filter(held[column]), 1)
        # A mean over different measurements means nothing, but one over kinds of amount does.
        are_unlike = not _AMOUNT.search(column) and bool(
            _VALUE.search(column) or _explained(numbers[column], categories[by]) > LEAST_EXPLAINED
        )
        if are_unlike:
            measured = {each: count for each, count in measured.items() if each.column != column}
        for value, count in names.head(MOST_NAMES).iter_rows():
            name = value if are_unlike and value not in events.columns else f"{column}.{value}"
            measured[Subject("number", name, spelled(OF_NUMBER), column, by, value)] = count
        if are_unlike and len(names) <= MOST_NAMES:
            del categories[by]
    subjects = []
    for column, cells in categories.items():
        found = list(
            _of_category(keys, column, cells, roles.get(column), is_timed, spelled(OF_VALUE))
        )
        subjects += found
        if not found:
            left_out[column] = (
                "too few keys share its values" if cells.n_unique() > 1 else "constant"
            )
    mixes = [each for each in subjects if each.kind == "mix"]
    left_out |= {each.column: f"more than {MOST_MIXES} mixes" for each in mixes[MOST_MIXES:]}
    return [
        Subject("events", "", spelled(OF_EVENTS)),
        *mixes[:MOST_MIXES],
        *sorted(measured, key=lambda each: (-measured[each], each.name)),
        *(each for each in subjects if each.kind != "mix"),
    ], left_out


def _is_number(cells: pl.Series, role: str | None) -> bool:
    """Tell quantities from categories. Whole numbers with a name such as `store_id` are codes."""
    if role or cells.dtype == pl.String:
        return role == "numeric"
    numbers = as_numbers(cells)
    numbers = numbers[np.isfinite(numbers)]
    return not (_CODE.search(cells.name) and len(numbers) and (numbers == numbers.round()).all())


def _common_values(keys: np.ndarray, cells: pl.Series, least: int) -> pl.DataFrame:
    """Return each `value` of at least so many keys, with its count, the commonest first."""
    pairs = pl.DataFrame({"key": keys, "value": cells}).drop_nulls()
    counts = pairs.group_by("value").agg(pl.len(), pl.col("key").n_unique())
    common = counts.filter(pl.col("key") >= least, pl.col("len") >= LEAST_EVENTS).drop("key")
    return common.sort("len", "value", descending=[True, False])


def _of_category(
    keys: np.ndarray,
    column: str,
    cells: pl.Series,
    role: str | None,
    is_timed: bool,
    of_value: list[str],
) -> Iterator[Subject]:
    """Yield a category's or a text's subjects."""
    pairs = pl.DataFrame({"key": keys, "value": cells}).drop_nulls()
    if cells.n_unique() < 2:
        return
    value = pl.col("value")
    is_other = pairs.select(value != value.mode().min()).to_series()
    by_key = pairs.with_columns(is_other=is_other).group_by("key")
    of_keys = by_key.agg(pl.len(), value.n_unique(), pl.col("is_other").any())
    common = _common_values(keys, cells, 1 if len(of_keys) < LEAST_MIXED_KEYS else LEAST_KEYS)
    # A key that has only the commonest value may just have had no rare event.
    several = of_keys.filter(pl.col("len") > 1, pl.col("is_other"))["value"].to_numpy()
    is_steady = len(several) > 0 and (several == 1).mean() >= STEADY_SHARE

    def covers(values: int) -> bool:
        return bool(common["len"].head(values).sum() >= STEADY_SHARE * len(pairs))

    has_last = role != "text" and (is_timed or is_steady) and covers(MOST_LAST_VALUES)
    if has_last:
        values = sorted(common["value"].head(MOST_LAST_VALUES))
        yield Subject("category", column, ["last"], column, values=values)
    if has_last and is_steady and len(pairs) == len(cells):
        return
    is_many = role == "text" or len(common) > FEW_VALUES or not covers(FEW_VALUES)
    if role != "text" and covers(MOST_SHARES):
        statistics = of_value[:2] if is_many else of_value
        for value in common["value"].head(MOST_SHARES):
            yield Subject("value", f"{column}.{value}", statistics, by=column, value=value)
    if is_many and len(of_keys) >= LEAST_MIXED_KEYS:
        has_words = role == "text" or (role is None and has_phrases(cells))
        if directions := Directions.fit(keys, cells, has_words):
            yield Subject(
                "mix", column, ["mix", "variety", "typicality"], column, directions=directions
            )


# Long form


def _long_form(
    keys: np.ndarray,
    times: np.ndarray,
    numbers: Mapping[str, np.ndarray],
    categories: Mapping[str, pl.Series],
) -> tuple[str, str] | None:
    """Return a column of names and one of their values, if the table has such a pair.

    The values are the only number, or are called so. The names must set the values' range, or be
    called names, or be measured side by side: at one time, each once.
    """
    called = [column for column in numbers if len(numbers) == 1 or _VALUE.search(column)]
    moments, found = pl.DataFrame({"key": keys, "time": times}), []
    for column, by in ((column, by) for column in called[:3] for by in categories):
        counts = categories[by].drop_nulls().alias("value").value_counts(sort=True)["count"]
        is_few = (
            counts.head(MOST_NAMES).sum() >= 0.8 * len(keys) >= 4 * min(len(counts), MOST_NAMES)
        )
        # A price that its product fixes is no measurement.
        if not (is_few and 2 <= len(counts) < pl.Series(numbers[column]).n_unique()):
            continue
        is_named = bool(_VALUE.search(column) and _NAME.search(by))
        once = moments.with_columns(name=categories[by]).n_unique()
        are_beside = once >= 0.99 * len(keys) and once >= 1.5 * moments.n_unique()
        explained = _explained(numbers[column], categories[by])
        if is_named or are_beside or explained >= LEAST_EXPLAINED:
            found.append((is_named, are_beside, round(explained, 3), len(counts), by, column))
    return max(found)[-2:] if found else None


def _explained(numbers: np.ndarray, names: pl.Series) -> float:
    """Return the share of the variance of the numbers' ranks that lies between the names."""
    pairs = pl.DataFrame({"name": names, "rank": numbers}).filter(pl.col("rank").is_finite())
    ranked, ranks = pairs.with_columns(pl.col("rank").rank()), pl.col("rank")
    share = ranked.select(ranks.mean().over("name").var() / ranks.var()).fill_nan(0).item()
    return float(share or 0)


# Summaries that say nothing new


def without_repeats(
    subjects: list[Subject], found: Mapping[tuple[Subject, str], np.ndarray], slots: Slots
) -> list[Subject]:
    """Drop the statistics that rank the rows as an earlier one does, or that only tell the date.

    The latter arise where few keys have many cut-offs each. The count of an airport's flights
    hardly differs within a month, and next month it has a value that no label has met.
    """
    events, kept = subjects[0], []
    periods = slots.cut_off.argsort(kind="stable").argsort() * PERIODS // max(len(slots), 1)
    key_periods = pl.Series(slots.key * PERIODS + periods)
    has_dates = len(slots) >= LEAST_IN_PERIOD * key_periods.n_unique()
    for subject in subjects:
        if subject.kind in ("mix", "category"):
            kept.append(subject)
            continue
        rows = found[subject if subject.kind == "number" else events, "count"] > 0
        statistics = []
        of_events = [s for s in ("count", "times", "recency") if s in events.statistics]
        if subject.kind == "number" and subject.by:  # as if it had a column of its own
            of_events.remove("count")
        earlier = [_ranks(found[events, s][rows]) for s in of_events if subject is not events]
        for statistic in subject.statistics:
            own = _ranks(found[subject, statistic][rows])
            is_basic = statistic in subject.statistics[:2] and subject.kind != "value"
            is_repeat = not own.any() or any(abs(own @ other) > SAME_RANKS for other in earlier)
            is_date = has_dates and _explained(own, key_periods.filter(rows)) > CALENDAR_SHARE
            if rows.sum() < LEAST_JUDGED or not (is_date or (is_repeat and not is_basic)):
                statistics.append(statistic)
                earlier.append(own)
        kept.append(subject.only(statistics or ["count"] * (subject is events)))
    return kept


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return centred ranks of length 1, so that a product is a correlation. NaN gives 0."""
    ranks = pl.Series(values, nan_to_null=True).rank()
    centred = (ranks - (ranks.mean() or 0)).fill_null(0).to_numpy()
    return centred / (np.linalg.norm(centred) or 1)
