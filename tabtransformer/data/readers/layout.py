"""Where the table lies in a text file: its separator, its header, and the rows that are no data."""

import csv
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import polars as pl
import pyarrow as pa

from tabtransformer.data.cells import Pattern, are_quantities, fit, trimmed
from tabtransformer.data.dialect import NO_QUOTE, Dialect
from tabtransformer.data.names import match
from tabtransformer.data.notation import as_numbers
from tabtransformer.data.values import MARKER

SEPARATORS = ",;\t|"
HEAD_LINES, HEAD_CHARACTERS = 50, 1 << 20
SNIFFED_CHARACTERS = 4000
MOST_ROWS_OF_UNITS = 3
_TOTAL = r"(?i)((grand )?totals?|sum|summe|gesamt(summe|ergebnis)?|totale|totaal|合计|合計):?"
_NO_UNIT = rf"|[<>~].*|-+|{MARKER}|(?i:unknown|unsure)"

Rows = list[tuple[int, list[str]]]  # each with the number of lines above it


def find_layout(
    lines: list[str], given: Dialect, expected: Sequence[str], usual_separator: str
) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that a file with these first lines needs, and its first row.

    What the user has `given` stays. The `expected` columns show the header and the separator.
    Without them, a sniffer finds the separator, and the first wide row is the header.
    """
    is_set, start = given.model_fields_set, given.skip_rows
    found: dict[str, Any] = {"separator": given.separator}
    if lines and (told := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # a line for Excel
        found["separator"], start = given.separator or told[1], max(start, 1)
    sample = "".join(lines[start:])[:SNIFFED_CHARACTERS]
    possible = found["separator"] or "".join(dict.fromkeys(usual_separator + SEPARATORS))
    if re.search(r"""\\["',;|]|(?m:^|[,;\t|] ?)'""", sample):  # signs of unusual quoting
        sniffed = _sniff(sample, possible)
        found |= {key: sniffed[key] for key in sniffed.keys() - is_set - {"separator"}}

    @cache
    def split(separator: str) -> Rows:
        return _split(lines, start, given.but(**found | {"separator": separator}))

    named = [
        (_named_header(split(each), expected), each == possible[0], each)
        for each in (possible if given.has_header else "")
        if each in sample or each == possible[0]
    ]
    (matches, _, header), _, separator = max(named, default=((0, 0, 0), False, ""))
    if not matches:
        separator = _sniff(sample, possible)["separator"]
        header = (wide := _wide_row(split(separator), given.has_header)) or 0
        if wide is None and separator not in sample.split("\n")[0]:
            separator = possible[0]  # it is one column, in whose cells the other is only text
    rows = [(line, row) for line, row in split(separator)[abs(header) :] if any(row)]
    if "skip_rows" in is_set:
        rows = [(line, row) for line, row in split(separator) if any(row)]
    found |= {"separator": separator, "skip_rows": rows[0][0] if rows else start}
    if given.has_header and "skip_after_header" not in is_set:
        found["skip_after_header"] = _rows_of_units([row for _, row in rows[1:]])
    return found, rows[0][1] if rows else []


def _sniff(sample: str, separators: str) -> dict[str, str]:
    """Return the separator, and the quote or the escape if it is not the usual one."""
    held = [each for each in separators if each in sample] or [separators[0]]
    import clevercsv

    sample = sample[: sample.rfind("\n") + 1] or sample
    dialect = clevercsv.Detector().detect(sample, held)
    found = {"separator": dialect.delimiter if dialect and dialect.delimiter else held[0]}
    if dialect and dialect.escapechar == "\\" and not _parses(sample, found["separator"]):
        found["escape"] = "\\"
    if dialect and dialect.quotechar == "'" and sample.count("'") > sample.count("\n"):
        found["quote"] = "'" if '"' not in sample else '"'
    return found


def _parses(sample: str, separator: str) -> bool:
    """Say whether a text is regular CSV as it stands, as is one with JSON or paths in its cells."""
    with suppress(csv.Error):
        rows = csv.reader(sample.splitlines(True), delimiter=separator, strict=True)
        return len({len(row) for row in rows if len(row) > 1}) == 1
    return False


def csv_options(dialect: Dialect) -> dict[str, Any]:
    """Return the arguments of Python's `csv.reader`."""
    quote = None if dialect.quote == NO_QUOTE else dialect.quote
    return {
        "delimiter": dialect.separator,
        "quotechar": quote,
        "quoting": csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        "escapechar": None if dialect.escape == quote else dialect.escape,
        "skipinitialspace": True,
    }


def _split(lines: list[str], start: int, dialect: Dialect) -> Rows:
    rows, above = [], start
    with suppress(csv.Error, ValueError):  # reading the whole file will say what is wrong
        for row in (reader := csv.reader(lines[start:], **csv_options(dialect))):
            rows.append((above, [cell.strip() for cell in row]))
            above = start + reader.line_num
    return rows


def _has_quantity(row: Sequence[str]) -> bool:
    return bool(are_quantities(pl.Series(row, dtype=pl.String)).any())


