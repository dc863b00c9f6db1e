"""A run's encoded rows in the work directory, in their random order, and a worker's share of them.

The files are *blocks* of bare ids, row after row, so that any run of places is a range of bytes.
Imports no torch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from pyarrow.fs import FileSelector

from tabtransformer.storage import formats, fs
from tabtransformer.table.row_order import RowOrder, Window
from tabtransformer.table.vocabulary import Vocabulary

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
