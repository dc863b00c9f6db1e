"""The score of a backbone: how often it puts two rows' cells back where they belong.

One column's cells are taken out of two held-out rows, and the backbone says which was whose. The
pairs depend on the raw cells alone, so every vocabulary gets the same ones. Both objectives can
answer. Whatever does not depend on the rest of the row cancels within a pair: a value's frequency,
the corruption rate, how replacements were drawn. So guessing scores one half.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tabtransformer.backbone.objectives import MaskedLanguageModelling
from tabtransformer.backbone.runtime import BATCH_ROWS, default_settings, reproducible_sums
from tabtransformer.data.reading import Batch
from tabtransformer.data.values import as_series
from tabtransformer.evaluation.metrics import Difference
from tabtransformer.features.encoding import joined_ids
from tabtransformer.heads.base import Pretrained, pop_prefixed
from tabtransformer.storage import formats

PAIRS_PER_ROW = 6  # that are drawn; those of two equal cells are dropped


@dataclass(frozen=True)
class Pairs:
    """Pairs of rows, each with one column in which their cells differ."""

    columns: list[str]
    rows: np.ndarray  # (pairs, 2)
    column_of: np.ndarray  # per pair, a place in `columns`
    digest: str  # of the cells that they were drawn from

    @classmethod
    def of(cls, batches: Sequence[Batch], columns: Sequence[str]) -> Self:
        columns = sorted(columns)
        cells = [
            [repr(cell) for batch in batches for cell in as_series(batch[name]).to_list()]
            for name in columns
        ]
        codes = np.array(
            [np.unique(np.array(own, object), return_inverse=True)[1] for own in cells]
        )
        count, random = codes.shape[1], np.random.RandomState(0)
        rows = random.randint(count, size=(PAIRS_PER_ROW * count, 2))
        column_of = random.randint(len(columns), size=len(rows))
        differ = codes[column_of, rows[:, 0]] != codes[column_of, rows[:, 1]]
        return cls(columns, rows[differ], column_of[differ], formats.digest(columns, cells))

    def __len__(self) -> int:
        return len(self.rows)

    def lead(self, ours: np.ndarray, theirs: np.ndarray) -> Difference:
        """Return the difference between two results of `restored`.

        Its error allows for pairs that share a row.
        """
        leads = ours - theirs
        centred = leads - leads.mean()
        by_row = np.bincount(self.rows.ravel(), np.repeat(centred, 2))
        alone = (centred**2).sum()
        error = np.sqrt(max((by_row**2).sum() - alone, alone)) / len(self)
        return Difference(float(leads.mean()), float(error), len(np.unique(self.rows)) - 1)


def can_restore(backbone: Pretrained) -> bool:
    """Say whether a backbone has the output layers of its objectives."""
    return bool(backbone.objectives)


@default_settings()
def restored(backbone: Pretrained, batches: Sequence[Batch], pairs: Pairs) -> np.ndarray:
    """Return for each pair 1 if the backbone restores it, 0 if it swaps the cells, or else 0.5.

    It cannot tell two cells that its vocabulary gives one id, or that it has no token for.
    """
    vocabulary, tokens = backbone.vocabulary.for_pretraining(), backbone.encoders.token_at.tolist()
    features = [backbone.vocabulary.features[place] for place in tokens]
    ids = np.concatenate(list(joined_ids(batches, vocabulary)))
    ids = ids[:, [vocabulary.names.index(feature.name) for feature in features]]
    tokens_of = np.array([[own.column == name for own in features] for name in pairs.columns])
    odds = np.zeros(len(pairs))
    with torch.no_grad(), reproducible_sums():
        judges = [_JUDGES[name](backbone) for name in backbone.encoders.members]
        for start in range(0, len(pairs), BATCH_ROWS // 2):
            part = slice(start, start + BATCH_ROWS // 2)
            own = torch.from_numpy(ids[pairs.rows[part].T]).long()
            is_taken = torch.from_numpy(tokens_of[pairs.column_of[part]])
            swapped = torch.where(is_taken, own.flip(0), own)
            both = own.flatten(0, 1), swapped.flatten(0, 1), is_taken.repeat(2, 1)
            by_row = torch.stack([judge.favour(*both) for judge in judges]).sum(dim=0).view(2, -1)
            odds[part] = (by_row.sum(dim=0) * (own != swapped).any(dim=2)[0]).numpy()
    return (np.sign(odds) + 1) / 2


# Each objective's `favour` takes (rows, tokens) arrays: the true ids, those with the other row's
# cell, and which tokens that cell gives. It returns per row the log odds of the true cell against
# the other, but for a term that cancels within the pair.


class _ByMlm:
    def __init__(self, backbone: Pretrained) -> None:
        encoders = backbone.encoders
        self.encoder = encoders.members["mlm"]
        self.mlm = MaskedLanguageModelling(encoders.token_columns, encoders.settings, 0)
        self.mlm.load_state_dict(pop_prefixed("mlm.", dict(backbone.objectives)))

    def favour(self, own: Tensor, swapped: Tensor, is_taken: Tensor) -> Tensor:
        hidden, odds = self.encoder(own, is_taken).float(), torch.zeros(len(own))
        true, other = self.mlm.token_of(own), self.mlm.token_of(swapped)
        for token, (weight, _) in self.mlm.heads():
            rows = is_taken[:, token]
            towards = weight.T[true[rows, token]] - weight.T[other[rows, token]]
            odds[rows] += (hidden[rows, token] * towards).sum(dim=1)
        return odds


class _ByRtd:
    def __init__(self, backbone: Pretrained) -> None:
        self.encoder = backbone.encoders.members["rtd"]
        self.weight = backbone.objectives["rtd.weight"]

    def favour(self, own: Tensor, swapped: Tensor, is_taken: Tensor) -> Tensor:
        rise = (self.encoder(swapped).float() - self.encoder(own).float()) * self.weight
        return (rise.sum(dim=2) * is_taken).sum(dim=1)


_JUDGES: dict[str, type[_ByMlm | _ByRtd]] = {"mlm": _ByMlm, "rtd": _ByRtd}
