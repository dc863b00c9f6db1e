"""Pretraining on Ray Train, from the newest checkpoint to the last step, through failures."""

import logging
import tempfile
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count

import ray
from ray.exceptions import RayError
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch import Tensor

from tabtransformer.cluster import capacity, ray_internals
from tabtransformer.cluster.failures import root_cause, unwrapped
from tabtransformer.cluster.ray_data_tasks import stream
from tabtransformer.cluster.rendezvous import torch_config
from tabtransformer.cluster.worker_resources import WorkerResources
from tabtransformer.config.schema import Pipeline
from tabtransformer.errors import OutageError, UserError
from tabtransformer.process import signals
from tabtransformer.stages.pretrain.checkpoints import CheckpointManager
from tabtransformer.stages.pretrain.on_ray.monitor import OnStep, TrainingMonitor
from tabtransformer.stages.pretrain.on_ray.progress_actor import ProgressActor
from tabtransformer.stages.pretrain.on_ray.worker import TrainingWorker, prepare
from tabtransformer.stages.pretrain.shuffle import Shuffle
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

# Otherwise glibc returns a step's activations to the kernel, and the next step faults them back in.
WORKER_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}
OUTAGE_SECONDS = 900  # how long a run waits for its work directory
_MAY_PASS = (TrainingFailedError, RayError, OutageError, OSError)


@dataclass
class TrainingDriver:
    """Restarts are made here and not by Ray Train, whose rules for resuming are its own."""

    pipeline: Pipeline
    resources: WorkerResources
    shuffle: Shuffle
    first_weights: dict[str, Tensor]
    checkpoints: CheckpointManager
    on_step: OnStep
    step: int  # of the newest checkpoint

    def run(self) -> None:
        """Return once the last step's checkpoint is written."""
        restarts = 0
        while True:
            before = self.step
            try:
                with unwrapped():
                    cause = self._attempt()
            except _MAY_PASS as error:
                cause = root_cause(error)
                log.debug("The attempt failed.", exc_info=True)
            self._outlast_outage()
            if self.step == self.pipeline.pretrain.steps:
                return
            restarts = 1 if self.step > before else restarts + 1
            if restarts > self.pipeline.compute.max_restarts:
                raise UserError(
                    f"Pretraining failed, with compute.max_restarts used up: {cause}\nRun the "
                    f"command again to resume after step {self.step}. Ray's log has the details."
                )
            log.warning("%s\nRestarting the workers, resuming after step %d.", cause, self.step)

    def _find_step(self) -> None:
        if checkpoint := self.checkpoints.latest():
            self.step = checkpoint.step

    def _outlast_outage(self) -> None:
        """Find the newest checkpoint, once its store answers."""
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

    def _wait_for_nodes(self) -> None:
        """An autoscaler adds nodes only once workers ask for them."""
        if not self.resources.fit(capacity.live_nodes()) and not capacity.autoscales():
            log.warning(
                "%s Waiting for room for %s. To go on with fewer, stop this run and start it "
                "again with a lower compute.workers.",
                capacity.describe(capacity.live_nodes()),
                self.resources,
            )
            while not self.resources.fit(capacity.live_nodes()):
                time.sleep(2)

    def _attempt(self) -> str:
        """Return why the workers ended, in case that was before the last step."""
        self._wait_for_nodes()
        self.shuffle.write(on_ray=stream)
        with ExitStack() as held:
            here = NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=True
            )
            progress = ProgressActor.options(scheduling_strategy=here).remote()  # type: ignore[attr-defined]
            held.callback(ray.kill, progress)
            worker = TrainingWorker(
                self.pipeline,
                self.shuffle.vocabulary.specs(self.pipeline.model),
                self.shuffle.rows,
                self.shuffle.held_out(),
                self.first_weights,
                self.checkpoints,
                self.step,
                self.resources.cpus_per_worker,
                progress,
            )
            scratch = held.enter_context(tempfile.TemporaryDirectory(prefix="tt-train-"))
            trainer = self._trainer(worker, scratch)
            monitor = TrainingMonitor(progress, self.resources, self.on_step)
            try:
                with monitor.running():
                    trainer.fit()
            finally:
                if monitor.stop_wanted:
                    self._find_step()
                    log.info("Stopped. A rerun resumes after step %d.", self.step)
                    raise signals.Terminated
        if monitor.is_drained:
            return "A node is being drained."
        return "A worker got SIGTERM, or cannot see the work directory."

    def _trainer(self, worker: TrainingWorker, scratch: str) -> TorchTrainer:
        filesystem, folder = fs.locate(self.pipeline.path("logs", "ray-train"))
        gpu = self.resources.gpu
        trainer = TorchTrainer(
            worker.run,
            torch_config=torch_config(gpu, scratch, lambda: prepare(gpu)),
            scaling_config=ScalingConfig(
                num_workers=self.resources.workers,
                use_gpu=self.resources.gpu,
                resources_per_worker={"CPU": self.resources.cpus_per_worker},
                # GPUs are held back by the links between them, and CPUs by their node's memory.
                placement_strategy="PACK" if self.resources.gpu else "SPREAD",
            ),
            # A new name each time: under an old one Ray would resume by rules of its own.
            run_config=RunConfig(  # type: ignore[call-arg]  # mypy sees Train V1's class
                name=uuid.uuid4().hex[:12],
                failure_config=FailureConfig(max_failures=0, max_preemption_failures=0),  # type: ignore[call-arg]
                storage_path=folder,
                storage_filesystem=filesystem,
                worker_runtime_env={"env_vars": WORKER_ENVIRONMENT},
            ),
        )
        ray_internals.leave_ctrl_c_alone(trainer)
        return trainer
