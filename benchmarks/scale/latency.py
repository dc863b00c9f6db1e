"""Scoring one row and many, beside CatBoost: in Python, and through MLflow's server."""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle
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
from tabtransformer.backbone.timing import Call, Timer
from tabtransformer.evaluation import speed
from tabtransformer.registry.serving import package

TABLE, ROWS, SINGLES = "census_income_kdd", 10_000, 500  # it has 40 columns


def _milliseconds(calls: dict[str, Call], turns: int) -> dict[str, float]:
    seconds = Timer(torch.device("cpu"), 0, turns).interleaved(calls)
    return {name: 1000 * own for name, own in seconds.items()}


class _Idle:
    """Takes a served model's place, and computes nothing."""

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        return pd.DataFrame({"prediction": ["no"], "probability": [0.5]})


def _server(model: Any, schema: Schema, bodies: Iterator[str]) -> None:
    """Do what MLflow's server does between reading a request and sending its answer."""
    scoring_server.invocations(next(bodies), "application/json", model, schema)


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
        own_turns, their_turns = cycle(own_rows), cycle(their_rows)
        calls: dict[str, Call] = {
            "ours": lambda: model.predict_proba(next(own_turns)),
            "trees": lambda: trees(next(their_turns)),
            "served": partial(_server, served, schema, cycle(bodies)),
            "idle": partial(_server, idle, schema, cycle(bodies)),
        }
        one = _milliseconds(calls, SINGLES)
    calls = {"ours": lambda: model.predict_proba(ours), "trees": lambda: trees(theirs)}
    many = _milliseconds(calls, 7)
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
