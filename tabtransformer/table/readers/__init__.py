"""The file formats, with one reader each. `base` lists what a new one must define."""

from tabtransformer.errors import UserError
from tabtransformer.storage import fs
from tabtransformer.table.readers import signatures
from tabtransformer.table.readers.arrow import ArrowReader
from tabtransformer.table.readers.base import File, Reader
from tabtransformer.table.readers.csv.dialect import Dialect
from tabtransformer.table.readers.csv.reader import CsvReader
from tabtransformer.table.readers.iceberg import IcebergReader
from tabtransformer.table.readers.json_lines import JsonReader
from tabtransformer.table.readers.parquet import ParquetReader
from tabtransformer.table.readers.workbook import WorkbookReader
from tabtransformer.table.readers.zipped import ZipReader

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
    signatures.refuse_foreign(file.uri, start)
    if named and not signatures.is_binary(start):
        return named(dialect)
    return next(reader(dialect) for reader in READERS if reader.recognises(start))


def first_bytes(uri: str, count: int = signatures.FIRST_BYTES) -> bytes:
    """A file that is named as compressed is unpacked."""
    filesystem, path = fs.locate(uri)
    try:
        with filesystem.open_input_stream(path) as stream:
            return bytes(stream.read(count))
    except OSError as error:
        raise UserError(f"Cannot read {uri}: {error}") from error
