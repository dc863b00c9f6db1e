"""What cells of text look like: their clean spelling, and their column's type.

Cells stay text, so `007` and a long id lose nothing. The encoder reads numbers and times from text.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import combinations

import polars as pl

from tabtransformer.data.dialect import Dialect, setting
from tabtransformer.data.values import CLOCK, ISO_DURATION, NOT_A_NUMBER, ValueType
from tabtransformer.errors import UserError

_HAS_A_DAY = "%[-_0]?[YyGgFDvxcs+dejmbBh]"
_TIME_OF_DAY = re.compile(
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
    if clock := _TIME_OF_DAY.search(cell):
        cell, half, zone = cell[: clock.start()], clock["half"] or "", clock["zone"] or ""
        time = clock["gap"] + ("%I:%M" if half else "%H:%M")
        time += ":%S" * bool(clock["seconds"]) + "%.f" * bool(clock["fraction"])
        time += re.sub(r"\S+", "%p", half) + re.sub(r"\S+", "%z", zone) + (clock["utc"] or "")
    first, second = ("%d", "%m") if day_first else ("%m", "%d")
    for shape, day in _DAYS.items():
        if found := re.fullmatch(shape, cell):
            return found.expand(day).format(A=first, B=second) + time
    return ""


class Pattern(StrEnum):
    """What a cell looks like. The values are stored with a file's parquet copy."""

    NUMBER = "number"
    CODE = "code"  # digits with a leading zero
    BOOLEAN = "boolean"
    TIME = "time"
    UTC_TIME = "UTC time"  # as BigQuery writes it
    DURATION = "duration"  # or a time of day
    MARKER = "marker"  # a word that often means missing
    OTHER_NUMBER = "other number"  # under another decimal or thousands mark
    OTHER_DATE = "other date"  # under another date format
    AMOUNT = "amount"  # a number with a currency or a percent sign
    TEXT = "text"


PatternCounts = dict[str, tuple[int, str]]  # per pattern, how many cells have it, and one of them

_SPACE, _EXPONENT = r"[ \x{a0}\x{202f}]", r"([eE][+-]?[0-9]+)?"
_DAY, _CLOCK = "[0-9]{1,2}", "[0-9]{1,2}:[0-9]{2}(:[0-9]{2})?"
_ISO_DAY, _ISO_CLOCK = "[0-9]{4}-[0-9]{2}-[0-9]{2}", r"[T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?"
_OTHER_PATTERNS = {
    Pattern.CODE: "0[0-9]+",
    Pattern.BOOLEAN: "true|True|TRUE|false|False|FALSE",
    Pattern.TIME: rf"{_ISO_DAY}({_ISO_CLOCK}(Z|[+-][0-9]{{2}}(:?[0-9]{{2}})?)?)?",
    Pattern.UTC_TIME: f"{_ISO_DAY}{_ISO_CLOCK} UTC",
    Pattern.DURATION: f"{CLOCK}|{ISO_DURATION}",
    Pattern.MARKER: r"(?i:na|n/a|n\.a\.|#n/a|#nv|<na>|nat|null|none|missing|\\n|\?|--?|\.)",
    Pattern.OTHER_NUMBER: rf"[+-]?([0-9]+[.,][0-9]+{_EXPONENT}"
    rf"|[0-9]{{1,3}}(([.,']|{_SPACE})[0-9]{{3}})+([.,][0-9]+)?)",
    Pattern.OTHER_DATE: rf"({_DAY}[./-]{_DAY}[./-][0-9]{{4}}|[0-9]{{4}}[./-]{_DAY}[./-]{_DAY}"
    rf"|{_DAY}/{_DAY}/[0-9]{{2}}|{_DAY}[ -][A-Za-z]{{3,9}}[ -][0-9]{{2,4}}"
    rf"|[A-Za-z]{{3,9}} {_DAY}, [0-9]{{4}})( {_CLOCK}( ?[AP]M)?)?",
    Pattern.AMOUNT: rf"[+(\x{{2212}}-]?\p{{Sc}}?{_SPACE}?-?[0-9][0-9.,' ]*{_SPACE}?[%\p{{Sc}}]?\)?",
}


