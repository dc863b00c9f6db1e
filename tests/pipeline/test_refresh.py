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
