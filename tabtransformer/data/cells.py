"""What cells of text look like, and the type that this gives their column.

Cells stay text, so `007` and a long id lose nothing. The encoder reads numbers and times from text.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

import polars as pl

from tabtransformer.data.values import CLOCK, ISO_DURATION, MARKER, NOT_A_NUMBER, ValueType


class Pattern(StrEnum):
    """What a cell looks like. The values are stored with a file's parquet copy."""

    NUMBER = "number"
    CODE = "code"  # digits with a leading zero
    BOOLEAN = "boolean"
    TIME = "time"
    UTC_TIME = "UTC time"  # as BigQuery writes it
    DURATION = "duration"  # or a time of day
    MARKER = "marker"  # a word that often means missing
    OTHER_NUMBER = "other number"  # with a decimal comma, groups of digits, brackets or a currency
    OTHER_DATE = "other date"  # not ISO
    AMOUNT = "amount"  # a number with a unit, such as a percent sign
    TEXT = "text"


PatternCounts = dict[str, tuple[int, str]]  # per pattern, how many cells have it, and one of them

_EXPONENT, _SPACE = "([eE][+-]?[0-9]+)?", r"[ \x{a0}\x{202f}]"
_ISO_DAY, _ISO_CLOCK = "[0-9]{4}-[0-9]{2}-[0-9]{2}", r"[T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?"
_DIGIT, _MINUS = r"[0-9\x{ff10}-\x{ff19}]", r"[\x{2212}\x{ff0d}-]"  # also in their wide forms
_AMOUNT = (
    rf"({_DIGIT}+|{_DIGIT}{{1,3}}(([.,'\x{{2019}}]|{_SPACE}){_DIGIT}{{2,3}})*"
    rf"([.,'\x{{2019}}]|{_SPACE}){_DIGIT}{{3}})([.,\x{{ff0e}}]{_DIGIT}+)?{_EXPONENT}"
)
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]{0,6}"
_EXPRESSIONS = {
    Pattern.NUMBER: rf"[+-]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+){_EXPONENT}|(?i:inf|infinity))",
    Pattern.CODE: "0[0-9]+",
    Pattern.BOOLEAN: "true|True|TRUE|false|False|FALSE",
    Pattern.TIME: rf"{_ISO_DAY}({_ISO_CLOCK}(Z|[+-][0-9]{{2}}(:?[0-9]{{2}})?)?)?",
    Pattern.UTC_TIME: f"{_ISO_DAY}{_ISO_CLOCK} UTC",
    Pattern.DURATION: f"{CLOCK}|{ISO_DURATION}",
    Pattern.MARKER: MARKER,
    Pattern.OTHER_NUMBER: rf"([+(]|{_MINUS})?(\p{{Sc}}{_SPACE}*[(-]?)?{_AMOUNT}"
    rf"({_SPACE}?\p{{Sc}})?[)-]?|\p{{Sc}}{_SPACE}*-|-{_SPACE}*\p{{Sc}}",
    Pattern.OTHER_DATE: r"([A-Za-z]{3,9}, )?"
    r"(\d\d?[./-] ?\d\d?[./-] ?\d{4}|\d{4}[./-]\d\d?[./-]\d\d?|\d\d?/\d\d?/\d\d"
    rf"|\d\d[.-]\d\d[.-]\d\d|\d\d?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})"
    r"((,? +|T)\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[AaPp][Mm])?( ?[+-]\d\d:?\d\d| UTC| GMT|Z)?)?",
    Pattern.AMOUNT: rf"[+-]?[0-9][0-9.,]*{_SPACE}?%",
}
_TYPES = {
    Pattern.NUMBER: ValueType.NUMBER,
    Pattern.TIME: ValueType.TIME,
    Pattern.UTC_TIME: ValueType.TIME,
    Pattern.DURATION: ValueType.DURATION,
}
_QUANTITIES = *_TYPES, Pattern.OTHER_NUMBER, Pattern.OTHER_DATE


def fit(cells: pl.Series, *patterns: Pattern) -> pl.Series:
    """Say of each trimmed cell whether it has any of these patterns."""
    return cells.str.contains(f"^(?:{'|'.join(_EXPRESSIONS[each] for each in patterns)})$")


