"""`data.where`: the same rows from every format, and no look into partitions that it rules out."""

import sqlite3
from contextlib import closing
from datetime import date, timedelta

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tabtransformer.data.filters import Condition, scan_where
from tabtransformer.data.keys import find_named, names_of
from tabtransformer.data.reading import read_table
from tabtransformer.data.sources import Files
from tabtransformer.data.sql import Query
from tabtransformer.errors import UserError

_random = np.random.RandomState(0)
ROWS = pl.DataFrame(
    {
        "id": range(120),
        "country": _random.choice(["DE", "FR", "a and b", None], 120).tolist(),
        "month": _random.choice([6, 7, 11], 120),
        "total spend": _random.choice([0.1, 2.5, 10.25, None], 120).tolist(),
        "day": [date(2026, 1, 1) + timedelta(int(n)) for n in _random.randint(40, size=120)],
        "autopay": _random.rand(120) < 0.5,
    }
)
PLAIN = [
    "country = 'DE'",
    "country != 'a and b'",
    "Country is null",
    "month between 7 and 11",
    "month in (6, 11)",
    '"total spend" = 0.1',
    '"total spend" > 3 -- or not\n',
    "day >= '2026-01-20'",
    "day in ('2026-01-02', '2026-01-15', '2026-01-31')",
    "autopay",
    "cast(month as text) like '%1'",
    "case when month = 6 and autopay then 1 else 0 end = 1",
]
CONDITIONS = st.recursive(
    st.sampled_from(PLAIN),
    lambda inner: st.builds(
        str.format, st.sampled_from(["{} and {}", "{} OR {}", "not ({}) AND ({})"]), inner, inner
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    narrow = ROWS.with_columns(
        pl.col("total spend").cast(pl.Float32), pl.col("country").cast(pl.Categorical)
    )
    narrow.write_parquet(folder / "rows.parquet", row_group_size=25)
    ROWS.write_csv(folder / "rows.csv", separator=";", decimal_comma=True, date_format="%d.%m.%Y")
    ROWS.write_parquet(folder / "hive", partition_by=["country", "month"])
    for (month,), own in ROWS.partition_by("month", as_dict=True, include_key=False).items():
        (folder / f"texts/month={month:02}").mkdir(parents=True)
        own.write_csv(folder / f"texts/month={month:02}/rows.csv")
    with closing(sqlite3.connect(folder / "rows.db")) as connection:
        ROWS.to_pandas().astype({"day": str}).to_sql("t", connection, index=False)
    return folder


def ids(table):
    return sorted(int(x) for batch in read_table(table, ["id"]) for x in batch["id"].to_pylist())


def kept(source, where, folder):
    return scan_where(
        Files([source if isinstance(source, Query) else str(source)]), where, str(folder), ()
    )


@settings(max_examples=25)
@given(where=CONDITIONS)
def test_every_format_keeps_the_rows_that_sqlite_would(folder, where):
    with closing(sqlite3.connect(folder / "rows.db")) as connection:
        expected = [x for (x,) in connection.execute(f"select id from t where {where}")]
    for name in ("rows.parquet", "rows.csv", "hive", "texts"):
        if expected:
            assert ids(kept(folder / name, where, folder)) == expected, name
        else:
            with pytest.raises(UserError, match="keeps no row"):
                kept(folder / name, where, folder)


@pytest.mark.parametrize("where", [each for each in PLAIN if "autopay" not in each])
def test_a_query_is_filtered_too(folder, where):
    query = Query(f"sqlite:///{folder}/rows.db", "select * from t")
    assert ids(kept(query, where, folder)) == ids(kept(folder / "rows.parquet", where, folder))


def test_partitions_that_are_ruled_out_are_not_opened(tmp_path):
    for zone in ("01", "ab"):
        (tmp_path / f"t/zone={zone}").mkdir(parents=True)
    ROWS.write_parquet(tmp_path / "t/zone=01/rows.parquet")
    (tmp_path / "t/zone=ab/rows.parquet").write_text("broken")
    where = "zone = '01' and (zone = 'x' or id < 3)"
    assert ids(kept(tmp_path / "t", where, tmp_path)) == [0, 1, 2]


def test_other_rows_have_another_fingerprint_and_other_names(folder):
    conditions = None, "id < 50", "id >= 70", "id < 50"
    *tables, again = (kept(folder / "rows.csv", each, folder) for each in conditions)
    assert len({table.fingerprint for table in tables}) == 3
    assert again.fingerprint == tables[1].fingerprint
    names = pl.Series(names_of(tables[1], np.arange(5)))
    assert [find_named(table, names).max() for table in tables] == [-1, 4, -1]


def test_gaps_are_counted_among_the_shards_that_are_left(tmp_path, caplog):
    for at, rows in enumerate([ROWS[:40], ROWS[40:80], ROWS[80:].drop("day")]):
        rows.write_parquet(tmp_path / f"{at}.parquet")
    kept(tmp_path, "id >= 50", tmp_path).warn_of_gaps(["day"])
    assert "1 of 2 shards lack" in caplog.text


def test_long_ids_are_compared_exactly(tmp_path):
    pl.DataFrame({"id": [2**60, 2**60 + 1]}).write_csv(tmp_path / "a.csv")
    assert ids(kept(tmp_path / "a.csv", f"id = {2**60 + 1}", tmp_path)) == [2**60 + 1]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("contry = 'DE'", "lacks the column 'contry'.*Did you mean 'country'"),
        ('country = "DE"', "single quotes"),
        ("country = 'XX'", "keeps no row"),
        ("day >= 2026-01-02", "single quotes"),
        ("day > 20260102", "with a number"),
        ("2026 <= day", "with a number"),
        ("1 < id < 4", "range with AND"),
        ("month = '06'", "without quotes"),
        ("1 = 0", "keeps no row"),
        ("month = 6 nonsense", "cannot be used"),
        ("month = 6 and", "cannot be used"),
        ("month", "cannot be used"),
        ("id > avg(id)", "cannot be used"),
        ("day > now() - interval '1 day'", "clock"),
        ("day > CURRENT_DATE", "clock"),
        ("random() < 0.5", "chance"),
        ("id in (select max(id) from self)", "one condition"),
        ("true) limit (1", "one condition"),
    ],
)
@pytest.mark.parametrize("name", ["rows.parquet", "hive"])
def test_a_condition_that_cannot_hold_is_refused(folder, name, where, message):
    with pytest.raises(UserError, match=message):
        kept(folder / name, where, folder)


def test_words_in_quotes_are_only_text():
    assert len(Condition("a = 'now() and select' and \"or\" = 1").parts()) == 2


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "delta"])
def test_a_structs_field_may_be_named_and_other_types_survive_the_copy(tmp_path, name):
    rows = ROWS.with_columns(account=pl.struct(spend="id"), tags=pl.concat_list("country"))
    if name == "delta":
        rows.write_delta(tmp_path / name, delta_write_options={"partition_by": ["month"]})
    elif name == "a.jsonl":
        rows.write_ndjson(tmp_path / name)
    else:
        pq.write_table(rows.to_arrow(compat_level=pl.CompatLevel.newest()), tmp_path / name)
    table = kept(tmp_path / name, "account.spend < 30 and month = 7", tmp_path)
    expected = rows.filter(pl.col("id") < 30, month=7)
    assert ids(table) == expected["id"].to_list()
    with pytest.raises(UserError, match="'tags' holds no text"):
        kept(tmp_path / name, "tags = 'DE'", tmp_path)
    (batch,) = read_table(table, ["account.spend", "tags"])
    assert sorted(map(int, batch["account.spend"].to_pylist())) == ids(table)
