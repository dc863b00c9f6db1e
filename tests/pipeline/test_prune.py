"""`prune`, on real MLflow stores. One worker trains in this process."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from mlflow import MlflowClient
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from numpy.testing import assert_array_equal
from polars.testing import assert_frame_equal

from infra.stack import BUCKET
from tabtransformer import load_model
from tabtransformer.errors import UserError
from tabtransformer.pipeline import run as stages
from tabtransformer.pipeline.config import open_experiment
from tabtransformer.pipeline.new_columns import NewColumns
from tabtransformer.pipeline.pretrain.checkpoints import CheckpointManager
from tabtransformer.pipeline.prune import prune
from tabtransformer.registry.catalogue import entries
from tabtransformer.storage import fs, locking, s3
from tests.pipeline import test_pretrain
from tests.pipeline.test_backbone_contest import load, pretrain, store
from tests.pipeline.test_refresh import cut_off
from tests.stored.test_workdirs import ARCHIVES, scored
from tests.stored.write_workdirs import unpack
from tests.support import customers, running_stack, write_shards

workers = test_pretrain.workers

PIPELINE = """
name: churn
data: {unlabeled: shards, labeled: labeled.parquet, label: churned}
model: {width: 8, layers: 1, heads: 1}
pretrain: {steps: 2, batch_size: 64}
finetune: {budgets: [all], head: linear}
report: {draws: 1, baselines: [], analyses: false, find_groups: false}
"""
ROWS = customers(50, seed=2)
FIRST, SECOND, THIRD = (f"models:/churn-backbone/{number}" for number in (1, 2, 3))
OLD = ["models:/churn-all/2", "models:/churn-all/1", SECOND, FIRST]


def write_history(*overrides):
    """Three backbones with a model each. The last are the pipeline's own, and the champions."""
    write_shards(Path("shards"), [customers(600)])
    customers(40, seed=1).write_parquet("labeled.parquet")
    Path("p.yaml").write_text(PIPELINE)
    for seed in (2, 1, 0):
        outcome = stages.run(load(*overrides, f"seed={seed}"))
    for uri in (outcome.backbone, outcome.results[0].model):
        outcome.store.promote(outcome.store.resolve(uri))


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return tmp_path_factory.mktemp("prune") / "project"


@pytest.fixture
def history(template, tmp_path, monkeypatch):
    if not template.exists():
        template.mkdir()
        monkeypatch.chdir(template)
        write_history()
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "project"))


@pytest.fixture
def ask(cli):
    def ask(*arguments):
        status, output, errors = cli("prune", "p.yaml", "--keep=1", "--json", *arguments)
        assert status == 0, errors
        return json.loads(output)

    return ask


def listed(*overrides, keep=1):
    return [*prune(load(*overrides), keep, delete=False).versions]


def files(folder="."):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {
        str(p): p.stat().st_size for p in found if p.suffix != ".db" and p.parent.name != "locks"
    }


def registered():
    return {entry.uri for entry in entries(store())}


def test_it_frees_what_it_listed_and_the_rest_works_as_before(history, ask, cli, workers):
    before, scores = files(), load_model("models:/churn-all@champion").predict_proba(ROWS)
    assert listed(keep=2) == ["models:/churn-all/1", FIRST]
    assert "Nothing was deleted. --yes would free" in cli("prune", "p.yaml", "--keep=1")[1]
    plan = ask()
    assert [each["uri"] for each in plan["versions"]] == OLD
    assert (len(plan["checkpoints"]), plan["deleted"], files()) == (2, False, before)

    assert ask("--yes") == plan | {"deleted": True}
    assert sum(before.values()) - sum(files().values()) == plan["bytes"] > 0
    assert registered() == {THIRD, "models:/churn-all/3"}
    assert len(store().client.search_logged_models(["1"])) == 2
    assert_array_equal(load_model("models:/churn-all@champion").predict_proba(ROWS), scores)
    assert "Nothing of churn is left to delete" in cli("prune", "p.yaml", "--keep=1")[1]

    starts = workers.starts
    assert stages.run(load()).results[0].model == "models:/churn-all/3"
    assert workers.starts == starts
    assert stages.run(load("seed=1")).results[0].model == "models:/churn-all/4"
    assert_array_equal(load_model("models:/churn-all/3").predict_proba(ROWS), scores)


