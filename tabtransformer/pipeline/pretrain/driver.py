"""Training from the newest checkpoint to the last step, with new workers after each failure.

Restarts are made here, because Ray Train would resume by rules of its own. Workers import this
module, so it must not load MLflow.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from torch import Tensor

from tabtransformer.backbone import distributed
from tabtransformer.backbone.checkpoint import Checkpoint, History
from tabtransformer.backbone.learner import Learner
from tabtransformer.backbone.loop import Metrics, pretrain
from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.backbone.runtime import lending_threads
from tabtransformer.cluster import process
from tabtransformer.cluster.session import RaySession
from tabtransformer.cluster.tasks import root_cause, unwrapped
from tabtransformer.cluster.training import RAY_FAILURES, OnStep, Worker, WorkerGroup
from tabtransformer.errors import OutageError, TemporaryError
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.pretrain.checkpoints import CheckpointManager
from tabtransformer.pipeline.pretrain.shuffle import Shuffle
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

OUTAGE_SECONDS = 900  # how long a run waits for its work directory
_MAY_PASS = (*RAY_FAILURES, OutageError, OSError)


@dataclass
class TrainingDriver:
    """The process that starts the workers of one pretraining, and starts them again."""

    pipeline: Pipeline
    shuffle: Shuffle
    first_weights: dict[str, Tensor]  # those that step 0 takes from an earlier backbone
    checkpoints: CheckpointManager
    step: int  # of the newest checkpoint, or 0

    def run(self, ray: RaySession, on_step: OnStep) -> None:
        """Return once the last step's checkpoint is written."""
        resources, logs, restarts = ray.resources(), self.pipeline.path("logs", "ray-train"), 0
        while True:
            before = self.step
            try:
                with unwrapped():
                    cause = self._attempt(ray, WorkerGroup(resources, logs, on_step))
            except _MAY_PASS as error:
                cause = root_cause(error)
                log.debug("The attempt failed.", exc_info=True)
            self._outlast_outage()
            if self.step == self.pipeline.pretrain.steps:
                return
            restarts = 1 if self.step > before else restarts + 1
            if restarts > self.pipeline.compute.max_restarts:
                raise TemporaryError(
                    f"Pretraining failed, with compute.max_restarts used up: {cause}\nRun the "
                    f"command again to resume after step {self.step}. Ray's log has the details."
                )
            log.warning("%s\nRestarting the workers, resuming after step %d.", cause, self.step)

    def _attempt(self, ray: RaySession, group: WorkerGroup) -> str:
        """Run the workers once. Returns why they ended, in case that was before the last step."""
        group.wait_for_nodes()
        self.shuffle.write(on_ray=ray.map)
        try:
            group.run(self.work())
        finally:
            if group.stop_wanted:
                self._find_step()
                log.info("Stopped. A rerun resumes after step %d.", self.step)
                raise process.Terminated
        if group.is_drained:
            return "A node is being drained."
        return "A worker got SIGTERM, or cannot see the work directory."

    def work(self) -> Callable[[Worker], None]:
        """Return the function that each worker runs. It takes only these variables along."""
        pipeline, checkpoints, start = self.pipeline, self.checkpoints, self.step
        columns, weights = self.shuffle.vocabulary.specs(pipeline.model), self.first_weights
        rows, held_out = self.shuffle.rows, self.shuffle.held_out()

        def work(worker: Worker) -> None:
            model = PretrainingModel(columns, pipeline.model, pipeline.pretrain, pipeline.seed)
            model.load_state_dict(model.state_dict() | weights)
            how = worker.device, pipeline.compute.precision, pipeline.compute.gpu_options
            learner = Learner(model, pipeline.pretrain, pipeline.seed, *how)
            history: History = {}
            if start:
                checkpoint = checkpoints.load(start)
                checkpoint.restore(learner)
                history = checkpoint.history

            def on_step(step: int, metrics: Metrics) -> None:
                if metrics:
                    history[step] = metrics
                    worker.report(step, metrics)

            def on_checkpoint(metrics: Metrics) -> None:
                if distributed.rank() == 0:
                    so_far = history | {learner.steps_done: metrics}
                    checkpoints.save(Checkpoint.of(learner, checkpoints.inputs, so_far))

            def wants_to_stop() -> bool:
                return worker.report(learner.steps_done, {})

            chunks = rows.batches(start, slice(learner.share.start, learner.share.stop))
            with lending_threads():
                pretrain(learner, chunks, held_out, on_step, on_checkpoint, wants_to_stop)

        return work

    def _find_step(self) -> None:
        if checkpoint := self.checkpoints.latest():
            self.step = checkpoint.step

    def _outlast_outage(self) -> None:
        """Find the newest checkpoint, waiting for a work directory on S3 that does not answer."""
        deadline = time.monotonic() + OUTAGE_SECONDS
        for turn in count():
            try:
                return self._find_step()
            except (OSError, OutageError) as error:
                if not fs.is_remote(self.pipeline.workdir) or time.monotonic() > deadline:
                    raise
                if not turn:
                    message = "%s does not answer: %s\nWaiting up to %d minutes for it."
                    log.warning(message, self.pipeline.workdir, error, OUTAGE_SECONDS // 60)
                time.sleep(2)
