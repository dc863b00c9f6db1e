"""One message names all the settings that a file needs, and following it gives the clean result."""

import csv
import io
import re
import shlex
from datetime import datetime, timedelta

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tabtransformer.data.dialect import Dialect
from tabtransformer.data.readers import diagnosis
from tabtransformer.data.reading import read_table
from tabtransformer.data.sources import scan
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tests.support import vocabulary_of, write_workbook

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


def ids_of(path, **dialect):
    table = scan([str(path)], Dialect(**dialect), str(path.parent))
    VOCABULARY.check(table)
    batches = read_table(table, VOCABULARY.columns)
    return [row for batch in batches for row in VOCABULARY.encode(batch).tolist()]


def advised(path, **given):
    """Return the given settings, with those that their failure names."""
    with pytest.raises(UserError) as failure:
        ids_of(path, **given)
    found = re.findall(r"--[a-z-]+ ('[^']*'|\S+) \(data\.csv\.(\w+)\)", str(failure.value))
    assert found, failure.value
    for text, key in found:
        (value,) = shlex.split(text)
        if key in ("date_format", "null_values"):
            assert value not in given.get(key, ())
            value = [*given.get(key, ()), value]
        given[key] = value
    return given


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
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le"]),
    title=st.sampled_from(["", "Customers\r\n", "Customers\r\nin May\r\n\r\n"]),
    units=st.sampled_from([[], [["-", "EUR", "-", "UTC"]], [["", "€", "", ""]]]),
    escapes=st.booleans(),
)
def test_following_one_message_gives_the_clean_result(
    tmp_path_factory, separator, marks, dates, missing, encoding, title, units, escapes
):
    header, *rows = cells(marks, dates, missing)
    form = {"escapechar": "\\", "doublequote": False, "quoting": csv.QUOTE_ALL} if escapes else {}
    text = title + text_of([header, *units, *rows], delimiter=separator, **form)
    (path := tmp_path_factory.mktemp("advice") / "a.csv").write_bytes(text.encode(encoding))
    try:
        found = ids_of(path)
    except UserError:
        found = ids_of(path, **advised(path))
    assert found == CLEAN


def test_a_sheet_gets_advice_too(tmp_path):
    header, *rows = cells(",", DATES[1], "NA")
    write_workbook(path := tmp_path / "a.xlsx", a=[["Customers"], [], header, ["", "EUR"], *rows])
    given = advised(path)
    assert "separator" not in given
    assert ids_of(path, **given) == CLEAN


def test_a_wrong_date_format_is_never_suggested_again(tmp_path):
    (path := tmp_path / "a.csv").write_text(text_of(cells(dates=DATES[2])))
    given = advised(path, date_format=["%d/%m/%Y", "%d/%m/%Y %H:%M:%S"])
    assert given["date_format"][2:] == ["%m/%d/%Y", "%m/%d/%Y %H:%M:%S"]
    assert ids_of(path, **given) == CLEAN


def test_a_year_of_two_digits_is_not_the_first_centurys(tmp_path):
    (path := tmp_path / "a.csv").write_text(text_of(cells(dates=("{0:%d/%m/%y}", DATES[0][1]))))
    assert ids_of(path, **advised(path, date_format=["%d/%m/%Y"])) == CLEAN


@pytest.mark.parametrize(
    ("column", "readings"),
    [
        ("01/02/2026\n03/04/2026", "either --date-format %d/%m/%Y .* or --date-format %m/%d/%Y"),
        ('"1,234"\n"5,678"', "either --decimal , .* or --thousands ,"),
    ],
)
def test_both_readings_of_an_ambiguous_column_are_named(tmp_path, column, readings):
    (tmp_path / "a.csv").write_text(f"x\n{column}\n")
    with pytest.raises(UserError, match=readings):
        scan([str(tmp_path / "a.csv")], workdir=str(tmp_path)).refuse_doubt("x")


def test_dates_that_fit_two_given_formats_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("x\n01/02/2026\n")
    dialect = Dialect(date_format=["%d/%m/%Y", "%m/%d/%Y"])
    with pytest.raises(UserError, match="fit more than one of the given formats"):
        scan([str(tmp_path / "a.csv")], dialect, str(tmp_path)).refuse_doubt("x")


def test_a_number_that_happens_to_fit_a_date_format_stays_one(tmp_path):
    (tmp_path / "a.csv").write_text("day,spend\n20260131,20260131\n20260201,17\n")
    table = scan([str(tmp_path / "a.csv")], Dialect(date_format="%Y%m%d"), str(tmp_path))
    (batch,) = read_table(table, ["day", "spend"])
    assert [batch[name][0].as_py() for name in ("day", "spend")] == ["2026-01-31", "20260131"]


@pytest.mark.parametrize(
    ("old", "new", "setting"),
    [(",,", ",NA,", "null_values"), ("é", "é", "encoding"), ("équipe,", '"x,', "quote")],
)
def test_a_fault_beyond_the_first_lines_gets_its_setting(tmp_path, monkeypatch, old, new, setting):
    monkeypatch.setattr(diagnosis, "HEAD_CHARACTERS", 2000)
    header, *rows = (row for row in cells() if row[0] in ("plan", "équipe", 'say "hi"'))
    plain = text_of([header, *rows * 30]).replace('"say ""hi"""', "b")
    head, tail = plain[:40_000], plain[40_000:].replace(old, new, 1)
    (path := tmp_path / "a.csv").write_bytes(
        head.replace("é", "e").encode()
        + tail.encode("cp1252" if setting == "encoding" else "utf-8")
    )
    assert len(ids_of(path, **(given := advised(path)))) == 1200
    assert list(given) == [setting]


def test_literal_quotes_that_swallow_rows_get_a_warning(tmp_path, caplog):
    (path := tmp_path / "a.tsv").write_text('x\tnote\n1\t"good, but\n2\tfine\n3\t24"\n')
    assert scan([str(path)], workdir=str(tmp_path)).rows == 1
    assert "--quote none" in caplog.text
    assert scan([str(path)], Dialect(quote="none"), str(tmp_path)).rows == 3


def test_a_cell_of_several_lines_gets_none(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text('x,note,y\n1,"Main St, 5\nBerlin",2\n')
    assert scan([str(path)], workdir=str(tmp_path)).rows == 1
    assert not caplog.text


@pytest.mark.parametrize("text", ["a,b\n1,2\n,\n3,4\n", 'a\n1\n""\n3\n', "a\n1\n\n3\n"])
def test_a_row_of_empty_cells_is_named_whenever_the_file_is_read(tmp_path, caplog, text):
    (path := tmp_path / "a.csv").write_text(text)
    assert [scan([str(path)], workdir=str(tmp_path)).rows for _ in range(2)] == [2, 2]
    assert caplog.text.count("first at line 3") == 2
