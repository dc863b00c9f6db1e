"""Numbers, dates and missing cells as a text file writes them, and their plain spelling.

`1,234` and `01/02/2026` have two readings, but `1,5` and `31/01/2026` have one. So each cell votes
for the readings that it allows. A column's own votes decide first, and then those of its file and
its table. Where none decide, the column keeps its text, with advice on the flag to give.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from tabtransformer.data.cells import (
    Pattern,
    PatternCounts,
    count_patterns,
    fit,
    merge,
    patterns_of,
    trimmed,
)
from tabtransformer.data.dialect import Dialect
from tabtransformer.errors import UserError, setting

Votes = dict[str, str]  # each kind of vote that a column's cells cast, with one such cell

POINT, COMMA, EITHER_MARK, NO_NUMBER = ".", ",", "either mark", "no number"
DAY, MONTH, EITHER_ORDER, DATE, NO_DATE = "day", "month", "either order", "date", "no date"
DOTS = "dots"  # as in 12.345.678, which may be an id, and so says nothing of other columns
FRACTION = "fraction"  # a decimal comma in a cell that is no list of rising codes, as 1,2 may be
MARKER, CURRENCY, EARLY = "marker ", "currency ", "early "  # each is followed by a cell
LATE = "late"  # an ISO date after the 12th of its month. The others are EARLY
FIRST, LAST = "first ", "last "  # each followed by that part of a date with a short year
EPOCH_MS = "%Q"  # a date format: milliseconds since 1970
MOST_SHAPES = 200
_CODE = r"^\d\d[.-]\d\d[.-]\d\d$"  # as a bank's sort code, which only looks like a date
_GAP = r"\d([./-])"  # in a date. Only dates with the same one vote for each other
_NUMBERS = {Pattern.NUMBER, Pattern.OTHER_NUMBER}
_DATES = {Pattern.TIME, Pattern.UTC_TIME, Pattern.OTHER_DATE}
_WIDE = dict(zip("０１２３４５６７８９．－−’\xa0\u202f", "0123456789.--'  ", strict=True))  # noqa: RUF001


@dataclass(frozen=True)
class Notation:
    """How one column of one file is respelled."""

    decimal: str | None = None  # of its numbers, if they need respelling
    day_first: bool | None = None  # of its dates, if they do
    date_formats: tuple[str, ...] = ()  # the user's
    markers: tuple[str, ...] = ()  # that mean missing

    def respelled(self, cells: pl.Series) -> pl.Series:
        """Return the cells with a point in numbers, ISO dates, and null for missing."""
        distinct = plain = cells.drop_nulls().unique()
        if self.day_first is not None:
            plain = as_dates(distinct, self.day_first, self.date_formats).fill_null(distinct)
        elif self.decimal:
            other = as_numbers(distinct, COMMA if self.decimal == POINT else POINT)
            plain = as_numbers(distinct, self.decimal).fill_null(other).fill_null(distinct)
        return cells.replace(distinct, plain.set(distinct.is_in(self.markers), None))


# One cell's readings


def as_numbers(cells: pl.Series, decimal: str) -> pl.Series:
    """Return each cell as a plain number under this decimal mark; null if it is none."""
    bare = cells.str.replace_many(_WIDE).str.replace(r" *\p{Sc} *", "")
    bare = bare.set((bare == "-") & (cells != "-"), "0")  # as the accounting format shows zero
    bare = bare.str.replace(r"^(?:\((.*)\)|(.*[.,].*)-)$", "-${1}${2}")
    gap = "[,' ]" if decimal == POINT else "[.' ]"
    is_grouped = bare.str.contains(
        rf"^[+-]?[1-9]\d{{0,2}}({gap}\d{{2,3}})*{gap}\d{{3}}(\{decimal}|$)"
    )
    bare = bare.str.replace_all(gap, "").zip_with(
        is_grouped, bare.set(bare.str.contains(gap), None)
    )
    plain = bare.str.replace(decimal, ".", literal=True)
    return plain.set(~fit(plain, Pattern.NUMBER).fill_null(False), None)


def as_dates(cells: pl.Series, day_first: bool, given: Sequence[str] = ()) -> pl.Series:
    """Return each cell as an ISO time, or null. One that fits a `given` format takes no other."""
    if not given:
        cells = cells.str.replace(r"(?i)\bsept\b", "Sep")
    dates, guessed = cells.clear(len(cells)), cells.filter(fit(cells, Pattern.OTHER_DATE))
    guessed = guessed.filter(~fit(guessed, Pattern.TIME, Pattern.UTC_TIME))
    for each in given:
        guessed = guessed.filter(_as_iso(guessed, each).is_null())
        if not re.match(r"[^Yy]*%-?m.*%-?[de]" if day_first else r"[^Yy]*%-?[de].*%-?m", each):
            dates = dates.fill_null(_as_iso(cells, each))
    shapes = guessed.str.replace_all(r"\d+:", "0:").str.replace_all(r"\d", "0")
    examples = guessed.filter(shapes.str.replace_all("[a-z]", "a").is_first_distinct())
    rest = cells.set(~cells.is_in(guessed.implode()), None)
    for each in sorted({format_of(cell, day_first) for cell in examples[:MOST_SHAPES]} - {""}):
        dates = dates.fill_null(_as_iso(rest, each))
    return dates


def format_of(cell: str, day_first: bool) -> str:
    """Return the date's format. pandas guesses it, but takes neither a short year nor AM and PM."""
    from pandas.tseries.api import guess_datetime_format

    cell, is_short = re.subn(r"^(\d\d?[ ./-]\w+[ ./-])(\d\d)\b", r"\g<1>20\2", cell)
    cell = re.sub("[A-Z]{3,9}(?=[ -][0-9])", lambda month: month[0].title(), cell)
    half = re.search(r"( ?)[AaPp][Mm]\b", cell)
    with warnings.catch_warnings(action="ignore"):
        found = guess_datetime_format(cell.replace(half[0], "") if half else cell) or ""
    if "%m" in found:
        order = iter(("%d", "%m") if day_first and not found.startswith("%Y") else ("%m", "%d"))
        found = re.sub("%[dm]", lambda _: next(order), found)
    if half:
        found = re.sub(r"%H(\S*)", rf"%I\1{half[1]}%p", found)
    found = found.replace(".%f", "%.f").replace("%b", "%B").replace("%Z", cell[-3:])
    return found.replace("%Y", "%y") if is_short else found


