"""Stray answers, files that lost their label, and keys that left the shards."""

from pathlib import Path

import polars as pl
import pytest

from tabtransformer.errors import UserError
from tabtransformer.labels.classes import likely_typos
from tabtransformer.pipeline.config import builder_for, scan_source
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.labels import Labels
from tests.support import write_workbook

USUAL = ["yes"] * 10 + ["no"] * 20


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("labels").mkdir()
    Path("p.yaml").write_text("name: t\ndata: {labeled: labels, label: y}")

    def read(rounds, *overrides):
        for number, answers in enumerate(rounds, 1):
            rows = pl.DataFrame({"y": answers}).with_row_index("_order", 1)
            rows = rows.with_columns(x="_order", _round=number, _chosen_by=pl.lit("model"))
            rows.write_csv(f"labels/{number}.csv")
        return Labels.read(load_pipeline("p.yaml", overrides), ())

    return read


@pytest.mark.parametrize(
    ("rounds", "stray"),
    [
        ([[*USUAL, "y", "y"]], "y"),
        ([[*USUAL, "?", "?"]], "?"),
        ([[*USUAL, "Unsure", "Unsure"]], "Unsure"),
        ([[*USUAL, "yse", "yse"]], "yse"),
        ([["no", "no", "no", "No", "No"]], "No"),
        ([["1", "0"] * 10 + ["later"] * 2], "later"),
        ([USUAL, ["ask sales"] * 9], "ask sales"),
    ],
)
def test_a_stray_answer_is_refused_with_its_place_until_it_is_settled(read, rounds, stray):
    with pytest.raises(UserError, match=r"In row \d+ of .*\.csv, 'y' is") as refusal:
        read(rounds)
    assert f"is {stray!r}" in str(refusal.value)
    if len(classes := {answer for answers in rounds for answer in answers} - {stray}) == 2:
        skipping = read(rounds, f"data.relabel={{{stray!r}: null}}")
        assert set(map(str, skipping.target.classes)) == classes
        assert len(read(rounds, f"data.classes={[*classes, stray]}").target.classes) == 3


def test_named_classes_take_any_letter_case_and_nothing_else(read):
    assert read([USUAL, ["YES", "No"]], "data.classes=[no, yes]").labeled.labels.sum() == 11
    with pytest.raises(UserError, match=r"row 3 of .*2\.csv, 'y' is 'gold'"):
        read([USUAL, ["no", "gold"]], "data.classes=[no, yes]")
    with pytest.raises(UserError, match="has the class 'gold' yet"):
        read([USUAL, ["no"]], "data.classes=[no, yes, gold]")


def test_skipping_an_answer_keeps_the_classes_type(read):
    labels = read([["1", "0"] * 5, ["unsure", "1"]], "data.relabel={unsure: null}")
    assert labels.target.classes == [0, 1]


def test_a_mark_for_missing_is_no_label_in_parquet_either_and_no_class(read):
    pl.DataFrame({"x": range(30), "y": [-999, *range(29)]}).write_parquet("labels/a.parquet")
    assert read([], "data.csv.null_values=-999").labeled.labels.min() == 0
    with pytest.raises(UserError, match="'None' is a class, but"):
        read([], "data.csv.null_values=None", "data.classes=[None, Mild]")


def test_a_list_of_known_cases_does_not_say_which_class_is_rare(read):
    pl.DataFrame({"x": range(100), "y": "fraud"}).write_csv("labels/known.csv")
    assert read([["fraud", "ok"] * 5]).evident_positive() is None


def test_a_second_class_may_come_late_and_whole_numbers_say_their_task(read, caplog):
    assert read([["no"] * 5, USUAL]).target.classes == ["no", "yes"]
    with caplog.at_level("INFO"):
        read([[0, 1, 2] * 3, [1]])
    assert "taken as 3 classes. For a quantity, set data.task: regression" in caplog.text


def test_a_file_that_lost_its_label_column_is_no_file_of_skipped_rows(read):
    pl.DataFrame({"x": range(30), "y": USUAL}).write_csv("labels/a.csv")
    pl.DataFrame({"x": range(30), "answer": USUAL}).write_csv("labels/b.csv")
    with pytest.raises(UserError, match=r"b\.csv lacks the column 'y'"):
        read([])


def test_a_workbook_of_labels_counts_beside_other_files_but_only_with_one_sheet(read):
    pl.DataFrame({"x": range(30), "y": USUAL}).write_csv("labels/a.csv")
    sheet = [["x", "y"], [1, "yes"], [2, "no"]]
    write_workbook("labels/b.xlsx", march=sheet)
    write_workbook("labels/notes.xlsx", about=[["Column", "Meaning"], ["x", "months"]])
    assert len(read([]).labeled) == 32
    write_workbook("labels/b.xlsx", march=sheet, april=sheet)
    with pytest.raises(UserError, match="on the sheets 'march', 'april'"):
        read([])


def test_labels_are_refused_if_one_class_has_left_the_shards(read):
    pl.DataFrame({"id": range(30), "y": USUAL}).write_csv("labels/a.csv")
    keys = "data.key=id", "data.unlabeled=shards.parquet"
    pl.DataFrame({"id": range(1, 30), "x": 1.5}).write_parquet("shards.parquet")
    assert len(read([], *keys).labeled) == 29
    pl.DataFrame({"id": range(3, 30), "x": 1.5}).write_parquet("shards.parquet")
    with pytest.raises(UserError, match="3 of the 30 labeled rows"):
        read([], *keys)


def test_a_part_of_the_key_may_be_a_feature(read):
    rows = pl.DataFrame({"shop": [n // 3 for n in range(30)], "week": [1, 2, 3] * 10, "y": USUAL})
    rows.write_csv("labels/a.csv")
    rows.drop("y").with_columns(x=1.5).write_parquet("shards.parquet")
    keys = "data.key=[shop, week]", "data.numeric=week", "data.unlabeled=shards.parquet"
    pipeline = read([], *keys).pipeline
    assert builder_for(pipeline, scan_source(pipeline, "unlabeled")).columns == ["week", "x"]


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
