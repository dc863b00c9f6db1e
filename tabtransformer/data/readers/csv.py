"""CSV and TSV files, plain or in a zip file.

Arrow parses a block of lines at a time. It has no option for a space before a quote, for an empty
cell too many or for naming the line of a stray quote, so Python's `csv` parses blocks with those.
"""

import csv
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tabtransformer.data.cells import are_quantities
from tabtransformer.data.dialect import NAME_THE_COLUMNS, NO_QUOTE, Dialect
from tabtransformer.data.notation import Survey
from tabtransformer.data.readers import layout
from tabtransformer.data.readers.base import File, TextReader, naming_bad_text
from tabtransformer.data.values import LONGEST_CELL, LONGEST_LINE, MOST_COLUMNS
from tabtransformer.errors import UserError, listing, setting
from tabtransformer.storage import fs

BLOCK_CHARACTERS = 1 << 23  # a block becomes a row group
_AROUND = " \t\r\n\xa0\ufeff"  # a header that comes again may have a byte-order mark
_CODED = pa.dictionary(pa.int32(), pa.string())
_ZIP_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, pa.ArrowInvalid


class CsvReader(TextReader):
    @staticmethod
    def recognises(file: File, first_bytes: bytes) -> bool:
        return True

    @contextmanager
    def open(self, file: File, survey: Survey) -> Iterator[tuple[str, TextIO]]:
        """Yield the file's name for messages, and its text."""
        with fs.open_text(file.uri, self.dialect.encoding) as text:
            yield file.uri, text

    def _layout(self, file: File) -> tuple[dict[str, Any], list[str]]:
        csv.field_size_limit(LONGEST_CELL)
        with naming_bad_text(file.uri, self.dialect.encoding), self.open(file, Survey()) as own:
            name, text = own
            head = text.read(layout.HEAD_CHARACTERS).removeprefix("\ufeff")
            lines = io.StringIO(head, newline="").readlines()
            if "\0" in "".join(lines[:1]):
                raise UnicodeError
        lines = lines[: self.dialect.skip_rows + layout.HEAD_LINES]
        usual = "\t" if ".tsv" in name.lower().rpartition("/")[2] else ","
        return layout.find_layout(lines, self.dialect, self.expected, usual)

    def copy_key(self, file: File) -> Any:
        return self.settings(), self._layout(file)[0], sorted(self.dialect.model_fields_set)

    def headers(self, file: File) -> dict[str | None, list[str]]:
        return {None: self._layout(file)[1]}

    def batches(self, file: File, survey: Survey) -> Iterator[dict[str, pa.DictionaryArray]]:
        survey.layout |= (found := self._layout(file)[0])
        with naming_bad_text(file.uri, self.dialect.encoding), self.open(file, survey) as own:
            table = TextTable(*own, self.dialect.but(**found), survey.warnings)
            table.may_doubt_quotes = "quote" not in self.dialect.model_fields_set
            table.tells_of_units = not self.dialect.skip_after_header
            yield from table.batches()


class ZipReader(CsvReader):
    """A zip file that holds one CSV or TSV file."""

    @staticmethod
    def recognises(file: File, first_bytes: bytes) -> bool:
        return first_bytes.startswith((b"PK\x03\x04", b"PK\x05\x06"))

    @contextmanager
    def open(self, file: File, survey: Survey) -> Iterator[tuple[str, TextIO]]:
        with open_zip(file.uri) as archive:
            files = [each.filename for each in archive.infolist() if not each.is_dir()]
            files = [
                name for name in files if not name.rpartition("/")[2].startswith(".")
            ]  # macOS's
            tables = [name for name in files if name.lower().endswith((".csv", ".tsv"))] or files
            if len(tables) != 1 or tables[0].lower().endswith((".json", ".jsonl")):
                held = listing(tables) or "no file"
                raise UserError(f"{file.uri} holds {held}, not one CSV file. Unpack it first.")
            if others := [each for each in files if each != tables[0]]:
                survey.warnings.append(f"Read {tables[0]!r} of {file.uri}, not {listing(others)}.")
            text = io.TextIOWrapper(archive.open(tables[0]), self.dialect.encoding, newline="")
            yield f"{file.uri}/{tables[0]}", text


