"""Counts of blocks of rows, which merge to the same result in any order and grouping."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import pyarrow as pa

from tabtransformer.table.columns.base import ColumnCounter

GATHERED_CELLS, GATHERED_TEXT_BYTES = 1 << 23, 1 << 23  # the latter in any one column

Batch = Mapping[str, pa.Array]


@dataclass(frozen=True)
class Summary:
    rows: int
    counters: dict[str, ColumnCounter]  # by column

    @property
    def open_columns(self) -> list[str]:
        """The columns that are still worth reading."""
        return [name for name, counter in self.counters.items() if counter.is_open]

    def emptied(self) -> Self:
        return type(self)(0, {name: counter.emptied() for name, counter in self.counters.items()})

    def merge(self, other: Self) -> Self:
        merged = {name: own.merge(other.counters[name]) for name, own in self.counters.items()}
        return type(self)(self.rows + other.rows, merged)

    def adding(self, batches: Iterable[Batch]) -> Self:
        """Count more rows, a bounded number of cells at a time."""
        total, counters = self.rows, dict(self.counters)
        for rows, chunks in _gathered(batches):
            total += rows
            for name, arrays in chunks.items():
                for _, alike in groupby(arrays, lambda array: array.type):  # shards' types differ
                    if counters[name].is_open:
                        counters[name] = counters[name].adding(pa.chunked_array(alike))
        return type(self)(total, counters)


def _gathered(batches: Iterable[Batch]) -> Iterator[tuple[int, dict[str, list[pa.Array]]]]:
    """Join small batches: each count has a fixed cost, which many small shards would multiply."""
    rows, text_bytes, chunks = 0, 0, defaultdict(list)
    for batch in batches:
        for name, values in batch.items():
            chunks[name].append(values)
        rows += len(values)
        texts = (v.nbytes for v in batch.values() if v.type in (pa.string(), pa.large_string()))
        text_bytes += max(texts, default=0)
        if rows * len(batch) >= GATHERED_CELLS or text_bytes >= GATHERED_TEXT_BYTES:
            yield rows, chunks
            rows = text_bytes = 0
            chunks.clear()
    if rows:
        yield rows, chunks
