"""Pretraining that starts from an earlier backbone, with its vocabulary and its weights."""

from dataclasses import asdict

from torch import Tensor

from tabtransformer.config.schema import Pipeline
from tabtransformer.errors import UserError, listing
from tabtransformer.finetuning.fit import refuse_leak
from tabtransformer.model.growth import carry_over
from tabtransformer.model.pretraining import PretrainingModel
from tabtransformer.registry.loading import load_backbone
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.table.names import match
from tabtransformer.table.schema import Table
from tabtransformer.table.vocabulary import Vocabulary


def open_parent(pipeline: Pipeline, table: Table, uri: str, tracking_uri: str | None) -> Backbone:
    """Load the backbone to continue from, and refuse a pipeline that does not fit it."""
    parent = load_backbone(uri, tracking_uri)
    members = list(parent.encoders.members)
    theirs = {f"model.{key}": value for key, value in asdict(parent.encoders.settings).items()}
    ours = {f"model.{key}": value for key, value in asdict(pipeline.model).items()}
    theirs |= {"pretrain.objective": "both" if len(members) > 1 else members[0]}
    ours |= {"pretrain.objective": pipeline.pretrain.objective}
    if pipeline.model.attention == "auto":
        del theirs["model.attention"]
    differing = [f"{key}={value}" for key, value in theirs.items() if ours[key] != value]
    if parent.recipe != pipeline.recipe:
        differing = [f"recipe={parent.recipe}"]
    if differing:
        raise UserError(f"To continue from {parent.source}, set {' '.join(differing)} as it has.")
    parent.vocabulary.check(table)
    names = match(parent.vocabulary.columns, table.columns).values()
    if pipeline.data.label:
        refuse_leak(parent, pipeline.data.label)
    if ignored := sorted(set(pipeline.data.ignore) & set(names)):
        raise UserError(f"data.ignore lists {listing(ignored)}, a feature of {parent.source}.")
    return parent


def first_weights(
    pipeline: Pipeline, parent: Backbone, vocabulary: Vocabulary
) -> dict[str, Tensor]:
    """Return the parent's encoders, and those of its objectives' heads that have the same shape."""
    old, new = (
        PretrainingModel(
            own.specs(pipeline.model), pipeline.model, pipeline.pretrain, pipeline.seed
        )
        for own in (parent.vocabulary, vocabulary)
    )
    fresh = old.objectives.state_dict()
    heads = {k: v for k, v in parent.objectives.items() if k in fresh and fresh[k].shape == v.shape}
    old.encoders.load_state_dict(parent.encoders.state_dict())
    old.objectives.load_state_dict(heads, strict=False)
    tokens = [vocabulary.names[at] for at in new.encoders.token_at]
    carry_over(
        old, new, [tokens.index(parent.vocabulary.names[at]) for at in old.encoders.token_at]
    )
    return new.state_dict()
