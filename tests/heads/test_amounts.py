"""A regression predicts each segment's mean, whatever is odd about a few of its labels."""

import numpy as np
import polars as pl
import pytest

from benchmarks.trust.amounts import amounts
from tabtransformer import TabTransformerRegressor, load_model
from tabtransformer.features.encoding import frame_ids
from tabtransformer.heads import student
from tabtransformer.heads.gp import fit
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import distil, export


def drawn(kind, rows, seed=0):
    return amounts(kind, np.random.RandomState(seed), rows)


def fitted(rows, labels, head="gp"):
    return TabTransformerRegressor(head=head, max_epochs=5).fit(rows, labels).model_


@pytest.mark.parametrize("exact_rows", [1000, 200])
@pytest.mark.parametrize("kind", ["Many zeros", "Unequal spreads"])
def test_each_segment_gets_its_mean_and_its_interval(kind, exact_rows, monkeypatch):
    monkeypatch.setattr(fit, "MOST_ROWS", exact_rows)
    (rows, labels), (new, truth) = drawn(kind, 500), drawn(kind, 2000, seed=1)
    model = fitted(rows, labels)
    predicted, (low, high) = model.predict(new), model.predict_interval(new).T
    for segment in (True, False):
        own, labeled = ((each["segment"] == segment).to_numpy() for each in (new, rows))
        assert predicted[own].mean() == pytest.approx(labels[labeled].mean(), rel=0.2)
        assert 0.8 < ((low <= truth) & (truth <= high))[own].mean() < 0.97


def test_segments_that_stray_alike_but_to_opposite_sides_get_their_means():
    random = np.random.RandomState(0)
    rows = pl.DataFrame({"kind": random.choice(["seldom", "mostly"], 600), "x": random.randn(600)})
    is_seldom = (rows["kind"] == "seldom").to_numpy()
    buys = random.rand(600) < np.where(is_seldom, 0.15, 0.85)
    labels = buys * np.where(is_seldom, 500, 100) * np.exp(0.4 * rows["x"].to_numpy())
    predicted = fitted(rows, labels).predict(rows)
    for own in (is_seldom, ~is_seldom):
        assert predicted[own].mean() == pytest.approx(labels[own].mean(), rel=0.15)


@pytest.mark.parametrize("odd", [-20.0, 0.0])
def test_one_label_at_or_below_zero_changes_little(odd):
    (rows, labels), (new, _) = drawn("A steep trend", 150), drawn("A steep trend", 500, seed=1)
    before = fitted(rows, labels)
    labels[labels.argmin()] = odd
    after = fitted(rows, labels)
    for scores in (lambda model: model.predict(new), lambda model: model.predict_interval(new)):
        assert np.quantile(np.abs(scores(after) / scores(before) - 1), 0.9) < 0.1


@pytest.mark.parametrize("head", ["linear", "mlp"])
def test_one_negative_label_leaves_the_floor(head):
    (rows, labels), (new, _) = drawn("A steep trend", 150), drawn("A steep trend", 500, seed=1)
    labels[0] = -20
    model = fitted(rows, labels, head)
    assert model.predict(new).min() >= model.link.floor > 0


@pytest.mark.parametrize("head", ["gp", "linear"])
def test_a_small_segment_of_refunds_is_predicted_below_zero(head):
    rows, labels = drawn("Additive", 400)
    is_refund = np.arange(400) < 7
    rows = rows.with_columns(refund=is_refund)
    predicted = fitted(rows, np.where(is_refund, -labels, labels), head).predict(rows)
    assert predicted[is_refund].mean() < -0.3 * labels[is_refund].mean()


@pytest.mark.parametrize("head", ["gp", "linear"])
@pytest.mark.parametrize("wild", [[123_456.0], [99_999.0] * 4])
def test_a_typo_or_a_code_among_the_labels_is_left_out(head, wild):
    rows, labels = drawn("Additive", 100)
    labels[: len(wild)] = np.nan
    clean = fitted(rows, labels, head).predict(rows)
    labels[: len(wild)] = wild
    with pytest.warns(UserWarning, match=f"in {len(wild)} of 100 rows"):
        np.testing.assert_allclose(fitted(rows, labels, head).predict(rows), clean)


@pytest.mark.filterwarnings("ignore:In the training data")
def test_rare_large_claims_stay_in_the_mean():
    rows, labels = drawn("Additive", 200)
    labels[:6] = 1e5 * np.arange(2, 8)
    assert fitted(rows, labels).predict(rows).mean() == pytest.approx(labels.mean(), rel=0.3)


def test_unequal_spreads_are_stored_exported_explained_and_distilled(tmp_path, monkeypatch):
    monkeypatch.setattr(student, "TAUGHT_ROWS", 4000)
    monkeypatch.setattr(student, "STEPS", 300)
    (rows, labels), (new, _) = drawn("Many zeros", 200), drawn("Many zeros", 1000, seed=1)
    fitted(rows, labels).save(tmp_path)
    model = load_model(tmp_path)
    assert model.link.tilt > 0.1
    predicted = model.predict(new)
    export(model, tmp_path)
    np.testing.assert_allclose(standalone.score(new, tmp_path), predicted, rtol=2e-3)
    parts = model.explain(new[:40])
    np.testing.assert_allclose(model.base_value + parts.sum_horizontal(), predicted[:40], 1e-4)
    fast = distil(model, frame_ids(new, model.vocabulary))[0]
    assert np.abs(fast.predict(new) / predicted - 1).mean() < 0.1
