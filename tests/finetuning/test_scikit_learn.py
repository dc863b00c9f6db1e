import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from tabtransformer import (
    TabTransformerClassifier,
    TabTransformerImputer,
    TabTransformerRegressor,
    load_backbone,
)
from tabtransformer.errors import UserError
from tests.support import customers

ROWS = customers(200, seed=1).to_pandas()
X, Y = ROWS.drop(columns="churned"), ROWS["churned"]


UNMET = {
    "check_sample_weight_equivalence_on_dense_data": (
        "Repeated rows change the vocabulary's counts, and the gp head takes them for more labels. "
        "Weights do neither, so the two fits are only close."
    )
}


@parametrize_with_checks(
    [TabTransformerClassifier(), TabTransformerRegressor()],
    expected_failed_checks=lambda estimator: UNMET,
    xfail_strict=True,
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_from_scratch_in_a_pipeline_and_cross_validated():
    scaling = make_column_transformer((StandardScaler(), ["spend"]), remainder="passthrough")
    pipeline = make_pipeline(scaling, TabTransformerClassifier(head="linear"))
    for each in (pipeline, clone(pipeline).set_output(transform="pandas")):
        assert cross_val_score(each, X, Y, cv=3, scoring="roc_auc").min() > 0.85


def test_unlabeled_rows_pretrain_a_backbone_that_can_be_kept(tmp_path):
    unlabeled = customers(1500)  # they hold the label, as does X
    model = TabTransformerClassifier(head="linear", pretrain_steps=40, ignore=["tenure"])
    model.fit(ROWS, Y, unlabeled=unlabeled)
    backbone = model.backbone_
    assert backbone.vocabulary.names == ["autopay", "plan", "region", "spend"]
    assert backbone.vocabulary.rows == 1500
    assert np.abs(backbone.embed(X) - backbone.untrained(0).embed(X)).mean() > 0.1
    backbone.save(tmp_path)
    again = TabTransformerClassifier(load_backbone(tmp_path), head="linear").fit(X, Y)
    assert (again.predict_proba(X) == model.predict_proba(X)).all()
    scores = cross_val_score(model, X, Y, cv=2, params={"unlabeled": unlabeled})
    assert scores.min() > 0.85
    with pytest.raises(UserError, match="pretrained already"):
        again.fit(X, Y, unlabeled=unlabeled)
    with pytest.raises(UserError, match="unlabeled lacks the column 'plan'"):
        model.fit(X, Y, unlabeled=unlabeled.drop("plan"))


def test_a_backbone_feeds_any_model(backbone):
    pipeline = make_pipeline(backbone, LogisticRegression(max_iter=500))
    assert cross_val_score(pipeline, X, Y, cv=3, scoring="roc_auc").min() > 0.85
    framed = clone(backbone).set_output(transform="pandas").fit_transform(X[5:])
    assert isinstance(framed, pd.DataFrame)
    assert (framed.index[0], framed.columns[-1]) == (5, f"embedding_{backbone.width - 1}")
    assert isinstance(plain := backbone.transform(X[5:]), np.ndarray)
    assert (plain == framed.to_numpy()).all()


@parametrize_with_checks([TabTransformerImputer(pretrain_steps=1)])
def test_imputer_checks(estimator, check):
    check(estimator)


def test_the_imputer_fills_frames_and_arrays():
    rows = customers(600).to_pandas().assign(country="DE")
    imputer = TabTransformerImputer(pretrain_steps=20, ignore=["churned"]).fit(rows)
    gappy = rows.mask(np.random.RandomState(0).rand(*rows.shape) < 0.1)
    assert imputer.transform(gappy).isna().any().tolist() == [name == "churned" for name in rows]
    given = TabTransformerImputer(imputer.backbone_)
    pd.testing.assert_frame_equal(given.fit_transform(gappy), imputer.transform(gappy))
    blind = TabTransformerImputer(imputer.backbone_, ignore=["plan", "churned"])
    filled = blind.fit_transform(gappy)
    assert filled["plan"].equals(gappy["plan"])
    assert filled["spend"].equals(blind.transform(gappy.assign(plan="pro"))["spend"])
    numbers = gappy[["region", "spend", "tenure"]].to_numpy()
    with pytest.raises(UserError, match="give X as a frame"):
        given.fit(numbers)
    for own in (numbers, pd.DataFrame(numbers)):
        filled = TabTransformerImputer(pretrain_steps=5).fit_transform(own)
        assert (type(filled), np.isnan(np.asarray(filled)).any()) == (type(own), False)
        assert np.array_equal(np.where(np.isnan(numbers), np.nan, filled), numbers, equal_nan=True)
