"""The Ray that a command runs on: one that is already joined, RAY_ADDRESS, or a private one."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import psutil

from tabtransformer.cluster import capacity, process, ray_internals
from tabtransformer.errors import TemporaryError, UserError
from tabtransformer.settings import ComputeSettings
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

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
ALONE = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one process less; no node is drained
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # Ray notices the end only at such a check
}
LOOPBACK = "lo" if psutil.LINUX else "lo0"

Item = TypeVar("Item")
Result = TypeVar("Result")


class RaySession(ExitStack):
    """A command's use of Ray, which is imported and started only when there is work for it.

    Ray's own output goes to a log file in the work directory.
    """

    def __init__(self, workdir: str, compute: ComputeSettings | None = None) -> None:
        super().__init__()
        self._compute = compute or ComputeSettings()
        self._resources: capacity.WorkerResources | None = None
        # An object on S3 cannot be appended to, so there each run has a log of its own.
        stamp = time.strftime("-%Y%m%d-%H%M%S", time.gmtime()) if fs.is_remote(workdir) else ""
        self._log_path = f"{workdir.rstrip('/')}/logs/ray{stamp}.log"
        self._address = os.environ.get("RAY_ADDRESS") or "local"
        self._joined = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self._embedded = self._address == "local" and not self._joined
        self._started = False

    def __enter__(self) -> Self:
        return self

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

    def has_gpus(self) -> bool:
        """Start Ray, and say whether any of its nodes has a GPU."""
        self.start()
        return any(node.get("GPU") for node in capacity.live_nodes().values())

    def resources(self) -> capacity.WorkerResources:
        """Return the pretraining workers' resources, or refuse if Ray cannot give them.

        Call it only once they are sure to be needed, because an autoscaler may start nodes.
        """
        if self._resources is None and self._embedded:
            self._resources = capacity.local_resources(self._compute)
        elif self._resources is None:
            self.start()
            self._resources = capacity.cluster_resources(self._compute)
        return self._resources

    def start(self) -> None:
        """Start or join Ray, unless that is done. It lasts until the session ends."""
        if self._started:
            return
        self.enter_context(process.diverted(self._local_log()))
        # Ray installs a handler of its own, which this takes back afterwards.
        with process.handling(signal.SIGTERM, process.terminate):
            if self._embedded:
                log.info("Starting Ray on this machine. Its log: %s", self._log_path)
                resources = self.resources()
                gpus = resources.workers if resources.gpu else 0
                self.enter_context(embedded_ray(process.local_cores(), gpus))
            elif not self._joined:
                self._join()
        self._started = True

    def _local_log(self) -> str:
        """Return the file to write. A log that belongs on S3 goes there when the session ends."""
        if not fs.is_remote(self._log_path):
            return self._log_path
        local = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tt-log-")), "ray.log")

        @self.callback
        def upload() -> None:
            with suppress(OSError):
                fs.write(self._log_path, local.read_bytes())

        return str(local)

    def _join(self) -> None:
        address = self._address
        log.info("Joining Ray at %s. Its log: %s", address, self._log_path)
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


def join_quietly() -> None:
    """Join the cluster that runs this job, with none of Ray's output in the job's log."""
    import ray

    with process.diverted(os.devnull):
        ray.init()


@contextmanager
def embedded_ray(cpus: int, gpus: int = 0) -> Iterator[None]:
    """Run a private Ray on loopback for the length of the block, and leave no process behind."""
    # Ray reads its token once per process, so the token outlives the block.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    of_workers = {"HOME": str(Path.home()), "GLOO_SOCKET_IFNAME": LOOPBACK}
    if gpus:
        of_workers["NCCL_SOCKET_IFNAME"] = LOOPBACK
    earlier = set(psutil.Process().children())
    with (
        process.environment(ENVIRONMENT | LEAN | ALONE),
        tempfile.TemporaryDirectory(prefix="tt-home-") as home,
    ):
        ray_internals.stay_on_loopback()
        # Ray probes cloud metadata addresses unless its HOME has this file. Workers get the real
        # HOME back, where users' credentials are.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        try:
            with process.environment({"HOME": home}):
                _start_node(num_cpus=cpus, num_gpus=gpus, runtime_env={"env_vars": of_workers})
            yield
        finally:
            with process.handling(signal.SIGINT, signal.SIG_IGN):
                started = _descendants(earlier)
                try:
                    ray_internals.shut_down_without_waiting()
                finally:
                    _kill(started | _descendants(earlier))


def _start_node(**options: Any) -> None:
    import ray

    # `timeout`, systemd and Slurm send SIGTERM to every process, but a checkpoint needs Ray to live
    # on. Its processes inherit this mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        labels = {capacity.EMBEDDED_LABEL: "true"}
        ray.init(address="local", labels=labels, include_dashboard=False, **options)
    except Exception as error:  # Ray raises a bare Exception when a node is slow to start
        cause = str(error).strip().partition("\n")[0]
        raise TemporaryError(
            f"Ray did not start: {cause}\nIf the machine is busy, or short of memory or of disk in "
            f"{tempfile.gettempdir()}, free some and run the command again."
        ) from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _descendants(earlier: set[psutil.Process]) -> set[psutil.Process]:
    """Return this process's children that are not among the `earlier` ones, and all below them."""
    found = set(psutil.Process().children()) - earlier
    for child in list(found):
        with suppress(psutil.NoSuchProcess):
            found.update(child.children(recursive=True))
    return found


def _kill(processes: set[psutil.Process]) -> None:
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
