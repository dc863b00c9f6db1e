"""Where rows come from. Every source gives parquet shards, so nothing above it knows a format."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from tabtransformer.data.dialect import Dialect
from tabtransformer.data.listing import list_files
from tabtransformer.data.readers import reader_for
from tabtransformer.data.readers.base import File
from tabtransformer.data.readers.csv import request_columns as request_columns
from tabtransformer.data.schema import Shard

THREADS = 16  # for requests to S3


class Source(Protocol):
    """Rows that `scan` can make a table of."""

    @property
    def name(self) -> str:
        """What messages and tags call it. It holds no password."""

    def shards(self, folder: str, expected: Sequence[str]) -> list[Shard]:
        """Return its rows as at least one parquet shard.

        Args:
            folder: Where it may write copies.
            expected: Columns that the caller looks for. The rows may lack any of them.
        """


@dataclass(frozen=True)
class Files:
    """The files, folders, globs and s3:// URIs that a user names."""

    paths: Sequence[str]
    dialect: Dialect = Dialect()  # noqa: RUF009

    @property
    def name(self) -> str:
        return ", ".join(self.paths)

    @property
    def flags(self) -> dict[str, Any]:
        """The settings of text files that the user gave, as JSON can hold them."""
        return self.dialect.model_dump(exclude_unset=True)

    def shards(self, folder: str, expected: Sequence[str]) -> list[Shard]:
        return self.only(list_files(self.paths)).shards(folder, expected)

    def only(self, files: Sequence[File], name: str | None = None) -> "ListedFiles":
        return ListedFiles(name or self.name, files, self.dialect)


@dataclass(frozen=True)
class ListedFiles:
    """Files that have been found already."""

    name: str
    files: Sequence[File]
    dialect: Dialect

    def shards(self, folder: str, expected: Sequence[str]) -> list[Shard]:
        with ThreadPoolExecutor(THREADS) as pool:
            readers = list(pool.map(lambda f: reader_for(f, self.dialect, expected), self.files))
        return [
            Shard(file, reader, reader.as_parquet(file, folder))
            for file, reader in zip(self.files, readers, strict=True)
        ]

    def headers(self, expected: Sequence[str]) -> dict[str | None, list[str]] | None:
        """Return the first file's header, by sheet, from its first lines; None if it has none."""
        return reader_for(self.files[0], self.dialect, expected).headers(self.files[0])

    def in_own_layout(self) -> Self:
        """Return them without the user's settings for where the table lies, as a round needs."""
        kept = {"decimal", "thousands", "encoding", "null_values"}
        return replace(
            self, dialect=Dialect(**self.dialect.model_dump(include=kept, exclude_unset=True))
        )

    def sheet(self, name: str | None) -> Self:
        return replace(self, dialect=self.dialect.but(sheet=name))
