"""The header and the rows of a CSV or TSV file, as text.

Arrow parses the lines. It has no option for a space before a quote, for rows of uneven length or
for naming the line of a stray quote, so Python's `csv` parses the stretches that have those.
"""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import NoReturn, TextIO

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tabtransformer.errors import UserError, listing
from tabtransformer.storage import fs
from tabtransformer.table.limits import LONGEST_CELL, LONGEST_LINE, MOST_COLUMNS
from tabtransformer.table.readers.csv.diagnosis import explain
from tabtransformer.table.readers.csv.dialect import Dialect, setting

# A batch becomes a row group, and the order of pretraining follows the row groups.
BATCH_CELLS, BATCH_CHARACTERS = 1 << 19, 1 << 25


def read_batches(uri: str, dialect: Dialect) -> Iterator[dict[str, pl.Series]]:
    """Yield at least one batch of columns. Empty rows are no rows."""
    with fs.open_text(uri, dialect.encoding) as text:
        parser = _Parser(text, uri, dialect)
        try:
            yield from parser.batches()
        except UnicodeError:
            raise UserError(
                f"{uri} is neither parquet nor text in {dialect.encoding}. Give its encoding: "
                f"{setting('encoding', 'cp1252')} suits Excel's CSV, and utf-16 its Unicode text."
            ) from None
        except csv.Error as error:
            cause = str(error).replace("field larger than field limit", "a cell is over the limit")
            parser.fail(cause, " A quote in or above this line may be unmatched.")
        except OSError as error:
            raise UserError(f"Cannot read {uri}: {error}") from error


def _is_blank(row: Sequence[str]) -> bool:
    return not "".join(row).strip()


