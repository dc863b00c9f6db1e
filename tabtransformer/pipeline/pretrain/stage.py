"""One pretraining: checking its inputs, taking the steps that are left, and registering."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tabtransformer.backbone.checkpoint import Checkpoint
from tabtransformer.backbone.encoder import token_positions
from tabtransformer.backbone.ids import ColumnSpec
from tabtransformer.backbone.loop import Metrics
from tabtransformer.backbone.objectives import Noise, PretrainingModel, Share, carry_over
from tabtransformer.backbone.row_order import held_out_rows
from tabtransformer.backbone.runtime import BATCH_ROWS, lending_threads
from tabtransformer.cluster import process
from tabtransformer.cluster.session import RaySession
from tabtransformer.data.arrays import with_fields
from tabtransformer.data.names import match
from tabtransformer.data.schema import Table
from tabtransformer.errors import OutageError, UserError, listing
from tabtransformer.evaluation.champion import UNJUDGED, Fate
from tabtransformer.features.counting import counting_in, tag_of, tagged_in
from tabtransformer.features.encoding import piece_ids
from tabtransformer.features.kinds.categorical import CategoricalCounter
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.fit import refuse_leak
from tabtransformer.migrations import (
    earlier_defaults,
    old_backbone_digest,
    old_checkpoint,
    old_pretraining_digest,
)
from tabtransformer.pipeline import identity
from tabtransformer.pipeline.config import Pipeline, open_experiment, own_features_lacking
from tabtransformer.pipeline.finetune_inputs import store_holding
from tabtransformer.pipeline.labels import Labels
from tabtransformer.pipeline.pretrain.checkpoints import CheckpointManager
from tabtransformer.pipeline.pretrain.contest import (
    LENGTH_TAG,
    Challenger,
    HeldOutRows,
    challenge,
    crown_latest,
    length_of,
)
from tabtransformer.pipeline.pretrain.mix import Mix
from tabtransformer.pipeline.pretrain.new_rows import MOST_HASHES, hashes_of, state_of
from tabtransformer.pipeline.pretrain.own import SETTINGS_TAG, settings_digest
from tabtransformer.pipeline.pretrain.shuffle import Shuffle
from tabtransformer.pipeline.related import RelatedStage, Rows
from tabtransformer.pipeline.vocabulary import Growth, VocabularyStage
from tabtransformer.registry.catalogue import FATE_TAG, SCORE_TAG
from tabtransformer.registry.loading import load_backbone
from tabtransformer.registry.runs import INPUTS_TAG, Experiment, live_metrics
from tabtransformer.registry.store import Store, Version
from tabtransformer.scoring.backbone import Backbone, PretrainingRecord
from tabtransformer.scoring.projection import MOST_ROWS
from tabtransformer.scoring.seen import Seen
from tabtransformer.settings import ModelSettings
from tabtransformer.storage import formats, fs
from tabtransformer.storage.locking import HeldLock

log = logging.getLogger(__name__)

PARENT_TAG = "continued_from_weights"  # the digest of the backbone that a run started from
PASSES = 3  # over the held-out rows, for `predictability`; each corrupts other cells


class Pretraining:
    """One pretraining, from scratch or from a `parent` backbone. Only registering needs MLflow."""

    def __init__(
        self,
        pipeline: Pipeline,
        table: Table,
        vocabulary: Vocabulary,
        parent: Backbone | None,
        state: Seen | None = None,
        mix: Mix | None = None,
        asked: Pipeline | None = None,
    ) -> None:
        """`state` is the table's, for the backbone to store.

        A refresh trains on a `mix` of it, for fewer steps than the pipeline that it was `asked` of.
        """
        asked = asked or pipeline
        self.table, self.vocabulary, self.parent = table, vocabulary, parent
        self.state, self.mix = state, mix
        self.is_needless = False  # the parent has seen these very rows
        origin = {"continued_from": parent.source, PARENT_TAG: parent.digest} if parent else {}
        columns = vocabulary.for_pretraining().specs(pipeline.model)
        self.pipeline = pipeline = self._as_begun(pipeline, columns, origin)
        self.model = PretrainingModel(columns, pipeline.model, pipeline.pretrain, pipeline.seed)
        self.inputs = self._inputs(origin)
        self.lineage = origin | {
            INPUTS_TAG: self.inputs,
            "data_rows": str(table.rows),
            "vocabulary": vocabulary.digest,
            "seed": str(pipeline.seed),
        }
        self.lineage |= identity.table_lineage(table)
        length = asked.pretrain.steps * (batch_size := asked.pretrain.batch_size)
        self.lineage[LENGTH_TAG] = str(max(length, length_of(parent, batch_size) if parent else 0))
        if mix or not parent:
            self.lineage[SETTINGS_TAG] = settings_digest(asked)
        if mix:
            self.lineage["new_rows"] = str(mix.new_rows)
        if pipeline.data.key:
            self.lineage["key"] = json.dumps(list(pipeline.data.key))
        if vocabulary.relations and pipeline.data.as_of:
            self.lineage["as_of"] = pipeline.data.as_of
        compute = {f"compute.{key}": value for key, value in asdict(pipeline.compute).items()}
        features = identity.shaping_settings(pipeline, "vocabulary")
        features |= {"data.ignore": sorted(pipeline.data.ignore), "data.where": pipeline.data.where}
        self.params = identity.pretraining_settings(pipeline) | features | self.lineage | compute
        self.checkpoints = CheckpointManager(pipeline.path("checkpoints", self.inputs), self.inputs)
        rows, set_aside = (mix.table, mix.held_out) if mix else (table, 0)
        order = pipeline.seed, pipeline.pretrain, set_aside
        self.shuffle = Shuffle.of(pipeline.workdir, self.inputs, rows, vocabulary, *order)

    def registered(self, experiment: Experiment) -> Version | None:
        """Return the version that is this stage's result, if there is one."""
        if self.parent and self.is_needless:
            return experiment.store.resolve(self.parent.source)
        name = self.pipeline.backbone_name
        version = experiment.registered(name, self.inputs)
        # After a run that continues from `latest`, that URI means the run's own result.
        if not version and self.parent and not self.mix and PARENT_TAG in self.parent.lineage:
            version = experiment.registered(name, self._inputs(self.parent.lineage))
            if version and version.uri != self.parent.source:
                return None
        return version

    def up_to_date(self, experiment: Experiment) -> Version | None:
        """Return the registered result if there is one, and do what is left: its run, its contest.

        A version that a run comes back to meets the champion again.
        """
        crown_latest(store := experiment.store, self.pipeline.backbone_name)
        if not (version := self.registered(experiment)):
            return None
        experiment.finish(self.inputs)
        log.info("Pretraining: up to date, as %s.", version.uri)
        if not self.is_needless and (store.come_back_to(version) or FATE_TAG not in version.tags):
            self._challenge(store, version)
        return version

    def train(self, ray: RaySession, experiment: Callable[[], Experiment]) -> None:
        """Take the steps that no checkpoint has, whether or not MLflow answers."""
        pipeline, settings = self.pipeline, self.pipeline.pretrain
        self.checkpoints.sweep()
        checkpoint = self.checkpoint_to_resume()
        start = checkpoint.step if checkpoint else 0
        if start == settings.steps:
            log.info("Pretraining: all steps are done, and only registering is left.")
            return
        weights = first_weights(pipeline, self.parent, self.vocabulary) if self.parent else {}
        ray.start()
        from tabtransformer.pipeline.pretrain.driver import TrainingDriver

        log.info(
            "Pretraining: %s, %d steps of %d rows%s%s.",
            " and ".join(name.upper() for name in settings.objectives),
            settings.steps,
            settings.batch_size,
            f", from {self.parent.source}" if self.parent else "",
            f", resuming after step {start}" if start else "",
        )
        with (
            live_metrics(lambda: experiment().open("pretrain", self.inputs, self.params)) as send,
            process.progress("Pretraining", settings.steps, start) as show,
        ):

            def on_step(step: int, metrics: Metrics) -> None:
                show(step)
                if metrics:
                    log.info("  %s", _describe(pipeline, step, metrics))
                    if step < settings.steps:  # the last step's are logged with the backbone
                        send(step, metrics)

            driver = TrainingDriver(pipeline, self.shuffle, weights, self.checkpoints, start)
            driver.run(ray, on_step)

    def register(self, experiment: Experiment, lock: HeldLock) -> Version:
        """Register the last checkpoint as a backbone, unless the registry has it already."""
        if version := self.up_to_date(experiment):
            return version
        checkpoint = self.checkpoints.load(self.pipeline.pretrain.steps)
        self.model.load_state_dict(checkpoint.under("model/"))
        trained, sample = self.shuffle.vocabulary, self.shuffle.first(MOST_ROWS)
        held_out = sample[: len(self.shuffle.rows.order.held_out)]
        record: PretrainingRecord = {
            "curves": {
                key: [(step, metrics[key]) for step, metrics in checkpoint.history.items()]
                for key in checkpoint.metrics
                if key.endswith("_loss")
            },
            "predictability": predictability(self.model, trained, held_out),
        }
        known = tagged_in(self.parent.lineage) if self.parent else ()
        backbone = Backbone(
            trained,
            self.model.encoders,
            self.pipeline.recipe,
            self.lineage | tag_of([*known, *counting_in(self.vocabulary, self.table)]),
            pretraining=record,
            objectives=self.model.objectives.state_dict(),
            seen=self._seen(held_out),
        )
        backbone = backbone.finished(sample, len(held_out)).with_vocabulary(self.vocabulary)
        if not self._began_on_other_rows:
            backbone.lineage |= self._challenger(backbone).tags()
        with experiment.run("pretrain", self.inputs, self.params) as run:
            if score := backbone.lineage.get(SCORE_TAG):
                run.log_metrics({SCORE_TAG: float(score)}, checkpoint.step)
            version = run.register(self.pipeline.backbone_name, backbone, checkpoint.history, lock)
        how_well = f" It restores {float(score):.1%} of held-out pairs of cells." if score else ""
        log.info("Registered %s.%s", version.uri, how_well)
        self.shuffle.delete()
        self._challenge(experiment.store, version, backbone)
        return version

    @cached_property
    def _held_out_rows(self) -> HeldOutRows:
        table = self.mix.table if self.mix else self.table
        return HeldOutRows.of(table, self.state, self.shuffle.rows.order)

    def _challenger(self, backbone: Backbone) -> Challenger:
        rows, parent = self._held_out_rows, None if self.mix else self.parent
        return Challenger(backbone, self.table, rows, self.pipeline.pretrain.batch_size, parent)

    def _challenge(self, store: Store, version: Version, backbone: Backbone | None = None) -> None:
        def judge(champion: Version) -> Fate:
            if SCORE_TAG not in version.tags:
                return Fate(False, f"{UNJUDGED}: it has no held-out rows to be scored on")
            ours = backbone or load_backbone(version.uri, store.uri)
            theirs = load_backbone(champion.uri, store.uri)
            return self._challenger(ours).judge(theirs, f"version {champion.number}")

        challenge(store, version, judge)

    def _seen(self, held_out: np.ndarray) -> Seen | None:
        """Return the table's state, with the hashes of all its rows or of a fair sample."""
        if not self.state:
            return None
        table, rows = self.table, self.shuffle.rows
        count = min(rows.order.used_rows, MOST_HASHES)
        batches = piece_ids(table.sample(MOST_HASHES), self.shuffle.vocabulary)
        if not self.mix and rows.are_written() and not count < table.rows <= MOST_HASHES:
            starts = range(0, count, MOST_ROWS)
            batches = (rows.read([range(at, min(at + MOST_ROWS, count))]) for at in starts)
        hashes = np.sort(hashes_of(batches))
        never_trained = hashes[:0] if self._began_on_other_rows else hashes_of([held_out])
        return replace(self.state, hashes=hashes, held_out=never_trained)

    # Identity. An earlier release gave the same inputs another digest.

    def _as_begun(
        self, pipeline: Pipeline, columns: list[ColumnSpec], origin: Mapping[str, str]
    ) -> Pipeline:
        """Return the pipeline with an earlier release's defaults, if that began this very run."""
        defaults = [] if self.mix else earlier_defaults(pipeline.model, pipeline.pretrain)
        for model, settings in defaults:
            earlier = pipeline.model_copy(update={"model": model, "pretrain": settings})
            own = self._with_attention(earlier, columns)
            for lineage in (origin, *([self.parent.lineage] if self.parent else [])):
                if fs.names_in(own.path("checkpoints", self._old_inputs(lineage, own))):
                    log.info(
                        "Pretraining keeps the defaults of the release that began it. A new "
                        "workdir gets today's.",
                        extra={"once": True},
                    )
                    return own
        if self.parent:  # its output layers are carried over
            model = replace(pipeline.model, output_bins=self.parent.encoders.settings.output_bins)
            pipeline = pipeline.model_copy(update={"model": model})
        return self._with_attention(pipeline, columns)

    def _with_attention(self, pipeline: Pipeline, columns: list[ColumnSpec]) -> Pipeline:
        """Return the pipeline with `attention: auto` resolved.

        It takes the parent backbone's setting, or `full` if checkpoints with that exist. Otherwise
        the number of tokens decides.
        """
        if pipeline.model.attention != "auto":
            return pipeline
        kept = self.parent.encoders.settings.attention if self.parent else "full"
        same = pipeline.model_copy(update={"model": replace(pipeline.model, attention=kept)})
        if self.parent or self._has_checkpoints(same, {}):
            return same
        tokens = len(token_positions(columns, pipeline.model))
        return pipeline.model_copy(update={"model": pipeline.model.for_tokens(tokens)})

    def _inputs(self, lineage: Mapping[str, str], pipeline: Pipeline | None = None) -> str:
        """Return the digest that names this run's checkpoints.

        It is an earlier release's digest if checkpoints lie under that, and the training rows fit
        in one shuffle window.
        """
        pipeline, rows = pipeline or self.pipeline, self.table.rows
        parent = lineage.get(PARENT_TAG)
        inputs = identity.pretraining_inputs(pipeline, self.table, self.vocabulary.digest, parent)
        if self.mix:
            return formats.digest(inputs, self.mix.digest)
        old = self._old_inputs(lineage, pipeline)
        is_one_window = rows - held_out_rows(rows) <= pipeline.pretrain.shuffle_rows
        if is_one_window and fs.names_in(pipeline.path("checkpoints", old)):
            return old
        return inputs

    def _old_inputs(self, lineage: Mapping[str, str], pipeline: Pipeline) -> str:
        parent, settings = lineage.get(PARENT_TAG), identity.pretraining_settings(pipeline)
        if self.parent and parent == self.parent.digest:
            parent = old_backbone_digest(self.parent.encoders, self.parent.vocabulary.digest)
        return old_pretraining_digest(self.table, self.vocabulary.digest, settings, parent)

    @cached_property
    def _began_on_other_rows(self) -> bool:
        """Whether an earlier release took some of the steps. It held out other rows."""
        inputs = self._old_inputs(self.lineage, self.pipeline)
        earlier = CheckpointManager(self.pipeline.path("checkpoints", inputs), inputs)
        if self.mix or not (checkpoint := earlier.latest(quietly=True)):
            return False
        return inputs == self.inputs or checkpoint.step < self.pipeline.pretrain.steps

    def _has_checkpoints(self, pipeline: Pipeline, lineage: Mapping[str, str]) -> bool:
        names = {self._inputs(lineage, pipeline), self._old_inputs(lineage, pipeline)}
        return any(fs.names_in(pipeline.path("checkpoints", name)) for name in names)

    @property
    def has_begun(self) -> bool:
        """Whether checkpoints exist for this run, or for its parent under these same settings."""
        earlier = [self.parent.lineage] if self.parent else []
        return any(self._has_checkpoints(self.pipeline, each) for each in [self.lineage, *earlier])

    def checkpoint_to_resume(self) -> Checkpoint | None:
        """Return the newest checkpoint, taking over one that an earlier release left unfinished."""
        if checkpoint := self.checkpoints.latest():
            return checkpoint
        inputs = self._old_inputs(self.lineage, self.pipeline)
        earlier = CheckpointManager(self.pipeline.path("checkpoints", inputs), inputs)
        if self.mix or inputs == self.inputs or not (checkpoint := earlier.latest()):
            return None
        if checkpoint := old_checkpoint(checkpoint, self.pipeline.pretrain.steps, self.inputs):
            self.checkpoints.save(checkpoint)
        return checkpoint