def test_what_a_user_or_another_team_relies_on_stays(history):
    client = store().client
    assert listed(f"pretrain.continue_from={FIRST}") == OLD[:3]
    assert listed("seed=1") == [*OLD[:2], FIRST]
    client.set_registered_model_alias("churn-all", "canary", "1")
    assert listed() == [OLD[0], SECOND]
    client.delete_registered_model_alias("churn-all", "canary")
    client.copy_model_version("models:/churn-all/2", "production")
    assert listed() == [OLD[1], FIRST]
    client.delete_registered_model("production")

    # One team shares the store, and one has its own beside it.
    stages.finetune(
        load("name=churn-2", f"tracking_uri={store().uri}", f"finetune.backbone={FIRST}")
    )
    stages.finetune(load("name=upsell", f"finetune.backbone={SECOND}"))
    found = prune(load(), 1, delete=True)
    assert ([*found.versions], found.checkpoints) == (OLD[:2], {})
    assert found.kept[FIRST] == "models:/churn-2-all/1 is built on it"
    assert found.kept[SECOND] == "models:/upsell-all/1 is built on it"


def test_a_team_in_a_subfolder_keeps_its_backbone_when_the_project_moves(history, monkeypatch):
    team = "name=upsell", "workdir=teams/runs/upsell"
    stages.finetune(load(*team, f"finetune.backbone={SECOND}"))
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("moved")))
    assert prune(load(), 1, delete=True).kept[SECOND] == "models:/upsell-all/1 is built on it"
    with pytest.raises(UserError, match=f"may have been pruned.* such as {THIRD}"):
        stages.finetune(load(*team, f"finetune.backbone={FIRST}"))


def test_an_interrupted_pretraining_keeps_the_backbone_that_it_continues(history, workers):
    trial = f"pretrain.continue_from={FIRST}", "pretrain.steps=6", "pretrain.checkpoint_every=1"
    workers.at = {4: cut_off}
    with pytest.raises(KeyboardInterrupt):
        pretrain(*trial, "pretrain.log_every=1")
    workers.at = {}
    assert "unfinished pretraining" in prune(load(), 1, delete=True).kept[FIRST]
    pretrain(*trial, "pretrain.log_every=1")
    assert FIRST in listed()


def test_what_a_running_job_holds_stays(history):
    with locking.hold(load().lock("pretrain")):
        found = prune(load(), 1, delete=False)
    assert ([*found.versions], found.checkpoints) == (OLD[:2], {})
    with locking.hold(load().lock("finetune-all")):
        assert listed() == []
    team = open_experiment(load("name=upsell", f"tracking_uri={store().uri}"))
    with team.run("finetune-50", "0", {"backbone": SECOND}):
        assert listed() == [*OLD[:2], FIRST]
    assert listed() == OLD


def test_the_newest_unfinished_pretrainings_can_be_resumed(history, workers):
    for steps in (5, 6):
        workers.at = {4: cut_off}
        trial = f"pretrain.steps={steps}", "pretrain.checkpoint_every=1", "pretrain.log_every=1"
        with pytest.raises(KeyboardInterrupt):
            pretrain(*trial)
    *_, abandoned, newest = CheckpointManager.all_in(load().path("checkpoints"))
    Path(abandoned.uri, "labels.csv").write_text("id,churned")
    found = prune(load(), 1, delete=True)
    assert (abandoned.uri in found.checkpoints, newest.latest().step >= 3) == (True, True)
    assert fs.names_in(abandoned.uri) == ["labels.csv"]
    assert not prune(load(), 1, delete=False).checkpoints


def test_the_first_backbone_stays_while_it_tells_which_columns_are_new(history):
    wider = customers(600).with_columns(channel=pl.col("plan").reverse())
    write_shards(Path("shards"), [wider])
    store().promote(pretrain())
    outcome = stages.run(load())
    store().promote(store().resolve(outcome.results[0].model))
    assert prune(load(), 1, delete=True).kept[FIRST] == "it tells which columns are new"
    assert registered() == {FIRST, "models:/churn-backbone/4", "models:/churn-all/4"}
    assert NewColumns(load()).others_among(["channel", "plan"]) == ["plan"]


