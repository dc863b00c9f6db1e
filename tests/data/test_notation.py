"""A file in any ordinary notation gives the clean result, and one with two readings is refused."""

import csv
import io
from dataclasses import replace
from datetime import datetime, timedelta

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tabtransformer.backbone.ids import MISSING, UNSEEN
from tabtransformer.data.dialect import Dialect
from tabtransformer.data.reading import read_table
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import batch_ids, frame_ids, piece_ids
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import encoding_tables
from tests.support import scan_files, vocabulary_of, vocabulary_of_shards, write_workbook

START = datetime(1990, 9, 30)
ROWS = pl.DataFrame(
    {
        "plan": ["équipe", 'say "hi"', "a, b; c"] * 20,
        "spend": [None if n % 9 == 4 else 97.25 * n for n in range(60)],
        "joined": [(START + timedelta(days=11 * n)).date() for n in range(60)],
        "seen": [START + timedelta(minutes=1501 * n) for n in range(60)],
    }
)
VOCABULARY = vocabulary_of(ROWS)
CLEAN = frame_ids(ROWS, VOCABULARY).tolist()
DATES = [
    ("{0:%Y-%m-%d}", "{0:%Y-%m-%d %H:%M}"),
    ("{0:%d.%m.%Y}", "{0:%d.%m.%Y %H:%M}"),
    ("{0.month}/{0.day}/{0.year}", "{0.month}/{0.day}/{0.year} {0.hour}:{0:%M:%S}"),
    ("{0:%d/%m/%y}", "{0:%m/%d/%Y %I:%M %p}"),
    ("{0:%d-%b-%Y}", "{0:%b %d, %Y %H:%M}"),
    ("{0:%Y/%m/%d}", "{0:%d %B %Y %H:%M:%S.%f}"),
]


def ids_of(path, expected=VOCABULARY.columns, **dialect):
    table = scan_files([str(path)], Dialect(**dialect), str(path.parent), expected)
    VOCABULARY.check(table)
    batches = read_table(table, VOCABULARY.columns)
    return [row for batch in batches for row in batch_ids(batch, VOCABULARY).tolist()]


def cells(marks=".", dates=DATES[0], missing=""):
    yield ROWS.columns
    for plan, spend, joined, seen in ROWS.iter_rows():
        number = f"{spend or 0:{',' * (len(marks) - 1)}}".translate(
            str.maketrans(".,"[: len(marks)], marks)
        )
        yield [plan, missing if spend is None else number, *map(str.format, dates, (joined, seen))]


def text_of(rows, **form):
    csv.writer(text := io.StringIO(), **form).writerows(rows)
    return text.getvalue()


