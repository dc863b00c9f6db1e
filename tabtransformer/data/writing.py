"""Writing rows as parquet, CSV, TSV or a workbook. A file appears whole or not at all."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.data.arrays import cell_text
from tabtransformer.data.listing import NOTE_SUFFIXES, SPARE_SUFFIXES
from tabtransformer.data.schema import Table
from tabtransformer.data.sources import Files
from tabtransformer.data.values import lists_as_text
from tabtransformer.errors import UserError
from tabtransformer.storage import fs

TEXT_SUFFIXES = ".csv", ".tsv"
FIRST_SCORES = {"prediction", "embedding", "embedding_0"}  # every output has one
_FORMULA = r"^(\s*[=+@\-＝＋＠－]|[\t\r])"  # noqa: RUF001  # spreadsheets take the wide signs too
EXACT_DIGITS = 10**15  # a spreadsheet rounds longer numbers
COLUMN_WIDTHS = 8, 60
_NUMBER = r"^-[0-9]+(\.[0-9]+)?$"


def check_name(uri: str) -> None:
    others = (*NOTE_SUFFIXES, *SPARE_SUFFIXES, ".jsonl", ".gz", ".bz2", ".zst")
    if uri.lower().endswith(others):
        raise UserError(
            f"Name the output *.parquet, *.csv or *.tsv, or end a folder's name with /, not {uri}."
        )


@dataclass(frozen=True)
class TextStyle:
    """How a CSV file is written, so that it opens where its input did."""

    separator: str = ","
    decimal_comma: bool = False
    encoding: str = "utf-8"

    @classmethod
    def like(cls, table: Table) -> Self:
        """Return the style of a table's first file, in UTF-8."""
        own = table.dialect.separator or ","
        return cls(own if own != "\t" and own.isascii() else ",", table.dialect.decimal_mark == ",")

    @classmethod
    def readable_as(cls, files: Files) -> Self:
        """Return a style that is read back rightly under the user's settings for these files."""
        given = files.dialect
        separator = given.separator if given.separator in (";", "|") else ","
        return cls(separator, given.decimal_mark == ",", given.encoding)

    def separator_of(self, uri: str) -> str:
        return "\t" if uri.lower().endswith(".tsv") else self.separator


def _as_plain_text(text: pl.Series) -> pl.Series:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    runs = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return ("'" + text).zip_with(runs.fill_null(False), text)


def without_apostrophes(cells: pl.Series) -> pl.Series:
    """Undo `_as_plain_text`."""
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
        columns.append(_as_plain_text(series) if series.dtype == pl.String else series)
    return names, columns


@contextmanager
def writing(uri: str, schema: pa.Schema, style: TextStyle) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends rows. The name says whether the file is parquet or text."""
    with fs.writing(uri) as file:
        if not uri.lower().endswith(TEXT_SUFFIXES):
            with pq.ParquetWriter(file, schema) as writer:
                yield writer.write_table
            return
        separator = style.separator_of(uri)
        encode = codecs.getincrementalencoder(style.encoding)("replace").encode

        def write(columns: list[pl.Series]) -> None:
            text = pl.DataFrame({str(at): column for at, column in enumerate(columns)}).write_csv(
                include_header=False,
                separator=separator,
                decimal_comma=style.decimal_comma,
                quote_style="non_numeric",  # so that another separator cannot start a cell
            )
            file.write(encode(text))

        write([_as_plain_text(pl.Series([name])) for name in _flat(schema.empty_table())[0]])
        yield lambda table: write(_flat(table)[1])


def as_workbook(rows: pa.Table, label: str, classes: list[str], is_closed: bool) -> bytes:
    """Return an xlsx file. Only numbers are numbers in it: all else is text, and no formula.

    The label has a drop-down of the classes. If they are `is_closed`, it takes no other answer.
    """
    import xlsxwriter

    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        sheet, as_typed = book.add_worksheet("rows"), book.add_format({"num_format": "@"})
        heading, to_fill = book.add_format({"bold": True}), book.add_format({"bg_color": "#fff6d5"})
        for at, name in enumerate(rows.column_names):
            sheet.write_string(0, at, name, heading)
            cells = rows[name].to_pylist()
            for line, cell in enumerate(cells, 1):
                if _is_exact(cell):
                    sheet.write_number(line, at, cell)
                elif text := cell_text(cell):
                    sheet.write_string(line, at, text, as_typed)
            longest = max(len(str(cell)) for cell in (name, *cells))
            sheet.set_column(at, at, int(np.clip(longest + 2, *COLUMN_WIDTHS)))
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
