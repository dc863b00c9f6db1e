"""Fitting a model on encoded rows: the one implementation behind the estimator and the job."""

import copy

from torch import nn

from tabtransformer.errors import UserError
from tabtransformer.finetuning import gp
from tabtransformer.finetuning.draws import for_early_stopping
from tabtransformer.finetuning.linear import fit_linear
from tabtransformer.model.heads import Network, new_head
from tabtransformer.model.isolation import reproducible_sums
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.link import Link
from tabtransformer.scoring.model import Model
from tabtransformer.settings import HeadSettings
from tabtransformer.table.target import Target
from tabtransformer.training.examples import Examples
from tabtransformer.training.supervised import train_network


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
    link = Link.of(len(target.classes), train.labels)
    train = link.standardise(train)
    head: nn.Module
    if kind == "gp":
        head = gp.fit_head(backbone, train, link.classes, seed)
    elif kind == "linear":
        head = fit_linear(encoders, train, settings.C)
    else:
        head = new_head(kind, encoders, link.outputs, seed)
    network = Network(encoders, kind, head)
    if kind == "mlp":
        held = link.standardise(validation) if validation else None
        train_network(network, *for_early_stopping(train, held, seed), settings, seed)
    lineage = {"backbone": backbone.source, "vocabulary": backbone.vocabulary.digest}
    return Model(backbone.vocabulary, network, target, link, lineage | {"seed": str(seed)})
