import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

from tabtransformer import (
    TabTransformerClassifier,
    TabTransformerRegressor,
    load_backbone,
    load_model,
)
from tabtransformer.backbone.encoder import Encoders
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.scoring.backbone import Backbone
from tests.support import SMALL_PAPER, customers, pretrained_backbone, vocabulary_of

TRAIN = customers(120, seed=1)


@pytest.fixture(scope="module", params=["default", "paper"])
def fitted(request, backbone):
    if request.param == "paper":
        backbone = pretrained_backbone(customers(4000).drop("churned"), "paper")
    return TabTransformerClassifier(backbone, max_epochs=40).fit(TRAIN, TRAIN["churned"])


def test_it_learns_the_label(fitted, test_rows):
    assert fitted.classes_.tolist() == ["no", "yes"]
    assert roc_auc_score(test_rows["churned"], fitted.predict_proba(test_rows)[:, 1]) > 0.9
    assert fitted.score(test_rows, test_rows["churned"]) > 0.85


def test_a_score_leaves_out_null_labels_and_counts_a_new_class_as_a_miss(fitted, test_rows):
    rows = test_rows[:5]
    labels = pd.Series([None, "other", *fitted.predict(rows)[2:]])
    assert fitted.score(rows, labels) == 0.75
    assert fitted.score(rows, labels, sample_weight=[9, 3, 1, 1, 1]) == 0.5
    with pytest.raises(UserError, match="5 rows but 0 labels"):
        fitted.score(rows, [None] * 5)


def test_a_regressors_score_leaves_out_null_labels(backbone):
    fitted = TabTransformerRegressor(backbone, head="linear").fit(TRAIN, np.arange(120.0))
    labels = fitted.predict(TRAIN)
    labels[0] = np.nan
    assert fitted.score(TRAIN, labels) == 1


def test_only_the_papers_recipe_tunes_the_encoder_and_only_a_copy(fitted):
    before, after = fitted.backbone.encoders, fitted.model_.network.encoders
    unchanged = all(map(lambda a, b: a.equal(b), before.parameters(), after.parameters()))
    assert unchanged == (fitted.backbone.recipe == "default")


def test_the_papers_head_finds_one_number_among_many_categories():
    random = np.random.RandomState(0)
    categories = {f"c{index}": random.choice(list("abcdef"), 800) for index in range(16)}
    rows = pl.DataFrame(categories | {"x": random.randn(800)})
    vocabulary, label = vocabulary_of(rows), rows["x"].to_numpy() > 0
    encoders = Encoders(vocabulary.specs(SMALL_PAPER), SMALL_PAPER, ["rtd"], seed=0)
    fitted = TabTransformerClassifier(Backbone(vocabulary, encoders, "paper"))
    fitted.fit(rows[:50], label[:50], validation=(rows[50:200], label[50:200]))
    assert roc_auc_score(label[200:], fitted.predict_proba(rows[200:])[:, 1]) > 0.85


def test_a_reloaded_model_scores_as_it_did(fitted, test_rows, tmp_path):
    fitted.model_.save(tmp_path)
    assert (load_model(tmp_path).predict_proba(test_rows) == fitted.predict_proba(test_rows)).all()


def test_a_reloaded_backbone_embeds_and_fits_as_it_did(fitted, test_rows, tmp_path):
    fitted.backbone.save(tmp_path)
    embeddings = load_backbone(tmp_path).embed(test_rows)
    assert embeddings.shape == (600, fitted.backbone.width)
    assert (embeddings == fitted.backbone.embed(test_rows)).all()
    again = clone(fitted).set_params(backbone=str(tmp_path)).fit(TRAIN, TRAIN["churned"])
    assert (again.predict_proba(test_rows) == fitted.predict_proba(test_rows)).all()


def test_the_form_of_the_rows_does_not_change_their_scores(fitted, test_rows):
    expected = fitted.predict_proba(test_rows)
    pandas = test_rows.to_pandas()
    for frame in (
        test_rows.to_arrow(),
        test_rows.select(reversed(test_rows.columns)).with_columns(extra=1),
        test_rows.cast(pl.String),
        pandas.convert_dtypes().set_axis(range(600, 0, -1)),
        pandas.astype("category"),
        pandas.astype(object),
    ):
        assert (fitted.predict_proba(frame) == expected).all()
    np.testing.assert_allclose(fitted.predict_proba(test_rows[7]), expected[7:8], atol=1e-5)
    assert fitted.predict_proba(pandas[:0]).shape == (0, 2)


