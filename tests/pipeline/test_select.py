"""The loop of `init`, `select`, an expert and `finetune`, with a real MLflow store."""

import json
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest

from tabtransformer import load_model
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning.selector import Selector
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.finetune_inputs import FinetuneInputs, read_labels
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
    return FinetuneInputs.open(pipeline, read_labels(pipeline, ()), pipeline.backbone_uri)


def encoded(backbone, ids):
    return frame_ids(ROWS[[int(each) for each in ids]], backbone.vocabulary)


@pytest.mark.parametrize("key", [["--key=id"], []])
def test_rounds_in_three_formats_give_budgets_in_their_order(start, select, cli, backbone, key):
    assert "Next: tabtransformer select" in start(*key)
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
    assert "Scored on 30 random rows" in output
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
    assert list(cells)[:3] == ["id", "_label_id", "churned"]
    assert cells.keys() == {*ROWS.columns, "_round", "_order", "_chosen_by", "_label_id"}
    assert (cells["note"].data_type, cells["id"].value[:2], cells["churned"].value) == (
        "s",
        "00",
        None,
    )
    (validation,) = book["rows"].data_validations.dataValidation
    assert (str(validation.sqref), validation.formula1) == ("C2:C6", "classes!$A$1:$A$2")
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
    # The expert deletes half of the rows.
    pl.read_csv(before, infer_schema=False)[:10].write_csv("labels/1.csv")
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


def test_named_classes_give_the_first_round_a_drop_down_that_takes_no_other(start, select):
    start("--classes=no, yes")
    select("1.xlsx", "--count=5", fill=False)
    book = openpyxl.load_workbook("labels/1.xlsx")
    (validation,) = book["rows"].data_validations.dataValidation
    assert validation.errorStyle in (None, "stop")
    assert [row[0].value for row in book["classes"].rows] == ["no", "yes"]


def test_a_round_that_would_go_unused_is_refused(start, select, cli):
    start()
    select("1.csv", "--count=20")
    errors = cli("select", "pipeline.yaml", "--count=5", "--output=elsewhere/2.csv")[2]
    assert "data.labeled would not include" in errors
    away = select("2.csv", "--count=10")[1]
    Path("labels/2.csv").rename("2.csv")
    assert not set(away) & set(select("3.csv", "--count=30", "--random=300")[1])
    assert "Round 2 was written as 2.csv, but no file" in cli("finetune", "pipeline.yaml")[2]


def test_random_rows_can_be_trained_on_but_chosen_ones_never_score(start, select, cli):
    start()
    select("1.csv", "--count=20", "--random=10")
    rows = pl.read_csv("labels/1.csv", infer_schema=False)
    rows.with_columns(_chosen_by=pl.lit("model")).write_csv("labels/1.csv")
    assert len(context().labeled.ids) == 30
    rows.with_columns(_chosen_by=pl.lit("random")).write_csv("labels/1.csv")
    assert "the model chose that row" in cli("finetune", "pipeline.yaml")[2]


