"""A backbone, or the columns that one lacks, from rows in memory."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from tabtransformer.backbone.encoder import Encoders
from tabtransformer.backbone.learner import Learner
from tabtransformer.backbone.loop import pretrain
from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.backbone.row_order import held_out_rows
from tabtransformer.backbone.runtime import reproducible_sums
from tabtransformer.data.frames import schema_of
from tabtransformer.data.names import match
from tabtransformer.data.schema import Table
from tabtransformer.features.builder import (
    Builder,
    Summary,
    remarks,
    vocabulary_from,
    with_sentences,
)
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.text import Text
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import ModelSettings, PretrainSettings, Recipe, VocabularySettings

FEW_ROWS = 1000  # in fewer, the usual least count would leave hardly a category

Listed = Mapping[str, Sequence[str]]  # columns, by their role


def lacking_in(backbone: Backbone, listed: Listed) -> dict[str, list[str]]:
    """Return the listed columns that it lacks, or that it does not read as the text they are."""
    roles = backbone.vocabulary.roles
    texts = [column for column, role in roles.items() if role == Text.role]
    return {
        role: [n for n in names if not match([n], texts if role == Text.role else roles)]
        for role, names in listed.items()
    }


def settings_for(rows: int, settings: VocabularySettings) -> VocabularySettings:
    return replace(settings, min_count=min(settings.min_count, 2)) if rows < FEW_ROWS else settings


def builder_of(table: Table, settings: VocabularySettings, listed: Listed) -> Builder:
    """Return a builder that counts only the listed columns."""
    own = table.require((name for names in listed.values() for name in names), "listed as features")
    others = sorted(table.columns.keys() - own.values())
    return Builder.for_table(table, settings_for(table.rows, settings), None, others, **listed)


def with_head_columns(backbone: Backbone, builder: Builder, summary: Summary) -> Backbone:
    vocabulary = backbone.vocabulary
    added = [
        replace(feature, head_only=True)
        for name, feature in builder.outcomes(summary).items()
        if isinstance(feature, Feature) and name not in vocabulary.names
    ]
    grown = with_sentences(vocabulary.adding(added), summary, builder.settings.text_model)
    return backbone.with_vocabulary(grown)


def vocabulary_of(
    columns: Mapping[str, pa.Array],
    source: str,
    text_model: str | None = None,
    **listed: Sequence[str],
) -> Vocabulary:
    """`listed` has the columns that the user gave a role, by that role."""
    table = schema_of(columns, source)
    settings = settings_for(table.rows, VocabularySettings())
    builder = Builder.for_table(table, settings, None, (), **listed)
    summary = builder.count(columns)
    for remark in remarks(summary):
        warnings.warn(remark, stacklevel=6)
    return with_sentences(
        vocabulary_from(summary.rows, builder.outcomes(summary)), summary, text_model
    )


def new_backbone(vocabulary: Vocabulary, ids: np.ndarray | None, steps: int, seed: int) -> Backbone:
    """Return the default recipe's backbone, pretrained on `ids` if there are any."""
    network = ModelSettings()
    if ids is not None and steps:
        return pretrained(vocabulary, ids, "default", network, PretrainSettings(steps=steps), seed)
    encoders = Encoders(vocabulary.specs(network), network, PretrainSettings().objectives, seed)
    return Backbone(vocabulary, encoders, "default", source="untrained")


@reproducible_sums()
def pretrained(
    vocabulary: Vocabulary,
    ids: np.ndarray,
    recipe: Recipe,
    network: ModelSettings,
    settings: PretrainSettings,
    seed: int,
) -> Backbone:
    """Run the workers' own loop in this process."""
    columns = vocabulary.specs(network)
    model = PretrainingModel(columns, network, settings, seed)
    random = np.random.RandomState(seed)
    held_out, rows = np.split(random.permutation(len(ids)), [held_out_rows(len(ids))])

    def batches() -> Iterator[np.ndarray]:
        due = rows[:0]
        for _ in range(settings.steps):
            while len(due) < settings.batch_size:
                due = np.concatenate([due, random.permutation(rows)])
            batch, due = np.split(due, [settings.batch_size])
            yield ids[batch][None]

    learner = Learner(model, settings, seed, torch.device("cpu"))
    pretrain(learner, batches(), ids[held_out], lambda step, metrics: None, lambda metrics: None)
    # The learner has made all weights views of one vector, which safetensors would not store.
    trained = PretrainingModel(columns, network, settings, seed)
    trained.load_state_dict(model.state_dict())
    heads = trained.objectives.state_dict()
    return Backbone(vocabulary, trained.encoders, recipe, objectives=heads)
