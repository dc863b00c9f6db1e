"""Fitting a model on encoded rows: the one implementation behind the estimator and the job."""

import copy

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from tabtransformer.errors import UserError
from tabtransformer.finetuning.draws import split_validation
from tabtransformer.model.heads import Classifier
from tabtransformer.model.inference import in_batches
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.settings import HeadSettings
from tabtransformer.table.target import Target
from tabtransformer.training.supervised import Examples, train_classifier

VALIDATION_SHARE = 0.2


def refuse_leak(backbone: Backbone, label: str) -> None:
    if label in backbone.vocabulary.names:
        raise UserError(
            f"The label {label!r} is a feature of the backbone {backbone.source}. "
            "Pretrain again with data.label set, which leaves it out."
        )


def fit_model(
    backbone: Backbone,
    target: Target,
    train: Examples,
    validation: Examples | None,
    settings: HeadSettings,
    seed: int,
) -> Model:
    """Fit a head on a copy of the backbone. Only the paper's head uses `validation`."""
    head = settings.kind(backbone.recipe)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = Classifier(copy.deepcopy(backbone.encoders), head, len(target.classes))
    if head == "linear":
        _fit_linear_head(network, train, settings.C)
    else:
        if validation is None:
            ids, classes = train
            kept, held = split_validation(classes, VALIDATION_SHARE, seed)
            if not len(held):
                raise UserError("Early stopping needs at least two rows of some class.")
            train, validation = (ids[kept], classes[kept]), (ids[held], classes[held])
        train_classifier(network, train, validation, settings, seed)
    lineage = {"backbone": backbone.source, "vocabulary": backbone.vocabulary.digest}
    return Model(backbone.vocabulary, network, target, lineage | {"seed": str(seed)})


def _fit_linear_head(network: Classifier, train: Examples, inverse_penalty: float) -> None:
    """Fit a logistic regression on the frozen encoders, and store it as the network's head."""
    ids, classes = train
    encoders = network.encoders
    features = in_batches(encoders.features, ids)
    mean = features.mean(axis=0, dtype=np.float64)
    features -= mean
    # One factor per encoder, so that a token varies on average as much as a normal score does.
    scale = np.ones(features.shape[1])
    for part in np.split(np.arange(encoders.width), len(encoders.members)):
        variance = np.square(features[:, part]).sum() / len(ids) / len(encoders.token_columns)
        scale[part] = 1 / np.sqrt(max(variance, 1e-6))
    features *= scale
    regression = LogisticRegression(C=inverse_penalty, max_iter=2000).fit(features, classes)
    weight = regression.coef_ * scale
    bias = regression.intercept_ - weight @ mean
    if len(weight) == 1:  # two classes: the first has the logit 0
        weight, bias = np.vstack([0 * weight, weight]), np.append(0, bias)
    network.head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
