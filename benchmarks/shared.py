"""Does a shared backbone serve a label that is one of its columns?

    python -m benchmarks.shared DATA WORK [validation]

DATA is the folder of benchmarks/accuracy. Each label is fitted on a backbone that has it, masked,
and on one that was pretrained without it. Both get the same ten draws of 200 labels. They are
scored on new rows, and on rows whose label the shared backbone saw in pretraining.
"""

import runpy
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score, root_mean_squared_error

from benchmarks.accuracy.recipe import stamp
from benchmarks.accuracy.splits import Split
from benchmarks.pages import markdown
from tabtransformer import TabTransformerClassifier, TabTransformerRegressor
from tabtransformer.scoring.backbone import Backbone

TABLE, LABELS = "hotel_bookings", {"adr": "RMSE", "is_repeated_guest": "AUC"}
BUDGET, DRAWS, SCORED_ROWS = 200, 10, 10_000


def backbone_without(split: Split, label: str) -> Backbone:
    data = split.spec | {"unlabeled": "data/unlabeled", "ignore": [label]}
    for role in ("categorical", "numeric"):
        data[role] = [name for name in data[role] if name != label]
    return split.pretrain(f"without-{label}", data=data)[0]


def scores(
    backbone: Backbone, label: str, train: pl.DataFrame, scored: Iterable[pl.DataFrame]
) -> list[float]:
    """Fit the public estimator, and score each set of rows without the label's column."""
    rows = train.select(backbone.vocabulary.columns)
    if LABELS[label] == "RMSE":
        predict = TabTransformerRegressor(backbone).fit(rows, train[label]).predict
        return [root_mean_squared_error(new[label], predict(new.drop(label))) for new in scored]
    chances = TabTransformerClassifier(backbone).fit(rows, train[label]).predict_proba
    return [100 * roc_auc_score(new[label], chances(new.drop(label))[:, 1]) for new in scored]


def compare(split: Split, label: str, scored_on: str) -> Iterator[list[str]]:
    """Yield the table's lines: both mean scores, and their paired difference with its error."""
    draws = runpy.run_path(str(split.source / "split.py"))["label_draws"]
    backbones = split.pretrain("default")[0], backbone_without(split, label)
    sets = {"New": scored_on, "Pretrained on": "train"}
    scored = [split.rows(name).head(SCORED_ROWS) for name in sets.values()]
    found = [
        [scores(backbone, label, train, scored) for backbone in backbones]
        for train in islice(draws(split.rows("train"), label, BUDGET), DRAWS)
    ]
    for rows, (shared, own) in zip(sets, np.transpose(found), strict=True):
        error = np.std(shared - own, ddof=1) / DRAWS**0.5
        means = f"{shared.mean():.2f}", f"{own.mean():.2f}"
        difference = f"{np.mean(shared - own):+.2f} ± {error:.2f}"
        yield [f"`{label}`, {LABELS[label]}", rows, *means, difference]


def main(data: str, work: str, scored_on: str = "test") -> None:
    split = Split(TABLE, Path(data), Path(work))
    header = "Label", "Scored rows", "Shared backbone", "Pretrained without it", "Difference"
    lines = [line for label in LABELS for line in compare(split, label, scored_on)]
    print(markdown(header, lines))
    print(f"\nStamp: {stamp('default', 'diamonds')}")  # that table's covers regression too


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