@lending_threads()
@torch.no_grad()
def predictability(
    model: PretrainingModel, vocabulary: Vocabulary, held_out: np.ndarray
) -> dict[str, dict[str, float]]:
    """Return, per objective and column, how much lower the loss is than guessing by frequency."""
    model.eval()
    losses = torch.zeros(2, len(model.objectives), len(model.encoders.token_at))
    for step, batch in enumerate(torch.tensor(held_out).split(BATCH_ROWS) * PASSES):
        share, noise = Share(0, len(batch), len(batch)), Noise(0, step)
        for guess in (False, True):
            losses[int(guess)] += len(batch) * model.by_token(batch, share, noise, guess)
    gains = ((losses[1] - losses[0]) / losses[1].clamp(min=1e-6)).tolist()
    names = [vocabulary.names[position] for position in model.encoders.token_at]
    return {
        objective: dict(zip(names, row, strict=True))
        for objective, row in zip(model.objectives, gains, strict=True)
    }


def first_weights(
    pipeline: Pipeline, parent: Backbone, vocabulary: Vocabulary
) -> dict[str, Tensor]:
    """Return the weights to start from: the parent's, fitted to a vocabulary that has grown."""
    settings = pipeline.model, pipeline.pretrain, pipeline.seed
    old = PretrainingModel(parent.vocabulary.specs(pipeline.model), *settings)
    new = PretrainingModel(vocabulary.specs(pipeline.model), *settings)
    fresh = old.objectives.state_dict()
    heads = {k: v for k, v in parent.objectives.items() if k in fresh and fresh[k].shape == v.shape}
    old.encoders.load_state_dict(parent.encoders.state_dict())
    old.objectives.load_state_dict(heads, strict=False)
    tokens = [vocabulary.names[at] for at in new.encoders.token_at]
    places = [tokens.index(parent.vocabulary.names[at]) for at in old.encoders.token_at]
    grown = dict(zip(vocabulary.names, vocabulary.features, strict=True))
    earlier = (parent.vocabulary.features[at] for at in old.encoders.token_at)
    carry_over(old, new, places, [grown[each.name].earlier_ids(each) for each in earlier])
    return new.state_dict()


