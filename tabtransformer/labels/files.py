"""Telling the rounds among some files of labels from the others, and reading their label column."""

import logging
import posixpath
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import polars as pl
from pyarrow.fs import FileSelector

from tabtransformer.data.cells import Pattern, fit, infer_type, patterns_of
from tabtransformer.data.listing import NoFilesError, folder_of, is_workbook, list_files, would_list
from tabtransformer.data.names import match
from tabtransformer.data.reading import read_table
from tabtransformer.data.scan import COPIES, scan
from tabtransformer.data.schema import File, Table
from tabtransformer.data.sources import THREADS, Files, ListedFiles
from tabtransformer.data.values import (
    WRITTEN,
    Columns,
    ValueType,
    as_series,
    as_text,
    without_marks,
)
from tabtransformer.errors import UserError, listing
from tabtransformer.labels.records import (
    CHOSEN_BY,
    FOLDER,
    LABEL_ID,
    OWN_COLUMNS,
    ROUND,
    ROW,
    Record,
    records_in,
)
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

_MARKS = LABEL_ID, CHOSEN_BY, ROUND  # any of these columns makes a file a round
_NOT_AVAILABLE = r"(?i)^(na|#n/a|<na>|null|\\n)$"  # as programs write a missing label


@dataclass(frozen=True)
class LabelFiles:
    """The files of one source of labels, sorted into rounds of `select` and others."""

    source: str
    rounds: list[Table]  # a file, or one sheet of it, each
    others: list[File]
    records: list[Record]  # of the rounds in their folders
    files: Files
    label: str
    workdir: str

    @classmethod
    def find(cls, source: Files, label: str, workdir: str, next_round: str | None = None) -> Self:
        """List and sort the files. The folder that will hold `next_round` may still be empty."""
        paths = source.paths
        held = [p for p in paths if not (next_round and would_list(p, next_round)) or _has_files(p)]
        fetched = source.of_origins(f"{workdir.rstrip('/')}/{COPIES}")
        listed = list_files(held, with_workbooks=True, quietly=True)
        files = [*listed, *fetched]
        with ThreadPoolExecutor(THREADS) as pool:
            found = list(
                pool.map(lambda f: _rounds_in(source.only([f], f.uri), label, workdir), files)
            )
        rounds = [scan(each, workdir, (label, *OWN_COLUMNS)) for own in found for each in own]
        folders = {*map(folder_of, paths), *(posixpath.dirname(file.uri) for file in listed)}
        folders.update(folder for path in paths for folder in _with_rounds(path))
        records = records_in([*folders, *([posixpath.dirname(next_round)] if next_round else [])])
        of_rounds = {file.uri for file, own in zip(files, found, strict=True) if own}
        others = [*list_files(held, with_workbooks=True), *fetched]
        others = [file for file in others if file.uri not in of_rounds]
        own = cls(source.name, rounds, others, records, source, label, workdir)
        if not records and len(books := list(filter(is_workbook, others))) < len(others):
            for file in (each for each in books if not own.sheets_with_label(each)):
                log.warning("Left out %s, which has no column %r.", file.uri, label)
                others.remove(file)  # notes on the other files
        return own

    @property
    def columns(self) -> set[str]:
        tables = [*self.rounds, *([self.scan(self.others)] if self.others else [])]
        return {name for table in tables for name in table.columns}

    def scan(self, files: Sequence[File]) -> Table:
        name = files[0].uri if self.rounds and len(files) == 1 else self.source
        return scan(self.files.only(files, name), self.workdir, [self.label])

    def sheets_with_label(self, file: File) -> list[str]:
        headers = self.files.only([file]).headers([self.label]) or {}
        return [sheet for sheet, names in headers.items() if sheet and match([self.label], names)]

    def refuse_several_sheets(self, files: Sequence[File]) -> None:
        """Refuse a workbook with labels on two sheets, unless the user has chosen one."""
        for file in filter(is_workbook, files) if self.files.dialect.sheet is None else ():
            if len(held := self.sheets_with_label(file)) > 1:
                raise UserError(
                    f"{file.uri} has {self.label!r} on the sheets {listing(held)}, and only one is "
                    "read. Put the labels on one sheet, or give --sheet NAME (data.csv.sheet)."
                )


