"""The vocabulary stage: shards in, vocabulary.json out. It builds one, or grows an earlier one."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from tabtransformer import migrations
from tabtransformer.backbone.devices import check_gpu
from tabtransformer.backbone.ids import UNSEEN
from tabtransformer.cluster import process
from tabtransformer.cluster.session import RaySession
from tabtransformer.data.arrays import covered
from tabtransformer.data.names import match
from tabtransformer.data.schema import Table
from tabtransformer.errors import listing
from tabtransformer.features.builder import Builder, Summary, with_sentences
from tabtransformer.features.kinds import ROLES
from tabtransformer.features.kinds.base import ColumnCounter, Feature, LeftOut
from tabtransformer.features.kinds.categorical import Categorical, CategoricalCounter
from tabtransformer.features.kinds.datetime import Datetime, DatetimeCounter
from tabtransformer.features.kinds.levels import with_new_ranges
from tabtransformer.features.kinds.numeric import Histogram, Numeric, NumericCounter
from tabtransformer.features.sentences import SentenceModel, computing_on
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.pipeline import identity
from tabtransformer.pipeline.config import Pipeline, builder_for
from tabtransformer.pipeline.labels import refuse_unknown_ignored
from tabtransformer.registry.runs import Experiment
from tabtransformer.related.relations import AS_OF, Relations
from tabtransformer.storage import formats, fs

log = logging.getLogger(__name__)

FILE = "vocabulary.json"
CELLS_PER_TASK = 25_000_000  # about a second's work
TEXTS_PER_TASK = 1000  # of a sentence model
PASSING = "constant", "always empty", "listed in data.ignore"  # reasons that a refresh tests again


class VocabularyStage:
    """Builds a table's vocabulary, and keeps it in the work directory under its inputs' digest."""

    def __init__(
        self, pipeline: Pipeline, table: Table, relations: Relations | None = None
    ) -> None:
        self.pipeline, self.table = pipeline, table
        self.builder = builder = builder_for(pipeline, table, relations)
        if not relations:  # or their stage has checked it
            refuse_unknown_ignored(pipeline, table)
        table.warn_of_gaps(builder.columns)
        builder.warn(table)
        settings = identity.vocabulary_settings(pipeline)
        if relations:
            self.inputs = formats.digest(
                identity.vocabulary_inputs(pipeline, table, builder), relations.digest
            )
            return
        old = migrations.old_vocabulary_digest(table, settings, partial(builder_for, pipeline))
        has_old = fs.exists(pipeline.path("vocabularies", f"{old}.json"))
        self.inputs = old if has_old else identity.vocabulary_inputs(pipeline, table, builder)
        if has_old:
            self.builder = builder_for(pipeline, migrations.without_nested_features(table))

    def stored(self) -> Vocabulary | None:
        """Return the result, if an earlier command has built it."""
        return _stored(self.pipeline, self.inputs)

    def build(self, ray: RaySession) -> Vocabulary:
        """Return the stored vocabulary or count a new one, and say which roles were inferred."""
        vocabulary = _current(self.pipeline, self.inputs, lambda: self._counted(ray))
        outputs = self.builder.relations.outputs if self.builder.relations else {}
        summaries = {name for name, output in outputs.items() if output.kind != "cell"}
        settled = {*self.builder.listed, *summaries}
        inferred = {c: role for c, role in vocabulary.roles.items() if c not in settled}
        for role in ROLES:
            if names := [column for column, own in inferred.items() if own == role]:
                log.info("  Inferred as %s: %s", role, ", ".join(names))
        for name, reason in vocabulary.left_out.items():
            why = "the key" if name in self.pipeline.data.key else reason
            if name not in summaries:
                log.info("  Left out: %s (%s)", name, why)
        return vocabulary

    def record(self, vocabulary: Vocabulary, experiment: Experiment) -> None:
        """Log the vocabulary as an MLflow run, unless the experiment has one for these inputs."""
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

    def _counted(self, ray: RaySession) -> Vocabulary:
        summary = count(self.builder, self.table, ray)
        return _with_text_model(self.builder.build(summary), summary, self.pipeline, ray)


class Growth:
    """The vocabulary stage of a run that continues from a backbone.

    It adds new columns, new categories, and levels for numbers' new ranges. Texts keep their
    encoding. A table that `is_whole` has all the rows that there are, so its counts replace the old
    ones. A run that `has_begun` with the earlier vocabulary keeps that, unless the pipeline lists a
    new column.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        table: Table,
        earlier: Vocabulary,
        has_begun: bool = False,
        is_whole: bool = False,
    ) -> None:
        self.pipeline, self.table, self.earlier = pipeline, table, earlier
        self.scale = None if is_whole else earlier.rows / table.rows
        self.listed, self.columns = _unknown_columns(pipeline, table, earlier, is_whole)
        self.growing = [each for each in earlier.features if _can_grow(each)]
        can_grow = bool(self.columns or self.growing)
        self.grows = any(self.listed.values()) if has_begun else can_grow
        asked = sorted(self.columns), self.listed, identity.vocabulary_settings(pipeline), is_whole
        self.inputs = formats.digest("grown", earlier.digest, table.fingerprint, asked)

    def stored(self) -> Vocabulary | None:
        """Return the result, if it needs no counting."""
        return _stored(self.pipeline, self.inputs) if self.grows else self.earlier

    def build(self, ray: RaySession) -> Vocabulary:
        """Return the stored vocabulary, or count the table and grow the earlier one."""
        if self.grows:
            return _current(self.pipeline, self.inputs, lambda: self._grown(ray))
        fs.write(self.pipeline.path(FILE), self.earlier.to_json().encode())
        return self.earlier

    def record(self, vocabulary: Vocabulary, experiment: Experiment) -> None:
        """Log nothing: a grown vocabulary has no MLflow run of its own."""

    def _grown(self, ray: RaySession) -> Vocabulary:
        table, earlier = self.table, self.earlier
        spelled = match([feature.column for feature in self.growing], table.columns)
        known = {spelled[own.column]: own for own in self.growing if own.column in spelled}
        builder = _builder(self.pipeline, table, earlier, self.listed, self.columns, known)

        summary = count(builder, table, ray)

        features = {feature.name: feature for feature in earlier.features}
        for feature in self.growing:
            if counter := summary.counters.get(spelled.get(feature.column, "")):
                features[feature.name] = self._extended(feature, counter)
        parts = [  # of dates, such as the month, that had one value so far
            replace(each, head_only=features[name].head_only)
            for name, counter in summary.counters.items()
            if isinstance(counter, DatetimeCounter) and name in earlier.columns
            for each in counter.build().values()
            if isinstance(each, Feature) and each.name not in features
        ]
        new = replace(
            summary, counters={c: own for c, own in summary.counters.items() if c in self.columns}
        )
        outcomes = replace(builder, left_out={}).outcomes(new)
        left_out = {name: why.reason for name, why in outcomes.items() if isinstance(why, LeftOut)}
        vocabulary = replace(
            earlier,
            rows=table.rows if self.scale is None else earlier.rows,
            features=[*features.values()],
            left_out=earlier.left_out | left_out,
        )
        added = (each for each in outcomes.values() if isinstance(each, Feature))
        vocabulary = vocabulary.adding([*parts, *added])
        for column in sorted(vocabulary.roles.keys() & self.columns):
            log.info("  New column: %s (%s)", column, vocabulary.roles[column])
        return _with_text_model(vocabulary, new, self.pipeline, ray)

    def _extended(self, feature: Feature, counter: ColumnCounter) -> Feature:
        if isinstance(feature, Categorical):
            assert isinstance(counter, CategoricalCounter)
            return self._with_new_categories(feature, counter)
        assert isinstance(feature, Numeric)
        if isinstance(feature, Datetime):
            assert isinstance(counter, DatetimeCounter)
            found = counter.histograms.get(feature.calendar[1], Histogram())
        else:
            assert isinstance(counter, NumericCounter)
            found = counter.histogram
        grown = with_new_ranges(feature, found, self.scale)
        if added := len({*grown.cuts} - {*feature.cuts}):
            log.info("  New in %s: %d level(s)", feature.name, added)
        return grown

    def _with_new_categories(self, feature: Categorical, found: CategoricalCounter) -> Categorical:
        if found.counts is None:
            return feature
        grown = feature.extended(found.counts, self.scale or 1, self.pipeline.vocabulary)
        if added := grown.values[len(feature.values) :]:
            log.info("  New in %s: %s", feature.name, listing(added))
        if len(grown.values) >= (most := self.pipeline.vocabulary.max_categories):
            commonest = found.counts.top_k(most // 2, by=["count", "value"])
            frequent = commonest.filter(commonest["count"] >= self.pipeline.vocabulary.min_count)
            if lost := (grown.encode(frequent["value"]) == UNSEEN).sum():
                log.warning(
                    "%d frequent new values of %r stay unseen, because it has %s categories "
                    "already. To learn them, raise vocabulary.max_categories.",
                    lost,
                    feature.name,
                    f"{len(grown.values):,}",
                )
        return grown.recounted(found.counts, found.missing) if self.scale is None else grown


def _can_grow(feature: Feature) -> bool:
    if isinstance(feature, Datetime):
        return not feature.is_clock
    return type(feature) in (Categorical, Numeric)


def _unknown_columns(
    pipeline: Pipeline, table: Table, earlier: Vocabulary, is_whole: bool
) -> tuple[dict[str, list[str]], set[str]]:
    """Return the columns that may become new features: those that are listed, by role, and all."""
    data, known = pipeline.data, set(match(earlier.columns, table.columns).values())
    listed = {
        role: [n for n in table.require(names, f"listed in data.{role}").values() if n not in known]
        for role, names in data.roles_among(table.columns).items()
    }
    settled = [n for n, why in earlier.left_out.items() if not (is_whole and why in PASSING)]
    unwanted = [*settled, *data.ignore, *data.key, *filter(None, [data.label])]
    new = table.columns.keys() - known - {*covered(unwanted, table.columns)}
    return listed, new.union(*listed.values())


def _builder(
    pipeline: Pipeline,
    table: Table,
    earlier: Vocabulary,
    listed: Mapping[str, list[str]],
    columns: set[str],
    known: Mapping[str, Feature],
) -> Builder:
    """Return a builder of new columns, which also counts `known` ones as the kind that they are."""
    settings, others = pipeline.vocabulary, table.columns.keys() - columns - known.keys()
    roles = {
        role: [*names, *(name for name, own in known.items() if own.role == role)]
        for role, names in listed.items()
    }
    builder = Builder.for_table(table, settings, None, sorted(others), earlier.relations, **roles)
    kinds = {Categorical: CategoricalCounter, Numeric: NumericCounter, Datetime: DatetimeCounter}
    own = {n: kinds[type(each)].empty(table, n, True, settings) for n, each in known.items()}  # type: ignore[attr-defined]
    return replace(builder, counters=builder.counters | own)


def new_columns(pipeline: Pipeline, table: Table, earlier: Vocabulary) -> list[str]:
    """Return the columns that, going by a sample, a refresh would add to a vocabulary."""
    listed, columns = _unknown_columns(pipeline, table, earlier, is_whole=True)
    columns &= {*table.flat_columns} - {AS_OF}
    if not columns:
        return []
    builder = _builder(pipeline, table, earlier, listed, columns, {})
    return builder.features_lacking_in([], table)


def _stored(pipeline: Pipeline, inputs: str) -> Vocabulary | None:
    beside = partial(pipeline.path, "vocabularies")
    if not fs.exists(path := beside(f"{inputs}.json")):
        return None
    return Vocabulary.from_json(fs.read(path), path, lambda name: fs.read(beside(name)))


def _current(pipeline: Pipeline, inputs: str, build: Callable[[], Vocabulary]) -> Vocabulary:
    """Find or build the vocabulary of these inputs, and write it to vocabulary.json."""
    if vocabulary := _stored(pipeline, inputs):
        log.info("Vocabulary: up to date.")
    else:
        vocabulary = build()
        for name, content in vocabulary.attachments.items():
            fs.write(pipeline.path("vocabularies", name), content)
        fs.write(pipeline.path("vocabularies", f"{inputs}.json"), vocabulary.to_json().encode())
    fs.write(pipeline.path(FILE), vocabulary.to_json().encode())
    return vocabulary


def count(builder: Builder, table: Table, ray: RaySession) -> Summary:
    """Count a table's values: on Ray, or here if that is done sooner than Ray would start."""
    log.info("Vocabulary: counting %s rows in %d shard(s).", f"{table.rows:,}", len(table.shards))
    groups, summary = table.row_groups, builder.screen(table)
    cells = sum(piece.effort for piece in groups) * len(builder.plan)
    if cells <= CELLS_PER_TASK:
        return builder.summarise(groups, summary)
    tasks = min(len(groups), math.ceil(cells / CELLS_PER_TASK))
    shares = [
        groups[i * len(groups) // tasks : (i + 1) * len(groups) // tasks] for i in range(tasks)
    ]
    parts = ray.map(partial(builder.summarise, start=summary), shares)
    with process.progress("Counting rows", table.rows) as show:
        for part in parts:
            summary = summary.merge(part)
            show(summary.rows)
    return summary


def _with_text_model(
    vocabulary: Vocabulary, summary: Summary, pipeline: Pipeline, ray: RaySession
) -> Vocabulary:
    """Add the sentence model's features to the text columns that were counted."""
    name = pipeline.vocabulary.text_model

    def embed(model: SentenceModel, texts: list[str]) -> np.ndarray:
        log.info("  Embedding %s texts with %s.", f"{len(texts):,}", name)
        if len(texts) <= TEXTS_PER_TASK:
            return model.embed(texts)
        return embed_on_ray(model, texts, ray, pipeline.compute.gpu)

    if name and "text" not in vocabulary.roles.values():
        log.warning("vocabulary.text_model goes unused: no column is text. List one in data.text.")
    return with_sentences(vocabulary, summary, name, embed)


def embed_on_ray(model: SentenceModel, texts: list[str], ray: RaySession, gpu: bool) -> np.ndarray:
    """Embed texts as tasks on Ray. With `gpu`, each task takes one if Ray has any."""
    on_gpus = gpu and ray.has_gpus()

    def embed(part: list[str]) -> np.ndarray:
        if on_gpus:
            check_gpu(torch.device("cuda"))
        with computing_on("cuda" if on_gpus else "cpu"):
            return model.embed(part)

    parts = [texts[at : at + TEXTS_PER_TASK] for at in range(0, len(texts), TEXTS_PER_TASK)]
    return np.concatenate(list(ray.map(embed, parts, on_gpus)))