def _describe(pipeline: Pipeline, step: int, metrics: Metrics) -> str:
    losses = [
        f"{name} {metrics[f'{name}_loss']:.3f} (held out {metrics[f'{name}_held_out_loss']:.3f}, "
        f"by frequency {metrics[f'{name}_frequency_loss']:.3f})"
        for name in pipeline.pretrain.objectives
    ]
    return (
        f"step {step}/{pipeline.pretrain.steps}  {'  '.join(losses)}  "
        f"{metrics['rows_per_second']:,.0f} rows/s  data wait {metrics['data_wait_share']:.0%}"
    )


class PretrainingInputs:
    """The shards, the backbone to continue from if any, and the stage that gives the vocabulary.

    With `labels`, it also refuses labeled rows that lack a feature.
    """

    def __init__(self, pipeline: Pipeline, labels: Labels | None) -> None:
        related, uri = RelatedStage(pipeline), pipeline.pretrain.continue_from
        self._open(pipeline, related, _open_parent(pipeline, uri) if uri else None)
        for part in labels.tables if labels and related.main and not self.parent else ():
            assert labels
            assert related.main
            lacking = own_features_lacking(pipeline, related.main, part.features)
            part.require(
                labels.new_columns.others_among(lacking), "a feature, unless in data.ignore"
            )

    def _open(self, pipeline: Pipeline, related: RelatedStage, parent: Backbone | None) -> None:
        if pipeline.pretrain.batch_size < pipeline.compute.workers:
            raise UserError(
                "pretrain.batch_size is shared among compute.workers, so it is too small."
            )
        self.pipeline, self.related, self.parent = pipeline, related, parent
        if parent:
            related.take_relations_of(parent)
        self._stage = self._stage_for(rows) if (rows := related.stored()) else None

    def pretraining(self, table: Table, vocabulary: Vocabulary, ray: RaySession) -> Pretraining:
        """Return the pretraining that follows the vocabulary stage."""
        state = state_of(self.pipeline, table, self.related.tables)
        return Pretraining(self.pipeline, table, vocabulary, self.parent, state)

    def stage(self, ray: RaySession) -> VocabularyStage | Growth:
        """Return the stage that gives the vocabulary, once the table has its related columns."""
        rows = self.related.build(ray)
        return self._stage or self._stage_for(rows)

    def _stage_for(self, rows: Rows) -> VocabularyStage | Growth:
        pipeline, table, parent = self.pipeline, rows.table, self.parent
        if parent:
            self._check_columns(parent, table)
            has_begun = Pretraining(pipeline, table, parent.vocabulary, parent).has_begun
            return Growth(pipeline, table, parent.vocabulary, has_begun)
        stage, model = VocabularyStage(pipeline, table, rows.relations), pipeline.model
        counters = stage.builder.counters.values()
        if not (model.numeric_tokens or any(isinstance(c, CategoricalCounter) for c in counters)):
            token_positions(stage.builder.preview(table).specs(model), model)  # or refuses
        return stage

    def has_steps_left(self) -> bool:
        """Say whether there is training to do, going by what is stored and counting no rows."""
        if not self._stage or (vocabulary := self._stage.stored()) is None:
            return True
        pretraining = Pretraining(self.pipeline, self._stage.table, vocabulary, self.parent)
        with suppress(OutageError):
            if pretraining.registered(open_experiment(self.pipeline)):
                return False
        checkpoint = pretraining.checkpoints.latest(quietly=True)
        return not checkpoint or checkpoint.step < self.pipeline.pretrain.steps

    def _check_columns(self, parent: Backbone, table: Table) -> None:
        parent.vocabulary.check(table)
        names = match(parent.vocabulary.columns, table.columns).values()
        if ignored := sorted(with_fields(self.pipeline.data.ignore, names)):
            raise UserError(f"data.ignore lists {listing(ignored)}, a feature of {parent.source}.")