def _as_iso(cells: pl.Series, date_format: str) -> pl.Series:
    """Return null for the cells that don't fit. A format with no day gives times of day."""
    try:
        if date_format == EPOCH_MS:
            whole = cells.str.extract(r"^(\d{12,13})(\.0)?$").cast(pl.Int64)
            moments = whole.cast(pl.Datetime("ms"))
        elif not re.search("%[-_0]?[YyGgFDvxcs+dejmbBh]", date_format):
            return cells.str.to_time(date_format, strict=False).dt.to_string("%H:%M:%S%.f")
        else:
            if "%Y" in date_format:  # which polars lets match 26, as the year 26
                cells = cells.set(~cells.str.contains("[0-9]{4}"), None)
            moments = cells.str.to_datetime(date_format, strict=False)
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"The date format {date_format!r} is unusable: {cause}") from None
    return moments.dt.to_string("%Y-%m-%dT%H:%M:%S%.f").str.strip_suffix("T00:00:00")


# A column's votes


def cleaned(cells: pl.Series, dialect: Dialect) -> pl.Series:
    """Trim, and make the user's `null_values` null. A number does so as -9 and as -9.0."""
    cells = trimmed(cells)
    if not dialect.null_values:
        return cells
    marks, decimal = pl.Series(dialect.null_values), dialect.decimal_mark or POINT
    is_missing = cells.is_in(marks.implode())
    if len(numbers := as_numbers(marks, decimal).drop_nulls().cast(pl.Float64)):
        is_missing |= as_numbers(cells, decimal).cast(pl.Float64).is_in(numbers.implode())
    return cells.set(is_missing.fill_null(False), None)


