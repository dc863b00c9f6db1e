"""JSON Lines, and JSON that holds one list of rows. A row is an object of cells by column."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import polars as pl

from tabtransformer.data.notation import POINT, Survey
from tabtransformer.data.readers.base import File, TextReader, naming_bad_text
from tabtransformer.data.values import LONGEST_LINE, MOST_COLUMNS
from tabtransformer.errors import UserError
from tabtransformer.storage import fs

BATCH_CELLS = 1 << 19
_REMEDY = "Write one object per row, as pandas' to_json(orient='records', lines=True) does."
_NO_JSON = re.compile(r"\s*(```|//|$)")  # a code fence, a comment or nothing


class _Number(str):
    """A number as it is written: a float would round a long id."""


_DECODER = json.JSONDecoder(parse_float=_Number, parse_int=_Number, parse_constant=_Number)


class JsonReader(TextReader):
    @staticmethod
    def recognises(file: File, first_bytes: bytes) -> bool:
        start = first_bytes.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")  # in any Unicode
        return bool(re.match(rb'((```|//).*\n)?\s*(\{\s*["}]|\[\s*[\[\]{])', start))

    def batches(self, file: File, survey: Survey) -> Iterator[dict[str, pl.Series]]:
        """Read the file twice, since a key may first come in any row."""
        names: dict[str, None] = {}
        first_plain, first_nested = {}, {}  # type: ignore[var-annotated]
        for line, row in self._rows(file.uri):
            for name, cell in row.items():
                names[name] = None
                if cell is not None:
                    is_nested = isinstance(cell, dict | list)
                    (first_nested if is_nested else first_plain).setdefault(name, line)
                if isinstance(cell, _Number) and POINT in cell:  # it is no thousands mark
                    survey.votes[name] = {POINT: ""}
            if len(names) > MOST_COLUMNS:
                raise UserError(f"{file.uri} has more keys than the limit of {MOST_COLUMNS:,}.")
        if not first_plain:
            raise UserError(f"{file.uri} holds no rows of plain values. {_REMEDY}")
        for name in sorted(first_plain.keys() & first_nested.keys()):
            raise UserError(
                f"{file.uri}, line {first_nested[name]}: {name!r} is a list or an object, but a "
                f"plain value in line {first_plain[name]}. Write null for a missing value."
            )
        rows = self._rows(file.uri)
        while batch := [row for _, row in islice(rows, -(-BATCH_CELLS // len(names)))]:
            texts = {
                n: pl.Series([self._text(r.get(n)) for r in batch], dtype=pl.String) for n in names
            }
            yield texts | {name: texts[name].cast(pl.Binary) for name in first_nested}

    def _text(self, cell: Any) -> str | None:
        if isinstance(cell, _Number):
            return cell.replace(POINT, self.dialect.decimal_mark or POINT)
        if isinstance(cell, str):  # which may hold half a character, if the writer cut it
            return cell if cell.isascii() else cell.encode(errors="replace").decode()
        return None if cell is None else json.dumps(cell)

    def _rows(self, uri: str) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each row with the number of the line on which its document starts."""
        with naming_bad_text(uri, self.dialect.encoding):
            for line, text, is_alone in self._documents(uri):
                try:
                    value = _DECODER.decode(text)
                except json.JSONDecodeError as error:
                    line += error.lineno - 1
                    raise UserError(
                        f"{uri}, line {line}: no JSON ({error.msg}). {_REMEDY}"
                    ) from None
                except RecursionError:
                    raise UserError(f"{uri}, line {line}: values are nested too deeply.") from None
                value = _rows_under_a_key(value) if is_alone else value
                for row in value if isinstance(value, list) else [value]:
                    if not isinstance(row, dict):
                        raise UserError(f"{uri}, line {line}: a row is no object. {_REMEDY}")
                    yield line, row

    def _documents(self, uri: str) -> Iterator[tuple[int, str, bool]]:
        """Yield each line's number and text, and whether it is the file's only document.

        A document of several lines is read whole.
        """
        with fs.open_text(uri, self.dialect.encoding) as text:
            read = enumerate(iter(lambda: text.readline(LONGEST_LINE).lstrip("\ufeff"), ""), 1)
            lines = ((number, line) for number, line in read if not _NO_JSON.match(line))
            first = list(islice(lines, 1))
            if first and re.match(r"\s*(\[|.*[{\[]\s*$)", first[0][1]):
                yield first[0][0], (first[0][1] + text.read()).rstrip().removesuffix("```"), True
                return
            first += islice(lines, 1)
            for number, line in chain(first, lines):
                if len(line) >= LONGEST_LINE:
                    raise UserError(
                        f"{uri}, line {number}: the limit is {LONGEST_LINE:,} characters."
                    )
                yield number, line.strip().removesuffix(","), len(first) == 1


def _rows_under_a_key(document: Any) -> Any:
    """Return the one list of objects in a file's only object, as GeoJSON and many APIs have it."""
    values = document.values() if isinstance(document, dict) else ()
    lists = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    return lists[0] if len(lists) == 1 else document
