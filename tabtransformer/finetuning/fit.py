"""Fitting a model on encoded rows: the one implementation behind the estimator and the job."""

import copy

import numpy as np
from torch import nn

from tabtransformer.backbone.runtime import reproducible_sums
from tabtransformer.errors import UserError
from tabtransformer.heads.base import Link, Network, new_head
from tabtransformer.heads.gp import fit
from tabtransformer.heads.gp.fit import fit_values
from tabtransformer.heads.linear import fit_linear
from tabtransformer.heads.mlp import train_network
from tabtransformer.labels.fitted_rows import FittedRows
from tabtransformer.labels.splits import for_early_stopping
from tabtransformer.labels.target import Examples, Target, are_mistakes
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.settings import HeadSettings


def refuse_leak(backbone: Backbone, label: str) -> None:
    if label in backbone.vocabulary.columns:
        raise UserError(
            f"The label {label!r} is a feature of the backbone {backbone.source}. "
            "Pretrain again with data.label set, which leaves it out."
        )


def _sound(values: Examples) -> Examples:
    return values.take(np.flatnonzero(~are_mistakes(values.labels)))


@reproducible_sums()
def fit_model(
    backbone: Backbone,
    target: Target,
    train: Examples,
    validation: Examples | None,
    settings: HeadSettings,
    seed: int,
) -> Model:
    """Fit a head on a copy of the backbone. Only the `mlp` head tunes it, and uses `validation`."""
    kind, encoders = settings.kind(backbone.recipe), copy.deepcopy(backbone.encoders)
    fitted = FittedRows.of(backbone.vocabulary, train.ids)
    if not target.classes:
        train, validation = _sound(train), validation and _sound(validation)
    link, uncertainty = Link.of(len(target.classes), train.labels), None
    head: nn.Module
    if kind == "gp" and link.classes:
        head, uncertainty = fit.Fit.of(backbone, train, link.classes, seed).head()
    elif kind == "gp":
        link, head, uncertainty = fit_values(backbone, train, seed)
    elif kind == "linear":
        head = fit_linear(encoders, link.standardise(train), settings.C)
    else:
        head = new_head(kind, encoders, link.outputs, seed)
    network = Network(encoders, kind, head)
    if kind == "mlp":
        held = link.standardise(validation) if validation else None
        parts = for_early_stopping(link.standardise(train), held, seed)
        train_network(network, *parts, settings, seed)
    if kind != "gp" and not link.classes:
        link = link.floored(train.labels, link.predict(network.eval(), train.ids))
    lineage = {"backbone": backbone.source, "vocabulary": backbone.vocabulary.digest}
    lineage["seed"] = str(seed)
    return Model(backbone.vocabulary, network, target, link, lineage, uncertainty, fitted=fitted)
