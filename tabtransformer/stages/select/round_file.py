"""Writing one round: the label to fill in, the row as a person needs it, and its record."""

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.config.schema import Pipeline
from tabtransformer.errors import UserError
from tabtransformer.labels import records
from tabtransformer.labels.workbook import EXACT_DIGITS, as_workbook
from tabtransformer.scoring import output
from tabtransformer.stages.select.history import History
from tabtransformer.storage import fs
from tabtransformer.table.files.listing import would_list
from tabtransformer.table.files.row_names import names_of
from tabtransformer.table.names import match
from tabtransformer.table.readers.csv.dialect import Dialect
from tabtransformer.table.schema import Table
from tabtransformer.table.values import WRITTEN, ValueType

SUFFIXES = (".xlsx", ".csv", ".tsv", ".parquet")


def check_output(pipeline: Pipeline, uri: str) -> None:
    if not uri.lower().endswith(SUFFIXES):
        raise UserError(f"Name the output *.xlsx, *.csv or *.parquet, not {uri}.")
    if fs.exists(uri):
        raise UserError(f"{uri} exists already, and may hold labels. Name another file.")
    if any(would_list(source, uri) for source in pipeline.data.unlabeled):
        raise UserError(f"{uri} would lie among the unlabeled shards. Name another folder.")
    if not any(would_list(source, uri) for source in pipeline.data.labeled):
        raise UserError(
            f"data.labeled would not include {uri}, so its labels would go unused. Name another "
            "file, or list its folder there too, as in `labeled: [labeled.csv, labels]`."
        )


def _with_numbers(table: pa.Table, shards: Table, names: list[str]) -> pa.Table:
    """Text files hold their numbers as text, which a spreadsheet would not sort."""
    for name in names:
        if shards.columns[name].value_types.keys() == {ValueType.NUMBER}:
            cells = pl.Series(table[name])
            numbers = cells.cast(pl.Float64, strict=False)
            is_exact = (
                numbers.null_count() == cells.null_count() and (numbers.abs() < EXACT_DIGITS).all()
            )
            if cells.dtype == pl.String and is_exact:
                table = table.set_column(table.column_names.index(name), name, numbers.to_arrow())
    return table


def write_round(
    pipeline: Pipeline,
    label: str,
    shards: Table,
    history: History,
    chosen: np.ndarray,
    random: np.ndarray,
    uri: str,
) -> None:
    """The record comes first: a file without it would have ids that lead nowhere."""
    positions, number = np.concatenate([chosen, random]), history.last_round + 1
    keys = list(shards.require(pipeline.data.key, "data.key").values())
    kept = [
        name for name in shards.flat_columns if name not in match([label], shards.columns).values()
    ]
    shown = [name for name in kept if name not in (*keys, *records.OWN_COLUMNS)]
    rows, label_ids = (
        records.copy_rows(shards, kept, positions),
        records.new_label_ids(number, len(positions)),
    )

    def as_written(names: list[str]) -> dict[str, pa.ChunkedArray]:
        return {n: rows[WRITTEN + n if WRITTEN + n in rows.column_names else n] for n in names}

    blank = pl.repeat(None, len(rows), dtype=history.label_type, eager=True).to_arrow()
    how = {
        records.ROUND: [number] * len(rows),
        records.ORDER: range(1, len(rows) + 1),
        records.CHOSEN_BY: [records.BY_MODEL] * len(chosen) + [records.AT_RANDOM] * len(random),
    }
    table = pa.table(
        as_written(keys) | {records.LABEL_ID: label_ids, label: blank} | as_written(shown) | how
    )
    if fs.exists(uri):
        raise UserError(f"{uri} has appeared in the meantime. Name another file.")
    names = names_of(shards, positions)
    record = records.write_record(rows, label, number, uri, len(chosen), label_ids, names)
    try:
        if uri.lower().endswith(".xlsx"):
            named = list(pipeline.data.classes)
            table = _with_numbers(table, shards, shown)
            fs.write(uri, as_workbook(table, label, named or history.classes, bool(named)))
        else:
            _write(table, uri, pipeline.data.csv.of("labeled"))
    except BaseException:
        fs.delete(record)
        raise


def _write(table: pa.Table, uri: str, dialect: Dialect) -> None:
    """Text gets the encoding that it will be read with. The record has what that cannot hold."""
    separator = dialect.separator if dialect.separator in (";", "|") else None
    with output.writing(uri, table.schema, dialect.but(separator=separator)) as write:
        write(table)
    if dialect.encoding != "utf-8" and not uri.lower().endswith(".parquet"):
        fs.write(uri, fs.read(uri).decode().encode(dialect.encoding, "replace"))
