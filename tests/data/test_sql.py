"""Queries as sources, on SQLite and on a real PostgreSQL."""

import os
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow.parquet as pq
import pytest

from infra.stack import postgresql
from tabtransformer.data import sources
from tabtransformer.data.scan import scan
from tabtransformer.data.sources import Files
from tabtransformer.data.sql import Query
from tabtransformer.errors import UserError


@pytest.fixture(scope="module")
def server():
    with postgresql.running() as database:
        yield database


@pytest.fixture
def postgres(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PGPASSWORD", server.password)
    return server


@pytest.fixture
def read(tmp_path):
    return lambda uri, query: scan(Files([Query(uri, query)]), str(tmp_path))


@pytest.fixture
def sqlite(tmp_path):
    """Replace the table t by these cells of its column x, and return the database's URI."""

    def fill(cells):
        with closing(sqlite3.connect(tmp_path / "a b?.db")) as connection, connection:
            connection.executescript("drop table if exists t; create table t (x)")
            connection.executemany("insert into t values (?)", [(cell,) for cell in cells])
        return f"sqlite:///{tmp_path}/a b?.db"

    return fill


def cells(table, name="x"):
    return [x for shard in table.shards for x in pq.read_table(shard.parquet_uri)[name].to_pylist()]


@pytest.mark.servers
def test_postgresqls_types_arrive_as_its_user_sees_them(postgres, read):
    uuid = "f49be796-7f1a-455d-8ac0-ece21eddf09f"
    expected = {
        "(select avg(n) from generate_series(1, 2) n)": 1.5,
        "12345678901234567890::numeric(20)": Decimal(12345678901234567890),
        "'NaN'::numeric(5, 2)": None,
        f"'{uuid}'::uuid": uuid,
        "12.34::money": 12.34,
        "'a'::char(3)": "a",
        "'infinity'::date": date(9999, 12, 31),
        "'-infinity'::timestamp": datetime(1, 1, 1),
        "'infinity'::timestamptz": datetime(9999, 12, 31, tzinfo=UTC),
        "'2026-01-31 10:00+01'::timestamptz": datetime(2026, 1, 31, 9, tzinfo=UTC),
        "'2 days 1 hour'::interval": timedelta(days=2, hours=1),
        "array['a', 'b']": ["a", "b"],
        "array[1.5]": ["1.5"],
        "'{}'::jsonb": "{}",
        "'a;--'": "a;--",
    }
    columns = ", ".join(f"{sql} as c{at}" for at, sql in enumerate(expected))
    table = read(postgres.uri, f"select {columns}; -- it's all\n/* ; */")
    assert {sql: cells(table, f"c{at}")[0] for at, sql in enumerate(expected)} == expected
    none = read(postgres.uri, f"select {columns} where false")
    assert none.rows == 0
    assert none.columns.keys() == table.columns.keys()


@pytest.mark.servers
@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select 1 as a, 2 as a", "more than one column is named 'a'"),
        ("select 12345678901234567890::numeric as id", "'id' would lose digits"),
        ("select * from nowhere", '"nowhere" does not exist'),
        ("select 1 / (300000 - n) from generate_series(1, 300000) n", "division by zero"),
        ("delete from kept returning *", "read-only"),
        ("commit; delete from kept returning *", "multiple commands"),
    ],
)
def test_a_bad_query_leaves_nothing_and_changes_nothing(
    postgres, read, tmp_path, monkeypatch, query, message
):
    monkeypatch.setattr(sources, "SHARD_BYTES", 1000)
    postgres.execute("create table if not exists kept as select 1 as x")
    with pytest.raises(UserError, match=message):
        read(postgres.uri, query)
    assert not list(tmp_path.rglob("*.parquet"))
    assert cells(read(postgres.uri, "select * from kept")) == [1]


@pytest.mark.servers
def test_a_wrong_password_is_not_shown(postgres, read, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    with pytest.raises(UserError, match="password authentication failed") as refusal:
        read(postgres.uri, "select 1")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([1] * 2000 + [2.5], [1.0] * 2000 + [2.5]),
        ([None] * 2000 + ["a"], None),
        ([0.123456789012, "a"], ["0.123456789012", "a"]),
        ([2**62 + 1, "", None], [2**62 + 1, None, None]),
        (["007", "12"], None),
        (["2026-01-31", None], [date(2026, 1, 31), None]),
        (
            ["2026-01-31", "2026-01-31T10:00:00.5+01:00"],
            [datetime(2026, 1, 31), datetime(2026, 1, 31, 9, 0, 0, 500_000)],
        ),
        (["2026-01-31", "2026-13-01"], None),
        (["2026-01-31", "2026-02-31"], None),
        ([b"\xff", "a"], [b"\xff", b"a"]),
        ([], None),
    ],
)
def test_all_of_sqlites_cells_decide_a_columns_type(sqlite, read, given, expected):
    table = read(sqlite(given), 'select x as "a ""b""" from t; -- all')
    assert cells(table, 'a "b"') == (given if expected is None else expected)


def test_sqlite_keeps_the_order_and_is_never_written(sqlite, read, tmp_path):
    uri = sqlite([2, 3, 1])
    assert cells(read(uri, "with u as (select * from t) select x from u order by -x")) == [3, 2, 1]
    for query in ("delete from t returning x", "select x, x from t"):
        with pytest.raises(UserError, match=r"syntax error|more than one column is named 'x'"):
            read(uri, query)
    assert cells(read(uri, "select * from t")) == [2, 3, 1]
    with pytest.raises(UserError, match="failed to open"):
        read(f"sqlite:///{tmp_path}/slip.db", "select 1")
    assert not (tmp_path / "slip.db").exists()


def test_the_fingerprint_changes_with_the_rows_but_not_their_order(
    sqlite, read, tmp_path, monkeypatch
):
    monkeypatch.setattr(sources, "SHARD_BYTES", 10_000)
    rows = [*range(5000), 7]
    first = read(sqlite(rows), "select * from t")
    assert len(first.shards) > 1
    assert cells(first) == rows
    again = read(sqlite(rows[::-1]), "select * from t")
    assert (again.fingerprint, cells(again)) == (first.fingerprint, rows)
    changed = [read(sqlite(own), "select * from t") for own in (rows[:-1], [*rows, 8, 8])]
    assert len({table.fingerprint for table in (first, *changed)}) == 3
    assert cells(first) == rows  # another command may still be reading it

    for note in tmp_path.rglob(sources.NOTE):
        os.utime(note, (1, 1))
    last = read(sqlite(rows), "select * from t")
    assert last.fingerprint == first.fingerprint
    assert len(list(tmp_path.rglob("*.parquet"))) == len(last.shards)
