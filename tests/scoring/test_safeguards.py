"""What would otherwise give a wrong score in silence."""

import errno
import json
import os
import shutil
from datetime import date, timedelta
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import polars as pl
import pytest
from mlflow.pyfunc.scoring_server import invocations

from tabtransformer import TabTransformerClassifier, load_model
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.registry.serving import package
from tabtransformer.registry.store import Store
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import encoding_tables
from tests.support import ROOT, register, write_shards

LONG = 2**53 + 1
N = np.arange(90)
ROWS = pl.DataFrame(
    {
        "shop": LONG + N % 3,
        "size": pl.Series(N % 4 / 10, dtype=pl.Float32),
        "ref": np.array(["1,6", "A-7", "101.201"])[N // 30],
        "spend": N * 1.5,
        "joined": [date(2025, 1, 1) + timedelta(int(n)) for n in N],
    }
)


@pytest.fixture(scope="module")
def model():
    classifier = TabTransformerClassifier(head="linear", categorical=["shop", "size"])
    return classifier.fit(ROWS, N % 3 == 0).model_


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    model.save("model")


@pytest.fixture(scope="module")
def ask(model, tmp_path_factory):
    """Call the function behind /invocations."""
    served = mlflow.pyfunc.load_model(package(model, tmp_path_factory.mktemp("served"), "r", "m"))

    def ask(body, kind="application/json"):
        answer = invocations(body, kind, served, served.metadata.get_input_schema()).response
        return [row["probability"] for row in json.loads(answer)["predictions"]]

    return ask


@pytest.mark.parametrize("form", ["dataframe_records", "dataframe_split", "instances", "inputs"])
def test_a_long_code_beside_a_null_scores_as_it_does_alone(model, ask, form):
    rows = ROWS[:2].with_columns(pl.col("joined").cast(pl.String), shop=pl.Series([LONG, None]))
    rows = rows.with_columns(size=pl.Series([0.1, 0.2]))
    bodies = {
        "dataframe_split": {"columns": rows.columns, "data": rows.rows()},
        "inputs": rows.to_dict(as_series=False),
    }
    found = ask(json.dumps({form: bodies.get(form, rows.to_dicts())}))
    np.testing.assert_allclose(found, model.predict_proba(rows)[:, 1])


def test_a_csv_request_keeps_its_empty_rows(model, ask):
    rows = pl.concat([ROWS[:3], ROWS.clear(1), ROWS[3:5]])
    found = ask("\ufeff" + rows.write_csv(), "text/csv")
    np.testing.assert_allclose(found, model.predict_proba(rows)[:, 1])


def test_cells_are_kept_and_looked_up_as_they_are_written(model, cli):
    ROWS.write_csv("a.csv", separator=";", decimal_comma=True)
    flags = ["--separator=;", "--decimal=,", "--thousands=.", "--keep=ref"]
    assert cli("predict", "model", "a.csv", "out.parquet", *flags)[0] == 0
    scores = pl.read_parquet("out.parquet")
    assert scores["ref"].equals(ROWS["ref"])
    np.testing.assert_allclose(scores["probability"], model.predict_proba(ROWS)[:, 1])


def test_a_shard_that_lacks_a_column_is_named(cli):
    write_shards(Path("t"), [ROWS, ROWS.rename({"spend": "amount"})])
    status, _, errors = cli("predict", "model", "t", "out.parquet")
    assert status == 0
    assert "the column 'spend'" in errors
    assert "part-001.parquet" in errors


@pytest.mark.parametrize("second", ["t/out.parquet", "t/again.parquet"])
def test_an_earlier_output_is_not_scored_as_data(cli, second):
    write_shards(Path("t"), [ROWS])
    assert cli("predict", "model", "t", "t/out.parquet", "--keep=shop")[0] == 0
    status, _, errors = cli("predict", "model", "t", second, "--keep=shop")
    assert status == 1
    assert "out.parquet" in errors
    assert len(pl.read_parquet("t/out.parquet")) == len(ROWS)


def test_an_output_keeps_the_mode_of_the_file_that_it_replaces(cli):
    ROWS.write_parquet("a.parquet")
    Path("out.csv").touch(0o600)
    assert cli("predict", "model", "a.parquet", "out.csv")[0] == 0
    assert Path("out.csv").stat().st_mode & 0o777 == 0o600


def test_saving_into_a_pulled_folder_is_refused(model, tmp_path):
    with pytest.raises(UserError, match="holds a pulled version"):
        model.save(package(model, tmp_path / "pulled", "r", "m"))


def test_saving_replaces_only_an_earlier_one_of_its_kind(model):
    model.with_threshold(0.3).save("model")
    with pytest.raises(UserError, match="holds no earlier backbone"):
        model.backbone.save("model")
    assert load_model("model").threshold == 0.3
    Path("vocabulary.json").write_text("a work directory's")
    with pytest.raises(UserError, match=r"would lose 'vocabulary\.json'"):
        model.save(".")
    assert sorted(os.listdir()) == ["model", "vocabulary.json"]


def test_changed_weights_are_refused():
    weights = Path("model/weights.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UserError, match=r"damaged: its weights\.safetensors"):
        load_model("model")


@pytest.mark.parametrize("of_0_1", [False, True])
def test_another_models_vocabulary_is_refused(of_0_1):
    old = shutil.copytree(ROOT / "tests/stored/0.1/binary-gp", "old")
    source, folder = ("model", old) if of_0_1 else (old, "model")
    shutil.copy(f"{source}/vocabulary.json", folder)
    with pytest.raises(UserError, match=r"damaged: its vocabulary\.json"):
        load_model(folder)


@pytest.mark.parametrize("missing", [np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT", "s")])
def test_the_exported_script_knows_each_librarys_missing_value(model, missing):
    rows = [
        dict.fromkeys(ROWS.columns, missing),
        ROWS.row(1, named=True) | {"size": np.float32(0.1)},
    ]
    expected = frame_ids(pl.concat([ROWS.clear(1), ROWS[1]]), model.vocabulary)
    assert (standalone.encode(rows, encoding_tables(model.vocabulary)) == expected).all()


def test_the_exported_script_reads_each_librarys_frame(model):
    rows = pl.concat([ROWS, ROWS.clear(1)]).drop("shop").with_columns(shop=LONG)
    expected, tables = frame_ids(rows, model.vocabulary), encoding_tables(model.vocabulary)
    for frame in (
        rows,
        rows.to_arrow(),
        rows.to_pandas(),
        rows.to_pandas().astype({"size": "Float32"}),
    ):
        assert (standalone.encode(frame, tables) == expected).all()


def test_a_full_disk_is_not_blamed_on_the_store(backbone, cli, tmp_path, monkeypatch):
    uri = register(store := Store.for_pipeline(None, str(tmp_path)), "churn", backbone)

    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for name in ("copyfile", "copytree", "copy", "copy2"):
        monkeypatch.setattr(shutil, name, fail)
    status, _, errors = cli("pull", uri, "pulled", f"--tracking-uri={store.uri}")
    assert (status, os.path.exists("pulled")) == (75, False)
    assert errors.startswith("Error: Cannot write to the disk at /")
