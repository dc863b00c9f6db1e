"""The default head: its mathematics against references, and what it must be able to learn."""

import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import logit
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, r2_score, roc_auc_score

from benchmarks.accuracy.rules import rule_table
from tabtransformer import TabTransformerClassifier, TabTransformerRegressor, load_model
from tabtransformer.features.encoding import frame_ids
from tabtransformer.heads.gp import fit
from tabtransformer.heads.gp import posterior as exact
from tabtransformer.heads.gp.basis import basis_for, embedded
from tabtransformer.heads.gp.posterior import Posterior, Sites, fitted_posterior
from tabtransformer.heads.gp.process import FittedProcess
from tests.support import customers, pretrained_backbone


def fitted(backbone, rows, targets, signs):
    labeled = embedded(backbone.encoders, frame_ids(rows, backbone.vocabulary))
    basis = basis_for(backbone, labeled)
    design = basis.design(labeled)
    return basis, design, fitted_posterior(basis, design, torch.tensor(targets).float(), signs)


@pytest.mark.parametrize(("outputs", "signs"), [(1, False), (1, True), (3, True)])
def test_the_stored_head_is_the_posterior_mean(backbone, test_rows, outputs, signs):
    rows = customers(60, seed=outputs)
    targets = np.log(rows["spend"].to_numpy()) + np.random.RandomState(0).randn(outputs, 60) - 2
    basis, design, posterior = fitted(backbone, rows, np.sign(targets) if signs else targets, signs)
    tensors = exact.head_tensors(basis, design, posterior, signs)
    head = FittedProcess(basis.sizes, outputs > 1, conditions=basis.conditions, **tensors)
    ids = frame_ids(test_rows, backbone.vocabulary)
    mean = posterior.at(basis.design(embedded(backbone.encoders, ids)), design)[0].T
    mean = mean * posterior.probit_scale() if signs else mean
    expected = torch.special.log_ndtr(mean) if outputs > 1 else mean
    stored = head(backbone.encoders(torch.tensor(ids)), torch.tensor(ids))
    torch.testing.assert_close(stored, expected, atol=2e-3, rtol=1e-3)


def test_expectation_propagation_finds_the_posterior_mean_and_variance(backbone):
    signs, random = np.array([[1.0, -1, 1, -1, -1]]), np.random.RandomState(0)
    _, design, posterior = fitted(backbone, customers(5), signs, True)
    prior, targets = posterior.prior, torch.tensor(signs).float()
    covariance = prior.covariance(design, design)
    draws = random.multivariate_normal(prior.mean(design)[0], covariance[0], 400_000)
    weights = norm.cdf(signs * draws).prod(axis=1)
    expected = np.average(draws, axis=0, weights=weights)
    sites = Sites.of_signs(targets)
    for _ in range(20):
        sites = (posterior := Posterior.of(prior, design, covariance, sites)).better_sites(targets)
    mean, variance = posterior.at(design, design)
    np.testing.assert_allclose(mean[0], expected, atol=0.03)
    spread = np.average((draws - expected) ** 2, axis=0, weights=weights)
    np.testing.assert_allclose(variance[0], spread, rtol=0.1)


def test_a_fit_ignores_the_order_of_rows_and_the_names_of_classes(backbone, test_rows):
    rows = customers(80, seed=4)
    leaves = (rows["churned"] == rows["churned"][0]).to_numpy()
    first = TabTransformerClassifier(backbone).fit(rows, leaves).predict_proba(test_rows)
    other = TabTransformerClassifier(backbone).fit(rows[::-1], ~leaves[::-1])
    np.testing.assert_allclose(other.predict_proba(test_rows)[:, ::-1], first, atol=1e-3)


def test_a_rare_class_that_follows_one_threshold_is_found_with_fifty_labels(rules):
    table, backbone = rules
    labels = (table["number_4"] > 0.85).to_numpy()
    fitted = TabTransformerClassifier(backbone).fit(table[:50], labels[:50])
    assert roc_auc_score(labels[1000:], fitted.predict_proba(table[1000:])[:, 1]) > 0.97


@pytest.fixture(params=["exact", "low rank"])
def either_path(request, monkeypatch):
    if request.param == "low rank":
        monkeypatch.setattr(fit, "MOST_ROWS", 200)


@pytest.fixture(scope="module")
def rules():
    table = rule_table(seed=50, rows=4000, rare=False)
    return table, pretrained_backbone(table.drop("label"))


def test_it_learns_rules_that_a_linear_head_misses_and_is_calibrated(rules, either_path):
    table, backbone = rules
    train, test = table[:400], table[1000:]
    ours, linear = (
        TabTransformerClassifier(backbone, head=head).fit(train, train["label"]).predict_proba(test)
        for head in ("auto", "linear")
    )
    labels = test["label"].to_numpy()
    assert roc_auc_score(labels, ours[:, 1]) > roc_auc_score(labels, linear[:, 1]) + 0.05
    assert log_loss(labels, ours) < log_loss(labels, linear) - 0.05
    slope = LogisticRegression().fit(logit(ours[:, 1:]), labels).coef_.item()
    assert 0.7 < slope < 1.4


