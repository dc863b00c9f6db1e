"""Pretraining that starts from an earlier backbone, with its vocabulary and its weights."""

import logging
from dataclasses import asdict

import numpy as np
from torch import Tensor

from tabtransformer.config.schema import Pipeline
from tabtransformer.errors import UserError, listing
from tabtransformer.finetuning.fit import refuse_leak
from tabtransformer.ids import UNSEEN
from tabtransformer.model.pretraining import PretrainingModel
from tabtransformer.registry.loading import load_backbone
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.table.schema import Table

log = logging.getLogger(__name__)

NOTABLE_SHARE = 0.05


def open_parent(pipeline: Pipeline, table: Table, uri: str, tracking_uri: str | None) -> Backbone:
    """Load the backbone to continue from, and refuse a pipeline that does not fit it."""
    parent = load_backbone(uri, tracking_uri)
    members = list(parent.encoders.members)
    theirs = {f"model.{key}": value for key, value in asdict(parent.encoders.settings).items()}
    ours = {f"model.{key}": value for key, value in asdict(pipeline.model).items()}
    theirs |= {"pretrain.objective": "both" if len(members) > 1 else members[0]}
    ours |= {"pretrain.objective": pipeline.pretrain.objective}
    differing = [f"{key}={value}" for key, value in theirs.items() if ours[key] != value]
    if parent.recipe != pipeline.recipe:
        differing = [f"recipe={parent.recipe}"]
    if differing:
        raise UserError(f"To continue from {parent.source}, set {' '.join(differing)} as it has.")
    names = table.require(parent.vocabulary.columns, f"features of {parent.source}").values()
    parent.vocabulary.check(table)
    if pipeline.data.label:
        refuse_leak(parent, pipeline.data.label)
    if ignored := sorted(set(pipeline.data.ignore) & set(names)):
        raise UserError(f"data.ignore lists {listing(ignored)}, a feature of {parent.source}.")
    known = {*names, *parent.vocabulary.left_out, *pipeline.data.ignore, pipeline.data.label}
    if new := sorted(table.columns.keys() - known):
        log.warning("Left out %s: a backbone's columns cannot change.", listing(new))
    return parent


def warn_of_new_values(parent: Backbone, ids: np.ndarray) -> None:
    """Name the columns where a sample of the new rows has many more unseen values than the old."""
    vocabulary = parent.vocabulary
    unseen = vocabulary.count_unseen(ids)
    for feature in vocabulary.features:
        share = unseen[feature.name] / len(ids)
        if share > feature.id_counts[UNSEEN] / vocabulary.rows + NOTABLE_SHARE:
            log.warning(
                "%.0f%% of the values in %r are not in the vocabulary of %s, and share one id. "
                "To learn them, pretrain without pretrain.continue_from.",
                100 * share,
                feature.name,
                parent.source,
            )


def first_weights(parent: Backbone, model: PretrainingModel) -> dict[str, Tensor]:
    """Return the parent's encoders, and those of its objectives' heads that have the same shape."""
    fresh = model.objectives.state_dict()
    heads = {k: v for k, v in parent.objectives.items() if k in fresh and fresh[k].shape == v.shape}
    return parent.encoders.state_dict(prefix="encoders.") | {
        f"objectives.{name}": value for name, value in heads.items()
    }
