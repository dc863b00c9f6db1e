"""Masked language modelling: hide cells, and predict their tokens."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tabtransformer.ids import ColumnSpec
from tabtransformer.model.columns import IdLookup
from tabtransformer.model.encoder import TabTransformer
from tabtransformer.model.noise import BITS, RANGE, Noise, Share
from tabtransformer.settings import ModelSettings

MOST_CLASSES = 1024


def classes(column: ColumnSpec) -> np.ndarray:
    """Return, per id, what MLM predicts for it: its token, unless the column has too many.

    Then the commonest keep half of the classes, and the rest are dealt out over the other half.
    So a head's time and memory do not grow with the vocabulary.
    """
    own, half = column.tokens, MOST_CLASSES // 2
    return np.where(own < half, own, half + own % half)


def choose_masked(ids: Tensor, share: Share, noise: Noise, rate: float) -> tuple[Tensor, int]:
    """Choose the same number of rows to mask in every column of the global batch.

    The batch is cut into that many runs of rows, and each column masks one row of each run. A
    worker's share overlaps a fixed set of runs, which keeps shapes static. Returns the chosen rows
    of those runs, (runs, tokens), counted from the share's start, and the number of runs in the
    whole batch. In a run that straddles two shares, the chosen row may be the other worker's.
    """
    runs = max(1, round(rate * share.total))
    first = ((share.start + 1) * runs - 1) // share.total
    last = (share.stop * runs - 1) // share.total
    edges = (torch.arange(first, last + 2, device=ids.device) * share.total // runs).unsqueeze(1)
    draws = noise.draw("mask", first, last + 1, ids.shape[1], ids)
    return edges[:-1] - share.start + (draws * edges.diff(dim=0) >> BITS), runs


class _HeadGroup(nn.Module):
    """The heads of columns of similar size, padded to the largest and applied in one product."""

    log_frequency: Tensor

    def __init__(self, counts: dict[int, np.ndarray], width: int) -> None:
        super().__init__()
        size = max(map(len, counts.values()))
        log_frequency = torch.full((len(counts), 1, size), -math.inf)
        for row, column in zip(log_frequency, counts.values(), strict=True):
            smoothed = torch.from_numpy(column + 0.5)
            row[0, : len(column)] = (smoothed / smoothed.sum()).log()
        self.register_buffer("log_frequency", log_frequency, persistent=False)
        # Logits are added to the log frequencies, so training starts from guessing by frequency.
        self.weight = nn.Parameter(torch.zeros(len(counts), width, size))
        self.bias = nn.Parameter(torch.zeros(len(counts), 1, size))

    def forward(self, hidden: Tensor | None, targets: Tensor, counted: Tensor) -> Tensor:
        """Sum each token's loss on (tokens, cells) targets, from (tokens, cells, width) hidden."""
        log_chances = self.log_frequency.expand(-1, targets.shape[1], -1)
        if hidden is not None:
            logits = torch.baddbmm(self.bias, hidden, self.weight)
            log_chances = (logits.float() + log_chances).log_softmax(dim=-1)
        picked = log_chances.gather(2, targets.unsqueeze(-1)).squeeze(-1)
        return -(picked * counted).sum(dim=1)


class MaskedLanguageModelling(nn.Module):
    """One softmax head per column, computed for the masked cells only."""

    grouped: Tensor
    ungrouped: Tensor

    def __init__(self, columns: Sequence[ColumnSpec], settings: ModelSettings, rate: float) -> None:
        super().__init__()
        self.rate = rate
        local = [classes(column) for column in columns]
        self.token_of = IdLookup(local)
        # Sizes within a group differ at most fourfold, so no small column pays for a large one.
        by_size: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
        for position, (column, column_tokens) in enumerate(zip(columns, local, strict=True)):
            counts = np.bincount(column_tokens, weights=column.counts)
            by_size[max(len(counts), 32).bit_length() // 2][position] = counts
        self.groups = nn.ModuleList(_HeadGroup(group, settings.width) for group in by_size.values())
        grouped = torch.tensor([position for group in by_size.values() for position in group])
        self.sizes = [len(group) for group in by_size.values()]
        self.register_buffer("grouped", grouped, persistent=False)
        self.register_buffer("ungrouped", grouped.argsort(), persistent=False)

    def forward(
        self, encoder: TabTransformer | None, ids: Tensor, shown: Tensor, share: Share, noise: Noise
    ) -> Tensor:
        """Return, per token, this share's part of the global batch's mean loss.

        `ids` are the true (rows, tokens) cells and `shown` those that the encoder may see. With no
        encoder, the loss is that of guessing by frequency.
        """
        rows, columns = ids.shape
        if noise.static:  # any number of a column's cells may be masked, so all get logits
            chosen = torch.arange(rows, device=ids.device).unsqueeze(1).expand_as(ids)
            ours = noise.per_cell("mask", ids, share) < int(self.rate * RANGE)
            runs = max(1, round(self.rate * share.total))
        else:
            chosen, runs = choose_masked(ids, share, noise, self.rate)
            ours = (chosen >= 0) & (chosen < rows)
        # (tokens, cells) places among all cells, with each group's tokens together
        at = (chosen.clamp(0, rows - 1).T[self.grouped]) * columns + self.grouped.unsqueeze(1)
        hidden: Sequence[Tensor | None] = [None] * len(self.sizes)
        if encoder is not None:
            masked = ids.new_zeros(rows + 1, columns, dtype=torch.bool)  # a spare row for the rest
            masked.scatter_(0, chosen.masked_fill(~ours, rows), True)
            output = encoder(shown, masked[:rows]).flatten(0, 1).index_select(0, at.flatten())
            hidden = output.unflatten(0, at.shape).split(self.sizes)
        targets = self.token_of(ids).take(at).split(self.sizes)
        each = zip(
            self.groups, hidden, targets, ours.T[self.grouped].split(self.sizes), strict=True
        )
        losses = [group(*its_own) for group, *its_own in each]
        return torch.cat(losses)[self.ungrouped] / (runs * columns)
