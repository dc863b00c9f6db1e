"""Where a table's scores go, a folder of parts or one file, and what they may replace.

An output has the kept columns, then the scorer's. CSV has no room for a record of what was written,
so an earlier file is judged by its column names, and by comparing its kept cells with the input's.
"""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from pyarrow.fs import FileType

from tabtransformer.data.names import match
from tabtransformer.data.reading import read_table
from tabtransformer.data.schema import Table
from tabtransformer.data.values import NOT_A_NUMBER, Columns, ValueType, written_text
from tabtransformer.data.writing import (
    FIRST_SCORES,
    TEXT_SUFFIXES,
    WORKBOOK,
    TextStyle,
    without_apostrophes,
)
from tabtransformer.errors import UserError, listing
from tabtransformer.scoring.streaming import Scoring
from tabtransformer.storage import formats, fs

INPUTS, MARKER = "_inputs.json", "_SUCCESS"  # parquet's readers skip names that start so
_PART = r"part-\d+\.parquet"
HEADER_BYTES = 1 << 22
_SCORE = re.compile(
    r"(prediction|probability)(_low|_high)?|reason_\d+_(value|effect)|embedding(_\d+)?"
    r"|hint_score|audit_(chance|column)|_(backbone|model|masked)"
)


class Written(NamedTuple):
    """What a scoring command reports."""

    line: str
    notes: list[str]
    facts: dict[str, Any]  # for scripts


def is_folder(uri: str) -> bool:
    """Say whether an output is to be a folder of parts."""
    if (held := fs.info(uri).type) == FileType.NotFound:
        return uri.endswith("/")
    if uri.endswith("/") and held != FileType.Directory:
        raise UserError(f"{uri.rstrip('/')} is a file, where a folder is to be written.")
    return bool(held == FileType.Directory)


@dataclass(frozen=True)
class Parts:
    """An output folder of numbered parquet files, which an interrupted command can complete."""

    folder: str
    count: int

    @classmethod
    def open(cls, uri: str, count: int, inputs: str, overwrite: bool) -> Self:
        """Begin an empty folder, or go on with one that was begun with the same inputs.

        `overwrite` deletes the parts of another output, or of a finished one. The caller has
        claimed the folder, so no partial file in it is a live command's.
        """
        folder = uri.rstrip("/")
        names, path = fs.names_in(folder), f"{folder}/{INPUTS}"
        if INPUTS not in names and any(not name.startswith(".") for name in names):
            raise UserError(f"{uri} is a folder with other files in it. Name a new or empty one.")
        earlier = (
            formats.parse(fs.read(path), "output", path)["inputs"] if INPUTS in names else None
        )
        if earlier not in (None, inputs) and not overwrite:
            raise UserError(
                f"{uri} holds the output of another model, input or flags. Name another folder, "
                "or give --overwrite."
            )
        starts_anew = earlier != inputs or (overwrite and MARKER in names)
        for name in names:  # the marker comes before the parts
            is_stale = starts_anew and re.fullmatch(f"{MARKER}|{_PART}", name)
            if is_stale or re.fullmatch(rf"\.({MARKER}|{INPUTS}|{_PART})\.\w+\{fs.PARTIAL}", name):
                fs.delete(f"{folder}/{name}")
        if starts_anew:
            fs.write(path, json.dumps(formats.stamp("output") | {"inputs": inputs}).encode())
        return cls(folder, count)

    def _name(self, index: int) -> str:
        return f"part-{index:0{max(5, len(str(self.count)))}}.parquet"

    def uri(self, index: int) -> str:
        return f"{self.folder}/{self._name(index)}"

    def missing(self) -> list[int]:
        """Return the numbers of the parts still to write. If there are any, delete the marker."""
        names = set(fs.names_in(self.folder))
        missing = [index for index in range(self.count) if self._name(index) not in names]
        if missing and MARKER in names:
            fs.delete(f"{self.folder}/{MARKER}")
        return missing

    def finish(self) -> None:
        if self.missing():
            raise UserError(
                f"Parts of {self.folder} were written where this machine cannot see them."
            )
        fs.write(f"{self.folder}/{MARKER}", b"")


# What an output may replace


def refuse_protected(uri: str, inputs: Iterable[str]) -> None:
    """Refuse what not even --overwrite may replace: an input, or a file that is no table."""
    own = fs.identity(uri).rstrip("/")
    for held in map(fs.identity, inputs):
        if held == own or held.startswith(f"{own}/"):
            what = "is also" if held == own else "holds"
            raise UserError(f"{uri} {what} an input, which would be lost. Name another output.")
    is_named = own.lower().endswith((".parquet", WORKBOOK, *TEXT_SUFFIXES))
    if not is_named and fs.info(uri).size and not _Earlier.at(uri, ",").names:
        raise UserError(
            f"{uri} is no parquet, CSV or TSV file, so not even --overwrite replaces it. Name "
            "another output."
        )


