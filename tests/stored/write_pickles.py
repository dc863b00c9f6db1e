"""Store what users `joblib.dump`, with its scores: python tests/stored/write_pickles.py FOLDER.

FOLDER is one that write.py has filled. Only public names are used, so any release can run this.
"""

import json
import os
import sys
from pathlib import Path

import joblib
import numpy as np
import polars as pl

from tabtransformer import (
    TabTransformerClassifier,
    TabTransformerRegressor,
    load_backbone,
    load_model,
)


def scores_of(scorer, rows):
    for method in ("predict_proba", "predict", "transform"):
        if hasattr(scorer, method):
            return np.asarray(getattr(scorer, method)(rows))


def inputs_of(name, rows):
    return rows.select("spend", "region").to_numpy() if name == "array-regressor" else rows


def main():
    rows = pl.read_parquet("rows.parquet")
    backbone, labels = load_backbone("backbone"), ["a", "b"] * 4
    backbone.source = "models:/churn-backbone/1"  # in place of this machine's path
    scorers = {
        "classifier": TabTransformerClassifier(backbone, positive="a").fit(rows, labels),
        "array-regressor": TabTransformerRegressor(head="linear").fit(
            inputs_of("array-regressor", rows), np.arange(8) / 2
        ),
        "paper-model": load_model("multiclass-mlp"),
        "backbone": load_backbone("backbone").set_output(transform="pandas"),
    }
    scorers["backbone"].source = backbone.source
    Path("pickles").mkdir()
    scores = {}
    for name, scorer in scorers.items():
        joblib.dump(scorer, f"pickles/{name}.joblib.xz")
        scores[name] = scores_of(scorer, inputs_of(name, rows)).reshape(8, -1)[:, :12]
    rounded = {name: values.astype(float).round(6).tolist() for name, values in scores.items()}
    Path("pickles/scores.json").write_text(json.dumps(rounded) + "\n")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    main()