@contextmanager
def open_zip(uri: str) -> Iterator[zipfile.ZipFile]:
    filesystem, path = fs.locate(uri)
    try:
        with filesystem.open_input_file(path) as handle, zipfile.ZipFile(handle) as archive:
            yield archive
    except _ZIP_DAMAGE as error:
        cause = "it needs a password" if "password" in str(error) else error
        raise UserError(f"Cannot read {uri} as a zip file: {cause}.") from error


def request_columns(text: TextIO) -> dict[str, pl.Series]:
    """Return the columns of a request's CSV. A row of empty cells keeps its place."""
    table = TextTable("The request", text, Dialect(separator=","), [])
    rows = pa.concat_tables(table.blocks(is_request=True))
    return {n: pl.Series(c.cast(pa.string())) for n, c in zip(table.names, rows, strict=True)}


class TextTable:
    """The rows of a text whose layout is known, as text."""

    may_doubt_quotes, tells_of_units = False, True

    def __init__(self, name: str, text: TextIO, dialect: Dialect, warnings: list[str]) -> None:
        self.name, self.text, self.dialect, self.warnings = name, text, dialect, warnings
        self.separator, self.line = dialect.separator or ",", 0  # the last line that was parsed
        if self.separator in (dialect.quote, dialect.escape):
            raise UserError(f"The separator {self.separator!r} cannot also quote or escape.")
        csv.field_size_limit(LONGEST_CELL)
        for _ in islice(self._lines([]), dialect.skip_rows):
            pass
        filled = (row for row in self._rows([]) if any(map(str.strip, row)))
        if (first := next(filled, None)) is None:
            raise UserError(f"{name} holds no table: it is empty, or all of it was skipped.")
        self.first, self.names = first, self._names(first)
        self.headings = [first, *islice(filled, dialect.skip_after_header)] * dialect.has_header

    def batches(self) -> Iterator[dict[str, pa.DictionaryArray]]:
        """Yield at least one batch of columns."""
        for units in self.headings[1:2] if self.tells_of_units else ():
            shown = listing(filter(None, units), 3)
            self.warnings.append(
                f"Left out the row below the header of {self.name}, with {shown}. If it is data, "
                f"give {setting('skip_after_header', 0)}."
            )
        for rows in self.blocks():
            yield {n: cells.combine_chunks() for n, cells in zip(self.names, rows, strict=True)}

    def blocks(self, is_request: bool = False) -> Iterator[pa.Table]:
        width = len(self.names)
        held, is_last = _frame([] if self.headings else [self.first], width), False
        is_first = True
        while not is_last:
            block, start = self.text.read(BLOCK_CHARACTERS), self.line
            is_last, block = len(block) < BLOCK_CHARACTERS, block + self._read_line()
            for _ in range(100 if '"' in block and block.count('"') % 2 else 0):
                block += (line := self._read_line())  # to the end of a quoted cell
                if line.count('"') % 2:
                    break
            block = self._without_notes(block) if is_last and not is_request else block
            rows = self._with_arrow(block) if self.dialect.escape is None else None
            rows = self._with_csv(block) if rows is None else rows
            if not is_request:
                rows = self._without_fillers(rows, block, start)
            if len(rows) and len(held) > 1:
                yield held
                held, is_first = held[:0], False
            held = pa.concat_tables([held, rows]) if len(held) else rows
        if not is_request and layout.ends_in_totals(held, is_first):
            self.warnings.append(f"Left out the last row of {self.name}, which holds totals.")
            held = held[: len(held) - 1]
        if not is_request and (cell := layout.totals_among(held)):
            self.warnings.append(
                f"The row {cell!r} of {self.name} is read as data. If it is a total, delete it."
            )
        yield held

    def _error(self, cause: str, remedy: str = "") -> UserError:
        return UserError(f"{self.name}, line {self.line}: {cause}.{remedy}")

    def _names(self, first: list[str]) -> list[str]:
        if len(first) > MOST_COLUMNS:
            raise self._error(f"{len(first):,} columns, and the limit is {MOST_COLUMNS:,}")
        names = [cell.strip() if self.dialect.has_header else "" for cell in first]
        if given := self.dialect.columns:
            if len(given) > len(first) or any(map(str.strip, first[len(given) :])):
                raise self._error(f"{len(first)} cells, but {len(given)} columns are named")
            names = list(given)
        names = [name or f"column_{place}" for place, name in enumerate(names, 1)]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            advice = NAME_THE_COLUMNS if are_quantities(pl.Series(names)).any() else ""
            raise self._error(f"more than one column is named {listing(repeated)}", advice)
        return names

    def _read_line(self) -> str:
        if len(line := self.text.readline(LONGEST_LINE)) >= LONGEST_LINE:
            self.line += 1
            raise self._error(f"a line reaches the limit of {LONGEST_LINE:,} characters")
        return line

    def _lines(self, first: Iterable[str]) -> Iterator[str]:
        """Yield these lines, and then the rest of the text."""
        for line in chain(first, iter(self._read_line, "")):
            self.line += 1
            yield line.removeprefix("\ufeff") if self.line == 1 else line

    def _rows(self, first: Iterable[str]) -> Iterator[list[str]]:
        options, lines = layout.csv_options(self.dialect), self._lines(first)
        if escape := options["escapechar"]:  # it escapes only these, so that \N stays
            kept = self.separator + self.dialect.quote[:1] + escape + "\r\n"
            pair = re.compile(f"{re.escape(escape)}(.)")
            lines = (pair.sub(lambda m: escape * (m[1] not in kept) + m[0], x) for x in lines)
        try:
            yield from csv.reader(lines, strict=True, **options)
        except csv.Error as error:
            if "field limit" in str(error):
                raise self._error(
                    f"a cell is over the limit of {LONGEST_CELL:,} characters"
                ) from None
            remedy = (
                f" If quotes are only text here, give {setting('quote', NO_QUOTE)}; if a backslash "
                "comes before them, --escape '\\'."
            )
            raise self._error("a quote in or above this line is unmatched", remedy) from None

    def _with_csv(self, block: str) -> pa.Table:
        lines, rows, width = io.StringIO(block, newline="").readlines(), [], len(self.names)
        end = self.line + len(lines)
        for row in self._rows(lines) if lines else ():
            if len(row) >= width and not any(map(str.strip, row[width:])):
                rows.append(row)
            elif any(map(str.strip, row)) and row not in self.headings:
                remedy = " Put quotes around a cell that holds the separator."
                if width == 1 or self.line <= self.dialect.skip_rows + 2:
                    other = setting("separator", ";") if width == 1 else setting("skip_rows", "N")
                    remedy = f" Name every column in the header, or give {other}."
                raise self._error(f"{len(row)} cells, where the table has {width} columns", remedy)
            if self.line >= end:  # a quoted cell may have run past the block
                break
        return _frame(rows, width)

    def _with_arrow(self, block: str) -> pa.Table | None:
        """Return None where Arrow would give other cells than `csv`, or miss a limit."""
        if not self.separator.isascii() or self.separator == " " or self.dialect.quote != '"':
            return None
        content = f"\n{block}".encode()  # Arrow would drop a byte-order mark at the very start
        ends = rf"\x{ord(self.separator):02x}\r\n"
        cell, has_quotes = rf'(?:"(?:[^"]|"")*"|[^"{ends}]*)', '"' in block
        if (
            has_quotes
            and not pc.match_substring_regex(content, rf"^{cell}(?:[{ends}]{cell})*$").as_py()
        ):
            return None
        names = list(map(str, range(len(self.names))))
        with suppress(pa.ArrowInvalid):  # a row of another length
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(
                    column_names=names, block_size=len(content), use_threads=False
                ),
                pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=has_quotes),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, _CODED)),
            )
            lengths = (pc.binary_length(part.dictionary) for own in table for part in own.chunks)
            if all((pc.max(each).as_py() or 0) < LONGEST_CELL for each in lengths):
                self.line += content.count(b"\n") - 1 or content.count(b"\r")
                return table
        return None

    def _without_notes(self, block: str) -> str:
        """Cut off what follows the table: a code fence, or lines of words after an empty row."""
        gaps, mark = f"[{re.escape(self.separator)} ]*", re.escape(self.separator)
        words = rf'[^"\r\n{mark}]*'
        note = rf'("[^"\r\n]*[ :][^"\r\n]*"|{words}[^\W\d](:| \w+ ){words})'
        ending = rf"\n({gaps}\r?\n({note}?{gaps}(\r?\n|$)){{1,12}}|```\s*)\Z"
        start = max(len(block) - 2000, 0)
        found = re.compile(ending).search(block, start) if len(self.names) > 1 else None
        if not found or not (text := found[1].strip(f"{self.separator} \r\n")):
            return block
        self.warnings.append(f"Left out the note {text[:40]!r} below the table of {self.name}.")
        return block[: found.start() + 1]

    def _without_fillers(self, rows: pa.Table, block: str, start: int) -> pa.Table:
        """Leave out empty rows, and the header where it comes again, as in joined files."""
        is_filler = is_empty = _equals(rows, [""] * rows.num_columns)
        for heading in self.headings:
            is_filler = is_filler | _equals(rows, heading)
        if is_empty.any() or rows.num_columns == 1:
            bare = f'[{re.escape(self.separator)}" ]*'
            if found := re.search(
                rf"(?m)^{bare}\r?\n(?=\s*[^\s{re.escape(self.separator)}])", block
            ):
                line = start + block.count("\n", 0, found.start()) + 1
                self.warnings.append(
                    f"Left out the empty rows of {self.name}, as at line {line}. The numbers of "
                    "later rows do not count them."
                )
        if len(rows) < self.line - start and self.may_doubt_quotes:
            self._check_quoted_lines(rows)
        return rows.filter(~is_filler) if is_filler.any() else rows

    def _check_quoted_lines(self, rows: pa.Table) -> None:
        """A quote that is only text, as in 24", turns the rows up to the next one into one cell."""
        for place, column in enumerate(rows if rows.num_columns > 1 else ()):
            distinct = pl.Series(column.combine_chunks().dictionary)
            for cell in distinct.filter(distinct.str.contains("[\r\n]")):
                first, *middle, last = (x.count(self.separator) for x in re.split("\r\n?|\n", cell))
                if last == place and {first + last, *middle} == {rows.num_columns - 1}:
                    message = (
                        f"In {self.name}, the quoted cell that starts with {cell[:30]!r} holds "
                        "lines that look like rows. If its quotes are only text, give "
                        f"{setting('quote', NO_QUOTE)}; if not, --quote '{self.dialect.quote}'."
                    )
                    if middle or self.separator == "\t":  # a comma in a second line is usual
                        raise UserError(message)
                    self.warnings.append(message)
                    return


def _frame(rows: list[list[str]], width: int) -> pa.Table:
    return pa.table({str(at): pa.array([row[at] for row in rows], _CODED) for at in range(width)})


def _equals(rows: pa.Table, cells: list[str]) -> np.ndarray:
    """Say of each row whether it has these cells, but for spaces around them."""
    same = np.ones(len(rows), dtype=bool)
    for column, cell in zip(rows, cells, strict=False):
        if not same.any():
            break
        coded = column.combine_chunks()
        is_cell = pl.Series(coded.dictionary).str.strip_chars(_AROUND) == cell.strip(_AROUND)
        same &= is_cell.to_numpy()[coded.indices.to_numpy()]
    return same
