"""Telling the rounds among some files of labels from the others, and reading their label column."""

import logging
import posixpath
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import polars as pl
from pyarrow.fs import FileSelector

from tabtransformer.data import cells
from tabtransformer.data.dialect import Dialect
from tabtransformer.data.listing import NoFilesError, folder_of, list_files, would_list
from tabtransformer.data.names import match
from tabtransformer.data.readers import first_bytes, reader_for, workbook
from tabtransformer.data.readers.base import File
from tabtransformer.data.readers.csv import CsvReader
from tabtransformer.data.reading import read_table
from tabtransformer.data.schema import Table
from tabtransformer.data.sources import scan_files
from tabtransformer.data.values import ValueType, as_series, as_text, as_written, without_marks
from tabtransformer.labels.records import (
    CHOSEN_BY,
    FOLDER,
    LABEL_ID,
    ROUND,
    ROW,
    Record,
    records_in,
)
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

_MARKS = {LABEL_ID, CHOSEN_BY, ROUND}  # any of these columns makes a file a round
HEADER_LINES = 10  # an expert may have put a title above the header
_HEADER_BYTES = 1 << 18


@dataclass(frozen=True)
class LabelFiles:
    source: str
    rounds: list[Table]  # a file, or one sheet of it, each
    others: list[File]
    records: list[Record]  # of the rounds in their folders
    dialect: Dialect
    workdir: str

    @classmethod
    def find(
        cls,
        sources: Sequence[str],
        label: str,
        dialect: Dialect,
        workdir: str,
        next_round: str | None = None,
    ) -> Self:
        """The source that the file `next_round` will lie in may be empty."""
        held = [
            s for s in sources if not (next_round and would_list(s, next_round)) or _has_files(s)
        ]
        files = list_files(held, with_workbooks=True, quietly=True)
        with ThreadPoolExecutor(16) as pool:
            dialects = list(
                pool.map(lambda file: _round_dialects(file, label, dialect, workdir), files)
            )
        rounds = [
            scan_files(
                [file], file.uri + (f" ({own.sheet})" if len(each) > 1 else ""), own, workdir
            )
            for file, each in zip(files, dialects, strict=True)
            for own in each
        ]
        folders = {*map(folder_of, sources), *(posixpath.dirname(file.uri) for file in files)}
        folders.update(folder for source in sources for folder in _with_rounds(source))
        records = records_in([*folders, *([posixpath.dirname(next_round)] if next_round else [])])
        of_rounds = {file.uri for file, each in zip(files, dialects, strict=True) if each}
        listed = list_files(held, with_workbooks=True)
        others = [file for file in listed if file.uri not in of_rounds]
        if not records and len(books := list(filter(_is_workbook, others))) < len(others):
            notes = [file for file in books if not sheets_with(label, file)]  # on the other files
            others = [file for file in others if file not in notes]
            for file in notes:
                log.warning("Left out %s, which has no column %r.", file.uri, label)
        return cls(", ".join(sources), rounds, others, records, dialect, workdir)

    @property
    def columns(self) -> set[str]:
        tables = [*self.rounds, *([self.scan(self.others)] if self.others else [])]
        return {name for table in tables for name in table.columns}

    def scan(self, files: Sequence[File]) -> Table:
        source = files[0].uri if self.rounds and len(files) == 1 else self.source
        return scan_files(files, source, self.dialect, self.workdir)


def _with_rounds(source: str) -> set[str]:
    """Return the folders below a source that had one of its rounds, which may be gone."""
    if fs.is_file(source):
        return set()
    filesystem, path = fs.locate(folder_of(source))
    scheme = fs.S3 if fs.is_remote(source) else ""
    found = filesystem.get_file_info(FileSelector(path, allow_not_found=True, recursive=True))
    parts = (f"{scheme}{info.path}".rpartition(f"/{FOLDER}/") for info in found)
    return {
        at for at, _, name in parts if at and would_list(source, f"{at}/{name.rsplit('.', 2)[0]}")
    }


def _is_workbook(file: File) -> bool:
    return file.uri.lower().endswith(workbook.SUFFIXES)


