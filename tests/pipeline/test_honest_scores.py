"""Groups, time, rare classes and thresholds, from the command line and a real MLflow store."""

import json
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from benchmarks.trust.groups import grouped_table
from tabtransformer import TabTransformerClassifier, load_model
from tests.support import customers, pretrained_backbone

QUICK = "report={draws: 1, baselines: [], analyses: false}"
GROUPED = grouped_table(60, 300, seed=0)


@pytest.fixture
def finetune(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(rows, backbone, label, *overrides, status=0):
        rows.write_parquet("labeled.parquet")
        backbone.save("backbone")
        data = f"data: {{labeled: labeled.parquet, label: {label}}}"
        Path("p.yaml").write_text(
            f"name: t\n{data}\nfinetune: {{backbone: backbone, budgets: all}}"
        )
        ended, _, errors = cli("finetune", "p.yaml", QUICK, *overrides)
        assert ended == status, errors
        results = None if status else json.loads(Path("runs/t/results.json").read_text())
        return results, " ".join(errors.split())

    return run


@pytest.fixture(scope="module")
def untrained():
    return TabTransformerClassifier().fit(GROUPED[:, :5], GROUPED["label"]).backbone_


def auc(results):
    return results["budgets"][-1]["own_intervals"]["pretrained"]["auc"]


def test_a_label_that_is_a_coin_toss_per_group_scores_a_half(finetune, untrained, cli):
    results, errors = finetune(GROUPED, untrained, "label")
    assert auc(results)["low"] < 0.5 < auc(results)["high"]
    assert "come in groups by 'customer'" in errors
    assert "come in groups by &#39;customer&#39;" in Path("runs/t/report.html").read_text()
    GROUPED[200:].write_parquet("test.parquet")
    results, errors = finetune(GROUPED[:200], untrained, "label", "data.test=test.parquet")
    of_new_customers = GROUPED[200:].join(GROUPED[:200], on="customer", how="anti")
    assert results["budgets"][-1]["rows"] == len(of_new_customers)
    assert "share their customer" in errors
    assert (
        "labels come in groups by it" in cli("evaluate", "models:/t-all/latest", "test.parquet")[2]
    )
    chosen = GROUPED[:200].with_columns(_round=1, _chosen_by=pl.lit("model"))
    assert (
        finetune(chosen, untrained, "label", "data.test=test.parquet")[0]["budgets"][0]["rows"] < 20
    )
    assert auc(finetune(GROUPED, untrained, "label", "report.find_groups=false")[0])["low"] > 0.8
    results, errors = finetune(GROUPED, untrained, "label", "data.group=customer")
    assert auc(results)["low"] < 0.5 < auc(results)["high"]
    assert "come in groups" not in errors


def test_a_backbone_that_has_learned_each_groups_label_gives_no_score_for_new_groups(finetune):
    knowing = pretrained_backbone(GROUPED)
    errors = finetune(GROUPED, knowing, "label", "data.group=customer", status=1)[1]
    assert "pretrained with the label 'label', and may recall it for each customer" in errors
    renamed = GROUPED.rename({"label": "y"})
    for rows, *given in ((GROUPED, "label"), (renamed, "y", "data.ignore=label")):
        (warning,) = finetune(rows, knowing, *given)[0]["findings"]["warnings"]
        assert "groups by 'customer', and the backbone was pretrained with 'label'" in warning


def test_rows_of_one_day_are_a_group_and_time_tests_on_later_ones(finetune, untrained):
    days = GROUPED["customer"].str.slice(1).cast(int)
    times = [datetime(2026, 1, 1) + timedelta(day, row) for row, day in enumerate(days)]
    rows = GROUPED.drop("customer").with_columns(departed=pl.Series(times))
    assert "come in groups by 'departed'" in finetune(rows, untrained, "label")[1]
    results, errors = finetune(
        rows, untrained, "label", "data.time=departed", "finetune.budgets=50,all"
    )
    assert (auc(results)["value"] < 0.7, "come in groups" in errors) == (True, False)
    few, all_ = results["budgets"]
    assert (few["scored_rows"], few["rows"]) == (all_["scored_rows"], 150)


def test_a_test_file_loses_the_rows_that_would_flatter(finetune, untrained):
    rows = GROUPED.with_columns(day=pl.col("customer").str.slice(1).cast(int))
    labeled, later = rows.filter(pl.col("day") < 30), rows.filter(pl.col("day") >= 30)
    for key in ("data.group=customer", "data.time=day"):
        pl.concat([labeled[:7], later]).write_parquet("test.parquet")
        results, errors = finetune(labeled, untrained, "label", "data.test=test.parquet", key)
        assert ("Left 7 rows" in errors, results["budgets"][0]["rows"]) == (True, len(later))
        labeled.write_parquet("test.parquet")
        errors = finetune(labeled, untrained, "label", "data.test=test.parquet", key, status=1)[1]
        assert "would flatter the model" in errors
    assert (
        "Did you mean 'customer'"
        in finetune(rows, untrained, "label", "data.group=custmer", status=1)[1]
    )
    one = rows.with_columns(customer=pl.lit("a"))
    assert (
        "no split by"
        in finetune(one, untrained, "label", "data.group=customer")[0]["budgets"][0]["unscored"]
    )


def test_a_rare_class_keeps_its_rate_and_is_flagged(finetune, backbone):
    rows = customers(5000).with_columns(y=pl.int_range(5000) % 400 == 0)
    results, errors = finetune(
        rows, backbone, "y", "finetune.budgets=50", "report.baselines=linear"
    )
    assert load_model("models:/t-50/1").predict_proba(rows)[:, 1].mean() == pytest.approx(
        0.0026, rel=0.3
    )
    assert 6 <= load_model("models:/t-50/1").predict(rows).sum() <= 26
    assert "to flag as many rows as it expects" in errors
    assert results["budgets"][0]["scores"]["linear"]["log_loss"] < 0.03
    assert results["budgets"][0]["positives"] == 11


def test_a_threshold_is_stored_and_test_rows_do_not_choose_it(finetune, backbone):
    rows, aim = customers(150, seed=1), "finetune.threshold.recall=0.8"
    for seed in (2, 3):
        customers(300, seed).write_parquet("test.parquet")
        results, errors = finetune(rows, backbone, "churned", "data.test=test.parquet", aim)
        assert results["budgets"][0]["model"] == "models:/t-all/1"
        assert "come in groups" not in errors
    flags = results["findings"]["decisions"]["flags"]
    model, test = load_model("models:/t-all/1"), customers(300, 3)
    assert flags["threshold"] == model.threshold != 0.5
    assert flags["recall"]["value"] == np.mean(model.predict(test.filter(churned="yes")) == "yes")
    assert flags["recall"]["value"] > 0.7
    finetune(rows, backbone, "churned", "finetune.threshold=0.25")
    assert load_model("models:/t-all/2").threshold == 0.25
    assert "0.25, as the last version had it" in finetune(rows[1:], backbone, "churned")[1]
    finetune(rows[1:], backbone, "churned", "finetune.threshold=auto")
    assert [load_model(f"models:/t-all/{n}").threshold for n in (3, 4)] == [0.25, None]


def test_with_a_key_a_whole_test_file_needs_no_row_in_the_shards(finetune, backbone):
    rows = customers(500).with_columns(id=pl.int_range(500))
    rows[:300].drop("churned").write_parquet("shards.parquet")
    keys = "data.unlabeled=shards.parquet", "data.key=id", "data.test=test.csv"
    labeled = rows[:60]["id", "churned"]
    for test in (rows[250:], rows[250:].drop("id")):
        test.write_csv("test.csv")
        assert finetune(labeled, backbone, "churned", *keys)[0]["budgets"][0]["rows"] == 250
    rows[50:].write_csv("test.csv")
    assert finetune(labeled, backbone, "churned", *keys)[0]["budgets"][0]["rows"] == 440


def test_rows_that_were_exported_twice_do_not_score_themselves(finetune, backbone):
    rows = customers(150).with_columns(y=np.random.RandomState(0).rand(150) < 0.5)
    results, _ = finetune(pl.concat([rows, rows]), backbone, "y", "report.find_groups=false")
    assert auc(results)["low"] < 0.5
    assert results["budgets"][0]["rows"] < 100


def test_the_contest_and_evaluate_leave_out_the_champions_own_rows(finetune, backbone, cli):
    first, second, new = customers(300, seed=1).iter_slices(100)
    finetune(first, backbone, "churned")
    pl.concat([first, new]).write_csv("held.csv")
    errors = finetune(second, backbone, "churned", "data.validation=held.csv")[1]
    assert "on 100 validation labels" in errors
    pl.concat([first, new]).with_columns(pl.col("churned").str.to_titlecase()).write_csv("held.csv")
    output = cli("evaluate", "models:/t-all/1", "held.csv")[1]
    assert output.split("All rows")[1].split()[0] == "100"


def test_balanced_labels_are_refused_and_then_scored_as_the_table_would_be(finetune, backbone):
    table = customers(4000, seed=5)
    rate, rows = (table["churned"] == "yes").mean(), table.group_by("churned").head(100)
    errors = finetune(rows, backbone, "churned", status=1)[1]
    assert "50% of the labels" in errors
    assert "finetune.base_rate" in errors
    results, _ = finetune(rows, backbone, "churned", f"finetune.base_rate={rate}")
    model, decisions = load_model("models:/t-all/1"), results["findings"]["decisions"]
    assert model.predict_proba(table)[:, 1].mean() == pytest.approx(rate, abs=0.02)
    assert decisions["rate"] == pytest.approx(rate)
    flags = decisions["flags"]  # of the table, and not of the labels, half of which are positive
    assert flags["share"] == pytest.approx((model.predict(table) == "yes").mean(), abs=0.05)
    found = flags["recall"]["value"] * rate
    assert flags["precision"]["value"] == pytest.approx(found / flags["share"])
