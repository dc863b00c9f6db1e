"""What the head takes from a backbone."""

import numpy as np
import torch
from torch import Tensor

from tabtransformer.finetuning.gp.basis import Basis, Rows
from tabtransformer.model.encoder import Encoders
from tabtransformer.model.gp_features import by_token
from tabtransformer.model.inference import in_batches
from tabtransformer.scoring.backbone import Backbone


def embedded(encoders: Encoders, ids: np.ndarray) -> Rows:
    return Rows(ids, by_token(encoders, torch.from_numpy(in_batches(encoders, ids))))


def surprise_weights(backbone: Backbone) -> Tensor:
    """Return (tokens, size) weights that give RTD's log odds of each cell; zeros without RTD."""
    encoders = backbone.encoders
    weights = torch.zeros(len(encoders.token_at), len(encoders.members), encoders.settings.width)
    if "rtd.weight" in backbone.objectives:
        weights[:, list(encoders.members).index("rtd")] = backbone.objectives["rtd.weight"]
    return weights.flatten(1)


def basis_for(backbone: Backbone, labeled: Rows) -> Basis:
    encoders = backbone.encoders
    return Basis(
        backbone.vocabulary.features,
        labeled,
        encoders.token_at.tolist(),
        len(encoders.members),
        surprise_weights(backbone),
    )