def test_labels_that_are_noise_cost_little_over_the_base_rate(rules):
    table, backbone = rules
    labels = np.random.RandomState(0).rand(len(table)) < 0.3
    fitted = TabTransformerClassifier(backbone).fit(table[:200], labels[:200])
    base_rate = log_loss(labels[200:], np.full(len(table) - 200, 0.3))
    assert log_loss(labels[200:], fitted.predict_proba(table[200:])) < base_rate + 0.05


def bill(frame):
    noise = np.random.RandomState(len(frame)).randn(len(frame))
    return 1e6 + 3 * frame["spend"].to_numpy() + 40 * (frame["plan"] == "pro").to_numpy() + noise


def test_a_regression_follows_values_and_reloads(backbone, test_rows, either_path, tmp_path):
    train = customers(300, seed=1)
    fitted = TabTransformerRegressor(backbone).fit(train, bill(train))
    assert r2_score(bill(test_rows), fitted.predict(test_rows)) > 0.97
    fitted.model_.save(tmp_path)
    assert (load_model(tmp_path).predict(test_rows) == fitted.predict(test_rows)).all()


def test_a_regression_with_no_noise_and_repeated_rows(backbone):
    rows = customers(40).sample(400, with_replacement=True, seed=0)
    labels = (rows["plan"] == "pro").cast(float) * rows["autopay"].cast(float)
    assert TabTransformerRegressor(backbone).fit(rows, labels.to_numpy()).score(rows, labels) > 0.99


def test_several_classes(backbone, test_rows, either_path):
    def tier(frame):
        return np.digitize(frame["spend"], [2, 5, 12]) * (frame["plan"] != "team").to_numpy()

    train = customers(300, seed=1)
    assert (
        TabTransformerClassifier(backbone).fit(train, tier(train)).score(test_rows, tier(test_rows))
        > 0.9
    )


def test_many_labels_find_single_ids_that_differ(rules, monkeypatch):
    monkeypatch.setattr(fit, "MOST_ROWS", 100)
    random = np.random.RandomState(0)
    rows = pl.DataFrame({"code": random.randint(200, size=5000) / 2, "other": random.rand(5000)})
    labels = (random.rand(200) < 0.5)[(2 * rows["code"]).cast(int).to_numpy()]
    fitted = TabTransformerClassifier(pretrained_backbone(rows)).fit(rows[:4000], labels[:4000])
    assert fitted.score(rows[4000:], labels[4000:]) > 0.97


@pytest.mark.parametrize("labels", [[0, 1], [0, 1, 2, 0], [0.5, 1.5, 9.0]])
def test_very_few_rows_even_identical_ones_give_finite_scores(backbone, test_rows, labels):
    kind = TabTransformerRegressor if isinstance(labels[0], float) else TabTransformerClassifier
    for rows in (test_rows[: len(labels)], test_rows[[0] * len(labels)]):
        model = kind(backbone).fit(rows, labels).model_
        assert np.isfinite(model.predict_encoded(frame_ids(test_rows, model.vocabulary))).all()


def test_idle_embeddings_are_skipped_but_stay_stored(backbone, test_rows, monkeypatch, tmp_path):
    rows, ids = customers(200), frame_ids(test_rows, backbone.vocabulary)

    def model_with(share):
        monkeypatch.setattr("tabtransformer.heads.gp.head.IDLE_SHARE", share)
        return TabTransformerClassifier(backbone).fit(rows.drop("churned"), rows["churned"]).model_

    whole = model_with(0)
    model_with(100).save(tmp_path)
    skipping = load_model(tmp_path)
    assert whole.network.head.needs_embeddings
    assert (skipping.backbone.embed(test_rows) == backbone.embed(test_rows)).all()
    low, high = skipping.predict_interval(test_rows).T
    scores = [each.network.head.latent for each in (whole, skipping)]
    labeled = torch.tensor(frame_ids(rows, backbone.vocabulary))
    means = [each(backbone.encoders(labeled), labeled).mean(dim=0) for each in scores]
    torch.testing.assert_close(*means, atol=1e-4, rtol=0)
    skipping.network.encoders.forward = None
    chances = skipping.predict_encoded(ids)[:, 1]
    assert ((low <= chances) & (chances <= high)).all()
    for member in skipping.network.encoders.each():
        member.contextualise = None
    explained = skipping.explain(test_rows).to_numpy().sum(axis=1)
    assert np.ptp(np.log(chances / (1 - chances)) - explained) < 1e-3  # the base value is left


def test_embeddings_stay_where_they_are_large_beside_the_noise(backbone):
    rows = customers(300).drop("churned")
    slight = backbone.embed(rows)[:, 0]
    values = 100 * rows["autopay"].to_numpy() + 3 * slight / slight.std()
    model = TabTransformerRegressor(backbone).fit(rows, pl.Series("value", values)).model_
    assert model.network.head.needs_embeddings
