"""The Ray that a pipeline runs on: this process's own, the one at RAY_ADDRESS, or a private one."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import urlsplit

import psutil

from tabtransformer.cluster import process, ray_internals
from tabtransformer.cluster.process import local_cores
from tabtransformer.cluster.workers import WorkerResources, local_resources
from tabtransformer.errors import UserError
from tabtransformer.settings import ComputeSettings
from tabtransformer.storage import fs

ENVIRONMENT = {
    # Otherwise Ray finds its address by opening a socket toward a public resolver.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_raylet_start_wait_time_s": "180",  # a busy laptop or a cold disk can need over Ray's 30
}
# Ray's idle processes share the workers' cores. With no dashboard, nobody reads what they gather.
LEAN = {
    "RAY_prestart_worker_first_driver": "0",  # they would lack the variables that tasks ask for
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_niceness": "0",  # or training yields to them, and to every other program
}
ALONE = {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}  # one process less; no node is drained
LOOPBACK = "lo" if psutil.LINUX else "lo0"
EMBEDDED_LABEL = "tabtransformer-embedded"

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {key: os.environ.get(key) for key in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for key, value in before.items():
            if value is None:
                del os.environ[key]
            else:
                os.environ[key] = value


@contextmanager
def embedded_ray(cpus: int, gpus: int = 0) -> Iterator[None]:
    """Run Ray for the length of the block, with this many logical CPUs."""
    # Ray reads its token once per process, so the token outlives the block.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    worker_environment = {"HOME": str(Path.home()), "GLOO_SOCKET_IFNAME": LOOPBACK}
    if gpus:
        worker_environment["NCCL_SOCKET_IFNAME"] = LOOPBACK
    earlier = set(psutil.Process().children())
    with (
        environment(ENVIRONMENT | LEAN | ALONE),
        tempfile.TemporaryDirectory(prefix="tt-home-") as home,
    ):
        import ray

        ray_internals.stay_on_loopback()
        # Ray probes cloud metadata addresses unless its HOME has this file. Workers get the real
        # HOME back, where users' credentials are.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        try:
            with environment({"HOME": home}), _children_deaf_to_sigterm(), _naming_a_failed_start():
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    labels={EMBEDDED_LABEL: "true"},
                    include_dashboard=False,
                    runtime_env={"env_vars": worker_environment},
                )
            yield
        finally:
            with process.handling(signal.SIGINT, signal.SIG_IGN):
                started = _descendants(earlier)
                try:
                    ray_internals.shut_down_without_waiting()
                finally:
                    _end(started | _descendants(earlier))


@contextmanager
def _naming_a_failed_start() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray raises a bare Exception when a node is slow to start
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Ray did not start: {cause}\nIf the machine is busy, or short of memory or of disk in "
            f"{tempfile.gettempdir()}, free some and run the command again."
        ) from error


def _descendants(earlier: set[psutil.Process]) -> set[psutil.Process]:
    found = set(psutil.Process().children()) - earlier
    for child in list(found):
        with suppress(psutil.NoSuchProcess):
            found.update(child.children(recursive=True))
    return found


def _end(processes: set[psutil.Process]) -> None:
    """Kill what outlived the shutdown. Workers notice only seconds later that Ray has gone."""
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    deadline = time.monotonic() + 3
    for each in processes:
        with suppress(psutil.NoSuchProcess):  # an orphan stays a zombie until init gets to it
            while each.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
    psutil.wait_procs(processes, timeout=0)


@contextmanager
def _children_deaf_to_sigterm() -> Iterator[None]:
    """`timeout`, systemd and Slurm signal every process, but a checkpoint needs Ray to live on."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


log = logging.getLogger(__name__)


def join_quietly() -> None:
    """Join the cluster of the job that this process is, with none of Ray's output in its log."""
    import ray

    with process.diverted(os.devnull):
        ray.init()


class RaySession(ExitStack):
    """Starts Ray only when a stage has work for it. Ray's own output goes to a log file."""

    def __init__(self, workdir: str, compute: ComputeSettings) -> None:
        super().__init__()
        self.compute = compute
        self._resources: WorkerResources | None = None
        # An object on S3 cannot be appended to, so there each run has a log of its own.
        stamp = time.strftime("-%Y%m%d-%H%M%S", time.gmtime())
        name = f"ray{stamp}.log" if fs.is_remote(workdir) else "ray.log"
        self.log_path = f"{workdir.rstrip('/')}/logs/{name}"
        self._address = os.environ.get("RAY_ADDRESS") or "local"
        self._joined = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self._embedded = self._address == "local" and not self._joined
        self._started = False

    def __enter__(self) -> Self:
        return self

    def resources(self) -> WorkerResources:
        """Return the workers' resources, or refuse. Call it only once they are sure to be needed.

        For a private Ray this starts nothing. An autoscaler may start nodes.
        """
        if self._resources is None and self._embedded:
            self._resources = local_resources(self.compute)
        elif self._resources is None:
            self.start()
            from tabtransformer.cluster import capacity

            if self.compute.gpu:
                capacity.check_gpu_nodes()
            self._resources = capacity.cluster_resources(self.compute)
        return self._resources

    def start(self) -> None:
        if self._started:
            return
        self.enter_context(process.diverted(self._local_log()))
        # Ray installs a handler of its own, which this takes back afterwards.
        with process.handling(signal.SIGTERM, process.terminate):
            if self._embedded:
                log.info("Starting Ray on this machine. Its log: %s", self.log_path)
                resources = self.resources()
                gpus = resources.workers if resources.gpu else 0
                self.enter_context(embedded_ray(local_cores(), gpus))
            elif not self._joined:
                self._join()
        self._started = True

    def map(
        self, work: Callable[[Item], Result], items: Sequence[Item], gpu: bool = False
    ) -> Iterator[Result]:
        """Like the built-in `map`, but each item is a task on Ray, which starts now if need be.

        With `gpu`, each task takes a GPU. A UserError in a task is raised here as it was.
        """
        if not items:
            return iter(())
        self.start()
        from tabtransformer.cluster.tasks import map_tasks

        return map_tasks(work, items, gpu)

    def _local_log(self) -> str:
        """Return the file to write. A log that belongs on S3 goes there when the session ends."""
        if not fs.is_remote(self.log_path):
            return self.log_path
        local = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tt-log-")), "ray.log")

        @self.callback
        def upload() -> None:
            with suppress(OSError):
                fs.write(self.log_path, local.read_bytes())

        return str(local)

    def _join(self) -> None:
        address = self._address
        log.info("Joining Ray at %s. Its log: %s", address, self.log_path)
        if "://" in address:
            raise UserError(
                f"RAY_ADDRESS is {address}, which takes jobs: use `tabtransformer submit`. To run "
                "on a node of the cluster itself, set it to the head's HOST:PORT or to `auto`."
            )
        import ray

        try:
            if address != "auto":  # Ray itself would retry for many minutes
                parts = urlsplit(f"//{address}")
                socket.create_connection((parts.hostname, parts.port or 0), timeout=10).close()
            ray.init(address)
        except (OSError, ValueError, ray.exceptions.RayError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"Cannot join Ray at RAY_ADDRESS={address}: {cause}") from error
        self.callback(ray.shutdown)
