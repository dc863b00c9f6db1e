"""The driver's side of one attempt at training: it follows the steps, and asks for a stop."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import ray

from tabtransformer.cluster import ray_internals
from tabtransformer.cluster.worker_resources import WorkerResources
from tabtransformer.process import signals
from tabtransformer.training.loop import Metrics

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
        with signals.handling(signal.SIGTERM, self._on_sigterm), ThreadPoolExecutor(1) as pool:
            polling = pool.submit(self._poll)
            try:
                yield
            finally:
                self._ended.set()
        polling.result()

    def _on_sigterm(self, *_: Any) -> None:
        """Before the first step there is nothing to save. A second SIGTERM does not wait."""
        if self.stop_wanted or not self._training:
            raise signals.Terminated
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
