"""The whole way from files to a scored table, beside other packages."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
from sklearn.metrics import roc_auc_score

from benchmarks.accuracy.splits import Split
from benchmarks.scale import command, rivals
from tabtransformer.evaluation import speed

TABLE, LABELS = "adult", "labels/200-0.parquet"


def write_pipeline(split: Split, folder: Path) -> tuple[Path, str]:
    """Return a pipeline file with one budget and the shortest report, and its new store."""
    data, store = split.folder.absolute() / "data", f"sqlite:///{folder}/mlflow.db"
    sources = {"unlabeled": str(data / "unlabeled"), "labeled": str(data / LABELS)}
    pipeline = {"name": "t", "tracking_uri": store, "data": split.spec | sources}
    pipeline |= {"finetune": {"budgets": "all"}, "report": {"baselines": [], "analyses": False}}
    (file := folder / "p.yaml").write_text(json.dumps(pipeline))
    return file, store


def beside_others(source: Path, work: Path, autogluon: Path | None) -> str:
    """`autogluon` is a Python that has it."""
    split = Split(TABLE, source, work)
    data, lines = split.folder.absolute() / "data", []
    labeled, test = data / LABELS, data / "test.parquet"
    unit = command.importing_torch()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        scores = folder / "scores.parquet"

        def note(title: str, seconds: float) -> None:
            truth, chances = pl.read_parquet(test)[split.spec["label"]], pl.read_parquet(scores)
            auc = 100 * roc_auc_score(truth, chances["probability"])
            lines.append([title, f"{seconds:.0f}", f"{seconds / unit:.1f}", f"{auc:.1f}"])

        file, store = write_pipeline(split, folder)
        pretraining = command.run("pretrain", file).seconds
        seconds = command.run("finetune", file).seconds
        seconds += command.run(
            "predict", "models:/t-all/1", test, scores, f"--tracking-uri={store}"
        ).seconds
        note("`pretrain`, `finetune`, `predict`", pretraining + seconds)
        note("`finetune`, `predict`, with a backbone at hand", seconds)
        for rival, python in (("CatBoost", sys.executable), ("AutoGluon", autogluon)):
            if python:
                began, arguments = (
                    time.perf_counter(),
                    [json.dumps(split.spec), labeled, test, scores],
                )
                subprocess.run(
                    [python, "-P", rivals.__file__, rival, *map(str, arguments)], check=True
                )
                note(rival, time.perf_counter() - began)
    return speed.table((f"{TABLE}, 200 labels", "Seconds", "Times `import torch`", "AUC"), lines)
