import csv
import gzip
import io
import os
import re
import tempfile
from datetime import date, timedelta
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tabtransformer.data.dialect import Dialect
from tabtransformer.data.notation import Survey
from tabtransformer.data.readers import csv as reader
from tabtransformer.data.readers.base import File
from tabtransformer.data.readers.csv import CsvReader
from tabtransformer.data.reading import read_table
from tabtransformer.data.values import (
    LONGEST_CATEGORY,
    LONGEST_CELL,
    LONGEST_LINE,
    MOST_COLUMNS,
    MOST_FEATURES,
)
from tabtransformer.errors import UserError
from tabtransformer.features.builder import Builder
from tabtransformer.features.encoding import batch_ids, frame_ids
from tabtransformer.settings import VocabularySettings
from tests.support import customers, scan_files, vocabulary_of_shards, write_shards

ROWS = customers(200).with_columns(
    pl.col("plan").replace("team", "équipe"),
    (pl.col("spend") * 100).round(2),
    code=pl.format("00{}", pl.col("region")),
    joined=pl.Series([date(2025, 1, 1) + timedelta(days=7 * day % 300) for day in range(200)]),
)
CLEAN = ROWS.write_csv()
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = ROWS.write_csv(separator=";", decimal_comma=True)
GROUPED = re.sub(r";(\d)(\d{3}),", r";\1.\2,", GERMAN)


def read(folder, content, name="rows.csv", expected=(), **dialect):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return scan_files([str(folder / name)], Dialect(**dialect), str(folder), expected)


def vocabulary(table, **roles):
    return Builder.for_table(table, VocabularySettings(), **roles).preview(table)


def cells(table, name):
    return [cell for batch in read_table(table, [name]) for cell in batch[name].to_pylist()]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return vocabulary_of_shards(write_shards(tmp_path_factory.mktemp("clean"), [ROWS]))


def encoded(table, vocabulary):
    vocabulary.check(table)
    batches = read_table(table, vocabulary.columns)
    return [row for batch in batches for row in batch_ids(batch, vocabulary).tolist()]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (CLEAN, "rows.csv"),
        (CLEAN, "rows.data"),
        (ROWS.write_csv(separator="\t"), "rows.TSV"),
        (gzip.compress(CLEAN.encode()), "rows.csv.gz"),
        ("\ufeff" + ROWS.write_csv(quote_style="always", line_terminator="\r\n"), "rows.csv"),
        (CLEAN.replace("\n", "\r"), "rows.csv"),
        (ROWS.write_csv(quote_style="non_numeric").replace(",", ", "), "rows.csv"),
        ("\n,,\n" + CLEAN.replace("\n", "\n\n,,,,,,,\n  \n"), "rows.csv"),
        (HEADER + "\n" + BODY.replace("\n", ",\n"), "rows.csv"),
        (CLEAN.replace("\n", f"\n{HEADER}\n", 3).rstrip(), "rows.csv"),
        (CLEAN.replace("true", "TRUE").replace("false", "FALSE"), "rows.csv"),
        (ROWS.write_csv(separator=";"), "rows.csv"),
        (ROWS.write_csv(separator="\t"), "rows.csv"),
        (ROWS.write_csv(separator="|", quote_char="'", quote_style="always"), "rows.csv"),
        (GERMAN, "rows.csv"),
        (GROUPED, "rows.csv"),
        (ROWS.write_csv(decimal_comma=True), "rows.csv"),
        ("Customers\n\n" + CLEAN, "rows.csv"),
        ("Customers,,,,,,,\nAs of,May,,,,,,\n" + CLEAN, "rows.csv"),
        ("sep=;\n" + GERMAN, "rows.csv"),
        (HEADER + "\n,,,EUR,months,,,\n" + BODY, "rows.csv"),
        (HEADER + "\n,,,-,-,,,\n" + BODY, "rows.csv"),
        (HEADER + "\n----,--,---,-----,--,-,-,-\n" + BODY, "rows.csv"),
        (CLEAN + f"Total,,,{ROWS['spend'].sum():.2f},,,,\n", "rows.csv"),
        (CLEAN + f",,,{ROWS['spend'].sum():.2f},,,,\n", "rows.csv"),
        (CLEAN + "\nSource: the till\nPrinted on Monday,,,,,,,\n", "rows.csv"),
        ("```csv\n" + CLEAN + "```\n", "rows.csv"),
        (ROWS.write_csv(null_value="?"), "rows.csv"),
        (ROWS.write_csv(date_format="%d.%m.%Y"), "rows.csv"),
    ],
    ids=range(29),
)
def test_text_needs_no_settings_to_give_what_parquet_does(tmp_path, expected, content, name):
    table = read(tmp_path, content, name)
    assert vocabulary(table) == expected
    assert encoded(table, expected) == frame_ids(ROWS, expected).tolist()


