"""A parquet, CSV or TSV file that is written a table at a time, and appears whole or not at all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.errors import UserError
from tabtransformer.storage import fs
from tabtransformer.table.files.listing import NOTE_SUFFIXES, SPARE_SUFFIXES
from tabtransformer.table.readers.csv.dialect import Dialect

TEXT_SUFFIXES = ".csv", ".tsv"
FIRST_SCORES = {"prediction", "embedding", "embedding_0"}  # every output has one
_FORMULA = r"^(\s*[=+@\-＝＋＠－]|[\t\r])"  # noqa: RUF001  # spreadsheets take the wide signs too
_NUMBER = r"^-[0-9]+(\.[0-9]+)?$"


def check_name(uri: str) -> None:
    others = (*NOTE_SUFFIXES, *SPARE_SUFFIXES, ".jsonl", ".gz", ".bz2", ".zst")
    if uri.lower().endswith(others):
        raise UserError(
            f"Name the output *.parquet, *.csv or *.tsv, or end a folder's name with /, not {uri}."
        )


def separator_of(uri: str, dialect: Dialect) -> str:
    """Return the input's, unless the output's name rules it out."""
    if uri.lower().endswith(".tsv"):
        return "\t"
    own = dialect.separator
    return own if own and own != "\t" and own.isascii() else ","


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
        names.append(name)
        columns.append(_as_plain_text(series) if series.dtype == pl.String else series)
    return names, columns


@contextmanager
def writing(uri: str, schema: pa.Schema, dialect: Dialect) -> Iterator[Callable[[pa.Table], None]]:
    """Text is UTF-8, with the separator and the decimal mark that the input was read with."""
    with fs.writing(uri) as file:
        if not uri.lower().endswith(TEXT_SUFFIXES):
            with pq.ParquetWriter(file, schema) as writer:
                yield writer.write_table
            return
        separator = separator_of(uri, dialect)

        def write(columns: list[pl.Series]) -> None:
            text = pl.DataFrame({str(at): column for at, column in enumerate(columns)}).write_csv(
                include_header=False,
                separator=separator,
                decimal_comma=dialect.decimal == ",",
                quote_style="non_numeric",  # so that another separator cannot start a cell
            )
            file.write(text.encode())

        write([_as_plain_text(pl.Series([name])) for name in _flat(schema.empty_table())[0]])
        yield lambda table: write(_flat(table)[1])