def refuse_loss(uri: str, scoring: Scoring, table: Table) -> None:
    """Refuse to replace a file, unless it is empty or an earlier output that nobody added to."""
    if not fs.info(uri).size:
        return
    if why := _loss(_Earlier.at(uri, TextStyle.like(table).separator_of(uri)), scoring, table):
        raise UserError(f"{uri} {why}. Name another output, or give --overwrite.")


def _loss(earlier: "_Earlier", scoring: Scoring, table: Table) -> str | None:
    """Say what replacing the file would lose."""
    names, new_scores = earlier.names, set(scoring.scores.names)
    if (first := next((at for at, name in enumerate(names) if name in FIRST_SCORES), None)) is None:
        return "is no earlier output, and would be lost"
    # CSV has an apostrophe before a name that looks like a formula.
    plain = {name: name if name in table.columns else name.removeprefix("'") for name in names}
    spelled = match(plain.values(), table.columns)
    kept = {name: spelled[plain[name]] for name in names[:first] if plain[name] in spelled}
    added = [name for name in names[:first] if name not in (*kept, *table.structs)]
    added += [name for name in names[first:] if not (name in new_scores or _is_score(name, names))]
    if added:
        return f"has the added column(s) {listing(added, 3)}, which would be lost"
    columns = table.columns
    flat = {n: own for n, own in kept.items() if ValueType.NESTED not in columns[own].value_types}
    try:
        before = _cells(earlier.read([*flat, names[first]]), flat)
    except (pa.ArrowException, UserError) as error:
        return f"has been edited: {str(error).splitlines()[0][:100].rstrip('.')}"
    if not any(cells.filled for cells in before):
        return None
    now = _cells(read_table(table, list(flat.values())), flat.values())
    # Kept cells may differ because the input is another day's. Labels cost too much to assume so.
    renewed = {*scoring.kept.names} - {*match(scoring.scorer.labels, columns).values()}
    for (name, own), old, new in zip(flat.items(), before, now, strict=True):
        if old.filled > new.filled and (old.rows == new.rows or new.rows > new.filled == 0):
            return f"has cells under {name!r} that are empty in {table.source}, and would be lost"
        if old.filled and old.digest != new.digest and own not in renewed:
            return f"has other cells under {name!r} than {table.source}, which would be lost"
    return None


def _is_score(name: str, names: list[str]) -> bool:
    """Say whether a scoring command could have written this column, among these others."""
    of_a_class = name.startswith("probability_") and "probability" not in names
    return of_a_class or f"{name}_effect" in names or bool(_SCORE.fullmatch(name))


@dataclass(frozen=True)
class _Earlier:
    """The file that an output would replace."""

    uri: str
    names: list[str]  # none, unless it is parquet or has an output's header
    separator: str | None = None  # None for parquet

    @classmethod
    def at(cls, uri: str, likely_separator: str) -> Self:
        filesystem, path = fs.locate(uri)
        with filesystem.open_input_file(path) as file, suppress(pa.ArrowInvalid, csv.Error):
            if (start := file.read(HEADER_BYTES)).startswith(b"PAR1"):
                return cls(uri, pq.read_schema(file).names)
            lines = start.decode("utf-8-sig", "replace").splitlines(keepends=True)
            for separator in (likely_separator, *",;\t|"):
                names = next(csv.reader(lines, delimiter=separator), [])
                if FIRST_SCORES.intersection(names):
                    return cls(uri, names, separator)
        return cls(uri, [])

    def read(self, names: list[str]) -> Iterator[Columns]:
        filesystem, path = fs.locate(self.uri)
        with filesystem.open_input_file(path) as file:
            if self.separator is None:
                batches = pq.ParquetFile(file).iter_batches(columns=names)
            else:
                batches = pyarrow.csv.open_csv(
                    file,
                    pyarrow.csv.ReadOptions(block_size=HEADER_BYTES),
                    pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True),
                    pyarrow.csv.ConvertOptions(
                        include_columns=names, column_types=dict.fromkeys(names, pa.string())
                    ),
                )
            for batch in batches:
                yield {name: batch[name] for name in names}


@dataclass
class _Cells:
    """A count and a hash of a column's filled cells, by which two files are compared."""

    rows: int = 0
    filled: int = 0
    digest: int = 0  # of each one's row and text

    def add(self, text: pl.Series) -> None:
        cells = text.replace(NOT_A_NUMBER, None).to_frame("text").with_row_index(offset=self.rows)
        hashes = cells.drop_nulls().hash_rows()
        self.rows, self.filled = self.rows + len(text), self.filled + len(hashes)
        self.digest = (self.digest + int(hashes.sum())) % 2**64


def _cells(batches: Iterable[Columns], names: Iterable[str]) -> list[_Cells]:
    found = [(name, _Cells()) for name in names]
    for batch in batches:
        for name, cells in found:
            cells.add(without_apostrophes(written_text(batch, name)))
    return [cells for _, cells in found]