@pytest.mark.parametrize(
    ("content", "dialect", "advice"),
    [
        (BODY, {"columns": HEADER}, "--columns NAME,NAME,..."),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}, "--encoding cp1252"),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}, "utf-16"),
    ],
    ids=range(3),
)
def test_other_text_names_the_setting_that_mends_it(tmp_path, expected, content, dialect, advice):
    with pytest.raises(UserError, match=re.escape(advice)):
        encoded(read(tmp_path, content), expected)
    table = read(tmp_path, content, **dialect)
    assert vocabulary(table) == expected
    assert encoded(table, expected) == frame_ids(ROWS, expected).tolist()


@pytest.mark.parametrize(
    ("content", "dialect"),
    [
        (GROUPED, {"separator": ";", "decimal": ",", "thousands": "."}),
        ("Customers\n\n" + CLEAN, {"skip_rows": 1}),
        ("junk\n" + BODY, {"columns": HEADER}),
        (HEADER + "\n1,2,3,4,5,6,7,8\n" + BODY, {"skip_after_header": 1}),
        (CLEAN.replace(",,", ",\\N,"), {"escape": "\\", "null_values": "\\N"}),
        (ROWS.write_csv(date_format="%d %m %y"), {"date_format": "%d %m %y"}),
    ],
    ids=range(6),
)
def test_the_flags_stay_and_win(tmp_path, expected, content, dialect):
    assert vocabulary(read(tmp_path, content, **dialect)) == expected


@pytest.mark.parametrize("expected", [[], ["remark"]])
@pytest.mark.parametrize("last", ["fine; thanks", "fine"])
def test_one_column_keeps_the_semicolons_in_its_cells(tmp_path, expected, last):
    remarks = ["late; broken", "good; cheap", "slow; rude", last]
    table = read(tmp_path, "\n".join(["remark", *remarks]), expected=expected)
    assert cells(table, "remark") == remarks


@pytest.mark.parametrize(
    "above", ["churn,\n", "Model,churn\nMade by,sales\n\n", "About,Outcome\n", "churn\n"]
)
def test_the_expected_columns_show_the_header(tmp_path, above):
    table = read(tmp_path, above + "plan,churn\nbasic,yes\npro,churn\n", expected=["plan", "churn"])
    assert cells(table, "churn") == ["yes", "churn"]
    assert table.describe_row(0).startswith(f"row {above.count(chr(10)) + 2} of")


def test_a_cell_that_happens_to_be_an_expected_name_is_no_header(tmp_path):
    assert read(tmp_path, "why,n\nfraud,1\nlate,2\n", expected=["fraud"]).rows == 2
    assert read(tmp_path, "why,who\nlate,a\nlate,b\nfraud,c\n", expected=["fraud"]).rows == 3


@pytest.mark.parametrize(
    "last", ["Total,4,4", "d,6,1", ",6,1", "Total,,1", "Total Energies,30,", "e,5,3"]
)
def test_a_last_row_that_is_no_sum_stays(tmp_path, last):
    assert read(tmp_path, f"firm,x,y\na,1,1\nb,2,\nc,3,2\n{last}\n".replace("a,1", "a,")).rows == 4


@pytest.mark.parametrize("first", ["pro,NA", "C1,NA", "pro,unknown", "C1,", "C1,<5", "C1,many"])
def test_a_first_row_that_only_lacks_its_numbers_stays(tmp_path, first):
    assert read(tmp_path, f"who,x\n{first}\npro,1\npro,2\nC2,3\nC3,4\n").rows == 5


@pytest.mark.parametrize("cell", [r'["say \"hi\"","a, b"]', "C:\\a, b\\", "C:\\a\\"])
def test_a_backslash_in_a_regular_file_is_text(tmp_path, cell):
    content = pl.DataFrame({"x": [cell] * 4, "y": range(4)}).write_csv()
    assert cells(read(tmp_path, content), "x") == [cell] * 4


@pytest.mark.parametrize(
    ("content", "rows", "warning"),
    [
        ("id,x\na,2\nTotal,2\n", 1, "holds totals"),
        ("id,x,y\na,3,50%\nb,4,50%\nTotal,7,100%\n", 2, "holds totals"),
        ("id,x\na,1.3\nb,2.3\nc,3.3\nd,1.3\ne,1.3\nTotal,9.7\n", 5, "holds totals"),
        ("id,x\na,3\nb,4\nTotal,7\nAverage,3.5\n", 4, "'Total' of"),
        ("id,x\n,kg\na,3\n", 1, "with 'kg'"),
        ("\ufeffid,x\na,1\n\ufeffid,x\nb,2\n", 2, ""),
        ("id,x\nAl,1\n\nCy Young,\nDi Fox,\n", 3, ""),
    ],
)
def test_rows_that_are_no_data_are_found_in_small_files_too(
    tmp_path, caplog, content, rows, warning
):
    assert read(tmp_path, content).rows == rows
    assert warning in caplog.text


