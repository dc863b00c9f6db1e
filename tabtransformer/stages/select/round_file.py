"""Writing one round: the label to fill in, the row as a person needs it, and its record."""

import logging

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.config.schema import Pipeline
from tabtransformer.errors import UserError
from tabtransformer.scoring import output
from tabtransformer.scoring.batch import common_type, converted
from tabtransformer.stages.select.history import History
from tabtransformer.storage import fs
from tabtransformer.table import rounds
from tabtransformer.table.files.join import read_rows
from tabtransformer.table.files.row_names import names_of
from tabtransformer.table.names import match
from tabtransformer.table.schema import Table
from tabtransformer.table.values import ValueType, as_written

log = logging.getLogger(__name__)

SUFFIXES = (".xlsx", ".csv", ".tsv", ".parquet")


def lies_in(uri: str, folder: str) -> bool:
    return fs.identity(uri).startswith(fs.identity(folder).rstrip("/") + "/")


def check_output(pipeline: Pipeline, uri: str) -> None:
    if not uri.lower().endswith(SUFFIXES):
        raise UserError(f"Name the output *.xlsx, *.csv or *.parquet, not {uri}.")
    if fs.exists(uri):
        raise UserError(f"{uri} exists already, and may hold labels. Name another file.")
    dialect = pipeline.data.csv.of("labeled")
    moves_header = (
        dialect.skip_rows or dialect.skip_after_header or dialect.columns or dialect.sheet
    )
    if not uri.lower().endswith(".parquet") and (moves_header or dialect.header is False):
        raise UserError(
            f"data.csv would not read {uri} back: it has one plain header. Write parquet, or move "
            "those settings to data.csv.unlabeled."
        )

    if any(lies_in(uri, folder) for folder in pipeline.data.unlabeled):
        raise UserError(f"{uri} would lie among the unlabeled shards. Name another folder.")
    if not any(lies_in(uri, source) or "*" in source for source in pipeline.data.labeled):
        log.warning(
            "%s is in no folder of data.labeled. List its folder there, or its labels go unused "
            "and its rows may be offered again.",
            uri,
        )


def _cells(shards: Table, names: list[str], rows: np.ndarray) -> pa.Table:
    schema = pa.schema((name, common_type(name, shards.columns[name])) for name in names)
    order = rows.argsort()
    parts = [
        pa.table(
            [converted(as_written(batch, field.name), field) for field in schema], schema=schema
        )
        for batch in read_rows(shards, names, rows[order])
    ]
    return pa.concat_tables(parts).take(order.argsort())


def _with_numbers(table: pa.Table, shards: Table, names: list[str]) -> pa.Table:
    """Text files hold their numbers as text, which a spreadsheet would not sort."""
    for name in names:
        if shards.columns[name].value_types.keys() == {ValueType.NUMBER}:
            cells = pl.Series(table[name])
            numbers = cells.cast(pl.Float64, strict=False)
            is_exact = (
                numbers.null_count() == cells.null_count()
                and (numbers.abs() < rounds.EXACT_DIGITS).all()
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
    rows, keys = (
        np.concatenate([chosen, random]),
        list(shards.require(pipeline.data.key, "data.key").values()),
    )
    hidden = {*keys, *match([label], shards.columns).values(), *rounds.COLUMNS}
    shown = [
        name
        for name, column in shards.columns.items()
        if name not in hidden and ValueType.NESTED not in column.value_types
    ]
    table = _cells(shards, [*keys, *shown], rows)
    blank = pl.repeat(None, len(rows), dtype=history.label_type, eager=True).to_arrow()
    table = table.add_column(len(keys), label, blank)
    record = (
        [history.last_round + 1] * len(rows),
        range(1, len(rows) + 1),
        [rounds.BY_MODEL] * len(chosen) + [rounds.AT_RANDOM] * len(random),
        names_of(shards, rows),
    )
    for name, values in zip(rounds.COLUMNS, record, strict=True):
        table = table.append_column(name, pa.array(values))
    if fs.exists(uri):
        raise UserError(f"{uri} has appeared in the meantime. Name another file.")
    if uri.lower().endswith(".xlsx"):
        fs.write(
            uri, rounds.as_workbook(_with_numbers(table, shards, shown), label, history.classes)
        )
        return
    with output.writing(uri, table.schema, pipeline.data.csv.of("labeled")) as write:
        write(table)
