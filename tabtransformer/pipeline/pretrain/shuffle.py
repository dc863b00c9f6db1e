"""Writing the shuffled rows: an external sort by place, in two rounds of tasks with bounded memory.

The first round reads the table once, and encodes only the rows that the run uses. It writes them as
*runs*, files that are sorted by place. The second fills each block from its range of every run.
"""

import logging
import posixpath
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from tabtransformer.backbone.row_order import RowOrder
from tabtransformer.cluster import process
from tabtransformer.data.reading import BATCH_ROWS
from tabtransformer.data.schema import Piece, Table
from tabtransformer.errors import UserError
from tabtransformer.features.vocabulary import Vocabulary, encoded
from tabtransformer.pipeline.pretrain.files import ShuffledRows, read_into
from tabtransformer.settings import PretrainSettings
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

FOLDER = "_shuffled"
# Up to so much reading and so much encoding is done sooner than Ray Data starts.
MOST_CELLS_HERE, MOST_ROWS_HERE = 100_000_000, 1_000_000
READS_AT_ONCE = 16

Tasks = Callable[[int, Callable[[int], Any]], Iterable[Any]]  # runs work on 0 to a count, in order
Placed = tuple[np.ndarray, np.ndarray]  # the places of some rows, and their ids


def here(tasks: int, work: Callable[[int], Any]) -> Iterable[Any]:
    return map(work, range(tasks))


class Run(NamedTuple):
    uri: str
    starts: np.ndarray  # of each block's rows in it, and its end


@dataclass(frozen=True)
class Shuffle:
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
    ) -> Self:
        """`inputs` identifies the pretraining."""
        order, trained = RowOrder(table.rows, seed, settings), vocabulary.for_pretraining()
        rows = ShuffledRows.below(posixpath.join(workdir, FOLDER), inputs, order, trained)
        return cls(workdir, rows, table.row_groups, trained)

    def write(self, on_ray: Tasks) -> None:
        """Write the rows, unless they are there. Those of other runs make room."""
        rows, used = self.rows, self.rows.order.used_rows
        if rows.are_written():
            return
        self.delete()
        self._require_room()
        efforts = np.cumsum([group.effort for group in self.row_groups])
        cells = efforts[-1] * len(self.vocabulary.features)
        tasks = here if cells <= MOST_CELLS_HERE and used <= MOST_ROWS_HERE else on_ray
        if tasks is on_ray:
            log.info("  Shuffling %s rows from all over the table.", f"{used:,}")
        cuts = np.flatnonzero(np.diff((efforts - 1) // rows.block_rows)) + 1
        parts = np.split(np.arange(len(self.row_groups)), cuts)
        runs: list[Run] = []
        with process.progress("Shuffling", len(parts) + rows.blocks) as show:
            for done, own in enumerate(tasks(len(parts), lambda i: self._write_runs(parts[i])), 1):
                runs += own
                show(done)
            tasks = tasks if rows.blocks > 1 else here
            for done, _ in enumerate(tasks(rows.blocks, partial(self._write_block, runs)), 1):
                show(len(parts) + done)
        fs.delete_folder(self._runs_uri)

    def delete(self) -> None:
        fs.delete_folder(posixpath.join(self.workdir, FOLDER))

    def held_out(self) -> np.ndarray:
        """Once the shuffled rows are deleted, this reads the table again."""
        if self.rows.are_written():
            return self.rows.held_out()
        held_out = np.empty(len(self.rows.order.held_out), self.rows.row)
        for places, ids in self._placed(range(len(self.row_groups)), len(held_out)):
            held_out[places] = ids
        return held_out.astype(np.int32)

    @property
    def _runs_uri(self) -> str:
        return f"{self.rows.uri}/runs"

    @property
    def _record(self) -> np.dtype:
        """A row of a run, with its place within its block."""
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
                    yield self.row_groups[group].only(picked)

        for ids in encoded(pieces(), self.vocabulary):
            numbers, lacking = [], len(ids)
            while lacking:
                first, picked = due.popleft()
                if len(picked) > lacking:
                    due.appendleft((first, picked[lacking:]))
                numbers.append(first + picked[:lacking].astype(np.int64))
                lacking -= len(numbers[-1])
            yield self.rows.order.places_of(np.concatenate(numbers)), ids.astype(self.rows.row.base)

    def _write_runs(self, groups: np.ndarray) -> list[Run]:
        rows = self.rows
        runs: list[Run] = []
        placed = self._placed(groups.tolist(), rows.order.used_rows)
        while held := _up_to(rows.block_rows, placed):
            places, ids = map(np.concatenate, zip(*held, strict=True))
            held.clear()
            by_place = places.argsort()
            places, records = places[by_place], np.empty(len(places), self._record)
            records["place"], records["ids"] = places % rows.block_rows, ids[by_place]
            starts = places.searchsorted(np.arange(rows.blocks + 1) * rows.block_rows)
            runs.append(Run(f"{self._runs_uri}/{groups[0]}-{len(runs)}", starts.astype(np.uint32)))
            _write(runs[-1].uri, records)
        return runs

    def _write_block(self, runs: list[Run], block: int) -> None:
        rows = self.rows
        ids = np.empty(
            min(rows.block_rows, rows.order.used_rows - block * rows.block_rows), rows.row
        )

        def fill_from(run: Run) -> int:
            start, stop = run.starts[block : block + 2].tolist()
            if start < stop:
                read_into(records := np.empty(stop - start, self._record), run.uri, start)
                ids[records["place"]] = records["ids"]
            return int(stop - start)

        with ThreadPoolExecutor(READS_AT_ONCE) as pool:
            filled = sum(pool.map(fill_from, runs))
        assert filled == len(ids)
        _write(rows.path(block), ids)


def _up_to(rows: int, batches: Iterator[Placed]) -> list[Placed]:
    """Take batches until they have so many rows, or end."""
    taken = []
    while rows > 0 and (batch := next(batches, None)):
        taken.append(batch)
        rows -= len(batch[0])
    return taken


def _write(uri: str, rows: np.ndarray) -> None:
    with fs.writing(uri) as file:
        file.write(rows.reshape(-1).view(np.uint8))
