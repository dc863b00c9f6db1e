"""Encoded rows from all over a table."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
import pyarrow as pa

from tabtransformer.table.arrays import as_array
from tabtransformer.table.files.picked import Batch, batch_rows_for, read_picked, read_sample
from tabtransformer.table.schema import Piece, Table
from tabtransformer.table.vocabulary import Vocabulary

JOINED_ROWS = 16_384


def sample_ids(table: Table, vocabulary: Vocabulary, rows: int, seed: int) -> np.ndarray:
    """Return the (rows, features) ids of a fair sample of about so many rows, in random order."""
    batches = read_sample(table.sample(rows, seed), vocabulary.columns)
    ids = np.concatenate(list(_encoded(batches, vocabulary)))
    return ids[np.random.RandomState(seed).permutation(len(ids))]


def encoded(pieces: Iterable[Piece], vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """Yield the ids of the pieces' rows, in order, a bounded number of cells at a time."""
    names, size = vocabulary.columns, batch_rows_for(vocabulary.columns)
    return _encoded((b for piece in pieces for b in read_picked(piece, names, size)), vocabulary)


def _encoded(batches: Iterable[Batch], vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    enough = min(batch_rows_for(vocabulary.columns), JOINED_ROWS)
    return map(vocabulary.encode, _joined(batches, enough))


def _joined(batches: Iterable[Batch], enough: int) -> Iterator[Batch]:
    """Join small batches of the same types. Encoding has a fixed cost of thousands of rows."""

    def whole(parts: list[Batch]) -> Batch:
        if len(parts) == 1:
            return parts[0]
        return {name: pa.concat_arrays([part[name] for part in parts]) for name in parts[0]}

    def plain(batch: Batch) -> Batch:
        """A few rows would hold on to their whole dictionary."""
        arrays = {name: as_array(values) for name, values in batch.items()}
        return {
            name: values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
            for name, values in arrays.items()
        }

    def length(batch: Batch) -> int:
        return len(next(iter(batch.values())))

    ready = (batch if length(batch) >= enough else plain(batch) for batch in batches)
    for _, alike in groupby(ready, lambda batch: {n: values.type for n, values in batch.items()}):
        held, rows = [], 0
        for batch in alike:
            held.append(batch)
            if (rows := rows + length(batch)) >= enough:
                yield whole(held)
                held, rows = [], 0
        if held:
            yield whole(held)
