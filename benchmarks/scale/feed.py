"""The time and memory that shuffling takes, and how quickly a worker reads its share."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.scale.command import memory
from tabtransformer.cluster.tasks import map_tasks
from tabtransformer.data.scan import scan
from tabtransformer.data.sources import Files
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.pipeline.pretrain.shuffle import Shuffle, ShuffledRows
from tabtransformer.settings import PretrainSettings

WORKERS, ROWS_EACH, WINDOW_ROWS = 64, 2048, 1 << 20
HEADER = (
    "Shuffling",
    "For 3,000 steps of 192 rows, s",
    "For a whole pass, s",
    "Its peak GB",
    "Its files, GB",
    "A worker reads, million rows a CPU second",
)


def _written(shuffle: Shuffle) -> tuple[float, int]:
    """Return the seconds, and the peak memory of this process and Ray's."""
    began, peak = time.perf_counter(), 0
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(shuffle.write, partial(map_tasks, gpu=False))
        while not wait([writing], 0.5).done:
            peak = max(peak, memory(psutil.Process()))
    writing.result()
    return time.perf_counter() - began, peak


def _reading_rate(rows: ShuffledRows) -> float:
    """One worker stands for all."""
    began = time.process_time()
    steps = sum(map(len, rows.batches(0, slice(0, ROWS_EACH))))
    return steps * ROWS_EACH / (time.process_time() - began)


def measure(folder: Path, vocabulary: Vocabulary) -> list[str]:
    table, short, size = scan(Files([str(folder)])), PretrainSettings(), WORKERS * ROWS_EACH
    whole = replace(short, steps=table.rows // size, batch_size=size, shuffle_rows=WINDOW_ROWS)
    with tempfile.TemporaryDirectory() as workdir:
        few, _ = _written(Shuffle.of(workdir, "short", table, vocabulary, 0, short))
        seconds, peak = _written(
            shuffle := Shuffle.of(workdir, "whole", table, vocabulary, 0, whole)
        )
        rate = _reading_rate(shuffle.rows)
    sizes = (f"{each / 1e9:.2f}" for each in (peak, shuffle.rows.size))
    return [f"{few:.0f}", f"{seconds:.0f}", *sizes, f"{rate / 1e6:.0f}"]
