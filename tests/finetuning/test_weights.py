import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy.special import expit, logit
from sklearn.metrics import precision_score, recall_score
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tabtransformer import TabTransformerClassifier, TabTransformerRegressor
from tabtransformer.errors import UserError
from tabtransformer.heads.gp import fit as gp
from tabtransformer.labels.splits import thinned
from tabtransformer.labels.target import Examples

TASKS = ["binary", "multiclass", "values", "skewed"]
FORMS = ["gp", "low rank", "linear", "mlp"]


def table(rows, task="binary", seed=0, slope=1.0):
    random = np.random.RandomState(seed)
    X = pd.DataFrame({"a": random.randn(rows), "b": random.randn(rows)})
    X["kind"] = random.choice(list("pqr"), rows)
    signal, noise = slope * X["a"].to_numpy(), random.logistic(size=rows) / 2
    return X, {
        "binary": (signal + noise > 0.7).astype(int),
        "multiclass": np.digitize(signal + noise, [-0.7, 0.7]),
        "values": signal + noise,
        "skewed": np.exp((signal + noise) / 2),
    }[task]


NEW, NEW_Y = table(2000, seed=1)
BACKBONE = TabTransformerClassifier(head="linear").fit(NEW, NEW_Y).backbone_


def classifier(head="linear", **settings):
    return TabTransformerClassifier(BACKBONE, head=head, **settings)


def scores(fitted, rows=NEW[:300]):
    """The last class's probability, or the value."""
    is_classifier = hasattr(fitted, "predict_proba")
    return fitted.predict_proba(rows)[:, -1] if is_classifier else fitted.predict(rows)


@pytest.fixture(params=TASKS)
def task(request):
    return request.param


@pytest.fixture(params=FORMS)
def fit(request, task, monkeypatch):
    form = request.param
    if form == "low rank":
        monkeypatch.setattr(gp, "MOST_ROWS", 60)
    kind = TabTransformerClassifier if task in TASKS[:2] else TabTransformerRegressor
    estimator = kind(BACKBONE, head="gp" if form == "low rank" else form, max_epochs=8)
    return lambda X, y, weights=None: sklearn.clone(estimator).fit(X, y, sample_weight=weights)


def test_ones_change_nothing_and_a_zero_leaves_its_row_out(fit, task):
    X, y = table(100, task)
    kept = np.arange(100) % 5 > 0
    assert (scores(fit(X, y, 1.0 * kept)) == scores(fit(X[kept], y[kept]))).all()


def test_the_heavy_rows_decide(fit, task):
    """Half the rows say the opposite of the others."""
    (X, y), (others, opposite) = table(80, task), table(80, task, seed=2, slope=-1)
    X, y, first = pd.concat([X, others]), np.append(y, opposite), np.arange(160) < 80
    for weights, sign in (np.where(first, 900, 9), 1), (np.where(first, 1e-9, 0.1), -1):
        assert sign * np.corrcoef(scores(fit(X, y, weights)), NEW["a"][:300])[0, 1] > 0.55


def test_a_whole_weight_is_like_so_many_rows_of_its_kind(fit, task):
    X, y = table(600, task)
    is_high = y >= np.quantile(y, 0.75)
    kept = ~is_high | (np.arange(600) % 4 == 0)  # each high one that is kept stands for four
    X, y, is_high = X[kept][:200], y[kept][:200], is_high[kept][:200]
    weights, target = np.where(is_high, 4, 1), y if y.dtype == float else y == y.max()
    due, plain = np.average(target, weights=weights), target.mean()
    found = np.average(scores(fit(X, y, weights), X), weights=weights)
    assert abs(found - due) < 0.4 * (due - plain)


