"""The verdict on each hint, and the baseline of the best single column."""

import numpy as np
import pytest

from tabtransformer.evaluation.baselines import best_column
from tabtransformer.evaluation.hints import check_hints
from tabtransformer.features.encoding import frame_ids
from tabtransformer.labels.hints import hints_of
from tabtransformer.labels.target import Examples, Target

TARGET = Target("y", [0, 1], 1)


@pytest.mark.parametrize(
    ("rate", "copies", "is_grouped"), [(0.5, 1, 0), (0.05, 1, 0), (0.5, 10, 1), (0.5, 4, 0)]
)
def test_an_idle_hint_seldom_gets_a_verdict(backbone, test_rows, rate, copies, is_grouped):
    vocabulary, random, found = backbone.vocabulary, np.random.RandomState(0), []
    hints = hints_of({"spend": "up", "plan": {"pro": "down"}}, vocabulary, TARGET)
    ids, taken = frame_ids(test_rows, vocabulary), np.arange(60).repeat(copies)
    units = taken if is_grouped else np.arange(len(taken))
    for _ in range(200):
        rows = Examples(ids[random.permutation(len(ids))[:60]], 1 * (random.rand(60) < rate))
        checks = check_hints(hints, vocabulary, rows.take(taken), units, units < 0)
        found += [check.support != "too few labels to tell" for check in checks]
    assert np.mean(found) < 0.07


@pytest.mark.parametrize(("column", "cut"), [("spend", 5), ("tenure", 30), ("region", 15)])
def test_the_best_single_column_is_the_one_that_decides(backbone, test_rows, column, cut):
    rows, vocabulary = test_rows.drop_nulls()[:100], backbone.vocabulary
    train = Examples(frame_ids(rows, vocabulary), 1 * (rows[column] > cut).to_numpy())
    assert vocabulary.names[best_column(vocabulary, train)[0]] == column
