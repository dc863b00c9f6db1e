"""The rows that a sample has picked from a row group."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tabtransformer.table.arrays import as_array
from tabtransformer.table.files.reading import BATCH_ROWS, read_piece
from tabtransformer.table.schema import Piece


def read_picked(
    piece: Piece, names: Sequence[str], batch_rows: int = BATCH_ROWS
) -> Iterator[dict[str, pa.Array]]:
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
