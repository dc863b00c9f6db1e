"""The file formats, with one reader each. `base` lists what a new one must define."""

from tabtransformer.errors import UserError
from tabtransformer.storage import fs
from tabtransformer.table.readers.base import File, Reader
from tabtransformer.table.readers.csv.dialect import Dialect
from tabtransformer.table.readers.csv.reader import CsvReader
from tabtransformer.table.readers.parquet import ParquetReader

# CSV comes last, because any first bytes may be text.
READERS: tuple[type[Reader], ...] = (ParquetReader, CsvReader)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
FIRST_BYTES = 8


def reader_for(file: File, dialect: Dialect) -> Reader:
    """Go by the name. Athena gives parquet no extension, so then go by the first bytes."""
    name = file.uri.lower()
    for reader in READERS:
        if name.endswith(reader.suffixes):
            return reader(dialect)
    if name.endswith(WORKBOOK_SUFFIXES):
        raise UserError(f"{file.uri} is a workbook. Save its sheet as CSV UTF-8, and give that.")
    filesystem, path = fs.locate(file.uri)
    with filesystem.open_input_file(path) as handle:
        first_bytes = handle.read(FIRST_BYTES)
    return next(reader(dialect) for reader in READERS if reader.recognises(first_bytes))