@settings(max_examples=60)
@given(
    separator=st.sampled_from(",;\t|"),
    marks=st.sampled_from([".", ",", ".,", ",.", ", "]),
    dates=st.sampled_from(DATES),
    missing=st.sampled_from(["", "NA", "?", "-", r"\N"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    expected=st.sampled_from([[], ["spend"], ROWS.columns]),
    title=st.sampled_from(["", "Customers\r\n", "Customers\r\nin May\r\n\r\n"]),
    units=st.sampled_from([[], [["-", "EUR", "-", "UTC"]], [["", "€", "", ""]]]),
    escapes=st.booleans(),
)
def test_an_ordinary_file_needs_no_flag(
    tmp_path_factory, separator, marks, dates, missing, encoding, expected, title, units, escapes
):
    header, *rows = cells(marks, dates, missing)
    form = {"escapechar": "\\", "doublequote": False, "quoting": csv.QUOTE_ALL} if escapes else {}
    text = title + text_of([header, *units, *rows], delimiter=separator, **form)
    (path := tmp_path_factory.mktemp("notation") / "a.csv").write_bytes(text.encode(encoding))
    assert ids_of(path, expected) == CLEAN


def test_a_sheet_of_such_text_needs_none_either(tmp_path):
    header, *rows = cells(",", DATES[1], "NA")
    write_workbook(path := tmp_path / "a.xlsx", a=[["Customers"], [], header, ["", "EUR"], *rows])
    assert ids_of(path) == CLEAN


def read(folder, *files, name="x", **dialect):
    """Return the cells of one column of these files, or refuse it."""
    for number, content in enumerate(files):
        (folder / f"{number}.csv").write_text(content.replace(" / ", "\n"))
    table = scan_files([f"{folder}/*.csv"], Dialect(**dialect), str(folder), [name])
    table.refuse_doubt(name)
    return [cell for batch in read_table(table, [name]) for cell in batch[name].to_pylist()]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["x;y / 1.234;1,5 / 950;2,25"], ["1234", "950"]),
        (["x;y / 1,234;1,5"], ["1.234"]),
        (["x;y / 1.234;a / 12.345.678;b"], ["1234", "12345678"]),
        (["x\ty / 1.250\t12.345.678 / 2.125\t9.345.678"], ["1.250", "2.125"]),
        (["x,y / 1.250,192.168.100.101"], ["1.250"]),
        (["x,y / 1-,a / 1,b / 2-,c"], ["1-", "1", "2-"]),
        (["x,y / 03.04.2026,3/25/2026"], ["2026-04-03"]),
        (["x,y / 03.04.2026,a", "x,y / 3/25/2026,b"], ["2026-04-03", "2026-03-25"]),
        (["x,y / 03.04.2026,03.25.2026"], ["2026-03-04"]),
        (["x,y / 13-JAN-2026,1 / 02-FEB-2026,2"], ["2026-01-13", "2026-02-02"]),
        (
            ["x / 2026-01-10 / 2026-01-11 / 2026-01-12", "x / 2026-01-13", "x / 14/01/2026"],
            [f"2026-01-{day}" for day in range(10, 15)],
        ),
        (["x;y / 1.234;1.5 / 950;2"], ["1.234", "950"]),
        (["x,y / 1.234,1 / 950,2"], ["1.234", "950"]),
        (['x,y / "1,234",1.5 / 950,2'], ["1234", "950"]),
        (["x;y / 1,234;a", "x;y / 2,5;b"], ["1.234", "2.5"]),
        (
            ["x;y / (1.234,5);a / 7,5-;b / \u22122;c / \uff11\uff12;d"],
            ["-1234.5", "-7.5", "-2", "12"],
        ),
        (['x,y / "$1,234.50",a / -$5,b / "12,34,567",c'], ["1234.50", "-5", "1234567"]),
        (["x,y / 1'234.5,a / #DIV/0!,b / n/a,c"], ["1234.5", None, None]),
        (["x,y / 01/02/2026,a", "x,y / 13/02/2026,b"], ["2026-02-01", "2026-02-13"]),
        (["x,y / 01/02/2026,02/13/2026"], ["2026-01-02"]),
        (["x,y / 13/02/2026,a", "x,y / 02/13/2026,b"], ["2026-02-13", "2026-02-13"]),
        (["x,y / 2026/1/2,a / 02/02/2026 3:04 PM,b"], ["2026-01-02", "2026-02-02T15:04:00"]),
        (["x,y / NA,1 / EU,NA / EU,2"], ["NA", "EU", "EU"]),
        (["x,y / NA,1 / EU,NA / ,2"], ["NA", "EU", None]),
        (["x,y / NA,1 / EU,2"], ["NA", "EU"]),
        (["x,y / 1.250,1.5", "x;y / 1,25;1,5"], ["1.250", "1.25"]),
        (["x;y / 1.250;0,5", "x,y / 1.25,1.5"], ["1250", "1.25"]),
        (["x,y / 1.250,a", "x;y / 1,25;b"], ["1.250", "1.25"]),
        (["x,y / 05-JAN-26,1 / 06 Sept 2026,2"], ["2026-01-05", "2026-09-06"]),
        (["x / 13/01/26", "x / 14/01/26"], ["2026-01-13", "2026-01-14"]),
        (['x,y / "$1,200",1 / $950,2'], ["1200", "950"]),
        (["x,y /  $-   ,1 /  $  (5.50),2"], ["0", "-5.50"]),
        (["x,y / $5,1 / €5,2"], ["$5", "€5"]),
        (["x,y / 20-45-77,1 / 10-11-12,2"], ["20-45-77", "10-11-12"]),
        (["x;y / 1,5;1 / many;2"], ["1,5", "many"]),
    ],
)
def test_a_cell_is_read_as_its_column_its_file_or_its_table_shows(tmp_path, files, expected):
    assert read(tmp_path, *files) == expected


