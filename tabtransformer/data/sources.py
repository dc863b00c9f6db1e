"""Where rows come from. Every source gives parquet shards, so nothing above it knows a format."""

import hashlib
import posixpath
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.data.dialect import Dialect
from tabtransformer.data.listing import list_files
from tabtransformer.data.readers import reader_for
from tabtransformer.data.readers.base import File
from tabtransformer.data.readers.csv import request_columns as request_columns
from tabtransformer.data.schema import Shard
from tabtransformer.storage import formats, fs

THREADS = 16  # for requests to S3
SHARD_BYTES = 8 << 20  # in memory, of rows that are written as they come
NOTE = "_used"  # in a folder of copies that is complete. It is written again at each use
UNUSED_SECONDS = 3 * 86_400  # after which no running command is taken to need such a folder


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


class Origin(Protocol):
    """What a user may name in place of a path, such as a query. It is a frozen dataclass."""

    @property
    def name(self) -> str:
        """What messages and tags call it. It holds no password."""

    def files(self, folder: str) -> list[File]:
        """Return the files that hold its rows as they are now. It may write them in `folder`."""


@dataclass(frozen=True)
class Files:
    """The files, folders, globs, s3:// URIs and other origins that a user names as one table."""

    named: Sequence[str | Origin]
    dialect: Dialect = Dialect()  # noqa: RUF009
    # Each origin is asked once, so that a command sees one state of it.
    asked: dict[Origin, list[File]] = field(default_factory=dict, compare=False)

    @property
    def paths(self) -> list[str]:
        return [each for each in self.named if isinstance(each, str)]

    @property
    def name(self) -> str:
        return ", ".join(each if isinstance(each, str) else each.name for each in self.named)

    @property
    def flags(self) -> dict[str, Any]:
        """The settings of text files that the user gave, as JSON can hold them."""
        return self.dialect.model_dump(exclude_unset=True)

    def shards(self, folder: str, expected: Sequence[str]) -> list[Shard]:
        return self.only(self.files(folder)).shards(folder, expected)

    def files(self, folder: str) -> list[File]:
        return [*list_files(self.paths), *self.of_origins(folder)]

    def of_origins(self, folder: str) -> list[File]:
        origins = [each for each in dict.fromkeys(self.named) if not isinstance(each, str)]
        self.asked.update({each: each.files(folder) for each in origins if each not in self.asked})
        return [file for each in origins for file in self.asked[each]]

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
        """Return these files with only the user's encoding, number marks and `null_values`.

        A round's file has a layout of its own, so the separator, the header and the rest are
        dropped.
        """
        kept = {"decimal", "thousands", "encoding", "null_values"}
        return replace(
            self, dialect=Dialect(**self.dialect.model_dump(include=kept, exclude_unset=True))
        )

    def sheet(self, name: str | None) -> Self:
        return replace(self, dialect=self.dialect.but(sheet=name))


# Copies of rows that change


def streamed(tables: Iterable[pa.Table], folder: str) -> list[File]:
    """Write rows as parquet files below `folder`, which holds this stream's earlier states.

    If one of those has the same rows, in whatever order, its files are returned instead.
    """
    own, count, total = f"{folder}/{uuid.uuid4().hex[:8]}", 0, 0
    try:
        for place, table in enumerate(joined(tables)):
            for batch in table.rename_columns([*map(str, range(table.num_columns))]).to_batches():
                total += int(pl.DataFrame(batch).hash_rows().sum())
            count += len(table)
            pq.write_table(table, sink := pa.BufferOutputStream())
            digest = hashlib.sha256(content := sink.getvalue()).hexdigest()[:16]
            fs.write(f"{own}/{place:06}-{digest}.parquet", content)
    except BaseException:
        fs.delete_folder(own)
        raise
    rows = formats.digest(
        table.column_names, list(map(str, table.schema.types)), count, total % 2**64
    )
    for state in (f"{folder}/{name}" for name in fs.names_in(folder)):
        if fs.exists(f"{state}/{NOTE}") and fs.read(f"{state}/{NOTE}") == rows.encode():
            fs.delete_folder(own)
            own = state
            break
    mark_as_used(own, rows)
    # Their names stand for their content, so their times do not count.
    return [replace(file, mtime_ns=None) for file in list_files([own])]


def joined(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join small tables into those of about SHARD_BYTES."""
    held, size = [], 0
    for table in tables:
        held.append(table)
        if (size := size + table.nbytes) >= SHARD_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)


def mark_as_used(state: str, note: str) -> None:
    """Mark a folder of copies as complete and in use, and delete those beside it that are not."""
    fs.write(f"{state}/{NOTE}", note.encode())
    folder = posixpath.dirname(state)
    for other in (f"{folder}/{name}" for name in fs.names_in(folder)):
        names = [NOTE] if fs.exists(f"{other}/{NOTE}") else fs.names_in(other)[-1:]
        times = [fs.info(f"{other}/{name}").mtime_ns for name in names]
        if times and times[0] and times[0] / 1e9 < time.time() - UNUSED_SECONDS:
            fs.delete_folder(other)
