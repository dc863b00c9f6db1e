"""CSV and TSV files."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import ClassVar, TextIO

import polars as pl

from tabtransformer.errors import UserError
from tabtransformer.storage import fs
from tabtransformer.table.limits import LONGEST_LINE
from tabtransformer.table.readers.base import File
from tabtransformer.table.readers.csv import diagnosis
from tabtransformer.table.readers.csv.diagnosis import Examples, Text
from tabtransformer.table.readers.csv.dialect import NO_QUOTE, Dialect, setting
from tabtransformer.table.readers.csv.rows import LineError, Parser
from tabtransformer.table.readers.text import TextReader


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
