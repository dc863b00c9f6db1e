"""What the output of `predict` and `embed` replaces, and two commands with one output."""

import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest

from tabtransformer import TabTransformerClassifier
from tabtransformer.data.sources import Files
from tabtransformer.errors import UserError
from tabtransformer.pipeline.predict import Request, score_files
from tabtransformer.scoring import streaming
from tabtransformer.scoring.scorers import Predictor
from tests.support import customers

ROWS = customers(60).with_columns(pl.int_range(60).alias("=id"), note=pl.lit(None, str))
KEEP = "--keep==id", "--keep=churned", "--keep=note", "--keep=tenure"
FIRST_ROW = pl.int_range(pl.len()) == 0


@pytest.fixture(scope="module")
def model(backbone):
    return TabTransformerClassifier(backbone).fit(ROWS[:, :6], ROWS["churned"]).model_


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    model.save("model")
    ROWS.write_parquet("rows.parquet", row_group_size=25)


def edit(path, change):
    if path.endswith(".csv"):
        change(pl.read_csv(path, infer_schema=False)).write_csv(path)
    else:
        change(pl.read_parquet(path)).write_parquet(path)


def typed(name, text):
    cells = pl.when(FIRST_ROW).then(pl.lit(text)).otherwise(pl.col(name).cast(str))
    return lambda rows: rows.with_columns(cells.alias(name))


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.with_columns(checked=True), "added column(s) 'checked'"),
        (lambda rows: rows.with_columns(plan=pl.lit("pro")), "added column(s) 'plan'"),
        (lambda rows: rows.with_columns(probability_true=1), "added column(s) 'probability_true'"),
        (lambda rows: rows.select(pl.lit("x").alias("who"), pl.all()), "added column(s) 'who'"),
        (lambda rows: rows.select(pl.lit("x").alias("plan"), pl.all()), "other cells under 'plan'"),
        (typed("churned", "unsure"), "other cells under 'churned'"),
        (typed("note", "call back"), "cells under 'note' that are empty"),
        (lambda rows: typed("note", "call back")(rows)[:9].drop("churned"), "under 'note'"),
        (lambda rows: rows.with_columns(pl.col("tenure").fill_null(1)), "under 'tenure'"),
        (lambda rows: rows.drop("prediction"), "no earlier output"),
    ],
)
def test_what_a_reviewer_added_goes_only_with_overwrite(cli, output, change, message):
    command = "predict", "model", "rows.parquet", output, *KEEP
    assert cli(*command)[0] == 0
    first = Path(output).read_bytes()
    edit(output, change)
    edited = Path(output).read_bytes()
    status, _, errors = cli(*command)
    assert (status, message in errors, "--overwrite" in errors) == (1, True, True), errors
    assert Path(output).read_bytes() == edited
    assert (cli(*command, "--overwrite")[0], Path(output).read_bytes()) == (0, first)


def test_a_cell_beyond_the_header_counts_as_added(cli):
    assert cli("predict", "model", "rows.parquet", "out.csv")[0] == 0
    Path("out.csv").write_text(Path("out.csv").read_text().rstrip() + ",wrong\n")
    assert "has been edited" in cli("predict", "model", "rows.parquet", "out.csv")[2]


@pytest.mark.parametrize("output", ["out.csv", "out.tsv", "out.parquet", "out"])
def test_an_untouched_output_is_replaced_whatever_the_flags_and_the_day(cli, output):
    ROWS.write_csv("rows.csv", separator=";", decimal_comma=True)
    ROWS[::-2].write_parquet("tomorrow.parquet")
    Path(output).touch()
    for command, rows, *flags in (
        ("predict", "rows.parquet", *KEEP, "--interval", "--explain=2"),
        ("predict", "rows.csv", *KEEP, "--separator=;", "--decimal=,"),
        ("embed", "rows.parquet", "--keep==id", "--keep=tenure"),
        ("predict", "tomorrow.parquet", "--keep==id", "--keep=tenure"),
    ):
        status, _, errors = cli(command, "model", rows, output, *flags)
        assert status == 0, errors


def test_a_file_that_is_saved_meanwhile_stays(cli, monkeypatch):
    score = streaming.Scoring.score

    def while_a_reviewer_saves(self, pieces):
        Path("out.csv").write_text("prediction,truth\n")
        return score(self, pieces)

    monkeypatch.setattr(streaming.Scoring, "score", while_a_reviewer_saves)
    assert "was changed while" in cli("predict", "model", "rows.parquet", "out.csv")[2]
    assert Path("out.csv").read_text() == "prediction,truth\n"


def test_a_link_stays_and_its_file_is_written(cli):
    Path("out.csv").symlink_to("shared/scores.csv")
    assert cli("predict", "model", "rows.parquet", "out.csv")[0] == 0
    assert (len(pl.read_csv("shared/scores.csv")), os.listdir("shared")) == (60, ["scores.csv"])


@pytest.mark.parametrize(
    ("output", "keep", "refusal"),
    [("out/a.parquet", [], None), ("out/", [], None), ("out/", ["plan"], "another model, input")],
)
def test_a_second_command_waits_for_the_first(model, monkeypatch, caplog, output, keep, refusal):
    ROWS.write_csv("rows.csv")
    began, waits, score = threading.Event(), threading.Event(), streaming.Scoring.score

    def held_up(self, pieces):
        began.set()
        assert waits.wait(60)
        return score(self, pieces)

    monkeypatch.setattr(streaming.Scoring, "score", held_up)
    caplog.set_level(logging.INFO, "tabtransformer")
    lock_log = logging.getLogger("tabtransformer.storage.locking")
    monkeypatch.setattr(lock_log, "filters", [lambda record: waits.set()])
    scorer = Predictor(model)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(score_files, scorer, Request(Files(["rows.csv"]), output, []))
        assert began.wait(60)
        second = pool.submit(score_files, scorer, Request(Files(["rows.csv"]), output, keep))
    assert first.result()[0].startswith("Wrote 60 rows")
    if refusal:
        with pytest.raises(UserError, match=refusal):
            second.result()
    else:
        assert second.result()[0].startswith("Wrote 60 rows")
    assert pl.read_parquet("out/*.parquet").shape == (60, 2)
    assert not list(Path("out").glob(".*"))
