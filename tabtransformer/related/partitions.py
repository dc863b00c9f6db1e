"""Joining tables of any size in level memory, by an external merge sort.

A table comes as *parts*, each of which fits in memory. Sorting writes each part as a *run*: its
rows in order, in small blocks. The first row of each block is noted, so any range of the order
can be read from all runs, and cut into slices of a chosen size.

Rows to be joined are ordered by a hash of their key, and then by time. So a key with very many
events is cut by time like any other range. A small table is one run that stays in memory.
"""

import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.data.sources import mark_as_used
from tabtransformer.storage import fs

PART_CELLS = 1 << 21
LOCAL_CELLS = 1 << 22  # work on more than these goes to `run`
BLOCKS, MOST_RUNS = 128, 128  # blocks in a part; and runs, beyond which they are merged first
FEW_KEYS = 30_000
HASH = "_hash"

Run = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]  # `map`, or one on Ray
Order = Callable[[pl.DataFrame], np.ndarray]  # gives each row its place, which numpy can sort
Combine = Callable[[pl.DataFrame, Iterable[pl.DataFrame]], pl.DataFrame]


def part_rows(width: int) -> int:
    return max(PART_CELLS // max(width, 4), 1)


def stable_hashes(keys: pl.Series) -> np.ndarray:
    """Return 32 bits for each text, which are the same on any machine and in any release."""
    coded = keys.fill_null("").cast(pl.Binary).to_arrow().dictionary_encode()
    sums = np.fromiter(map(zlib.crc32, coded.dictionary.to_pylist()), np.uint64)
    return scrambled(sums)[coded.indices.to_numpy()]


def scrambled(bits: np.ndarray) -> np.ndarray:
    """Return 32 bits for each 64, by splitmix64."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (bits >> np.uint64(32)).astype(np.uint32)


@dataclass(frozen=True)
class Parts:
    """A table that is not computed yet. Each maker gives one part, and there is at least one."""

    makers: Sequence[Callable[[], pl.DataFrame]]
    rows: int  # at most, about
    width: int  # the cells of a row
    effort: int  # the cells that making all parts reads

    @property
    def is_small(self) -> bool:
        return self.rows <= part_rows(self.width)

    def then(self, change: Callable[[pl.DataFrame], pl.DataFrame]) -> Self:
        return replace(self, makers=[partial(_changed, make, change) for make in self.makers])

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return (make() for make in self.makers)


def _changed(make: Callable[[], pl.DataFrame], change: Callable[..., Any]) -> pl.DataFrame:
    return change(make())


class Cut(NamedTuple):
    """A point in a sorted table: before all rows at a place, or else before one block of one run.

    Rows at one place are ordered by their run, so even a million equal ones can be cut.
    """

    place: Any
    run: int = -1
    block: int = 0

    def within(self, run: int, places: np.ndarray) -> int:
        """Count the places of another run than its own that come before it."""
        return int(places.searchsorted(self.place, "right" if run < self.run else "left"))


@dataclass(frozen=True)
class _Run:
    rows: pl.DataFrame | str  # or the URI of an Arrow stream with a batch for each block
    firsts: np.ndarray  # the place of each block's first row
    starts: np.ndarray  # of each block and of the end, in rows
    offsets: np.ndarray | None = None  # the same, in bytes of the stream

    def blocks(self, first: int, last: int) -> pl.DataFrame:
        if isinstance(self.rows, pl.DataFrame):
            return self.rows[int(self.starts[first]) : int(self.starts[last])]
        assert self.offsets is not None
        header, start, stop = self.offsets[[0, first, last]].tolist()
        filesystem, path = fs.locate(self.rows)
        with filesystem.open_input_file(path) as file:
            content = file.read_at(header, 0) + file.read_at(stop - start, start)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pl.DataFrame(pa.ipc.open_stream(content, options=options).read_all())


@dataclass(frozen=True)
class Sorted:
    """A table in an order, of which any range can be read. None stands for either end."""

    runs: Sequence[_Run]
    order: Order
    empty: pl.DataFrame  # with its columns
    width: int
    left_out: int = 0  # rows with no place

    @property
    def rows(self) -> int:
        return sum(int(run.starts[-1]) for run in self.runs)

    @property
    def is_small(self) -> bool:
        return self.rows <= part_rows(self.width)

    def cuts(self, low: Cut | None = None, high: Cut | None = None, width: int = 0) -> list[Cut]:
        """Return the cuts that make parts of the range between two places."""
        owners, blocks, places, sizes = [], [], [], []
        for index, run in enumerate(self.runs):
            first = low.within(index, run.firsts) if low else 0
            last = high.within(index, run.firsts) if high else len(run.firsts)
            blocks.append(np.arange(first, last))
            owners.append(np.full(last - first, index))
            places.append(run.firsts[first:last])
            sizes.append(np.diff(run.starts[first : last + 1]))
        if not places:
            return []
        owner, block, place, size = map(np.concatenate, (owners, blocks, places, sizes))
        ranked = np.argsort(place, kind="stable")
        parts = (size[ranked].cumsum() - size[ranked]) // part_rows(width or self.width)
        chosen = ranked[1:][np.diff(parts) > 0]
        return [Cut(place[at], int(owner[at]), int(block[at])) for at in chosen]

    def read(self, low: Cut | None = None, high: Cut | None = None) -> pl.DataFrame:
        """Return the rows between two cuts, in any order."""
        found = [self.empty]
        for index, run in enumerate(self.runs):
            first, last = 0, len(run.firsts)
            if low:
                first = low.block if low.run == index else max(low.within(index, run.firsts) - 1, 0)
            if high:
                last = high.block if high.run == index else high.within(index, run.firsts)
            if first < last:
                rows = run.blocks(first, last)
                places = self.order(rows) if low or high else np.empty(0)
                start = low.within(index, places) if low and low.run != index else 0
                stop = high.within(index, places) if high and high.run != index else len(rows)
                found.append(rows[start:stop])
        return pl.concat(found, rechunk=True)

    def slices(self, low: Cut | None = None, high: Cut | None = None) -> Iterator[pl.DataFrame]:
        """Yield the rows between two places, a part at a time, with the parts in order."""
        return (self.read(*ends) for ends in pairwise([low, *self.cuts(low, high), high]))


def key_start(hashed: float) -> Cut:
    return Cut(complex(hashed, -np.inf))


def key_spans(*tables: Sorted) -> list[tuple[Cut | None, Cut | None]]:
    """Cut tables that are sorted by key into ranges of whole keys, of about a part of each."""
    hashes = sorted({cut.place.real for table in tables for cut in table.cuts()})
    return list(pairwise([None, *map(key_start, hashes), None]))


@dataclass(frozen=True)
class Work:
    """Where large work runs and keeps its files. With no folder, all stays in this process."""

    folder: str | None = None
    run: Run = map

    def each(self, work: Callable[[Any], Any], items: Sequence[Any], effort: int) -> list[Any]:
        is_large = self.folder and effort > LOCAL_CELLS and len(items) > 1
        return list((self.run if is_large else map)(work, items))

    def sort(self, parts: Parts, order: Order, needed: str | None = None) -> Sorted:
        """Compute the parts, and sort them. Rows with a null in `needed` are only counted."""
        folder = None if parts.is_small else self.folder
        work = partial(_sort_part, order, needed, parts.width, folder)
        runs, empties, left_out = zip(*self.each(work, parts.makers, parts.effort), strict=True)
        table = Sorted(list(filter(None, runs)), order, empties[0], parts.width, sum(left_out))
        while folder and len(table.runs) > MOST_RUNS:
            size = min(-(-len(table.runs) // MOST_RUNS), MOST_RUNS)
            starts = range(0, len(table.runs), size)
            groups = [replace(table, runs=table.runs[at : at + size]) for at in starts]
            merged = self.each(partial(_merge, folder), groups, table.rows * table.width)
            table = replace(table, runs=merged)
        return table

    def few_keys(self, table: Sorted, column: str) -> pl.Series | None:
        """Return a column's distinct values, if it pays to filter another table by them."""
        if self.folder and not table.is_small:
            return None
        keys = table.read()[column].unique()
        return None if self.folder and len(keys) > FEW_KEYS else keys

    def by_key(self, parts: Parts, key: str, time: str | float) -> Sorted:
        """Sort by the key's hash, and then by a column of times or by one time for all."""
        hashed = parts.then(lambda rows: rows.with_columns(_hash=stable_hashes(rows[key])))
        return self.sort(
            hashed, partial(_key_places, time), time if isinstance(time, str) else None
        )


@contextmanager
def scratch(folder: str | None, run: Run) -> Iterator[Work]:
    """Give work a folder of its own for sorting, which is deleted afterwards."""
    if folder is None:
        yield Work()
        return
    own = f"{folder}/sorting/{uuid.uuid4().hex[:8]}"
    try:
        mark_as_used(own, "")  # which also deletes what killed commands left
        yield Work(own, run)
    finally:
        fs.delete_folder(own)


def _key_places(time: str | float, rows: pl.DataFrame) -> np.ndarray:
    """numpy orders complex numbers by their real part, and then by the other."""
    places = rows[HASH].to_numpy().astype(complex)
    places.imag = rows[time].to_numpy() if isinstance(time, str) else time
    return places


def _sort_part(
    order: Order, needed: str | None, width: int, folder: str | None, make: Callable[[], Any]
) -> tuple[_Run | None, pl.DataFrame, int]:
    rows = make()
    if left_out := rows[needed].null_count() if needed else 0:
        rows = rows.filter(rows[needed].is_not_null())
    run = _as_run([rows], order, width, folder) if len(rows) else None
    return run, pl.DataFrame(schema=rows.schema), left_out


def _merge(folder: str, table: Sorted) -> _Run:
    run = _as_run(filter(len, table.slices()), table.order, table.width, folder)
    for each in table.runs:
        fs.delete(str(each.rows))
    return run


def _as_run(slices: Iterable[pl.DataFrame], order: Order, width: int, folder: str | None) -> _Run:
    """Sort slices that follow each other into one run. With no folder, there is one slice."""
    size = max(part_rows(width) // BLOCKS, 1)
    firsts, starts, offsets = [], [0], []

    def in_order() -> Iterator[pl.DataFrame]:
        for rows in slices:
            places = order(rows)
            ranked = np.argsort(places)
            firsts.append(places[ranked[::size]])
            starts.extend(starts[-1] + np.r_[size : len(rows) : size, len(rows)])
            yield rows[ranked]

    if folder is None:
        (held,) = in_order()
        return _Run(held, firsts[0], np.array(starts))
    uri, writer = f"{folder}/{uuid.uuid4().hex}.arrows", None
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with fs.writing(uri) as file:
        for rows in in_order():
            (batch,) = rows.to_arrow().combine_chunks().to_batches()
            if writer is None:
                writer = pa.ipc.new_stream(file, batch.schema, options=options)
                # This writes the schema. An empty slice would bring all of the batch's text along.
                writer.write_batch(pa.RecordBatch.from_pylist([], batch.schema))
                offsets.append(file.tell())
            for start in range(0, len(batch), size):
                writer.write_batch(batch[start : start + size])
                offsets.append(file.tell())
    return _Run(uri, np.concatenate(firsts), np.array(starts), np.array(offsets))


def meet(left: Sorted, right: Sorted, combine: Combine, width: int) -> Parts:
    """Return `combine` of each part of `left` and the slices of `right` that have its keys.

    Both are sorted by key. The slices end at the time of the part's last row. `width` is that of
    the result.
    """
    ends = [
        pair
        for low, high in key_spans(left, right)
        for pair in pairwise([low, *left.cuts(low, high, max(width, left.width)), high])
    ]
    makers = [partial(_met, left, right, combine, *pair) for pair in ends]
    return Parts(makers, left.rows, width, left.rows * width + right.rows * right.width)


def _met(
    left: Sorted, right: Sorted, combine: Combine, low: Cut | None, high: Cut | None
) -> pl.DataFrame:
    rows, slices = left.read(low, high), iter([right.empty])
    if len(places := left.order(rows)):
        slices = right.slices(key_start(places.min().real), Cut(places.max()))
    return combine(rows.drop(HASH), (each.drop(HASH) for each in slices))
