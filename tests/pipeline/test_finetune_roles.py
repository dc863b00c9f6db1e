"""What a pipeline says of its columns and classes holds for the registered model."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from tabtransformer import TabTransformerClassifier, load_model
from tabtransformer.features.encoding import frame_ids
from tabtransformer.labels.splits import drawn_rows
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.run import finetune
from tabtransformer.registry.store import Store
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import encoding_tables
from tests.support import customers, pretrained_backbone, register, remarks

ROWS = customers(300)
PIPELINE = """
name: churn
data: {labeled: labeled.csv, label: churned}
finetune: {backbone: backbone, budgets: [100], head: linear}
report: {draws: 1, baselines: [], analyses: false}
"""


@pytest.fixture
def fit(tmp_path, monkeypatch, backbone):
    monkeypatch.chdir(tmp_path)
    backbone.save("backbone")
    (tmp_path / "p.yaml").write_text(PIPELINE)

    def fit(*overrides, rows=ROWS):
        rows.write_csv("labeled.csv")
        finetune(load_pipeline(tmp_path / "p.yaml", overrides))
        return load_model("models:/churn-100/latest")

    return fit


def test_an_ignored_column_of_the_backbone_is_not_used(fit, caplog):
    with pytest.raises(
        ValueError, match=r"'tenur', which is no column here\. Did you mean 'tenure"
    ):
        fit("data.ignore=tenur")
    model = fit("data.ignore=[plan, zip]", rows=ROWS.drop("plan"))
    assert (model.predict_proba(ROWS) == model.predict_proba(ROWS.drop("plan"))).all()
    exported = standalone.encode(ROWS.drop("plan").to_dicts(), encoding_tables(model.vocabulary))
    assert (exported == frame_ids(ROWS, model.vocabulary)).all()
    assert "'zip', which is no column here" in caplog.text


def test_the_job_and_the_estimator_both_refuse_a_role_that_the_backbone_lacks(fit, backbone):
    refusal = "has 'spend' in another role than categorical"
    with pytest.raises(ValueError, match=refusal):
        fit("data.categorical=spend")
    with pytest.raises(ValueError, match=refusal):
        TabTransformerClassifier(backbone, categorical=["spend"]).fit(ROWS, ROWS["churned"])


def test_listed_columns_that_the_backbone_lacks_are_counted_where_they_are(fit, caplog):
    rows = remarks(300).with_columns(mood=pl.col("angry").cast(str))
    remarks(900, seed=5).write_parquet("shards.parquet")
    listed = "data.text=remark", "data.categorical=[mood, gone]", "data.unlabeled=shards.parquet"
    model = fit(
        *listed, "data.label=angry", "finetune.head=gp", "data.allow_label_copy=mood", rows=rows
    )
    counts = {each.name: each.id_counts.sum() for each in model.vocabulary.features}
    assert (counts["remark (text 01)"], counts["mood"]) == (900, 300)
    assert model.predict(rows).tolist() == rows["angry"].to_list()
    assert "Left out 'gone'" in caplog.text


def test_a_second_label_finds_the_backbone_in_another_work_directory(fit, backbone):
    register(Store.for_pipeline(None, "runs/first"), "first", backbone)
    model = fit("finetune.backbone=models:/first-backbone/latest")
    assert model.lineage["backbone"] == "models:/first-backbone/1"
    with pytest.raises(ValueError, match="set tracking_uri to that one's store"):
        fit("finetune.backbone=models:/elsewhere-backbone/latest")


def test_another_backbone_in_the_same_folder_gives_another_model(fit, backbone):
    first = fit()
    backbone.untrained(1).save("backbone")
    assert not np.allclose(fit().predict_proba(ROWS), first.predict_proba(ROWS))


def test_a_registered_name_keeps_its_positive_class(fit, caplog):
    rows = ROWS.with_columns(pl.col("churned").replace({"yes": "gone", "no": "kept"}))
    even = pl.concat([rows.filter(churned="gone")[:55], rows.filter(churned="kept")[:55]])
    with pytest.raises(ValueError, match=r"'gone' or of 'kept'\?.*Set data\.positive"):
        fit("finetune.base_rate=0.25", rows=even)
    assert fit(rows=rows).target.positive_class == "gone"
    assert fit("finetune.base_rate={gone: 0.8}", rows=even).target.positive_class == "gone"
    assert fit("finetune.base_rate=0.1", rows=even).predict_proba(ROWS)[:, 0].mean() < 0.2
    customers(100, seed=9).with_columns(churned=rows["churned"][:100]).write_csv("held.csv")
    flipped = fit("data.positive=kept", "data.validation=held.csv", rows=rows)
    assert (flipped.target.positive, "has been that of the other class" in caplog.text) == (1, True)
    assert load_model("models:/churn-100@champion").target.positive_class == "gone"


def test_the_estimator_corrects_a_rare_class_as_the_job_does(fit, backbone):
    rows, is_kept = customers(2000, seed=6), np.random.RandomState(0).rand(2000) < 0.05
    rows = rows.with_columns((pl.col("churned") == "yes") & pl.Series(is_kept))
    rate, drawn = rows["churned"].mean(), rows[drawn_rows(rows["churned"].to_numpy(), 50, seed=0)]
    fit("finetune.budgets=[50, 100]", "finetune.head=gp", rows=rows)
    job = load_model("models:/churn-50/1").predict_proba(rows)[:, 1]

    def chances(base_rate, unlabeled=None):
        classifier = TabTransformerClassifier(backbone, base_rate=base_rate)
        return classifier.fit(drawn, drawn["churned"], None, unlabeled).predict_proba(rows)[:, 1]

    assert job.mean() == pytest.approx(rate, rel=0.01)
    np.testing.assert_allclose(chances(rate, unlabeled=rows), job, rtol=1e-6)
    # Here only the 50 rows stand for the table, where the job has all 2,000.
    np.testing.assert_allclose(chances(rate), job, rtol=0.1)
    assert chances(None).mean() > 3 * rate


@pytest.mark.parametrize("rate", [0.01, {"yes": 0.01}])
def test_the_same_labels_rate_and_aim_give_the_jobs_model(fit, backbone, rate):
    aim = {"recall": 0.8}
    job = fit(f"finetune.base_rate={rate}", f"finetune.threshold={aim}", rows=ROWS[:100])
    classifier = TabTransformerClassifier(backbone, head="linear", base_rate=rate, threshold=aim)
    ours = classifier.fit(ROWS[:100], ROWS["churned"][:100]).model_
    assert (ours.predict_proba(ROWS) == job.predict_proba(ROWS)).all()
    assert ours.threshold == job.threshold


def test_the_mark_that_meant_missing_still_does_wherever_the_model_scores(fit, cli):
    marked = ROWS.with_columns(pl.col("tenure").fill_null(-999))
    model = fit("data.csv.null_values=['-999.0', '?']", rows=marked)
    expected = frame_ids(ROWS.with_columns(plan=None), model.vocabulary)
    marked = marked.with_columns(plan=pl.lit(" ?"))
    assert (frame_ids(marked, model.vocabulary) == expected).all()
    assert (standalone.encode(marked, encoding_tables(model.vocabulary)) == expected).all()
    errors = cli("predict", "models:/churn-100/1", "labeled.csv", "out.parquet")[2]
    assert "-999" not in errors
    scores = pl.read_parquet("out.parquet")["probability"]
    np.testing.assert_allclose(scores, model.predict_proba(ROWS)[:, 1], atol=1e-6)
    stored = replace(model.vocabulary, takes_marks=False)
    with pytest.warns(UserWarning, match=r"holds .*, which meant missing"):
        assert (frame_ids(marked, stored) != expected).any()


def test_a_mark_that_parquet_rows_hold_stays_the_value_that_the_model_learned(fit):
    marked = ROWS.with_columns(pl.col("tenure").fill_null(-999))
    marked.write_parquet("labeled.parquet")
    model = fit("data.csv.null_values=['-999', '?']", "data.labeled=labeled.parquet")
    assert model.vocabulary.null_values == ("?",)


def test_labeled_rows_whose_categories_were_respelled_are_refused(fit):
    with pytest.raises(ValueError, match="where the unlabeled rows have"):
        fit(rows=ROWS.with_columns(pl.col("plan").str.to_titlecase()))


def test_a_category_that_a_file_also_writes_for_missing_numbers_keeps_its_meaning(cli, tmp_path):
    rows = customers(1500).with_columns(pl.col("plan").replace("plus", "NA"))
    pretrained_backbone(rows.drop("churned")).save(tmp_path / "backbone")
    rows[:200].write_csv(tmp_path / "r.csv", null_value="NA")
    rows[:200].write_parquet(tmp_path / "r.parquet")
    (file := tmp_path / "p.yaml").write_text(
        "name: na\ndata: {labeled: r.csv, label: churned}\n"
        "finetune: {backbone: backbone, budgets: all, head: linear}\n"
        "report: {draws: 1, baselines: [], analyses: false}"
    )
    assert cli("finetune", file)[0] == 0
    store, outputs = f"--tracking-uri=sqlite:///{tmp_path}/runs/na/mlflow.db", []
    for name in ("r.csv", "r.parquet"):
        given = tmp_path / name, tmp_path / f"{name}.parquet", "--keep=plan", store
        assert cli("predict", "models:/na-all/1", *given)[0] == 0
        outputs.append(pl.read_parquet(given[1]))
    assert outputs[0].equals(outputs[1])
    assert outputs[0]["plan"].equals(rows["plan"][:200])
