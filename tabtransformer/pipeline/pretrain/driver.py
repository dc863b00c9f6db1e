"""Pretraining on Ray Train, from the newest checkpoint to the last step, through failures.

torch's TCP rendezvous listens on every interface with no authentication, and asks the DNS server
for its peers' names, even on loopback. So CPU workers meet in Ray's own key-value store. NCCL keeps
using its store from native threads, and gets torch's: a file on one machine, else TCP.
"""

import logging
import os
import signal
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from typing import Any

import psutil
import ray
import ray.train
import torch.distributed as dist
from ray.exceptions import RayError
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch import Tensor

from tabtransformer.backbone.loop import Metrics
from tabtransformer.cluster import capacity, process, ray_internals
from tabtransformer.cluster.capacity import is_embedded
from tabtransformer.cluster.tasks import root_cause, stream, unwrapped
from tabtransformer.cluster.workers import WorkerResources
from tabtransformer.errors import OutageError, UserError
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.pretrain.files import CheckpointManager
from tabtransformer.pipeline.pretrain.shuffle import Shuffle
from tabtransformer.pipeline.pretrain.worker import ProgressActor, TrainingWorker, prepare
from tabtransformer.storage import fs

MEETING_SECONDS = 300


class _RayStore(dist.Store):
    """As much of a store as Gloo uses."""

    def __init__(self, meeting: str) -> None:
        super().__init__()
        self._namespace = f"tabtransformer-{meeting}"

    def set(self, key: str, value: str | bytes) -> None:
        ray_internals.kv_put(self._namespace, key, value)

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + MEETING_SECONDS
        while (value := ray_internals.kv_get(self._namespace, key)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError("A worker did not join the others.")
            time.sleep(0.02)
        return value

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


_stores: list[dist.Store] = []  # torch keeps only the native half of a store alive


def bind_gloo_to(address: str) -> None:
    """Gloo would bind what the host's name resolves to: 127.0.1.1, on Debian and Ubuntu."""
    for name, held in psutil.net_if_addrs().items():
        if address in (each.address.partition("%")[0] for each in held):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _join(meeting: str, file: str | None) -> None:
    context = ray.train.get_context()
    rank, workers = context.get_world_rank(), context.get_world_size()
    _stores.append(dist.FileStore(f"{file}-{meeting}", workers) if file else _RayStore(meeting))
    if not file:
        bind_gloo_to(ray.util.get_node_ip_address())
    backend = "nccl" if file else "gloo"
    dist.init_process_group(backend, store=_stores[-1], rank=rank, world_size=workers)


def torch_config(gpu: bool, scratch: str, prepare: Callable[[], None]) -> TorchConfig:
    """`prepare` runs first, in each worker's main thread."""
    if not gpu:
        return ray_internals.torch_config("gloo", prepare, lambda meeting: _join(meeting, None))
    if is_embedded():
        file = os.path.join(scratch, "rendezvous")
        return ray_internals.torch_config("nccl", prepare, lambda meeting: _join(meeting, file))
    return ray_internals.torch_config("nccl", prepare, join=None)


log = logging.getLogger(__name__)

PATIENT_SECONDS = 120

OnStep = Callable[[int, Metrics], None]


class TrainingMonitor:
    """A stop, with a checkpoint, follows SIGTERM here, or the drain of a node that is in use."""

    def __init__(self, progress: Any, resources: WorkerResources, on_step: OnStep) -> None:
        self._progress, self._resources, self._on_step = progress, resources, on_step
        self._ended = threading.Event()
        self._training = False
        self.stop_wanted = self.is_drained = False

    @contextmanager
    def running(self) -> Iterator[None]:
        with process.handling(signal.SIGTERM, self._on_sigterm), ThreadPoolExecutor(1) as pool:
            polling = pool.submit(self._poll)
            try:
                yield
            finally:
                self._ended.set()
        polling.result()

    def _on_sigterm(self, *_: Any) -> None:
        """Before the first step there is nothing to save. A second SIGTERM does not wait."""
        if self.stop_wanted or not self._training:
            raise process.Terminated
        self.stop_wanted = True

    def _poll(self) -> None:
        last_round, patience_ends = False, time.monotonic() + PATIENT_SECONDS
        while not last_round:
            last_round = self._ended.wait(0.25)
            stop = self.stop_wanted or self.is_drained
            nodes, reports = ray.get(self._progress.collect.remote(stop))
            self.is_drained |= bool(ray_internals.draining_nodes() & set(nodes))
            if reports and not self._training:
                self._training = True
                log.info("  %d worker(s) on %d node(s)", self._resources.workers, len(set(nodes)))
            if not nodes and time.monotonic() > patience_ends:
                log.info("  still waiting for Ray to give %s", self._resources)
                patience_ends += 5 * PATIENT_SECONDS
            for step, metrics in reports:
                self._on_step(step, metrics)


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
                    raise process.Terminated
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