def _thousands(dialect: Dialect) -> str:
    return _SPACE if dialect.thousands == " " else re.escape(dialect.thousands or "")


def _number(dialect: Dialect) -> str:
    mark, whole = re.escape(dialect.decimal), "0|[1-9][0-9]*"
    if dialect.thousands:
        whole += f"|[1-9][0-9]{{0,2}}({_thousands(dialect)}[0-9]{{3}})+"
    return f"[+-]?((({whole})({mark}[0-9]*)?|{mark}[0-9]+){_EXPONENT}|(?i:inf|infinity))"


def fit(cells: pl.Series, pattern: Pattern, dialect: Dialect | None = None) -> pl.Series:
    """Say of each trimmed cell whether it has a pattern. Numbers depend on the dialect's marks."""
    is_number = pattern is Pattern.NUMBER
    expression = _number(dialect or Dialect()) if is_number else _OTHER_PATTERNS[pattern]
    return cells.str.contains(f"^(?:{expression})$")


def trimmed(cells: pl.Series, dialect: Dialect) -> pl.Series:
    """Trim, and find the missing. A number that means missing does so as -9 and as -9.0."""
    cells = cells.str.strip_chars()
    is_missing = cells.is_in(["", *NOT_A_NUMBER, *dialect.null_values])
    marks = pl.Series(dialect.null_values, dtype=pl.String)
    if len(marks := marks.filter(fit(marks, Pattern.NUMBER, dialect))):
        numbers, marks = (_plain(x, dialect).cast(pl.Float64, strict=False) for x in (cells, marks))
        is_missing |= numbers.is_in(marks.to_list()) & fit(cells, Pattern.NUMBER, dialect)
    return cells.set(is_missing, None)


def _plain(numbers: pl.Series, dialect: Dialect) -> pl.Series:
    if dialect.thousands:
        numbers = numbers.str.replace_all(_thousands(dialect), "")
    return numbers.str.replace(",", ".", literal=True)


def respelled(
    cells: pl.Series, dialect: Dialect, date_formats: Sequence[str]
) -> tuple[pl.Series, PatternCounts]:
    """Spell trimmed cells' numbers with a point, and their dates as ISO."""
    if dialect.thousands == dialect.decimal:
        raise UserError(f"The decimal mark and the thousands mark are both {dialect.decimal!r}.")
    distinct, counts = cells.drop_nulls().alias("cell").value_counts()
    dated = pl.repeat(None, len(distinct), dtype=pl.String, eager=True)
    for date_format in date_formats:
        dated = dated.fill_null(as_iso(distinct, date_format))
    patterns = _counted(dated.fill_null(distinct), counts, dialect)
    if dialect.respells:
        is_number = fit(distinct, Pattern.NUMBER, dialect)
        spelled = dated.fill_null(_plain(distinct, dialect).zip_with(is_number, distinct))
        if (changed := spelled != distinct).any():
            cells = cells.replace(distinct.filter(changed), spelled.filter(changed))
    return cells, patterns


def patterns_of(value_counts: pl.DataFrame) -> PatternCounts:
    """Take `value` and `count` of text that comes with no dialect."""
    found = value_counts.with_columns(value=trimmed(value_counts["value"], Dialect())).drop_nulls()
    return _counted(found["value"], found["count"], Dialect())


def _counted(cells: pl.Series, counts: pl.Series, dialect: Dialect) -> PatternCounts:
    """A cell counts for the first pattern that it fits."""
    found: PatternCounts = {}
    for pattern in (Pattern.NUMBER, *_OTHER_PATTERNS, Pattern.TEXT):
        if not len(cells):
            break
        fits = cells.is_not_null() if pattern is Pattern.TEXT else fit(cells, pattern, dialect)
        if fits.any():
            found[pattern.value] = (
                int(counts.filter(fits).sum()),
                str(cells.filter(fits).min())[:40],
            )
            cells, counts = cells.filter(~fits), counts.filter(~fits)
    return found


