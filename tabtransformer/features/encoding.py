"""The one place where rows become ids, for pretraining, fine-tuning and scoring alike.

Ids are int32 arrays of (rows, features). A row's ids do not depend on the other rows in its batch.
"""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from tabtransformer.backbone.ids import MISSING, UNSEEN
from tabtransformer.data.arrays import as_array, few_cells, frame_columns
from tabtransformer.data.reading import Batch, batch_rows_for, read_picked, read_piece, read_sample
from tabtransformer.data.schema import Piece, Table
from tabtransformer.data.values import WRITTEN, Columns, as_written
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.vocabulary import Vocabulary

JOINED_ROWS = 16_384
FEW_ROWS = 256  # up to so many, `shortcuts` are quicker


def frame_ids(frame: Any, vocabulary: Vocabulary) -> np.ndarray:
    """Return the ids of a pandas, polars or Arrow frame. Its other columns are ignored."""
    if (cells := few_cells(frame, vocabulary.columns, FEW_ROWS)) is None:
        batch = frame_columns(frame, vocabulary.columns)
        ids = batch_ids(batch, vocabulary)
    else:
        ids, left = _by_shortcuts(cells, vocabulary)
        batch = frame_columns(frame, left) if left else {}
        _encode(batch, vocabulary, left, ids.T)
    for name, mark in vocabulary.marks_in(batch).items():
        message = f"{name!r} holds {mark}, which meant missing in training. Make it null."
        warnings.warn(message, stacklevel=4)
    return ids


def _by_shortcuts(
    cells: dict[str, list[Any]], vocabulary: Vocabulary
) -> tuple[np.ndarray, list[str]]:
    """Return the ids that shortcuts give, and the columns that are still to be encoded."""
    rows, left = len(next(iter(cells.values()))), []
    ids: list[Sequence[int | None]] = [[MISSING] * rows] * len(vocabulary.features)
    for column, features in vocabulary.shortcuts.items():
        for place, shortcut in features:
            if shortcut is None or None in (own := list(map(shortcut, cells[column]))):
                left.append(column)
                break
            ids[place] = own
    return np.array(ids, dtype=np.int32).T.copy(), left


def piece_ids(pieces: Iterable[Piece], vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """Yield the ids of some pieces of a table, in order, a bounded number of cells at a time."""
    names = vocabulary.columns
    batches = (b for piece in pieces for b in read_picked(piece, names, batch_rows_for(names)))
    return joined_ids(batches, vocabulary)


def sample_ids(table: Table, vocabulary: Vocabulary, rows: int, seed: int) -> np.ndarray:
    """Return the ids of a fair sample of about `rows` rows of a table, in random order."""
    batches = read_sample(table.sample(rows, seed), vocabulary.columns)
    ids = np.concatenate(list(joined_ids(batches, vocabulary)))
    return ids[np.random.RandomState(seed).permutation(len(ids))]


def read_batches(
    piece: Piece, vocabulary: Vocabulary, batch_rows: int, also: Sequence[str] = ()
) -> Iterator[Batch]:
    """Yield a piece's raw cells: the columns that `batch_ids` needs, and those in `also`.

    Encoding is a second step, so that a caller can do it on another core, or for some rows only.
    """
    return read_piece(piece, list(dict.fromkeys([*vocabulary.columns, *also])), batch_rows)


def batch_ids(batch: Columns, vocabulary: Vocabulary) -> np.ndarray:
    """Return the ids of a batch of raw cells. An unused column's ids are all MISSING."""
    rows = len(batch[vocabulary.columns[0]])
    ids = np.full((len(vocabulary.features), rows), MISSING, dtype=np.int32)
    _encode(batch, vocabulary, set(vocabulary.columns) if rows else (), ids)
    return np.ascontiguousarray(ids.T)


def _encode(
    batch: Columns, vocabulary: Vocabulary, columns: Collection[str], ids: np.ndarray
) -> None:
    """Write the ids of some columns' features into a (features, rows) array."""
    features = vocabulary.features
    sharing = defaultdict(list)  # a column is parsed once for all its features of one kind
    for place, feature in enumerate(features):
        if feature.column in columns:
            sharing[feature.column, type(feature)].append(place)
    for (column, kind), places in sharing.items():
        parse = features[places[0]].parse
        is_words = kind is Categorical or kind.role == "text"
        cells = as_written(batch, column) if is_words else batch[column]
        parsed = parse(vocabulary.cells_of({column: cells}, column), column)
        for place in places:
            ids[place] = features[place].encode(parsed)
            if kind is Categorical and WRITTEN + column in batch:  # the model may know 1,5 as 1.5
                plain = features[place].encode(parse(vocabulary.cells_of(batch, column), column))
                is_new = (ids[place] == UNSEEN) & (plain != MISSING)
                ids[place, is_new] = plain[is_new]


def joined_ids(batches: Iterable[Batch], vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """Join small batches of the same types first, since each encoding has a high fixed cost."""
    enough = min(batch_rows_for(vocabulary.columns), JOINED_ROWS)
    ready = (batch if _rows(batch) >= enough else _without_dictionaries(batch) for batch in batches)
    for _, alike in groupby(ready, lambda batch: {n: cells.type for n, cells in batch.items()}):
        held, rows = [], 0
        for batch in alike:
            held.append(batch)
            rows += _rows(batch)
            if rows >= enough:
                yield batch_ids(_concatenated(held), vocabulary)
                held, rows = [], 0
        if held:
            yield batch_ids(_concatenated(held), vocabulary)


def _rows(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def _without_dictionaries(batch: Batch) -> Batch:
    """Decode dictionary columns, since a few rows would keep a whole dictionary in memory."""
    arrays = {name: as_array(cells) for name, cells in batch.items()}
    return {
        name: cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
        for name, cells in arrays.items()
    }


def _concatenated(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return {name: pa.concat_arrays([batch[name] for batch in batches]) for name in batches[0]}
