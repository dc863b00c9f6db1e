"""Cells to token vectors, with one lookup for all columns."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tabtransformer.ids import FIRST_VALUE, MISSING, ColumnSpec
from tabtransformer.model.columns import IdLookup
from tabtransformer.settings import ModelSettings

INITIAL_SCALE = 0.3


def _scores(column: ColumnSpec) -> np.ndarray:
    return np.zeros(len(column.counts), np.float32) if column.scores is None else column.scores


class ColumnEmbedding(nn.Module):
    """(rows, columns) ids -> (rows, columns, width).

    A cell is its token's vector, plus a learned direction times its score, if it has one. The
    paper's column identifier, if it has a width, is concatenated in front; its ablation adds a
    whole-width one instead.
    """

    mask_rows: Tensor

    def __init__(
        self, columns: Sequence[ColumnSpec], settings: ModelSettings, generator: torch.Generator
    ) -> None:
        super().__init__()
        local = [column.tokens for column in columns]
        own_mask = settings.mask_with == "mask"
        bounds = np.cumsum([0, *(int(t.max()) + 1 + own_mask for t in local)])
        starts = bounds[:-1]
        mask_rows = bounds[1:] - 1 if own_mask else starts + MISSING
        self.register_buffer("mask_rows", torch.from_numpy(mask_rows), persistent=False)
        self.row_of = IdLookup([t + start for t, start in zip(local, starts, strict=True)])
        self.score_of = IdLookup([_scores(column) for column in columns])

        def vectors(count: int, width: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(count, width, generator=generator) * INITIAL_SCALE)

        self.added = settings.column_id_added
        id_width = settings.width if self.added else settings.column_id_width
        value_width = settings.width if self.added else settings.width - id_width
        has_scores = any(column.scores is not None for column in columns)
        self.table = vectors(int(bounds[-1]), value_width)
        self.direction = vectors(len(columns), value_width) if has_scores else None
        self.identifier = vectors(len(columns), id_width) if id_width else None

    def forward(self, ids: Tensor, masked: Tensor | None = None) -> Tensor:
        """`masked` is (rows, columns), true where the cell's value is to be hidden."""
        rows = self.row_of(ids)
        if masked is not None:
            rows = torch.where(masked, self.mask_rows, rows)
        vectors = nn.functional.embedding(rows, self.table)
        if self.direction is not None:
            scores = self.score_of(ids)
            if masked is not None:
                scores = scores.masked_fill(masked, 0)
            vectors = torch.addcmul(vectors, scores.unsqueeze(-1), self.direction)
        if self.identifier is None:
            return vectors
        if self.added:
            return vectors + self.identifier
        return torch.cat([self.identifier.expand(ids.shape[0], -1, -1), vectors], dim=-1)

    @torch.no_grad()
    def fill_missing_with_mean(self) -> None:
        """Replace each column's learned vector for a missing cell by the mean of its values'."""
        for rows in self.row_of.values.tensor_split(self.row_of.starts[1:]):
            if len(rows) > FIRST_VALUE:
                self.table[rows[MISSING]] = self.table[rows[FIRST_VALUE:].unique()].mean(dim=0)