@pytest.mark.parametrize(
    "keys", [["data.time=day"], ["data.group=shop"], ["data.time=day", "data.group=shop"]]
)
def test_every_random_row_may_score_under_group_and_time(start, select, keys):
    rows = ROWS.with_columns(day=pl.int_range(1500) // 15, shop=pl.int_range(1500) % 47)
    write_shards(Path("shards"), rows.drop("churned").iter_slices(400))
    start(*keys)
    select("1.csv", "--count=20", "--random=15")
    later = rows[:900].with_columns(pl.col("day") + 100, pl.col("spend") * 1.01)
    later.drop("churned").write_parquet("shards/part-9.parquet")
    said = select("2.csv", "--count=20", "--random=15")[0]
    assert ("To choose later ones" in said) == ("data.time=day" in keys)
    labels = context().labels
    assert len(labels.random) == 30
    chosen, random = (
        each.cells(["day", "shop"], lambda b, n: b[n]) for each in (labels.labeled, labels.random)
    )
    assert (chosen[0].max() < 80 <= random[0].min()) == ("data.time=day" in keys)
    assert set(chosen[1]).isdisjoint(random[1]) == ("data.group=shop" in keys)


def test_random_rows_repeat_as_the_tables_do_in_every_round(start, select):
    idle = pl.concat([ROWS[:1]] * 1200).drop("id")
    rows = pl.concat([idle, ROWS[1200:].drop("id")]).drop("churned")
    write_shards(Path("shards"), rows.iter_slices(400))
    start()
    for name in ("1.csv", "2.csv"):
        found = select(name, "--count=10", "--random=150")[1]
        assert found[10:].count(ROWS["id"][0]) == pytest.approx(120, abs=15)


@pytest.mark.parametrize(
    "csv",
    [
        "{quote: none}",
        "{separator: ;, decimal: ',', encoding: cp1252}",
        "{skip_rows: 2, columns: [a, b]}",
    ],
)
def test_a_round_is_read_back_whatever_the_users_files_need(start, select, csv):
    start()
    for name in ("1.csv", "2.tsv", "3.xlsx"):
        said = select(name, "--count=3", f"data.csv.labeled={csv}", fill=False)[0]
    assert "6 rows were handed out" in said
    assert len(list(Path("labels/_rounds").iterdir())) == 3


def test_a_regression(start, cli):
    start()
    for number in (1, 2):
        name = f"labels/{number}.parquet"
        status, output, errors = cli("select", "pipeline.yaml", "--count=12", f"--output={name}")
        assert status == 0, errors
        pl.read_parquet(name).with_columns(
            churned=pl.col("spend") * 2 + pl.col("region") % 2 * 3
        ).write_parquet(name)
    assert "12 labels so far, from " in output
    assert cli("finetune", "pipeline.yaml")[0] == 0
    predicted = load_model("models:/churn-all/latest").predict(ROWS)
    assert np.corrcoef(predicted, ROWS["spend"])[0, 1] > 0.9


@pytest.mark.parametrize("evidence", ["a model", "random rows", "the base rate"])
def test_hints_are_about_the_class_that_finetune_takes_whatever_was_chosen(
    start, cli, monkeypatch, evidence
):
    def run(command, *arguments):
        status, _, errors = cli(command, "pipeline.yaml", "finetune.hints={spend: up}", *arguments)
        assert status == 0, errors

    def of(backbone, known, seed, hints):
        numbers.extend(hint.number for hint in hints)
        return fitted(backbone, known, seed, hints)

    start("--key=id", "--classes=gone,kept")
    rows = ROWS.with_columns(pl.col("churned").replace({"yes": "gone", "no": "kept"}))
    run("select", "--output=labels/1.csv", "--count=8", "--random=60")
    fill_in("labels/1.csv", rows, "churned")
    answers = pl.read_csv("labels/1.csv", infer_schema=False)
    is_random = pl.col("_chosen_by") == "random"
    found = pl.when(is_random.not_().cum_sum() > 2).then(pl.lit("gone")).otherwise(pl.lit("kept"))
    drawn = pl.col("churned") if evidence == "random rows" else None
    answers = answers.with_columns(churned=pl.when(is_random).then(drawn).otherwise(found))
    answers.write_csv("labels/1.csv")  # the search has found more of the rare class than not
    if evidence == "a model":
        no_labels = "data.labeled=null", "finetune.budgets=0", "data.positive=gone"
        run("finetune", "finetune.hints={spend: up}", *no_labels)
    numbers, fitted = [], Selector.of
    monkeypatch.setattr(Selector, "of", of)
    rate = ["finetune.base_rate={gone: 0.2}"] * (evidence == "the base rate")
    run("select", "--output=labels/2.csv", "--count=2", *rate)
    assert set(numbers) == {0}
