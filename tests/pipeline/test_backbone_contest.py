"""Comparing backbones, and their champion. One worker trains in this process."""

import re
import shutil
from pathlib import Path

import polars as pl
import pytest

from tabtransformer import load_backbone
from tabtransformer.evaluation.metrics import Difference
from tabtransformer.evaluation.restoring import Pairs
from tabtransformer.pipeline import run as stages
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.pretrain import contest, stage
from tabtransformer.pipeline.pretrain.continuation import what_is_new
from tabtransformer.pipeline.pretrain.own import own_backbone
from tabtransformer.registry.store import Store
from tests.pipeline import test_pretrain
from tests.pipeline.test_refresh import cut_off
from tests.stored.test_workdirs import ARCHIVES
from tests.stored.write_workdirs import unpack
from tests.support import customers, write_shards

workers = test_pretrain.workers

PIPELINE = """
name: churn
data: {unlabeled: shards, labeled: labeled.parquet, label: churned}
model: {width: 16, layers: 1, heads: 2}
pretrain: {steps: 150, batch_size: 64}
finetune: {budgets: [all], head: linear}
report: {draws: 1, baselines: [], analyses: false, find_groups: false}
"""
CHAMPION, TRIAL, QUICK = "models:/churn-backbone@champion", "pretrain.steps=20", "pretrain.steps=2"
TEAM = "name=upsell", f"finetune.backbone={CHAMPION}"


def load(*overrides):
    return load_pipeline("p.yaml", overrides)


def pretrain(*overrides):
    outcome = stages.pretrain(load(*overrides))
    return outcome.store.resolve(outcome.backbone)


def refresh(*overrides):
    outcome = stages.pretrain(load(*overrides), None, what_is_new(load(*overrides)))
    return outcome.store.resolve(outcome.backbone)


def store():
    return Store.for_pipeline(None, load().workdir)


def number(uri):
    return store().resolve(uri).number


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return tmp_path_factory.mktemp("contest") / "project"


@pytest.fixture
def full(template, tmp_path, monkeypatch):
    """A project with one full pretraining, which is returned."""
    if not template.exists():
        write_shards(template / "shards", customers(4000).iter_slices(2000))
        monkeypatch.chdir(template)
        customers(60, seed=1).write_parquet("labeled.parquet")
        Path("p.yaml").write_text(PIPELINE)
        pretrain()
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return store().resolve(CHAMPION)


def test_a_trial_of_20_steps_takes_no_alias_and_changes_no_teams_model(full, cli):
    before = stages.finetune(load(*TEAM)).results[0]
    trial = pretrain(TRIAL, "seed=3", "pretrain.objective=rtd", "vocabulary.min_count=400")
    assert trial.tags["contest"].startswith("lost to version 1: ")
    assert trial.tags["scored_cells"] == full.tags["scored_cells"]
    assert 0.45 < float(trial.tags["restores"]) < float(full.tags["restores"]) - 0.05
    assert (number(CHAMPION), number("models:/churn-backbone/latest")) == (1, 2)
    after = stages.finetune(load(*TEAM)).results[0]
    assert (after.backbone, after.model) == (full.uri, before.model)

    listed = cli("models", "p.yaml")[1]
    assert re.search(r"backbone/1 +restores \d\d\.\d% +champion .*steps=150 seed=0", listed)
    assert re.search(r"upsell-all/1 in runs/upsell.*\n.*backbone/2 .*steps=20 seed=3", listed)
    assert "pretrain.batch_size" not in listed
    runs = store().client.search_runs(["1"], "tags.stage='pretrain'")
    assert [run.info.run_name for run in runs] == [
        "pretrain objective=rtd steps=20 seed=3 churn-backbone/2",
        "pretrain churn-backbone/1",
    ]

    own = load().backbone_uri
    assert own_backbone(load(), own) == own_backbone(load("seed=5"), own) == full.uri
    assert str(what_is_new(load())) == f"Nothing is new since {full.uri}."


def test_a_pipeline_fine_tunes_on_its_own_backbone_and_can_go_back(full, workers):
    def run(*overrides):
        (result,) = stages.run(load(*overrides)).results
        return result.backbone[-1], result.model[-1], number("models:/churn-all/latest")

    assert (run(), run(TRIAL)) == (("1", "1", 1), ("2", "2", 2))
    starts = workers.starts
    assert (run(), number("models:/churn-backbone/latest")) == (("1", "1", 1), 1)
    assert stages.report(load()).results[0].model == "models:/churn-all/1"
    assert (run(TRIAL), workers.starts, number(CHAMPION)) == (("2", "2", 2), starts, 1)


