"""A round as a workbook for an expert to fill in."""

import io
from typing import Any

import numpy as np
import pyarrow as pa

from tabtransformer.table.arrays import cell_text

EXACT_DIGITS = 10**15  # a spreadsheet rounds longer numbers
COLUMN_WIDTHS = 8, 60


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
