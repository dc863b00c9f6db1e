"""One backbone for three teams, on a Ray cluster and an MLflow server, through `--json` alone."""

import json
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.support import command, customers, running_stack, write_shards

pytestmark = [pytest.mark.servers, pytest.mark.slow]

PRETRAINING = "model={width: 16, layers: 1, heads: 2}", "pretrain={steps: 300, batch_size: 128}"
FINETUNING = "finetune.budgets=[200]", "report={draws: 1, baselines: [linear], analyses: false}"
NEW = customers(400, seed=2)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with (
        running_stack(tmp_path_factory.mktemp("stack")) as stack,
        pytest.MonkeyPatch.context() as m,
    ):
        m.setenv("RAY_API_SERVER_ADDRESS", stack.url("jobs"))
        yield stack


def answer_of(*arguments, status=0):
    """Run a command as a scheduler does: in a process of its own, reading only its stdout."""
    done = command(*arguments, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def ask(cli):
    """The same in this process, which saves the imports."""

    def ask(*arguments):
        status, output, errors = cli(*arguments, "--json")
        assert status == 0, errors
        return json.loads(output)

    return ask


@pytest.fixture(scope="module")
def pretrained(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("platform")
    shards = write_shards(folder / "shards", customers(3000).drop("churned").iter_slices(1000))
    flags = f"--unlabeled={shards}", "--name=shop", f"--output={folder}/shop.yaml"
    return answer_of("submit", answer_of("init", *flags, *PRETRAINING)["pipeline"])


@pytest.fixture
def team(pretrained, ask, tmp_path, monkeypatch):
    """Writes the pipeline of a team that shares only the servers, and returns its path."""
    monkeypatch.chdir(tmp_path)

    def team(label):
        columns = dict.fromkeys([*NEW.drop("churned").columns, label])
        customers(200, seed=1).select(*columns).write_csv("labels.csv")
        NEW.select(*columns).write_csv("test.csv")
        flags = f"--label={label}", f"--name={label}", "--backbone=models:/shop-backbone@champion"
        return ask("init", "labels.csv", *flags, "data.test=test.csv", *FINETUNING)["pipeline"]

    return team


def assert_built_on(pretrained, model, ask, label):
    """Check that a model has the one backbone, and scores as its stage said."""
    evaluated = ask("evaluate", model["uri"], "test.csv")
    assert (evaluated["backbone"], evaluated["label"]) == (pretrained["backbone"], label)
    assert model["champion"] == model["uri"] == f"models:/{label}-200/1"
    key = "rmse" if label == "spend" else "auc"
    assert evaluated["scores"][key] == pytest.approx(model["scores"][key], rel=1e-4)
    (backbone,) = ask("models", "shop")["backbones"]
    assert model["uri"] in [each["uri"] for each in backbone["models"]]


def assert_scores_ignore(label, model, ask):
    def scores(rows):
        rows.write_parquet("new.parquet")
        said = ask("predict", model["uri"], "new.parquet", "scores.parquet")
        return pl.read_parquet(said["output"])

    expected = scores(NEW)
    for cells in (pl.col(label).reverse(), pl.lit(None), pl.lit("unknown")):
        assert_frame_equal(scores(NEW.with_columns(cells.alias(label))), expected, check_exact=True)
    assert_frame_equal(scores(NEW.drop(label)), expected, check_exact=True)
    assert not scores(NEW.with_columns(pl.col("region").reverse())).equals(expected)


def test_one_team_pretrains_with_no_label(pretrained, stack, ask):
    backbone, job = pretrained["backbone"], pretrained["job"]
    assert (backbone, pretrained["models"]) == ("models:/shop-backbone/1", [])
    assert (pretrained["report"], pretrained["tracking_uri"]) == (None, stack.url("mlflow"))
    assert pretrained["pretraining"]["champion"] == backbone
    assert pretrained["pretraining"]["score"] > 0.6  # guessing gives 0.5
    (listed,) = ask("status", job)["jobs"]
    assert (listed["job"], listed["status"], listed["exit_code"]) == (job, "SUCCEEDED", 0)
    assert ask("logs", job, "--follow")["backbone"] == backbone


def test_a_team_with_a_label_of_its_own_runs_here(pretrained, stack, team, ask):
    said = answer_of("run", team("churned"))
    (model,) = said["models"]
    assert (said["backbone"], said["pretraining"]) == (pretrained["backbone"], None)
    assert (model["positive"], model["scores"]["auc"] > 0.85) == ("yes", True)
    assert Path(said["report"]).exists()
    assert_built_on(pretrained, model, ask, "churned")
    scored = ask("predict", model["uri"], "test.csv", "scores/", "--address", stack.url("jobs"))
    assert scored["rows"] == len(NEW)


def test_a_team_that_predicts_a_category_of_the_backbone_submits(pretrained, team, ask):
    said = answer_of("submit", file := team("plan"), "--run-id=monday")
    (model,) = said["models"]
    assert 0.8 < model["scores"]["auc"] < 0.97  # 15% of the plans are drawn at random
    assert_built_on(pretrained, model, ask, "plan")
    assert_scores_ignore("plan", model, ask)

    failed = answer_of("submit", file, "finetune.budgets=201", "--run-id=tuesday", status=1)
    assert (failed["error"]["kind"], "201" in failed["error"]["message"]) == ("input", True)
    written = json.loads(Path(said["results"]).read_text())
    assert (written["run"]["id"], written["run"]["status"]) == ("tuesday", "failed")
    assert written["written_by"] == "monday"


def test_a_team_that_predicts_a_number_of_the_backbone_schedules(pretrained, team, ask):
    (model,) = answer_of("schedule", team("spend"))["models"]
    assert 0.5 < model["scores"]["rmse"] / NEW["spend"].std() < 0.85  # its noise alone gives 0.6
    assert_built_on(pretrained, model, ask, "spend")
    assert_scores_ignore("spend", model, ask)


def test_a_retry_cures_an_outage(pretrained, stack, team):
    file = team("autopay")
    stack.servers["mlflow"].kill()
    try:
        assert answer_of("run", file, status=75)["error"]["retry"]
    finally:
        stack.restart("mlflow")
    assert answer_of("run", file)["backbone"] == pretrained["backbone"]
