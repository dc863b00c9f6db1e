import socket

import polars as pl
import pytest
import torch

from tabtransformer.pipeline.config_file import load_pipeline
from tests.support import customers


@pytest.fixture
def folder(project, monkeypatch):
    """The project's folder, as the current one, with some faulty files in it."""
    monkeypatch.chdir(project.parent)
    rows = customers(400, seed=1)
    rows.drop("plan").write_parquet("no-plan.parquet")
    rows.with_columns(churned=pl.lit("no")).write_parquet("one-class.parquet")
    rows.with_columns(churned=pl.int_range(400) == 0).write_parquet("one-positive.parquet")
    rows.select("spend", "churned").write_parquet("numbers.parquet")
    project.with_name("rows.csv").write_text(rows.write_csv(), "utf-16")
    project.with_name("empty.parquet").touch()
    return project.parent


def assert_one_message(result, message):
    status, output, errors = result
    assert (status, output, errors.count("\n")) == (1, "", 1), errors
    assert errors.startswith("Error: ")
    assert message in errors


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.unlabeled=nowhere", "nowhere does not exist"),
        ("data.unlabeled=shards/*.pq", "no parquet, CSV or other files of rows in"),
        ("data.unlabeled=[shards,empty.parquet]", "empty.parquet is empty"),
        ("data.unlabeled=numbers.parquet recipe=paper", "embeds only categories"),
        ("data.labeled=rows.csv", "give --encoding cp1252 (data.csv.encoding), or utf-16"),
        ("data.labeled=null", "needs data.labeled"),
        ("data.label=churn", "lacks the column 'churn' (the label). Did you mean 'churned'?"),
        ("data.numeric=[spent]", "lacks the column 'spent' (listed in data.numeric)"),
        ("data.ignore=[spent]", "lacks the column 'spent' (listed in data.ignore)"),
        ("data.labeled=no-plan.parquet", "no-plan.parquet lacks the column 'plan'"),
        ("data.test=no-plan.parquet", "no-plan.parquet lacks the column 'plan'"),
        ("data.test=labeled.parquet", "is not held out"),
        ("data.test=one-class.parquet", "gives no AUC"),
        ("data.labeled=one-class.parquet", "only the class 'no'"),
        ("data.labeled=one-positive.parquet data.test=", "The class True has only 1 row"),
        ("data.positive=maybe", "the classes 'no', 'yes'"),
        ("data.task=multiclass", "has 2 classes"),
        ("finetune.budgets=[50,401]", "The budget 401 is above the 400 labels"),
        ("finetune.budgets=3", "too small for 2 classes"),
        ("pretrain.stepz=3", "Did you mean 'pretrain.steps'?"),
        ("seed", "key=value"),
        ("compute.workers=9999 pretrain.batch_size=9999", "this machine has"),
        ("compute.workers=2 pretrain.batch_size=1", "batch_size is shared"),
        (f"compute.gpu=true compute.workers={torch.cuda.device_count() + 1}", "GPU worker"),
        ("workdir=rows.csv/below", "Not a directory"),
    ],
)
def test_bad_input_gets_one_message_before_ray_starts(folder, cli, overrides, message):
    assert_one_message(cli("run", "pipeline.yaml", *overrides.split()), message)
    assert not list(folder.rglob("ray.log"))


@pytest.mark.parametrize(
    ("command", "variable", "scheme", "message"),
    [
        ("run", "RAY_ADDRESS", "", "Cannot join Ray"),
        ("submit", "RAY_ADDRESS", "http://", "No Ray dashboard answers"),
        ("finetune", "MLFLOW_TRACKING_URI", "http://", "MLflow store"),
    ],
)
def test_a_server_that_is_down_is_named(
    folder, cli, monkeypatch, command, variable, scheme, message
):
    for proxy in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(proxy, raising=False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        monkeypatch.setenv(variable, f"{scheme}127.0.0.1:{closed.getsockname()[1]}")
        status, _, errors = cli(command, "pipeline.yaml")
    assert status == 75
    assert message in errors.splitlines()[-1]


def test_init_writes_a_pipeline_and_never_overwrites_one(folder, cli):
    arguments = ["no-plan.parquet", "--label=churned", "--unlabeled=shards", "--output=new/p.yaml"]
    status, output, _ = cli("init", *arguments)
    assert status == 0
    assert "not in the labeled rows" in output
    pipeline = load_pipeline("new/p.yaml")
    data = pipeline.data
    assert data.unlabeled == (str(folder / "shards"),)
    assert "`probability` will be that of 'yes'" in output
    assert (data.categorical, data.numeric) == (("autopay", "region"), ("spend", "tenure"))
    assert (data.ignore, pipeline.finetune.budgets) == (("plan",), (50, 200, "all"))
    assert_one_message(cli("init", *arguments), "exists already")
