import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, recall_score

from tabtransformer import TabTransformerClassifier, TabTransformerRegressor
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning.fit import fine_tune
from tabtransformer.labels.splits import BY_ROW, Copies, SplitBy
from tabtransformer.labels.target import Examples, Target
from tabtransformer.settings import HeadSettings
from tests.finetuning.test_weights import BACKBONE, NEW, NEW_Y, TASKS, scores, table


def estimator(task, **settings):
    kind = TabTransformerClassifier if task in TASKS[:2] else TabTransformerRegressor
    return kind(BACKBONE, **settings)


def half_four_times(rows):
    """Row numbers, shuffled."""
    times = np.where(np.arange(rows) % 2, 4, 1)
    return np.random.RandomState(0).permutation(np.arange(rows).repeat(times))


def fitted_with_copies(task, rows, **settings):
    (X, y), at = table(rows, task), half_four_times(rows)
    return estimator(task, **settings).fit(X.iloc[at], y[at])


@pytest.mark.parametrize("head", ["gp", "linear", "mlp"])
@pytest.mark.parametrize("task", TASKS)
def test_a_table_that_is_given_twice_is_fitted_as_if_given_once(task, head):
    (X, y), model = table(50, task), estimator(task, head=head, max_epochs=3)
    once = scores(model.fit(X, y))
    assert (scores(model.fit(pd.concat([X, X]), np.tile(y, 2))) == once).all()


@pytest.mark.parametrize(("task", "rows"), [("values", 100), ("skewed", 100), ("skewed", 1300)])
def test_copies_leave_values_and_intervals_right(task, rows):
    fitted, (X, y) = fitted_with_copies(task, rows), table(1000, task, seed=1)
    truth = X["a"] if task == "values" else np.exp(X["a"] / 2) * (np.pi / 4) / np.sin(np.pi / 4)
    assert np.sqrt(np.mean(np.square(fitted.predict(X) - truth))) < 0.4 * y.std()
    assert fitted.predict(X).mean() == pytest.approx(y.mean(), abs=0.15)
    low, high = fitted.predict_interval(X).T
    assert np.mean((low <= y) & (y <= high)) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("task", TASKS[:2])
def test_copies_leave_probabilities_right(task):
    (X, y), plain = table(2000, task, seed=1), estimator(task).fit(*table(200, task))
    chances = fitted_with_copies(task, 200).predict_proba(X)
    assert log_loss(y, chances) < log_loss(y, plain.predict_proba(X)) + 0.03
    assert chances.max(axis=1).mean() == pytest.approx(np.mean(chances.argmax(1) == y), abs=0.05)


def test_an_aim_is_met_beside_copies():
    fitted = fitted_with_copies("binary", 300, threshold={"recall": 0.8})
    assert recall_score(NEW_Y, fitted.predict(NEW)) == pytest.approx(0.8, abs=0.07)


