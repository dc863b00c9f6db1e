"""A label that is one of the backbone's columns is masked, and nothing reads it."""

import json
from datetime import date, timedelta

import mlflow.pyfunc
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

from demo.purchases import purchases
from tabtransformer import (
    TabTransformerClassifier,
    TabTransformerRegressor,
    load_model,
    select_rows,
)
from tabtransformer.backbone.ids import MISSING
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.registry.serving import package
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import encoding_tables
from tests.support import customers, pretrained_backbone, remarks

TRAIN, NEW = customers(120, seed=1).drop("churned"), customers(300, seed=2).drop("churned")


def altered(rows, name):
    """Return the rows with the column shuffled, filled with nonsense, and gone."""
    shuffled = rows.with_columns(pl.col(name).shuffle(seed=0))
    return shuffled, rows.with_columns(pl.lit("?!").alias(name)), rows.drop(name)


@pytest.mark.parametrize("head", ["gp", "linear", "mlp"])
@pytest.mark.parametrize("label", ["plan", "tenure"])
def test_neither_the_fit_nor_the_scores_depend_on_the_column(backbone, label, head):
    kind = TabTransformerClassifier if label == "plan" else TabTransformerRegressor
    estimator = kind(backbone, head=head, max_epochs=8, learning_rate=2e-3)
    expected = estimator.fit(TRAIN, TRAIN[label]).predict(NEW)
    assert 0.4 < estimator.score(NEW, NEW[label]) < 0.93  # the column's own noise stays unknown
    for rows in altered(NEW, label):
        assert (estimator.predict(rows) == expected).all()
    assert (estimator.fit(TRAIN.drop(label), TRAIN[label]).predict(NEW) == expected).all()
    assert label in backbone.vocabulary.columns


def test_a_label_with_no_name_is_masked_by_ignore(backbone):
    rows, y = TRAIN.drop("spend"), TRAIN["spend"]
    estimator = TabTransformerRegressor(backbone, head="linear")
    expected = estimator.fit(rows, y).predict(NEW)
    with pytest.raises(UserError, match=r"lacks the column 'spend'.* list it in ignore"):
        estimator.fit(rows, y.to_numpy())
    estimator.set_params(ignore=["spend"])
    assert (estimator.fit(rows, y.to_numpy()).predict(NEW) == expected).all()


def test_a_shipped_model_does_not_ask_for_it(backbone, tmp_path):
    listed = TabTransformerClassifier(backbone, categorical=["autopay"], ignore=["region"])
    model, rows = listed.fit(TRAIN, TRAIN["autopay"]).model_, NEW.drop("autopay", "region")
    served = mlflow.pyfunc.load_model(package(model, tmp_path, "r", "m"))
    assert set(served.metadata.get_input_schema().input_names()) == set(rows.columns)
    chances = served.predict(rows.to_pandas())["probability"]
    np.testing.assert_allclose(chances, model.predict_proba(NEW)[:, 1], atol=1e-6)
    exported = standalone.encode(rows.to_dicts(), encoding_tables(model.vocabulary))
    assert (exported == frame_ids(NEW, model.vocabulary)).all()
    assert not model.explain(NEW[:5])["autopay"].abs().sum()


def test_the_papers_recipe_masks_it_too():
    backbone = pretrained_backbone(customers(1000).drop("churned"), "paper")
    for label, kind in (("plan", TabTransformerClassifier), ("spend", TabTransformerRegressor)):
        estimator = kind(backbone, max_epochs=3).fit(TRAIN, TRAIN[label])
        assert (estimator.predict(NEW) == estimator.predict(NEW.drop(label))).all()


def test_every_feature_of_a_date_a_text_or_a_struct_is_masked():
    days = [date(2025, 1, 1) + timedelta(7 * at % 400) for at in range(200)]
    rows = remarks(200).select("angry", "remark", "region", account=pl.struct("plan", "spend"))
    rows = rows.with_columns(joined=pl.Series(days))
    backbone = TabTransformerClassifier(head="linear").fit(rows, rows["angry"]).backbone_
    labels = {
        "remark": rows["remark"].str.contains("app"),
        "joined": rows["joined"].dt.month() > 6,
        "account.plan": rows["account"].struct["plan"],  # whose name is only `plan`
    }
    for column, y in labels.items():
        fitted = TabTransformerClassifier(backbone, head="linear").fit(rows.drop("angry"), y)
        vocabulary = fitted.model_.vocabulary
        is_masked = (frame_ids(rows, vocabulary) == MISSING).all(axis=0)
        assert is_masked.tolist() == [each.column == column for each in vocabulary.features]
        assert is_masked.sum() > (column != "account.plan")


