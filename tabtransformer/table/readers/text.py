"""Formats whose cells are copied as text, and whose columns get their types from those cells."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from tabtransformer.table.readers.base import File, Findings
from tabtransformer.table.readers.copied import CopiedReader
from tabtransformer.table.readers.csv import cells, dates, notation
from tabtransformer.table.values import WRITTEN


class TextReader(CopiedReader):
    @abstractmethod
    def batches(self, file: File, warnings: list[str]) -> Iterator[dict[str, pl.Series]]:
        """Yield at least one batch of columns of text. A column of nested values is binary."""

    def settings(self) -> dict[str, Any]:
        return self.dialect.model_dump(exclude_defaults=True)

    def row_groups(self, file: File, findings: Findings) -> Iterator[pa.Table]:
        dialect, patterns = self.dialect, findings.patterns
        chosen = self._date_formats(file) if dates.need_choosing(dialect.date_formats) else None
        for batch in self.batches(file, findings.warnings):
            columns = dict(batch)
            for name, raw in batch.items():
                if raw.dtype == pl.String:
                    written = cells.trimmed(raw, dialect)
                    formats = dialect.date_formats if chosen is None else chosen.get(name, ())
                    columns[name], found = cells.respelled(written, dialect, formats)
                    patterns[name] = cells.merge(patterns.get(name, {}), found)
                    if dialect.respells:
                        columns[WRITTEN + name] = written.set(written == columns[name], None)
            yield pa.table({name: values.to_arrow() for name, values in columns.items()})

    def _date_formats(self, file: File) -> Mapping[str, Sequence[str]]:
        def distinct(raw: pl.Series) -> pl.Series:
            return notation.without_markers(cells.trimmed(raw.unique(), self.dialect).drop_nulls())

        batches = (
            {name: distinct(raw) for name, raw in batch.items() if raw.dtype == pl.String}
            for batch in self.batches(file, [])
        )
        return dates.choose(batches, self.dialect.date_formats)
