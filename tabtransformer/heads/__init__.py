"""The heads, which turn a backbone's view of a row into a prediction."""

import copy

from torch import nn

from tabtransformer.heads.base import Link, Network, new_head
from tabtransformer.heads.gp import fit
from tabtransformer.heads.linear import fit_linear
from tabtransformer.heads.mlp import train_network
from tabtransformer.labels.splits import for_early_stopping
from tabtransformer.labels.target import Examples
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import HeadSettings


def fit_head(
    backbone: Backbone,
    classes: int,
    train: Examples,
    validation: Examples | None,
    settings: HeadSettings,
    seed: int,
) -> tuple[Network, Link]:
    """Fit the head that the settings name, on a copy of the encoders."""
    kind, encoders = settings.kind(backbone.recipe), copy.deepcopy(backbone.encoders)
    link, uncertainty = Link.of(classes, train.labels), None
    head: nn.Module
    if kind == "gp" and classes:
        head, uncertainty = fit.Fit.of(backbone, train, classes, seed).head()
    elif kind == "gp":
        link, head, uncertainty = fit.fit_values(backbone, train, seed)
    elif kind == "linear":
        head = fit_linear(encoders, link.standardise(train), settings.C)
    else:
        head = new_head(kind, encoders, link.outputs, seed)
    network = Network(encoders, kind, head)
    network.uncertainty = uncertainty
    if kind == "mlp":
        held = link.standardise(validation) if validation else None
        parts = for_early_stopping(link.standardise(train), held, seed)
        train_network(network, *parts, settings, seed)
    if kind != "gp" and not classes:
        link = link.floored(train.labels, link.predict(network.eval(), train.ids))
    return network, link
