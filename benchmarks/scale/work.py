"""The work per row that a GPU's estimate rests on, counted on a CPU."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from tabtransformer.backbone.learner import Learner
from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.data.scan import scan
from tabtransformer.data.sources import Files
from tabtransformer.evaluation import speed
from tabtransformer.features.builder import Builder
from tabtransformer.pipeline.pretrain.shuffle import Shuffle
from tabtransformer.settings import ModelSettings, PretrainSettings, VocabularySettings

ROWS = 256


class _Traffic(TorchDispatchMode):
    """Counts operators, and their bytes as if each read its inputs and wrote its outputs once."""

    operators, bytes = 0, 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not function.is_view and function is not torch.ops.aten._unsafe_view.default:
            self.operators += 1
            tensors = (x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor))
            self.bytes += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        return result


def per_row(folder: Path) -> str:
    table, settings = scan(Files([str(folder)])), PretrainSettings(batch_size=ROWS)
    vocabulary = Builder.for_table(table, VocabularySettings()).preview(table)
    one_pass = replace(settings, steps=table.rows // ROWS)
    with tempfile.TemporaryDirectory() as workdir:
        shuffle, began = (
            Shuffle.of(workdir, "", table, vocabulary, 0, one_pass),
            time.process_time(),
        )
        shuffle.write(on_ray=map)
        reading = table.rows / (time.process_time() - began)
        batch = torch.tensor(shuffle.held_out()[:ROWS])

    model = PretrainingModel(vocabulary.specs(ModelSettings()), ModelSettings(), settings, seed=0)
    learner = Learner(model, settings, 0, torch.device("cpu"), "fp16")
    with FlopCounterMode(display=False) as operations:  # in fp16 the plain layers run, as on a GPU
        learner.step(batch)
    with _Traffic() as traffic:
        learner.step(batch)
    figures = {
        "Parquet, bytes a row": sum(file.size for file in table.files) / table.rows,
        "Encoded, bytes a row": shuffle.rows.row.itemsize,
        "Read, encoded and shuffled, rows a CPU-second": reading,
        "Operations in products, a row": operations.get_total_flops() / ROWS,
        "Memory traffic in fp16, bytes a row": traffic.bytes / ROWS,
        "Operators, a step": traffic.operators,
        "Gradient, bytes a step": learner.parameters.flat.nbytes,
    }
    return speed.table(("Work", ""), [(name, f"{value:,.0f}") for name, value in figures.items()])
