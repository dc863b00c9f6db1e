"""A penalised linear function of frozen embeddings: the `linear` head, and the report's probe."""

from typing import Self

import numpy as np
import torch
from torch import nn

from tabtransformer.backbone.encoder import Encoders
from tabtransformer.backbone.runtime import in_batches
from tabtransformer.heads.base import EncoderHead, Link, Manifest, Pretrained, Training, Weights
from tabtransformer.labels.target import Examples

RIDGE_PENALTIES = np.logspace(-2, 3, 11)  # chosen among by leave-one-out error
# A weight repeats its row, but the rows count as 1 to 5 times their number in all. Otherwise
# weights in the thousands would undo the penalty, and ones that add up to 1 would undo the rows.
REPEATS = 1.0, 5.0


class LinearHead(EncoderHead):
    """Logistic or ridge regression on the frozen encoders' features."""

    name = "linear"

    @classmethod
    def fit(cls, backbone: Pretrained, training: Training) -> tuple[Self, Link]:
        link = Link.of(training.classes, training.train.labels, training.train.weights)
        layer = fit_linear(backbone.encoders, link.standardise(training.train), training.settings.C)
        head = cls(backbone, layer)
        return head, link.floored_for(head, training.train)

    @classmethod
    def blank(cls, backbone: Pretrained, manifest: Manifest, weights: Weights) -> Self:
        inputs, outputs = backbone.encoders.feature_width, Link(**manifest["link"]).outputs
        return cls(backbone, nn.utils.skip_init(nn.Linear, inputs, outputs))


def fit_linear(encoders: Encoders, train: Examples, inverse_penalty: float) -> nn.Linear:
    """Return a layer from `encoders.features` to logits, or to the standardised labels."""
    features, labels = in_batches(encoders.features, train.ids), train.labels
    mean = features.mean(axis=0, dtype=np.float64)
    weights = None
    if train.weights is not None:
        weights = train.relative_weights * np.clip(train.weights.mean(), *REPEATS)
        mean = weights @ features / weights.sum()
    features -= mean
    # One factor per encoder, so that a token varies on average as much as a normal score does.
    scale = np.ones(features.shape[1])
    for part in np.split(np.arange(encoders.width), len(encoders.members)):
        squares = np.square(features[:, part])
        total = squares.sum() if weights is None else train.relative_weights @ squares.sum(axis=1)
        variance = total / len(labels) / len(encoders.token_columns)
        scale[part] = 1 / np.sqrt(max(variance, 1e-6))
    features *= scale
    from sklearn.linear_model import LogisticRegression, RidgeCV

    fitted = (
        RidgeCV(RIDGE_PENALTIES)
        if train.is_regression
        else LogisticRegression(C=inverse_penalty, max_iter=2000)
    ).fit(features, labels, sample_weight=weights)
    weight = np.atleast_2d(fitted.coef_) * scale
    bias = fitted.intercept_ - weight @ mean
    if len(weight) == 1 and not train.is_regression:  # two classes: the first has the logit 0
        weight, bias = np.vstack([0 * weight, weight]), np.append(0, bias)
    head = nn.utils.skip_init(nn.Linear, features.shape[1], len(bias))
    head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return head