class _Parser:
    def __init__(self, text: TextIO, uri: str, dialect: Dialect) -> None:
        self.uri, self.dialect, self.separator = uri, dialect, dialect.separator_of(uri)
        self.lines = islice(self._read_lines(text), dialect.skip_rows, None)
        self.line_number = dialect.skip_rows  # of the last line that was parsed
        self.characters = 0  # read for the present batch
        csv.field_size_limit(LONGEST_CELL)

    def _read_lines(self, text: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE), ""), 1):
            if len(line) >= LONGEST_LINE:
                self.line_number = number
                raise csv.Error(f"a line reaches the limit of {LONGEST_LINE:,} characters")
            if number == 1:
                line = line.removeprefix("\ufeff")
            self.characters += len(line)
            yield line

    def fail(self, cause: str, advice: str = "") -> NoReturn:
        advice = explain(self.uri, self.dialect) or advice
        raise UserError(f"{self.uri}, line {self.line_number}: {cause}.{advice}")

    def batches(self) -> Iterator[dict[str, pl.Series]]:
        first = next((row for row in self._rows([]) if not _is_blank(row)), None)
        if first is None:
            raise UserError(f"{self.uri} holds no table: it is empty, or all of it was skipped.")
        has_header = self.dialect.header
        if has_header is None:
            has_header = not self.dialect.columns
        names = self._names(first, has_header)
        width = len(names)
        header = first if has_header else None
        parts = [_frame([] if has_header else first[:width], width)]
        batch_rows = -(-BATCH_CELLS // width)

        def batch() -> dict[str, pl.Series]:
            columns = pl.concat(parts, rechunk=True).get_columns()
            return {name: column.alias("") for name, column in zip(names, columns, strict=True)}

        while lines := self._take(max(batch_rows - sum(map(len, parts)), 1)):
            parts.append(self._parse(lines, width, header))
            if sum(map(len, parts)) >= batch_rows or self.characters >= BATCH_CHARACTERS:
                yield batch()
                parts, self.characters = [_frame([], width)], 0
        yield batch()

    def _names(self, first: list[str], has_header: bool) -> list[str]:
        if len(first) > MOST_COLUMNS:
            self.fail(f"{len(first):,} columns, and the limit is {MOST_COLUMNS:,}")
        names = [cell.strip() if has_header else "" for cell in first]
        if given := self.dialect.columns:
            if len(given) > len(first) or not _is_blank(first[len(given) :]):
                self.fail(f"{len(first)} cells, but {len(given)} columns are named")
            names = list(given)
        elif sum(bool(cell.strip()) for cell in first) == 1 and explain(self.uri, self.dialect):
            self.fail("only one cell is filled")
        names = [name or f"column_{place}" for place, name in enumerate(names, 1)]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            self.fail(f"more than one column is named {listing(repeated)}")
        return names

    def _take(self, count: int) -> list[str]:
        """Return up to so many lines, and no more text than fills the batch."""
        lines = []
        for line in islice(self.lines, count):
            lines.append(line)
            if self.characters >= BATCH_CHARACTERS and not line.isspace():
                break
        return lines

    def _parse(self, lines: list[str], width: int, header: list[str] | None) -> pl.DataFrame:
        """Leave out blank rows, and the header where it comes again, as in joined files."""
        with suppress(pa.ArrowInvalid):  # a row of another length
            if (rows := _parse_with_arrow(lines, self.separator, width)) is not None:
                self.line_number += len(lines)
                return _without_fillers(rows, header)
        cells, last_line = [], self.line_number + len(lines)
        for row in self._rows(lines):
            if row != header and not _is_blank(row):
                if len(row) < width or not _is_blank(row[width:]):
                    self.fail(
                        f"{len(row)} cells, where the table has {width} columns",
                        " Put quotes around a cell that holds the separator, and delete any notes "
                        "below the table.",
                    )
                cells += row[:width]
            if self.line_number >= last_line:
                break
        return _frame(cells, width)

    def _rows(self, lines: list[str]) -> Iterator[list[str]]:
        """Parse these lines, and go on in the file: a quoted cell may run past their end."""

        def numbered() -> Iterator[str]:
            for line in chain(lines, self.lines):
                self.line_number += 1
                yield line

        return csv.reader(numbered(), delimiter=self.separator, skipinitialspace=True, strict=True)


def _parse_with_arrow(lines: list[str], separator: str, width: int) -> pl.DataFrame | None:
    """Return None where Arrow would give other cells than `csv`, or miss a limit."""
    if not separator.isascii() or separator == " " or max(map(len, lines)) >= LONGEST_CELL:
        return None
    text = "".join(["\n", *lines])  # Arrow would drop a byte-order mark at the very start
    ends = rf"\x{ord(separator):02x}\r\n"
    cell = rf'(?:"(?:[^"]|"")*"|[^"{ends}]*)'
    if '"' in text and not pc.match_substring_regex(text, rf"^{cell}(?:[{ends}]{cell})*$").as_py():
        return None
    content, names = text.encode(), list(map(str, range(width)))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    rows = pl.DataFrame(table)
    if '"' in text and any((each.str.len_bytes() >= LONGEST_CELL).any() for each in rows):
        return None
    return rows


def _frame(cells: list[str], width: int) -> pl.DataFrame:
    flat = pl.Series(cells, dtype=pl.String)
    return pl.DataFrame({str(place): flat.gather_every(width, place) for place in range(width)})


def _without_fillers(rows: pl.DataFrame, header: list[str] | None) -> pl.DataFrame:
    is_filler = _equals(rows, [""] * rows.width, leading=None)
    if header and len(header) == rows.width:
        is_filler |= _equals(rows, header, leading=" ")
    return rows.filter(~is_filler) if is_filler.any() else rows


def _equals(rows: pl.DataFrame, cells: list[str], leading: str | None) -> pl.Series:
    """Say of each row whether it has these cells, but for leading characters (None: any space)."""
    same = pl.repeat(True, len(rows), eager=True)
    for column, cell in zip(rows, cells, strict=True):
        if not same.any():
            break
        same &= column.str.strip_chars_start(leading) == cell.lstrip(leading)
    return same
