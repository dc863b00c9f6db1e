"""CSV and TSV files, plain or in a zip file."""

import io
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import ClassVar, TextIO

import polars as pl
import pyarrow as pa

from tabtransformer.data.dialect import NO_QUOTE, Dialect, setting
from tabtransformer.data.readers import diagnosis
from tabtransformer.data.readers.base import FIRST_BYTES, File, TextReader, may_be_csv
from tabtransformer.data.readers.csv_rows import LineError, Parser
from tabtransformer.data.readers.diagnosis import Examples, Text
from tabtransformer.data.values import LONGEST_LINE
from tabtransformer.errors import UserError, listing
from tabtransformer.storage import fs


def lines_of(text: TextIO) -> Iterator[str]:
    """Cut a line at the limit, so that the parser refuses it before it fills the memory."""
    with text:
        yield from iter(partial(text.readline, LONGEST_LINE), "")


class CsvReader(TextReader):
    suffixes: ClassVar[tuple[str, ...]] = (".csv", ".tsv")

    @staticmethod
    def recognises(first_bytes: bytes) -> bool:
        return True

    def open(self, file: File, warnings: list[str]) -> tuple[Text, Dialect]:
        """Return the file's lines, and the settings to parse them with."""
        return Text(file.uri, lambda codec: lines_of(fs.open_text(file.uri, codec))), self.dialect

    def batches(self, file: File, warnings: list[str]) -> Iterator[dict[str, pl.Series]]:
        text, dialect = self.open(file, warnings)
        parser = None
        try:
            parser = Parser(text.lines(dialect.encoding), text.source, dialect)
            is_lone = sum(bool(cell.strip()) for cell in parser.first) == 1 and not dialect.columns
            if is_lone and diagnosis.has_another_layout(text, dialect):
                raise parser.error("only one cell is filled")
            yield from parser.batches()
        except LineError as error:
            advice = diagnosis.explain(text, dialect, {}, parser.row_start if parser else 0)
            if not advice or "--quote" in advice:  # a stray quote may be the only fault
                advice = error.remedy + advice
            raise UserError(f"{error}{advice}") from None
        except UnicodeError:
            advice = diagnosis.explain(text, dialect, {}, sys.maxsize)
            if "cp1252" in advice:
                advice += " That encoding is Excel's for Western languages; others have their own."
            what = f"no text in {dialect.encoding}" if advice else "neither parquet nor text"
            raise UserError(f"{text.source} is {what}.{advice}") from None
        except OSError as error:
            raise UserError(f"Cannot read {file.uri}: {error}") from error
        warnings += _warnings(parser)

    def explain(self, file: File, examples: Examples) -> str:
        return diagnosis.explain(*self.open(file, []), examples)


def _warnings(parser: Parser) -> Iterator[str]:
    if parser.empty_rows:
        yield (
            f"Left out {parser.empty_rows:,} row(s) of {parser.source} in which every cell is "
            f"empty, first at line {parser.first_empty_line}."
        )
    if parser.swallower:
        yield (
            f"In {parser.source}, the quoted cell that starts with {parser.swallower[:30]!r} holds "
            f"lines that look like rows. If its quotes are only text, give "
            f"{setting('quote', NO_QUOTE)}."
        )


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
                if not may_be_csv(member.read(FIRST_BYTES)):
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
