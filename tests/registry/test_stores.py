"""A registry apart from the tracking store, a moved project, and a disk that fills."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow.pyfunc
import polars as pl
import pytest
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache
from polars.testing import assert_frame_equal

from tabtransformer import load_backbone, load_model
from tabtransformer.registry.loading import with_shards_here
from tabtransformer.registry.store import Store
from tests.stored.test_workdirs import ARCHIVES
from tests.stored.write_workdirs import unpack
from tests.support import can_unshare, register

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


def test_a_copied_project_uses_only_its_own_files(finetune, cli, tmp_path_factory, monkeypatch):
    def contents(folder):
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    command, original = ("finetune", "pipeline.yaml", *finetune[2:]), Path.cwd()
    assert cli(*command)[0] == 0
    copy = shutil.copytree(original, tmp_path_factory.mktemp("copies") / "one more/my copy")
    shutil.rmtree(original / "runs/churn/mlartifacts/models")
    before = contents(original)
    monkeypatch.chdir(copy)
    _artifact_repos_cache.clear()  # as in a new process
    database = Path("runs/churn/mlflow.db").read_bytes()
    load_model("models:/churn-50/1")
    assert Path("runs/churn/mlflow.db").read_bytes() == database
    status, _, errors = cli(*command, "seed=1")
    assert status == 0, errors
    assert contents(original) == before
    client = Store.for_pipeline(None, "runs/churn").client
    for number in "12":
        assert client.get_model_version_download_uri("churn-50", number).startswith(str(copy))
        model = with_shards_here(load_model(uri := f"models:/churn-50/{number}"), uri, None)
        assert json.loads(model.lineage["unlabeled"]) == [str(copy / "shards")]
    assert {run.info.artifact_uri.startswith(str(copy)) for run in client.search_runs(["1"])} == {
        True
    }
    shutil.rmtree("shards")  # as if they had always been outside the project
    model = with_shards_here(load_model(uri := "models:/churn-50/1"), uri, None)
    assert json.loads(model.lineage["unlabeled"]) == [str(original / "shards")]


def test_a_database_that_moved_without_its_files_still_finds_them(tmp_path, backbone):
    uri = register(Store.for_pipeline(None, str(tmp_path / "old")), "churn", backbone)
    (tmp_path / "new").mkdir()
    shutil.copy(tmp_path / "old/mlflow.db", tmp_path / "new")
    store = Store.for_pipeline(None, str(tmp_path / "new"))
    later = register(store, "churn", backbone)
    assert store.resolve(later).artifacts.startswith(str(tmp_path / "new"))
    assert load_backbone(uri, store.uri).digest == backbone.digest


@pytest.mark.parametrize("archive", ARCHIVES[:2], ids=["0.1", "0.2"])
def test_mlflow_loads_a_model_whose_loader_has_moved(archive, tmp_path, monkeypatch):
    unpack(archive, tmp_path)
    store = Store(f"sqlite:///{tmp_path}/finished/mlflow.db")
    folder = Path(store.resolve("models:/churn-30/1").artifacts)
    assert "loader_module: tabtransformer.registry.pyfunc\n" in (folder / "MLmodel").read_text()
    # The archive leaves out the model's copy of its release, which MLflow puts first on the path.
    for name in ("__init__.py", "registry/__init__.py", "registry/pyfunc.py"):
        (file := folder / "code/tabtransformer" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("raise AssertionError('two releases were mixed')")
    monkeypatch.setattr(sys, "path", [*sys.path])
    rows = pl.read_csv(tmp_path / "test.csv").to_pandas()
    scores = pl.from_pandas(mlflow.pyfunc.load_model(str(folder)).predict(rows))
    assert_frame_equal(scores, pl.read_parquet(tmp_path / "predict.parquet"), abs_tol=1e-4)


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
    statuses = re.findall(r"status (\d+)", done.stdout)
    assert (statuses[:4], statuses[-1]) == (["75"] * 4, "0")
    errors = re.findall("Error: .*", done.stderr)
    assert len(errors) == statuses.count("75")
    assert [
        e for e in errors if not re.search("No space left|disk is full", e) or len(e) > 400
    ] == []
    assert "models:/churn-50/1" in done.stdout
