"""The report, from the command line and a real MLflow store."""

import base64
import json
import re
from xml.etree import ElementTree

import mlflow.artifacts
import polars as pl
import pytest

from tabtransformer.evaluation.metrics import Estimate
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.registry.store import Store
from tests.support import customers, register

QUICK = "report={draws: 1, baselines: [linear], analyses: false}"


@pytest.fixture
def store(project, backbone):
    store = Store.for_pipeline(None, load_pipeline(project).workdir)
    register(store, "churn", backbone)
    return store


def written(project):
    folder = project.parent / "runs/churn"
    return json.loads((folder / "results.json").read_text()), (folder / "report.html").read_text()


def relabel(project, label):
    for name, rows in (("labeled", customers(400, seed=1)), ("test", customers(300, seed=2))):
        rows.with_columns(churned=label).write_parquet(project.with_name(f"{name}.parquet"))


def test_the_page_is_self_contained_logged_and_keeps_users_text_as_text(project, store, cli):
    names = ["<script>alert(1)</script>", "$5 to $10", "_高い & low"]
    relabel(project, pl.col("spend").log().clip(0, 2.5).cast(int).replace_strict(range(3), names))
    status, output, errors = cli("finetune", project, "finetune.budgets=60")
    assert status == 0, errors
    results, page = written(project)
    assert "runs/churn/report.html" in output
    assert not re.search(r"<script|<link|https?://|url\(", page)
    pictures = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    drivers = results["findings"]["drivers"]
    assert drivers[0]["column"] == "spend"
    shapes = [driver["shape"] for driver in drivers if driver["shape"]]
    highest = shapes[0]["effects"][names[2]]
    assert highest[0] < 0 < highest[-1]
    assert page.index("How good is it?") < page.index("matter to the label") < page.index("probe")
    assert len(pictures) == page.count("src=") == 2 + 1 + len(shapes) + 3 + 2
    texts = set(ElementTree.fromstring(base64.b64decode(pictures[-1])).itertext())
    assert {"<script>alert(1)</scrip…", *names[1:]} <= texts

    (budget,), analyses = results["budgets"], results["analyses"]
    baselines = ["untrained", "linear", "single_column", "boosted_trees", "mlp"]
    assert list(budget["trials"]) == ["pretrained", *baselines]
    assert all(first != second for first, second in budget["trials"].values())
    assert Estimate(**budget["intervals"]["boosted_trees"]["log_loss"]).span in page
    whole = budget["own_scores"]["pretrained"]["auc"]
    for scores in (analyses["noisy"]["pretrained"], analyses["missing"]["mean_filled"]):
        assert scores[0] == pytest.approx(whole, abs=1e-3)
        assert scores[-1] < whole - 0.05
    assert analyses["missing"]["mean_filled"][1:] != analyses["missing"]["pretrained"][1:]
    assert len(set(analyses["probe"]["pretrained"])) == 2

    (run,) = store.client.search_runs(["1"], "tags.stage = 'report'")
    assert mlflow.artifacts.load_text(f"{run.info.artifact_uri}/report.html") == page


def test_report_merges_jobs_scores_only_what_is_new_and_drops_what_is_stale(project, store, cli):
    status, _, errors = cli("report", project, QUICK)
    assert (status, "Run `tabtransformer finetune` first" in errors) == (1, True)
    for budget in (200, 50):
        assert cli("finetune", project, QUICK, f"finetune.budgets={budget}")[0] == 0

    more = "report.baselines=linear,pseudo_labelling"
    status, _, errors = cli("report", project, QUICK, more, "finetune.budgets=[50,70]")
    assert status == 0
    assert set(re.findall(r"scoring at \d+ labels: (.*)", errors)) == {"Pseudo-labelling"}
    assert "Left out the budget 70" in errors
    assert [result["labels"] for result in written(project)[0]["budgets"]] == [50, 200]

    assert cli("finetune", project, QUICK, "finetune.budgets=50", "seed=1")[0] == 0
    assert [result["model"] for result in written(project)[0]["budgets"]] == ["models:/churn-50/2"]


def test_other_test_rows_are_scored_anew_with_no_new_model(project, store, cli):
    seen = []
    for seed in (2, 3):
        customers(200, seed).write_parquet(project.with_name("test.parquet"))
        assert cli("finetune", project, QUICK, "finetune.budgets=50")[0] == 0
        seen += written(project)[0]["budgets"]
    assert seen[0]["model"] == seen[1]["model"]
    assert seen[0]["scores"] != seen[1]["scores"]


def test_a_regression_from_labels_to_report_and_predictions(project, store, cli, test_rows):
    relabel(project, 1000 * pl.col("spend").log() + 20 * (pl.col("region") % 2))
    status, output, errors = cli("finetune", project, "finetune.budgets=80", "report.draws=1")
    assert status == 0, errors
    assert re.search(r"RMSE.*Ridge regression", output, re.DOTALL)
    assert "RMSE" in written(project)[1]
    uri, scores = "models:/churn-80/1", project.with_name("scores.parquet")
    rows = project.with_name("test.parquet")
    assert cli("predict", uri, rows, scores, f"--tracking-uri={store.uri}")[0] == 0
    predicted = pl.read_parquet(scores)
    assert predicted.columns == ["prediction"]
    assert (predicted["prediction"] - pl.read_parquet(rows)["churned"]).abs().mean() < 100
    status, _, errors = cli("report", project, "report.baselines=pseudo_labelling")
    assert (status, "needs classes" in errors) == (1, True)
