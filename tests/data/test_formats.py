"""The formats besides CSV, and files that are no table."""

import gzip
import json
import pickle
import sqlite3
import zipfile
from datetime import datetime

import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from tabtransformer.data.dialect import Dialect
from tabtransformer.data.reading import read_table
from tabtransformer.errors import UserError
from tests.support import customers, scan_files, vocabulary_of, vocabulary_of_shards, write_workbook

ROWS = customers(200).with_columns(pl.col("spend").round(3))
SHEET = [ROWS.columns, *ROWS.rows()]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cells(source, name, **dialect):
    batches = read_table(scan_files([str(source)], Dialect(**dialect)), [name])
    return [cell for batch in batches for cell in batch[name].to_pylist()]


@pytest.mark.parametrize("name", ["rows", "rows.xls", "rows.json", "rows.zip", "rows.arrow"])
@pytest.mark.parametrize(
    "write", ["write_csv", "write_ndjson", "write_ipc_stream", "write_parquet"]
)
def test_the_content_decides_and_not_the_name(name, write):
    getattr(ROWS, write)(name)
    assert vocabulary_of_shards(name) == vocabulary_of(ROWS)


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_with_delta_encodings(encoding):
    options = {"use_dictionary": False, "column_encoding": {"plan": encoding}}
    pq.write_table(ROWS.to_arrow(), "a.parquet", **options)
    assert vocabulary_of_shards("a.parquet") == vocabulary_of(ROWS)


