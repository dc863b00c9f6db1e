"""The size of a pretraining for a table and a machine, and how long it will take.

docs/reference/accuracy.md#what-the-settings-change and docs/reference/cleaning.md have the curves
that these rules follow.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from tabtransformer.backbone.learner import Learner
from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.backbone.row_order import held_out_rows
from tabtransformer.backbone.runtime import lending_threads
from tabtransformer.backbone.timing import Timer, hardware
from tabtransformer.cluster.capacity import threads_per_worker
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import piece_ids, sample_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.related import RelatedStage
from tabtransformer.pipeline.vocabulary import VocabularyStage
from tabtransformer.settings import LEAST_STEPS, ModelSettings, PretrainSettings, steps_within

AMPLE_STEPS, AMPLE_SECONDS = (
    12_000,
    300,
)  # `impute` and `audit` gain that far; on a CPU, if so quick
CPU_SECONDS = 1800  # the longest pretraining to propose for a CPU
LEAST_BATCHES = 16  # in one pass over the table
MOST_RATE = 0.015
NARROW = 16  # the width for a machine on which the fewest steps would take too long

PATIENT_SECONDS = 30  # the most that `estimate_time` spends on timing steps
GLANCE_CELLS = 8192  # in each of the small steps that `rows_per_second` times
TIMED_ROW_GROUPS, TIMED_ROWS = 8, 32_768  # how much is read to time the reader


@dataclass(frozen=True)
class Size:
    """The length, batch and network width that `init` writes into a pipeline file."""

    steps: int
    batch_size: int
    width: int


def learning_rate_for(batch_size: int) -> float:
    """Return a learning rate that grows with the square root of the batch size, up to a limit."""
    usual = PretrainSettings()
    return round(min(usual.learning_rate * math.sqrt(batch_size / usual.batch_size), MOST_RATE), 4)


def size_for(
    rows: int, most_batch_size: int, rows_per_second: Callable[[int], float] | None
) -> Size:
    """Choose a size that passes over a large table once, and over a small one while that helps.

    Args:
        most_batch_size: The batch size in the machine's preset.
        rows_per_second: Measures this machine at a width. None if another machine will train.
    """
    usual, width = PretrainSettings(), ModelSettings.width
    fitting = 2 ** int(math.log2(max(rows // LEAST_BATCHES, 1)))
    batch_size = min(most_batch_size, max(fitting, usual.batch_size))
    steps_per_second = rows_per_second(width) / batch_size if rows_per_second else math.inf
    ample = min(max(AMPLE_SECONDS * steps_per_second, usual.steps), AMPLE_STEPS)
    if (affordable := CPU_SECONDS * steps_per_second) < LEAST_STEPS:
        width = NARROW
    steps = steps_within(min(max(rows / batch_size, ample), affordable), rows, batch_size)
    return Size(steps, batch_size, width)


# Timing this machine


@dataclass(frozen=True)
class TimeEstimate:
    """How long a pipeline's pretraining will take, and the measurements behind that."""

    hardware: str
    dtype: str
    table_rows: int
    features: int
    rows: int  # that pretraining sees
    step_rows_per_second: float  # of all workers together
    reading_rows_per_second: float  # of one task
    seconds: float

    def lines(self) -> list[tuple[str, str]]:
        minutes, seconds = divmod(round(self.seconds), 60)
        hours, minutes = divmod(minutes, 60)
        duration = f"{hours} h {minutes} min {seconds} s" if hours else f"{minutes} min {seconds} s"
        return [
            ("Measured on", f"{self.hardware}, in {self.dtype}"),
            ("Table", f"{self.table_rows:,} rows, {self.features} features"),
            ("Pretraining sees", f"{self.rows:,} rows ({self.rows / self.table_rows:.2g} passes)"),
            ("Steps take", f"{self.step_rows_per_second:,.0f} rows a second"),
            ("One reader gives", f"{self.reading_rows_per_second:,.0f} rows a second"),
            ("Estimate", duration),
            ("Not counted", "starting Ray, the vocabulary, shuffling, and exchanging gradients"),
        ]


