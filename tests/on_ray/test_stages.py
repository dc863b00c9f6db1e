"""The stages on a real Ray."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

from tabtransformer import load_backbone
from tabtransformer.backbone.row_order import RowOrder
from tabtransformer.cluster import capacity, ray_internals
from tabtransformer.cluster.capacity import check_every_node
from tabtransformer.cluster.session import RaySession
from tabtransformer.errors import NonFiniteLossError, UserError
from tabtransformer.features import builder
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.sentences import SentenceModel
from tabtransformer.finetuning.selector import Selector
from tabtransformer.labels.held_out import FittedRows
from tabtransformer.labels.random_rows import PoolSplit
from tabtransformer.labels.target import Examples
from tabtransformer.pipeline import run as stages
from tabtransformer.pipeline import select
from tabtransformer.pipeline.config import open_experiment
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.vocabulary import embed_on_ray
from tabtransformer.registry.store import Store
from tabtransformer.settings import PretrainSettings
from tests.backbone.test_row_order import batches_of
from tests.pipeline.test_shuffle import shuffle_of
from tests.support import (
    SMALL,
    customers,
    new_learner,
    python,
    remarks,
    scan_files,
    train,
    vocabulary_of_shards,
    write_project,
    write_shards,
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A whole run with two workers."""
    project = write_project(tmp_path_factory.mktemp("run"))
    return project, stages.run(load_pipeline(project, ["compute={workers: 2, precision: fp32}"]))


@pytest.fixture
def ray(tmp_path):
    with RaySession(str(tmp_path)) as session:
        yield session


def test_a_run_registers_every_model_with_one_mlflow_run_per_stage(finished):
    _, outcome = finished
    client = outcome.store.client
    assert [r.model for r in outcome.results] == ["models:/churn-50/1", "models:/churn-200/1"]
    assert outcome.results[1].scores["pretrained"]["auc"] > 0.9
    runs = client.search_runs([client.get_experiment_by_name("churn").experiment_id])
    assert sorted((run.data.tags["stage"], run.info.status) for run in runs) == [
        (name, "FINISHED")
        for name in ("finetune-200", "finetune-50", "pretrain", "report", "vocabulary")
    ]
    version = client.get_model_version("churn-backbone", "1")
    backbone = load_backbone(outcome.backbone, outcome.store.uri)
    assert [step for step, _ in backbone.pretraining["curves"]["rtd_loss"]] == [20, 40, 60]
    page = Path(outcome.report).read_text()
    assert all(f"<th>{name}</th>" in page for name in backbone.vocabulary.names)
    assert "churned" not in backbone.vocabulary.names
    assert (version.tags["vocabulary"], version.tags["data_rows"]) == (
        backbone.vocabulary.digest,
        "3000",
    )
    for key in (
        "rtd_loss",
        "rtd_held_out_loss",
        "mlm_frequency_loss",
        "rows_per_second",
        "data_wait_share",
    ):
        assert sorted({m.step for m in client.get_metric_history(version.run_id, key)}) == [
            20,
            40,
            60,
        ]


def test_two_workers_on_ray_train_what_one_process_does(finished, test_rows):
    project, outcome = finished
    shards, settings = project.with_name("shards"), load_pipeline(project).pretrain
    backbone = load_backbone("models:/churn-backbone/1", outcome.store.uri)
    vocabulary = vocabulary_of_shards(shards, label="churned")
    assert backbone.vocabulary == vocabulary
    table, alone = scan_files([str(shards)]), new_learner(vocabulary.specs(SMALL), settings, SMALL)
    ids = frame_ids(customers(3000), vocabulary)
    train(alone, np.concatenate(ids[batches_of(RowOrder(table.rows, 0, settings))]))
    assert not project.with_name("runs").joinpath("churn", "_shuffled").exists()
    expected = alone.model.encoders(torch.tensor(frame_ids(test_rows, vocabulary))).detach()
    assert np.abs(backbone.embed(test_rows) - expected.numpy()).mean() < 0.005


def test_a_rerun_skips_every_stage(finished, caplog):
    project, outcome = finished
    caplog.set_level("INFO", "tabtransformer")
    assert stages.run(load_pipeline(project)).results == outcome.results
    assert caplog.text.count("up to date") == 4


