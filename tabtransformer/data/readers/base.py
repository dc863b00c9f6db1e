"""What a file format defines: how its files are recognised, and how their rows become parquet.

Pretraining needs rows in any order and on any node, so every stage reads parquet.
"""

import json
import logging
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.data import cells, notation
from tabtransformer.data.arrays import as_array
from tabtransformer.data.dialect import Dialect
from tabtransformer.data.notation import Survey
from tabtransformer.errors import UserError, setting
from tabtransformer.storage import formats, fs

log = logging.getLogger(__name__)

FIRST_BYTES = 512
LARGE_BYTES = 100_000_000
GROUP_BYTES = 1 << 26
_RULES = 4  # raise it when the same file would give another copy
_ORIGIN, _SURVEY = b"tabtransformer.origin", b"tabtransformer.survey"  # in a copy's footer


@dataclass(frozen=True)
class File:
    uri: str
    size: int
    mtime_ns: int | None
    partition: tuple[tuple[str, str | None], ...]  # from folders named key=value
    snapshot: str | None = None  # of the Delta or Iceberg table that it belongs to
    text_keys: tuple[str, ...] = ()  # of `partition`, which a lake's schema says are text

    @property
    def fingerprint(self) -> tuple[Any, ...]:
        """A value that changes when its rows do, but not when its folder moves."""
        own = posixpath.basename(self.uri), self.partition, self.size, self.mtime_ns
        return own + self.text_keys


@dataclass(frozen=True)
class Reader(ABC):
    suffixes: ClassVar[tuple[str, ...]] = ()  # that decide, whatever a file holds

    dialect: Dialect  # the user's settings for the source
    expected: tuple[str, ...] = ()  # columns that the file may have, which show its header

    @staticmethod
    @abstractmethod
    def recognises(file: File, first_bytes: bytes) -> bool:
        """Say whether a file that begins so is of this format."""

    @abstractmethod
    def as_parquet(self, file: File, folder: str) -> str:
        """Return the URI of the file's rows as parquet. A copy belongs in `folder`."""

    def settings(self) -> dict[str, Any] | None:
        """Return what shapes the rows besides the file, for the table's fingerprint."""
        return None

    def survey(self, footer: pq.FileMetaData) -> Survey:
        return Survey()

    def headers(self, file: File) -> dict[str | None, list[str]] | None:
        """Return the header of each table in the file, by its sheet; None if it has no headers."""
        return None


class CopiedReader(Reader):
    """A format that is read through a parquet copy."""

    keeps_types: ClassVar = True  # if not, a dictionary of text is read back as plain text

    @abstractmethod
    def row_groups(self, file: File, survey: Survey) -> Iterator[pa.Table]:
        """Yield at least one table, all of one schema, and add to `survey` on the way."""

    def copy_key(self, file: File) -> Any:
        """Return what tells two copies of one file apart."""
        return self.settings()

    def as_parquet(self, file: File, folder: str) -> str:
        """Write the copy, unless it is there and the file is unchanged."""
        uri = f"{folder}/{formats.digest(file.uri, self.copy_key(file))}.parquet"
        origin = formats.digest(_RULES, file.size, file.mtime_ns, file.snapshot).encode()
        filesystem, path = fs.locate(uri)
        with suppress(FileNotFoundError, pa.ArrowInvalid):
            if pq.read_metadata(path, filesystem=filesystem).metadata.get(_ORIGIN) == origin:
                return uri
        if file.size > LARGE_BYTES:
            log.info("Copying %s to parquet, in %s.", file.uri, folder)
        groups = self.row_groups(file, survey := Survey())
        first = next(groups)
        with (
            fs.writing(uri) as sink,
            # Nothing reads a copy's statistics, and they would double the time to write it.
            pq.ParquetWriter(
                sink, first.schema, store_schema=self.keeps_types, write_statistics=False
            ) as writer,
        ):
            for group in chain([first], _ahead(groups)):
                writer.write_table(group)
            writer.add_key_value_metadata({_ORIGIN: origin, _SURVEY: json.dumps(asdict(survey))})
        return uri

    def survey(self, footer: pq.FileMetaData) -> Survey:
        return Survey(**json.loads(footer.metadata[_SURVEY]))


class TextReader(CopiedReader):
    """A format whose cells are copied as text. Their notation is settled for the whole table."""

    keeps_types: ClassVar = False

    @abstractmethod
    def batches(self, file: File, survey: Survey) -> Iterator[Mapping[str, Any]]:
        """Yield at least one batch of columns: polars series, or Arrow dictionaries of text.

        A series that is not text is copied as it is.
        """

    def settings(self) -> dict[str, Any]:
        return self.dialect.model_dump(exclude_defaults=True)

    def row_groups(self, file: File, survey: Survey) -> Iterator[pa.Table]:
        def surveyed(name: str, column: pl.Series | pa.DictionaryArray) -> pa.Array:
            """Look at each distinct cell once. A dictionary is also quick to write."""
            if isinstance(coded := column, pl.Series):
                if coded.dtype != pl.String:
                    return coded.to_arrow()
                coded = coded.fill_null("").to_arrow().dictionary_encode()
            distinct = notation.cleaned(pl.Series(coded.dictionary), self.dialect)
            counts = np.bincount(indices := coded.indices.to_numpy(), minlength=len(distinct))
            patterns, votes = notation.survey(distinct, counts, self.dialect.date_formats)
            survey.patterns[name] = cells.merge(survey.patterns.get(name, {}), patterns)
            survey.votes[name] = votes | survey.votes.get(name, {})
            missing = distinct.is_null().to_numpy()[indices] if distinct.has_nulls() else None
            return pa.DictionaryArray.from_arrays(
                indices, distinct.fill_null("").to_arrow(), missing
            )

        for batch in _ahead(self.batches(file, survey)):
            yield pa.table(list(map(surveyed, batch, batch.values())), list(batch))


def _ahead(items: Iterator[Any]) -> Iterator[Any]:
    """Yield the items, making each next one on another thread meanwhile."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


@contextmanager
def naming_bad_text(name: str, encoding: str) -> Iterator[None]:
    """Turn a failure to read or decode a file, in the block, into a message."""
    try:
        yield
    except UnicodeError:
        raise UserError(
            f"{name} is no text in {encoding}, and no other known format. If Excel saved it, give "
            f"{setting('encoding', 'cp1252')}, or utf-16 for its Unicode text. A compressed file "
            "needs its extension: .gz, .bz2 or .zst. Export anything else as parquet or CSV."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error}") from error


def gathered(schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Join Arrow's batches into row groups, in types that parquet has."""

    def plain(held: list[pa.RecordBatch]) -> pa.Table:
        table = pa.Table.from_batches(held, schema)
        return pa.table(list(map(as_array, table.columns)), table.column_names)

    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + batch.nbytes) >= GROUP_BYTES:
            yield plain(held)
            held, size = [], 0
    yield plain(held)
