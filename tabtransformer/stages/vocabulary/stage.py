"""Building a pipeline's vocabulary, unless the work directory has it."""

import logging
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tabtransformer.cluster.session import RaySession
from tabtransformer.config.schema import Pipeline
from tabtransformer.config.sources import builder_for
from tabtransformer.labels.sources import label_files
from tabtransformer.registry.runs import Experiment
from tabtransformer.stages import identity
from tabtransformer.storage import fs
from tabtransformer.table.columns import ROLES
from tabtransformer.table.names import match
from tabtransformer.table.schema import Table
from tabtransformer.table.text.sentences import SentenceModel
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.table.vocabulary.builder import Builder
from tabtransformer.table.vocabulary.sentences import with_sentences
from tabtransformer.table.vocabulary.summary import Summary

log = logging.getLogger(__name__)

FILE = "vocabulary.json"
CELLS_PER_TASK = 25_000_000  # about a second's work
TEXTS_PER_TASK = 1000  # of a sentence model


def count(builder: Builder, table: Table, start_ray: Callable[[], None]) -> Summary:
    """A table that one task would count is counted here: Ray takes longer than that to start."""
    cells = sum(piece.effort for piece in table.row_groups) * len(builder.plan)
    start = builder.screen(table)
    if cells <= CELLS_PER_TASK:
        return builder.summarise(table.row_groups, start)
    start_ray()
    from tabtransformer.stages.vocabulary.on_ray import count_on_ray

    tasks = min(len(table.row_groups), math.ceil(cells / CELLS_PER_TASK))
    return count_on_ray(builder, table, start, tasks)


def with_text_model(
    vocabulary: Vocabulary, summary: Summary, pipeline: Pipeline, start_ray: Callable[[], None]
) -> Vocabulary:
    """Add the sentence model's directions to the text columns that were counted."""
    name = pipeline.vocabulary.text_model

    def embed(model: SentenceModel, texts: list[str]) -> np.ndarray:
        log.info("  Embedding %s texts with %s.", f"{len(texts):,}", name)
        if len(texts) <= TEXTS_PER_TASK:
            return model.embed(texts)
        start_ray()
        from tabtransformer.stages.vocabulary.on_ray import embed_on_ray

        return embed_on_ray(model, texts, TEXTS_PER_TASK, pipeline.compute.gpu)

    if name and "text" not in vocabulary.roles.values():
        log.warning("vocabulary.text_model goes unused: no column is text. List one in data.text.")
    return with_sentences(vocabulary, summary, name, embed)


def stored(pipeline: Pipeline, inputs: str) -> Vocabulary | None:
    beside = partial(pipeline.path, "vocabularies")
    if not fs.exists(path := beside(f"{inputs}.json")):
        return None
    return Vocabulary.from_json(fs.read(path), path, lambda name: fs.read(beside(name)))


def kept(pipeline: Pipeline, inputs: str, build: Callable[[], Vocabulary]) -> Vocabulary:
    """Return the work directory's vocabulary of these inputs, which is built if there is none."""
    if vocabulary := stored(pipeline, inputs):
        log.info("Vocabulary: up to date.")
        return vocabulary
    vocabulary, beside = build(), partial(pipeline.path, "vocabularies")
    for name, content in vocabulary.attachments.items():
        fs.write(beside(name), content)
    fs.write(beside(f"{inputs}.json"), vocabulary.to_json().encode())
    return vocabulary


def show_as_current(pipeline: Pipeline, vocabulary: Vocabulary) -> None:
    fs.write(pipeline.path(FILE), vocabulary.to_json().encode())


class VocabularyStage:
    def __init__(self, pipeline: Pipeline, table: Table) -> None:
        self.pipeline, self.table, data = pipeline, table, pipeline.data
        self.builder = builder = builder_for(pipeline, table)
        # A slip in data.ignore would let a column through. It may name one that only labels have.
        if unknown := set(data.ignore) - {data.label, *match(data.ignore, table.columns)}:
            elsewhere = label_files(pipeline, "labeled").columns if data.labeled else ()
            table.require(sorted(unknown - set(elsewhere)), "listed in data.ignore")
        table.warn_of_gaps(builder.columns)
        builder.warn(table)
        self.inputs = identity.vocabulary_inputs(pipeline, table)

    def build(self, ray: RaySession) -> Vocabulary:
        table, builder = self.table, self.builder

        def build() -> Vocabulary:
            rows, shards = f"{table.rows:,}", len(table.shards)
            log.info("Vocabulary: counting %s rows in %d shard(s).", rows, shards)
            summary = count(builder, table, ray.start)
            return with_text_model(builder.build(summary), summary, self.pipeline, ray.start)

        show_as_current(self.pipeline, vocabulary := kept(self.pipeline, self.inputs, build))
        inferred = {c: role for c, role in vocabulary.roles.items() if c not in builder.listed}
        for role in ROLES:
            if names := [column for column, own in inferred.items() if own == role]:
                log.info("  Inferred as %s: %s", role, ", ".join(names))
        for name, reason in vocabulary.left_out.items():
            log.info(
                "  Left out: %s (%s)", name, "the key" if name in self.pipeline.data.key else reason
            )
        return vocabulary

    def record(self, vocabulary: Vocabulary, experiment: Experiment) -> None:
        """Log the stage's run, unless the store has it."""
        if experiment.has_finished(self.inputs):
            return
        table = self.table
        roles = [feature.role for feature in vocabulary.features if feature.heading]
        counts = {role: roles.count(role) for role in ROLES}
        settings = identity.vocabulary_settings(self.pipeline)
        lineage = {"data": table.source, "data_fingerprint": table.fingerprint}
        lineage |= identity.snapshot_of(table)
        with experiment.run("vocabulary", self.inputs, settings | lineage) as run:
            run.log_metrics(counts | {"rows": table.rows, "shards": len(table.shards)})
            run.log_text(vocabulary.shipped().to_json(), FILE)
