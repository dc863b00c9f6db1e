"""Formats that are read through a parquet copy, which is written once."""

import json
import logging
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.storage import formats, fs
from tabtransformer.table.arrays import as_array
from tabtransformer.table.readers.base import File, Findings, Reader

log = logging.getLogger(__name__)

LARGE_BYTES = 100_000_000
GROUP_BYTES = 1 << 26
_RULES = 2  # raise it when the same file would give another copy
_ORIGIN, _FINDINGS = b"tabtransformer.origin", b"tabtransformer.findings"  # in a copy's footer


class CopiedReader(Reader):
    @abstractmethod
    def row_groups(self, file: File, findings: Findings) -> Iterator[pa.Table]:
        """Yield at least one table, all of one schema, and add to `findings` on the way."""

    def as_parquet(self, file: File, folder: str) -> str:
        """The copy is written unless it is there and the file is unchanged."""
        uri = f"{folder}/{formats.digest(file.uri, self.settings())}.parquet"
        origin = formats.digest(_RULES, file.size, file.mtime_ns).encode()
        filesystem, path = fs.locate(uri)
        with suppress(FileNotFoundError, pa.ArrowInvalid):
            if pq.read_metadata(path, filesystem=filesystem).metadata.get(_ORIGIN) == origin:
                return uri
        if file.size > LARGE_BYTES:
            log.info("Copying %s to parquet, in %s.", file.uri, folder)
        groups = self.row_groups(file, findings := Findings())
        first = next(groups)
        with (
            fs.writing(uri) as sink,
            pq.ParquetWriter(sink, first.schema, compression="zstd") as to,
        ):
            for group in chain([first], groups):
                to.write_table(group)
            to.add_key_value_metadata({_ORIGIN: origin, _FINDINGS: json.dumps(asdict(findings))})
        return uri

    def findings(self, footer: pq.FileMetaData) -> Findings:
        return Findings(**json.loads(footer.metadata[_FINDINGS]))


def gathered(schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Join Arrow's batches into row groups, in types that parquet has."""
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + batch.nbytes) >= GROUP_BYTES:
            yield _plain(pa.Table.from_batches(held, schema))
            held, size = [], 0
    yield _plain(pa.Table.from_batches(held, schema))


def _plain(table: pa.Table) -> pa.Table:
    return pa.table(list(map(as_array, table.columns)), table.column_names)
