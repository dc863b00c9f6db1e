"""Building and pretraining a backbone from rows in memory, without Ray."""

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
from tabtransformer.data.schema import schema_of
from tabtransformer.features.builder import (
    Builder,
    remarks,
    vocabulary_from,
    with_sentences,
)
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import ModelSettings, PretrainSettings, Recipe, VocabularySettings

FEW_ROWS = 1000  # in fewer, the usual least count would leave hardly a category


def settings_for(rows: int, settings: VocabularySettings) -> VocabularySettings:
    """Return the settings for counting so many rows: a small table keeps rarer categories."""
    return replace(settings, min_count=min(settings.min_count, 2)) if rows < FEW_ROWS else settings


def vocabulary_of(
    columns: Mapping[str, pa.Array],
    source: str,
    text_model: str | None = None,
    **listed: Sequence[str],
) -> Vocabulary:
    """Count these columns into a vocabulary. `listed` maps a role to the columns given it."""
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
    """Pretrain a backbone in this process, with the loop that Ray's workers run."""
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