def test_groups_stay_with_their_rows_and_the_model_remembers_every_row():
    (X, y), at = table(60), np.arange(60).repeat(2)
    ids, groups = frame_ids(X, BACKBONE.vocabulary), (np.arange(60) // 6).astype(str)
    target, settings = Target("y", [0, 1], 1), HeadSettings("mlp", max_epochs=3)
    once, twice = (
        fine_tune(BACKBONE, target, rows, settings, 0, split_by=SplitBy(own))
        for rows, own in ((Examples(ids, y), groups), (Examples(ids[at], y[at]), groups[at]))
    )
    assert (once.predict_encoded(ids) == twice.predict_encoded(ids)).all()
    assert len(twice.fitted.contents) == 120


def drawn(shape, label, rows, seed):
    """Independent rows. A shape has each column's number of values, or names a kind of table."""
    random = np.random.RandomState(seed)
    if shape == "products":  # the first column settles the others
        ids = random.zipf(1.3, (rows, 1)) % 100 // [1, 10, 25]
    elif shape == "flags":
        ids = (random.randn(rows, 1) + 0.4 * random.randn(rows, 12) > 0).astype(int)
    elif shape == "unused accounts":
        ids = random.randint(1000, size=(rows, 5)) * (random.rand(rows, 1) < 0.6)
    else:
        ids = random.randint(shape, size=(rows, len(shape)))
    signal = random.randn(1000)[ids[:, 0]]
    noisy = signal + random.randn(rows)
    labels = {
        "classes": np.digitize(noisy, [-1, 1]),
        "rare": (noisy > np.quantile(noisy, 0.95)).astype(int),
        "no noise": signal,
        "amounts": np.exp(noisy) * (random.rand(rows) < 0.3),
    }
    return Examples(ids, labels[label])


@pytest.mark.parametrize("label", ["classes", "rare", "no noise", "amounts"])
@pytest.mark.parametrize(
    "shape", [(30,), (2, 3, 4), (4,) * 5, (50, 20), "products", "flags", "unused accounts"], ids=str
)
def test_rows_that_repeat_by_chance_are_no_copies(shape, label):
    for seed, rows in enumerate([50, 200, 500, 1300] * 3):
        assert Copies.among(drawn(shape, label, rows, seed)) is None


def test_three_trials_of_each_setting_are_no_copies():
    settings, random = np.arange(125).repeat(3), np.random.RandomState(0)
    labels = (settings / 30 + random.randn(375) > 2).astype(int)
    assert Copies.among(Examples(settings[:, None] // [1, 5, 25] % 5, labels)) is None


def test_in_a_coarse_table_only_the_copies_are_merged():
    rows = drawn((2, 3, 4), "amounts", 200, 0)
    twice = rows.take(np.tile(np.arange(200), 2))
    merged = Copies.among(twice).merged(twice)
    assert merged.weights is None
    assert sorted(merged.labels) == sorted(rows.labels)


@pytest.mark.parametrize("seed", range(10))
def test_a_join_of_any_fan_out_is_merged_and_no_fold_tests_on_a_copy(seed):
    rows, random = drawn((100,) * 5, "classes", 80, seed), np.random.RandomState(seed)
    at = random.permutation(np.arange(80).repeat(random.geometric(0.5, 80)))
    joined = rows.take(at).weighted(random.rand(len(at)) + 1)
    copies = Copies.among(joined)
    merged, kept = copies.merged(joined), at[copies.kept]
    assert sorted(kept) == list(range(80))
    due = np.bincount(at, joined.weights)[kept]
    np.testing.assert_allclose(merged.weights, due / due.mean() * joined.weights.mean())
    folds = copies.folds(BY_ROW.folds(joined.labels, seed), joined.labels)
    assert len(folds) >= 3
    for train, test in folds:
        assert sorted([*train, *test]) == list(range(80))


def test_two_rows_that_are_there_hundreds_of_times_leave_the_others_mean_right():
    (X, y), at = table(1000, "skewed"), np.append(np.arange(1000), [0, 1] * 200)
    fitted, (X, y) = estimator("skewed").fit(X.iloc[at], y[at]), table(1000, "skewed", seed=1)
    assert fitted.predict(X).mean() == pytest.approx(y.mean(), abs=0.15)
    assert fitted.score(X, y) > 0.3


@pytest.mark.parametrize(("rows", "seed"), [(400, 0), (1400, 0), (1400, 3)])
def test_unused_accounts_do_not_hide_the_noise_of_the_others(rows, seed):
    (X, y), is_unused = table(rows, "skewed", seed=seed), np.arange(rows) < 0.7 * rows
    X.loc[is_unused], y[is_unused] = [0, 0, "p"], 0
    X["c"] = np.random.RandomState(5).randn(rows) * ~is_unused
    fitted, (new, truth) = TabTransformerRegressor().fit(X, y), table(1000, "skewed", seed=1)
    new["c"] = np.random.RandomState(6).randn(1000)
    assert fitted.predict(X[:1]) < 0.1
    assert fitted.score(new, truth) > 0.4
    low, high = fitted.predict_interval(new).T
    assert np.mean((low <= truth) & (truth <= high)) > 0.85
