"""What each Ray Train worker runs, and the actor that it reports to.

`ray.train.report` would hold up every worker until the controller's next poll, and has no way back.
This module imports no torch, so the actor starts quickly.
"""

import signal
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import ray
import ray.train.torch
import torch
from torch import Tensor

from tabtransformer.backbone import distributed
from tabtransformer.backbone.checkpoint import Checkpoint, History
from tabtransformer.backbone.devices import check_gpu
from tabtransformer.backbone.ids import ColumnSpec
from tabtransformer.backbone.learner import Learner
from tabtransformer.backbone.loop import Metrics, pretrain
from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.backbone.runtime import lending_threads
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.pretrain.files import CheckpointManager, ShuffledRows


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


_terminated = threading.Event()


def prepare(gpu: bool) -> None:
    """Make SIGTERM to this worker ask all of them for a checkpoint, instead of ending it."""
    signal.signal(signal.SIGTERM, lambda *_: _terminated.set())
    if gpu:  # an autoscaler's node may not have existed at the first check
        check_gpu(torch.device("cuda", ray.train.torch.get_device().index or 0))


@dataclass(frozen=True)
class TrainingWorker:
    """The driver fills this in, and every worker gets a copy."""

    pipeline: Pipeline
    columns: list[ColumnSpec]
    rows: ShuffledRows
    held_out: np.ndarray
    first_weights: dict[str, Tensor]  # those that step 0 takes from an earlier backbone
    checkpoints: CheckpointManager
    start: int  # the step of the checkpoint to resume from, or 0
    threads: int
    progress: Any  # the ProgressActor

    def run(self) -> None:
        pipeline, rank = self.pipeline, distributed.rank()
        torch.set_num_threads(self.threads)
        device = ray.train.torch.get_device() if pipeline.compute.gpu else torch.device("cpu")
        model = PretrainingModel(self.columns, pipeline.model, pipeline.pretrain, pipeline.seed)
        model.load_state_dict(model.state_dict() | self.first_weights)
        how = pipeline.compute.precision, pipeline.compute.gpu_options
        learner = Learner(model, pipeline.pretrain, pipeline.seed, device, *how)
        history: History = {}
        if self.start:
            checkpoint = self.checkpoints.load(self.start)
            checkpoint.restore(learner)
            history = checkpoint.history
        self.progress.worker_started.remote(ray.get_runtime_context().get_node_id())

        answers: list[Any] = []

        def report(metrics: Metrics) -> bool:
            """Return the answer to the report before this one, so that no step waits for it."""
            if rank == 0:
                answers.append(self.progress.report.remote(StepReport(learner.steps_done, metrics)))
            return len(answers) > 1 and ray.get(answers.pop(0))

        def on_step(step: int, metrics: Metrics) -> None:
            if metrics:
                history[step] = metrics
                report(metrics)

        def on_checkpoint(metrics: Metrics) -> None:
            if rank == 0:
                so_far = history | {learner.steps_done: metrics}
                self.checkpoints.save(Checkpoint.of(learner, self.checkpoints.inputs, so_far))

        def wants_to_stop() -> bool:
            return report({}) or _terminated.is_set()

        chunks = self.rows.batches(self.start, slice(learner.share.start, learner.share.stop))
        with lending_threads():
            pretrain(learner, chunks, self.held_out, on_step, on_checkpoint, wants_to_stop)
        ray.get(answers)
