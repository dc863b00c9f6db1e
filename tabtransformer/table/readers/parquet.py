"""Parquet files, which are read where they lie."""

from typing import ClassVar

from tabtransformer.table.readers.base import File, Reader


class ParquetReader(Reader):
    suffixes: ClassVar = (".parquet", ".pq")

    @staticmethod
    def recognises(first_bytes: bytes) -> bool:
        return b"PAR1".startswith(first_bytes[:4])  # so an empty file counts as damaged parquet

    def as_parquet(self, file: File, folder: str) -> str:
        return file.uri
