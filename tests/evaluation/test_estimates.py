import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, ndtr

from tabtransformer.evaluation.metrics import (
    Estimate,
    Predictions,
    TrialPredictions,
    proportion,
    score,
)


def ranked(random, positives, rows, separation=1.0, repeats=1):
    """Predictions whose true AUC is ndtr(separation / sqrt(2)). Each row comes `repeats` times."""
    labels = (np.arange(rows) < positives).astype(int)
    chances = expit(random.randn(rows) + separation * labels)
    once = Predictions(labels, np.stack([1 - chances, chances], axis=1), np.arange(rows))
    return once.take(np.repeat(np.arange(rows), repeats))


@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 2, 3]))
def test_an_estimate_is_scikit_learns_score_and_lies_in_its_interval(seed, classes):
    random = np.random.RandomState(seed)
    labels, predicted = random.randn(2, 30)
    if classes:
        labels, counts = np.arange(30) % classes, random.randint(1, 4, (30, classes))
        predicted = counts / counts.sum(axis=1, keepdims=True)  # with ties
    scored = TrialPredictions([Predictions(labels, predicted, np.arange(30))])
    for metric, value in score(labels, predicted).items():
        estimate = scored.estimate(metric)
        assert estimate.low < estimate.value == pytest.approx(value)
        assert estimate.value < estimate.high


@pytest.mark.parametrize(("positives", "rows", "repeats"), [(4, 50, 1), (60, 200, 1), (15, 40, 9)])
def test_nine_in_ten_intervals_hold_the_true_auc(positives, rows, repeats):
    random, truth = np.random.RandomState(0), ndtr(1.5 / 2**0.5)
    each = [
        TrialPredictions([ranked(random, positives, rows, 1.5, repeats)]).estimate("auc")
        for _ in range(300)
    ]
    assert 0.86 < np.mean([own.low <= truth <= own.high for own in each]) < 0.97


def test_a_perfect_ranking_of_three_positives_is_no_certainty():
    estimate = TrialPredictions([ranked(np.random.RandomState(0), 3, 50, 20)]).estimate("auc")
    assert (estimate.value, estimate.high) == (1, 1)
    assert estimate.low < 0.85


def test_a_difference_is_paired_and_counts_what_the_draws_add():
    random = np.random.RandomState(0)
    rows = ranked(random, 100, 300)

    def moved(by):
        chances = rows.predicted[:, 1] + by * rows.labels
        return Predictions(rows.labels, np.stack([1 - chances, chances], axis=1), rows.units)

    theirs, ours = TrialPredictions([rows] * 3), TrialPredictions([moved(0.01)] * 3)
    assert ours.estimate("auc").low < theirs.estimate("auc").value
    assert ours.minus(theirs, "auc").at().low > 0
    assert TrialPredictions([moved(0.1), moved(-0.06), rows]).minus(theirs, "auc").at().low < 0


def test_folds_whose_models_have_other_scales_are_not_mixed():
    first, second = (ranked(np.random.RandomState(seed), 10, 30, 20) for seed in (0, 1))
    second = Predictions(second.labels, second.predicted / 1000, second.units + 30)
    assert TrialPredictions([first, second], are_folds=True).estimate("auc").value == 1


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        (Estimate(0.6946, 0.46, 0.88), "0.7 (0.5 to 0.9)"),
        (Estimate(0.6946, 0.64, 0.74), "0.69 (0.64 to 0.74)"),
        (Estimate(0.89712, 0.8921, 0.9018), "0.897 (0.892 to 0.902)"),
        (Estimate(1374.2, 1290.7, 1461.3), "1,370 (1,290 to 1,460)"),
        (Estimate(-0.0001, -0.03, 0.03), "0.00 (-0.03 to 0.03)"),
    ],
)
def test_it_shows_no_more_digits_than_it_deserves(estimate, text):
    assert str(estimate) == text


def test_a_proportion_has_wilsons_interval():
    assert proportion(np.arange(20) < 5, np.arange(20)).percent == "25% (13% to 43%)"
    assert proportion(np.zeros(10, bool), np.arange(10)).percent == "0% (0% to 21%)"
