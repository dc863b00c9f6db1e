"""Dates in the user's formats: reading them, and finding the formats that would read them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

import polars as pl

from tabtransformer.errors import UserError

_HAS_A_DAY = "%[-_0]?[YyGgFDvxcs+dejmbBh]"
_CLOCK = re.compile(
    r"(?P<gap>,? +|T)[0-9]{1,2}:[0-9]{2}(?P<seconds>:[0-9]{2}(?P<fraction>\.[0-9]+)?)?"
    r"(?P<half> ?[AaPp][Mm])?(?P<zone> ?[+-][0-9]{2}:?[0-9]{2})?(?P<utc> UTC|Z)?$"
)
# The shapes of a date, each with its format. A and B are the day and the month, in either order.
_DAYS = {
    r"\d{4}([./-])\d\d?\1\d\d?": r"%Y\1%m\1%d",
    r"\d\d?([./-])\d\d?\1\d{4}": r"{A}\1{B}\1%Y",
    r"\d\d?/\d\d?/\d\d": "{A}/{B}/%y",
    r"\d\d([.-])\d\d\1\d\d": r"{A}\1{B}\1%y",
    r"\d\d?([ -]?)[A-Za-z]{3,9}\1\d{4}": r"%d\1%B\1%Y",
    r"\d\d?([ -]?)[A-Za-z]{3,9}\1\d\d": r"%d\1%B\1%y",
    r"[A-Za-z]{3,9} \d\d?(,?) \d{4}": r"%B %d\1 %Y",
}
MOST_SHAPES = 500


def as_iso(cells: pl.Series, date_format: str) -> pl.Series:
    """Return null for the cells that don't fit. A format with no day gives times of day."""
    try:
        if not re.search(_HAS_A_DAY, date_format):
            return cells.str.to_time(date_format, strict=False).dt.to_string("%H:%M:%S%.f")
        if "%Y" in date_format:  # which polars lets match 26, as the year 26
            cells = cells.set(~cells.str.contains("[0-9]{4}"), None)
        moments = cells.str.to_datetime(date_format, strict=False)
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"The date format {date_format!r} is unusable: {cause}") from None
    return moments.dt.to_string("%Y-%m-%dT%H:%M:%S%.f").str.strip_suffix("T00:00:00")


def need_choosing(formats: Sequence[str]) -> bool:
    """Say whether a format might fit cells that are not meant for it."""
    return len(formats) > 1 or any(re.fullmatch(r"(%[a-zA-Z][.,]?)+", each) for each in formats)


def choose(
    batches: Iterable[Mapping[str, pl.Series]], formats: Sequence[str]
) -> dict[str, Sequence[str]]:
    """Return each column's formats, given its distinct cells that are not missing.

    01/02/2026 fits two formats, so the whole column decides. If it cannot, it gets none.
    Neither does a column of numbers, some of which happen to fit %Y%m%d.
    """
    missed: dict[str, set[str]] = defaultdict(set)  # formats that fail on a cell that another reads
    clashes: dict[str, set[tuple[str, str]]] = defaultdict(set)
    has_dates, has_numbers = set(), set()
    for batch in batches:
        for name, cells in batch.items():
            read = {each: as_iso(cells, each) for each in formats}
            is_date = pl.select(pl.coalesce(read.values())).to_series().is_not_null()
            if is_date.any():
                has_dates.add(name)
                missed[name] |= {each for each in formats if read[each].filter(is_date).has_nulls()}
                pairs = combinations(formats, 2)
                clashes[name] |= {(a, b) for a, b in pairs if (read[a] != read[b]).any()}
            if cells.filter(~is_date).str.contains("^-?[0-9]+([.,][0-9]+)?$").any():
                has_numbers.add(name)
    chosen: dict[str, Sequence[str]] = {}
    for name in has_dates - has_numbers:
        fitting = [each for each in formats if each not in missed[name]] or formats
        if clashes[name].isdisjoint(combinations(fitting, 2)):
            chosen[name] = fitting
    return chosen


def formats_of(cells: pl.Series, day_first: bool) -> list[str] | None:
    """Return formats that together read all these cells, if there are any."""
    shapes = cells.str.replace_all("[0-9]", "0").str.replace_all("[A-Za-z]{3,9}", "Jan")
    examples = cells.filter(shapes.is_first_distinct())
    if len(examples) > MOST_SHAPES:
        return None
    formats = sorted({_format_of(cell, day_first) for cell in examples})
    if not all(formats):
        return None
    read = pl.select(pl.coalesce(as_iso(cells, each) for each in formats)).to_series()
    return None if read.has_nulls() else formats


def _format_of(cell: str, day_first: bool) -> str:
    time = ""
    if clock := _CLOCK.search(cell):
        cell, half, zone = cell[: clock.start()], clock["half"] or "", clock["zone"] or ""
        time = clock["gap"] + ("%I:%M" if half else "%H:%M")
        time += ":%S" * bool(clock["seconds"]) + "%.f" * bool(clock["fraction"])
        time += re.sub(r"\S+", "%p", half) + re.sub(r"\S+", "%z", zone) + (clock["utc"] or "")
    first, second = ("%d", "%m") if day_first else ("%m", "%d")
    for shape, day in _DAYS.items():
        if found := re.fullmatch(shape, cell):
            return found.expand(day).format(A=first, B=second) + time
    return ""
