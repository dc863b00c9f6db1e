"""Three months of `refresh`, on Ray with an MLflow server and MinIO."""

import io
import re

import mlflow.pyfunc
import polars as pl
import pytest

from infra.stack import BUCKET
from tabtransformer import load_backbone, load_model
from tabtransformer.cluster.session import RaySession, embedded_ray
from tabtransformer.pipeline import run
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.finetune_inputs import read_labels
from tabtransformer.registry.store import Store
from tabtransformer.storage import fs
from tests.support import customers, fill_in, running_stack

HOME = f"s3://{BUCKET}"
PIPELINE = f"""
name: churn
workdir: {HOME}/run
data: {{unlabeled: {HOME}/shards, labeled: {HOME}/labels, label: churned, key: id, time: day}}
model: {{width: 16, layers: 1, heads: 2}}
pretrain: {{steps: 60, batch_size: 64}}
finetune: {{budgets: [all]}}
report: {{draws: 1, baselines: [], analyses: false}}
"""
IS_GOLD = (pl.col("id") >= 1000) & (pl.col("plan") == "team")
ROWS = (
    customers(3000, seed=3)
    .with_row_index("id")
    .with_columns(
        plan=pl.when(IS_GOLD).then(pl.lit("gold")).otherwise("plan"),
        day=pl.date(2026, 1 + pl.col("id") // 1000, 1 + pl.col("id") % 1000 * 28 // 1000),
        channel=pl.format("c{}", pl.col("id") % 3),
    )
)
FIRST, SECOND, THIRD = ROWS.drop("churned").iter_slices(1000)


@pytest.fixture
def store(tmp_path, monkeypatch):
    with running_stack(tmp_path / "stack", "minio", "mlflow") as stack:
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", stack.url("mlflow"))
        with embedded_ray(cpus=4):
            yield Store(stack.url("mlflow"))


def write_shard(month, rows):
    rows.write_parquet(file := io.BytesIO())
    fs.write(f"{HOME}/shards/{month}.parquet", file.getvalue())


def never(*arguments):
    raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.servers
def test_three_months_lose_no_label_and_break_no_caller(store, cli, tmp_path, monkeypatch):
    (pipeline := tmp_path / "pipeline.yaml").write_text(PIPELINE)
    request, answers = ROWS.drop("id", "churned", "channel")[::10].to_pandas(), []
    churned = (ROWS["churned"][::10] == "yes").to_numpy()

    def label(name, *arguments):
        status, _, errors = cli("select", pipeline, f"--output={HOME}/labels/{name}", *arguments)
        assert status == 0, errors
        (copy := tmp_path / name).write_bytes(fs.read(f"{HOME}/labels/{name}"))
        fill_in(copy, ROWS, "churned")
        fs.write(f"{HOME}/labels/{name}", copy.read_bytes())

    def refresh(backbone, labels, random, on_ray=True):
        """Returns what it said, and the champion's number."""
        with monkeypatch.context() as patch:
            if not on_ray:
                patch.setattr(RaySession, "start", never)
            status, output, errors = cli("refresh", pipeline)
        assert status == 0, errors
        tags = store.latest("churn-all").tags
        assert tags["backbone"] == store.latest("churn-backbone").uri
        assert tags["backbone"] == f"models:/churn-backbone/{backbone}"
        read = read_labels(load_pipeline(pipeline), ())
        assert (tags["labels"], len(read.every_random)) == (str(labels), random)
        answers.append(mlflow.pyfunc.load_model("models:/churn-all@champion").predict(request))
        assert answers[-1].dtypes.equals(answers[0].dtypes)
        assert ((answers[-1]["prediction"] == "yes") == churned).mean() > 0.85
        return output + errors, store.champion("churn-all").number

    write_shard(1, FIRST.drop("channel"))
    assert "There are no labels yet" in cli("refresh", pipeline)[1]
    label("1.xlsx", "--count=30", "--random=100")
    said, champion = refresh(1, 30, 100, on_ray=False)
    assert (champion, "Scored on 50 random rows" in said) == (1, True)
    assert "Nothing is new, so nothing was done" in refresh(1, 30, 100, on_ray=False)[0]

    # The second month has a new category. Its refresh is cut off once the backbone is there.
    write_shard(2, SECOND.drop("channel"))
    with monkeypatch.context() as patch:
        patch.setattr(run, "registered_models", never)
        status, _, errors = cli("refresh", pipeline)
    assert (status != 0, "1 new shard" in errors) == (True, True)
    said, champion = refresh(2, 30, 100, on_ray=False)
    assert re.search("Version 2 (beat|tied with|lost to) version 1: .* on 50 random labels", said)
    assert champion == (1 if "lost to" in said else 2)
    assert "gold" in load_backbone("models:/churn-backbone/2").vocabulary.to_json()
    label("2.csv", "--newest", "--count=30", "--random=80")
    said, champion = refresh(2, 60, 180, on_ray=False)
    assert "Changed since the last refresh: the labels." in said
    assert "on 40 random labels" in said  # those of the first month are now too early

    # The third has a new column, and the first month's shard loses the customers who left.
    write_shard(3, THIRD)
    write_shard(1, FIRST.drop("channel").filter(ROWS["churned"][:1000] == "no")[::-1])
    said, champion = refresh(3, 60, 180)
    assert "do without the new column 'channel'" in said
    assert champion > 1
    assert "channel" in load_backbone("models:/churn-backbone/3").vocabulary.columns

    # Once the column is filled in for all, the model takes it, and waits for the user.
    write_shard(1, FIRST)
    write_shard(2, SECOND)
    said, now = refresh(4, 60, 180)
    assert (now, "but it needs the column 'channel'" in said) == (champion, True)
    assert cli("promote", "models:/churn-all/latest")[0] == 0
    assert "Nothing is new, so" in cli("refresh", pipeline)[1]
    assert "channel" in load_model("models:/churn-all@champion").vocabulary.columns