def merge(counts: PatternCounts, more: PatternCounts) -> PatternCounts:
    merged = counts | more
    for name in counts.keys() & more.keys():
        merged[name] = counts[name][0] + more[name][0], min(counts[name][1], more[name][1])
    return merged


@dataclass(frozen=True)
class InferredType:
    """The type of a column of text. Doubts and remarks go on from "the column holds"."""

    value_type: ValueType | None
    doubt: str | None = None  # ambiguous: numbers or times, if a setting were given
    remark: str | None = None  # text, which the user may have meant as numbers
    marker: str | None = None  # a cell such as NA, which may mean missing
    examples: tuple[str, ...] = ()  # a cell of each pattern, if there is a doubt or it is text
    is_respelled: bool = False  # its cells are no plain numbers or ISO times


_TYPES = {
    Pattern.NUMBER: ValueType.NUMBER,
    Pattern.TIME: ValueType.TIME,
    Pattern.UTC_TIME: ValueType.TIME,
    Pattern.DURATION: ValueType.DURATION,
}
_DOUBTS = (
    (Pattern.NUMBER, Pattern.OTHER_NUMBER, "a number in another notation"),
    (Pattern.TIME, Pattern.OTHER_DATE, "a date that is not ISO"),
)


def infer_type(patterns: PatternCounts) -> InferredType:
    if not patterns:
        return InferredType(None)
    counts = {Pattern(name): count for name, (count, _) in patterns.items()}
    example = {Pattern(name): cell for name, (_, cell) in patterns.items()}
    held, marker = counts.keys() - {Pattern.MARKER}, example.get(Pattern.MARKER)
    text = InferredType(ValueType.TEXT, examples=tuple(example.values()))
    for plain, other, what in _DOUBTS:
        if held - {plain} == {other}:
            return replace(text, doubt=f"{example[other]!r}, {what}")
    value_type, *others = {_TYPES.get(pattern) for pattern in held} or {None}
    if value_type and not others:
        is_respelled = not held <= {Pattern.NUMBER, Pattern.TIME}
        if marker is None:
            return InferredType(value_type, is_respelled=is_respelled)
        doubt = f"{marker!r} among its {value_type}s"
        if is_respelled:
            return replace(text, remark=f"{doubt}, so all of it is text")
        return replace(text, doubt=doubt)
    if counts.keys() == {Pattern.BOOLEAN}:
        return InferredType(ValueType.BOOLEAN)
    if Pattern.CODE not in held and (remark := _remark(counts, example)):
        return replace(text, remark=f"{remark}, so all of it is text")
    return replace(text, marker=marker)


def _remark(counts: dict[Pattern, int], example: dict[Pattern, str]) -> str | None:
    """Point to the few cells that keep a column from being numbers or times."""
    for what, plain, alike in (
        ("plain number", {Pattern.NUMBER, Pattern.OTHER_NUMBER}, {Pattern.AMOUNT}),
        ("date", {Pattern.TIME, Pattern.UTC_TIME, Pattern.OTHER_DATE}, set()),
        ("duration", {Pattern.DURATION}, set()),
    ):
        usual = sum(counts.get(pattern, 0) for pattern in plain | alike)
        total = sum(counts.values()) - counts.get(Pattern.MARKER, 0)
        odd = [example[each] for each in reversed(Pattern) if each in counts.keys() - plain]
        if odd and usual and (usual >= 0.9 * total or usual == total - 1 > 3):
            return f"{odd[0]!r}, which is no {what}"
    return None


Cells = Mapping[str, pl.Series]  # each column's distinct cells, without the missing

