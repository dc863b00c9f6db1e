"""Training a large embedding table by the rows that a batch has touched, and no others.

Shapes depend only on the batch's, so a step never waits for the device.
"""

import torch
from torch import Tensor

from tabtransformer.backbone import distributed
from tabtransformer.backbone.adamw import EPSILON, SQUARES_DECAY
from tabtransformer.backbone.encoder import ColumnEmbedding
from tabtransformer.backbone.objectives import Share

LEAST_TABLE_ROWS = 16_384  # of a table; a smaller one is quicker to update whole
SWEEP_STEPS = 256  # each row decays once in so many steps


def is_large(embedding: ColumnEmbedding, batch_size: int) -> bool:
    """Say whether a table has many rows, and more than a batch has cells."""
    return len(embedding.table) > max(LEAST_TABLE_ROWS, batch_size * len(embedding.mask_rows))


class SparseTable:
    """AdamW for one table, with all that momentum would add later taken at once.

    So a row moves about as far as under AdamW, but only in a step that has its value.
    """

    def __init__(self, embedding: ColumnEmbedding, weight_decay: float) -> None:
        embedding.is_sparse = True
        self.table, self.weight_decay = embedding.table, weight_decay
        self.squares = torch.zeros_like(self.table.data)  # AdamW's `exp_avg_sq`

    @torch.no_grad()
    def step(self, rows: Tensor, by_cell: Tensor, share: Share, step: int, rate: float) -> None:
        """Take this worker's cells: their (cells,) rows of the table, and their gradients."""
        rows, by_cell = (_of_all_workers(each, share) for each in (rows, by_cell))
        # Cells of one row all get its whole gradient, and so all write the same values.
        first = torch.searchsorted(rows.sort().values, rows)
        summed = torch.zeros_like(by_cell).index_put_([first], by_cell, accumulate=True)
        gradient = summed.index_select(0, first)
        self._decay(step, rate)
        squares = self.squares.index_select(0, rows)
        squares.addcmul_(gradient, gradient, value=1 - SQUARES_DECAY)
        sizes = (squares / (1 - SQUARES_DECAY ** (step + 1))).sqrt_().add_(EPSILON)
        moved = self.table.index_select(0, rows).addcdiv_(gradient, sizes, value=-rate)
        self.squares.index_copy_(0, rows, squares)
        self.table.index_copy_(0, rows, moved)

    def _decay(self, step: int, rate: float) -> None:
        turn, count = step % SWEEP_STEPS, len(self.table)
        part = slice(turn * count // SWEEP_STEPS, (turn + 1) * count // SWEEP_STEPS)
        steps = min(step + 1, SWEEP_STEPS)
        self.squares[part].mul_(SQUARES_DECAY**steps)
        self.table[part].mul_((1 - rate * self.weight_decay) ** steps)


def _of_all_workers(own: Tensor, share: Share) -> Tensor:
    """Return the global batch's values per cell, given those of this worker's share."""
    if distributed.size() == 1:
        return own
    by_row = own.unflatten(0, (share.stop - share.start, -1))
    whole = own.new_zeros(share.total, *by_row.shape[1:])
    whole[share.start : share.stop] = by_row
    return distributed.total(whole).flatten(0, 1)
