"""How well a row's other cells predict each column, going by the pretraining losses."""

import numpy as np
import torch

from tabtransformer.model.inference import BATCH_ROWS
from tabtransformer.model.noise import Noise, Share
from tabtransformer.model.pretraining import PretrainingModel
from tabtransformer.table.vocabulary import Vocabulary

PASSES = 3  # each corrupts other cells


@torch.no_grad()
def predictability(
    model: PretrainingModel, vocabulary: Vocabulary, held_out: np.ndarray
) -> dict[str, dict[str, float]]:
    """Return, per objective and column, the share of the by-frequency loss that is removed."""
    model.eval()
    losses = torch.zeros(2, len(model.objectives), len(model.encoders.token_at))
    for step, batch in enumerate(torch.tensor(held_out).split(BATCH_ROWS) * PASSES):
        share, noise = Share(0, len(batch), len(batch)), Noise(0, step)
        for guess in (False, True):
            losses[int(guess)] += len(batch) * model.by_token(batch, share, noise, guess)
    gains = ((losses[1] - losses[0]) / losses[1].clamp(min=1e-6)).tolist()
    names = [vocabulary.names[position] for position in model.encoders.token_at]
    return {
        objective: dict(zip(names, row, strict=True))
        for objective, row in zip(model.objectives, gains, strict=True)
    }