def _open_parent(pipeline: Pipeline, uri: str) -> Backbone:
    """Load the backbone to continue from, and refuse a pipeline that does not fit it."""
    parent = load_backbone(uri, store_holding(pipeline, uri) if uri.startswith("models:") else None)
    if differing := differing_settings(pipeline, parent):
        raise UserError(f"To continue from {parent.source}, set {' '.join(differing)} as it has.")
    if pipeline.data.label:
        refuse_leak(parent, pipeline.data.label)
    return parent


def differing_settings(pipeline: Pipeline, parent: Backbone) -> list[str]:
    """Return, as overrides, a backbone's settings that keep a pipeline from continuing it."""
    if parent.recipe != pipeline.recipe:
        return [f"recipe={parent.recipe}"]
    theirs, ours = asdict(parent.encoders.settings), asdict(pipeline.model)
    if pipeline.model.output_bins == ModelSettings.output_bins:
        del theirs["output_bins"]
    if pipeline.model.attention == "auto":
        del theirs["attention"]
    differing = [f"model.{key}={value}" for key, value in theirs.items() if ours[key] != value]
    members = list(parent.encoders.members)
    if (objective := "both" if len(members) > 1 else members[0]) != pipeline.pretrain.objective:
        differing.append(f"pretrain.objective={objective}")
    return differing
