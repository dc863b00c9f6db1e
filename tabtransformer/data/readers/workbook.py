"""A sheet of an Excel or OpenDocument workbook. It is parsed as if it were saved as CSV."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from tabtransformer.data.arrays import cell_text
from tabtransformer.data.dialect import Dialect, setting
from tabtransformer.data.names import match
from tabtransformer.data.readers.base import File
from tabtransformer.data.readers.csv import CsvReader
from tabtransformer.data.readers.diagnosis import Text
from tabtransformer.errors import UserError, listing, suggestion
from tabtransformer.storage import fs

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_PARTS = b"[Content_Types].xml", b"_rels/", b"docProps/", b"xl/", b"mimetype"


class WorkbookReader(CsvReader):
    suffixes: ClassVar = ()

    @staticmethod
    def recognises(first_bytes: bytes) -> bool:
        """Newer workbooks are zip files, which have their first part's name at byte 30."""
        is_zipped = first_bytes.startswith(b"PK\x03\x04") and first_bytes.startswith(_PARTS, 30)
        return is_zipped or first_bytes.startswith(_OLD_OFFICE)

    def open(self, file: File, warnings: list[str]) -> tuple[Text, Dialect]:
        import python_calamine as calamine

        with _opened(file.uri) as (book, sheets):
            visible = [s.name for s in sheets if s.visible == calamine.SheetVisibleEnum.Visible]
            if self.dialect.sheet is None:
                filled = [name for name in visible if book.get_sheet_by_name(name).height]
                name, *others = filled or book.sheet_names[:1]
                if others:
                    warnings.append(
                        f"Read the sheet {name!r} of {file.uri}, which also has {listing(others)}. "
                        f"To choose, give {setting('sheet', 'NAME')}."
                    )
            else:
                name = _find(self.dialect.sheet, [s.name for s in sheets], visible, file.uri)
            rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        text = Text(f"{file.uri} (sheet {name!r})", lambda _: map(self._line, rows), is_sheet=True)
        return text, self.dialect.but(separator=",", quote='"', escape=None, encoding="utf-8")

    def _line(self, row: list[Any]) -> str:
        """Numbers get the user's decimal mark, which the sheet's text may need."""
        cells = [cell_text(cell) or "" for cell in row]
        for place, cell in enumerate(row):
            if isinstance(cell, float):
                cells[place] = cells[place].replace(".", self.dialect.decimal)
        csv.writer(line := io.StringIO()).writerow(cells)
        return line.getvalue()


def first_rows(uri: str, count: int) -> dict[str, list[list[Any]]]:
    """Return the first rows of each sheet, by its name."""
    with _opened(uri) as (book, sheets):
        return {s.name: book.get_sheet_by_name(s.name).to_python(False, count) for s in sheets}


@contextmanager
def _opened(uri: str) -> Iterator[tuple[Any, list[Any]]]:
    """Yield the workbook, and its sheets of cells."""
    import python_calamine as calamine

    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(fs.read(uri)))
        yield book, [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
    except calamine.CalamineError as error:
        raise UserError(f"Cannot read {uri} as a workbook: {error}.") from error


def _find(wanted: str, names: list[str], visible: list[str], uri: str) -> str:
    numbered = {str(number): name for number, name in enumerate(visible, 1)}
    if name := match([wanted], names).get(wanted) or numbered.get(wanted):
        return name
    hint = suggestion(wanted, names) or f" It has {listing(names)}."
    raise UserError(f"{uri} has no sheet {wanted!r}.{hint}")
