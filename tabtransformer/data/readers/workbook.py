"""A sheet of an Excel or OpenDocument workbook. It is parsed as if it were saved as CSV."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tabtransformer.data.arrays import cell_text
from tabtransformer.data.names import match
from tabtransformer.data.notation import POINT, Survey
from tabtransformer.data.readers import layout
from tabtransformer.data.readers.base import File, TextReader
from tabtransformer.data.readers.csv import TextTable, open_zip
from tabtransformer.errors import UserError, listing, setting, suggestion
from tabtransformer.storage import fs

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_AS_CSV = {"separator": ",", "quote": '"', "escape": None}

Cells = list[list[Any]]


class WorkbookReader(TextReader):
    @staticmethod
    def recognises(file: File, first_bytes: bytes) -> bool:
        if not first_bytes.startswith(b"PK\x03\x04"):
            return first_bytes.startswith(_OLD_OFFICE)
        with open_zip(file.uri) as archive:
            return any(name.startswith(("xl/", "mimetype")) for name in archive.namelist())

    def copy_key(self, file: File) -> Any:
        return self.dialect.model_dump(exclude_unset=True), sorted(self.expected)

    def headers(self, file: File) -> dict[str | None, list[str]]:
        with _opened(file.uri) as (_, sheets, _):
            return {name: self._layout(sheet)[1] for name, sheet in sheets.items()}

    def batches(self, file: File, survey: Survey) -> Iterator[dict[str, Any]]:
        with _opened(file.uri) as (content, sheets, visible):
            name = self._sheet_name(file.uri, sheets, visible, survey)
            cells, found = _cells(sheets[name]), self._layout(sheets[name])[0]
            source = f"{file.uri} (sheet {name!r})"
            uncalculated = _add_what_excel_knows(content, name, cells)
        survey.layout |= {key: found[key] for key in found.keys() - _AS_CSV} | {"sheet": name}
        text = io.StringIO("".join(map(self._line, cells)), newline="")
        table = TextTable(source, text, self.dialect.but(**found | _AS_CSV), survey.warnings)
        for place, column in enumerate(table.names):
            if place in uncalculated:
                survey.faults[column] = (
                    f"{source} has formulas that were never calculated, as in cell "
                    f"{uncalculated[place]}. Open it in a spreadsheet and save it, or write values."
                )
            # A true number's point is no thousands mark.
            if any(isinstance(row[place], float) and row[place] % 1 for row in cells):
                survey.votes[column] = {POINT: ""}
        yield from table.batches()

    def _layout(self, sheet: Any) -> tuple[dict[str, Any], list[str]]:
        first = _cells(sheet, self.dialect.skip_rows + layout.HEAD_LINES)
        lines = io.StringIO("".join(map(self._line, first)), newline="").readlines()
        return layout.find_layout(lines, self.dialect.but(**_AS_CSV), self.expected, ",")

    def _sheet_name(
        self, uri: str, sheets: dict[str, Any], visible: list[str], survey: Survey
    ) -> str:
        """Return the user's sheet, or else the first that has the most of the expected columns."""
        if (wanted := self.dialect.sheet) is not None:
            numbered = {str(number): name for number, name in enumerate(visible, 1)}
            if name := match([wanted], sheets).get(wanted) or numbered.get(wanted):
                return name
            hint = suggestion(wanted, sheets) or f" It has {listing(sheets)}."
            raise UserError(f"{uri} has no sheet {wanted!r}.{hint}")
        filled = [name for name in visible if sheets[name].height] or list(sheets)[:1]
        found = {n: len(match(self.expected, self._layout(sheets[n])[1])) for n in filled}
        name, *others = (each for each in filled if found[each] == max(found.values()))
        if others:
            survey.warnings.append(
                f"Read the sheet {name!r} of {uri}, which also has {listing(others)}. To choose, "
                f"give {setting('sheet', 'NAME')}."
            )
        return name

    def _line(self, row: list[Any]) -> str:
        """Return a row as CSV. Numbers get the user's decimal mark, which the sheet's text has."""
        cells, mark = [cell_text(cell) or "" for cell in row], self.dialect.decimal_mark or POINT
        for place, cell in enumerate(row):
            if isinstance(cell, float):
                cells[place] = cells[place].replace(POINT, mark)
        csv.writer(line := io.StringIO()).writerow(cells)
        return line.getvalue()


@contextmanager
def _opened(uri: str) -> Iterator[tuple[bytes, dict[str, Any], list[str]]]:
    """Yield a workbook's bytes, its sheets of cells by name, and the names of the visible ones."""
    import python_calamine as calamine

    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content := fs.read(uri)))
        own = [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
        visible = [s.name for s in own if s.visible == calamine.SheetVisibleEnum.Visible]
        yield content, {s.name: book.get_sheet_by_name(s.name) for s in own}, visible
    except calamine.CalamineError as error:
        raise UserError(f"Cannot read {uri} as a workbook: {error}.") from error


def _cells(sheet: Any, rows: int | None = None) -> Cells:
    """Return a sheet's rows. Cells that are merged downwards hold their value in every row."""
    cells = sheet.to_python(False, rows)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in cells[top + 1 : bottom + 1]:
            row[left : left + 1] = cells[top][left : left + 1]
    return cells


def _add_what_excel_knows(content: bytes, name: str, cells: Cells) -> dict[int, str]:
    """Apply an xlsx sheet's formats such as 00000, and blank its tables' totals.

    Returns, by column, a cell whose formula was never calculated.
    calamine gives none of these. openpyxl is much slower, so it opens only workbooks with some.
    """
    if not content.startswith(b"PK"):
        return {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = b"".join(archive.read(n) for n in archive.namelist() if re.match(r"xl/.*\.xml$", n))
    if not re.search(rb'formatCode="00|totalsRowCount="1|<(\w+:)?f[ >]', parts):
        return {}
    import openpyxl

    with warnings.catch_warnings(action="ignore"):
        sheet = openpyxl.load_workbook(io.BytesIO(content))[name]
    for table in sheet.tables.values():
        if table.totalsRowCount and (last := int(re.sub(r".*\D", "", table.ref))) <= len(cells):
            cells[last - 1] = [""] * len(cells[last - 1])
            for cell in sheet[last]:
                cell.value = None
    formulas: dict[int, str] = {}
    has_results = False
    for line, row in zip(sheet.iter_rows(min_row=1, min_col=1), [*cells, []], strict=False):
        for place, cell in enumerate(line):
            value = row[place] if place < len(row) else ""
            if cell.data_type == "f":
                formulas.setdefault(place, cell.coordinate)
                has_results |= bool(value)
            if (
                isinstance(value, float)
                and not value % 1
                and re.fullmatch("00+", cell.number_format)
            ):
                row[place] = f"{int(value):0{len(cell.number_format)}}"
    # A library stores 0 or nothing as a result, and only Excel gives an empty text a type.
    is_stale = b'fullCalcOnLoad="1"' in parts or re.search(rb"</f><v( ?/>|></v>)", parts)
    return formulas if is_stale and not (has_results or b't="str"><f' in parts) else {}
