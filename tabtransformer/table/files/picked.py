"""The rows that a sample has picked from a row group."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from tabtransformer.table.arrays import as_array
from tabtransformer.table.files.reading import BATCH_ROWS, read_piece
from tabtransformer.table.schema import Piece

BATCH_CELLS = 1 << 23
PIECES_AT_ONCE = 4

Batch = dict[str, pa.Array]


def batch_rows_for(names: Sequence[str]) -> int:
    return min(BATCH_ROWS, BATCH_CELLS // len(names))


def read_sample(pieces: Sequence[Piece], names: Sequence[str]) -> Iterator[Batch]:
    """Yield the pieces' rows in order. Picked ones are slow to find, so threads go ahead."""
    if all(piece.picked is None for piece in pieces):
        yield from (batch for piece in pieces for batch in read_piece(piece, names))
        return
    coming: deque[Future[list[Batch]]] = deque()
    with ThreadPoolExecutor(PIECES_AT_ONCE) as pool:
        for piece in pieces:
            coming.append(pool.submit(list, read_picked(piece, names, batch_rows_for(names))))
            if len(coming) == PIECES_AT_ONCE:
                yield from coming.popleft().result()
        for each in coming:
            yield from each.result()


def read_picked(
    piece: Piece, names: Sequence[str], batch_rows: int = BATCH_ROWS
) -> Iterator[Batch]:
    """As `read_piece`, which yields every row from the piece's start to its stop."""
    start = piece.start
    for batch in read_piece(piece, names, batch_rows):
        if piece.picked is None:
            yield batch
            continue
        stop = start + len(batch[names[0]])
        first, last = piece.picked.searchsorted(np.array([start, stop], piece.picked.dtype))
        if first < last:  # Arrow cannot take from every type, but from the plain ones
            rows = piece.picked[first:last] - start
            yield {name: as_array(values).take(rows) for name, values in batch.items()}
        start = stop
