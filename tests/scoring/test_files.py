"""`predict` and `embed`, in this process."""

import csv
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tabtransformer import TabTransformerClassifier
from tabtransformer.cluster import process
from tabtransformer.scoring import streaming
from tests.support import customers, write_shards

ROWS = customers(500, seed=3).with_columns(id=2**60 + pl.int_range(500))


@pytest.fixture(scope="module")
def fitted(backbone):
    rows = customers(100)
    return TabTransformerClassifier(backbone).fit(rows, rows["churned"]).model_


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch, backbone, fitted):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(streaming, "BATCH_ROWS", 64)
    fitted.save("model")
    backbone.save("backbone")
    write_shards(Path("shards"), ROWS.iter_slices(150))


def test_rows_keep_their_order_and_their_ids(fitted, backbone, cli):
    assert cli("predict", "model", "shards", "out.parquet", "--keep=id", "--keep=PLAN")[0] == 0
    scores = pl.read_parquet("out.parquet")
    assert scores.columns == ["id", "plan", "prediction", "probability"]
    assert scores.select("id", "plan").equals(ROWS.select("id", "plan"))
    np.testing.assert_allclose(scores["probability"], fitted.predict_proba(ROWS)[:, 1], atol=1e-5)
    assert cli("embed", "backbone", "shards", "out.parquet")[0] == 0
    assert cli("embed", "model", "shards", "out.tsv")[0] == 0
    flat = pl.read_csv("out.tsv", separator="\t")
    assert flat.columns[-1] == f"embedding_{backbone.width - 1}"
    for embeddings in (pl.read_parquet("out.parquet")["embedding"], flat):
        np.testing.assert_allclose(embeddings.to_numpy(), backbone.embed(ROWS), atol=1e-4)


def test_an_id_whose_type_differs_between_shards_loses_nothing(cli):
    shards = [ROWS[:1], ROWS[:1].with_columns(id=7.0), ROWS[:1].drop("id")]
    write_shards(Path("mixed"), shards)
    assert cli("predict", "model", "mixed", "out.parquet", "--keep=id")[0] == 0
    assert pl.read_parquet("out.parquet")["id"].to_list() == [str(2**60), "7", None]


def test_a_spreadsheet_comes_back_as_one_with_no_formula(fitted, cli):
    ids = ["007", "=HYPERLINK(0)", "+1-2", "-2+3", "@SUM(A1)", "-5", "a;=1", 'say "hi"']
    rows = ROWS[:8].with_columns(pl.Series("=id", ids))
    rows.write_csv("new.csv", separator=";", decimal_comma=True, include_bom=True)
    flags = ["--separator=;", "--decimal=,", "--keep==id"]
    assert cli("predict", "model", "new.csv", "out.csv", *flags)[0] == 0
    with open("out.csv", newline="") as file:
        header, *cells = csv.reader(file, delimiter=";")
    assert header == ["'=id", "prediction", "probability"]
    assert [row[0] for row in cells] == [ids[0], *(f"'{each}" for each in ids[1:5]), *ids[5:]]
    chances = [float(row[2].replace(",", ".")) for row in cells if "," in row[2]]
    np.testing.assert_allclose(chances, fitted.predict_proba(rows)[:, 1], atol=1e-5)
    assert not list(Path().glob(".*"))


def test_unseen_cells_are_counted_per_column_with_their_likely_cause(cli):
    ROWS.with_columns(pl.col("plan").replace("pro", "PRO"), region=99).write_csv("new.csv")
    assert cli("predict", "model", "new.csv", "out.csv")[2].splitlines()[-4:] == [
        "Cells with a rare or unseen category:",
        "  region: 500, such as '99'",
        f"  plan: {(ROWS['plan'] == 'pro').sum()}, such as 'PRO': the model knows 'pro', so check "
        "letter case, spaces and leading zeros",
        "`probability` is that of 'yes'.",
    ]


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_no_rows_give_an_empty_result(cli, form):
    getattr(ROWS.clear(), f"write_{form}")(f"none.{form}")
    assert cli("predict", "model", f"none.{form}", f"out.{form}", "--keep=id")[0] == 0
    assert getattr(pl, f"read_{form}")(f"out.{form}").shape == (0, 3)