def test_a_better_backbone_takes_the_alias_unless_it_is_pinned(full, cli):
    pretrain(TRIAL)
    assert cli("promote", "models:/churn-backbone/2", "--pin")[0] == 0
    assert pretrain().tags["contest"].endswith("but a user has pinned version 2")
    assert cli("promote", "models:/churn-backbone/2", "--no-pin")[0] == 0
    pretrain(TRIAL)
    assert (pretrain().tags["contest"][:14], number(CHAMPION)) == ("beat version 2", 1)


def test_a_refresh_goes_on_from_the_champion_and_takes_the_alias(full, monkeypatch, workers):
    pretrain(TRIAL)
    customers(2000, seed=4).write_parquet("shards/more.parquet")
    with monkeypatch.context() as patch:
        patch.setattr(stage, "challenge", cut_off)
        with pytest.raises(KeyboardInterrupt):
            refresh()
    starts = workers.starts
    refreshed = refresh()
    assert (refreshed.number, refreshed.tags["continued_from"]) == (3, full.uri)
    assert (number(CHAMPION), workers.starts, bool(what_is_new(load()))) == (3, starts, False)
    assert "may have trained" not in refreshed.tags["contest"]


def test_what_cannot_be_compared_leaves_the_alias_and_says_why(full, cli):
    def fate(*overrides):
        return pretrain("pretrain.steps=2", *overrides).tags["contest"]

    assert fate("data.ignore=spend") == "cannot replace version 1: it lacks 'spend'"
    assert "not judged: its table has 2,000 rows" in fate("data.unlabeled=shards/part-000.parquet")
    pl.read_parquet("shards").sort("spend").write_parquet("sorted.parquet")
    assert re.fullmatch(
        "was not judged: .*, which version 1 may have trained on",
        fate("data.unlabeled=sorted.parquet"),
    )
    assert number(CHAMPION) == 1
    assert re.findall(r"% \((\w)\)", cli("models")[1]) == ["A", "B", "C", "D"]


def test_an_ignored_column_makes_refresh_start_afresh_only_once(full):
    ignoring = "data.ignore=spend", "pretrain.steps=3"
    assert (refresh(*ignoring).number, bool(what_is_new(load(*ignoring)))) == (2, False)
    customers(100, seed=4).write_parquet("shards/more.parquet")
    assert what_is_new(load(*ignoring)).backbone == "models:/churn-backbone/2"
    assert what_is_new(load()).backbone == full.uri


@pytest.mark.parametrize("archive", ARCHIVES[:2], ids=["0.1", "0.2"])
def test_an_earlier_releases_latest_backbone_is_its_champion(archive, tmp_path, monkeypatch):
    unpack(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    shutil.copy("pipeline.yaml", "p.yaml")
    uri = f"sqlite:///{tmp_path}/finished/mlflow.db"
    assert load_backbone(CHAMPION, uri).source == "models:/churn-backbone/1"
    trial = pretrain("workdir=finished", "pretrain.steps=1")
    assert "which version 1 may have trained on" in trial.tags["contest"]
    assert load_backbone(CHAMPION, uri).source == "models:/churn-backbone/1"


def test_only_rows_that_the_champion_has_not_seen_win_a_tie(full, monkeypatch):
    def wins(*overrides):
        version = pretrain(*overrides)
        assert version.tags["contest"].startswith("tied with")
        return version.number == number(CHAMPION)

    monkeypatch.setattr(Pairs, "lead", lambda *_: Difference(0.0, 0.01, 100))
    monkeypatch.setattr(contest, "length_of", lambda *_: 1)
    customers(500, seed=4).write_parquet("shards/more.parquet")
    assert refresh(QUICK).number == number(CHAMPION)
    assert not wins(QUICK)
    rows = pl.read_parquet("shards")
    rows.reverse().write_parquet("rewritten.parquet")
    assert not wins(QUICK, "data.unlabeled=rewritten.parquet")
    rows[:-300].write_parquet("older.parquet")
    assert not wins(QUICK, "data.unlabeled=older.parquet")
    pl.concat([rows[300:], customers(100, seed=5)]).write_parquet("window.parquet")
    assert wins(QUICK, "data.unlabeled=window.parquet")
