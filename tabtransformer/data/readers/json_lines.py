"""JSON Lines, and JSON that holds one list of rows. A row is an object of cells by column."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from typing import Any

import polars as pl
import pyarrow as pa

from tabtransformer.data.arrays import MOST_FIELDS
from tabtransformer.data.names import match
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


_PLAIN, _LIST, _OBJECT = "a plain value", "a list", "an object"
Path = tuple[str, ...]  # the keys that lead from a row to a cell


@dataclass
class _Key:
    """What the rows hold under one key, or the rows themselves."""

    lines: dict[str, int] = field(default_factory=dict)  # the first with each sort of cell
    keys: dict[str, "_Key"] = field(default_factory=dict)  # of its objects
    is_opaque: bool = False  # a map, or lists of more than plain values
    has_point: bool = False  # in a number

    def note(self, cell: Any, line: int, most_keys: int = MOST_FIELDS) -> None:
        if isinstance(cell, dict):
            self.lines.setdefault(_OBJECT, line)
            for key, inner in () if self.is_opaque else cell.items():
                (self.keys.get(key) or self.keys.setdefault(key, _Key())).note(inner, line)
            self.is_opaque |= len(self.keys) > most_keys
        elif isinstance(cell, list):
            self.lines.setdefault(_LIST, line)
            self.is_opaque |= not {dict, list}.isdisjoint(map(type, cell))
        elif cell is not None:
            self.lines.setdefault(_PLAIN, line)
            self.has_point |= isinstance(cell, _Number) and POINT in cell

    def columns(self, path: Path = ()) -> Iterator[tuple[Path, "_Key"]]:
        """Yield the keys below this one, with an object's own keys in its place."""
        for key, own in self.keys.items():
            has_fields = own.keys and own.lines.keys() == {_OBJECT} and not own.is_opaque
            yield from own.columns((*path, key)) if has_fields else [((*path, key), own)]


@dataclass(frozen=True)
class JsonReader(TextReader):
    columns: Mapping[Path, _Key] = field(default_factory=dict, compare=False)  # once it has looked

    @staticmethod
    def recognises(file: File, first_bytes: bytes) -> bool:
        start = first_bytes.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")  # in any Unicode
        return bool(re.match(rb'((```|//).*\n)?\s*(\{\s*["}]|\[\s*[\[\]{])', start))

    def row_groups(self, file: File, survey: Survey) -> Iterator[pa.Table]:
        """Read the file twice, since a key may first come in any row. Objects become structs."""
        columns = self._columns(file.uri, survey)
        for flat in TextReader.row_groups(replace(self, columns=columns), file, survey):
            yield pa.table(_nested({path: flat[".".join(path)] for path in columns}))

    def _columns(self, uri: str, survey: Survey) -> dict[Path, _Key]:
        rows, count = _Key(), 0
        for line, row in self._rows(uri):
            rows.note(row, line, MOST_COLUMNS)
            count += 1
            if rows.is_opaque:
                break
        if len(columns := dict(rows.columns())) > MOST_COLUMNS or rows.is_opaque:
            raise UserError(f"{uri} has more keys than the limit of {MOST_COLUMNS:,}.")
        # One object of objects or of lists is more likely a table in another layout than a row.
        is_row = any(_PLAIN in own.lines for own in rows.keys.values())
        is_row |= any(".".join(path) in self.expected for path in columns if len(path) > 1)
        if not (columns and (is_row or count > 1)):
            raise UserError(f"{uri} holds no rows of plain values. {_REMEDY}")
        for path, own in columns.items():
            name = ".".join(path)
            if own.has_point:  # it is no thousands mark
                survey.votes[name] = {POINT: ""}
            if len(own.lines) > 1:
                (usual, first), (odd, line), *_ = own.lines.items()
                survey.faults[name] = (
                    f"{uri}, line {line}: {name!r} is {odd}, but {usual} in line {first}. Write "
                    "null for a missing value."
                )
                if len(path) == 1 and _PLAIN in own.lines:
                    raise UserError(survey.faults[name])
        return columns

    def copy_key(self, file: File) -> Any:
        """In a small file, the expected columns may say whether its one object is a row."""
        return self.settings(), sorted(self.expected) if file.size < LONGEST_LINE else []

    def batches(self, file: File, survey: Survey) -> Iterator[dict[str, pl.Series]]:
        rows = self._rows(file.uri)
        while batch := [row for _, row in islice(rows, -(-BATCH_CELLS // len(self.columns)))]:
            yield {".".join(path): self._column(batch, path) for path in self.columns}

    def _column(self, cells: list[Any], path: Path) -> pl.Series:
        for key in path:
            cells = [cell.get(key) if cell else None for cell in cells]
        own, decimal = self.columns[path], self.dialect.decimal_mark or POINT
        if own.lines.keys() == {_LIST} and not own.is_opaque:
            lists = [cell and [_text(each, POINT) for each in cell] for cell in cells]
            return pl.Series(pa.array(lists, pa.large_list(pa.large_string())))
        texts = pl.Series([_text(cell, decimal) for cell in cells], dtype=pl.String)
        return texts.cast(pl.Binary) if own.is_opaque else texts

    def _rows(self, uri: str) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each row with the number of the line on which its document starts."""
        is_lines = re.search(r"(?i)\.(jsonl|ndjson)\b", uri)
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
                value = (
                    _rows_under_a_key(value, self.expected) if is_alone and not is_lines else value
                )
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


def _text(cell: Any, decimal: str) -> str | None:
    if isinstance(cell, _Number):
        return cell.replace(POINT, decimal)
    if isinstance(cell, str):  # which may hold half a character, if the writer cut it
        return cell if cell.isascii() else cell.encode(errors="replace").decode()
    return None if cell is None or cell == {} else json.dumps(cell)


def _nested(columns: Mapping[Path, pa.ChunkedArray]) -> dict[str, pa.ChunkedArray]:
    """Return columns by their first key. Neighbours that share one form a struct."""
    nested = {}
    for key, paths in groupby(columns, lambda path: path[0]):
        own = {path[1:]: columns[path] for path in paths}
        nested[key] = own[()] if () in own else pa.table(_nested(own)).to_struct_array()
    return nested


def _rows_under_a_key(document: Any, expected: Sequence[str]) -> Any:
    """Return the one list of objects in a file's only object, as GeoJSON and many APIs have it."""
    values = (
        document.values() if isinstance(document, dict) and not match(expected, document) else ()
    )
    lists = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict | list)]
    return lists[0] if len(lists) == 1 and isinstance(lists[0][0], dict) else document