def test_progress_reaches_a_log(capfd):
    with process.progress("Scoring rows", 2000, log_seconds=0) as show:
        show(1500)
    assert capfd.readouterr().err == "Scoring rows: 1,500 of 2,000\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict model no-plan.parquet out.csv", "lacks the column 'plan'"),
        ("predict model late.csv late.csv", "is also an input"),
        ("predict model shards link.parquet", "is also an input"),
        ("predict model shards labels.csv", "no earlier output"),
        ("predict model shards no-plan.parquet", "no earlier output"),
        ("embed backbone shards late.csv", "no earlier output"),
        ("predict model shards model --overwrite", "is a folder"),
        ("predict model shards link.parquet --overwrite", "is also an input"),
        ("predict model shards model/weights.safetensors --overwrite", "not even --overwrite"),
        ("embed backbone shards manifest.csv --overwrite", "not even --overwrite"),
        ("predict model shards labels.csv/", "is a file"),
        ("predict model late.csv out.csv", "'spend' holds 'lots'"),
        ("predict model shards out.xlsx", "Name the output"),
        ("predict model shards out.csv --keep=ids", "Did you mean 'id'"),
        ("predict model shards out.csv --decimal=x", "decimal: should be"),
        ("predict backbone shards out.csv", "is a backbone, but a model is needed"),
        ("embed shards shards out.csv", "holds no tabtransformer model"),
        ("predict models:/churn-50/latest shards out.csv", "Set MLFLOW_TRACKING_URI"),
        ("pull models:/churn-50/latest shards", "not an empty folder"),
        ("models", "no MLflow store here"),
        ("run nothing.yaml", "no pipeline file"),
    ],
)
def test_a_refused_command_changes_no_file(cli, arguments, message):
    ROWS.drop("plan").write_parquet("no-plan.parquet")
    late = pl.when(pl.int_range(500) == 499).then(pl.lit("lots")).otherwise("spend")
    ROWS.with_columns(spend=late).write_csv("late.csv")
    Path("out.csv").write_text("last week's scores")
    Path("labels.csv").write_text("id;Churned\r\n1;yes\r\n", "utf-16")
    Path("link.parquet").symlink_to("shards/part-000.parquet")
    Path("manifest.csv").symlink_to("model/manifest.json")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    status, output, errors = cli(*arguments.split())
    assert (status, output, errors.count("\n"), errors[:7]) == (1, "", 1, "Error: ")
    assert message in errors
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


def test_a_folder_is_written_in_parts_that_resume_and_a_marker(fitted, cli, monkeypatch):
    command, written = ("predict", "model", "shards", "out/", "--keep=id"), []
    score = streaming.Scoring.score

    def failing(self, pieces):
        if len(written) == 1 and not Path("again").exists():
            raise OSError("The node went away.")
        written.append(pieces)
        return score(self, pieces)

    monkeypatch.setattr(streaming.Scoring, "score", failing)
    assert cli(*command)[0] == 1
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "_inputs.json",
        "part-00000.parquet",
    ]
    Path("again").touch()
    assert cli(*command)[0] == 0
    assert (len(written), Path("out/_SUCCESS").exists()) == (3, True)
    scores = pl.read_parquet("out/*.parquet")
    assert scores["id"].equals(ROWS["id"])
    np.testing.assert_allclose(scores["probability"], fitted.predict_proba(ROWS)[:, 1], atol=1e-5)
    for other in ((*command, "--threshold=0.1"), command[:-1], ("embed", *command[1:])):
        assert "another model, input or flags" in cli(*other)[2]
    assert "lies in the input" in cli("predict", "model", "shards", "shards/scores/")[2]
    assert "holds an input" in cli("embed", "model", "out/*0.parquet", "out/", "--overwrite")[2]
    assert pl.read_parquet("out/*.parquet").equals(scores)

    Path("out/notes.md").write_text("mine")
    assert cli("embed", "model", "shards/part-000.parquet", "out/", "--overwrite")[0] == 0
    assert pl.read_parquet("out/*.parquet").shape == (150, 1)
    assert Path("out/notes.md").exists()
