"""A regression's intervals are wide where its labels are noisy, and narrow elsewhere."""

import numpy as np
import polars as pl
import pytest

from benchmarks.trust.noise import noisy
from tabtransformer import TabTransformerRegressor, load_model
from tabtransformer.heads.gp import fit, noise
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import export

QUARTER = "Ten times in a quarter"


def drawn(kind, rows, seed=0):
    return noisy(kind, np.random.RandomState(seed), rows)


def fitted(rows, labels):
    return TabTransformerRegressor().fit(rows, labels).model_


@pytest.fixture(scope="module")
def model():
    return fitted(*drawn(QUARTER, 200))


@pytest.mark.parametrize(
    ("kind", "exact_rows"),
    [
        ("Ten times in a tenth", 1000),
        ("Ten times in half", 150),
        ("Growing along a number", 1000),
        ("Skewed, ten times in a quarter", 1000),
    ],
)
def test_noisy_rows_and_quiet_ones_are_held_alike(kind, exact_rows, monkeypatch):
    monkeypatch.setattr(fit, "MOST_ROWS", exact_rows)
    new, truth = drawn(kind, 1500, seed=1)
    low, high = fitted(*drawn(kind, 300)).predict_interval(new).T
    is_noisy = (new["x2"] > 1 if "number" in kind else new["region"] == "a").to_numpy()
    for own in (is_noisy, ~is_noisy):
        assert 0.8 < ((low <= truth) & (truth <= high))[own].mean() < 0.97


def test_widths_are_the_noises_and_a_new_category_gets_a_wide_one(model):
    new = drawn(QUARTER, 20, seed=1)[0]
    rows = pl.concat([new.with_columns(region=pl.lit(each)) for each in "acz"])
    wide, narrow, unknown = np.ptp(model.predict_interval(rows), axis=1).reshape(3, -1).mean(1)
    assert [wide, narrow] == pytest.approx(2 * 1.645 * np.array([5, 0.5]), rel=0.35)
    assert 2 * narrow < unknown


def test_noisy_rows_count_for_less(model, monkeypatch):
    monkeypatch.setattr(noise, "MOST_TERMS", 0)
    new, truth = drawn(QUARTER, 1000, seed=1)
    is_quiet = (new["region"] != "a").to_numpy()
    own, plain = (
        np.square(each.predict(new) - truth)[is_quiet].mean()
        for each in (model, fitted(*drawn(QUARTER, 200)))
    )
    assert own < min(plain, 1.5 * 0.5**2)


@pytest.mark.parametrize("freedom", [3, 100])
def test_even_noise_is_seldom_taken_for_uneven(model, freedom):
    features, random = model.vocabulary.features, np.random.RandomState(0)
    ids = model.network.uncertainty.labeled.numpy()
    found = [noise.chosen_terms(features, ids, random.standard_t(freedom, 200)) for _ in range(30)]
    assert sum(map(bool, found)) <= 6


def test_a_few_large_amounts_do_not_lift_bounds_far_above_them():
    rows, _ = drawn(QUARTER, 60)
    random = np.random.RandomState(0)
    buys = (rows["region"] == "a").to_numpy() & (random.rand(60) < 0.5)
    labels = np.exp(0.1 * random.randn(60)) * np.where(buys, 300, 1)
    model = fitted(rows, labels)
    assert model.link.shift is not None
    assert model.predict_interval(rows).max() < 4 * labels.max()


def test_it_is_stored_exported_and_explained(model, tmp_path):
    new = drawn(QUARTER, 40, seed=1)[0]
    model.save(tmp_path)
    stored, predicted = load_model(tmp_path), model.predict(new)
    np.testing.assert_allclose(stored.predict_interval(new), model.predict_interval(new), atol=1e-4)
    export(stored, tmp_path)
    np.testing.assert_allclose(standalone.score(new, tmp_path), predicted, atol=5e-3)
    total = stored.base_value + stored.explain(new).sum_horizontal()
    np.testing.assert_allclose(total, predicted, atol=1e-3)
