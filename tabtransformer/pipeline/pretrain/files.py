"""What a pretraining keeps in the work directory: its checkpoints, and its shuffled rows.

The files are *blocks* of bare ids, row after row, so that any run of places is a range of bytes.
Imports no torch.
"""

import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from pyarrow.fs import FileSelector

from tabtransformer.backbone.checkpoint import Checkpoint, DamagedError
from tabtransformer.backbone.row_order import RowOrder, Window
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.storage import formats, fs

log = logging.getLogger(__name__)

KEPT = 2


@dataclass(frozen=True)
class CheckpointManager:
    uri: str
    inputs: str

    def _path(self, step: int) -> str:
        return f"{self.uri}/step-{step:09}.safetensors"

    def _steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)\.safetensors", n) for n in fs.names_in(self.uri))
        return [int(match[1]) for match in matches if match]

    def load(self, step: int) -> Checkpoint:
        return Checkpoint.from_bytes(fs.read(self._path(step)), self._path(step))

    def latest(self, quietly: bool = False) -> Checkpoint | None:
        """Return the newest checkpoint that is whole and belongs to these inputs."""
        for step in reversed(self._steps()):
            try:
                if (checkpoint := self.load(step)).inputs == self.inputs:
                    return checkpoint
            except DamagedError:
                pass
            if not quietly:
                log.warning("Passing over %s: it is damaged or from another run.", self._path(step))
        return None

    def sweep(self) -> None:
        """Delete the partial files of writes that were cut off."""
        for name in fs.names_in(self.uri):
            if name.endswith(fs.PARTIAL):
                fs.delete(f"{self.uri}/{name}")

    def save(self, checkpoint: Checkpoint) -> None:
        fs.write(self._path(checkpoint.step), checkpoint.to_bytes())
        for step in [step for step in self._steps() if step <= checkpoint.step][:-KEPT]:
            fs.delete(self._path(step))


LAYOUT = 1  # in the folder's name, so that the files of another layout are written anew
BLOCK_BYTES = 64 << 20  # in memory while it is sorted, with 16 for each row's place
CHUNK_ROWS = 32_768  # about this many go to a worker's device at once


@dataclass(frozen=True)
class ShuffledRows:
    uri: str
    order: RowOrder
    row: np.dtype  # of one row: its ids, in the smallest type that holds them
    block_rows: int

    @classmethod
    def below(cls, folder: str, inputs: str, order: RowOrder, vocabulary: Vocabulary) -> Self:
        largest = max(len(feature.id_counts) for feature in vocabulary.features) - 1
        row = np.dtype((np.min_scalar_type(largest).newbyteorder("<"), (len(vocabulary.features),)))
        block_rows = max(1, BLOCK_BYTES // (row.itemsize + 16))
        return cls(f"{folder}/{formats.digest(inputs, LAYOUT, block_rows)}", order, row, block_rows)

    @property
    def size(self) -> int:
        """In bytes."""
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

    def held_out(self) -> np.ndarray:
        return self.read([self.order.held_out]).astype(np.int32)

    def batches(self, start: int, share: slice) -> Iterator[np.ndarray]:
        """Yield a worker's rows of each batch from step `start`, as (steps, rows, features) chunks.

        It reads no other worker's rows, and one window ahead.
        """
        read = self._reader((self.order.settings.steps - start) * (share.stop - share.start))
        per_chunk = max(1, CHUNK_ROWS // (share.stop - share.start))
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
        """A small table that a worker would go round is read once."""
        if self.blocks > 1 or wanted_rows < self.order.used_rows:
            return self.read
        whole = self.read([range(self.order.used_rows)])
        return lambda places: np.concatenate([whole[run.start : run.stop] for run in places])


def read_into(rows: np.ndarray, uri: str, first: int) -> None:
    """Fill an array from a file of such rows, starting at row `first`."""
    filesystem, path = fs.locate(uri)
    with filesystem.open_input_file(path) as file:
        file.seek(first * rows.strides[0])
        if file.readinto(rows.reshape(-1).view(np.uint8)) != rows.nbytes:
            raise OSError(f"{uri} is cut short.")