@pytest.mark.parametrize(
    ("content", "message", "flags", "first"),
    [
        (
            "x / 01/02/2026",
            "either --date-format %d/%m/%Y .* or .* %m/%d/%Y",
            "%d/%m/%Y",
            "2026-02-01",
        ),
        ("x / 26/01/30 / 26/01/31", "--date-format FORMAT", "%y/%m/%d", "2026-01-30"),
        (
            'x / "1,234" / "5,678"',
            r"either --decimal \. .* or --decimal ,",
            {"thousands": ","},
            "1234",
        ),
        ("x;y / 1.234;a / 950;b", "two readings", {"decimal": ","}, "1234"),
        ("x;y / 1.234;a / 950;b", "two readings", {"decimal": "."}, "1.234"),
    ],
)
def test_two_readings_are_refused_until_a_flag_chooses(tmp_path, content, message, flags, first):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)
    flags = flags if isinstance(flags, dict) else {"date_format": flags}
    assert read(tmp_path, content, **flags)[0] == first


@pytest.mark.parametrize(
    ("content", "formats", "message"),
    [
        ("x / 01/02/2026 / 01/13/2026", ["%d/%m/%Y"], "'01/13/2026' month first"),
        ("x / 13/02/2026 / 01/13/2026", [], "Write them one way"),
        ("x / 01/02/2026", ["%d/%m/%Y", "%m/%d/%Y"], "if the day comes first"),
        ("x / 2026-03-01 / 2026-04-01 / 2026-05-01 / 13/01/2026", [], "swapped their day"),
        ('x,y / 52.520,"1,2" / 48.137,"2,3"', [], "two readings"),
        ("x\ty / 1.250\t1,2 / 2.125\t3", [], "two readings"),
        ("x;y / 1.250;12.345.678", [], "two readings"),
        ("x,y / 01/02/2026,25.03.2026", [], "if the day comes first"),
    ],
)
def test_a_column_that_contradicts_itself_or_its_flag_is_refused(
    tmp_path, content, formats, message
):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content, date_format=formats)


def test_daily_files_whose_dates_may_start_with_the_year_are_refused(tmp_path):
    for days in (1, 3):
        with pytest.raises(UserError, match="--date-format FORMAT"):
            read(tmp_path, *(f"x,y / 26/01/1{day},0" for day in range(days)))


def test_daily_files_that_a_spreadsheet_has_half_converted_are_refused(tmp_path):
    days = (f"2026-{day}-01" if day <= 12 else f"{day}/01/2026" for day in range(10, 15))
    with pytest.raises(UserError, match="swapped their day"):
        read(tmp_path, *(f"x,y / {day},0" for day in days))


def test_ids_and_lists_do_not_give_an_output_decimal_commas(tmp_path):
    for cell, mark in (("12.345.678", None), ("1,2", None), ("0,5", ",")):
        (path := tmp_path / f"{cell}.tsv").write_text(f"x\ty\n{cell}\ta\n")
        assert scan_files([str(path)], workdir=str(tmp_path)).dialect.decimal_mark == mark


def entrances(path, vocabulary):
    """Return the ids of a CSV file, of its cells as parquet and as a frame, and by `score.py`."""
    frame = pl.read_csv(path, infer_schema=False)
    frame.write_parquet(parquet := path.with_suffix(".parquet"))
    tables = (scan_files([str(each)], workdir=str(path.parent)) for each in (path, parquet))
    ids = [next(piece_ids(table.row_groups, vocabulary)) for table in tables]
    ids += [frame_ids(frame, vocabulary), standalone.encode(frame, encoding_tables(vocabulary))]
    return [each.tolist() for each in ids]


