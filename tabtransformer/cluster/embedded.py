"""A private Ray on this machine that contacts only loopback and leaves no process behind."""

import os
import secrets
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tabtransformer.cluster import ray_internals
from tabtransformer.errors import UserError
from tabtransformer.process import signals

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
            with signals.handling(signal.SIGINT, signal.SIG_IGN):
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
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 3
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # an orphan stays a zombie until init gets to it
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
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
