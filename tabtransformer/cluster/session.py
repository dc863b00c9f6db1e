"""The Ray that a pipeline runs on: this process's own, the one at RAY_ADDRESS, or a private one."""

import logging
import os
import socket
import sys
from contextlib import ExitStack
from typing import Self
from urllib.parse import urlsplit

from tabtransformer import console
from tabtransformer.cluster.embedded import embedded_ray
from tabtransformer.cluster.resources import Demand, cluster_demand, local_cores, local_demand
from tabtransformer.config import Compute
from tabtransformer.errors import UserError

log = logging.getLogger(__name__)

LEAST_READING_CPUS = 2


class RaySession(ExitStack):
    """Starts Ray only when a stage has work for it. Ray's own output goes to `log_path`."""

    def __init__(self, compute: Compute, log_path: str) -> None:
        super().__init__()
        self.compute = compute
        self.log_path = log_path
        self._address = os.environ.get("RAY_ADDRESS") or "local"
        self._joined = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self._embedded = self._address == "local" and not self._joined
        self._started = False

    def __enter__(self) -> Self:
        return self

    def demand(self) -> Demand:
        """Return the workers' resources, or refuse. For a private Ray this starts nothing."""
        if self._embedded:
            return local_demand(self.compute)
        self.start()
        import ray

        return cluster_demand(self.compute, [n["Resources"] for n in ray.nodes() if n["Alive"]])

    def start(self) -> None:
        if self._started:
            return
        self.enter_context(console.diverted(self.log_path))
        if self._embedded:
            log.info("Starting Ray on this machine. Its log: %s", self.log_path)
            demand = self.demand()
            held = demand.workers * demand.cpus_per_worker
            cpus = max(local_cores(), held + LEAST_READING_CPUS)
            self.enter_context(embedded_ray(cpus, demand.workers * demand.gpu))
        elif not self._joined:
            self._join()
        self._started = True

    def _join(self) -> None:
        address = self._address
        log.info("Joining Ray at %s. Its log: %s", address, self.log_path)
        if "://" in address:
            raise UserError(
                f"RAY_ADDRESS is {address}, but the pipeline runs on a node of the cluster: "
                "set it to the head's HOST:PORT or to `auto`, or submit jobs/pretrain.py as a job."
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
