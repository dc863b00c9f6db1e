"""The file formats, with one reader each, and which of them reads a given file."""

from collections.abc import Sequence

from tabtransformer.data.dialect import Dialect
from tabtransformer.data.readers.arrow import ArrowReader, IcebergReader, ParquetReader
from tabtransformer.data.readers.base import FIRST_BYTES, File, Reader
from tabtransformer.data.readers.csv import CsvReader, ZipReader
from tabtransformer.data.readers.json_lines import JsonReader
from tabtransformer.data.readers.workbook import WorkbookReader
from tabtransformer.errors import UserError
from tabtransformer.storage import fs

# A workbook may be a zip file. CSV comes last, because any first bytes may be text.
READERS: tuple[type[Reader], ...] = (
    ParquetReader,
    ArrowReader,
    WorkbookReader,
    ZipReader,
    IcebergReader,
    JsonReader,
    CsvReader,
)


def reader_for(file: File, dialect: Dialect, expected: Sequence[str] = ()) -> Reader:
    """Go by the first bytes: Athena gives parquet no extension, and exports call text *.xls.

    A name that is one of a reader's `suffixes` is trusted, which saves a request for each shard.
    """
    if not file.size:
        raise UserError(f"{file.uri} is empty: it has zero bytes.")
    for reader in READERS:
        if file.uri.lower().endswith(reader.suffixes):
            return reader(dialect, tuple(expected))
    filesystem, path = fs.locate(file.uri)
    try:
        with filesystem.open_input_stream(path) as stream:  # it unpacks what is named *.gz
            start = bytes(stream.read(FIRST_BYTES))
    except OSError as error:
        raise UserError(f"Cannot read {file.uri}: {error}") from error
    return next(each for each in READERS if each.recognises(file, start))(dialect, tuple(expected))
