"""The encoded rows of a pretraining, written in shuffled order and read back by its workers.

A row's *place* is its position in that order. The files are *blocks* of bare ids, row after row, so
a range of places is a range of bytes. They are written by an external sort with bounded memory. Its
first round reads the table once, encodes only the rows in use, and writes *runs*: files sorted by
place. The second fills each block from its range of every run.

Ray's tasks import this module, so it must not load torch.
"""

import logging
import math
import posixpath
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from pyarrow.fs import FileSelector

from tabtransformer.backbone.row_order import RowOrder, Window
from tabtransformer.cluster import process
from tabtransformer.data.reading import BATCH_ROWS
from tabtransformer.data.schema import Piece, Table
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import piece_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.settings import PretrainSettings
from tabtransformer.storage import formats, fs

log = logging.getLogger(__name__)

FOLDER = "_shuffled"
FORMAT = 1  # in the folder's name, so that files of another format are written anew
BLOCK_BYTES = 64 << 20  # in memory while it is sorted, with 16 for each row's place
CHUNK_ROWS = 32_768  # about this many go to a worker's device at once
# Up to so much reading and so much encoding is done sooner than Ray Data starts.
MOST_CELLS_HERE, MOST_ROWS_HERE = 100_000_000, 1_000_000
READS_AT_ONCE = 16

Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]  # `map` or `RaySession.map`
Placed = tuple[np.ndarray, np.ndarray]  # the places of some rows, and their ids


