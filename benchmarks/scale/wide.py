"""A step and a fit, as the columns grow tenfold."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import polars as pl
import torch

from tabtransformer import TabTransformerClassifier
from tabtransformer.backbone.learner import Learner
from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.data.arrays import frame_columns
from tabtransformer.evaluation import speed
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning.in_memory import new_backbone, vocabulary_of
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import ModelSettings, PretrainSettings

COLUMNS, ROWS, LABELS = (20, 100, 200, 1000), 2000, 500


def numbers(columns: int) -> tuple[pl.DataFrame, np.ndarray, Backbone]:
    """Return rows of numbers, a label, and an untrained backbone."""
    random = np.random.RandomState(0)
    values = random.randn(ROWS, 8) @ random.randn(8, columns) + random.randn(ROWS, columns)
    rows = pl.from_numpy(values)
    vocabulary = vocabulary_of(frame_columns(rows, rows.columns), "generated")
    return rows, values[:, 0] + random.randn(ROWS) > 0, new_backbone(vocabulary, None, 0, 0)


def learner_for(backbone: Backbone) -> Learner:
    columns, settings = backbone.vocabulary.specs(ModelSettings()), PretrainSettings()
    model = PretrainingModel(columns, ModelSettings(), settings, 0)
    return Learner(model, settings, 0, torch.device("cpu"))


def _measure(columns: int) -> tuple[float, float, float]:
    """Return the CPU seconds of a step and of a fit, and this process's peak GB after the fit."""
    torch.set_num_threads(1)
    rows, labels, backbone = numbers(columns)
    learner, fits, steps = learner_for(backbone), [], []
    for _ in range(3):
        began = time.process_time()
        TabTransformerClassifier(backbone).fit(rows[:LABELS], labels[:LABELS])
        fits.append(time.process_time() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    batch = torch.tensor(frame_ids(rows[: PretrainSettings.batch_size], backbone.vocabulary))
    for _ in range(2 + 600 // columns):
        began = time.process_time()
        learner.step(batch)
        steps.append(time.process_time() - began)
    return float(np.median(steps[1:])), min(fits), peak


def growth() -> str:
    context, lines = multiprocessing.get_context("spawn"), []
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        found = dict(zip(COLUMNS, pool.map(_measure, COLUMNS), strict=True))
    for columns, (step, fit, peak) in found.items():
        tenth = found.get(columns // 10)
        ratios = f"{step / tenth[0]:.1f} / {fit / tenth[1]:.1f}" if tenth else ""
        rate = f"{PretrainSettings.batch_size / step:,.0f}"
        lines.append([f"{columns:,}", rate, f"{fit:.1f}", ratios, f"{peak:.2f}"])
    header = (
        "Columns",
        "Pretraining, rows/s",
        "A fit, s",
        "Cost of a step / a fit, against a tenth of the columns",
        "Peak GB of the fit",
    )
    return speed.table(header, lines)
