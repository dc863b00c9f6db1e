"""Counting a large table as tasks of Ray Data, whose summaries are merged as they arrive."""

import math

import numpy as np
import ray
import torch

from tabtransformer.cluster.failures import unwrapped
from tabtransformer.cluster.ray_data_tasks import stream
from tabtransformer.process import console
from tabtransformer.table.schema import Table
from tabtransformer.table.text.sentences import SentenceModel, computing_on
from tabtransformer.table.vocabulary.builder import Builder
from tabtransformer.table.vocabulary.summary import Summary
from tabtransformer.training.gpu_probe import check_gpu


def count_on_ray(builder: Builder, table: Table, start: Summary, tasks: int) -> Summary:
    row_groups = table.row_groups

    def summarise(index: int) -> Summary:
        mine = row_groups[index * len(row_groups) // tasks : (index + 1) * len(row_groups) // tasks]
        return builder.summarise(mine, start)

    summary = start
    with unwrapped(), console.progress("Counting rows", table.rows) as show:
        for part in stream(tasks, summarise):
            summary = summary.merge(part)
            show(summary.rows)
    return summary


def embed_on_ray(model: SentenceModel, texts: list[str], per_task: int, gpu: bool) -> np.ndarray:
    """With `gpu`, each task takes one if Ray has any."""
    on_gpus = gpu and ray.cluster_resources().get("GPU", 0) > 0

    def embed(index: int) -> np.ndarray:
        if on_gpus:
            check_gpu(torch.device("cuda"))
        with computing_on("cuda" if on_gpus else "cpu"):
            return model.embed(texts[index * per_task : (index + 1) * per_task])

    with unwrapped():
        parts = stream(math.ceil(len(texts) / per_task), embed, needs_gpu=on_gpus)
        return np.concatenate(list(parts))
