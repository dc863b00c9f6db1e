"""Queries, Iceberg names and `data.where`, through the commands."""

import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import polars as pl
import pytest
import yaml
from adbc_driver_postgresql.dbapi import connect

from infra.stack import BUCKET, postgresql
from tabtransformer import load_model
from tabtransformer.cluster.jobs import Jobs
from tabtransformer.data.sql import Query
from tabtransformer.errors import UserError
from tabtransformer.pipeline.config import scan_source
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.labels import Labels
from tabtransformer.pipeline.submit import refuse_credentials
from tests import support

ROWS = support.customers(1500).with_row_index("id")
ALL = "select * from customers"


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect("shop.db")) as connection:
        rows = ROWS.with_columns(pl.col("autopay").cast(pl.String))
        rows.to_pandas().to_sql("customers", connection, index=False)


@pytest.fixture
def queries(monkeypatch):
    """The queries that have been run."""
    run, files = [], Query.files
    monkeypatch.setattr(Query, "files", lambda own, at: run.append(own.query) or files(own, at))
    return run


def query(sql):
    return {"uri": "sqlite:///shop.db", "query": sql}


def pipeline_with(**data):
    labeled = [query("select id, churned from customers where id < 200"), "labels"]
    data = {"unlabeled": query(ALL), "labeled": labeled, "label": "churned", "key": "id"} | data
    rest = {
        "finetune": {"budgets": [50], "backbone": "backbone"},
        "report": {"draws": 1, "baselines": [], "analyses": False},
    }
    Path("p.yaml").write_text(yaml.safe_dump({"name": "shop", "data": data} | rest))
    return "p.yaml"


def test_init_queries_once_and_writes_a_file_that_loads_from_anywhere(cli, queries):
    arguments = "--label", "churned", "--output", "sub/p.yaml", "pretrain.steps=5"
    status, _, errors = cli("init", "shop.db", "--query", ALL, *arguments)
    assert status == 0, errors
    assert queries == [ALL]
    written = yaml.safe_load(Path("sub/p.yaml").read_text())
    assert written["name"] == "shop"
    assert written["data"]["labeled"] == {"uri": "sqlite:///../shop.db", "query": ALL}
    Path("sub/job.yaml").write_text(load_pipeline("sub/p.yaml").to_yaml())
    assert scan_source(load_pipeline("sub/job.yaml"), "unlabeled").rows == len(ROWS)


def test_from_select_to_export_on_a_filtered_query(cli, backbone, queries):
    backbone.save("backbone")
    file = pipeline_with(where="id < 700")
    status, _, errors = cli("select", file, "--count", 20, "--output", "labels/1.csv")
    assert status == 0, errors
    assert len(queries) == len(set(queries)) == 2
    assert all(200 <= each < 700 for each in support.fill_in("labels/1.csv", ROWS, "churned"))

    # A round's labels keep their rows when the filter no longer does.
    file = pipeline_with(where="id < 200 or id >= 700")
    assert len(Labels.read(load_pipeline(file), ()).labeled) == 220
    status, _, errors = cli("finetune", file)
    assert status == 0, errors
    model = "models:/shop-50/latest"
    status, _, errors = cli("export", model, "fast", "--fast")
    assert (status, "Name them with --unlabeled" in errors) == (1, True)
    status, _, errors = cli(
        "export", model, "fast", "--fast", "--unlabeled=shop.db", "--query", ALL
    )
    assert status == 0, errors
    assert "Distilling on 1,500 rows" in errors

    ROWS.reverse().write_parquet("rows.parquet")
    assert cli("predict", model, "rows.parquet", "a.parquet", "--keep", "id")[0] == 0
    given = "sqlite:///shop.db", "b.parquet", "--keep", "id", "--query", f"{ALL} order by -id"
    assert cli("predict", model, *given)[0] == 0
    assert pl.read_parquet("a.parquet").equals(pl.read_parquet("b.parquet"))
    queries.clear()
    status, scores, errors = cli("evaluate", model, "shop.db", "--query", f"{ALL} where id > 900")
    assert status == 0, errors
    assert "599" in scores
    assert len(queries) == 1


def test_labels_whose_rows_the_filter_drops_are_counted_or_refused(caplog):
    labeled = query("select id, churned from customers where id < 200")
    few = load_pipeline(pipeline_with(labeled=labeled, where="id >= 3"))
    assert len(Labels.read(few, ()).labeled) == 197
    assert "Left out 3 labels" in caplog.text
    with pytest.raises(UserError, match=r"100 of the 200 .*data\.where"):
        Labels.read(load_pipeline(pipeline_with(labeled=labeled, where="id >= 100")), ())


