"""The Ray that a pipeline runs on: this process's own, the one at RAY_ADDRESS, or a private one."""

import logging
import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from tabtransformer.cluster.embedded import embedded_ray
from tabtransformer.cluster.worker_resources import WorkerResources, local_resources
from tabtransformer.config.schema import Compute
from tabtransformer.errors import UserError
from tabtransformer.process import console, signals
from tabtransformer.process.cores import local_cores
from tabtransformer.storage import fs

log = logging.getLogger(__name__)


def join_quietly() -> None:
    """Join the cluster of the job that this process is, with none of Ray's output in its log."""
    import ray

    with console.diverted(os.devnull):
        ray.init()


class RaySession(ExitStack):
    """Starts Ray only when a stage has work for it. Ray's own output goes to a log file."""

    def __init__(self, workdir: str, compute: Compute) -> None:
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
            from tabtransformer.cluster import capacity, node_checks

            if self.compute.gpu:
                node_checks.check_gpu_nodes()
            self._resources = capacity.cluster_resources(self.compute)
        return self._resources

    def start(self) -> None:
        if self._started:
            return
        self.enter_context(console.diverted(self._local_log()))
        # Ray installs a handler of its own, which this takes back afterwards.
        with signals.handling(signal.SIGTERM, signals.terminate):
            if self._embedded:
                log.info("Starting Ray on this machine. Its log: %s", self.log_path)
                resources = self.resources()
                gpus = resources.workers if resources.gpu else 0
                self.enter_context(embedded_ray(local_cores(), gpus))
            elif not self._joined:
                self._join()
        self._started = True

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
