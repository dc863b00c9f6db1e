"""Writing rows as parquet, CSV, TSV or a workbook. A file appears whole or not at all."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.data.arrays import cell_text
from tabtransformer.data.listing import NOTE_SUFFIXES, SPARE_SUFFIXES
from tabtransformer.data.readers.csv import CsvReader
from tabtransformer.data.schema import Table
from tabtransformer.data.sources import Files
from tabtransformer.data.values import lists_as_text
from tabtransformer.errors import UserError
from tabtransformer.storage import fs

TEXT_SUFFIXES, WORKBOOK = (".csv", ".tsv"), ".xlsx"
FIRST_SCORES = {"prediction", "hint_score", "embedding", "embedding_0"}  # every output has one
_FORMULA = r"^(\s*[=+@\-＝＋＠－]|[\t\r])"  # noqa: RUF001  # spreadsheets take the wide signs too
EXACT_DIGITS = 10**15  # a spreadsheet rounds longer numbers
COLUMN_WIDTHS = 8, 60
_UNSAFE = r'^$|["\r\n]|[,;\t|]\s*[=+@\-]'  # in a cell without quotes
_NUMBER = r"^-[0-9]+(\.[0-9]+)?$"


def is_text(uri: str) -> bool:
    return uri.lower().endswith(TEXT_SUFFIXES)


def check_name(uri: str) -> None:
    others = (*NOTE_SUFFIXES, *SPARE_SUFFIXES, ".jsonl", ".gz", ".bz2", ".zst")
    if uri.lower().endswith(others):
        raise UserError(
            f"Name the output *.parquet, *.csv or *.tsv, or end a folder's name with /, not {uri}."
        )


def check_list_name(uri: str) -> None:
    if not uri.lower().endswith((WORKBOOK, ".parquet", *TEXT_SUFFIXES)):
        raise UserError(f"Name the list *.xlsx, *.csv, *.tsv or *.parquet, not {uri}.")


@dataclass(frozen=True)
class TextStyle:
    """How a CSV file is written, so that it opens where its input did."""

    separator: str = ","
    decimal_comma: bool = False
    encoding: str = "utf-8"
    is_verbatim: bool = False  # cells get no apostrophe, and quotes only where they need them

    @classmethod
    def like(cls, table: Table) -> Self:
        """Return the style of a table's first file, in UTF-8."""
        own = table.dialect.separator or ","
        return cls(own if own != "\t" and own.isascii() else ",", table.dialect.decimal_mark == ",")

    @classmethod
    def as_it_is(cls, table: Table) -> Self:
        """Return the style for a copy of a whole table. A CSV file's cells stay as they are."""
        is_csv = all(isinstance(shard.reader, CsvReader) for shard in table.shards)
        style = replace(cls.like(table), is_verbatim=is_csv)
        if is_csv and table.files:  # Excel reads UTF-8 only after a byte-order mark
            filesystem, path = fs.locate(table.files[0].uri)
            with filesystem.open_input_stream(path) as file:
                is_marked = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
            if is_marked or codecs.lookup(table.dialect.encoding).name != "utf-8":
                return replace(style, encoding="utf-8-sig")
        return style

    @classmethod
    def readable_as(cls, files: Files) -> Self:
        """Return a style that is read back rightly under the user's settings for these files."""
        given = files.dialect
        separator = given.separator if given.separator in (";", "|") else ","
        return cls(separator, given.decimal_mark == ",", given.encoding)

    def separator_of(self, uri: str) -> str:
        return "\t" if uri.lower().endswith(".tsv") else self.separator


def as_plain_text(text: pl.Series) -> pl.Series:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    runs = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return ("'" + text).zip_with(runs.fill_null(False), text)


def without_apostrophes(cells: pl.Series) -> pl.Series:
    """Undo `as_plain_text`."""
    if cells.dtype != pl.String:
        return cells
    bare = cells.str.strip_prefix("'")
    return bare.zip_with(bare.str.contains(_FORMULA).fill_null(False), cells)


def _flat(table: pa.Table) -> tuple[list[str], list[pl.Series]]:
    """Return the names, and columns that CSV can hold: an embedding gets one per number."""
    names, columns = [], []
    for name, values in zip(table.column_names, table.columns, strict=True):
        series = pl.Series(values)
        if isinstance(series.dtype, pl.Array):
            names += [f"{name}_{place}" for place in range(series.dtype.size)]
            columns += series.arr.to_struct().struct.unnest().get_columns()
            continue
        if series.dtype == pl.Duration:
            series = series.dt.to_string("iso")
        if series.dtype == pl.List:
            series = lists_as_text(series)
        names.append(name)
        columns.append(series)
    return names, columns


def _verbatim(cells: pl.Series, separator: str, decimal_comma: bool, is_alone: bool) -> pl.Series:
    """Return cells as text, in quotes if they would otherwise end early or start a formula."""
    text = cells.cast(pl.String)
    if decimal_comma and cells.dtype.is_float():
        text = text.str.replace(".", ",", literal=True)
    text = text.fill_null("") if is_alone else text  # an empty line is no row
    needs_quotes = text.str.contains(separator, literal=True) | text.str.contains(_UNSAFE)
    quoted = '"' + text.str.replace_all('"', '""', literal=True) + '"'
    return quoted.zip_with(needs_quotes.fill_null(False), text)