@pytest.mark.parametrize(
    ("written", "listed"),
    [
        (["$5", "$10"], True),
        (["1,10", "1,2"], True),
        (["10-11-12", "20-10-05", "30-09-21"], True),
        (["1", "2", "none", None], True),
        (["1", "1-", "2-"], False),
        (["EU", "NA"], False),
        (["+", "-"], False),
    ],
)
def test_a_category_is_learned_as_written_and_has_one_id_at_every_entrance(
    tmp_path, monkeypatch, written, listed
):
    monkeypatch.chdir(tmp_path)
    rows = {"x": written * 60, "spend": ["1.5", "NA", "-"] * 20 * len(written)}
    pl.DataFrame(rows).write_csv(path := tmp_path / "a.csv")
    vocabulary = vocabulary_of_shards(str(path), categorical=["x"] * listed)
    assert set(vocabulary.features[1].values) == set(written) - {None}
    first, *others = entrances(path, vocabulary)
    assert others == [first] * 3
    assert UNSEEN not in {row[1] for row in first}


def test_a_word_for_missing_that_is_no_known_category_is_missing(tmp_path):
    vocabulary = vocabulary_of(pl.DataFrame({"x": ["a", "NA"] * 30 + ["?"]}))
    assert (vocabulary.features[0].missing, vocabulary.features[0].rare) == (1, 0)
    (path := tmp_path / "a.csv").write_text("x\nNA\n?\nNULL\nb\n")
    known = vocabulary.features[0].ids["NA"]
    assert entrances(path, vocabulary) == [[[known], [MISSING], [MISSING], [UNSEEN]]] * 4
    older = replace(vocabulary, features=[replace(vocabulary.features[0], takes_markers=False)])
    assert entrances(path, older) == [[[known], [UNSEEN], [UNSEEN], [UNSEEN]]] * 4


def test_a_few_amounts_are_numbers_but_a_few_counts_are_categories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("band;kids\n" + "$5;1,0\n$10;2,0\n" * 30)
    vocabulary = vocabulary_of_shards("a.csv")
    assert vocabulary.roles == {"band": "numeric", "kids": "categorical"}
    (ids,) = piece_ids(scan_files(["a.csv"]).row_groups, vocabulary)
    clean = pl.DataFrame({"band": [5, 10], "kids": [1, 2]})
    assert ids[:2].tolist() == frame_ids(clean, vocabulary).tolist()


def test_a_point_is_doubted_in_a_column_that_the_model_knows_in_thousands(tmp_path):
    (path := tmp_path / "a.csv").write_text("spend\n1.234\n")
    vocabulary = vocabulary_of(ROWS.select("spend"))
    with pytest.raises(UserError, match="knows it in thousands"):
        vocabulary.check(scan_files([str(path)], workdir=str(tmp_path)))


def test_a_year_of_two_digits_is_not_the_first_centurys(tmp_path):
    (path := tmp_path / "a.csv").write_text(text_of(cells(dates=("{0:%d/%m/%y}", DATES[0][1]))))
    assert ids_of(path, date_format=["%d/%m/%Y"]) == CLEAN


@pytest.mark.parametrize(("written", "flag"), [("20260131", "%Y%m%d"), ("1769817600000", "%Q")])
def test_digits_are_dates_only_where_a_whole_column_fits_the_flag(tmp_path, written, flag):
    content = f"x,y / {written},{written} / {written},17"
    assert read(tmp_path, content, date_format=flag)[0] == "2026-01-31"
    assert read(tmp_path, content, name="y", date_format=flag)[0] == written


def test_a_true_number_in_a_sheet_or_in_json_is_never_regrouped(tmp_path):
    write_workbook(tmp_path / "a.xlsx", a=[["x", "y"], [1.234, "2,5"]])
    (tmp_path / "a.jsonl").write_text('{"x": 1.234, "y": "2,5"}')
    for name in ("a.xlsx", "a.jsonl"):
        (batch,) = read_table(scan_files([str(tmp_path / name)], workdir=str(tmp_path)), "xy")
        assert [batch[name][0].as_py() for name in "xy"] == ["1.234", "2.5"]
