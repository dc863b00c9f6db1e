"""The vocabulary stage: shards in, vocabulary.json out."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from tabtransformer import migrations
from tabtransformer.backbone.devices import check_gpu
from tabtransformer.cluster import process
from tabtransformer.cluster.session import RaySession
from tabtransformer.data.names import match
from tabtransformer.data.schema import Table
from tabtransformer.errors import listing
from tabtransformer.features.builder import Builder, Summary, with_sentences
from tabtransformer.features.kinds import ROLES
from tabtransformer.features.kinds.base import Feature, LeftOut
from tabtransformer.features.kinds.categorical import Categorical, CategoricalCounter
from tabtransformer.features.sentences import SentenceModel, computing_on
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.pipeline import identity
from tabtransformer.pipeline.config import Pipeline, builder_for
from tabtransformer.pipeline.labels import label_files
from tabtransformer.registry.runs import Experiment
from tabtransformer.storage import formats, fs


def count_on_ray(builder: Builder, table: Table, start: Summary, tasks: int) -> Summary:
    from tabtransformer.cluster.tasks import stream, unwrapped

    row_groups = table.row_groups

    def summarise(index: int) -> Summary:
        mine = row_groups[index * len(row_groups) // tasks : (index + 1) * len(row_groups) // tasks]
        return builder.summarise(mine, start)

    summary = start
    with unwrapped(), process.progress("Counting rows", table.rows) as show:
        for part in stream(tasks, summarise):
            summary = summary.merge(part)
            show(summary.rows)
    return summary


def embed_on_ray(model: SentenceModel, texts: list[str], per_task: int, gpu: bool) -> np.ndarray:
    """With `gpu`, each task takes one if Ray has any."""
    import ray

    from tabtransformer.cluster.tasks import stream, unwrapped

    on_gpus = gpu and ray.cluster_resources().get("GPU", 0) > 0

    def embed(index: int) -> np.ndarray:
        if on_gpus:
            check_gpu(torch.device("cuda"))
        with computing_on("cuda" if on_gpus else "cpu"):
            return model.embed(texts[index * per_task : (index + 1) * per_task])

    with unwrapped():
        parts = stream(math.ceil(len(texts) / per_task), embed, needs_gpu=on_gpus)
        return np.concatenate(list(parts))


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
        settings = identity.vocabulary_settings(pipeline)
        old = migrations.old_vocabulary_digest(table, settings, partial(builder_for, pipeline))
        has_old = fs.exists(pipeline.path("vocabularies", f"{old}.json"))
        self.inputs = old if has_old else identity.vocabulary_inputs(pipeline, table, builder)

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
        lineage = identity.table_lineage(table)
        with experiment.run("vocabulary", self.inputs, settings | lineage) as run:
            run.log_metrics(counts | {"rows": table.rows, "shards": len(table.shards)})
            run.log_text(vocabulary.shipped().to_json(), FILE)


class Growth:
    """Known categories keep their ids, and numbers and texts their encoding."""

    def __init__(self, pipeline: Pipeline, table: Table, earlier: Vocabulary) -> None:
        self.pipeline, self.table, self.earlier, data = pipeline, table, earlier, pipeline.data
        known = set(match(earlier.columns, table.columns).values())
        self.listed = {
            role: [
                n for n in table.require(names, f"listed in data.{role}").values() if n not in known
            ]
            for role, names in data.roles.items()
        }
        unwanted = [*earlier.left_out, *data.ignore, *data.key, *filter(None, [data.label])]
        new = table.columns.keys() - known - {*match(unwanted, table.columns).values()}
        self.columns = new.union(*self.listed.values())
        self.categorical = [each for each in earlier.features if isinstance(each, Categorical)]

    @property
    def inputs(self) -> str | None:
        """None if nothing can grow."""
        if not (self.columns or self.categorical):
            return None
        asked = sorted(self.columns), self.listed, identity.vocabulary_settings(self.pipeline)
        return formats.digest("grown", self.earlier.digest, self.table.fingerprint, asked)

    def build(self, start_ray: Callable[[], None]) -> Vocabulary:
        if self.inputs is None:
            return self.earlier
        return kept(self.pipeline, self.inputs, lambda: self._grown(start_ray))

    def _grown(self, start_ray: Callable[[], None]) -> Vocabulary:
        table, earlier, settings = self.table, self.earlier, self.pipeline.vocabulary
        spelled = match([feature.column for feature in self.categorical], table.columns)
        listed = self.listed | {"categorical": [*self.listed["categorical"], *spelled.values()]}
        others = table.columns.keys() - self.columns - {*spelled.values()}
        builder = Builder.for_table(table, settings, None, sorted(others), **listed)
        summary = count(builder, table, start_ray)

        features = {feature.name: feature for feature in earlier.features}
        for feature in self.categorical:
            counter = summary.counters.get(spelled.get(feature.column, ""))
            if isinstance(counter, CategoricalCounter) and counter.counts is not None:
                grown = feature.extended(counter.counts, earlier.rows / table.rows, settings)
                if added := grown.values[len(feature.values) :]:
                    log.info("  New in %s: %s", feature.name, listing(added))
                features[feature.name] = grown

        new = replace(
            summary, counters={c: own for c, own in summary.counters.items() if c in self.columns}
        )
        outcomes = {
            name: each for own in new.counters.values() for name, each in own.build().items()
        }
        left_out = {name: why.reason for name, why in outcomes.items() if isinstance(why, LeftOut)}
        vocabulary = replace(
            earlier, features=[*features.values()], left_out=earlier.left_out | left_out
        )
        vocabulary = vocabulary.adding(
            each for each in outcomes.values() if isinstance(each, Feature)
        )
        for column in sorted(vocabulary.roles.keys() & self.columns):
            log.info("  New column: %s (%s)", column, vocabulary.roles[column])
        return with_text_model(vocabulary, new, self.pipeline, start_ray)