def survey(
    cells: pl.Series, counts: np.ndarray, date_formats: Sequence[str]
) -> tuple[PatternCounts, Votes]:
    """Return the patterns and the votes of cleaned cells, which come so many times each."""
    cells, counts = cells.filter(counts > 0), counts[counts > 0]
    votes: Votes = {}
    distinct = cells.drop_nulls()
    patterns = count_patterns(distinct, pl.Series(counts).filter(cells.is_not_null()))
    if Pattern.MARKER in patterns:
        is_marker = fit(distinct, Pattern.MARKER)
        votes |= {MARKER + cell: cell for cell in distinct.filter(is_marker)}
        distinct = distinct.filter(~is_marker)

    held, ballot = patterns.keys() - {Pattern.MARKER}, {}
    if held == {Pattern.NUMBER}:  # the usual case, which must be quick
        is_either = distinct.str.contains(r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
        ballot = {EITHER_MARK: is_either, POINT: distinct.str.contains(r"\.") & ~is_either}
    elif held <= _NUMBERS:
        point, comma = as_numbers(distinct, POINT), as_numbers(distinct, COMMA)
        ballot = _ballot(point, comma, POINT, COMMA, EITHER_MARK, NO_NUMBER)
        has_comma = distinct.str.contains(",", literal=True)
        ballot[DOTS], ballot[COMMA] = ballot[COMMA] & ~has_comma, ballot[COMMA] & has_comma
        codes = distinct.str.extract_groups(r"^([1-9]|1\d),([1-9]|1\d)$").struct.unnest()
        are_rising = codes[:, 0].cast(pl.Int8) < codes[:, 1].cast(pl.Int8)
        ballot[FRACTION] = ballot[COMMA] & ~are_rising.fill_null(False)
        if distinct.str.contains("^[$£]").any():  # which are not written with a decimal comma
            ballot[POINT] = point.is_not_null()
        votes |= {CURRENCY + c: c for c in distinct.str.extract(r"(\p{Sc})").drop_nulls().unique()}
    if Pattern.TIME in held and held <= _DATES:
        iso = distinct.filter(fit(distinct, Pattern.TIME)) if len(held) > 1 else distinct
        is_late = (iso.str.slice(8, 2) > "12").any()
        votes |= {LATE: ""} if is_late else {EARLY + cell: cell for cell in iso[:3]}
    if date_formats or (Pattern.OTHER_DATE in held and held <= _DATES):
        day, month = (as_dates(distinct, order, date_formats) for order in (True, False))
        ballot |= _ballot(day, month, DAY, MONTH, EITHER_ORDER, NO_DATE)
        is_iso = fit(distinct, Pattern.TIME, Pattern.UTC_TIME)
        ballot[DATE], ballot[NO_DATE] = ~ballot[NO_DATE], ballot[NO_DATE] & ~is_iso
        gaps = distinct.str.extract(_GAP)
        for gap in gaps.drop_nulls().unique():
            ballot |= {order + gap: ballot[order] & (gaps == gap) for order in (DAY, MONTH)}
        for end, place in ((FIRST, 1), (LAST, 2)) if not date_formats else ():
            ends = distinct.str.extract(r"^(\d\d?)[./-]\d\d?[./-](\d\d)\b", place).drop_nulls()
            votes |= {f"{end}{each:0>2}": "" for each in ends.unique()}
        if not date_formats and distinct.filter(ballot[NO_DATE]).str.contains(_CODE).any():
            patterns = {Pattern.TEXT.value: patterns[Pattern.OTHER_DATE]}
    elif not held <= _DATES:
        votes[NO_DATE] = distinct[0]
    return patterns, votes | {
        k: distinct.filter(fits)[0] for k, fits in ballot.items() if fits.any()
    }


def _ballot(one: pl.Series, other: pl.Series, *kinds: str) -> dict[str, pl.Series]:
    """Say which cells have only `one` reading, only the `other`, two that differ, and none."""
    has_one, has_other = one.is_not_null(), other.is_not_null()
    masks = has_one & ~has_other, has_other & ~has_one, one != other, ~has_one & ~has_other
    return dict(zip(kinds, masks, strict=True))


def _may_start_with_the_year(votes: Votes) -> bool:
    """Say whether dates such as 26/01/31 may begin with the year, which changes least often."""
    first, last = ({k[-2:] for k in votes if k.startswith(end)} for end in (FIRST, LAST))
    may_be_days = bool(last) and all("01" <= each <= "31" for each in last)
    return may_be_days and len(first) <= len(last) and MONTH not in votes


def _swapped(votes: Votes) -> str | None:
    """Return an ISO date, if a spreadsheet has turned just the dates with two readings into ISO."""
    early = [cell for kind, cell in votes.items() if kind.startswith(EARLY)]
    is_split = votes.keys() & {DAY, MONTH} and not votes.keys() & {LATE, EITHER_ORDER}
    return early[0] if is_split and len(early) > 2 else None


# A table's decision


@dataclass
class Survey:
    """What reading a whole file showed. It is stored with the file's parquet copy."""

    patterns: dict[str, PatternCounts] = field(default_factory=dict)  # by column of text
    votes: dict[str, Votes] = field(default_factory=dict)  # the same
    faults: dict[str, str] = field(default_factory=dict)  # by column, why it cannot be used
    layout: dict[str, str | int] = field(default_factory=dict)  # the settings that were found
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Reading:
    """The decision on one column of one file."""

    notation: Notation
    patterns: PatternCounts  # once it is respelled
    advice: str = ""  # if it has two readings
    point_or_group: str | None = None  # a cell such as 1.234, if it is a fraction only by default
    is_amount: bool = False  # its numbers have a currency or groups of digits


class Election:
    """The votes of all files of a table."""

    def __init__(self, surveys: Sequence[Survey], dialect: Dialect) -> None:
        self.dialect = dialect
        self.by_column: dict[str, Votes] = defaultdict(dict)
        patterns: dict[str, set[str]] = defaultdict(set)
        for each in surveys:
            for name, votes in each.votes.items():
                self.by_column[name.casefold()] |= votes
                patterns[name.casefold()] |= each.patterns[name].keys() - {Pattern.MARKER}
        kinds = _NUMBERS, _DATES, {Pattern.DURATION}, {Pattern.BOOLEAN}
        self.typed = {n for n, held in patterns.items() if held and any(held <= k for k in kinds)}
        self.swapped = {name: _swapped(votes) for name, votes in self.by_column.items()}
        # Files with another separator may be from another country. None stands for all columns.
        self.by_separator: dict[Any, dict[str | None, set[str]]] = defaultdict(
            lambda: defaultdict(set)
        )
        for each in surveys:
            peers = self.by_separator[each.layout.get("separator")]
            peers[None] |= self._of_typed(each.votes)
            for name, votes in each.votes.items():
                peers[name.casefold()] |= votes.keys()

    def _of_typed(self, votes: Mapping[str, Votes]) -> set[str]:
        return {
            kind for name, own in votes.items() if name.casefold() in self.typed for kind in own
        }

    def readings(self, file: Survey) -> dict[str, Reading]:
        """Decide on each column of text in a file."""
        in_file = self._of_typed(file.votes)
        return {name: self._reading(file, name, in_file) for name in file.patterns}

    def _reading(self, file: Survey, name: str, in_file: set[str]) -> Reading:
        votes, patterns, dialect = file.votes[name], file.patterns[name], self.dialect
        in_column, is_typed = self.by_column[name.casefold()], name.casefold() in self.typed
        is_dated = DATE in in_column and NO_DATE not in in_column
        is_dated &= not _may_start_with_the_year(in_column)
        peers = self.by_separator[file.layout.get("separator")]

        def winner(*rivals: str) -> str | None:
            voters = votes, in_file, peers[name.casefold()], peers[None]
            ballots = (set(rivals) & set(each) for each in voters)
            named = next(filter(None, ballots), set())
            return named.pop() if len(named) == 1 else None

        markers = _markers(votes) if is_typed or is_dated else []
        if markers:
            patterns = {each: own for each, own in patterns.items() if each != Pattern.MARKER}
        unread = Reading(Notation(markers=tuple(markers)), patterns)
        if is_dated and DATE in votes:
            order, either = winner(DAY, MONTH), votes.get(EITHER_ORDER, "")
            if not votes.keys() & {DAY, MONTH} and (gap := re.search(_GAP, either)):
                rivals = {DAY + gap[1]: DAY, MONTH + gap[1]: MONTH}
                order = rivals.get(winner(*rivals) or "")
                if {rivals[k] for k in rivals.keys() & peers[name.casefold()]} - {order}:
                    order = None  # the file's other columns and this column's other files disagree
                elif re.search(r"\. ?\d{4}", either) and MONTH + "." not in peers[None]:
                    order = DAY  # no country writes the month first with dots
            swapped = _swapped(votes) or (
                not dialect.date_formats and self.swapped[name.casefold()]
            )
            if swapped or (order is None and votes.keys() & {EITHER_ORDER, DAY}):
                return replace(unread, advice=_date_advice(votes, swapped or "", dialect))
            dates = Notation(None, order != MONTH, dialect.date_formats, tuple(markers))
            example = dates.respelled(pl.Series("value", [votes[DATE]]))
            return Reading(dates, patterns_of(example.value_counts()))
        if not patterns.keys() & _NUMBERS or not (is_typed or dialect.decimal_mark):
            advice = f" Give {setting('date_format', 'FORMAT')}." * (Pattern.OTHER_DATE in patterns)
            return replace(unread, advice=advice)
        if NO_NUMBER in votes or sum(kind.startswith(CURRENCY) for kind in in_column) > 1:
            return replace(unread, patterns={Pattern.AMOUNT.value: patterns[max(patterns)]})
        decimal, is_plain = dialect.decimal_mark or winner(POINT, COMMA), len(patterns) == 1
        is_plain &= Pattern.NUMBER in patterns
        if DOTS in peers[name.casefold()] and not dialect.decimal_mark:
            decimal = None if POINT in votes else COMMA
        elif decimal == COMMA and not dialect.decimal_mark and COMMA not in peers[name.casefold()]:
            # Another column's 1,2 may be a list, which must not turn 1.250 into 1250.
            is_unsure = is_plain and FRACTION not in peers[None]
            decimal = None if is_unsure or file.layout.get("separator") == "," else COMMA
        if decimal is None and (cell := votes.get(EITHER_MARK)):
            if is_plain and COMMA not in peers[None] and file.layout.get("separator") != ";":
                return replace(unread, point_or_group=cell)
            marks = f"either {setting('decimal', POINT)} or {setting('decimal', COMMA)}"
            doubted = {Pattern.OTHER_NUMBER.value: (1, cell)}
            return Reading(unread.notation, doubted, f" It has two readings. Give {marks}.")
        if is_plain and (decimal != COMMA or EITHER_MARK not in votes):
            return unread
        others = {each: own for each, own in patterns.items() if each != Pattern.OTHER_NUMBER}
        count, cell = patterns.get(Pattern.OTHER_NUMBER, (0, ""))
        numbers = replace(unread.notation, decimal=decimal or POINT)
        is_amount = count > 0 and not (decimal == COMMA and re.fullmatch(r"-?\d+,\d+", cell))
        patterns = merge(others, {Pattern.NUMBER.value: (count, "0")})
        return Reading(numbers, patterns, is_amount=is_amount)


def _markers(votes: Votes) -> list[str]:
    return sorted(kind.removeprefix(MARKER) for kind in votes if kind.startswith(MARKER))


def _date_advice(votes: Votes, swapped: str, dialect: Dialect) -> str:
    if swapped:
        return (
            f" Its ISO dates, such as {swapped!r}, all lie before the 13th, so a "
            "spreadsheet has probably swapped their day and month. Use the file as it was exported."
        )
    if DAY in votes and MONTH in votes:
        given = " Check the date format." if dialect.date_formats else " Write them one way."
        return f" {votes[DAY]!r} is read day first, and {votes[MONTH]!r} month first.{given}"
    day, month = (setting("date_format", format_of(votes[EITHER_ORDER], o)) for o in (True, False))
    return f" Give either {day} if the day comes first, or {month} if the month does."
