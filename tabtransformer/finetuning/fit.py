"""Fitting a model on encoded rows: the one implementation behind the estimator and the job."""

import copy

import torch
from torch import nn

from tabtransformer.errors import UserError
from tabtransformer.finetuning import gp
from tabtransformer.finetuning.draws import draw_order, for_early_stopping
from tabtransformer.finetuning.linear import fit_linear
from tabtransformer.finetuning.skew import fit_values
from tabtransformer.model.heads import Network, new_head
from tabtransformer.model.inference import in_batches
from tabtransformer.model.isolation import reproducible_sums
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.fitted_rows import FittedRows
from tabtransformer.scoring.link import Link
from tabtransformer.scoring.model import Model
from tabtransformer.settings import HeadSettings
from tabtransformer.table.target import Target
from tabtransformer.training.examples import Examples
from tabtransformer.training.supervised import train_network

MATCHED_ROWS = 10_000


def refuse_leak(backbone: Backbone, label: str) -> None:
    if label in backbone.vocabulary.columns:
        raise UserError(
            f"The label {label!r} is a feature of the backbone {backbone.source}. "
            "Pretrain again with data.label set, which leaves it out."
        )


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
    link, uncertainty = Link.of(len(target.classes), train.labels).floored(train.labels), None
    head: nn.Module
    if kind == "gp" and link.classes:
        head, uncertainty = gp.Fit.of(backbone, train, link.classes, seed).head()
    elif kind == "gp":
        link, fit = fit_values(backbone, train, seed)
        head, uncertainty = fit.head()
    elif kind == "linear":
        head = fit_linear(encoders, link.standardise(train), settings.C)
    else:
        head = new_head(kind, encoders, link.outputs, seed)
    network = Network(encoders, kind, head)
    if kind == "mlp":
        held = link.standardise(validation) if validation else None
        parts = for_early_stopping(link.standardise(train), held, seed)
        train_network(network, *parts, settings, seed)
    if link.shift is not None and len(train.ids) > gp.MOST_ROWS:  # all rows leave less noise
        some = train.take(draw_order(train.labels, seed)[:MATCHED_ROWS])
        link = link.matching(torch.from_numpy(in_batches(network, some.ids)), some.labels)
    lineage = {"backbone": backbone.source, "vocabulary": backbone.vocabulary.digest}
    lineage["seed"] = str(seed)
    fitted = FittedRows.of(backbone.vocabulary, train.ids)
    return Model(backbone.vocabulary, network, target, link, lineage, uncertainty, fitted=fitted)
