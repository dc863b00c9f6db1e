"""An Iceberg table whose data files alone are not its rows, as after a rename or with deletes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import pyarrow as pa

from tabtransformer.errors import UserError, missing_extra
from tabtransformer.storage import fs, s3
from tabtransformer.table.readers.base import File, Findings
from tabtransformer.table.readers.copied import CopiedReader, gathered


class IcebergReader(CopiedReader):
    suffixes: ClassVar = (".metadata.json", ".metadata.json.gz")

    @staticmethod
    def recognises(first_bytes: bytes) -> bool:
        return False

    def row_groups(self, file: File, findings: Findings) -> Iterator[pa.Table]:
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
