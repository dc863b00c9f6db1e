"""The actor through which workers report their steps, and the driver asks them to stop.

`ray.train.report` would hold up every worker until the controller's next poll, and has no way back.
This module imports no torch, so the actor starts quickly.
"""

from typing import NamedTuple

import ray


class StepReport(NamedTuple):
    step: int
    metrics: dict[str, float]  # empty, unless the step is one that is logged


@ray.remote(num_cpus=0)
class ProgressActor:
    def __init__(self) -> None:
        self._reports: list[StepReport] = []
        self._nodes: list[str] = []
        self._stop = False

    def worker_started(self, node: str) -> None:
        self._nodes.append(node)

    def report(self, report: StepReport) -> bool:
        """Keep a worker's report, and return whether the driver wants training to stop."""
        self._reports.append(report)
        return self._stop

    def collect(self, stop: bool) -> tuple[list[str], list[StepReport]]:
        """Return the node of each worker that has started, and the reports since the last call."""
        self._stop = stop
        reports, self._reports = self._reports, []
        return self._nodes, reports
