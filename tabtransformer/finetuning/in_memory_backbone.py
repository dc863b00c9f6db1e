"""A backbone from rows in memory, with no Ray and no MLflow."""

import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch

from tabtransformer.finetuning.new_columns import settings_for
from tabtransformer.model.encoder import Encoders
from tabtransformer.model.isolation import reproducible_sums
from tabtransformer.model.pretraining import PretrainingModel
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import ModelSettings, PretrainSettings, Recipe, VocabularySettings
from tabtransformer.table.frames import schema_of
from tabtransformer.table.row_order import held_out_rows
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.table.vocabulary.builder import Builder, remarks, vocabulary_from
from tabtransformer.table.vocabulary.sentences import with_sentences
from tabtransformer.training.learner import Learner
from tabtransformer.training.loop import pretrain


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
