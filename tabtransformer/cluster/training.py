"""Running a function on a group of Ray Train workers, which report steps and can be stopped.

Workers report to an actor, because `ray.train.report` would hold up every worker until the
controller's next poll, and carries no answer back.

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
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import psutil
import ray.train.torch
import torch
import torch.distributed as dist
from ray.exceptions import RayError
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tabtransformer.backbone import distributed
from tabtransformer.backbone.devices import check_gpu
from tabtransformer.cluster import capacity, process, ray_internals
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

RAY_FAILURES = (TrainingFailedError, RayError)
MEETING_SECONDS = 300
PATIENT_SECONDS = 120  # before the log says that the workers have not started
# Otherwise glibc returns a step's activations to the kernel, and the next step faults them back in.
WORKER_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}

OnStep = Callable[[int, dict[str, float]], None]  # takes a step, and its metrics if it has any

_terminated = threading.Event()  # set in a worker that got SIGTERM
_stores: list[dist.Store] = []  # torch keeps only the native half of a store alive


class WorkerGroup:
    """One start of the workers, as the driver sees it.

    It asks them to stop after SIGTERM to the driver, or when one of their nodes is drained.
    """

    def __init__(self, resources: capacity.WorkerResources, logs: str, on_step: OnStep) -> None:
        self._resources, self._logs, self._on_step = resources, logs, on_step
        self._is_training = self.stop_wanted = self.is_drained = False

    def wait_for_nodes(self) -> None:
        """Wait until the cluster has room. An autoscaler adds nodes only once workers ask."""
        if self._resources.fit(capacity.live_nodes()) or capacity.autoscales():
            return
        log.warning(
            "%s Waiting for room for %s. To go on with fewer, stop this run and start it "
            "again with a lower compute.workers.",
            capacity.describe(),
            self._resources,
        )
        while not self._resources.fit(capacity.live_nodes()):
            time.sleep(2)

    def run(self, work: Callable[["Worker"], None]) -> None:
        """Call `work` on every worker, and return when all have ended."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        with ExitStack() as held:
            mailbox = _Mailbox.options(scheduling_strategy=here).remote()  # type: ignore[attr-defined]
            held.callback(ray.kill, mailbox)
            if capacity.is_embedded():
                held.callback(ray_internals.release_workers)
            scratch = held.enter_context(tempfile.TemporaryDirectory(prefix="tt-train-"))
            resources = self._resources
            trainer = self._trainer(lambda: Worker(mailbox, resources).run(work), scratch)
            held.enter_context(process.handling(signal.SIGTERM, self._on_sigterm))
            ended = threading.Event()
            polling = held.enter_context(ThreadPoolExecutor(1)).submit(self._poll, mailbox, ended)
            held.callback(ended.set)
            trainer.fit()
        polling.result()

    def _trainer(self, run: Callable[[], None], scratch: str) -> ray.train.torch.TorchTrainer:
        filesystem, folder = fs.locate(self._logs)
        gpu = self._resources.gpu
        file = os.path.join(scratch, "rendezvous") if gpu else None
        join = None if gpu and not capacity.is_embedded() else lambda name: _join(file, name)
        backend = "nccl" if gpu else "gloo"
        trainer = ray.train.torch.TorchTrainer(
            run,
            torch_config=ray_internals.torch_config(backend, lambda: _prepare(gpu), join),
            scaling_config=ScalingConfig(
                num_workers=self._resources.workers,
                use_gpu=gpu,
                resources_per_worker={"CPU": self._resources.cpus_per_worker},
                # GPUs are held back by the links between them, and CPUs by their node's memory.
                placement_strategy="PACK" if gpu else "SPREAD",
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
        ray_internals.spare_actors(trainer, capacity.is_embedded())
        return trainer

    def _on_sigterm(self, *_: Any) -> None:
        # Before the first step there is nothing to save. A second SIGTERM does not wait.
        if self.stop_wanted or not self._is_training:
            raise process.Terminated
        self.stop_wanted = True

    def _poll(self, mailbox: Any, ended: threading.Event) -> None:
        last_round, patience_ends = False, time.monotonic() + PATIENT_SECONDS
        while not last_round:
            last_round = ended.wait(0.25)
            nodes, reports = ray.get(mailbox.collect.remote(self.stop_wanted or self.is_drained))
            self.is_drained |= bool(ray_internals.draining_nodes() & nodes)
            if reports and not self._is_training:
                self._is_training = True
                log.info("  %d worker(s) on %d node(s)", self._resources.workers, len(nodes))
            if not nodes and time.monotonic() > patience_ends:
                log.info("  still waiting for Ray to give %s", self._resources)
                patience_ends += 5 * PATIENT_SECONDS
            for step, metrics in reports:
                self._on_step(step, metrics)


class Worker:
    """One worker of a group, as its own process sees it: its device, and its line to the driver."""

    def __init__(self, mailbox: Any, resources: capacity.WorkerResources) -> None:
        self._mailbox = mailbox
        self._answers: list[Any] = []
        self.device = ray.train.torch.get_device() if resources.gpu else torch.device("cpu")
        torch.set_num_threads(resources.cpus_per_worker)

    def run(self, work: Callable[["Worker"], None]) -> None:
        self._mailbox.add_node.remote(ray.get_runtime_context().get_node_id())
        work(self)
        ray.get(self._answers)

    def report(self, step: int, metrics: dict[str, float]) -> bool:
        """Tell the driver of a step, and return whether training is to stop.

        The answer is to the report before this one, so that no step waits for it.
        """
        if distributed.rank() == 0:
            self._answers.append(self._mailbox.report.remote(step, metrics))
        return (len(self._answers) > 1 and ray.get(self._answers.pop(0))) or _terminated.is_set()


@ray.remote(num_cpus=0)
class _Mailbox:
    """The actor between the workers and the driver.

    Ray sends its code by value. It names nothing of this module, so it starts without torch.
    """

    def __init__(self) -> None:
        self._reports: list[tuple[int, dict[str, float]]] = []
        self._nodes: set[str] = set()
        self._stop = False

    def add_node(self, node: str) -> None:
        self._nodes.add(node)

    def report(self, step: int, metrics: dict[str, float]) -> bool:
        self._reports.append((step, metrics))
        return self._stop

    def collect(self, stop: bool) -> tuple[set[str], list[tuple[int, dict[str, float]]]]:
        """Return the nodes on which workers have started, and the reports since the last call."""
        self._stop = stop
        reports, self._reports = self._reports, []
        return self._nodes, reports


# Starting a worker, in its main thread


def _prepare(gpu: bool) -> None:
    """Make SIGTERM to this worker ask all of them for a checkpoint, instead of ending it."""
    signal.signal(signal.SIGTERM, lambda *_: _terminated.set())
    if gpu:  # an autoscaler's node may not have existed at the first check
        check_gpu(torch.device("cuda", ray.train.torch.get_device().index or 0))


def _join(file: str | None, meeting: str) -> None:
    """Set up torch's process group: NCCL's through a file if one is given, or else Gloo's."""
    context = ray.train.get_context()
    rank, workers = context.get_world_rank(), context.get_world_size()
    _stores.append(dist.FileStore(f"{file}-{meeting}", workers) if file else _RayStore(meeting))
    if not file:
        bind_gloo_to(ray.util.get_node_ip_address())
    backend = "nccl" if file else "gloo"
    dist.init_process_group(backend, store=_stores[-1], rank=rank, world_size=workers)


def bind_gloo_to(address: str) -> None:
    """Make Gloo listen on this address. It would take the host name's: 127.0.1.1, on Debian."""
    for name, held in psutil.net_if_addrs().items():
        if address in (each.address.partition("%")[0] for each in held):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


class _RayStore(dist.Store):
    """The part of torch's `Store` that Gloo uses, kept in Ray's key-value store."""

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
