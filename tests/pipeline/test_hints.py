"""Hints in a pipeline: the budget 0, the report, `init`, and refusals before any long work."""

import json
import re

import numpy as np
import polars as pl
import pytest
from scipy.special import ndtri

from tabtransformer import load_model, stages
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.labels.hints import hints_of
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.run import plan_schedule
from tabtransformer.registry.serving import _Served
from tabtransformer.registry.store import Store
from tabtransformer.scoring import standalone
from tests.support import customers, register, remarks, write_shards

HINTS = "finetune.hints={plan: {plus: up}, autopay: down}"
QUICK = "report={draws: 1, baselines: [linear, single_column], analyses: false}"
NO_LABELS = "finetune.budgets=0", "data.labeled=null", "data.test=null", "data.classes=[yes,no]"


@pytest.fixture
def store(project, backbone, monkeypatch):
    store = Store.for_pipeline(None, load_pipeline(project).workdir)
    register(store, "churn", backbone)
    monkeypatch.chdir(project.parent)
    return store


def test_with_no_labels_the_budget_0_ranks_and_shows_no_probability(project, store, cli, test_rows):
    status, output, errors = cli("finetune", project, HINTS, *NO_LABELS, "finetune.threshold=0.3")
    assert "finetune.threshold needs finetune.base_rate" in errors
    assert (status, "has no probabilities" in output, "Probability:" in output) == (0, True, False)
    assert "up to date" in cli("finetune", project, HINTS, *NO_LABELS, "data.labeled=labels")[2]
    assert "A report needs labels" in cli("report", project, HINTS, *NO_LABELS)[2]
    pipeline = load_pipeline(project, [HINTS, *NO_LABELS])
    assert plan_schedule(pipeline).backbone == "models:/churn-backbone/1"
    (model := load_model("models:/churn-0@champion", store.uri)).save("model")
    ids = frame_ids(test_rows, model.vocabulary)
    sums = sum(h(ids) for h in hints_of(pipeline.finetune.hints, model.vocabulary, model.target))
    np.testing.assert_allclose(model.decision_function(test_rows), sums, atol=1e-5)
    for call in (model.predict, model.predict_proba):
        with pytest.raises(UserError, match="has no probabilities"):
            call(test_rows)
    assert list(_Served(model).predict(test_rows.to_pandas())) == ["hint_score"]

    for _ in range(2):  # the second replaces the first's output
        status, _, errors = cli("predict", "model", "test.parquet", "out.csv", "--explain=1")
        assert (status, "`hint_score` ranks rows" in errors) == (0, True), errors
    scores = pl.read_csv("out.csv")
    assert scores.columns == ["hint_score", "reason_1", "reason_1_value", "reason_1_effect"]
    assert set(scores["reason_1"]) == {"plan", "autopay"}
    for flag in ("--interval", "--threshold=0.5"):
        status, _, errors = cli("predict", "model", "test.parquet", "other.csv", flag)
        assert (status, "hints alone" in errors) == (1, True)
    output = cli("evaluate", "model", "test.parquet")[1]
    assert re.search(r"AUC\n.*All rows.* 0\.[89]", output, re.DOTALL)
    assert not re.search("Log loss|expected|flags", output)
    folder = project.with_name("onnx")
    assert cli("export", "model", folder)[0] == 0
    np.testing.assert_allclose(standalone.score(test_rows, folder), sums, atol=1e-5)
    with pytest.raises(ValueError, match="no probabilities"):
        standalone.predict(test_rows, folder)


def test_a_base_rate_gives_the_budget_0_probabilities(project, store, cli):
    given = "finetune.base_rate=0.7", "data.positive=no", "finetune.hints={spend: up, tenure: up}"
    status, output, errors = cli("finetune", project, "finetune.budgets=0", *given)
    assert (status, "Log loss" in output) == (0, True), errors
    model, rows = load_model("models:/churn-0/1", store.uri), customers(3000)
    chances = model.predict_proba(rows)[:, 0]
    assert chances.mean() == pytest.approx(0.7, abs=1e-3)
    assert ndtri(chances).std() == pytest.approx(0.5, abs=1e-3)
    assert np.corrcoef(chances, rows["spend"].log())[0, 1] > 0.8


