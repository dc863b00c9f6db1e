"""What a command costs before and after its work, beside what it cannot do without."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.accuracy.splits import Split
from benchmarks.scale import command
from benchmarks.scale.whole import TABLE, write_pipeline
from tabtransformer.evaluation import speed

TURNS = 3
EMPTY_TRAINER = """
import sys
from tabtransformer.cluster import process, session

with session.embedded_ray(process.local_cores()):
    from ray.train import RunConfig
    from ray.train.torch import TorchTrainer

    TorchTrainer(lambda: None, run_config=RunConfig(storage_path=sys.argv[1])).fit()
"""
TORCH, TRAINER = "`import torch`", "Starting Ray and an empty `TorchTrainer`"
STEP = "`pretrain` of one step, into a new store"


def _refusal(*arguments: object) -> float:
    began, line = time.perf_counter(), [sys.executable, "-m", "tabtransformer"]
    done = subprocess.run([*line, *map(str, arguments)], capture_output=True)
    assert done.returncode, "it was not refused"
    return time.perf_counter() - began


def _turn(split: Split, folder: Path) -> dict[str, float]:
    (file, store), model = write_pipeline(split, folder), folder / "model"
    seconds = {TRAINER: command.python_seconds("-c", EMPTY_TRAINER, folder)}
    seconds[STEP] = command.run("pretrain", file, "pretrain.steps=1").seconds
    command.run("finetune", file)
    command.run("pull", "models:/t-all/1", model, f"--tracking-uri={store}")
    split.rows("test")[:1].write_parquet(row := folder / "row.parquet")
    return seconds | {
        TORCH: command.python_seconds("-c", "import torch"),
        "`predict` on one row": command.run("predict", model, row, folder / "a.parquet").seconds,
        "`models`": command.run("models", f"--tracking-uri={store}").seconds,
        "Refusing an unknown flag": _refusal("pretrain", file, "--step=5"),
        "Refusing an unknown setting": _refusal("pretrain", file, "pretrain.step=5"),
        "Refusing an output's name": _refusal("predict", model, row, folder / "a.txt"),
    }


def commands(source: Path, work: Path) -> str:
    found = defaultdict(list)
    for _ in range(TURNS):
        with tempfile.TemporaryDirectory() as folder:
            for name, seconds in _turn(Split(TABLE, source, work), Path(folder)).items():
                found[name].append(seconds)
    usual = {name: statistics.median(own) for name, own in found.items()}
    lines = [
        [name, f"{own:.2f}", f"{own / usual[TRAINER if name in (STEP, TRAINER) else TORCH]:.2f}"]
        for name, own in usual.items()
    ]
    return speed.table(("Command", "Seconds", "Times the trainer, or `import torch`"), lines)
