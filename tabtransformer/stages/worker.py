"""What each Ray Train worker runs."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
import ray.train.torch
import torch
from ray.util.queue import Queue

from tabtransformer.config import Pipeline
from tabtransformer.ids import IdCounts
from tabtransformer.model.pretraining import PretrainingModel
from tabtransformer.stages.checkpoints import CheckpointFolder
from tabtransformer.training import group
from tabtransformer.training.checkpoint import Checkpoint
from tabtransformer.training.learner import Learner
from tabtransformer.training.loop import Metrics, pretrain

SECONDS_BETWEEN_NEWS = 1.0


@dataclass(frozen=True)
class Work:
    pipeline: Pipeline
    columns: list[IdCounts]
    held_out: np.ndarray
    checkpoints: CheckpointFolder
    start: int  # the step of the checkpoint to resume from, or 0
    threads: int
    feed: Any  # the Feed actor
    # (step, metrics) for the driver. `ray.train.report` would hold up every worker until the
    # controller's next poll.
    news: Queue

    def run(self) -> None:
        pipeline, rank = self.pipeline, group.rank()
        torch.set_num_threads(self.threads)
        device = ray.train.torch.get_device() if pipeline.compute.gpu else torch.device("cpu")
        model = PretrainingModel(self.columns, pipeline.model, pipeline.pretrain, pipeline.seed)
        learner = Learner(
            model, pipeline.pretrain, pipeline.seed, device, pipeline.compute.precision
        )
        if self.start:
            self.checkpoints.load(self.start).restore(learner)
        last_news = 0.0

        def on_step(step: int, metrics: Metrics) -> None:
            nonlocal last_news
            if rank == 0 and (metrics or time.monotonic() - last_news > SECONDS_BETWEEN_NEWS):
                self.news.put_nowait((step, metrics))
                last_news = time.monotonic()

        def on_checkpoint(metrics: Metrics) -> None:
            if rank == 0:
                self.checkpoints.save(Checkpoint.of(learner, self.checkpoints.inputs, metrics))

        def chunks() -> Iterator[np.ndarray]:
            while (chunk := ray.get(self.feed.take.remote(rank))) is not None:
                yield chunk

        pretrain(learner, chunks(), self.held_out, on_step, on_checkpoint)
