"""What cells of text look like: their clean spelling, and their column's type.

Cells stay text, so `007` and a long id lose nothing. The encoder reads numbers and times from text.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import polars as pl

from tabtransformer.errors import UserError
from tabtransformer.table.readers.csv import dates
from tabtransformer.table.readers.csv.dialect import Dialect
from tabtransformer.table.values import CLOCK, ISO_DURATION, NOT_A_NUMBER, ValueType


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
        dated = dated.fill_null(dates.as_iso(distinct, date_format))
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
    was_text: bool = False  # in release 0.1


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
        was_text = not held <= {Pattern.NUMBER, Pattern.TIME}
        if marker is None:
            return InferredType(value_type, was_text=was_text)
        doubt = f"{marker!r} among its {value_type}s"
        if was_text:  # and so was not refused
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