def test_literal_quotes_that_would_swallow_rows_are_refused(tmp_path):
    content = 'x\tnote\n1\t"good, but\n2\tfine\n3\t24"\n'
    with pytest.raises(UserError, match="--quote none"):
        read(tmp_path, content)
    assert [read(tmp_path, content, quote=quote).rows for quote in ("none", '"')] == [3, 1]


def test_a_cell_of_several_lines_is_no_cause_for_a_warning(tmp_path, caplog):
    assert read(tmp_path, 'x,note,y\n1,"Main St, 5\nBerlin",2\n').rows == 1
    assert not caplog.text


@pytest.mark.parametrize("text", ["a,b\n1,2\n,\n3,4\n", 'a\n1\n""\n3\n', "a\n1\n\n3\n"])
def test_a_row_of_empty_cells_is_named_whenever_the_file_is_read(tmp_path, caplog, text):
    source = read(tmp_path, text).source
    assert scan_files([source], workdir=str(tmp_path)).rows == 2
    assert caplog.text.count("as at line 3") == 2


def test_letter_case_in_a_header_and_unnamed_columns_change_no_id(tmp_path, expected):
    numbered = "".join(f"{at},{line},\n" for at, line in enumerate(BODY.splitlines()))
    table = read(tmp_path, f",{HEADER.upper()},\n{numbered}")
    assert encoded(table, expected) == frame_ids(ROWS, expected).tolist()
    assert vocabulary(table, label="churned").left_out == {
        "CHURNED": "the label",
        "column_1": "whole numbers that count the rows: an id",
        "column_10": "always empty",
    }


def test_shards_of_text_and_parquet_are_one_table(tmp_path, expected):
    write_shards(tmp_path / "shards", [ROWS[:50]])
    ROWS[50:120].write_csv(tmp_path / "shards/b.csv")
    ROWS[120:].write_csv(tmp_path / "shards/c.tsv", separator="\t")
    (tmp_path / "shards/notes.txt").write_text("From the warehouse")
    source = [str(tmp_path / "shards")]
    for _ in range(2):  # the copies lie among the shards, and are none of them
        assert vocabulary(scan_files(source, workdir=source[0])) == expected
    (tmp_path / "shards/scores.csv").write_text("prediction,probability\nyes,0.9\n")
    with pytest.raises(UserError, match=r"scores\.csv shares no column with"):
        scan_files(source, workdir=source[0])


def test_a_code_has_leading_zeros_in_only_one_file(tmp_path):
    (tmp_path / "a.csv").write_text("zip\n" + "123\n" * 5)
    (tmp_path / "b.csv").write_text("ZIP\n" + "0123\n" * 6)
    (feature,) = vocabulary(scan_files([str(tmp_path)], workdir=str(tmp_path))).features
    assert (feature.values, feature.counts) == (["0123", "123"], [6, 5])


def test_a_copy_is_written_once_and_never_outlives_its_text(tmp_path):
    first = read(tmp_path, "a\nx\nNA\n")
    written = os.stat(first.shards[0].parquet_uri)
    assert scan_files([first.source], workdir=str(tmp_path)).fingerprint == first.fingerprint
    assert os.stat(first.shards[0].parquet_uri).st_ino == written.st_ino
    other = scan_files([first.source], Dialect(null_values=["NA"]), str(tmp_path))
    assert (cells(first, "a"), cells(other, "a")) == (["x", "NA"], ["x", None])
    assert other.fingerprint != first.fingerprint
    assert cells(read(tmp_path, "a\ny\n"), "a") == ["y"]


