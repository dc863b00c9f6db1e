"""On the core tables: the head's share of scoring, and the distilled model beside CatBoost."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from benchmarks.accuracy.draws import encoded
from benchmarks.accuracy.splits import Split
from benchmarks.accuracy.studies import CORE, short_backbone
from benchmarks.scale.rivals import catboost_on, for_catboost
from tabtransformer import TabTransformerClassifier
from tabtransformer.evaluation import speed
from tabtransformer.scoring import export, standalone
from tabtransformer.scoring.export import distil

SLOW_ROWS, FAST_ROWS, TURNS = 2048, 100_000, 5


def _rates(rows: int, *calls: Callable[[], object]) -> list[float]:
    """They take turns, and each one's best CPU time counts."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(TURNS):
        for own, call in zip(seconds, calls, strict=True):
            began = time.process_time()
            call()
            own.append(time.process_time() - began)
    return [rows / min(own) for own in seconds]


def _measure(split: Split) -> tuple[list[str], list[str]]:
    backbone, label, train = short_backbone(split), split.spec["label"], split.rows("labels/500-0")
    model = (
        TabTransformerClassifier(backbone)
        .fit(train[backbone.vocabulary.columns], train[label])
        .model_
    )
    test = split.rows("test")
    rows = test.sample(FAST_ROWS, with_replacement=True, seed=0).drop(label)
    scorers = backbone.embed, model.predict_proba
    encoders, whole = _rates(SLOW_ROWS, *(partial(each, rows[:SLOW_ROWS]) for each in scorers))
    head = [split.table, f"{encoders:,.0f}", f"{whole / encoders:.0%}"]

    fast = distil(model, encoded(split, backbone, "train").ids)[0]
    aucs = (100 * roc_auc_score(test[label], m.predict_proba(test)[:, 1]) for m in (model, fast))
    trees, frame = catboost_on(train, label, split.spec), for_catboost(rows, split.spec)
    with tempfile.TemporaryDirectory() as folder:
        export.export(fast, Path(folder))
        rates = _rates(
            FAST_ROWS,
            partial(fast.predict_proba, frame),
            partial(standalone.score, frame, Path(folder)),
            partial(trees.predict_proba, frame, thread_count=1),
        )
    return head, [split.table, *(f"{auc:.1f}" for auc in aucs), *(f"{r / 1e3:,.0f}" for r in rates)]


def scoring(source: Path, work: Path) -> str:
    torch.set_num_threads(1)
    with threadpool_limits(1):
        heads, students = zip(*(_measure(Split(name, source, work)) for name in CORE), strict=True)
    first = "Table", "Encoders, rows/s", "The model"
    second = "Table", "AUC", "Distilled", "`load_model`", "`score.py`", "CatBoost"
    return f"{speed.table(first, heads)}\n\n{speed.table(second, students)}"
