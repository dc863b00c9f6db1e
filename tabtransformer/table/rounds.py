"""The files that `select` writes. Each row records how it was chosen, and where it came from."""

import io
import logging
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.errors import UserError
from tabtransformer.table.arrays import cell_text
from tabtransformer.table.files.listing import list_files
from tabtransformer.table.files.reading import read_table
from tabtransformer.table.files.scan import scan
from tabtransformer.table.readers import workbook
from tabtransformer.table.readers.csv.dialect import Dialect
from tabtransformer.table.schema import Table
from tabtransformer.table.values import as_series, as_text

log = logging.getLogger(__name__)

ROUND, ORDER, CHOSEN_BY, ROW = COLUMNS = "_round", "_order", "_chosen_by", "_row"
BY_MODEL, AT_RANDOM = "model", "random"
EXACT_DIGITS = 10**15  # a spreadsheet rounds longer numbers
COLUMN_WIDTHS = 8, 60


@dataclass(frozen=True)
class Picks:
    """Each array has an entry per row of a labeled table. Other labels are of round 0."""

    rounds: np.ndarray
    orders: np.ndarray  # within the round
    is_random: np.ndarray
    names: pl.Series  # of the rows in the shards

    @classmethod
    def read(cls, table: Table) -> Self:
        if CHOSEN_BY not in table.columns and not {ROUND, ROW} <= table.columns.keys():
            zeros = np.zeros(table.rows, dtype=np.int64)
            return cls(
                zeros, zeros, zeros > 0, pl.repeat(None, table.rows, dtype=pl.String, eager=True)
            )
        _warn_of_bare_files(table)
        batches = list(read_table(table, COLUMNS))
        text = {n: pl.concat([as_text(as_series(b[n]), n) for b in batches]) for n in COLUMNS}
        rounds, orders = (text[name].cast(pl.Int64, strict=False) for name in (ROUND, ORDER))
        is_whole = (rounds > 0) & text[CHOSEN_BY].is_in([BY_MODEL, AT_RANDOM])
        is_blank = text[ROUND].is_null() & text[CHOSEN_BY].is_null()
        is_blank &= text[ROW].is_null()
        if len(damaged := (~(is_whole.fill_null(False) | is_blank)).arg_true()):
            file = table.file_of(damaged[0])
            raise UserError(
                f"In {file.uri}, {ROUND} or {CHOSEN_BY} is missing or changed. They say whether a "
                f"row may be trained on. Restore the round, and {BY_MODEL!r} or {AT_RANDOM!r}."
            )
        is_random = (text[CHOSEN_BY] == AT_RANDOM).fill_null(False)
        rounds, orders = rounds.fill_null(0), orders.fill_null(0)
        return cls(rounds.to_numpy(), orders.to_numpy(), is_random.to_numpy(), text[ROW])

    @property
    def is_chosen(self) -> np.ndarray:
        return (self.rounds > 0) & ~self.is_random

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(
            self.rounds[rows], self.orders[rows], self.is_random[rows], self.names.gather(rows)
        )


def _warn_of_bare_files(table: Table) -> None:
    """An expert may have deleted a round's record, and its random rows would then be trained on."""
    gap = table.columns[CHOSEN_BY].first_gap if CHOSEN_BY in table.columns else None
    folders = [posixpath.dirname(file.uri) for file in table.files]
    if gap and ROW in table.columns and folders.count(posixpath.dirname(gap)) > 1:
        log.warning(
            "%s lies among rounds but lacks %s, so it counts as labels that you had already. If "
            "it is a round, restore its last four columns.",
            gap,
            CHOSEN_BY,
        )


def scan_labels(sources: tuple[str, ...], dialect: Dialect, workdir: str) -> Table:
    """Among rounds, a workbook is a shard like any other."""

    def is_round(uri: str) -> bool:
        with suppress(UserError):
            return CHOSEN_BY in scan([uri], dialect, workdir).columns
        return False

    uris = [file.uri for file in list_files(sources, with_workbooks=True, quietly=True)]
    is_mixed = len({uri.lower().endswith(workbook.SUFFIXES) for uri in uris}) > 1
    return scan(sources, dialect, workdir, with_workbooks=is_mixed and any(map(is_round, uris)))


def as_workbook(rows: pa.Table, label: str, classes: list[str]) -> bytes:
    """Return an xlsx file. Only numbers are numbers in it: all else is text, and no formula."""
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
            warning = {
                "error_type": "warning",
                "error_message": "No label so far is of this class.",
            }
            sheet.data_validation(1, at, len(rows), at, known | warning)
        for line in range(1, len(rows) + 1):
            sheet.write_blank(line, at, None, to_fill)
        sheet.freeze_panes(1, at + 1)
    return content.getvalue()


def _is_exact(cell: Any) -> bool:
    return type(cell) in (int, float) and abs(cell) < EXACT_DIGITS
