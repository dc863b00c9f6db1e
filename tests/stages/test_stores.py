"""A registry apart from the tracking store, names for Databricks, and a disk that fills."""

import re
import subprocess
import sys

import pytest

from tabtransformer import load_model
from tabtransformer.registry.store import Store
from tests.support import can_unshare

QUICK = "report={draws: 1, baselines: [], analyses: false}", "finetune={budgets: 50, head: linear}"


@pytest.fixture
def finetune(project, backbone, monkeypatch):
    monkeypatch.chdir(project.parent)
    backbone.save("backbone")
    return "finetune", project, *QUICK, "finetune.backbone=backbone"


def test_models_go_to_the_registry_that_is_set_and_under_the_names_given(
    finetune, cli, monkeypatch
):
    monkeypatch.setenv(
        "MLFLOW_REGISTRY_URI", registry := f"sqlite:///{finetune[1].parent}/registry.db"
    )
    tracking = f"sqlite:///{finetune[1].parent}/tracking.db"
    names = f"tracking_uri={tracking}", "experiment=/Shared/churn", "model_prefix=main.sales."
    for _ in range(2):
        status, output, errors = cli(*finetune, *names)
        assert (status, "models:/main.sales.churn-50/1" in output) == (0, True), errors
    for uri in (tracking, None):
        assert load_model("models:/main.sales.churn-50@champion", uri).lineage["budget"] == "50"
    monkeypatch.delenv("MLFLOW_REGISTRY_URI")
    assert Store(registry).latest("main.sales.churn-50")
    assert not Store(tracking).latest("main.sales.churn-50")
    assert Store(tracking).identity("/Shared/churn")


def test_databricks_is_refused_without_a_path_and_three_parts(finetune, cli, monkeypatch):
    monkeypatch.setattr("mlflow.MlflowClient", lambda *uris: None)  # so that nothing is asked
    assert "needs a path in `experiment`" in cli(*finetune, "tracking_uri=databricks")[2]
    assert "three parts" in cli(*finetune, "tracking_uri=databricks", "experiment=/a")[2]


FILLING = """
import os, shutil, sys
from tabtransformer.cli import main
from tabtransformer.registry.runs import Run

register, disk = Run.register, os.environ["TMPDIR"]

def on_a_full_disk(*arguments, **more):
    with open(f"{disk}/filler", "wb") as filler:
        filler.write(bytes(max(0, shutil.disk_usage(disk).free - room)))
    return register(*arguments, **more)

Run.register = on_a_full_disk
for room in (0, 30_000, 300_000, 1_500_000, 3_000_000, 10**9):
    try:
        main([*sys.argv[1:], f"workdir={disk}/run"])
    except SystemExit as ending:
        print("status", ending.code or 0)
    if os.path.exists(f"{disk}/filler"):
        os.remove(f"{disk}/filler")
"""


@pytest.mark.skipif(not can_unshare(), reason="needs Linux namespaces")
def test_a_disk_that_fills_while_registering_is_one_message_and_a_rerun_goes_on(finetune):
    small = 'mkdir disk && mount -t tmpfs -o size=60m none disk && TMPDIR="$PWD/disk" exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", small, "sh", sys.executable, "-c", FILLING]
    done = subprocess.run([*command, *finetune], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    statuses = re.findall(r"status (\d)", done.stdout)
    assert (statuses[:4], statuses[-1]) == (["1"] * 4, "0")
    errors = re.findall("Error: .*", done.stderr)
    assert len(errors) == statuses.count("1")
    assert [
        e for e in errors if not re.search("No space left|disk is full", e) or len(e) > 400
    ] == []
    assert "models:/churn-50/1" in done.stdout
