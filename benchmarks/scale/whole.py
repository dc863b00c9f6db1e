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


def beside_others(source: Path, work: Path, autogluon: Path | None) -> str:
    """`autogluon` is a Python that has it."""
    split = Split(TABLE, source, work)
    data, lines = split.folder.absolute() / "data", []
    labeled, test = data / LABELS, data / "test.parquet"
    unit = command.importing_torch()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        scores, file, store = folder / "scores.parquet", folder / "p.yaml", f"sqlite:///{name}/db"

        def note(title: str, seconds: float) -> None:
            truth, chances = pl.read_parquet(test)[split.spec["label"]], pl.read_parquet(scores)
            auc = 100 * roc_auc_score(truth, chances["probability"])
            lines.append([title, f"{seconds:.0f}", f"{seconds / unit:.1f}", f"{auc:.1f}"])

        sources = split.spec | {"unlabeled": str(data / "unlabeled"), "labeled": str(labeled)}
        pipeline = {
            "name": "t",
            "tracking_uri": store,
            "data": sources,
            "finetune": {"budgets": "all"},
        }
        file.write_text(json.dumps(pipeline | {"report": {"baselines": [], "analyses": False}}))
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