def test_a_shortlist_from_ray_is_the_one_from_this_process(project, backbone, ray, monkeypatch):
    rows, table = customers(60), scan_files([str(project.with_name("shards"))])
    labeled = Examples(
        frame_ids(rows, backbone.vocabulary), (rows["churned"] == "yes").to_numpy() * 1
    )
    selector, mapped = Selector.of(backbone, labeled, 0), []
    split = PoolSplit(np.arange(10), (), None, np.inf, np.inf, np.zeros(0), FittedRows())
    monkeypatch.setattr(select, "CELLS_PER_TASK", 8000)

    def shortlist():
        found = select.shortlist_table(
            selector, table, np.zeros(0, np.uint64), split, 50, (0, 1), ray
        )
        return found.positions.tolist(), found.pool_rows

    on_ray = ray.map
    monkeypatch.setattr(ray, "map", lambda *given: mapped.append(1) or on_ray(*given))
    here = shortlist()
    monkeypatch.setattr(select, "MOST_CELLS_HERE", 0)
    assert (shortlist(), mapped, here[1]) == (here, [1], 2990)

    sampled = select.shortlist_table(
        selector, table, np.zeros(0, np.uint64), split, 500, (0, 1), ray, most_rows=300
    )
    assert 295 <= sampled.pool_rows <= 300
    assert np.bincount(sampled.positions // 1000).min() > 70  # from all over the table


def test_a_sentence_model_runs_in_tasks(minilm, ray):
    model, texts = SentenceModel.fetch(minilm), remarks(6)["remark"].to_list()
    in_tasks = embed_on_ray(model, texts, ray, gpu=True)  # this Ray has none
    np.testing.assert_allclose(in_tasks, model.embed(texts), atol=1e-5)


def test_a_node_that_lacks_a_file_or_the_store_is_named(project):
    pipeline = load_pipeline(project)
    identity, workdir = open_experiment(pipeline).store.identity("churn"), pipeline.workdir
    check_every_node([str(project)], workdir, str(project), (None, "churn", identity))
    with pytest.raises(UserError, match=r"On the node .* is not visible"):
        check_every_node([], workdir, str(project.with_name("marker")), None)
    with pytest.raises(UserError, match="another store"):
        check_every_node([], workdir, str(project), (None, "churn", "1-0"))


def test_rows_that_ray_data_shuffles_are_in_the_one_order(project, ray, monkeypatch):
    monkeypatch.setattr("tabtransformer.pipeline.pretrain.shuffle.MOST_CELLS_HERE", 0)
    settings = PretrainSettings(steps=100, batch_size=77, shuffle_rows=500)
    shuffle = shuffle_of(project.with_name("shards"), project.parent, settings, block_rows=900)
    shuffle.write(on_ray=ray.map)
    ids = frame_ids(customers(3000), shuffle.vocabulary)
    batches = np.concatenate(list(shuffle.rows.batches(37, slice(38, 77))))
    np.testing.assert_array_equal(batches, ids[batches_of(shuffle.rows.order)[37:, 38:]])


@pytest.fixture
def _counting_on_ray(monkeypatch):
    monkeypatch.setattr("tabtransformer.pipeline.vocabulary.CELLS_PER_TASK", 400_000)


@pytest.mark.usefixtures("_counting_on_ray")
def test_changed_shards_give_a_new_vocabulary_and_resharding_the_same(project):
    first = stages.vocab(load_pipeline(project))
    assert first == vocabulary_of_shards(project.with_name("shards"), label="churned")
    resharded = write_shards(project.with_name("other"), customers(3000).reverse().iter_slices(130))
    assert stages.vocab(load_pipeline(project, [f"data.unlabeled={resharded}"])) == first
    write_shards(project.with_name("shards"), [customers(10)])
    assert stages.vocab(load_pipeline(project)).rows == 2310


@pytest.mark.slow
def test_a_non_finite_loss_stops_both_workers_and_registers_nothing(project):
    pipeline = load_pipeline(
        project, ["pretrain={learning_rate: 1e30, shuffle_rows: 9999}", "compute.workers=2"]
    )
    with pytest.raises(NonFiniteLossError, match=r"^The loss stopped being finite"):
        stages.run(pipeline)
    client = Store.for_pipeline(None, pipeline.workdir).client
    assert not client.search_registered_models()
    assert client.search_runs(["1"], "tags.stage = 'pretrain'")[0].info.status == "FAILED"
    assert not list(project.parent.glob("runs/churn/checkpoints/*/*"))


@pytest.mark.usefixtures("_counting_on_ray")
def test_a_shard_that_is_corrupt_inside_gets_one_message(project, cli, monkeypatch):
    monkeypatch.setattr(builder, "SCREENED_ROWS", 10)  # so a task finds it
    shard = project.parent / "shards/part-002.parquet"
    content = shard.read_bytes()
    shard.write_bytes(content[:4] + bytes(600) + content[604:])
    status, _, errors = cli("run", project)
    assert (status, "Traceback" in errors) == (1, False)
    assert errors.splitlines()[-1].startswith(f"Error: Cannot read {shard} as parquet")


@pytest.mark.parametrize("command", [("impute", "--draws=2"), ("audit", "--top=50")])
def test_cleaning_on_ray_gives_what_one_process_does(finished, cli, tmp_path, monkeypatch, command):
    monkeypatch.setattr("tabtransformer.pipeline.predict.BATCHES_PER_TASK", 0.03)
    store, files = f"--tracking-uri={finished[1].store.uri}", [tmp_path / f"{n}.csv" for n in "ab"]
    customers(1500, seed=4).write_csv(source := tmp_path / "rows.csv")
    for file, more in zip(files, ([], ["--ray"]), strict=True):
        status, _, errors = cli(*command, "models:/churn-backbone/1", source, file, store, *more)
        assert status == 0, errors
    assert_frame_equal(*map(pl.read_csv, files), abs_tol=1e-5)


def test_scoring_on_ray_gives_what_one_process_does(finished, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tabtransformer.pipeline.predict.BATCHES_PER_TASK", 0.03)
    store, files = f"--tracking-uri={finished[1].store.uri}", [tmp_path / f"{n}.csv" for n in "ab"]
    rows = customers(2000, seed=4).with_row_index("id").with_columns(region=pl.col("region") + 1)
    rows.write_csv(source := tmp_path / "rows.csv")
    said = [
        cli("predict", "models:/churn-50/1", source, file, "--keep=id", store, *more)
        for file, more in zip(files, ([], ["--ray"]), strict=True)
    ]
    for _, _, errors in said:
        assert "unseen category:\n  region: 984, such as '22'\n" in errors
    assert_frame_equal(*map(pl.read_csv, files), abs_tol=1e-5)
    rows.write_parquet(source := tmp_path / "lots.parquet", row_group_size=500)
    parts = tmp_path / "parts"
    assert cli("predict", "models:/churn-50/1", source, f"{parts}/", store, "--ray")[0] == 0
    assert len(list(parts.glob("part-*"))) > 1
    chances = pl.read_parquet(parts / "part-*")["probability"]
    np.testing.assert_allclose(chances, pl.read_csv(files[0])["probability"], atol=1e-5)
    rows.with_columns(spend=pl.lit("lots")).write_parquet(source)
    status, _, errors = cli(
        "predict", "models:/churn-50/1", source, tmp_path / "c.csv", store, "--ray"
    )
    assert (status, errors.startswith("Error: The numeric column 'spend'")) == (1, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "a.csv",
        "b.csv",
        "lots.parquet",
        "parts",
        "rows.csv",
    ]


def test_workers_that_the_cluster_has_no_room_for_are_refused(project, cli):
    status, _, errors = cli("pretrain", project, "compute.workers=5")
    assert status == 1
    assert "The Ray cluster has 4 CPUs" in errors


@pytest.mark.slow
def test_ray_address_is_honoured(project, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray_internals.head_address())
    code = """
from tabtransformer import cli
from tabtransformer.pipeline import vocabulary
vocabulary.CELLS_PER_TASK = 400_000
cli.main(sys.argv[1:])"""
    python(code, "vocab", project)
    assert "Connected to Ray cluster" in (project.parent / "runs/churn/logs/ray.log").read_text()
    assert (project.parent / "runs/churn/vocabulary.json").exists()


def test_rays_private_calls_answer():
    ray_internals.kv_put("test", "key", b"value")
    assert [ray_internals.kv_get("test", key) for key in ("key", "other")] == [b"value", None]
    assert ray_internals.autoscaler_status().version > 0
    assert not capacity.autoscales()