@pytest.mark.parametrize(
    "step",
    [
        (MlflowClient, "delete_model_version"),
        (LocalArtifactRepository, "delete_artifacts"),
        (MlflowClient, "delete_logged_model"),
        (MlflowClient, "delete_registered_model_tag"),
    ],
    ids=lambda step: step[1],
)
def test_cut_off_at_any_step_it_finishes_and_spares_the_project_it_is_a_copy_of(
    history, template, step, monkeypatch
):
    before, original = sum(files().values()), files(template)
    size = prune(load(), 1, delete=False).size
    with monkeypatch.context() as patch:
        patch.setattr(*step, cut_off)
        with pytest.raises(KeyboardInterrupt):
            prune(load(), 1, delete=True)
    assert sorted(prune(load(), 1, delete=True).versions) == sorted(OLD)
    assert (before - sum(files().values()), files(template), listed()) == (size, original, [])
    assert len(store().client.search_logged_models(["1"])) == 2


KILLED = """
import os, signal, sys
from tabtransformer.cli import main

def count(event, arguments, seen=[]):
    if event == "os.remove" and str(arguments[0]).endswith(".py"):  # of a model's code
        seen.append(event)
        if len(seen) == 20:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count)
main(["prune", "p.yaml", "--keep=1", "--yes"])
"""


@pytest.mark.slow
def test_killed_among_a_versions_files_it_finishes_on_the_next_call(history, ask):
    before, plan = sum(files().values()), ask()
    killed = subprocess.run([sys.executable, "-c", KILLED], check=False, timeout=300)
    assert killed.returncode == -signal.SIGKILL
    assert registered() & {*OLD} == {*OLD[1:]}
    load_model(OLD[1]).predict_proba(ROWS)
    rest = ask("--yes")
    assert 0 < rest["versions"][0]["bytes"] < plan["versions"][0]["bytes"]
    assert (before - sum(files().values()), listed()) == (plan["bytes"], [])


@pytest.mark.slow
@pytest.mark.servers
def test_on_a_tracking_server_and_s3(tmp_path, monkeypatch, ask):
    def stored():
        pages = s3.client(BUCKET).get_paginator("list_objects_v2").paginate(Bucket=BUCKET)
        return sum(each["Size"] for page in pages for each in page["Contents"])

    monkeypatch.chdir(tmp_path)
    with running_stack(tmp_path / "stack", "minio", "mlflow") as stack:
        server = stack.url("mlflow")
        write_history(*(remote := (f"tracking_uri={server}", f"workdir=s3://{BUCKET}/churn")))
        before, scores = stored(), load_model("models:/churn-all/3", server).predict_proba(ROWS)
        done = ask("--yes", *remote)
        assert [each["uri"] for each in done["versions"] if each["bytes"]] == OLD
        assert (before - stored(), len(done["checkpoints"])) == (done["bytes"], 2)
        assert (ask(*remote)["versions"], ask(*remote)["checkpoints"]) == ([], [])
        assert stages.run(load(*remote)).results[0].model == "models:/churn-all/3"
        assert_array_equal(load_model("models:/churn-all/3", server).predict_proba(ROWS), scores)


@pytest.mark.parametrize("archive", ARCHIVES[:2], ids=["0.1", "0.2"])
def test_a_store_of_an_earlier_release_keeps_its_only_versions(
    archive, tmp_path, monkeypatch, ask, cli
):
    unpack(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    shutil.copy("pipeline.yaml", "p.yaml")
    done = ask("--yes", "workdir=finished")
    assert (done["versions"], done["checkpoints"], FIRST in done["kept"]) == ([], [], True)
    scores = scored(cli, "predict", "churn-30", "finished")
    assert_frame_equal(scores, pl.read_parquet("predict.parquet"), abs_tol=1e-4)


def test_bad_input_is_refused_and_makes_no_store(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    Path("p.yaml").write_text(PIPELINE)
    assert (cli("prune", "p.yaml")[0], cli("prune", "p.yaml", "--keep=0")[0]) == (2, 2)
    status, _, errors = cli("prune", "p.yaml", "--keep=1", "--yes")
    assert (status, "There is no MLflow store" in errors, Path("runs").exists()) == (1, True, False)