_MARKS = [(d, t) for t in (None, ",", ".", "'", " ") for d in ".," if d != t]
_NUMBERS = Pattern.NUMBER, Pattern.OTHER_NUMBER
_QUANTITIES = *_NUMBERS, Pattern.TIME, Pattern.UTC_TIME, Pattern.DURATION, Pattern.OTHER_DATE
MOST_MARKERS = 5


def fit_any(cells: pl.Series, patterns: tuple[Pattern, ...] = _QUANTITIES) -> pl.Series:
    """Say of each cell whether it is a number or a time, in whichever notation."""
    fits = [fit(cells, pattern).alias(pattern) for pattern in patterns]
    return pl.select(pl.any_horizontal(fits)).to_series()


def without_markers(cells: pl.Series) -> pl.Series:
    return cells.filter(~fit(cells, Pattern.MARKER))


def null_values(columns: Cells) -> list[str]:
    markers: set[str] = set()
    for cells in columns.values():
        if len(others := without_markers(cells)) and fit_any(others).all():
            markers |= set(cells.filter(fit(cells, Pattern.MARKER)))
    return [setting("null_values", marker) for marker in sorted(markers)[:MOST_MARKERS]]


def marks(columns: Cells, dialect: Dialect) -> list[str]:
    """Name the marks that read the most columns. 1,234 alone has two readings."""
    numbers = [without_markers(cells) for cells in columns.values()]
    numbers = [cells for cells in numbers if fit_any(cells, _NUMBERS).all()]
    given, read = (dialect.decimal, dialect.thousands), {}
    for decimal, thousands in _MARKS:
        trial = dialect.but(decimal=decimal, thousands=thousands)
        fits = (fit(cells, Pattern.NUMBER, trial).all() for cells in numbers)
        read[decimal, thousands] = {place for place, is_read in enumerate(fits) if is_read}
    own, most = read.get(given, set()), max(map(len, read.values()))
    if most == len(own) and given != _MARKS[0]:  # or the advice would go in a circle
        return []
    best = [pair for pair in _MARKS if len(read[pair]) == most and read[pair] - own]
    best = [(d, t) for d, t in best if t is None or (d, None) not in best]
    readings = [
        [setting("decimal", d)] * (d != given[0]) + [setting("thousands", t)] * (t != given[1])
        for d, t in best
    ]
    if len(readings) > 1:
        return ["either " + " or ".join(" with ".join(reading) for reading in readings)]
    return readings[0] if readings else []


def date_formats(columns: Cells, dialect: Dialect) -> list[str]:
    """Columns that tell the day from the month decide for those that don't."""
    given, choices = dialect.date_formats, {}
    for name, cells in columns.items():
        cells = without_markers(cells)
        cells = cells.filter(~fit_any(cells, (Pattern.TIME, Pattern.UTC_TIME)))
        if len(cells) and (found := {o: formats_of(cells, o) for o in (True, False)}):
            choices[name] = {order: formats for order, formats in found.items() if formats}
            own = choose([{name: cells}], given).get(name, ()) if given else ()
            read = [as_iso(cells, each) for each in own]
            if not choices[name] or (read and not pl.select(pl.coalesce(read))[:, 0].has_nulls()):
                del choices[name]
    orders = {order for own in choices.values() if len(own) == 1 for order in own}

    def needed(preferred: bool) -> list[str]:
        chosen = (own.get(preferred) or own[not preferred] for own in choices.values())
        formats = sorted({each for formats in chosen for each in formats} - {*given})
        return [setting("date_format", each) for each in formats]

    if choices and not (needed(True) and needed(False)) and len(orders) != 1:
        return ["ISO dates, where its dates fit more than one of the given formats"]
    if len(orders) == 1 or needed(True) == needed(False):
        return needed(True in orders)
    day_first, month_first = (" with ".join(needed(order)) for order in (True, False))
    return [f"either {day_first} if the day comes first, or {month_first} if the month does"]