def test_the_same_query_is_not_held_out():
    with pytest.raises(UserError, match="not held out"):
        Labels.read(load_pipeline(pipeline_with(labeled=query(ALL), test=query(ALL))), ())


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://ann:hunter2@127.0.0.1:1/shop",
        "postgresql://ann:1/hunter2@127.0.0.1:1/shop",
        "postgresql://127.0.0.1:1/shop?user=ann&pass%77ord=hunter2",
        "postgresql+psycopg2://ann:hunter2@127.0.0.1:1/shop",
    ],
)
def test_a_password_in_a_uri_is_refused_and_not_shown(cli, uri):
    file = pipeline_with()
    for arguments in (
        ["init", uri, "--query", ALL, "--label", "churned"],
        ["init", uri, "--label", "churned"],
        ["init", "shop.db", uri, "--query", ALL, "--label", "churned"],
        ["predict", "model", uri, "out.csv", "--query", ALL],
        ["vocab", file, f"data.unlabeled={uri}"],
        ["vocab", file, f"data.unlabeled.uri={uri}"],
        ["vocab", file, f"data.unlabeled={{uri: '{uri}'}}"],
        ["vocab", file, f"data.unlabeled={{uri: '{uri}'"],
        ["vocab", file, f"data={uri}"],
    ):
        status, *said = cli(*arguments)
        assert status == 1
        assert "hunter2" not in "".join(said), arguments
    assert not list(Path().glob("pipeline.yaml"))


def test_a_job_may_name_a_databases_user():
    uri = "postgresql://ann@127.0.0.1:1/shop"
    pipeline = load_pipeline(pipeline_with(unlabeled={"uri": uri, "query": ALL}))
    refuse_credentials(pipeline)
    assert yaml.safe_load(pipeline.to_yaml())["data"]["unlabeled"] == [{"uri": uri, "query": ALL}]


def test_an_iceberg_table_by_its_name(tmp_path):
    from pyiceberg.catalog.sql import SqlCatalog

    uri, rows = f"sqlite:///{tmp_path}/catalog.db", ROWS.drop("id").to_arrow()
    catalog = SqlCatalog("prod", uri=uri, warehouse=str(tmp_path / "lake"))
    catalog.create_namespace("shop")
    catalog.create_table("shop.customers", rows.schema).append(rows)
    done = support.command(
        *("init", "iceberg:prod.shop.customers", "--label", "churned", "data.where=plan = 'pro'"),
        PYICEBERG_CATALOG__PROD__URI=uri,
    )
    assert done.returncode == 0, done.stderr
    written = yaml.safe_load(Path("pipeline.yaml").read_text())
    assert written["name"] == "customers"
    assert written["data"]["unlabeled"] == {"iceberg": "prod.shop.customers"}
    assert f"{(ROWS['plan'] == 'pro').sum()} " in done.stdout


@pytest.mark.slow
@pytest.mark.servers
def test_jobs_query_with_the_nodes_own_password(cli, backbone, tmp_path, monkeypatch):
    backbone.save("backbone")
    with ExitStack() as held:
        database = held.enter_context(postgresql.running())
        monkeypatch.setenv("PGPASSWORD", database.password)
        with connect(database.uri, autocommit=True) as own, own.cursor() as cursor:
            cursor.adbc_ingest("customers", ROWS.cast({"id": pl.Int64}).to_arrow())
        stack = held.enter_context(support.running_stack(tmp_path / "stack"))
        monkeypatch.delenv("PGPASSWORD")
        address, said = ("--address", stack.url("jobs")), []
        file = pipeline_with(
            unlabeled={"uri": database.uri, "query": ALL},
            labeled={"uri": database.uri, "query": "select id, churned from customers limit 200"},
            where="id < 1000",
        )
        model, on_s3 = "models:/shop-50/latest", f"workdir=s3://{BUCKET}/shop"
        for arguments in (
            ["submit", file, on_s3, "--stage=finetune"],
            ["predict", model, database.uri, "out.parquet", "--query", ALL],
        ):
            status, *both = cli(*arguments, *address)
            assert status == 0, both
            said += both
        assert len(pl.read_parquet("out.parquet")) == len(ROWS)
        said += [repr(Jobs(stack.url("jobs")).all()), repr(load_model(model).lineage)]
        assert database.uri in said[-1]
        assert database.password not in "".join(said)
