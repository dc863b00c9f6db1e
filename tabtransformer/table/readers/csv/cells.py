"""What the cells of a text file look like: their clean spelling, and their column's type.

Cells stay text, so `007` and a long id lose nothing. The encoder reads numbers and times from text.
"""

import re
from dataclasses import dataclass
from enum import StrEnum

import polars as pl

from tabtransformer.errors import UserError
from tabtransformer.table.readers.csv.dialect import Dialect, setting
from tabtransformer.table.values import ValueType


class Pattern(StrEnum):
    """What a cell looks like. The values are stored with a file's parquet copy."""

    NUMBER = "number"
    CODE = "code"  # digits with a leading zero
    BOOLEAN = "boolean"
    TIME = "time"
    MARKER = "marker"  # a word that often means missing
    OTHER_NUMBER = "other number"  # under another decimal or thousands mark
    OTHER_DATE = "other date"  # under another date format
    AMOUNT = "amount"  # a number with a currency or a percent sign
    TEXT = "text"


PatternCounts = dict[str, tuple[int, str]]  # per pattern, how many cells have it, and one of them

_SPACE, _EXPONENT = r"[ \x{a0}\x{202f}]", r"([eE][+-]?[0-9]+)?"
_DAY, _CLOCK = "[0-9]{1,2}", "[0-9]{1,2}:[0-9]{2}(:[0-9]{2})?"
_OTHER_PATTERNS = {
    Pattern.BOOLEAN: "true|True|TRUE|false|False|FALSE",
    Pattern.TIME: r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?"
    r"(Z|[+-][0-9]{2}(:?[0-9]{2})?)?)?",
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


def clean(cells: pl.Series, dialect: Dialect) -> tuple[pl.Series, PatternCounts]:
    """Trim, find the missing, and spell numbers with a point and dates as ISO."""
    if dialect.thousands == dialect.decimal:
        raise UserError(f"The decimal mark and the thousands mark are both {dialect.decimal!r}.")
    cells = cells.str.strip_chars()
    cells = cells.set(cells.is_in(["", "NaN", "nan", *dialect.null_values]), None)
    cell = pl.col("cell")

    def fits(expression: str) -> pl.Expr:
        return cell.str.contains(f"^(?:{expression})$")

    is_number, digits = fits(_number(dialect)), cell
    if dialect.thousands:
        digits = digits.str.replace_all(_thousands(dialect), "")
    spelled = pl.when(is_number).then(digits.str.replace(",", ".", literal=True)).otherwise(cell)
    rules = [(is_number, Pattern.NUMBER), (fits("0[0-9]+"), Pattern.CODE)]
    rules += [(fits(expression), pattern) for pattern, expression in _OTHER_PATTERNS.items()]
    if dialect.date_format:
        moment = cell.str.to_datetime(dialect.date_format, strict=False)
        iso = moment.dt.to_string("%Y-%m-%dT%H:%M:%S%.f").str.strip_suffix("T00:00:00")
        spelled = pl.coalesce(iso, spelled)
        rules.insert(0, (moment.is_not_null(), Pattern.TIME))
    matches = (pl.when(holds).then(pl.lit(pattern.value)) for holds, pattern in rules)
    first_match = pl.coalesce(*matches, pl.lit(Pattern.TEXT.value))
    try:
        distinct = (
            cells.drop_nulls()
            .alias("cell")
            .value_counts()
            .with_columns(spelled=spelled, pattern=first_match)
        )
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"The date format {dialect.date_format!r} is unusable: {cause}") from None
    found = distinct.group_by("pattern").agg(pl.col("count").sum(), cell.min().str.head(40))
    if len(changed := distinct.filter(cell != pl.col("spelled"))):
        cells = cells.replace(changed["cell"], changed["spelled"])
    return cells, {name: (count, example) for name, count, example in found.iter_rows()}


def merge(counts: PatternCounts, more: PatternCounts) -> PatternCounts:
    added = {name: (n + counts.get(name, (0, ""))[0], cell) for name, (n, cell) in more.items()}
    return counts | added


@dataclass(frozen=True)
class InferredType:
    """The type of a column of text. Doubts and remarks go on from "the column holds"."""

    value_type: ValueType | None
    doubt: str | None = None  # ambiguous: numbers or times, if a setting were given
    remark: str | None = None  # text, which the user may have meant as numbers
    marker: str | None = None  # a cell such as NA, which may mean missing


def infer_type(patterns: PatternCounts) -> InferredType:
    if not patterns:
        return InferredType(None)
    counts = {Pattern(name): count for name, (count, _) in patterns.items()}
    example = {Pattern(name): cell for name, (_, cell) in patterns.items()}
    held, marker = counts.keys() - {Pattern.MARKER}, example.get(Pattern.MARKER)
    if held - {Pattern.NUMBER} == {Pattern.OTHER_NUMBER}:
        return InferredType(
            ValueType.TEXT,
            f"{example[Pattern.OTHER_NUMBER]!r}, a number in another notation. Give its marks, as "
            f"in {setting('decimal', ',')} or {setting('thousands', ',')}",
        )
    if held - {Pattern.TIME} == {Pattern.OTHER_DATE}:
        return InferredType(
            ValueType.TEXT,
            f"{example[Pattern.OTHER_DATE]!r}, a date that is not ISO. Give its form, as in "
            f"{setting('date_format', '%d/%m/%Y')}",
        )
    for pattern, value_type in ((Pattern.NUMBER, ValueType.NUMBER), (Pattern.TIME, ValueType.TIME)):
        if held == {pattern}:
            if marker is None:
                return InferredType(value_type)
            advice = f"If that means missing, give {setting('null_values', marker)}"
            return InferredType(ValueType.TEXT, f"{marker!r} among its {value_type}s. {advice}")
    if counts.keys() == {Pattern.BOOLEAN}:
        return InferredType(ValueType.BOOLEAN)
    numbers = counts.get(Pattern.NUMBER, 0) + counts.get(Pattern.AMOUNT, 0)
    odd = example.get(Pattern.TEXT) or example.get(Pattern.AMOUNT)
    if odd and Pattern.CODE not in held and numbers >= 0.9 * sum(counts.values()):
        remark = f"{odd!r}, which is no plain number, so all of it is text"
        return InferredType(ValueType.TEXT, remark=remark)
    return InferredType(ValueType.TEXT, marker=marker)
