"""The formats that Arrow reads with their types: parquet, Arrow's own files, and Iceberg tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.feather

from tabtransformer.data.notation import Survey
from tabtransformer.data.readers.base import CopiedReader, File, Reader, gathered
from tabtransformer.errors import UserError, missing_extra
from tabtransformer.storage import fs, s3


class ParquetReader(Reader):
    suffixes: ClassVar = (".parquet", ".pq")

    @staticmethod
    def recognises(file: File, first_bytes: bytes) -> bool:
        return first_bytes.startswith(b"PAR1")

    def as_parquet(self, file: File, folder: str) -> str:
        return file.uri


_FILE, _STREAM, _FIRST_FEATHER = b"ARROW1\0", b"\xff\xff\xff\xff", b"FEA1\0"


class ArrowReader(CopiedReader):
    @staticmethod
    def recognises(file: File, first_bytes: bytes) -> bool:
        return first_bytes.startswith((_FILE, _STREAM, _FIRST_FEATHER))

    def row_groups(self, file: File, survey: Survey) -> Iterator[pa.Table]:
        filesystem, path = fs.locate(file.uri)
        try:
            with filesystem.open_input_file(path) as handle:
                first_bytes = handle.read(8)
                handle.seek(0)
                if first_bytes.startswith(_FILE):
                    reader = pa.ipc.open_file(handle)
                    batches = map(reader.get_batch, range(reader.num_record_batches))
                elif first_bytes.startswith(_STREAM):
                    reader = batches = pa.ipc.open_stream(handle)
                else:
                    reader = batches = pyarrow.feather.read_table(handle).to_reader()
                yield from gathered(reader.schema, batches)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"Cannot read {file.uri} as Arrow: {error}") from error


class IcebergReader(CopiedReader):
    suffixes: ClassVar = (".metadata.json", ".metadata.json.gz")

    @staticmethod
    def recognises(file: File, first_bytes: bytes) -> bool:
        return False

    def row_groups(self, file: File, survey: Survey) -> Iterator[pa.Table]:
        with opened(file.uri) as table:
            batches = table.scan().to_arrow_batch_reader()
            yield from gathered(batches.schema, batches)


@contextmanager
def opened(metadata: str) -> Iterator[Any]:
    """Yield the table of a metadata file. A failure in the block becomes a message."""
    try:
        from pyiceberg.table import StaticTable
    except ImportError:
        raise missing_extra(f"{metadata} belongs to an Iceberg table.", "iceberg") from None
    properties = {"py-io-impl": "pyiceberg.io.pyarrow.PyArrowFileIO"}
    if fs.is_remote(metadata):
        properties["s3.region"] = s3.region_of(fs.bucket_and_key(metadata)[0])
        properties |= {"s3.endpoint": endpoint} if (endpoint := s3.endpoint()) else {}
        names = "s3.access-key-id", "s3.secret-access-key", "s3.session-token"
        properties |= {n: key for n, key in zip(names, s3.role_keys() or (), strict=False) if key}
    try:
        yield StaticTable.from_metadata(metadata, properties)
    except UserError:
        raise
    except Exception as error:  # pyiceberg's have no common class
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot read the Iceberg table of {metadata}: {cause}") from error
