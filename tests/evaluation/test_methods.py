from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabtransformer.evaluation.comparison import NEED_CLASSES, Methods, Trials
from tabtransformer.evaluation.metrics import score
from tabtransformer.features.encoding import frame_ids
from tabtransformer.labels.splits import drawn_rows
from tabtransformer.labels.target import Examples, Target
from tabtransformer.pipeline.config import Baseline
from tabtransformer.settings import HeadSettings
from tests.support import customers

LABELS = {
    "binary": pl.col("churned"),
    "multiclass": pl.col("spend").log().clip(0, 2.5).cast(int),
    "regression": 100 + pl.col("spend").log(),
}


def prepared(backbone, task):
    rows = customers(900, seed=3)
    labels = rows.select(LABELS[task]).to_series()
    target = Target.infer(labels, "y")
    ids, labels = frame_ids(rows, backbone.vocabulary), target.encode(labels, "rows")[1]
    methods = Methods(backbone, target, HeadSettings(), 0, unlabeled=ids)
    return methods, Examples(ids[:150], labels[:150]), Examples(ids[150:], labels[150:])


@pytest.mark.parametrize(
    ("method", "task"),
    [
        (method, task)
        for method in Baseline.__args__
        for task in LABELS
        if not (task == "regression" and method in NEED_CLASSES)
    ],
)
def test_every_baseline_learns_every_task(backbone, method, task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    methods, train, test = prepared(backbone, task)
    scores = score(test.labels, methods.fit(method, train)(test.ids))
    if task == "regression":
        assert scores["rmse"] < test.labels.std() / 3
    else:
        assert scores["auc"] > (0.8 if method == "single_column" else 0.88)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["entropy_regularisation", "denoising_autoencoder"])
def test_unlabeled_rows_shape_the_result(backbone, method):
    methods, train, test = prepared(backbone, "binary")
    fewer = replace(methods, unlabeled=train.ids)
    assert (methods.fit(method, train)(test.ids) != fewer.fit(method, train)(test.ids)).any()


def test_trees_take_a_number_that_no_labeled_row_has(backbone):
    methods, train, test = prepared(backbone, "binary")
    train.ids[:, backbone.vocabulary.names.index("tenure")] = 0
    assert score(test.labels, methods.fit("boosted_trees", train)(test.ids))["auc"] > 0.85


@given(st.integers(12, 400), st.floats(0, 1), st.booleans(), st.integers(0, 2**32 - 1))
def test_no_trial_scores_on_its_own_rows_or_exceeds_the_budget(rows, share, regression, seed):
    labels = np.random.RandomState(seed).rand(rows) if regression else np.arange(rows) % 3
    labeled, count = Examples(np.arange(rows)[:, None], labels), 10 + int(share * (rows - 10))
    trials = Trials.plan(labeled, None, count, 3, seed)
    drawn = set(drawn_rows(labels, count, seed))
    for trial in trials.each:
        train, test = trial.train, trial.test
        assert not set(train.ids.ravel()) & set(test.ids.ravel())
        assert len(train.labels) <= count
    first = [set(part.ids.ravel()) for part in (trials.each[0].train, trials.each[0].test)]
    assert drawn == (first[0] | first[1] if trials.cross_validated else first[0])
