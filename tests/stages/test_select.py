"""The loop of `init`, `select`, an expert and `finetune`, with a real MLflow store."""

import json
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest

from tabtransformer import load_model
from tabtransformer.config.pipeline_file import load_pipeline
from tabtransformer.finetuning.typos import likely_typos
from tabtransformer.stages.finetune.context import FinetuneContext, read_labels
from tests.support import customers, fill_in, write_shards

ROWS = customers(1500, seed=7).with_columns(
    id=pl.format("00{}", pl.int_range(1500)), note=pl.lit("=HYPERLINK(1)")
)
QUICK = "report={draws: 1, baselines: [linear], analyses: false}"


@pytest.fixture
def start(tmp_path, monkeypatch, backbone, cli):
    monkeypatch.chdir(tmp_path)
    backbone.save("backbone")
    write_shards(tmp_path / "shards", ROWS.drop("churned").iter_slices(400), row_group_size=150)

    def start(*arguments):
        given = (
            "--unlabeled=shards",
            "--label=churned",
            "--name=churn",
            "finetune.backbone=backbone",
        )
        status, output, errors = cli("init", *arguments, *given)
        assert status == 0, errors
        return output

    return start


@pytest.fixture
def select(cli):
    def select(name, *arguments, fill=True):
        status, output, errors = cli(
            "select", "pipeline.yaml", f"--output=labels/{name}", *arguments
        )
        assert status == 0, errors
        return output, fill_in(f"labels/{name}", ROWS, "churned") if fill else None

    return select


def context():
    pipeline = load_pipeline("pipeline.yaml")
    return FinetuneContext.open(pipeline, read_labels(pipeline, ()), pipeline.backbone_uri)


def encoded(backbone, ids):
    return backbone.vocabulary.encode_frame(ROWS[[int(each) for each in ids]])


@pytest.mark.parametrize("key", [["--key=id"], []])
def test_rounds_in_three_formats_give_budgets_in_their_order(start, select, cli, backbone, key):
    assert "Then: tabtransformer select" in start(*key)
    first = select("c.xlsx", "--count=20")[1]
    said, second = select("b.csv", "--count=15")
    assert "20 labels so far: " in said
    said, third = select("a.parquet", "--count=10", "--random=60")
    assert "Round 2 still changed the model" in said
    assert len({*first, *second, *third}) == 105

    # A spreadsheet drops the zeros, rounds the numbers and sorts the rows.
    pl.read_csv("labels/b.csv").with_columns(pl.col("spend").round())[::-1].write_csv(
        "labels/b.csv"
    )
    found = context()
    drawn = found.labeled.take(found.drawn_rows(40))
    assert (drawn.ids == encoded(backbone, [*first, *second, *third[:5]])).all()
    assert (found.random.ids == encoded(backbone, third[10:])).all()

    status, output, errors = cli("finetune", "pipeline.yaml", QUICK, "finetune.budgets=[30,all]")
    assert status == 0, errors
    assert "Scored on 60 random rows" in output
    assert "unlike" not in errors
    budgets = json.loads(Path("runs/churn/results.json").read_text())["budgets"]
    assert [(b["labels"], b["labels_beyond_budget"]) for b in budgets] == [(30, 60), (45, 60)]


def test_with_no_random_rows_the_report_says_that_it_cannot_score(start, select, cli):
    start()
    assert "`tabtransformer select` choose" in cli("finetune", "pipeline.yaml")[2]
    select("1.csv", "--count=30")
    status, output, errors = cli("finetune", "pipeline.yaml")
    assert status == 0, errors
    for text in (output, Path("runs/churn/report.html").read_text()):
        assert "cannot be scored" in text
        assert "--random 100" in text
    assert load_model("models:/churn-all/latest").lineage["labels"] == "30"


def test_the_workbook_keeps_text_as_text_and_offers_the_known_classes(start, select):
    start("--key=id")
    select("1.csv", "--count=20")
    select("2.xlsx", "--count=5", fill=False)
    book = openpyxl.load_workbook("labels/2.xlsx")
    header, first, *_ = book["rows"].rows
    cells = {name.value: cell for name, cell in zip(header, first, strict=True)}
    assert list(cells)[:2] == ["id", "churned"]
    assert cells.keys() == {*ROWS.columns, "_round", "_order", "_chosen_by", "_row"}
    assert (cells["note"].data_type, cells["id"].value[:2], cells["churned"].value) == (
        "s",
        "00",
        None,
    )
    (validation,) = book["rows"].data_validations.dataValidation
    assert (str(validation.sqref), validation.formula1) == ("B2:B6", "classes!$A$1:$A$2")
    assert [row[0].value for row in book["classes"].rows] == ["no", "yes"]
    assert "'=HYPERLINK" in Path("labels/1.csv").read_text()


