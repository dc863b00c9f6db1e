"""A whole pretraining step on one thread, with small vocabularies and with large ones."""

from functools import partial

import numpy as np
import torch

from tabtransformer.backbone.ids import FIRST_VALUE, ColumnSpec
from tabtransformer.backbone.learner import Learner
from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.backbone.timing import Call, Timer
from tabtransformer.evaluation import speed
from tabtransformer.settings import ModelSettings, PretrainSettings

SHAPES = (8, 10), (8, 100_000), (16, 10), (40, 10)  # columns, and the values of each
CPU, SETTINGS = torch.device("cpu"), PretrainSettings()


def _step(columns: int, values: int) -> Call:
    counts = np.array([0] * FIRST_VALUE + [10] * values)
    specs = [ColumnSpec(counts, np.arange(len(counts)))] * columns
    learner = Learner(PretrainingModel(specs, ModelSettings(), SETTINGS, 0), SETTINGS, 0, CPU)
    draw = partial(torch.randint, FIRST_VALUE, len(counts), (SETTINGS.batch_size, columns))
    return lambda: learner.step(draw())


def by_vocabulary() -> str:
    torch.set_num_threads(1)
    seconds = Timer(CPU, 5, 100).interleaved({shape: _step(*shape) for shape in SHAPES})
    lines = [
        [str(columns), f"{values:,}", f"{SETTINGS.batch_size / own:,.0f}"]
        for (columns, values), own in seconds.items()
    ]
    return speed.table(("Columns", "Values in each", "Rows a second"), lines)
