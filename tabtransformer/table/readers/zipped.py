"""A zip file that holds one CSV or TSV file."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import pyarrow as pa

from tabtransformer.errors import UserError, listing
from tabtransformer.storage import fs
from tabtransformer.table.readers import signatures
from tabtransformer.table.readers.base import File
from tabtransformer.table.readers.csv.diagnosis import Text
from tabtransformer.table.readers.csv.dialect import Dialect
from tabtransformer.table.readers.csv.reader import CsvReader, lines_of

_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, pa.ArrowInvalid


class ZipReader(CsvReader):
    suffixes: ClassVar = ()

    @staticmethod
    def recognises(first_bytes: bytes) -> bool:
        return first_bytes.startswith((b"PK\x03\x04", b"PK\x05\x06"))

    def open(self, file: File, warnings: list[str]) -> tuple[Text, Dialect]:
        with _opened(file.uri) as archive:
            files = [each.filename for each in archive.infolist() if not each.is_dir()]
            # macOS adds hidden files.
            files = [name for name in files if not name.rpartition("/")[2].startswith(".")]
            tables = [name for name in files if name.lower().endswith(CsvReader.suffixes)] or files
            if len(tables) != 1:
                held = listing(tables) or "no file"
                raise UserError(f"{file.uri} holds {held}, not one CSV file. Unpack it first.")
            with archive.open(name := tables[0]) as member:
                if not signatures.may_be_csv(member.read(signatures.FIRST_BYTES)):
                    raise UserError(f"{file.uri} holds {name!r}, which is no CSV. Unpack it first.")
        if others := [each for each in files if each != name]:
            warnings.append(f"Read {name!r} of {file.uri}, and left out {listing(others)}.")

        def lines(encoding: str) -> Iterator[str]:
            with _opened(file.uri) as archive:
                yield from lines_of(io.TextIOWrapper(archive.open(name), encoding, newline=""))

        return Text(f"{file.uri}/{name}", lines), self.dialect


@contextmanager
def _opened(uri: str) -> Iterator[zipfile.ZipFile]:
    filesystem, path = fs.locate(uri)
    try:
        with filesystem.open_input_file(path) as handle, zipfile.ZipFile(handle) as archive:
            yield archive
    except _DAMAGE as error:
        cause = "it needs a password" if "password" in str(error) else error
        raise UserError(f"Cannot read {uri} as a zip file: {cause}.") from error