def test_the_linear_head_takes_small_weights_as_repeats_and_is_not_made_certain_by_large_ones():
    X, y = table(80)
    weights = np.random.RandomState(0).randint(5, size=80)
    repeated = classifier().fit(X.loc[X.index.repeat(weights)], y.repeat(weights))
    weighted, large = (classifier().fit(X, y, sample_weight=k * weights) for k in (1, 1000))
    np.testing.assert_allclose(scores(weighted), scores(repeated), atol=0.01)
    assert logit(scores(large)).std() < 2 * logit(scores(weighted)).std()


@pytest.mark.parametrize("fit", FORMS[:2], indirect=True)
def test_survey_weights_do_not_make_the_gp_head_surer(fit, task):
    X, y = table(120, task)
    weights = np.random.RandomState(0).lognormal(size=120)
    plain, small, large = (
        fit(X, y, each).predict_interval(NEW[:100]) for each in (None, weights, 4096 * weights)
    )
    np.testing.assert_allclose(large, small, rtol=1e-3, atol=1e-3)
    assert 0.8 < np.diff(large).mean() / np.diff(plain).mean() < 2


@pytest.mark.parametrize("fit", FORMS[:3], indirect=True)
def test_one_row_may_outweigh_all_others(fit, task):
    X, y = table(70, task)
    assert np.isfinite(scores(fit(X, y, np.where(np.arange(70) == 3, 1e30, 1)))).all()


def test_a_row_of_no_weight_gives_neither_a_category_nor_a_class():
    X, y = table(60)
    X.loc[:4, "kind"], y[:5] = "other", 2
    weighted = TabTransformerClassifier().fit(X, y, sample_weight=y < 2)
    assert weighted.model_.digest == TabTransformerClassifier().fit(X[5:], y[5:]).model_.digest


def test_weights_stay_with_their_rows_where_labels_are_null():
    X, y = table(60)
    weights, gaps = np.arange(1.0, 61), np.where(np.arange(60) < 9, None, y)
    with_gaps = classifier().fit(X, gaps, sample_weight=pd.Series(weights, index=range(60, 0, -1)))
    assert (
        scores(with_gaps) == scores(classifier().fit(X[9:], y[9:], None, None, weights[9:]))
    ).all()


@pytest.mark.parametrize("seed", range(20))
def test_thinning_keeps_each_class_in_proportion_and_no_row_twice(seed):
    random = np.random.RandomState(seed)
    labels, weights = random.randint(4, size=200), random.lognormal(sigma=seed / 4, size=200)
    kept = thinned(Examples(labels[:, None], labels).weighted(weights))
    assert kept[weights >= weights.mean()].all()
    due = np.bincount(labels, (weights / weights.mean()).clip(max=1))
    assert (np.bincount(labels[kept]) == np.ceil(due)).all()


@pytest.mark.parametrize("head", ["gp", "linear", "mlp"])
def test_class_weights_are_factors_on_the_rows_weights(head):
    X, y = table(90)
    own, names = np.arange(90) % 3 + 1.0, np.array(["ok", "bad"])[y]
    totals = np.bincount(y, own)

    def fitted(weights, **settings):
        return scores(classifier(head, max_epochs=3, **settings).fit(X, names, None, None, weights))

    for given, factors in ("balanced", totals.mean() / totals), ({"bad": 4}, np.array([1, 4])):
        np.testing.assert_allclose(
            fitted(own, class_weight=given), fitted(own * factors[y]), atol=1e-4
        )
    assert (fitted(None, class_weight={"ok": 1}) == fitted(None)).all()


def test_a_class_of_no_weight_is_never_predicted_and_a_fold_may_lack_a_class():
    X, y = table(90, "multiclass")
    fitted = classifier("gp", class_weight={0: 1, 1: 1, 2: 0, 3: 5}).fit(X, y)
    assert fitted.classes_.tolist() == [0, 1, 2]
    assert set(fitted.predict(NEW)) == {0, 1}