def test_sparks_times_reach_beyond_2262():
    rows = pa.table({"ends": [datetime(9999, 12, 31)]})
    pq.write_table(rows, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert cells("a.parquet", "ends") == [datetime(9999, 12, 31)]


def test_a_sheet_is_chosen_by_name_or_by_number(caplog):
    write_workbook("a.xlsx", Empty=[], Notes=[["x"], ["a"]], Rows=[["x"], [1.5], ["2,5"]])
    assert cells("a.xlsx", "x") == ["a"]
    assert "the sheet 'Notes' of" in caplog.text
    for sheet in ("rows", 3):
        assert cells("a.xlsx", "x", sheet=sheet, decimal=",", separator=";") == ["1.5", "2.5"]
    with pytest.raises(UserError, match=r"has no sheet 'Row'. Did you mean 'Rows'"):
        cells("a.xlsx", "x", sheet="Row")


def test_json_keeps_long_ids_late_keys_and_empty_rows(tmp_path):
    lines = '{"id": 9007199254740993}\n{}\n\n{"id": null, "late": true, "tags": [1]}\n'
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    assert cells("a.jsonl.gz", "id") == ["9007199254740993", None, None]
    assert cells("a.jsonl.gz", "late") == [None, None, "true"]
    assert cells("a.jsonl.gz", "tags") == [None, None, ["1"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n{"a": \n', "line 2: no JSON"),
        ('{"a": {"0": 1, "1": 2}}', "one object per row"),
        ("[[1, 2]]", "a row is no object"),
        ('{"a": 1}\n{"a": 2}\n{"a": []}\n', "line 3: 'a' is a list"),
    ],
)
def test_json_that_is_no_rows_is_refused(tmp_path, content, message):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(UserError, match=message):
        scan_files(["a.json"])


@pytest.mark.parametrize("indent", [None, 2])
def test_json_rows_may_lie_under_a_key(tmp_path, indent):
    document = {"type": "page", "links": ["a"], "items": [{"x": 1}, {"x": 2}]}
    (tmp_path / "a.json").write_text(json.dumps(document, indent=indent))
    assert cells("a.json", "x") == ["1", "2"]


@pytest.mark.parametrize(("name", "expected"), [("a.jsonl", []), ("a.json", ["id"])])
def test_one_row_with_a_list_of_objects_stays_one_row(tmp_path, name, expected):
    (tmp_path / name).write_text('{"id": 1, "orders": [{"id": 7}, {"id": 8}]}')
    assert scan_files([name], expected=expected).rows == 1


def edited_workbook(edit, rows=(["zip", "x"], [501, 1], [1234, 2], [99501, 3], [7, 4])):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    edit(book.active)
    book.save("a.xlsx")


def test_merged_cells_hold_their_value_in_every_row():
    edited_workbook(lambda sheet: sheet.merge_cells("A3:A5"))
    assert cells("a.xlsx", "zip") == ["501", "1234", "1234", "1234"]


def test_a_header_of_two_rows_has_its_names_in_the_second():
    rows = ["Customer", None, "label"], ["id", "age"], [1, 30, "yes"]
    edited_workbook(lambda sheet: sheet.merge_cells("C1:C2"), rows)
    assert list(scan_files(["a.xlsx"], expected=["label"]).columns) == ["age", "id", "label"]


def test_a_postcode_is_what_the_sheet_shows():
    edited_workbook(lambda sheet: [setattr(cell, "number_format", "00000") for cell in sheet["A"]])
    assert cells("a.xlsx", "zip") == ["00501", "01234", "99501", "00007"]


@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
def test_formulas_that_were_never_calculated_are_refused(engine):
    pl.DataFrame({"x": ["1", "=1+1", "3"]}).to_pandas().to_excel(
        "a.xlsx", index=False, engine=engine
    )
    with pytest.raises(UserError, match="never calculated, as in cell A3"):
        vocabulary_of_shards("a.xlsx")


def test_a_calculated_formula_is_its_result():
    with xlsxwriter.Workbook("a.xlsx") as book:
        (sheet := book.add_worksheet()).write_string(0, 0, "x")
        sheet.write_formula(1, 0, "=1+1", value=2)
        sheet.write_formula(2, 0, "=1-1", value=0)
    assert cells("a.xlsx", "x") == ["2", "0"]


def test_the_totals_of_an_excel_table_are_no_row():
    ROWS.write_excel("a.xlsx", column_totals=True)
    assert vocabulary_of_shards("a.xlsx") == vocabulary_of(ROWS)


def test_a_workbook_may_start_with_any_part_and_have_its_table_on_any_sheet():
    write_workbook("a.xlsx", Notes=[["read me"]], Rows=[["x", "y"], [1, 2]])
    with zipfile.ZipFile("a.xlsx") as usual, zipfile.ZipFile("b.xlsx", "w") as other:
        other.writestr("customXml/item1.xml", "<a/>")
        for name in usual.namelist():
            other.writestr(name, usual.read(name))
    assert list(scan_files(["b.xlsx"], expected=["y"]).columns) == ["x", "y"]


def test_a_zip_holds_one_table():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.tsv", "x\ty\n1\t2\n")
        archive.writestr("__MACOSX/._a.tsv", b"\0\5")
    assert cells("a.zip", "y") == ["2"]
    with zipfile.ZipFile("a.zip", "a") as archive:
        archive.writestr("b.csv", "x\n3\n")
    with pytest.raises(UserError, match=r"holds 'a\.tsv', 'b\.csv', not one CSV"):
        scan_files(["a.zip"])


def test_a_workbook_is_read_alone_but_not_beside_other_shards(tmp_path, caplog):
    (tmp_path / "t").mkdir()
    write_workbook("t/a.xlsx", rows=SHEET)
    (tmp_path / "t/README.md").write_text("Rows")
    assert vocabulary_of_shards("t") == vocabulary_of(ROWS)
    ROWS[:7].write_parquet("t/b.parquet")
    assert scan_files(["t"]).rows == 7
    assert "'a.xlsx'" in caplog.text
    assert scan_files(["t/*.xlsx"]).rows == 200


def _sqlite(path):
    with sqlite3.connect(path) as database:
        database.execute("create table t (x)")


@pytest.mark.parametrize("name", ["rows.db", "rows.csv", "rows.parquet"])
@pytest.mark.parametrize(
    "write",
    [
        _sqlite,
        lambda path: pyarrow.orc.write_table(pa.table({"x": [1]}), path),
        lambda path: path.write_bytes(pickle.dumps([1])),
        lambda path: path.write_bytes(gzip.compress(b"x\n1\n")),
    ],
)
def test_another_kind_of_file_is_refused(tmp_path, name, write):
    write(tmp_path / name)
    with pytest.raises(UserError, match=f"{name} (is no text in utf-8|as parquet)"):
        scan_files([name])


@pytest.mark.parametrize("name", ["a.xlsx", "a.arrow"])
def test_a_cut_file_is_named(tmp_path, name):
    write_workbook("a.xlsx", rows=SHEET)
    ROWS.write_ipc("a.arrow")
    (path := tmp_path / name).write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        scan_files([name])