def _named_header(rows: Rows, expected: Sequence[str]) -> tuple[int, int, int]:
    """Find the row that best matches the `expected` column names.

    Returns (names matched, filled cells, minus its index), so that the best tuple is the largest.
    All are 0 if no row qualifies.
    """
    best, filled_above = (0, 0, 0), 0
    for place, (_, row) in enumerate(rows if expected else ()):
        matches, filled = len(match(expected, row)), sum(map(bool, row))
        is_set_off = filled_above <= 1 or not any(rows[place - 1][1])
        # A single name may be a cell of data.
        if matches > 1 or (matches and (not filled_above or is_set_off > _has_quantity(row))):
            best = max(best, (matches, filled, -place))
        filled_above += filled > 1
    return best


def _wide_row(rows: Rows, is_header: bool) -> int | None:
    """Return the place of the first row with over half its cells filled, below any title."""
    if not any(any(row) and len(row) > 1 for _, row in rows):
        return None
    most = max(sum(map(bool, row)) for _, row in rows)

    def is_wide(row: list[str]) -> bool:
        is_index = len(row) > 1 and not row[0]  # pandas gives its index no name
        return any(row) and 2 * (sum(map(bool, row)) + is_index if is_header else len(row)) > most

    place, row = next((place, row) for place, (_, row) in enumerate(rows) if is_wide(row))
    if not any(any(row) for _, row in rows[:place]):
        return place
    below = [row for _, row in rows[place:] if any(row)]
    is_table = sum(len(each) > 1 for each in below) >= 0.9 * len(below)
    is_plain = most > 2 or not any(rows[place - 1][1]) or any(map(_has_quantity, below))
    return place if is_table and is_plain and not (is_header and _has_quantity(row)) else None


def _rows_of_units(rows: list[list[str]]) -> int:
    """Count the first rows that hold units or dashes, where the rows below hold numbers."""
    count = 0
    while count < min(MOST_ROWS_OF_UNITS, len(rows) - 1) and not _has_quantity(rows[count]):
        count += 1
    above_numbers: list[str] = []
    above_words: list[str] = []
    for cells in zip(*rows, strict=False) if count else ():
        below = trimmed(pl.Series(cells[count:], dtype=pl.String)).drop_nulls()
        below = below.filter(~fit(below, Pattern.MARKER))
        is_numeric = len(below) and are_quantities(below).all()
        (above_numbers if is_numeric else above_words).append(cells[0])
        if not is_numeric and below.is_in(cells[:count]).any():
            return 0
    units = {cell for cell in above_numbers if not re.fullmatch(_NO_UNIT, cell)}
    has_words = any(cell.strip("-") for cell in above_words)
    are_dashes = any(above_numbers) and not "".join(above_numbers).strip("-")
    # Beside a name or an id, one odd cell among numbers is data.
    return count if len(units) > has_words or (are_dashes and not has_words) else 0


def totals_among(rows: pa.Table) -> str | None:
    """Return a cell near the end that names a total, as one above a row of averages does."""
    cells = (cell.strip() for column in rows.columns[:2] for cell in column[-4:].to_pylist())
    return next((cell for cell in cells if re.fullmatch(rf"{_TOTAL}|.+ total", cell)), None)


def ends_in_totals(rows: pa.Table, are_all: bool) -> bool:
    """Say whether the last of these rows holds the others' totals.

    Unless they `are_all` of the table's rows, no sum can be checked, and the word "Total" decides.
    """
    last = trimmed(pl.Series([c[-1].as_py() for c in rows if len(c) > 1], dtype=pl.String))
    last = last.set((last == "-") | fit(last, Pattern.AMOUNT), None)
    is_number = fit(last, Pattern.NUMBER, Pattern.OTHER_NUMBER)
    words, numbers = (~is_number).arg_true(), is_number.arg_true()

    def above(place: int) -> pl.Series:
        return trimmed(pl.Series(rows[place].cast(pa.string()))[:-1]).drop_nulls()

    def is_sum(place: int, least_parts: int = 3) -> bool:
        for mark in ".,":
            total = as_numbers(last[place : place + 1], mark)[0]
            parts = as_numbers(above(place), mark).cast(pl.Float64)
            if total and (parts != 0).sum() >= least_parts:
                digit = 10.0 ** -len(total.partition(".")[2]) * ("." in total)
                margin = digit * len(parts) ** 0.5 + 1e-6  # a sheet saves its cells rounded
                if math.isclose(float(total), parts.sum(), rel_tol=1e-12, abs_tol=margin):
                    return True
        return False

    if len(words) > 1 or not len(numbers) or any((above(at) == last[at]).any() for at in words):
        return False
    has_gap = any(len(above(place)) == len(rows) - 1 for place in last.is_null().arg_true())
    if len(words) and re.fullmatch(_TOTAL, last[words[0]]):
        return has_gap or not are_all or any(is_sum(place, 1) for place in numbers)
    return len(rows) > 10 and (has_gap or len(numbers) > 1) and all(map(is_sum, numbers))