def test_summaries_of_it_are_masked_and_its_table_need_not_have_it(tmp_path):
    log = purchases(80).drop("product_id")
    rows = log.group_by("customer_id").agg(pl.col("amount").last(), pl.col("channel").last())
    rows, link = rows.sort("customer_id"), {"by": "customer_id", "time": "bought_at"}
    events = {"related": {"purchases": {"rows": log} | link}, "as_of": "2026-03-01"}
    other = pl.Series("other", np.arange(len(rows)) % 2)
    backbone = TabTransformerClassifier(head="linear", **events).fit(rows, other).backbone_
    regressor = TabTransformerRegressor(backbone, **events).fit(rows, rows["amount"])
    masked = regressor.model_.vocabulary.unused
    assert set(masked) == {name for name in backbone.vocabulary.columns if "amount" in name}
    assert len(masked) > 2
    regressor.model_.save(tmp_path)
    for model in (regressor.model_, load_model(tmp_path)):
        for own in altered(log, "amount"):
            new = model.predict(rows.drop("amount"), related={"purchases": own}, as_of="2026-03-01")
            assert (new == regressor.predict(rows)).all()


def test_a_table_that_the_label_joins_is_masked_whole():
    plans = pl.DataFrame({"plan": ["basic", "plus", "pro", "team"], "seats": [1, 2, 5, 20]})
    related = {"plans": {"rows": plans, "by": "plan"}}
    other = TabTransformerClassifier(head="linear", related=related).fit(TRAIN, TRAIN["autopay"])
    classifier = TabTransformerClassifier(other.backbone_, head="linear", ignore=["autopay"])
    classifier.fit(TRAIN, TRAIN["plan"])
    assert classifier.model_.vocabulary.unused == ("plan", "plans.seats")
    assert classifier.score(NEW.drop("plan"), NEW["plan"]) < 0.93
    expected = classifier.predict(NEW)
    classifier.set_params(ignore=["autopay", "plan"]).fit(TRAIN, TRAIN["plan"].to_numpy())
    assert (classifier.predict(NEW.drop("plan")) == expected).all()
    embeddings = [other.backbone_.embed(rows, ignore="plan") for rows in altered(NEW, "plan")]
    assert np.ptp(embeddings, axis=0).max() == 0


def test_an_ignored_key_masks_what_it_joins_only_if_it_is_a_feature():
    log = purchases(80).select("customer_id", "bought_at", "channel", "amount")
    channels = log.select("channel").unique().sort("channel").with_row_index("fee")
    rows = log.select("customer_id").unique().sort("customer_id")
    related = {
        "purchases": {"rows": log, "by": "customer_id", "time": "bought_at"},
        "channels": {"rows": channels, "by": "channel", "of": "purchases"},
    }
    classifier = TabTransformerClassifier(head="linear", related=related, as_of="2026-03-01")
    backbone = classifier.fit(rows, np.arange(len(rows)) % 2).backbone_
    assert not backbone.masking(["customer_id"]).vocabulary.unused
    masked = backbone.masking(["purchases.channel"]).vocabulary.unused
    assert set(masked) == {name for name in backbone.vocabulary.columns if "channel" in name}
    assert any("fee" in name for name in masked)


def test_a_backbone_of_nothing_but_the_label_is_refused(backbone):
    others = [name for name in TRAIN.columns if name != "plan"]
    with pytest.raises(UserError, match="Without the label 'plan', none of the columns"):
        TabTransformerClassifier(backbone, ignore=others).fit(TRAIN, TRAIN["plan"])


def test_rows_are_chosen_without_it(backbone):
    def rounds(pool):
        first = select_rows(backbone, pool, 12, ignore=["plan"])
        return [*first, *select_rows(backbone, pool, 5, (pool[first], NEW["plan"][first]))]

    assert rounds(NEW) == rounds(altered(NEW, "plan")[0]) == rounds(NEW.drop("plan"))


def test_embed_masks_columns_and_its_file_says_which(backbone, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backbone.save("backbone")
    NEW.drop("plan").write_parquet("rows.parquet")
    for output in ("out.parquet", "parts/", "out.csv", "out.csv"):
        status, _, errors = cli("embed", "backbone", "rows.parquet", output, "--ignore=plan, spend")
        assert status == 0, errors
    record = {"backbone": str(tmp_path / "backbone"), "masked": ["plan", "spend"]}
    for file in ("out.parquet", "parts/part-00000.parquet"):
        assert json.loads(pq.read_schema(file).metadata[b"tabtransformer.embeddings"]) == record
    shown = pl.read_csv("out.csv").select("_backbone", "_masked").unique().row()
    assert shown == (record["backbone"], '["plan", "spend"]')
    written = pl.read_parquet("out.parquet")["embedding"].to_numpy()
    np.testing.assert_allclose(written, backbone.embed(NEW, ignore=record["masked"]), atol=1e-5)
    assert np.abs(written - backbone.embed(NEW)).max() > 0.1
    errors = cli("embed", "backbone", "rows.parquet", "slip.parquet", "--ignore=plan,spent")[2]
    assert "--ignore lists 'spent', which is no column here. Did you mean 'spend'?" in errors
