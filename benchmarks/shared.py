"""Does a shared backbone serve a label that is one of its columns?

    python -m benchmarks.shared DATA WORK [validation]

DATA is the folder of benchmarks/accuracy. Each label is fitted on a backbone that has it, masked,
and on one that was pretrained without it. Both get the same ten draws of 200 labels.
"""

import runpy
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score, root_mean_squared_error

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


def score(backbone: Backbone, label: str, train: pl.DataFrame, scored: pl.DataFrame) -> float:
    """Fit the public estimator, and score rows that lack the label's column."""
    rows = train.select(backbone.vocabulary.columns)
    new, truth = scored.drop(label), scored[label]
    if LABELS[label] == "RMSE":
        predicted = TabTransformerRegressor(backbone).fit(rows, train[label]).predict(new)
        return float(root_mean_squared_error(truth, predicted))
    chances = TabTransformerClassifier(backbone).fit(rows, train[label]).predict_proba(new)
    return 100 * float(roc_auc_score(truth, chances[:, 1]))


def compare(split: Split, label: str, scored_on: str) -> list[str]:
    """Return a line of the table: both mean scores, and their paired difference with its error."""
    draws = runpy.run_path(str(split.source / "split.py"))["label_draws"]
    backbones = split.pretrain("default")[0], backbone_without(split, label)
    scored = split.rows(scored_on).head(SCORED_ROWS)
    shared, own = np.transpose(
        [
            [score(backbone, label, train, scored) for backbone in backbones]
            for train in islice(draws(split.rows("train"), label, BUDGET), DRAWS)
        ]
    )
    error = np.std(shared - own, ddof=1) / DRAWS**0.5
    means = f"{shared.mean():.2f}", f"{own.mean():.2f}"
    return [f"`{label}`, {LABELS[label]}", *means, f"{np.mean(shared - own):+.2f} ± {error:.2f}"]


def main(data: str, work: str, scored_on: str = "test") -> None:
    split = Split(TABLE, Path(data), Path(work))
    header = "Label", "Shared backbone", "Pretrained without it", "Difference"
    print(markdown(header, [compare(split, label, scored_on) for label in LABELS]))


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
