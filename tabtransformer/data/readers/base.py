"""What a file format defines: how its files are recognised, and how their rows become parquet.

Pretraining needs rows in any order and on any node, so every stage reads parquet.
"""

import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any, ClassVar

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tabtransformer.data import cells
from tabtransformer.data.arrays import as_array
from tabtransformer.data.cells import PatternCounts
from tabtransformer.data.dialect import Dialect
from tabtransformer.data.values import WRITTEN
from tabtransformer.errors import UserError
from tabtransformer.storage import formats, fs


@dataclass(frozen=True)
class File:
    uri: str
    size: int
    mtime_ns: int | None
    partition: tuple[tuple[str, str | None], ...]  # from folders named key=value
    snapshot: str | None = None  # of the Delta or Iceberg table that it belongs to


@dataclass
class Findings:
    """What reading a whole file showed."""

    # What the cells look like, for each column that the format gives no type.
    patterns: dict[str, PatternCounts] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Reader(ABC):
    suffixes: ClassVar[tuple[str, ...]] = ()  # that decide, for a file that may be text

    dialect: Dialect  # the user's settings for the source

    @staticmethod
    @abstractmethod
    def recognises(first_bytes: bytes) -> bool:
        """Say whether a file that begins so is of this format."""

    @abstractmethod
    def as_parquet(self, file: File, folder: str) -> str:
        """Return the URI of the file's rows as parquet. A copy belongs in `folder`."""

    def settings(self) -> dict[str, Any] | None:
        """Return what shapes the rows besides the file, for the table's fingerprint."""
        return None

    def findings(self, footer: pq.FileMetaData) -> Findings:
        return Findings()

    def explain(self, file: File, examples: Mapping[str, Sequence[str]]) -> str:
        """After a failure, return a sentence on the settings that may mend it, after a space.

        `examples` has, by column, cells that could not be read.
        """
        return ""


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


class TextReader(CopiedReader):
    @abstractmethod
    def batches(self, file: File, warnings: list[str]) -> Iterator[dict[str, pl.Series]]:
        """Yield at least one batch of columns of text. A column of nested values is binary."""

    def settings(self) -> dict[str, Any]:
        return self.dialect.model_dump(exclude_defaults=True)

    def row_groups(self, file: File, findings: Findings) -> Iterator[pa.Table]:
        dialect, patterns = self.dialect, findings.patterns
        chosen = self._date_formats(file) if cells.need_choosing(dialect.date_formats) else None
        for batch in self.batches(file, findings.warnings):
            columns = dict(batch)
            for name, raw in batch.items():
                if raw.dtype == pl.String:
                    written = cells.trimmed(raw, dialect)
                    formats = dialect.date_formats if chosen is None else chosen.get(name, ())
                    columns[name], found = cells.respelled(written, dialect, formats)
                    patterns[name] = cells.merge(patterns.get(name, {}), found)
                    if dialect.respells:
                        columns[WRITTEN + name] = written.set(written == columns[name], None)
            yield pa.table({name: values.to_arrow() for name, values in columns.items()})

    def _date_formats(self, file: File) -> Mapping[str, Sequence[str]]:
        def distinct(raw: pl.Series) -> pl.Series:
            return cells.without_markers(cells.trimmed(raw.unique(), self.dialect).drop_nulls())

        batches = (
            {name: distinct(raw) for name, raw in batch.items() if raw.dtype == pl.String}
            for batch in self.batches(file, [])
        )
        return cells.choose(batches, self.dialect.date_formats)


FIRST_BYTES = 512
_EXPORT = "Export the table as parquet or CSV."
_FOREIGN = {
    rb"SQLite format 3\0": ("a SQLite database", _EXPORT),
    rb".{8}DUCK.\0": ("a DuckDB database", _EXPORT),
    rb"\0\x01\0\0Standard (Jet|ACE)": ("an Access database", _EXPORT),
    rb"ORC.{0,8}[\0-\x08]": ("an ORC file", _EXPORT),
    rb"Obj\x01": ("an Avro file", _EXPORT),
    rb"\x89HDF": ("an HDF5 file", _EXPORT),
    rb"\x80[\x02-\x05]": ("a Python pickle", _EXPORT),
    rb"\x93NUMPY": ("a NumPy array", _EXPORT),
    rb"\$FL[23]@": ("an SPSS file", _EXPORT),
    rb"<stata_dta>": ("a Stata file", _EXPORT),
    rb"\0{12}\xc2\xea\x81\x60": ("a SAS file", _EXPORT),
    rb"RD[XA][23]\n|X\n\0\0\0": ("an R data file", _EXPORT),
    rb"%PDF-": ("a PDF document", _EXPORT),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": ("an image", _EXPORT),
    rb"(?i:\s*<(!doctype html|html|\?xml ))": ("an HTML or XML page", _EXPORT),
    rb"version https://git-lfs": ("a pointer of Git LFS", "Fetch its content with `git lfs pull`."),
    rb"\x1f\x8b": ("compressed with gzip", "Give it the extension .gz."),
    rb"BZh[1-9]1AY&SY": ("compressed with bzip2", "Give it the extension .bz2."),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", "Give it the extension .zst."),
    rb"\xfd7zXZ": ("compressed with xz", "Unpack it first."),
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]": ("an archive", "Unpack it first."),
}


def is_binary(first_bytes: bytes) -> bool:
    """UTF-16 counts too. Bytes 1 and 28 to 31 don't: some text files have them as separators."""
    return bool(re.search(rb"[\0\x02-\x08\x0e-\x19]", first_bytes))


def is_json(first_bytes: bytes) -> bool:
    start = first_bytes.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")  # in any Unicode
    return bool(re.match(rb'\s*(\{\s*["}]|\[\s*[\[\]{])', start))


def may_be_csv(first_bytes: bytes) -> bool:
    is_other = first_bytes.startswith((b"PK\x03", b"PAR1\x15", b"ARROW1\0")) or is_json(first_bytes)
    return not is_other and not _foreign(first_bytes)


def _foreign(first_bytes: bytes) -> tuple[str, str] | None:
    found = (kind for start, kind in _FOREIGN.items() if re.match(start, first_bytes, re.DOTALL))
    return next(found, None)


def refuse_foreign(uri: str, first_bytes: bytes) -> None:
    """Refuse a file of a known kind that no reader takes."""
    if found := _foreign(first_bytes):
        raise UserError(f"{uri} is {found[0]}. {found[1]}")