def bare_step(
    pipeline: Pipeline, vocabulary: Vocabulary, ids: np.ndarray
) -> tuple[Learner, torch.Tensor]:
    """Set this process up as one worker, and return its learner and its share of a batch."""
    settings, compute = pipeline.pretrain, pipeline.compute
    torch.set_num_threads(threads_per_worker(compute))
    device = torch.device("cuda" if compute.gpu else "cpu")
    share = replace(settings, batch_size=math.ceil(settings.batch_size / compute.workers))
    model = PretrainingModel(vocabulary.specs(pipeline.model), pipeline.model, share, pipeline.seed)
    learner = Learner(model, share, pipeline.seed, device, compute.precision, compute.gpu_options)
    return learner, torch.tensor(ids[np.arange(share.batch_size) % len(ids)], device=device)


def rows_per_second(pipeline: Pipeline, vocabulary: Vocabulary) -> float:
    """Measure in about a second how many rows a second all the workers here would train on."""
    features = len(vocabulary.features)
    rows = min(max(GLANCE_CELLS // features // 16, 1) * 16, pipeline.pretrain.batch_size)
    small = replace(pipeline.pretrain, batch_size=rows * pipeline.compute.workers)
    ids, threads = np.zeros((1, features), dtype=np.int32), torch.get_num_threads()
    learner, batch = bare_step(pipeline.model_copy(update={"pretrain": small}), vocabulary, ids)
    with lending_threads():  # as a worker does
        seconds = Timer(learner.device, 1, 3).median(lambda: learner.step(batch))
    torch.set_num_threads(threads)
    return small.batch_size / seconds


def estimate_time(pipeline: Pipeline, warm_ups: int, repeats: int) -> TimeEstimate:
    """Estimate pretraining's duration by timing one worker's share of a step, with no Ray."""
    settings, compute = pipeline.pretrain, pipeline.compute
    if compute.gpu and not torch.cuda.is_available():
        raise UserError(
            "The pipeline trains on GPUs, and torch sees none here. Run this on a GPU node, or "
            "add compute.gpu=false for this machine's CPUs."
        )
    related = RelatedStage(pipeline)
    table_rows = related.rows(map).rows
    with related.preview() as (table, relations):
        vocabulary = VocabularyStage(pipeline, table, relations).builder.preview(table)
        wanted = max(held_out_rows(table_rows), settings.batch_size)
        ids = sample_ids(table, vocabulary, wanted, pipeline.seed)
        groups = table.row_groups[:: math.ceil(len(table.row_groups) / TIMED_ROW_GROUPS)]
        timed = [replace(group, stop=min(group.stop, TIMED_ROWS)) for group in groups]
        began = time.perf_counter()
        reading_rate = sum(map(len, piece_ids(timed, vocabulary))) / (time.perf_counter() - began)
    held_out = ids[: held_out_rows(table_rows)]

    learner, batch = bare_step(pipeline, vocabulary, ids)
    timer = Timer(learner.device, warm_ups, repeats)
    with lending_threads():  # as a worker does
        fitting = int(PATIENT_SECONDS / timer.once(lambda: learner.step(batch)))
        if fitting < warm_ups + repeats:  # a wide table's step takes many seconds
            timer = Timer(learner.device, 0, min(repeats, max(1, fitting)))
        step = timer.median(lambda: learner.step(batch))
        evaluation = timer.once(
            lambda: learner.evaluate(torch.tensor(held_out, device=timer.device))
        )

    every = (settings.log_every, settings.checkpoint_every)
    pauses = sum(settings.steps // n for n in every) - settings.steps // math.lcm(*every)
    return TimeEstimate(
        hardware(timer.device),
        str(learner.dtype).removeprefix("torch."),
        table_rows,
        len(vocabulary.features),
        settings.steps * settings.batch_size,
        settings.batch_size / step,
        reading_rate,
        settings.steps * step + pauses * evaluation / compute.workers,
    )