def test_odd_values_give_finite_scores(fitted, test_rows):
    odd = test_rows[:3].with_columns(
        plan=pl.lit("new"), region=None, spend=pl.Series([np.inf, np.nan, -1e30])
    )
    assert np.isfinite(fitted.predict_proba(odd)).all()
    with pytest.raises(UserError, match=r"lacks the column 'plan'.*Did you mean 'Plan'"):
        fitted.predict(test_rows.rename({"plan": "Plan"}))


@pytest.mark.parametrize("dtype", ["boolean", "Int64", "category"])
def test_predictions_are_the_labels_own_values_and_nulls_are_no_labels(backbone, dtype):
    y = pd.Series([None, *(TRAIN["churned"] == "yes")[1:]], dtype="boolean").astype(dtype)
    predictions = TabTransformerClassifier(backbone).fit(TRAIN, y).predict(TRAIN)
    assert predictions.dtype == (np.int64 if dtype == "Int64" else bool)
    assert (predictions[1:] == y[1:].to_numpy()).mean() > 0.85


def test_three_classes(backbone, test_rows):
    def tier(frame):
        return np.array(["low", "mid", "top"])[np.digitize(frame["spend"], [2, 10])]

    model = TabTransformerClassifier(backbone).fit(TRAIN, tier(TRAIN)).model_
    output = model.output_table(frame_ids(test_rows, model.vocabulary))
    assert output.column_names == [
        "prediction",
        *(f"probability_{c}" for c in ("low", "mid", "top")),
    ]
    assert (output["prediction"].to_numpy() == tier(test_rows)).mean() > 0.8


def test_mistakes_are_named(backbone):
    classifier = TabTransformerClassifier(backbone)
    with pytest.raises(UserError, match="120 rows but 100 labels"):
        classifier.fit(TRAIN, TRAIN["churned"][:100])
    with pytest.raises(UserError, match="matched by name"):
        classifier.fit(TRAIN.to_numpy(), TRAIN["churned"])


@pytest.mark.parametrize("rate", [0, 1.5, {"maybe": 0.1}, {"yes": 0.5, "no": 0.2}, {"yes": -0.1}])
def test_a_base_rate_that_is_no_share_of_the_classes_is_refused(backbone, rate):
    with pytest.raises(ValueError, match="base_rate"):
        TabTransformerClassifier(backbone, base_rate=rate).fit(TRAIN, TRAIN["churned"])


def test_a_base_rate_needs_some_unlabeled_rows_if_any_are_given(backbone):
    with pytest.raises(UserError, match="unlabeled has no rows"):
        TabTransformerClassifier(backbone, base_rate=0.1).fit(
            TRAIN, TRAIN["churned"], unlabeled=TRAIN[:0]
        )


def test_a_base_rate_as_one_number_needs_an_evident_positive_class(backbone):
    y = np.where(TRAIN["churned"] == "yes", "ok", "fraud")  # most labels are of fraud

    def fitted(**settings):
        return TabTransformerClassifier(backbone, head="linear", **settings).fit(TRAIN[:, :5], y)

    with pytest.raises(UserError, match=r"positive=.*base_rate=\{'fraud': 0.05\}"):
        fitted(base_rate=0.05)
    by_name, by_map = fitted(base_rate=0.05, positive="fraud"), fitted(base_rate={"fraud": 0.05})
    assert by_map.model_.target.positive_class == "fraud"
    np.testing.assert_allclose(by_name.predict_proba(TRAIN), by_map.predict_proba(TRAIN))


def test_a_backbones_column_can_be_ignored(backbone, test_rows):
    def fitted(rows=TRAIN, **settings):
        return TabTransformerClassifier(backbone, **settings).fit(rows, TRAIN["churned"])

    expected = fitted(ignore=["plan"]).predict_proba(test_rows.drop("plan"))
    assert (fitted(TRAIN.drop("plan"), ignore=["plan"]).predict_proba(test_rows) == expected).all()
    assert (fitted().predict_proba(test_rows) != expected).any()
    with pytest.raises(UserError, match=r"^ignore lists 'plans'.*Did you mean 'plan'"):
        fitted(ignore=["plans"])
    with pytest.raises(UserError, match="not in both"):
        fitted(ignore=["plan"], categorical=["plan"])