def test_numbers_with_a_unit_are_pointed_out(tmp_path, caplog):
    table = read(tmp_path, "price\n" + "5%\n7%\n" * 5)
    Builder.for_table(table, VocabularySettings()).warn(table)
    assert "'price' holds '5%', which is no plain number" in caplog.text


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "rows.csv", "is empty"),
        ("\n \n", "rows.csv", "holds no table"),
        ("a,b\n1,2,3\n4,5,6\n", "rows.csv", "line 2: 3 cells.*Name every column"),
        ("a\n1,5\n2,5\n", "rows.csv", "line 2: 2 cells.*--separator"),
        ("a,b\n1,2\n3\n", "rows.csv", "line 3: 1 cells, where the table has 2"),
        ("a,b\n1,2\n3,4,5\n", "rows.csv", "line 3: 3 cells"),
        ('a,b\n1,"2\n3,4\n', "rows.csv", "is unmatched"),
        ("a,b,a\n1,2,3\n", "rows.csv", "more than one column is named 'a'"),
        (b"PK\x03\x04", "rows.xlsx", "as a zip file"),
        (b"\x89PNG\xff\xff", "rows", "no other known format"),
        ("not gzip", "rows.csv.gz", "Cannot read"),
        (f"a,b\n1,{'x' * (LONGEST_CELL + 1)}\n", "rows.csv", "line 2: a cell is over the limit"),
        ("a," * MOST_COLUMNS + "a\n", "rows.csv", "the limit is 20,000"),
    ],
    ids=range(13),
)
def test_what_is_no_table_is_named_and_leaves_no_copy(tmp_path, content, name, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content, name)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == [name]


def test_too_many_features_are_refused_before_any_row_is_counted(tmp_path):
    wide = pl.DataFrame({f"c{index}": [1, 2] for index in range(MOST_FEATURES + 1)})
    table = scan_files([write_shards(tmp_path, [wide])])
    with pytest.raises(UserError, match="1,001 features, and the limit is 1,000"):
        Builder.for_table(table, VocabularySettings())
    assert Builder.for_table(table, VocabularySettings(), ignore=["c0"]).plan


def test_a_long_category_counts_as_its_beginning(tmp_path):
    table = read(tmp_path, "a\n" + "".join(f"{'x' * 200_000}{n}\ny\n" for n in range(5)))
    assert vocabulary(table).features[0].values == ["x" * LONGEST_CATEGORY, "y"]


@given(
    st.lists(st.lists(st.text('ab",;\t\r\n é0', max_size=5), min_size=3, max_size=3), max_size=12),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    st.integers(1, 12),
)
def test_any_cells_come_back_trimmed_and_in_order(rows, separator, quoting, batch_cells):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([["x", "y", "z"], *rows])
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "BLOCK_CHARACTERS", batch_cells)
        table = read(Path(folder), text.getvalue(), expected="xyz", quote='"')
        found = list(zip(*(cells(table, name) for name in "xyz"), strict=True))
    trimmed = [tuple(cell.strip() or None for cell in row) for row in rows]
    assert found == [row for row in trimmed if any(row)]


CELLS = ["a", " b", '"q"', '"a,b"', '"l\nm"', '"d""e"', "", "\ufeffz", ' "s,t"', '5"', '"u']
LINES = st.lists(st.sampled_from(CELLS), min_size=2, max_size=2).map(",".join) | st.sampled_from(
    ["x,y", "x, y", "", "  ", ",,,", "a,b,", "a"]
)


@settings(max_examples=300)
@given(st.lists(LINES, max_size=8), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 9))
def test_arrow_gives_the_batches_and_the_errors_of_pythons_csv(lines, ending, batch_cells):
    def outcome(uri):
        try:
            batches = CsvReader(Dialect()).batches(File(uri, 0, None, ()), Survey())
            return [
                [[cell.strip() for cell in cells.to_pylist()] for cells in b.values()]
                for b in batches
            ]
        except UserError as error:
            return str(error)

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        (file := Path(folder, "rows.csv")).write_bytes(ending.join(["x,y", *lines]).encode())
        patch.setattr(reader, "BLOCK_CHARACTERS", batch_cells)
        quick = outcome(str(file))
        patch.setattr(reader.TextTable, "_with_arrow", lambda *_: None)
        assert quick == outcome(str(file))


def test_a_line_over_the_limit_is_refused_even_if_it_is_skipped(tmp_path):
    with pytest.raises(UserError, match="line 2: a line reaches the limit"):
        read(tmp_path, "title\n" + "x" * LONGEST_LINE + "\na,b\n1,2\n", skip_rows=2)


def test_a_total_below_several_blocks_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("tabtransformer.data.readers.csv.BLOCK_CHARACTERS", 100)
    rows = "".join(f"c{number},2\n" for number in range(100))
    assert read(tmp_path, f"id,x\n{rows}Total,200\n").rows == 100


@pytest.mark.parametrize(("header", "expected"), [("x,y,z", []), ("x,y", ["x"])])
def test_a_shard_with_a_title_and_no_rows_adds_nothing(tmp_path, header, expected):
    (tmp_path / "a.csv").write_text(
        f"Report\n{header}\n{','.join('1' for _ in header.split(','))}\n"
    )
    (tmp_path / "b.csv").write_text(f"Report\n{header}\n")
    table = scan_files([f"{tmp_path}/*.csv"], None, str(tmp_path), expected)
    assert (table.rows, list(table.columns)) == (1, header.split(","))
