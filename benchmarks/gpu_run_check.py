"""The second part of `make gpu-check`: a `run` that is killed and resumed, and an unharmed one."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from tabtransformer import load_backbone

CHECKPOINTS = 8
LOSS_TOLERANCE = 0.02


def _write_project(folder: Path, on_gpu: bool, steps: int) -> None:
    random = np.random.RandomState(0)
    hidden = random.randint(8, size=(50_000, 1))
    rows = pl.from_numpy(hidden + random.poisson(0.4, size=(len(hidden), 12))).cast(pl.String)
    rows.write_parquet(folder / "shard.parquet")
    rows[:300].with_columns(y=hidden[:300, 0] > 4).write_parquet(folder / "labeled.parquet")
    pipeline = {
        "name": "check",
        "data": {"unlabeled": "shard.parquet", "labeled": "labeled.parquet", "label": "y"},
        "pretrain": {"steps": steps, "checkpoint_every": steps // CHECKPOINTS},
        "finetune": {"budgets": [50]},
        "report": {"draws": 1, "baselines": [], "analyses": False},
        "compute": {"gpu": on_gpu},
    }
    (folder / "pipeline.yaml").write_text(json.dumps(pipeline))


def _command(folder: Path, name: str) -> list[str]:
    arguments = "run", str(folder / "pipeline.yaml"), f"workdir={folder / name}"
    return [sys.executable, "-m", "tabtransformer", *arguments]


def _kill_after_a_checkpoint(folder: Path, name: str) -> None:
    run = psutil.Popen(_command(folder, name), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while run.poll() is None and not any(folder.glob(f"{name}/checkpoints/*/step-*")):
        time.sleep(0.02)
    with suppress(psutil.NoSuchProcess):
        for process in [run, *run.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    run.wait()


def check_a_run(on_gpu: bool, steps: int) -> bool:
    """Return whether it passed. Equal weights are reported, and not required."""
    with tempfile.TemporaryDirectory(prefix="tt-check-") as scratch:
        folder, backbones = Path(scratch), []
        _write_project(folder, on_gpu, steps)
        for name in ("unharmed", "killed"):
            if name == "killed":
                _kill_after_a_checkpoint(folder, name)
            began = time.perf_counter()
            done = subprocess.run(_command(folder, name), capture_output=True, text=True)
            if done.returncode or ("resuming after step" in done.stderr) != (name == "killed"):
                print(f"The {name} run FAILED, or did not resume:\n{done.stderr}")
                return False
            print(f"The {name} run ended well, in {time.perf_counter() - began:.0f} s.")
            store = f"sqlite:///{folder / name}/mlflow.db"
            backbones.append(load_backbone("models:/check-backbone/1", store))
    first, second = (each.encoders.state_dict() for each in backbones)
    distance = max(float((first[name] - second[name]).abs().max()) for name in first)
    print(
        f"The weights differ by up to {distance:.1e}."
        if distance
        else "The weights repeat exactly."
    )
    losses = [each.pretraining["curves"]["rtd_held_out_loss"][-1][1] for each in backbones]
    is_near = abs(losses[1] / losses[0] - 1) < LOSS_TOLERANCE
    print(
        f"Held-out RTD loss: {losses[0]:.4f} and {losses[1]:.4f}  {'ok' if is_near else 'FAILED'}"
    )
    return is_near