@contextmanager
def writing(uri: str, schema: pa.Schema, style: TextStyle) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends rows. The name says whether the file is parquet or text."""
    with fs.writing(uri) as file, _appending(file, uri, schema, style) as write:
        yield write


@contextmanager
def _appending(
    file: Any, uri: str, schema: pa.Schema, style: TextStyle
) -> Iterator[Callable[[pa.Table], None]]:
    if not is_text(uri):
        with pq.ParquetWriter(file, schema) as writer:
            yield writer.write_table
        return
    separator = style.separator_of(uri)
    encode = codecs.getincrementalencoder(style.encoding)("replace").encode

    def write(columns: list[pl.Series]) -> None:
        if style.is_verbatim:
            how = separator, style.decimal_comma, len(columns) == 1
            columns = [_verbatim(each, *how) for each in columns]
        else:
            columns = [as_plain_text(each) if each.dtype == pl.String else each for each in columns]
        text = pl.DataFrame({str(at): column for at, column in enumerate(columns)}).write_csv(
            include_header=False,
            separator=separator,
            decimal_comma=style.decimal_comma and not style.is_verbatim,
            # Quotes keep another separator from starting a cell.
            quote_style="never" if style.is_verbatim else "non_numeric",
        )
        file.write(encode(text))

    write([pl.Series([name]) for name in _flat(schema.empty_table())[0]])
    yield lambda table: write(_flat(table)[1])


class _Comparison(io.RawIOBase):
    """A file that stores nothing, and notes whether what is written is what another file holds."""

    def __init__(self, other: pa.NativeFile) -> None:
        self.other, self.is_same = other, True

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self.is_same = self.is_same and self.other.read(len(content)) == bytes(content)
        return len(content)


@contextmanager
def confirming(
    uri: str, schema: pa.Schema, style: TextStyle
) -> Iterator[Callable[[pa.Table], None]]:
    """Like `writing`, but for a file that is there: leave it, and refuse unless it is the same."""
    filesystem, path = fs.locate(uri)
    refusal = UserError(
        f"{uri} holds other cells than this command gives, which would be lost. Name another "
        "output, or give --overwrite."
    )
    with filesystem.open_input_file(path) as earlier:
        with _appending(file := _Comparison(earlier), uri, schema, style) as write:

            def compare(rows: pa.Table) -> None:
                write(rows)
                if not file.is_same:
                    raise refusal

            yield compare
        if not file.is_same or earlier.read(1):
            raise refusal


def as_file(rows: pa.Table, uri: str, style: TextStyle) -> bytes:
    """Return the content of a file of this name: a workbook, text or parquet."""
    content = io.BytesIO()
    if not uri.lower().endswith(WORKBOOK):
        with _appending(content, uri, rows.schema, style) as write:
            write(rows)
        return content.getvalue()
    import xlsxwriter

    with xlsxwriter.Workbook(content, {"constant_memory": True}) as book:
        sheet = _sheet_of(book, rows)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, len(rows), rows.num_columns - 1)
    return content.getvalue()


def _sheet_of(book: Any, rows: pa.Table) -> Any:
    """Add the rows as a sheet. Only numbers are numbers in it: all else is text, and no formula."""
    sheet, as_typed = book.add_worksheet("rows"), book.add_format({"num_format": "@"})
    heading, columns = book.add_format({"bold": True}), [each.to_pylist() for each in rows.columns]
    for at, (name, cells) in enumerate(zip(rows.column_names, columns, strict=True)):
        sheet.write_string(0, at, name, heading)
        longest = max(len(str(cell)) for cell in (name, *cells))
        sheet.set_column(at, at, int(np.clip(longest + 2, *COLUMN_WIDTHS)))
    for line, row in enumerate(zip(*columns, strict=True), 1):
        for at, cell in enumerate(row):
            if _is_exact(cell):
                sheet.write_number(line, at, cell)
            elif (text := cell_text(cell)) and text.startswith("<r>") and text.endswith("</r>"):
                sheet.write_rich_string(
                    line, at, text[0], text[1], text[2:], as_typed
                )  # or it is XML
            elif text:
                sheet.write_string(line, at, text, as_typed)
    return sheet


def as_workbook(rows: pa.Table, label: str, classes: list[str], is_closed: bool) -> bytes:
    """Return an xlsx file. Only numbers are numbers in it: all else is text, and no formula.

    The label has a drop-down of the classes. If they are `is_closed`, it takes no other answer.
    """
    import xlsxwriter

    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        sheet, as_typed = _sheet_of(book, rows), book.add_format({"num_format": "@"})
        to_fill = book.add_format({"bg_color": "#fff6d5"})
        at = rows.column_names.index(label)
        if classes:
            to_fill.set_num_format("@")
            (choices := book.add_worksheet("classes")).hide()
            for line, name in enumerate(classes):
                choices.write_string(line, 0, name, as_typed)
            known = {"validate": "list", "source": f"=classes!$A$1:$A${len(classes)}"}
            other = {"error_type": "warning", "error_message": "No label so far is of this class."}
            if is_closed:
                other = {"error_message": "Choose a class, or leave the cell empty to skip it."}
            sheet.data_validation(1, at, len(rows), at, known | other)
        for line in range(1, len(rows) + 1):
            sheet.write_blank(line, at, None, to_fill)
        sheet.freeze_panes(1, at + 1)
    return content.getvalue()


def _is_exact(cell: Any) -> bool:
    return type(cell) in (int, float) and abs(cell) < EXACT_DIGITS