@dataclass(frozen=True)
class ShuffledRows:
    """A table's encoded rows in shuffled order, as a folder of blocks that workers read."""

    uri: str
    order: RowOrder
    row: np.dtype  # of one row: its ids, in the smallest type that holds them
    block_rows: int

    @property
    def size(self) -> int:
        """The size of all the blocks, in bytes."""
        return self.order.used_rows * self.row.itemsize

    @property
    def blocks(self) -> int:
        return math.ceil(self.order.used_rows / self.block_rows)

    def path(self, block: int) -> str:
        return f"{self.uri}/block-{block:06}.ids"

    def are_written(self) -> bool:
        filesystem, folder = fs.locate(self.uri)
        files = filesystem.get_file_info(FileSelector(folder, allow_not_found=True))
        return self.size == sum(file.size for file in files if file.extension == "ids")

    def read(self, places: Sequence[range]) -> np.ndarray:
        """Return the (rows, features) ids at these places."""
        ids, done = np.empty(sum(map(len, places)), self.row), 0
        for run in places:
            next_block = (run.start // self.block_rows + 1) * self.block_rows
            edges = [run.start, *range(next_block, run.stop, self.block_rows), run.stop]
            for start, stop in pairwise(edges):
                block, first = divmod(start, self.block_rows)
                read_into(ids[done : done + stop - start], self.path(block), first)
                done += stop - start
        return ids

    def batches(self, start: int, share: slice) -> Iterator[np.ndarray]:
        """Yield a worker's rows of each batch from step `start`, as (steps, rows, features) chunks.

        It reads no other worker's rows, and one window ahead.
        """
        width = share.stop - share.start
        read = self._reader((self.order.settings.steps - start) * width)
        per_chunk = max(1, CHUNK_ROWS // width)
        windows = self.order.windows(start, share)

        def fetch() -> tuple[Window, np.ndarray] | None:
            window = next(windows, None)
            return window and (window, read(window.places))

        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(fetch)
            while fetched := coming.result():
                (window, ids), coming = fetched, pool.submit(fetch)
                for first in range(0, len(window.batches), per_chunk):
                    yield ids[window.batches[first : first + per_chunk]].astype(np.int32)

    def _reader(self, wanted_rows: int) -> Callable[[Sequence[range]], np.ndarray]:
        """Return a function like `read`, which keeps a small table in memory if it is reread."""
        if self.blocks > 1 or wanted_rows < self.order.used_rows:
            return self.read
        whole = self.read([range(self.order.used_rows)])
        return lambda places: np.concatenate([whole[run.start : run.stop] for run in places])


class SortedRun(NamedTuple):
    """A temporary file of rows that are sorted by their place in the shuffled order."""

    uri: str
    starts: np.ndarray  # where each block's rows start in it, and its end


@dataclass(frozen=True)
class Shuffle:
    """The sort that writes a table's rows into blocks."""

    workdir: str
    rows: ShuffledRows
    row_groups: list[Piece]
    vocabulary: Vocabulary

    @classmethod
    def of(
        cls,
        workdir: str,
        inputs: str,
        table: Table,
        vocabulary: Vocabulary,
        seed: int,
        settings: PretrainSettings,
        set_aside: int = 0,
    ) -> Self:
        """Plan the shuffle of the pretraining whose digest is `inputs`. See `RowOrder` too."""
        trained = vocabulary.for_pretraining()
        largest = max(len(feature.id_counts) for feature in trained.features) - 1
        row = np.dtype((np.min_scalar_type(largest).newbyteorder("<"), (len(trained.features),)))
        block_rows = max(1, BLOCK_BYTES // (row.itemsize + 16))
        uri = posixpath.join(workdir, FOLDER, formats.digest(inputs, FORMAT, block_rows))
        rows = ShuffledRows(uri, RowOrder(table.rows, seed, settings, set_aside), row, block_rows)
        return cls(workdir, rows, table.row_groups, trained)

    def write(self, on_ray: Map) -> None:
        """Write the blocks unless they are there, deleting those of any other pretraining."""
        rows, used = self.rows, self.rows.order.used_rows
        if rows.are_written():
            return
        self.delete()
        self._require_room()
        efforts = np.cumsum([group.effort for group in self.row_groups])
        cells = efforts[-1] * len(self.vocabulary.features)
        tasks: Map = map
        if cells > MOST_CELLS_HERE or used > MOST_ROWS_HERE:
            tasks = on_ray
            log.info("  Shuffling %s rows from all over the table.", f"{used:,}")
        cuts = np.flatnonzero(np.diff((efforts - 1) // rows.block_rows)) + 1
        parts = np.split(np.arange(len(self.row_groups)), cuts)
        runs: list[SortedRun] = []
        with process.progress("Shuffling", len(parts) + rows.blocks) as show:
            for done, own in enumerate(tasks(self._write_runs, parts), 1):
                runs += own
                show(done)
            tasks = tasks if rows.blocks > 1 else map
            for done, _ in enumerate(
                tasks(partial(self._write_block, runs), range(rows.blocks)), 1
            ):
                show(len(parts) + done)
        fs.delete_folder(f"{rows.uri}/runs")

    def delete(self) -> None:
        fs.delete_folder(posixpath.join(self.workdir, FOLDER))

    def held_out(self) -> np.ndarray:
        return self.first(len(self.rows.order.held_out))

    def first(self, count: int) -> np.ndarray:
        """Return the ids at the first places, from the blocks or, without them, from the table.

        The held-out rows come first.
        """
        count = min(count, self.rows.order.used_rows)
        if self.rows.are_written():
            return self.rows.read([range(count)]).astype(np.int32)
        found = np.empty(count, self.rows.row)
        for places, ids in self._placed(range(len(self.row_groups)), count):
            found[places] = ids
        return found.astype(np.int32)

    @property
    def _record(self) -> np.dtype:
        """The type of a run's row: its place within its block, and its ids."""
        return np.dtype([("place", "<u4"), ("ids", self.rows.row)])

    @cached_property
    def _first_rows(self) -> np.ndarray:
        return np.cumsum([0, *(group.rows for group in self.row_groups)])

    def _require_room(self) -> None:
        if fs.is_remote(self.rows.uri):
            return
        needed = self.rows.size + self.rows.order.used_rows * self._record.itemsize
        if (free := shutil.disk_usage(self.workdir).free) < needed:
            raise UserError(
                f"Shuffling the rows needs {needed / 1e9:,.1f} GB in {self.workdir}, which has "
                f"{free / 1e9:,.1f} GB free. Make room, or set workdir to another disk or to S3."
            )

    def _picked(self, group: int, wanted: int) -> np.ndarray:
        """Return the rows of a row group whose places are below `wanted`."""
        length, parts = self.row_groups[group].rows, []
        for start in range(0, length, BATCH_ROWS):
            rows = np.arange(start, min(start + BATCH_ROWS, length))
            is_wanted = self.rows.order.places_of(self._first_rows[group] + rows) < wanted
            parts.append(rows[is_wanted].astype(np.min_scalar_type(length)))
        return np.concatenate(parts)

    def _placed(self, groups: Iterable[int], wanted: int) -> Iterator[Placed]:
        """Yield the places and the ids of the rows whose places are below `wanted`."""
        due: deque[tuple[int, np.ndarray]] = deque()  # rows being read, after their group's first

        def pieces() -> Iterator[Piece]:
            for group in groups:
                if len(picked := self._picked(group, wanted)):
                    due.append((self._first_rows[group], picked))
                    yield _among(self.row_groups[group], picked)

        for ids in piece_ids(pieces(), self.vocabulary):
            numbers, lacking = [], len(ids)
            while lacking:
                first, picked = due.popleft()
                if len(picked) > lacking:
                    due.appendleft((first, picked[lacking:]))
                numbers.append(first + picked[:lacking].astype(np.int64))
                lacking -= len(numbers[-1])
            yield self.rows.order.places_of(np.concatenate(numbers)), ids.astype(self.rows.row.base)

    def _write_runs(self, groups: np.ndarray) -> list[SortedRun]:
        rows = self.rows
        runs: list[SortedRun] = []
        placed = self._placed(groups.tolist(), rows.order.used_rows)
        while held := _up_to(rows.block_rows, placed):
            places, ids = map(np.concatenate, zip(*held, strict=True))
            held.clear()
            by_place = places.argsort()
            places, records = places[by_place], np.empty(len(places), self._record)
            records["place"], records["ids"] = places % rows.block_rows, ids[by_place]
            starts = places.searchsorted(np.arange(rows.blocks + 1) * rows.block_rows)
            runs.append(
                SortedRun(f"{rows.uri}/runs/{groups[0]}-{len(runs)}", starts.astype(np.uint32))
            )
            _write(runs[-1].uri, records)
        return runs

    def _write_block(self, runs: list[SortedRun], block: int) -> None:
        rows = self.rows
        ids = np.empty(
            min(rows.block_rows, rows.order.used_rows - block * rows.block_rows), rows.row
        )

        def fill_from(run: SortedRun) -> int:
            start, stop = run.starts[block : block + 2].tolist()
            if start < stop:
                read_into(records := np.empty(stop - start, self._record), run.uri, start)
                ids[records["place"]] = records["ids"]
            return int(stop - start)

        with ThreadPoolExecutor(READS_AT_ONCE) as pool:
            filled = sum(pool.map(fill_from, runs))
        assert filled == len(ids)
        _write(rows.path(block), ids)


def _among(piece: Piece, rows: np.ndarray) -> Piece:
    """Return some rows of a piece, which are counted among its own."""
    if piece.picked is not None:
        return piece.only(piece.picked[rows])
    return piece.only(piece.start + rows.astype(np.int64) if piece.start else rows)


def _up_to(rows: int, batches: Iterator[Placed]) -> list[Placed]:
    """Take batches until they hold at least this many rows, or there are no more."""
    taken = []
    while rows > 0 and (batch := next(batches, None)):
        taken.append(batch)
        rows -= len(batch[0])
    return taken


def read_into(rows: np.ndarray, uri: str, first: int) -> None:
    """Fill an array with a file's raw bytes, starting at the file's row `first`."""
    filesystem, path = fs.locate(uri)
    with filesystem.open_input_file(path) as file:
        file.seek(first * rows.strides[0])
        if file.readinto(rows.reshape(-1).view(np.uint8)) != rows.nbytes:
            raise OSError(f"{uri} is cut short.")


def _write(uri: str, rows: np.ndarray) -> None:
    with fs.writing(uri) as file:
        file.write(rows.reshape(-1).view(np.uint8))
