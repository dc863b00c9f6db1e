"""Replaced token detection: swap cells for other values of their column, and spot the swaps."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tabtransformer.ids import ColumnSpec
from tabtransformer.model.columns import IdLookup
from tabtransformer.model.encoder import TabTransformer
from tabtransformer.model.noise import RANGE, Noise, Share
from tabtransformer.settings import PretrainSettings


class ReplacedTokenDetection(nn.Module):
    """One binary classifier per column. A draw equal to the true value counts as not replaced.

    Replacements follow the vocabulary's counts, which is the same as taking the cell of a random
    other row but does not depend on which rows a worker holds. `uniform` makes all values that
    occur equally likely.
    """

    thresholds: Tensor
    floors: Tensor

    def __init__(
        self, columns: Sequence[ColumnSpec], width: int, settings: PretrainSettings
    ) -> None:
        super().__init__()
        self.rate = rate = settings.corruption_rate
        thresholds, log_odds = [], []
        for position, column in enumerate(columns):
            counts = column.counts.astype(np.float64)
            weights = np.sign(counts) if settings.replacement == "uniform" else counts
            cumulative = weights.cumsum() / weights.sum()
            thresholds.append(position * RANGE + (cumulative * RANGE).round().astype(np.int64))
            # The chance that a cell was replaced, given only the value that it shows.
            true, drawn = counts / counts.sum(), weights / weights.sum()
            shown = np.maximum((1 - rate) * true + rate * drawn, 1e-12)
            chance = np.where(counts > 0, rate * drawn * (1 - true) / shown, rate).clip(1e-6)
            log_odds.append(np.log(chance / (1 - chance)).astype(np.float32))
        self.log_odds_of = IdLookup(log_odds)
        # Column c owns the integers from c * RANGE up, so one sorted search serves all columns.
        all_thresholds = torch.from_numpy(np.concatenate(thresholds))
        self.register_buffer("thresholds", all_thresholds, persistent=False)
        self.register_buffer("floors", torch.arange(len(columns)) * RANGE, persistent=False)
        # Logits are added to those log odds, so training starts from guessing by frequency.
        heads = 1 if settings.rtd_head == "shared" else len(columns)
        self.weight = nn.Parameter(torch.zeros(heads, width))
        self.bias = nn.Parameter(torch.zeros(heads))

    def corrupt(self, ids: Tensor, shown: Tensor, share: Share, noise: Noise) -> Tensor:
        """Return `shown`, (rows, tokens), with a random part of its cells drawn anew."""
        draws = noise.per_cell("replacement", ids, share) + self.floors
        drawn = torch.searchsorted(self.thresholds, draws, right=True) - self.log_odds_of.starts
        chosen = noise.per_cell("replace", ids, share) < int(self.rate * RANGE)
        return torch.where(chosen & (drawn != ids), drawn, shown)

    def forward(
        self, encoder: TabTransformer | None, ids: Tensor, shown: Tensor, share: Share, noise: Noise
    ) -> Tensor:
        """Return, per token, this share's part of the mean loss; the arguments are MLM's."""
        corrupted = self.corrupt(ids, shown, share, noise)
        logits = self.log_odds_of(corrupted)
        if encoder is not None:
            logits = logits + (encoder(corrupted).float() * self.weight).sum(dim=-1) + self.bias
        replaced = (corrupted != shown).float()
        loss = nn.functional.binary_cross_entropy_with_logits(logits, replaced, reduction="none")
        return loss.sum(dim=0) / (share.total * ids.shape[1])
