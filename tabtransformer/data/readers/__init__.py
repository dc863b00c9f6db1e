"""The file formats, with one reader each, and which of them reads a given file."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.feather

from tabtransformer.data.dialect import Dialect
from tabtransformer.data.notation import Survey
from tabtransformer.data.readers.base import FIRST_BYTES, CopiedReader, File, Reader, gathered
from tabtransformer.data.readers.csv import CsvReader, ZipReader
from tabtransformer.data.readers.json_lines import JsonReader
from tabtransformer.data.readers.workbook import WorkbookReader
from tabtransformer.errors import UserError
from tabtransformer.storage import formats, fs

KEPT_SECONDS = 24 * 3600
_UNUSED = "unused.json"  # since when each of a lake's copies has not been needed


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


@dataclass(frozen=True, kw_only=True)
class LakePart(File):
    """A lake table's data file whose columns or rows are not the table's as they stand."""

    state: str  # a digest of all that decides its rows
    rows: Callable[[], Iterator[pa.Table]] = field(compare=False, repr=False)
    root: str = ""  # of its table
    live: frozenset[str] = field(
        default=frozenset(), compare=False, repr=False
    )  # all parts' states

    @property
    def fingerprint(self) -> tuple[Any, ...]:
        return (self.state,)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the open table and its credentials behind: workers read the copy."""
        return vars(self) | {"rows": None, "live": frozenset()}


class LakeReader(CopiedReader):
    @staticmethod
    def recognises(file: File, first_bytes: bytes) -> bool:
        return False

    def as_parquet(self, file: Any, folder: str) -> str:
        """Give each state a copy of its own, since a running job may still read the last one."""
        folder = f"{folder}/{formats.digest(file.root)}"
        _delete_unused(folder, file.live)
        return super().as_parquet(replace(file, snapshot=None), f"{folder}/{file.state}")

    def row_groups(self, file: Any, survey: Survey) -> Iterator[pa.Table]:
        return file.rows()


@lru_cache(maxsize=1)  # once for all parts of a table
def _delete_unused(folder: str, live: frozenset[str]) -> None:
    """Delete the copies in a table's folder that it has not needed for `KEPT_SECONDS`."""
    names, now = fs.names_in(folder), time.time()
    before = json.loads(fs.read(f"{folder}/{_UNUSED}")) if _UNUSED in names else {}
    since = {name: before.get(name, now) for name in set(names) - live - {_UNUSED}}
    for name in since:
        if since[name] < now - KEPT_SECONDS:
            fs.delete_folder(f"{folder}/{name}")
    if since != before:
        fs.write(f"{folder}/{_UNUSED}", json.dumps(since).encode())


# A workbook may be a zip file. CSV comes last, because any first bytes may be text.
READERS: tuple[type[Reader], ...] = (
    ParquetReader,
    ArrowReader,
    WorkbookReader,
    ZipReader,
    JsonReader,
    CsvReader,
)


def reader_for(file: File, dialect: Dialect, expected: Sequence[str] = ()) -> Reader:
    """Go by the first bytes: Athena gives parquet no extension, and exports call text *.xls.

    A name that is one of a reader's `suffixes` is trusted, which saves a request for each shard.
    """
    if isinstance(file, LakePart):
        return LakeReader(dialect)
    if not file.size:
        raise UserError(f"{file.uri} is empty: it has zero bytes.")
    for reader in READERS:
        if file.uri.lower().endswith(reader.suffixes):
            return reader(dialect, tuple(expected))
    filesystem, path = fs.locate(file.uri)
    try:
        with filesystem.open_input_stream(path) as stream:  # it unpacks what is named *.gz
            start = bytes(stream.read(FIRST_BYTES))
    except OSError as error:
        raise UserError(f"Cannot read {file.uri}: {error}") from error
    return next(each for each in READERS if each.recognises(file, start))(dialect, tuple(expected))
