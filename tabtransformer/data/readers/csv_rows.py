"""The header and the rows of a CSV or TSV file, as text.

Arrow parses the lines. It has no option for a space before a quote, for rows of uneven length or
for naming the line of a stray quote, so Python's `csv` parses the stretches that have those.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tabtransformer.data.dialect import NO_QUOTE, Dialect
from tabtransformer.data.values import LONGEST_CELL, LONGEST_LINE, MOST_COLUMNS
from tabtransformer.errors import UserError, listing

# A batch becomes a row group, and the order of pretraining follows the row groups.
BATCH_CELLS, BATCH_CHARACTERS = 1 << 19, 1 << 25


class LineError(UserError):
    """`remedy` is what to do if no setting would mend it."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message)
        self.remedy = remedy


def _is_blank(row: Sequence[str]) -> bool:
    return not "".join(row).strip()


class Parser:
    """Reads the header at once, and the rows on demand."""

    def __init__(
        self, lines: Iterator[str], source: str, dialect: Dialect, keeps_empty_rows: bool = False
    ) -> None:
        self.source, self.dialect, self.separator = source, dialect, dialect.separator_of(source)
        self.escape = None if dialect.escape == dialect.quote else dialect.escape
        if self.separator in (dialect.quote, self.escape):
            raise UserError(f"The separator {self.separator!r} cannot also quote or escape.")
        self.keeps_empty_rows = keeps_empty_rows
        self.lines = islice(self._checked(lines), dialect.skip_rows, None)
        self.line_number = dialect.skip_rows  # of the last line that was parsed
        self.row_start = 0  # the line at which the last row that `csv` parsed begins
        self.characters = 0  # read for the present batch
        self.empty_rows, self.first_empty_line = 0, 0  # of those that were left out
        self.swallower: str | None = None  # a quoted cell whose lines look like rows
        csv.field_size_limit(LONGEST_CELL)

        filled = (row for row in self._rows([]) if not _is_blank(row))
        if (first := next(filled, None)) is None:
            raise UserError(f"{source} holds no table: it is empty, or all of it was skipped.")
        self.first, self.names = first, self._names(first)
        self.skipped = list(islice(filled, dialect.skip_after_header * dialect.has_header))

    def _checked(self, lines: Iterator[str]) -> Iterator[str]:
        for number, line in enumerate(lines, 1):
            if len(line) >= LONGEST_LINE:
                self.line_number = number
                raise self.error(f"a line reaches the limit of {LONGEST_LINE:,} characters")
            if number == 1:
                line = line.removeprefix("\ufeff")
            self.characters += len(line)
            yield line

    def error(self, cause: str, remedy: str = "") -> LineError:
        return LineError(f"{self.source}, line {self.line_number}: {cause}.", remedy)

    def batches(self) -> Iterator[dict[str, pl.Series]]:
        """Yield at least one batch of columns."""
        width = len(self.names)
        header = self.first if self.dialect.has_header else None
        parts = [_frame([] if header else self.first[:width], width)]
        batch_rows = -(-BATCH_CELLS // width)

        def batch() -> dict[str, pl.Series]:
            columns = pl.concat(parts, rechunk=True).get_columns()
            return {name: each.alias("") for name, each in zip(self.names, columns, strict=True)}

        while lines := self._take(max(batch_rows - sum(map(len, parts)), 1)):
            start = self.line_number
            parts.append(self._parse(lines, width, header))
            if len(parts[-1]) < self.line_number - start:
                self._note_lost_lines(lines, start, parts[-1])
            if sum(map(len, parts)) >= batch_rows or self.characters >= BATCH_CHARACTERS:
                yield batch()
                parts, self.characters = [_frame([], width)], 0
        yield batch()

    def _names(self, first: list[str]) -> list[str]:
        if len(first) > MOST_COLUMNS:
            raise self.error(f"{len(first):,} columns, and the limit is {MOST_COLUMNS:,}")
        names = [cell.strip() if self.dialect.has_header else "" for cell in first]
        if given := self.dialect.columns:
            if len(given) > len(first) or not _is_blank(first[len(given) :]):
                raise self.error(f"{len(first)} cells, but {len(given)} columns are named")
            names = list(given)
        names = [name or f"column_{place}" for place, name in enumerate(names, 1)]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise self.error(f"more than one column is named {listing(repeated)}")
        return names

    def _note_lost_lines(self, lines: list[str], start: int, rows: pl.DataFrame) -> None:
        """Find why these lines gave fewer rows. A blank line is no row, if rows have separators."""
        bare = self.separator + self.dialect.quote * (self.dialect.quote != NO_QUOTE) + " \r\n"
        for number, line in enumerate(lines, start + 1):
            if not line.strip(bare) and line.count(self.separator) >= rows.width - 1:
                self.empty_rows += 1
                self.first_empty_line = self.first_empty_line or number
        for place, column in enumerate(rows if rows.width > 1 else ()):
            for cell in column.filter(column.str.contains("[\r\n]")):
                parts = re.split("\r\n?|\n", cell)
                first, *middle, last = (part.count(self.separator) for part in parts)
                if last == place and {first + last, *middle} == {rows.width - 1}:
                    self.swallower = self.swallower or cell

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
        is_plain = self.dialect.quote == '"' and not self.escape and not self.skipped
        with suppress(pa.ArrowInvalid):  # a row of another length
            rows = _parse_with_arrow(lines, self.separator, width) if is_plain else None
            if rows is not None:
                self.line_number += len(lines)
                return rows if self.keeps_empty_rows else _without_fillers(rows, header)
        cells, last_line = [], self.line_number + len(lines)
        for row in self._rows(lines):
            is_filler = row == header or row in self.skipped or _is_blank(row)
            if not is_filler or (self.keeps_empty_rows and len(row) == width):
                if len(row) < width or not _is_blank(row[width:]):
                    raise self.error(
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
        quote = None if self.dialect.quote == NO_QUOTE else self.dialect.quote

        def numbered() -> Iterator[str]:
            for line in chain(lines, self.lines):
                self.line_number += 1
                yield _with_literal_escapes(line, self.escape, self.separator + (quote or ""))

        try:
            self.row_start = self.line_number + 1
            for row in csv.reader(
                numbered(),
                delimiter=self.separator,
                quotechar=quote,
                quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
                escapechar=self.escape,
                skipinitialspace=True,
                strict=True,
            ):
                yield row
                self.row_start = self.line_number + 1
        except csv.Error as error:
            cause = str(error).replace("field larger than field limit", "a cell is over the limit")
            raise self.error(cause, " A quote in or above this line may be unmatched.") from None


def _with_literal_escapes(line: str, escape: str | None, special: str) -> str:
    r"""Double an escape that has nothing to escape, or `csv` would turn \N into N."""
    if not escape or escape not in line:
        return line
    escaped = special + escape + "\r\n"
    pair = f"{re.escape(escape)}(.)"
    return re.sub(pair, lambda found: escape * (found[1] not in escaped) + found[0], line)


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
