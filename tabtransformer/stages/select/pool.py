"""Streaming the whole table into one shortlist."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tabtransformer.finetuning.selection.rows import shortlist_of
from tabtransformer.finetuning.selection.selector import Selector
from tabtransformer.finetuning.selection.shortlist import Shortlist
from tabtransformer.model.isolation import default_settings
from tabtransformer.process import console
from tabtransformer.stages.select.sides import Sides
from tabtransformer.table.files.reading import read_piece
from tabtransformer.table.schema import Piece, Table

BATCH_CELLS = 500_000
CELLS_PER_TASK, MOST_CELLS_HERE = 4_000_000, 25_000_000
SENTENCE_ROWS = 20_000  # a sentence model is too slow for a whole table


@dataclass(frozen=True)
class Pool:
    """It travels to Ray's tasks as it is."""

    selector: Selector
    handed_out: np.ndarray
    sides: Sides
    size: int
    seed: tuple[int, ...]
    share: float  # of the rows that are looked at

    def _shortlists(self, piece: Piece, start: int) -> Iterator[Shortlist]:
        vocabulary = self.selector.backbone.vocabulary
        random = np.random.RandomState([*self.seed, *divmod(start, 2**32)])
        batch_rows = max(BATCH_CELLS // len(vocabulary.features), 1)
        names = list(dict.fromkeys([*vocabulary.columns, *self.sides.columns]))
        for batch in read_piece(piece, names, batch_rows):
            rows = len(batch[vocabulary.columns[0]])
            may_choose = self.sides.of_rows(batch, start + np.arange(rows))[0]
            at = np.flatnonzero((random.rand(rows) < self.share) & may_choose)
            ids = vocabulary.encode({name: values.take(at) for name, values in batch.items()})
            yield shortlist_of(self.selector, ids, start + at, self.handed_out, self.size, random)
            start += rows

    @default_settings()
    def shortlist(self, pieces: list[tuple[Piece, int]]) -> Shortlist:
        """Each piece comes with the position of its first row."""
        return reduce(Shortlist.merge, (own for each in pieces for own in self._shortlists(*each)))


def shortlist_table(
    selector: Selector,
    table: Table,
    handed_out: np.ndarray,
    sides: Sides,
    size: int,
    seed: tuple[int, ...],
    start_ray: Callable[[], None],
) -> Shortlist:
    """A large table goes to Ray. The result is the same either way."""
    vocabulary = selector.backbone.vocabulary
    share = SENTENCE_ROWS / table.rows if vocabulary.attachments else 1
    pool, features = Pool(selector, handed_out, sides, size, seed, share), len(vocabulary.features)
    tasks, start = [], 0
    for pieces in table.tasks(max(CELLS_PER_TASK // features, 1)):
        starts = start + np.cumsum([0, *(piece.rows for piece in pieces)])
        tasks.append(list(zip(pieces, starts.tolist(), strict=False)))
        start = int(starts[-1])
    parts: Iterator[Shortlist] = map(pool.shortlist, tasks)
    if table.rows * features * min(share, 1) > MOST_CELLS_HERE:
        start_ray()
        from tabtransformer.stages.select.on_ray import shortlists_on_ray

        parts = shortlists_on_ray(pool.shortlist, tasks)
    with console.progress("Looking at rows", table.rows) as show:
        whole = next(parts)
        for part in parts:
            whole = whole.merge(part)
            show(round(whole.pool_rows / min(share, 1)))
    return whole
