"""The file formats, with one reader each, and which of them reads a given file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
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
from tabtransformer.storage import fs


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
    """Some of a lake table's rows, which only the table's own library reads rightly."""

    state: str  # a digest of all that decides its rows
    rows: Callable[[], Iterator[pa.Table]] = field(compare=False, repr=False)

    @property
    def fingerprint(self) -> tuple[Any, ...]:
        return (self.state,)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the open table and its credentials behind: workers read the copy."""
        return vars(self) | {"rows": None}


class LakeReader(CopiedReader):
    @staticmethod
    def recognises(file: File, first_bytes: bytes) -> bool:
        return False

    def copy_key(self, file: Any) -> str:
        return file.state

    def as_parquet(self, file: File, folder: str) -> str:
        """Keep the copy through snapshots that change only other parts."""
        return super().as_parquet(replace(file, snapshot=None), folder)

    def row_groups(self, file: Any, survey: Survey) -> Iterator[pa.Table]:
        return file.rows()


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
