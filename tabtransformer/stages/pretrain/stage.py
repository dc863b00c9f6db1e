"""One pretraining: its identity, the steps that are left, and registering its backbone."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

from tabtransformer.cluster.session import RaySession
from tabtransformer.config.schema import Pipeline
from tabtransformer.evaluation.column_predictability import predictability
from tabtransformer.ids import ColumnSpec
from tabtransformer.model.encoder import token_positions
from tabtransformer.model.pretraining import PretrainingModel
from tabtransformer.process import console
from tabtransformer.registry.live_metrics import live_metrics
from tabtransformer.registry.runs import INPUTS_TAG, Experiment
from tabtransformer.registry.store import Version
from tabtransformer.scoring.backbone import Backbone, PretrainingRecord
from tabtransformer.stages import identity
from tabtransformer.stages.pretrain.checkpoints import CheckpointManager
from tabtransformer.stages.pretrain.shuffle import Shuffle
from tabtransformer.stages.pretrain.warm_start import first_weights
from tabtransformer.storage import fs
from tabtransformer.storage.locking import HeldLock
from tabtransformer.table.schema import Table
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.training.checkpoint import Checkpoint
from tabtransformer.training.loop import Metrics

log = logging.getLogger(__name__)

PARENT_TAG = "continued_from_weights"


class Pretraining:
    """Training needs only the work directory. Registering is a step of its own."""

    def __init__(
        self, pipeline: Pipeline, table: Table, vocabulary: Vocabulary, parent: Backbone | None
    ) -> None:
        self.table, self.vocabulary, self.parent = table, vocabulary, parent
        origin = {"continued_from": parent.source, PARENT_TAG: parent.digest} if parent else {}
        columns = vocabulary.for_pretraining().specs(pipeline.model)
        self.pipeline = pipeline = self._with_attention(pipeline, columns)
        self.model = PretrainingModel(columns, pipeline.model, pipeline.pretrain, pipeline.seed)
        self.inputs = self._inputs(origin)
        self.lineage = origin | {
            INPUTS_TAG: self.inputs,
            "data": table.source,
            "data_fingerprint": table.fingerprint,
            "data_rows": str(table.rows),
            "vocabulary": vocabulary.digest,
            "seed": str(pipeline.seed),
        }
        self.lineage |= identity.snapshot_of(table)
        compute = {f"compute.{key}": value for key, value in pipeline.compute}
        self.params = identity.pretraining_settings(pipeline) | self.lineage | compute
        self.checkpoints = CheckpointManager(pipeline.path("checkpoints", self.inputs), self.inputs)
        self.shuffle = Shuffle.of(
            pipeline.workdir, self.inputs, table, vocabulary, pipeline.seed, pipeline.pretrain
        )

    def _with_attention(self, pipeline: Pipeline, columns: list[ColumnSpec]) -> Pipeline:
        """Settle `auto`. A wide table's run that began with full attention, as in 0.1, keeps it."""
        if pipeline.model.attention != "auto":
            return pipeline
        kept = self.parent.encoders.settings.attention if self.parent else "full"
        same = pipeline.model_copy(update={"model": replace(pipeline.model, attention=kept)})
        if self.parent or self._has_checkpoints(same, {}):
            return same
        tokens = len(token_positions(columns, pipeline.model))
        return pipeline.model_copy(update={"model": pipeline.model.for_tokens(tokens)})

    def _inputs(self, lineage: Mapping[str, str]) -> str:
        return identity.pretraining_inputs(
            self.pipeline, self.table, self.vocabulary.digest, lineage.get(PARENT_TAG)
        )

    def _has_checkpoints(self, pipeline: Pipeline, lineage: Mapping[str, str]) -> bool:
        given = pipeline, self.table, self.vocabulary.digest, lineage.get(PARENT_TAG)
        names = {identity.pretraining_inputs(*given), identity.pretraining_inputs_in_0_2(*given)}
        return any(fs.names_in(pipeline.path("checkpoints", name)) for name in names)

    @property
    def has_begun(self) -> bool:
        """Say whether it has a checkpoint, or is the run whose result it would continue from."""
        earlier = [self.parent.lineage] if self.parent else []
        return any(self._has_checkpoints(self.pipeline, each) for each in [self.lineage, *earlier])

    def checkpoint_to_resume(self) -> Checkpoint | None:
        """That of a run which release 0.1 or 0.2 left unfinished becomes this run's own."""
        if checkpoint := self.checkpoints.latest():
            return checkpoint
        inputs = identity.pretraining_inputs_in_0_2(
            self.pipeline, self.table, self.vocabulary.digest, self.lineage.get(PARENT_TAG)
        )
        earlier = CheckpointManager(self.pipeline.path("checkpoints", inputs), inputs)
        if inputs == self.inputs or not (checkpoint := earlier.latest()):
            return None
        if checkpoint.step == self.pipeline.pretrain.steps:
            log.info(
                "An earlier release finished this pretraining on runs of neighbouring rows. It is "
                "redone on rows from the whole table, and the earlier backbone stays usable."
            )
            return None
        log.info(
            "An earlier release took the first %d steps on runs of neighbouring rows. The rest "
            "take rows from the whole table. Another seed starts over.",
            checkpoint.step,
        )
        self.checkpoints.save(checkpoint := replace(checkpoint, inputs=self.inputs))
        return checkpoint

    def registered(self, experiment: Experiment) -> Version | None:
        """Return the latest version, if it is this stage's result."""
        name = self.pipeline.backbone_name
        version = experiment.registered(name, self.inputs)
        # After a run that continues from `latest`, that URI means the run's own result.
        if not version and self.parent and PARENT_TAG in self.parent.lineage:
            version = experiment.registered(name, self._inputs(self.parent.lineage))
            if version and version.uri != self.parent.source:
                return None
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
        from tabtransformer.stages.pretrain.on_ray.trainer import TrainingDriver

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
            console.progress("Pretraining", settings.steps, start) as show,
        ):

            def on_step(step: int, metrics: Metrics) -> None:
                show(step)
                if metrics:
                    log.info("  %s", _describe(pipeline, step, metrics))
                    if step < settings.steps:  # the last step's are logged with the backbone
                        send(step, metrics)

            TrainingDriver(
                pipeline,
                ray.resources(),
                self.shuffle,
                weights,
                self.checkpoints,
                on_step,
                start,
            ).run()

    def register(self, experiment: Experiment, lock: HeldLock) -> Version:
        checkpoint = self.checkpoints.load(self.pipeline.pretrain.steps)
        self.model.load_state_dict(checkpoint.under("model/"))
        held_out = self.shuffle.held_out()
        record: PretrainingRecord = {
            "curves": {
                key: [(step, metrics[key]) for step, metrics in checkpoint.history.items()]
                for key in checkpoint.metrics
                if key.endswith("_loss")
            },
            "predictability": predictability(
                self.model, self.vocabulary.for_pretraining(), held_out
            ),
        }
        backbone = Backbone(
            self.vocabulary,
            self.model.encoders,
            self.pipeline.recipe,
            self.lineage,
            pretraining=record,
            objectives=self.model.objectives.state_dict(),
        ).with_vocabulary(self.vocabulary)
        with experiment.run("pretrain", self.inputs, self.params) as run:
            version = run.register(self.pipeline.backbone_name, backbone, checkpoint.history, lock)
        log.info("Registered %s.", version.uri)
        self.shuffle.delete()
        return version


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