def test_a_base_rate_has_the_last_word():
    X, y = table(300)
    weights = np.where(X["a"] > 0, 3, 1)
    fitted = classifier("gp", base_rate=0.1, class_weight="balanced")
    chances = scores(fitted.fit(X, y, sample_weight=weights), X)
    within = [np.average(chances[y == c], weights=weights[y == c]) for c in (0, 1)]
    assert np.dot(within, [0.9, 0.1]) == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(
    ("aim", "metric"), [({"precision": 0.7}, precision_score), ({"recall": 0.8}, recall_score)]
)
def test_an_aim_counts_rows_by_their_own_weights_and_not_by_their_classes(aim, metric):
    X, y = table(1500)
    kept, (due,) = (y == 1) | (np.arange(1500) % 5 == 0), aim.values()
    survey = classifier(threshold=aim, C=0.1).fit(X[kept], y[kept], None, None, 5 - 4 * y[kept])
    tilted = classifier(threshold=aim, C=0.1, class_weight={1: 6}).fit(X[:600], y[:600])
    for fitted in survey, tilted:
        assert metric(NEW_Y, fitted.predict(NEW)) == pytest.approx(due, abs=0.06)
    plain = classifier(C=0.1, class_weight={1: 6}).fit(X[:600], y[:600])
    assert (scores(pickle.loads(pickle.dumps(tilted))) == scores(plain)).all()


def test_costs_are_not_counted_twice_beside_class_weights():
    X, y = table(600)
    costs = {"false_positive": 1, "false_negative": 1}
    fitted = classifier("gp", threshold=costs, class_weight={1: 6}).fit(X, y)
    assert fitted.model_.threshold == pytest.approx(expit(np.log(6)), abs=0.04)


def test_the_mlp_head_stops_early_by_the_validation_rows_weights():
    (X, y), (held, held_y) = table(100), table(100, seed=3)
    both, labels = pd.concat([held, held]), np.append(held_y, 1 - held_y)

    def fitted(*validation):
        return scores(classifier("mlp", max_epochs=8).fit(X, y, validation))

    assert (fitted(both, labels, np.repeat([1, 1e-6], 100)) == fitted(held, held_y)).all()
    assert (fitted(both, labels) != fitted(held, held_y)).any()


def test_in_a_pipeline_and_cross_validated():
    X, y = table(150)
    X, weights = X[["a", "b"]], 1 + 9.0 * y
    pipeline = make_pipeline(StandardScaler(), TabTransformerClassifier(head="linear"))

    def recall(estimator, **params):
        return cross_validate(estimator, X, y, cv=2, scoring="recall", params=params)["test_score"]

    weighted = recall(pipeline, tabtransformerclassifier__sample_weight=weights)
    assert weighted.mean() > recall(pipeline).mean() + 0.05
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline[0].set_fit_request(sample_weight=False)
        pipeline[1].set_fit_request(sample_weight=True)
        routed = sklearn.clone(pipeline).fit(X, y, sample_weight=weights)
    assert scores(routed, X).mean() > scores(pipeline.fit(X, y), X).mean()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1] * 19, r"shape \(19,\), but there are 20 labels"),
        (np.ones((20, 2)), r"shape \(20, 2\)"),
        ([1] * 19 + [-1], "-1 at position 19"),
        ([1] * 19 + [None], "nan at position 19"),
        (pd.array([1] * 19 + [None]), "sample_weight"),
        ([np.inf] * 20, "inf at position 0"),
        (["heavy"] * 20, "only numbers"),
        (np.zeros(20), "zero in every row"),
        (np.arange(20) % 2, "only the class 1"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(UserError, match=message):
        classifier().fit(NEW[:20], np.arange(20) % 2, sample_weight=weights)


@pytest.mark.parametrize(
    "given", ["even", {2: 3}, {0: 1, 2: 3}, {1: -1}, {1: np.nan}, {1: "2"}, {0: 0, 1: 0}, [1, 2]]
)
def test_bad_class_weights_are_named(given):
    with pytest.raises(ValueError, match="class_weight"):
        classifier(class_weight=given).fit(NEW[:20], np.arange(20) % 2)