def are_quantities(cells: pl.Series) -> pl.Series:
    """Say of each trimmed cell whether it is a number or a time, in any notation."""
    return fit(cells, *_QUANTITIES)


def trimmed(cells: pl.Series) -> pl.Series:
    """Return the cells without the spaces around them, and with null for the empty ones."""
    cells = cells.str.strip_chars()
    return cells.set(cells.is_in(["", *NOT_A_NUMBER]), None)


def patterns_of(value_counts: pl.DataFrame) -> PatternCounts:
    """Return the patterns of untrimmed cells, from a frame of each `value` and its `count`."""
    return count_patterns(
        *value_counts.with_columns(value=trimmed(value_counts["value"])).drop_nulls()
    )


def count_patterns(cells: pl.Series, counts: pl.Series) -> PatternCounts:
    """Count trimmed cells by the first pattern that each fits."""
    found: PatternCounts = {}
    for pattern in Pattern:
        if not len(cells):
            break
        fits = cells.is_not_null() if pattern is Pattern.TEXT else fit(cells, pattern)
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
    """The type of a column of text. A doubt or a remark completes "The column holds ..."."""

    value_type: ValueType | None
    doubt: str | None = None  # numbers or times with two readings
    remark: str | None = None  # text, which the user may have meant as numbers
    marker: str | None = None  # a category such as NA, which may mean missing
    examples: tuple[str, ...] = ()  # of text, a cell of each pattern, the oddest first
    is_respelled: bool = False  # its cells are no plain numbers or ISO times
    is_amount: bool = False  # its numbers have a currency or groups of digits
    advice: str = ""  # a sentence on the settings that would settle the doubt
    point_or_group: str | None = None  # a cell such as 1.234, if no other shows what a point is


def infer_type(patterns: PatternCounts) -> InferredType:
    """Return a column's type. Among numbers or times, a marker such as NA is a missing cell."""
    if not patterns:
        return InferredType(None)
    counts = {Pattern(name): count for name, (count, _) in patterns.items()}
    example = {each: patterns[each][1] for each in reversed(Pattern) if each in counts}
    held = counts.keys() - {Pattern.MARKER}
    text = InferredType(ValueType.TEXT, examples=tuple(example.values()))
    for plain, other, what in (
        (Pattern.NUMBER, Pattern.OTHER_NUMBER, "a number in another notation"),
        (Pattern.TIME, Pattern.OTHER_DATE, "a date that is not ISO"),
    ):
        if held - {plain} == {other}:
            return replace(text, doubt=f"{example[other]!r}, {what}")
    value_type, *others = {_TYPES.get(pattern) for pattern in held} or {None}
    if value_type and not others:
        return InferredType(value_type, is_respelled=not held <= {Pattern.NUMBER, Pattern.TIME})
    if counts.keys() == {Pattern.BOOLEAN}:
        return InferredType(ValueType.BOOLEAN)
    if Pattern.CODE not in held and (remark := _odd_cell(counts, example)):
        return replace(text, remark=f"{remark}, so all of it is text")
    return replace(text, marker=example.get(Pattern.MARKER))


def _odd_cell(counts: dict[Pattern, int], example: dict[Pattern, str]) -> str | None:
    """Describe one of the few cells that keep a column from being numbers or times."""
    total = sum(counts.values()) - counts.get(Pattern.MARKER, 0)
    for what, plain, alike in (
        ("plain number", {Pattern.NUMBER, Pattern.OTHER_NUMBER}, {Pattern.AMOUNT}),
        ("date", {Pattern.TIME, Pattern.UTC_TIME, Pattern.OTHER_DATE}, set()),
        ("duration", {Pattern.DURATION}, set()),
    ):
        usual = sum(counts.get(pattern, 0) for pattern in plain | alike)
        odd = [cell for each, cell in example.items() if each not in {*plain, Pattern.MARKER}]
        if odd and usual and (usual >= 0.9 * total or usual == total - 1 > 3):
            return f"{odd[0]!r}, which is no {what}"
    return None
