"""The order in which pretraining meets the rows: a function of seed, epoch and row groups.

Each epoch deals the table's pieces into windows, and shuffles the rows within each window. Epochs
follow each other in one endless stream, and step `s` trains on that stream's `s`-th batch. So a
position is found by arithmetic on the footers' row counts, whatever the number of workers.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tabtransformer.table.files.reading import read_piece
from tabtransformer.table.schema import Piece
from tabtransformer.table.vocabulary import Vocabulary

PIECES_PER_WINDOW = 8
# Parquet is decoded from a row group's start, so finer cuts would multiply the work.
MOST_PIECES_PER_ROW_GROUP = 16
HELD_OUT_ROWS, HELD_OUT_SHARE, HELD_OUT_PIECES = 2048, 0.05, 16

_DEAL, _SHUFFLE, _HOLD_OUT_PIECES, _HOLD_OUT_ROWS = range(4)


class RowOrder:
    def __init__(self, row_groups: Sequence[Piece], seed: int, shuffle_rows: int) -> None:
        self.seed = seed
        piece_rows = math.ceil(shuffle_rows / PIECES_PER_WINDOW)
        self.pieces = [piece for group in row_groups for piece in _cut(group, piece_rows)]
        rows = np.array([piece.rows for piece in self.pieces])
        self.held_out_rows = self._hold_out(rows)
        self.training_rows = rows - self.held_out_rows
        self.epoch_rows = int(self.training_rows.sum())
        self.windows_per_epoch = min(len(rows), math.ceil(self.epoch_rows / shuffle_rows))

    def _permutation(self, length: int, *purpose: int) -> np.ndarray:
        # RandomState, unlike Generator, promises the same numbers in every version of numpy.
        return np.random.RandomState([self.seed, *purpose]).permutation(length)

    def _hold_out(self, rows: np.ndarray) -> np.ndarray:
        """Return how many rows each piece keeps out of training. Few pieces give any."""
        order = self._permutation(len(rows), _HOLD_OUT_PIECES)
        wanted = min(HELD_OUT_ROWS, math.ceil(HELD_OUT_SHARE * rows.sum()))
        share = min(HELD_OUT_SHARE, wanted / rows[order[:HELD_OUT_PIECES]].sum())
        running = np.ceil(share * rows[order].cumsum()).clip(max=wanted).astype(int)
        held_out = np.zeros_like(rows)
        held_out[order] = np.diff(running, prepend=0)
        return held_out

    def _deal(self, epoch: int) -> list[np.ndarray]:
        order = self._permutation(len(self.pieces), _DEAL, epoch)
        return np.array_split(order, self.windows_per_epoch)

    def locate(self, position: int) -> tuple[int, int]:
        """Return the window that holds a row of the stream, and the row's place in it."""
        epoch, offset = divmod(position, self.epoch_rows)
        starts = np.cumsum([0, *(self.training_rows[pieces].sum() for pieces in self._deal(epoch))])
        window = int(np.searchsorted(starts, offset, side="right")) - 1
        return epoch * self.windows_per_epoch + window, offset - int(starts[window])

    def rows_in(self, window: int) -> int:
        return int(self.training_rows[self.pieces_of(window)].sum())

    def _read(self, index: int, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
        """Return a piece's training ids and its held-out ids."""
        batches = read_piece(self.pieces[index], vocabulary.columns)
        ids = np.concatenate([vocabulary.encode(batch) for batch in batches])
        if not (count := self.held_out_rows[index]):
            return ids, ids[:0]
        held_out = self._permutation(len(ids), _HOLD_OUT_ROWS, index)[:count]
        return np.delete(ids, held_out, axis=0), ids[held_out]

    def read_held_out(self, vocabulary: Vocabulary) -> np.ndarray:
        indices = np.flatnonzero(self.held_out_rows).tolist()
        return np.concatenate([self._read(index, vocabulary)[1] for index in indices])

    def pieces_of(self, window: int) -> list[int]:
        epoch, place = divmod(window, self.windows_per_epoch)
        return self._deal(epoch)[place].tolist()

    def read_pieces(self, indices: Sequence[int], vocabulary: Vocabulary) -> dict[int, np.ndarray]:
        return {index: self._read(index, vocabulary)[0] for index in indices}

    def shuffled(self, window: int, pieces: Mapping[int, np.ndarray]) -> np.ndarray:
        """Return a window's (rows, features) ids, given at least its own pieces."""
        ids = np.concatenate([pieces[index] for index in self.pieces_of(window)])
        order = self._permutation(len(ids), _SHUFFLE, *divmod(window, self.windows_per_epoch))
        return ids.take(order, axis=0)

    def read_window(self, window: int, vocabulary: Vocabulary) -> np.ndarray:
        return self.shuffled(window, self.read_pieces(self.pieces_of(window), vocabulary))


def _cut(group: Piece, piece_rows: int) -> list[Piece]:
    count = min(math.ceil(group.rows / piece_rows), MOST_PIECES_PER_ROW_GROUP)
    edges = [index * group.rows // count for index in range(count + 1)]
    return [replace(group, start=start, stop=stop) for start, stop in pairwise(edges)]
