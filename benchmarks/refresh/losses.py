"""Both objectives' losses on the same cells, for backbones whose vocabularies differ."""

import numpy as np
import polars as pl
import torch

from tabtransformer.backbone.objectives import ReplacedTokenDetection, classes
from tabtransformer.cleaning.conditionals import Conditionals
from tabtransformer.features.encoding import frame_ids
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import PretrainSettings

TURNS = round(1 / PretrainSettings.corruption_rate)  # each masks that share of the cells


class Losses:
    """Scores one backbone. `trained` are all rows but the held-out ones, of every month."""

    def __init__(self, backbone: Backbone, trained: pl.DataFrame) -> None:
        self.backbone, self.model = backbone, Conditionals(backbone)
        self.columns, settings = backbone.encoders.token_columns, backbone.encoders.settings
        self.classes = [classes(column, settings.output_bins) for column in self.columns]
        self.ids = self.ids_of(trained)
        counts = [
            np.bincount(own[ids], minlength=own.max() + 1) + 0.5
            for own, ids in zip(self.classes, self.ids.T, strict=True)
        ]
        self.log_shares = [np.log(own / own.sum()) for own in counts]

    def ids_of(self, rows: pl.DataFrame) -> np.ndarray:
        return frame_ids(rows, self.backbone.vocabulary)[:, self.model.places]

    def by_frequency(self, rows: pl.DataFrame) -> np.ndarray:
        """Return each cell's loss if its class were guessed by its share of the trained rows."""
        each = zip(self.log_shares, self.classes, self.ids_of(rows).T, strict=True)
        return -np.stack([shares[own[ids]] for shares, own, ids in each], axis=1)

    @torch.no_grad()
    def mlm(self, rows: pl.DataFrame, reference: "Losses") -> np.ndarray:
        """Return each cell's loss when it is masked, on the scale of the reference's classes.

        A backbone gives a value the chance of its class, times the value's share of that class in
        the trained rows. That compares across vocabularies. The reference's share is then taken out
        again for all alike, so that the reference has just its own MLM loss.
        """
        ids, heads = self.ids_of(rows), dict(self.model.mlm.heads())
        turns = np.random.RandomState(1).randint(TURNS, size=ids.shape)
        hidden = np.zeros((*ids.shape, self.backbone.encoders.settings.width), np.float32)
        for masked in (turns == turn for turn in range(TURNS)):
            hidden[masked] = self.model.restored(ids, masked, masked)
        losses = np.zeros(ids.shape)
        for token, (column, own) in enumerate(zip(self.columns, self.classes, strict=True)):
            weight, bias = (each[:, : own.max() + 1] for each in heads[token])
            prior = torch.from_numpy(np.bincount(own, column.counts) + 0.5).log()
            logits = torch.from_numpy(hidden[:, token]) @ weight + bias + prior
            losses[:, token] = -logits.log_softmax(1)[np.arange(len(ids)), own[ids[:, token]]]
        return losses - self.by_frequency(rows) + reference.by_frequency(rows)

    @torch.no_grad()
    def rtd(self, rows: pl.DataFrame, reference: "Losses") -> np.ndarray:
        """Return each cell's loss when the same cells are taken from the same trained rows."""
        ids, random = self.ids_of(rows), np.random.RandomState(2)
        donors = random.randint(len(self.ids), size=ids.shape), np.arange(ids.shape[1])
        is_replaced = random.rand(*ids.shape) < PretrainSettings.corruption_rate
        is_replaced &= reference.ids[donors] != reference.ids_of(rows)
        shown = np.where(is_replaced, self.ids[donors], ids)
        prior = ReplacedTokenDetection(self.columns, 1, PretrainSettings()).log_odds_of
        logits = prior(torch.from_numpy(shown)).numpy() + self.model.replaced(shown)
        return np.logaddexp(0, np.where(is_replaced, -logits, logits))
