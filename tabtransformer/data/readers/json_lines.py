"""JSON Lines, and JSON that is one list of rows. A row is an object, and its keys are columns."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import polars as pl

from tabtransformer.data.dialect import setting
from tabtransformer.data.readers import diagnosis
from tabtransformer.data.readers.base import File, TextReader, is_json
from tabtransformer.data.readers.csv import lines_of
from tabtransformer.data.readers.csv_rows import BATCH_CELLS
from tabtransformer.data.values import LONGEST_LINE, MOST_COLUMNS
from tabtransformer.errors import UserError
from tabtransformer.storage import fs

_REMEDY = "Write one object per row, as pandas' to_json(orient='records', lines=True) does."


class _Number(str):
    """As it is written: a float would round a long id."""


class JsonReader(TextReader):
    @staticmethod
    def recognises(first_bytes: bytes) -> bool:
        return is_json(first_bytes)

    def batches(self, file: File, warnings: list[str]) -> Iterator[dict[str, pl.Series]]:
        is_nested: dict[str, bool] = {}  # a key may first come in any row
        for row in self._rows(file.uri):
            for name, cell in row.items():
                is_nested[name] = is_nested.get(name) or isinstance(cell, dict | list)
            if len(is_nested) > MOST_COLUMNS:
                raise UserError(f"{file.uri} has more keys than the limit of {MOST_COLUMNS:,}.")
        if all(is_nested.values()):
            raise UserError(f"{file.uri} holds no rows of plain values. {_REMEDY}")
        rows = self._rows(file.uri)
        while batch := list(islice(rows, -(-BATCH_CELLS // len(is_nested)))):
            yield {
                name: pl.Series([self._text(row.get(name)) for row in batch], dtype=pl.String).cast(
                    pl.Binary if nested else pl.String
                )
                for name, nested in is_nested.items()
            }

    def _text(self, cell: Any) -> str | None:
        if isinstance(cell, _Number):
            return cell.replace(".", self.dialect.decimal)
        if isinstance(cell, str):  # which may hold half a character, if the writer cut it
            return cell if cell.isascii() else cell.encode(errors="replace").decode()
        return None if cell is None else json.dumps(cell)

    def _rows(self, uri: str) -> Iterator[dict[str, Any]]:
        decoder = json.JSONDecoder(parse_float=_Number, parse_int=_Number, parse_constant=_Number)
        number = 1
        try:
            for number, document in self._documents(uri):
                value = decoder.decode(document)
                for row in value if isinstance(value, list) else [value]:
                    if not isinstance(row, dict):
                        raise UserError(f"{uri}, line {number}: a row is no object. {_REMEDY}")
                    yield row
        except json.JSONDecodeError as error:
            line = number + error.lineno - 1
            raise UserError(f"{uri}, line {line}: no JSON ({error.msg}). {_REMEDY}") from None
        except RecursionError:
            raise UserError(f"{uri}, line {number}: values are nested too deeply.") from None
        except UnicodeError:
            advice = setting("encoding", "NAME")
            raise UserError(
                f"{uri} is no text in {self.dialect.encoding}. Give {advice}."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot read {uri}: {error}") from error

    def _documents(self, uri: str) -> Iterator[tuple[int, str]]:
        """Yield each line with its number. A list is one document, and is read whole."""
        lines = lines_of(fs.open_text(uri, self.dialect.encoding))
        for number, line in enumerate(lines, 1):
            if re.match(r"[\s\ufeff]*(\[|\{\s*$)", line):
                yield number, "".join(chain([line.lstrip("\ufeff")], lines))
            elif len(line) >= LONGEST_LINE:
                raise UserError(f"{uri}, line {number}: the limit is {LONGEST_LINE:,} characters.")
            elif line := line.lstrip("\ufeff").strip():
                yield number, line

    def explain(self, file: File, examples: diagnosis.Examples) -> str:
        first = next(self.batches(file, []))
        columns = {name: cells for name, cells in first.items() if cells.dtype == pl.String}
        return diagnosis.explain_cells(columns, self.dialect, examples)
