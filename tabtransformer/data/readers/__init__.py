"""The file formats, with one reader each, and which of them reads a given file."""

from tabtransformer.data.dialect import Dialect
from tabtransformer.data.readers.arrow import ArrowReader, IcebergReader, ParquetReader
from tabtransformer.data.readers.base import FIRST_BYTES, File, Reader, is_binary, refuse_foreign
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


def reader_for(file: File, dialect: Dialect) -> Reader:
    """Go by the first bytes: Athena gives parquet no extension, and exports call text *.xls.

    Parquet's name is trusted, which saves a request for each of many shards.
    """
    name = file.uri.lower()
    named = next((reader for reader in READERS if name.endswith(reader.suffixes)), None)
    if named in (ParquetReader, IcebergReader):
        return named(dialect)
    if name.endswith(".numbers"):
        raise UserError(f"{file.uri} is a workbook of Numbers. Export it to Excel or CSV.")
    start = first_bytes(file.uri)
    refuse_foreign(file.uri, start)
    if named and not is_binary(start):
        return named(dialect)
    return next(reader(dialect) for reader in READERS if reader.recognises(start))


def first_bytes(uri: str, count: int = FIRST_BYTES) -> bytes:
    """A file that is named as compressed is unpacked."""
    filesystem, path = fs.locate(uri)
    try:
        with filesystem.open_input_stream(path) as stream:
            return bytes(stream.read(count))
    except OSError as error:
        raise UserError(f"Cannot read {uri}: {error}") from error