def test_the_report_judges_each_hint_and_shows_the_scores_without_them(project, store, cli):
    write_shards(project.with_name("shards"), remarks(3500).iter_slices(700))
    for name, seed in (("labeled", 1), ("test", 2)):
        rows = remarks(300, seed).with_columns(churned=pl.col("angry") | (pl.col("spend") > 20))
        rows.write_parquet(f"{name}.parquet")
    hints = "finetune.hints={remark: {refund: up, 'Thank You': up}, spend: up}"
    given = QUICK, "data.text=[remark]", "finetune.budgets=[0,30]"
    status, output, errors = cli("finetune", project, *given, hints)
    assert status == 0, errors
    folder = project.parent / "runs/churn"
    results, page = json.loads((folder / "results.json").read_text()), (folder / "report.html")
    assert {each["hint"]: each["support"] for each in results["findings"]["hints"]} == {
        "remark: {refund: up}": "borne out",
        "remark: {Thank You: up}": "contradicted",
        "spend: up": "borne out",
    }
    alone, fitted = results["budgets"]
    assert (list(alone["scores"]), list(alone["scores"]["pretrained"])) == (["pretrained"], ["auc"])
    for text in (output, page.read_text()):
        for words in ("Hints alone", "Without hints", "Best single column", "contradicted"):
            assert words in text
    assert store.latest("churn-30").tags["hints"].startswith('{"remark": {"refund": "up"')

    assert cli("finetune", project, *given[:2], "finetune.budgets=30")[0] == 0
    (plain,) = json.loads((folder / "results.json").read_text())["budgets"]
    assert plain["model"] == "models:/churn-30/2"
    assert plain["scores"]["pretrained"] == pytest.approx(fitted["scores"]["no_hints"])
    assert plain["scores"]["linear"] != fitted["scores"]["linear"]


def test_a_hint_on_a_missing_cell_is_the_same_from_python(project, store):
    alone = {"finetune.budgets": 0, "data.labeled": None, "data.test": None}
    hints = {"tenure": {None: "up"}, "autopay": {False: "up"}}
    stages.finetune(project, alone | {"data.classes": ["yes", "no"], "finetune.hints": hints})
    stored = json.loads(store.latest("churn-0").tags["hints"])
    assert stored == {"tenure": {"": "up"}, "autopay": {"False": "up"}}


def test_wrong_hints_stop_a_run_before_it_pretrains(project, cli):
    for command, overrides, message in (
        ("run", ["finetune.hints.tenur=up"], "The nearest is 'tenure'"),
        ("pretrain", ["finetune.hints.churned=up"], "the label itself"),
        ("run", [*NO_LABELS, "finetune.hints.plan.pr=up"], "The nearest is 'pro'"),
        ("run", ["finetune.budgets=0"], "give finetune.hints"),
        ("run", [HINTS, *NO_LABELS[:3]], "its two data.classes"),
        ("run", [HINTS, *NO_LABELS, "data.classes=[a,b]"], "Set data.positive"),
        ("run", [HINTS, *NO_LABELS, "data.classes=[a,b,c]"], "The budget 0 needs a label of two"),
        ("run", [HINTS, "finetune.budgets=[0,50]", "data.label=spend"], "is a quantity"),
    ):
        status, _, errors = cli(command, project, *overrides)
        assert (status, message in errors, "Pretraining" in errors) == (1, True, False), errors


@pytest.mark.parametrize("classes", ["yes,no", "007,b,c"])
def test_the_example_of_init_is_valid_without_its_comment_signs(tmp_path, cli, classes):
    rows = customers(200).select(
        pl.col("spend").alias("a\nname: x"),
        pl.col("spend").alias("cost: #1"),
        pl.lit("no").alias("constant"),
        pl.Series("on", ["no", "no", "yes", "~"] * 50),
    )
    rows.write_parquet(tmp_path / "rows.parquet")
    file = tmp_path / "pipeline.yaml"
    given = f"--unlabeled={tmp_path}/rows.parquet", "--label=y", f"--classes={classes}"
    assert cli("init", *given, "--preset=single-v100", f"--output={file}")[0] == 0
    assert load_pipeline(file).finetune.hints is None
    file.write_text(re.sub(r"(?m)^  # (?!What)", "  ", file.read_text()))
    hints = {"cost: #1": "up", "on": {"no": "down"}}
    assert load_pipeline(file).finetune.hints == (hints if classes == "yes,no" else {"007": hints})
