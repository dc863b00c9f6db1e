"""The pretraining stage with one worker in this process. tests/on_ray has the real workers."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

from tabtransformer import load_backbone
from tabtransformer.backbone.learner import Learner
from tabtransformer.cluster import process
from tabtransformer.cluster.session import RaySession
from tabtransformer.errors import NonFiniteLossError, OutageError, UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.pipeline import run as stages
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.pretrain import driver
from tabtransformer.registry.store import Store
from tests.lakes import LIVE, write_delta, write_iceberg
from tests.stored.test_workdirs import ARCHIVES, pretraining_in, scored
from tests.stored.write_workdirs import unpack
from tests.support import customers, remarks, scan_files, train, vocabulary_of, write_shards


@pytest.fixture(autouse=True)
def workers(monkeypatch):
    """Stands in for Ray. Its `at` maps a step to a function to call on the group there, once."""
    workers = SimpleNamespace(at={}, starts=0)

    class Group:
        device = torch.device("cpu")
        stop_wanted = is_drained = False

        def __init__(self, resources, logs, on_step):
            self.on_step = on_step

        def wait_for_nodes(self):
            workers.starts += 1

        def run(self, work):
            work(self)

        def report(self, step, metrics):
            self.on_step(step, metrics)
            workers.at.pop(step, lambda group: None)(self)
            return self.stop_wanted or self.is_drained

    monkeypatch.setattr(RaySession, "start", lambda self: None)
    monkeypatch.setattr(RaySession, "map", lambda self, work, items: map(work, items))
    monkeypatch.setattr(driver, "WorkerGroup", Group)
    monkeypatch.setattr("tabtransformer.backbone.loop.SECONDS_BETWEEN_VOTES", 0)
    return workers


def pretrained(project, *overrides):
    outcome = stages.pretrain(load_pipeline(project, overrides))
    return load_backbone(outcome.backbone, outcome.store.uri)


def lose_a_worker(group):
    raise OSError("A worker died.")


def test_a_lost_worker_a_drain_and_a_stop_change_no_weight(project, workers, tmp_path, caplog):
    caplog.set_level("INFO", "tabtransformer")
    unbroken = pretrained(project, f"workdir={tmp_path / 'unbroken'}")
    workers.at = {
        25: lose_a_worker,
        33: lambda group: setattr(group, "is_drained", True),
        47: lambda group: setattr(group, "stop_wanted", True),
    }
    with pytest.raises(process.Terminated):
        pretrained(project)
    assert "A worker died.\nRestarting the workers, resuming after step 20." in caplog.text
    assert (
        "A node is being drained.\nRestarting the workers, resuming after step 33." in caplog.text
    )
    assert "Stopped. A rerun resumes after step 47." in caplog.text
    assert pretrained(project).digest == unbroken.digest


def test_only_restarts_with_no_checkpoint_between_them_are_counted(project, workers):
    workers.at = dict.fromkeys([5, 25, 45, 46], lose_a_worker)
    with pytest.raises(UserError, match=r"used up: A worker died.\n.* resume after step 40"):
        pretrained(project, "compute.max_restarts=1")
    assert workers.starts == 4


def test_weights_that_mlflow_missed_are_registered_without_training(project, workers, monkeypatch):
    def down(pipeline):
        raise OutageError("MLflow is down.")

    with monkeypatch.context() as patch:
        patch.setattr(stages, "open_experiment", down)
        with pytest.raises(OutageError, match="The trained weights are safe"):
            pretrained(project)
    assert (pretrained(project).source, workers.starts) == ("models:/churn-backbone/1", 1)


def test_a_new_store_gets_both_runs_and_one_that_cannot_be_is_refused_first(project, workers):
    with pytest.raises(UserError, match="Cannot use the MLflow store"):
        pretrained(project, f"tracking_uri=sqlite:///{project}/mlflow.db")
    assert workers.starts == 0
    pretrained(project, f"tracking_uri={(uri := f'sqlite:///{project.parent}/new.db')}")
    runs = Store(uri).client.search_runs(["1"])
    found = sorted((run.data.tags["stage"], run.info.status) for run in runs)
    assert found == [("pretrain", "FINISHED"), ("vocabulary", "FINISHED")]


def test_a_non_finite_loss_is_not_tried_again_and_registers_nothing(project, workers):
    pipeline = load_pipeline(project, ["pretrain.learning_rate=1e30"])
    with pytest.raises(NonFiniteLossError, match=r"^The loss stopped being finite"):
        stages.run(pipeline)
    client = Store.for_pipeline(None, pipeline.workdir).client
    assert (workers.starts, client.search_registered_models()) == (1, [])
    assert client.search_runs(["1"], "tags.stage = 'pretrain'")[0].info.status == "FAILED"
    assert not list(project.parent.glob("runs/churn/checkpoints/*/*"))


def test_a_run_continues_from_a_backbone_on_new_shards(project, tmp_path, caplog):
    caplog.set_level("INFO", "tabtransformer")
    parent = pretrained(project)
    rows = customers(2000, seed=8).with_columns(pl.col("plan").replace("team", "new"), more=1)
    overrides = [
        f"data.unlabeled={write_shards(tmp_path / 'new', [rows])}",
        "pretrain={steps: 2, learning_rate: 1e-5, shuffle_rows: 9999}",
        "pretrain.continue_from=models:/churn-backbone/latest",
    ]
    with pytest.raises(UserError, match=r"set model\.layers=1 pretrain\.objective=both as"):
        pretrained(project, *overrides, "model.layers=2", "pretrain.objective=rtd")
    for _ in range(2):  # the second time, `latest` is the run's own result
        child = pretrained(project, *overrides)
        assert child.source == "models:/churn-backbone/2"
    assert "New in plan: 'new'" in caplog.text
    assert child.vocabulary.names == parent.vocabulary.names
    assert child.vocabulary.left_out["more"] == "constant"
    assert child.lineage["continued_from"] == "models:/churn-backbone/1"
    assert 0 < np.abs(child.embed(rows) - parent.embed(rows)).max() < 0.01
    heads = (each.objectives["rtd.weight"] for each in (child, parent))
    torch.testing.assert_close(*heads, atol=1e-3, rtol=0)

    remarks(1500, seed=8).drop("angry").write_parquet(tmp_path / "text.parquet")
    grown = pretrained(project, *overrides, f"data.unlabeled={tmp_path / 'text.parquet'}")
    assert grown.vocabulary.roles == parent.vocabulary.roles | {"remark": "text"}
    assert grown.embed(remarks(5)).shape == (5, parent.width // 5 * 8)


@pytest.mark.parametrize("write", [write_delta, write_iceberg])
def test_a_lake_table_gives_its_live_rows_and_its_snapshot(project, write):
    write(root := str(project.with_name("lake")))
    quick = ["finetune.budgets=all", "report={draws: 1, baselines: [], analyses: false}"]
    sources = [f"data.unlabeled={root}", f"data.labeled={root}", "finetune.head=linear"]
    outcome = stages.run(load_pipeline(project, [*sources, *quick]))
    backbone, model = (outcome.store.latest(name).tags for name in ("churn-backbone", "churn-all"))
    assert backbone["data_rows"] == model["labels"] == str(len(LIVE))
    assert backbone["data_snapshot"] == model["data_snapshot"] == scan_files([root]).snapshots != ""
    assert backbone["vocabulary"] == vocabulary_of(LIVE.drop("churned")).digest


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.parent.name)
def test_a_stored_run_that_was_interrupted_resumes_in_this_releases_order(
    archive, cli, tmp_path, monkeypatch
):
    unpack(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    pretraining = pretraining_in("interrupted")
    checkpoint = pretraining.checkpoints.latest()
    step = checkpoint.step
    assert 10 <= step < 40
    status, _, errors = cli("pretrain", "pipeline.yaml", "workdir=interrupted")
    assert status == 0, errors
    assert "Vocabulary: up to date" in errors
    assert f"resuming after step {step}" in errors
    assert ("It restores" in errors) == (archive not in ARCHIVES[:2])  # they held out other rows
    ours = scored(cli, "embed", "churn-backbone", "interrupted")["embedding"].to_numpy()

    settings, shuffle = pretraining.pipeline.pretrain, pretraining.shuffle
    learner = Learner(pretraining.model, settings, 0, torch.device("cpu"), "fp32")
    checkpoint.restore(learner)
    shuffle.write(map)
    batches = np.concatenate(list(shuffle.rows.batches(0, slice(0, settings.batch_size))))
    train(learner, np.concatenate(batches))
    rows = frame_ids(pl.read_csv("test.csv", try_parse_dates=True), shuffle.vocabulary)
    expected = learner.model.encoders(torch.tensor(rows)).detach().numpy()
    assert np.abs(ours - expected).mean() < 1e-4
    unbroken = pl.read_parquet("embed.parquet")["embedding"].to_numpy()  # in the earlier order
    assert np.abs(ours - unbroken).mean() < 0.05
