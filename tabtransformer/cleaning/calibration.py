"""What held-out rows tell of MLM: how far to trust it, and how well it restores each column."""

from collections.abc import Iterator

import numpy as np
import torch
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from tabtransformer.backbone.ids import MISSING
from tabtransformer.cleaning.conditionals import Conditionals, Target
from tabtransformer.cleaning.imputation import best_guess
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.heads.base import Pretrained, Weights, prefixed

PASSES = 5  # each masks a fifth of every row's cells
FACTORS = np.linspace(0.05, 1, 20)  # on the logits
SPREAD = 0.2  # of a column's factor about the whole table's
LEAST_CELLS = 20


class Restored(TypedDict):
    """How well a column's held-out cells are filled, and how well by one value for all."""

    measure: str  # `accuracy`, or the `error` of normal scores as a root mean square
    backbone: float
    guess: float
    cells: int


def _hidden(
    model: Conditionals, ids: np.ndarray
) -> Iterator[tuple[Target, np.ndarray, np.ndarray]]:
    """Yield each column with its filled cells' ids, and the encoder's output for them, masked."""
    ids, turns = ids[:, model.places], np.full((len(ids), len(model.places)), -1)
    drawn = np.random.RandomState(0).randint(PASSES, size=turns.shape)
    for target in model.targets.values():
        turns[:, target.tokens] = drawn[:, [target.token]]
    hidden = np.zeros((*ids.shape, model.backbone.encoders.settings.width), np.float32)
    for turn in range(PASSES):
        hidden[turns == turn] = model.restored(
            ids, (turns == turn) | (ids == MISSING), turns == turn
        )
    for target in model.targets.values():
        if (is_filled := ids[:, target.token] != MISSING).any():
            yield target, ids[is_filled, target.token], hidden[is_filled, target.token]


def calibrated(backbone: Pretrained, held_out: np.ndarray) -> Weights:
    """Return the objectives' weights, with MLM's drawn towards guessing by frequency as need be.

    A network that has seen a small table many times is too sure of new rows.
    """
    model, losses = Conditionals(backbone), {}
    for target, ids, hidden in _hidden(model, held_out):
        cells = np.arange(len(ids)), target.classes[ids]
        chances = [target.chances(hidden, factor)[cells] for factor in FACTORS]
        losses[target.token] = -np.log(np.clip(chances, 1e-12, None)).sum(axis=1)
    if not losses:
        return backbone.objectives
    common = FACTORS[np.sum(list(losses.values()), axis=0).argmin()]
    with torch.no_grad():
        for token, parameters in model.mlm.heads():
            own = losses.get(token, 0) + ((FACTORS - common) / SPREAD) ** 2 / 2
            for each in parameters:
                each.mul_(FACTORS[own.argmin()])
    return backbone.objectives | prefixed("mlm.", model.mlm.state_dict())


def restoration(backbone: Pretrained, held_out: np.ndarray) -> dict[str, Restored]:
    found = {}
    for target, ids, hidden in _hidden(Conditionals(backbone), held_out):
        chances = target.chances(hidden), target.chances(hidden[:1], 0)
        ours, plain = (best_guess(target, each) for each in chances)
        if is_number := isinstance(feature := target.feature, Numeric):
            scores = feature.normal_scores
            both = [np.sqrt(np.mean((scores[own] - scores[ids]) ** 2)) for own in (ours, plain)]
        else:
            both = [np.mean(own == ids) for own in (ours, plain)]
        if len(ids) >= LEAST_CELLS:
            found[feature.name] = Restored(
                measure="error" if is_number else "accuracy",
                backbone=round(float(both[0]), 4),
                guess=round(float(both[1]), 4),
                cells=len(ids),
            )
    return found
