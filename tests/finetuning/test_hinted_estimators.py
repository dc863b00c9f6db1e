"""`hints=` on the estimators."""

import pickle
import warnings

import numpy as np
import polars as pl
import pytest
from sklearn.base import clone

from tabtransformer import TabTransformerClassifier, TabTransformerRegressor, select_rows
from tabtransformer.errors import UserError
from tests.support import customers, remarks


def lean(estimator, low, high):
    """Return how much higher the second rows score than the first."""
    score = getattr(estimator, "predict_proba", estimator.predict)
    return (score(high) - score(low)).mean(axis=0)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_a_hint_on_an_arrays_column_moves_the_scores_its_way(task):
    X = np.random.RandomState(0).randn(24, 3)
    y = np.arange(24) % (3 if task == "multiclass" else 2)
    kind = TabTransformerRegressor if task == "regression" else TabTransformerClassifier
    low, high, leans = X * [1, 1, 0] - [0, 0, 1], X * [1, 1, 0] + [0, 0, 1], []
    for hints in ({2: "up"}, {"x2": "DOWN"}):
        given = {1: hints} if task == "multiclass" else hints
        fitted = clone(kind(hints=given)).fit(X, y)
        assert fitted.get_params()["hints"] == given
        leans.append(np.atleast_1d(lean(fitted, low, high))[int(task != "regression")])
    assert leans[0] > leans[1]


def test_a_word_reaches_the_head_of_a_backbone_that_lacks_it_and_survives_a_pickle():
    rows = remarks(300)
    X, y = rows.select("spend", "remark"), rows["angry"]
    backbone = TabTransformerClassifier().fit(X[:200], y[:200]).backbone_
    without, with_it = (X.with_columns(remark=pl.lit(f"my {w}")) for w in ("app", "cable"))
    up, down = (
        TabTransformerClassifier(backbone, hints={"remark": {"cable": way}}).fit(X[:20], y[:20])
        for way in ("up", "down")
    )
    assert lean(up, without, with_it)[1] > lean(down, without, with_it)[1]
    assert up.model_.lineage["hints"] == '{"remark": {"cable": "up"}}'
    again = pickle.loads(pickle.dumps(up))
    chances = again.predict_proba(X[:9])
    np.testing.assert_array_equal(chances, up.predict_proba(X[:9]))
    parts = again.explain(X[:9])
    assert parts.columns == X.columns
    odds = np.log(chances[:, 1] / chances[:, 0])
    np.testing.assert_allclose(parts.sum_horizontal() + again.model_.base_value, odds, atol=1e-4)


def test_a_summary_of_events_takes_a_hint_and_a_mix_names_a_remedy():
    random, X = np.random.RandomState(0), pl.DataFrame({"id": range(60)})
    events = {"id": random.randint(60, size=900), "amount": random.rand(900)}
    events |= {"item": [f"i{n}" for n in random.randint(30, size=900)]}
    related = {"buys": {"rows": pl.DataFrame(events), "by": "id", "time": "none"}}

    def fit(hints):
        estimator = TabTransformerClassifier(related=related, ignore=["id"], hints=hints)
        return estimator.fit(X, pl.Series("y", np.arange(60) % 2))

    means = pl.DataFrame(events).group_by("id").agg(pl.mean("amount")).sort("id")["amount"]
    up, down = (fit({"buys.amount.mean": way}).predict_proba(X)[:, 1] for way in ("up", "down"))
    assert np.corrcoef(up - down, means)[0, 1] > 0.5
    with pytest.raises(UserError, match=r"mix of many values.*such as 'buys."):
        fit({"buys.item.mix": {"i1": "up"}})


def test_wrong_hints_are_refused_before_pretraining_and_an_unclear_class_is_named(backbone):
    rows = customers(40)
    X, y = rows.drop("churned"), rows["churned"]
    with pytest.raises(UserError, match="The nearest is 'tenure'"):
        TabTransformerClassifier(hints={"tenur": "up"}, pretrain_steps=10**9).fit(X, y, unlabeled=X)
    with pytest.raises(UserError, match="Only the gp head takes hints"):
        TabTransformerClassifier(backbone, head="linear", hints={"tenure": "up"}).fit(X, y)
    with pytest.warns(UserWarning, match="about the class 'b'"):
        TabTransformerClassifier(backbone, hints={"tenure": "up"}).fit(X, ["a", "b"] * 20)


@pytest.mark.parametrize(
    ("common", "rare", "taken"),
    [(1, 2, 1), ("churn", "no", "no"), ("T", "F", "F"), (1, 0, None), (1, -1, None)],
)
def test_a_warning_names_the_hints_class_unless_the_names_tell(backbone, common, rare, taken):
    X, y = customers(60).drop("churned"), pl.Series("y", [common] * 50 + [rare] * 10)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        TabTransformerClassifier(backbone, hints={"tenure": "up"}).fit(X, y)
    said = [str(each.message).partition(".")[0] for each in caught if "hints" in str(each.message)]
    assert said == [f"The hints are taken to be about the class {taken!r}"] * (taken is not None)


def test_select_rows_names_the_hints_class_of_1_and_2(backbone):
    X = customers(100).drop("churned")
    with pytest.warns(UserWarning, match="about the class '1'"):
        select_rows(backbone, X, 2, labeled=(X[:20], [1, 1, 1, 2] * 5), hints={"tenure": "up"})


def test_a_pickle_from_before_hints_has_none():
    state = TabTransformerRegressor().__getstate__()
    del state["hints"]
    old = TabTransformerRegressor.__new__(TabTransformerRegressor)
    old.__setstate__(state)
    assert vars(old)["hints"] is None
