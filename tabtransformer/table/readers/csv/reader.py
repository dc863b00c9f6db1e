"""CSV and TSV files, each read through a parquet copy that is written once."""

import json
import logging
from contextlib import suppress
from itertools import chain
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.storage import formats, fs
from tabtransformer.table.readers.base import File, Reader
from tabtransformer.table.readers.csv import cells, diagnosis
from tabtransformer.table.readers.csv.rows import read_batches

log = logging.getLogger(__name__)

LARGE_BYTES = 100_000_000
_RULES = 1  # raise it when the same text would give another copy
_ORIGIN, _PATTERNS = b"tabtransformer.origin", b"tabtransformer.forms"  # keys of a copy's footer


class CsvReader(Reader):
    suffixes: ClassVar = (".csv", ".tsv")

    @staticmethod
    def recognises(first_bytes: bytes) -> bool:
        return True

    def as_parquet(self, file: File, folder: str) -> str:
        """The copy is written unless it is there and the file is unchanged."""
        uri = f"{folder}/{formats.digest(file.uri, self.dialect.model_dump())}.parquet"
        origin = formats.digest(_RULES, file.size, file.mtime_ns).encode()
        filesystem, path = fs.locate(uri)
        with suppress(FileNotFoundError, pa.ArrowInvalid):
            if pq.read_metadata(path, filesystem=filesystem).metadata.get(_ORIGIN) == origin:
                return uri
        if file.size > LARGE_BYTES:
            log.info("Copying %s to parquet, in %s.", file.uri, folder)
        self._copy(file, uri, origin)
        return uri

    def _copy(self, file: File, uri: str, origin: bytes) -> None:
        batches = read_batches(file.uri, self.dialect)
        first = next(batches)
        found: dict[str, cells.PatternCounts] = {name: {} for name in first}
        schema = pa.schema((name, pa.large_string()) for name in first)
        with fs.writing(uri) as sink, pq.ParquetWriter(sink, schema, compression="zstd") as writer:
            for batch in chain([first], batches):
                columns = []
                for name, raw in batch.items():
                    cleaned, patterns = cells.clean(raw, self.dialect)
                    found[name] = cells.merge(found[name], patterns)
                    columns.append(cleaned.to_arrow())
                writer.write_table(pa.table(columns, schema=schema))
            writer.add_key_value_metadata({_ORIGIN: origin, _PATTERNS: json.dumps(found)})

    def settings(self) -> dict[str, Any]:
        return self.dialect.model_dump(exclude_defaults=True)

    def cell_patterns(self, footer: pq.FileMetaData) -> dict[str, cells.PatternCounts]:
        return dict(json.loads(footer.metadata[_PATTERNS]))

    def explain(self, file: File) -> str:
        return diagnosis.explain(file.uri, self.dialect)
