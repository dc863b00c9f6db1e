"""Scoring one row and many, beside CatBoost: in Python, and through MLflow's server."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
import torch
from mlflow.pyfunc import scoring_server
from mlflow.types.schema import Schema

from benchmarks.accuracy.splits import Split
from benchmarks.scale import rivals
from tabtransformer import TabTransformerClassifier
from tabtransformer.evaluation import speed
from tabtransformer.registry.serving import package

TABLE, ROWS, SINGLES = "census_income_kdd", 10_000, 500  # it has 40 columns


def _in_turns(calls: dict[str, Callable[[int], Any]], turns: int) -> dict[str, float]:
    """Return each call's median milliseconds. It takes the number of its turn."""
    found: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(turns):
        for name, call in calls.items():
            began = time.perf_counter()
            call(turn)
            found[name].append(1000 * (time.perf_counter() - began))
    return {name: statistics.median(own) for name, own in found.items()}


class _Idle:
    """Takes a served model's place, and computes nothing."""

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        return pd.DataFrame({"prediction": ["no"], "probability": [0.5]})


def _server(model: Any, schema: Schema, bodies: list[str], turn: int) -> None:
    """Do what MLflow's server does between reading a request and sending its answer."""
    scoring_server.invocations(bodies[turn], "application/json", model, schema)


def beside_catboost(source: Path, work: Path) -> str:
    torch.set_num_threads(1)
    split = Split(TABLE, source, work)
    spec, labeled, test = split.spec, split.rows("labels/200-0"), split.rows("test")[:ROWS]
    label, unlabeled = spec["label"], split.rows("train")[:50_000].drop(spec["label"])
    estimator = TabTransformerClassifier(pretrain_steps=600)
    model = estimator.fit(labeled.drop(label), labeled[label], unlabeled=unlabeled).model_
    trees = partial(rivals.catboost_on(labeled, label, spec).predict_proba, thread_count=1)
    ours, theirs = test.drop(label).to_pandas(), rivals.for_catboost(test, spec)
    own_rows, their_rows = ([each[n : n + 1] for n in range(SINGLES)] for each in (ours, theirs))
    bodies = [f'{{"dataframe_records": {row.to_json(orient="records")}}}' for row in own_rows]
    with tempfile.TemporaryDirectory() as name:
        folder = str(package(model, Path(name), "run", "model"))
        served, idle = (mlflow.pyfunc.load_model(folder) for _ in range(2))
        idle._predict_fn, schema = _Idle().predict, served.metadata.get_input_schema()
        calls: dict[str, Callable[[int], Any]] = {
            "ours": lambda n: model.predict_proba(own_rows[n]),
            "trees": lambda n: trees(their_rows[n]),
            "served": partial(_server, served, schema, bodies),
            "idle": partial(_server, idle, schema, bodies),
        }
        one = _in_turns(calls, SINGLES)
    calls = {"ours": lambda _: model.predict_proba(ours), "trees": lambda _: trees(theirs)}
    many = _in_turns(calls, 7)
    pairs = {
        "One row of pandas": (one["ours"], one["trees"]),
        f"One request, less MLflow's {one['idle']:.1f}": (
            one["served"] - one["idle"],
            one["trees"],
        ),
        f"{ROWS:,} rows": (many["ours"], many["trees"]),
    }
    lines = [[name, f"{a:.2f}", f"{b:.2f}", f"{a / b:.1f}"] for name, (a, b) in pairs.items()]
    return speed.table(("Milliseconds", "Ours", "CatBoost", "Ratio"), lines)
