"""`refresh`, with one worker in this process. test_three_months.py has it on real servers."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from tabtransformer.pipeline import run
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.refresh import will_pretrain
from tabtransformer.registry.store import Store
from tests.pipeline import test_pretrain
from tests.support import ROOT, customers, write_shards

workers = test_pretrain.workers

PIPELINE = """
name: churn
data: {unlabeled: shards, labeled: labels, label: churned}
model: {width: 8, layers: 1, heads: 2}
pretrain: {steps: 6, batch_size: 64}
finetune: {budgets: [all], head: linear}
report: {draws: 1, baselines: [], analyses: false, find_groups: false}
"""
NOTHING = "Nothing is new, so nothing was done."


@pytest.fixture
def refresh(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    Path("p.yaml").write_text(PIPELINE)
    write_shards(Path("shards"), [customers(300)])

    def refresh(*overrides):
        status, output, errors = cli("refresh", "p.yaml", *overrides)
        assert status == 0, errors
        return output + errors

    return refresh


def versions():
    store = Store.for_pipeline(None, load_pipeline("p.yaml").workdir)
    return [len(store.versions(f"churn-{name}")) for name in ("backbone", "all")]


def cut_off(*arguments):
    raise KeyboardInterrupt


def test_it_does_only_what_is_new_and_finishes_what_was_cut_off(refresh, workers, cli, monkeypatch):
    assert will_pretrain(load_pipeline("p.yaml"))
    assert ("There are no labels yet" in refresh(), versions()) == (True, [1, 0])
    write_shards(Path("labels"), [customers(60, seed=1)])
    assert not will_pretrain(load_pipeline("p.yaml"))
    assert ("since the last refresh: the labels." in refresh(), versions()) == (True, [1, 1])
    customers(300).write_parquet("shards/part-000.parquet")  # the same rows, exported again
    assert NOTHING in refresh("compute.max_restarts=9")

    customers(200, seed=5).write_parquet("shards/more.parquet")
    with monkeypatch.context() as patch:
        patch.setattr(run, "write_report", cut_off)
        assert cli("refresh", "p.yaml")[0] != 0
    assert ("Models:      models:/churn-all/2" in refresh(), versions()) == (True, [2, 2])
    assert "churn-all/2" in Path("runs/churn/results.json").read_text()
    assert NOTHING in refresh()
    idle = json.loads(cli("refresh", "p.yaml", "--json")[1])
    assert [idle["backbone"], idle["models"][0]["uri"], idle["models"][0]["positive"]] == [
        "models:/churn-backbone/2",
        "models:/churn-all/2",
        "yes",
    ]

    shutil.rmtree("labels")
    assert cli("refresh", "p.yaml")[0] == 1  # lost labels are not labels still to come


def test_on_another_backbone_it_only_refits(refresh, backbone, monkeypatch, capfd):
    backbone.save("backbone")
    write_shards(Path("labels"), [customers(60, seed=1)])
    refresh(given := "finetune.backbone=backbone")
    monkeypatch.setattr(sys, "argv", ["refresh.py", "p.yaml", given])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "jobs/refresh.py"), run_name="__main__")
    assert (NOTHING in capfd.readouterr().out, versions()) == (True, [0, 1])


@pytest.fixture
def models_of(refresh, backbone, cli):
    """Run a command on a given backbone. Returns each model's URI and positive class."""
    backbone.save("backbone")

    def models_of(command, *overrides):
        status, output, errors = cli(
            command, "p.yaml", "finetune.backbone=backbone", "--json", *overrides
        )
        assert status == 0, errors
        return [(each["uri"], each["positive"]) for each in json.loads(output)["models"]]

    return models_of


def test_a_trial_in_between_does_not_change_the_answer(models_of):
    write_shards(Path("labels"), [customers(60, seed=1)])
    own, budget = [("models:/churn-30/1", "yes")], "finetune.budgets=30"
    assert models_of("refresh", budget) == own
    models_of("finetune", "finetune.budgets=40")
    assert models_of("refresh", budget) == own
    assert models_of("report", budget) == [*own, ("models:/churn-40/1", "yes")]
    models_of("finetune", "finetune.budgets=50", "seed=3")  # its report has no other budget
    assert models_of("refresh", budget) == own
    Path("runs/churn/results.json").unlink()
    assert models_of("refresh", budget) == own


def test_every_call_names_a_model_from_hints_alone(models_of):
    given = "finetune={budgets: 0, hints: {spend: up}, backbone: backbone}", "data.classes=[yes,no]"
    for _ in range(2):
        assert models_of("refresh", *given) == [("models:/churn-0/1", "yes")]


def test_a_damaged_note_is_as_none(refresh):
    refresh()
    Path("runs/churn/refreshed.json").write_text("")
    assert (NOTHING in refresh(), NOTHING in refresh(), versions()) == (False, True, [1, 0])