def _rounds_in(file: ListedFiles, label: str, workdir: str) -> list[ListedFiles]:
    """Return each round in a file, which is a sheet or all of it; none if it is no round."""
    plain = file.in_own_layout()
    if (headers := plain.headers(OWN_COLUMNS)) is None:
        is_round = not file.files[0].snapshot and scan(file, workdir).columns.keys() & _MARKS
        return [file] if is_round else []
    marked = {sheet: names for sheet, names in headers.items() if set(names) & set(_MARKS)}
    # Beside a round, a sheet that has no ids and no label is the expert's own summary.
    sheets = [s for s, names in marked.items() if match([label, LABEL_ID, ROW], names)] or [*marked]
    names = {sheet: f"{file.name} ({sheet})" if len(sheets) > 1 else file.name for sheet in sheets}
    return [replace(plain.sheet(sheet), name=name) for sheet, name in names.items()]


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


def read_label(
    table: Table, label: str, relabel: Mapping[str, str | None], classes: Sequence[str] | None
) -> pl.Series:
    """Return every row's label, in the type that it has or that its text spells.

    `classes` are None unless the label is known to have some, and empty if they have no names yet.
    A class such as `$5` or `1,2` stays as it is written.
    """
    column = table.columns[name := table.require([label], "the label")[label]]
    batches = list(read_table(table, [name]))
    parts = [_answers(b, name, column.inferred.value_type is ValueType.TEXT) for b in batches]
    if classes is not None and column.is_inferred:
        written = one_type([_answers(batch, name, True) for batch in batches]).cast(pl.String)
        is_whole = written.str.contains(r"^-?\d+,00?$")  # 1,0 is the class 1
        is_odd = written.is_in(list(classes)) if classes else ~is_whole
        is_odd &= ~written.str.contains(r"^-?\d+(\.0)?$")
        if (is_odd & fit(written, Pattern.OTHER_NUMBER, Pattern.OTHER_DATE)).any():
            written = without_marks(written, table.given_null_values)
            return as_text(written, name).replace(dict(relabel))
    # Parquet has no other way to say what means missing.
    labels = without_marks(one_type(parts), table.given_null_values)
    types, text = set(column.value_types), as_text(labels if relabel else labels[:0], name)
    if relabeled := {old: new for old, new in relabel.items() if old in text}:
        labels = text.replace(relabeled)
        if any(relabeled.values()):
            return labels
        # Answers were only skipped, which must not change the others' type.
        found = patterns_of(labels.drop_nulls().alias("value").value_counts())
        types = {infer_type(found).value_type or ValueType.TEXT}
    else:
        table.refuse_doubt(name)
    if labels.dtype == pl.String and fit(labels, Pattern.MARKER).any():
        return labels  # so that the stray answer is refused by its row
    if labels.dtype == pl.String and types == {ValueType.BOOLEAN}:
        return as_text(labels, name) == "true"
    if labels.dtype == pl.String and types == {ValueType.NUMBER}:
        whole = labels.cast(pl.Int64, strict=False)
        return whole if whole.null_count() == labels.null_count() else labels.cast(pl.Float64)
    return labels


def _answers(batch: Columns, name: str, is_text: bool) -> pl.Series:
    """Return a batch's labels. An answer such as `?` stays, though it is missing in a feature."""
    cells = as_series(batch[name])
    if WRITTEN + name not in batch:
        return cells
    written = as_series(batch[WRITTEN + name])
    written = written.set(cells.is_null() & written.str.contains(_NOT_AVAILABLE), None)
    return written if is_text else cells.fill_null(written)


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