def test_skipped_rows_stay_out_and_no_file_is_overwritten(start, select, cli):
    start()
    select("1.csv", "--count=20", fill=False)
    before = Path("labels/1.csv").read_bytes()
    status, _, errors = cli("select", "pipeline.yaml", "--count=5", "--output=labels/1.csv")
    assert (status, "exists already" in errors, Path("labels/1.csv").read_bytes()) == (
        1,
        True,
        before,
    )
    said, second = select("2.csv", "--count=20")
    assert "20 rows were handed out and have no label" in said
    assert not set(second) & set(pl.read_csv(before, infer_schema=False)["id"])
    assert (
        "among the unlabeled"
        in cli("select", "pipeline.yaml", "--count=5", "--output=shards/1.csv")[2]
    )


@pytest.mark.parametrize("key", [["--key=id"], []])
def test_it_goes_on_from_earlier_labels_and_outlives_new_shards(start, select, backbone, key):
    (ROWS.select("id", "churned") if key else ROWS)[:30].write_csv("earlier.csv")
    start("earlier.csv", *key, "data.labeled=[earlier.csv]")
    text = Path("pipeline.yaml").read_text()
    Path("pipeline.yaml").write_text(text.replace("- earlier.csv", "- earlier.csv\n  - labels"))
    said, chosen = select("1.xlsx", "--count=10")
    assert "30 labels so far" in said
    assert min(map(int, chosen)) >= 30
    expected = encoded(backbone, chosen)
    assert (context().labeled.ids[30:] == expected).all()

    shutil.copy("labels/1.xlsx", "labels/copy.xlsx")
    assert len(context().labeled.ids) == 40
    Path("labels/copy.xlsx").unlink()
    write_shards(Path("shards"), ROWS[::-1].drop("churned").iter_slices(400))
    assert (context().labeled.ids[30:] == expected).all(), "found by key, or by their own cells"


def test_an_experts_slips_are_named(start, select, cli):
    start()
    select("1.csv", "--count=20")
    select("2.csv", "--count=5", "--random=5")
    second = pl.read_csv("labels/2.csv", infer_schema=False)

    def said(rows):
        rows.write_csv("labels/2.csv")
        Path("labels/3.csv").unlink(missing_ok=True)
        return "".join(cli("select", "pipeline.yaml", "--count=1", "--output=labels/3.csv")[1:])

    assert "differ only in letter case" in said(second.with_columns(churned=pl.lit("No")))
    assert "2.csv, _round or _chosen_by is missing" in said(second.drop("_chosen_by"))
    assert "2.csv lies among rounds but lacks" in said(second[:, :-4])
    second.with_columns(churned=None).write_csv("labels/2-blank.csv")
    assert "were handed out and have no label" not in said(second)


def test_a_misspelt_class_is_named_with_its_file(start, select, cli):
    start()
    select("1.csv", "--count=40")
    select("2.csv", "--count=5", "--random=10")
    second = pl.read_csv("labels/2.csv", infer_schema=False)
    for places, status in (([0, 1], 0), ([14], 1)):
        misspelt = second["churned"].clone().scatter(places, "yse")
        second.with_columns(misspelt).write_csv("labels/2.csv")
        found, _, errors = cli("finetune", "pipeline.yaml", QUICK)
        assert (found, "2.csv. Did you mean 'yes'?" in errors) == (status, True)
    assert "apart from the random ones" in errors
    assert "Did you mean" in cli("select", "pipeline.yaml", "--count=1", "--output=labels/3.csv")[2]

    second.with_columns(_chosen_by=pl.lit("model")).write_csv("labels/2.csv")
    assert len(context().labeled.ids) == 55


@pytest.mark.parametrize(
    ("counts", "typos"),
    [
        ({"no": 30, "yes": 12, "yse": 2, "n": 1}, {"yse": "yes", "n": "no"}),
        ({"fraud": 2, "no fraud": 200}, {}),
        ({"type_a": 30, "type_b": 30, "type_c": 2}, {}),
        ({"low": 30, "medium": 30, "high": 2}, {}),
        ({"1": 30, "2": 30, "10": 2}, {}),
        ({"likely": 30, "unlikely": 20, "never": 25}, {}),
    ],
)
def test_a_rare_class_is_a_typo_only_of_one_common_class(counts, typos):
    assert likely_typos(counts) == typos


def test_a_regression(start, cli):
    start()
    for number in (1, 2):
        name = f"labels/{number}.parquet"
        status, output, errors = cli("select", "pipeline.yaml", "--count=12", f"--output={name}")
        assert status == 0, errors
        pl.read_parquet(name).with_columns(churned=pl.col("spend") * 2).write_parquet(name)
    assert "12 labels so far, from " in output
    assert cli("finetune", "pipeline.yaml")[0] == 0
    predicted = load_model("models:/churn-all/latest").predict(ROWS)
    assert np.corrcoef(predicted, ROWS["spend"])[0, 1] > 0.9