def sheets_with(label: str, file: File) -> list[str]:
    """Return the sheets of a workbook whose first rows name the label."""
    sheets = workbook.first_rows(file.uri, HEADER_LINES).items()
    return [
        name for name, rows in sheets if match([label], (str(c).strip() for r in rows for c in r))
    ]


def _round_dialects(file: File, label: str, dialect: Dialect, workdir: str) -> list[Dialect]:
    """Return how to read each round in a file; none if it is no round.

    A round's layout is the product's own, or a spreadsheet's, and not that of the user's files.
    """
    reader = reader_for(file, dialect)
    marks = "decimal", "thousands", "encoding", "null_values"
    plain = Dialect(**{key: getattr(dialect, key) for key in marks})
    if isinstance(reader, workbook.WorkbookReader):
        headers = {
            plain.but(sheet=sheet, skip_rows=line): rows[line]
            for sheet, rows in workbook.first_rows(file.uri, HEADER_LINES).items()
            for line in [at for at, row in enumerate(rows) if _MARKS.intersection(row)][:1]
        }
        # Beside a round, a sheet that has no ids and no label is the expert's own summary.
        whole = [
            own for own, row in headers.items() if match([label, LABEL_ID, ROW], map(str, row))
        ]
        return whole or list(headers)
    if type(reader) is CsvReader:
        start = first_bytes(file.uri, _HEADER_BYTES).decode(dialect.encoding, "ignore")
        for line, text in enumerate(start.splitlines()[:HEADER_LINES]):
            if separator := _separator_beside_mark(text):
                return [plain.but(separator=separator, skip_rows=line)]
        return []
    if file.snapshot or _MARKS.isdisjoint(scan_files([file], file.uri, dialect, workdir).columns):
        return []
    return [dialect]


def _separator_beside_mark(header: str) -> str | None:
    mark, separator = f'"?(?:{"|".join(_MARKS)})"?', r'([^\w"\s]|\t)'
    found = re.search(f"{separator}{mark}(?:\\1|$)|^\ufeff?{mark}{separator}", header)
    return found[1] or found[2] if found else None


def read_label(table: Table, label: str, relabel: Mapping[str, str | None]) -> pl.Series:
    """Return every row's label, in the type that it has or that its text spells."""
    column = table.columns[name := table.require([label], "the label")[label]]
    is_text = column.inferred.value_type is ValueType.TEXT
    read = read_table(table, [name])
    labels = one_type(
        [as_series(as_written(batch, name) if is_text else batch[name]) for batch in read]
    )
    labels = without_marks(labels, table.dialect.null_values)  # parquet has no other way to say so
    types, text = set(column.value_types), as_text(labels if relabel else labels[:0], name)
    if relabeled := {old: new for old, new in relabel.items() if old in text}:
        labels = text.replace(relabeled)
        if any(relabeled.values()):
            return labels
        # Answers were only skipped, which must not change the others' type.
        found = cells.patterns_of(labels.drop_nulls().alias("value").value_counts())
        types = {cells.infer_type(found).value_type or ValueType.TEXT}
    else:
        table.refuse_doubt(name)
    if labels.dtype == pl.String and types == {ValueType.BOOLEAN}:
        return as_text(labels, name) == "true"
    if labels.dtype == pl.String and types == {ValueType.NUMBER}:
        whole = labels.cast(pl.Int64, strict=False)
        return whole if whole.null_count() == labels.null_count() else labels.cast(pl.Float64)
    return labels


def one_type(parts: Sequence[pl.Series]) -> pl.Series:
    """Join labels end to end, in the type that holds them all."""
    held = [part.clear().to_frame("label") for part in parts if part.null_count() < len(part)]
    common = pl.concat(held, how="vertical_relaxed")["label"].dtype if held else pl.String()
    return pl.concat([pl.Series(dtype=common), *(part.cast(common).alias("") for part in parts)])


def _has_files(source: str) -> bool:
    try:
        return bool(list_files([source], with_workbooks=True, quietly=True))
    except NoFilesError:
        return False
