"""The encoders together with their objectives."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from tabtransformer.ids import MISSING, UNSEEN, ColumnSpec
from tabtransformer.model.encoder import Encoders
from tabtransformer.model.mlm import MaskedLanguageModelling
from tabtransformer.model.noise import RANGE, Noise, Share
from tabtransformer.model.rtd import ReplacedTokenDetection
from tabtransformer.settings import ModelSettings, PretrainSettings

# Scoring can meet a missing or an unseen value in any column, even one that had none in the
# shards. Training shows each in place of this share of cells, so that both ids are trained.
BLANK_RATE = 0.005


class PretrainingModel(nn.Module):
    """(rows, columns) ids -> (objectives,) losses. The objectives share no weights."""

    def __init__(
        self,
        columns: Sequence[ColumnSpec],
        model: ModelSettings,
        settings: PretrainSettings,
        seed: int,
    ) -> None:
        super().__init__()
        self.encoders = Encoders(columns, model, settings.objectives, seed)
        tokens, rate = self.encoders.token_columns, settings.corruption_rate
        self.static = settings.corruption == "static"
        self.objectives = nn.ModuleDict()
        if "mlm" in settings.objectives:
            self.objectives["mlm"] = MaskedLanguageModelling(tokens, model, rate)
        if "rtd" in settings.objectives:
            self.objectives["rtd"] = ReplacedTokenDetection(tokens, model.width, settings)

    def forward(self, ids: Tensor, share: Share, noise: Noise, guess: bool = False) -> Tensor:
        """Return this share's part of each loss; with `guess`, of guessing by frequency."""
        return self.by_token(ids, share, noise, guess).sum(dim=1)

    def by_token(self, ids: Tensor, share: Share, noise: Noise, guess: bool = False) -> Tensor:
        """Return the same losses before their sum: (objectives, tokens)."""
        shown = ids = self.encoders.token_ids(ids)
        if self.training:
            draws, limit = noise.per_cell("blank", ids, share), int(BLANK_RATE * RANGE)
            shown = ids.masked_fill(draws < 2 * limit, UNSEEN).masked_fill(draws < limit, MISSING)
        noise = replace(noise, static=self.static and self.training)
        return torch.stack(
            [
                objective(None if guess else self.encoders.members[name], ids, shown, share, noise)
                for name, objective in self.objectives.items()
            ]
        )
