"""The work per row that a GPU's estimate rests on, counted on a CPU."""

import time
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from tabtransformer.model.pretraining import PretrainingModel
from tabtransformer.profiling import markdown
from tabtransformer.settings import ModelSettings, PretrainSettings, VocabularySettings
from tabtransformer.table.files.scan import scan
from tabtransformer.table.row_order import RowOrder
from tabtransformer.table.vocabulary.builder import Builder
from tabtransformer.training.learner import Learner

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
    table, settings = scan([str(folder)]), PretrainSettings(batch_size=ROWS)
    vocabulary = Builder.for_table(table, VocabularySettings()).preview(table)
    order = RowOrder(table.row_groups, 0, settings.shuffle_rows)
    began = time.process_time()
    windows = [order.read_window(number, vocabulary) for number in range(4)]
    reading = sum(map(len, windows)) / (time.process_time() - began)

    model = PretrainingModel(vocabulary.specs(ModelSettings()), ModelSettings(), settings, seed=0)
    learner = Learner(model, settings, 0, torch.device("cpu"), "fp16")
    with FlopCounterMode(display=False) as operations:  # in fp16 the plain layers run, as on a GPU
        learner.step(torch.tensor(windows[0][:ROWS]))
    with _Traffic() as traffic:
        learner.step(torch.tensor(windows[0][:ROWS]))
    figures = {
        "Parquet, bytes a row": sum(file.size for file in table.files) / table.rows,
        "Encoded, bytes a row": windows[0][0].nbytes,
        "Read, encoded and shuffled, rows a CPU-second": reading,
        "Operations in products, a row": operations.get_total_flops() / ROWS,
        "Memory traffic in fp16, bytes a row": traffic.bytes / ROWS,
        "Operators, a step": traffic.operators,
        "Gradient, bytes a step": learner.parameters.flat.nbytes,
    }
    return markdown.table(
        ("Work", ""), [(name, f"{value:,.0f}") for name, value in figures.items()]
    )
