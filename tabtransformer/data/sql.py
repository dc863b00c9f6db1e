"""A query on a database as a source, through ADBC."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib import import_module
from textwrap import shorten
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.compute as pc

from tabtransformer.data.arrays import as_array
from tabtransformer.data.filters import outline
from tabtransformer.data.readers.base import File
from tabtransformer.data.sources import streamed
from tabtransformer.errors import UserError, listing
from tabtransformer.storage import formats

SQLITE = "sqlite:///"  # before a path
SCHEMES = ("postgresql://", "postgres://", SQLITE, "snowflake://", "bigquery://")
_PASSWORD = r"(?is):[^@]*@|(password|pwd|passcode|secret|token|_key\w*)\s*="
# What the driver makes of the dates and times `infinity` and `-infinity`.
_INFINITE = {"date": -2147472692, "timestamp": -9222425352054775809}


@dataclass(frozen=True)
class Query:
    """The rows that a query returns. Passwords come from the environment."""

    uri: str
    query: str

    def __post_init__(self) -> None:
        if re.search(_PASSWORD, unquote(self.uri.partition("://")[2] or self.uri)):
            raise UserError("The URI holds a password, and URIs end up in logs. Set PGPASSWORD.")
        if not self.uri.startswith(SCHEMES):
            raise UserError(f"A database's URI starts with one of {listing(SCHEMES)}.")

    @property
    def name(self) -> str:
        return f"{self.uri} ({shorten(self.query, 80, placeholder=' ...')})"

    def files(self, folder: str) -> list[File]:
        return streamed(self._tables(), f"{folder}/{formats.digest(self.uri, self.query)}")

    def _tables(self) -> Iterator[pa.Table]:
        driver = self.uri.replace("postgres:", "postgresql:").partition(":")[0]
        read = {"postgresql": _postgresql, "sqlite": _sqlite}.get(driver, _warehouse)
        try:
            dbapi = import_module(f"adbc_driver_{driver}.dbapi")
        except ImportError:
            package = f"adbc-driver-{driver}" if read is _warehouse else "'.[sql]'"
            raise UserError(f"To read {self.uri}, run: pip install {package}") from None
        # Drivers put the query in brackets, where a last semicolon or comment would break it.
        query = self.query[: len(outline(self.query).rstrip("; \t\r\n"))]
        try:
            yield from read(dbapi.connect, self.uri, query)
        except (dbapi.Error, pa.ArrowException, OSError, UserError) as error:
            cause = re.split(r"\n\s*Query was:", str(error))[0]
            raise UserError(f"Cannot read {self.name}: {' '.join(cause.split())}") from None


def _fetched(cursor: Any, query: str) -> Iterator[pa.Table]:
    """Yield an empty table and then the rows, in types that parquet has."""
    cursor.execute(query)
    batches = cursor.fetch_record_batch()
    _refuse_repeats(names := batches.schema.names)
    yield pa.table([_plain(pa.nulls(0, each.type), each) for each in batches.schema], names)
    for batch in batches:
        yield pa.table(list(map(_plain, batch.columns, batch.schema)), names)


def _refuse_repeats(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"more than one column is named {listing(repeated)}. Rename with AS.")


def _warehouse(connect: Any, uri: str, query: str) -> Iterator[pa.Table]:
    password = uri.startswith("snowflake") and os.environ.get("SNOWFLAKE_PASSWORD")
    options = {"uri": uri} | ({"password": password} if password else {})
    with connect(db_kwargs=options) as connection, connection.cursor() as cursor:
        yield from _fetched(cursor, query)


def _postgresql(connect: Any, uri: str, query: str) -> Iterator[pa.Table]:
    with connect(uri) as connection, connection.cursor() as cursor:
        cursor.executescript("set transaction read only")
        cursor.adbc_statement.set_options(**{"adbc.postgresql.batch_size_hint_bytes": 1 << 20})
        yield from _fetched(cursor, query)


def _plain(values: pa.Array, field: pa.Field) -> pa.Array:
    """Return a column as its user sees it in PostgreSQL."""
    about, values = field.metadata or {}, as_array(values)
    real = about.get(b"POSTGRESQL:type", b"").decode().removesuffix("tz")
    if about.get(b"ADBC:postgresql:typname") == b"numeric":  # which comes as text
        digits, scale = divmod(int(about.get(b"POSTGRESQL:typmod", -1)) - 4, 1 << 16)
        if 0 <= scale <= digits <= 38:
            values = pc.if_else(pc.equal(values, "nan"), None, values)
            return values.cast(pa.decimal128(digits, scale))
        if pc.any(pc.match_substring_regex(values, r"^-?\d{16,}$")).as_py():
            raise UserError(f"{field.name!r} would lose digits. Cast it to text or float8.")
        return values.cast(pa.float64())
    if real in _INFINITE:
        stored = values.view(pa.int32() if real == "date" else pa.int64())
        for step, end in enumerate((datetime(9999, 12, 31), datetime(1, 1, 1))):
            is_end = pc.equal(stored, _INFINITE[real] + step)
            values = pc.if_else(is_end, pa.scalar(end).cast(values.type), values)
    if real == "money":
        return pc.divide(values.cast(pa.float64(), safe=False), 100)
    return pc.utf8_rtrim(values, " ") if real == "bpchar" else values


_DAY = "date({0}) not null and date(substr({0}, 1, 10), '+0 days') is substr({0}, 1, 10)"
# A column gets the first type whose test all its cells pass: the test, how to read, an example.
_SQLITE_TYPES = {
    "int64": ("typeof({0}) = 'integer'", "{0}", "0"),
    "double": ("typeof({0}) in ('integer', 'real')", "cast({0} as real)", "0.0"),
    "date32": (_DAY + " and length({0}) = 10", "{0}", "''"),
    "timestamp[ms]": (_DAY, "strftime('%F %R:%f', {0}, '+0 days')", "''"),
    "string": ("typeof({0}) != 'blob'", "cast({0} as text)", "''"),
    "binary": ("1", "cast({0} as blob)", "x''"),
}


def _sqlite(connect: Any, uri: str, query: str) -> Iterator[pa.Table]:
    """A cell may have any type, and the driver goes by the first rows. So test all of them."""
    file = f"file:{quote(os.path.abspath(uri.removeprefix(SQLITE)))}?mode=ro"
    with connect(file) as connection, connection.cursor() as cursor:

        def all_pass(cell: str, test: str) -> bool:
            odd = f"select 1 from _rows where {cell} not null and not ({test.format(cell)}) limit 1"
            return not cursor.execute(odd).fetchall()

        cursor.execute(f"create temp table _rows as select * from ({query})")
        names = [each[1] for each in cursor.execute("pragma table_info(_rows)").fetchall()]
        stems = [re.sub(r":\d+$", "", name) for name in names]  # SQLite numbers repeated names
        _refuse_repeats([stem for stem in stems if stem in names])
        cells = ["""nullif("{}", '')""".format(name.replace('"', '""')) for name in names]
        types = [next(t for t, own in _SQLITE_TYPES.items() if all_pass(c, own[0])) for c in cells]
        first = ", ".join(f"{_SQLITE_TYPES[own][2]} as c{at}" for at, own in enumerate(types))
        rest = ", ".join(_SQLITE_TYPES[t][1].format(c) for t, c in zip(types, cells, strict=True))
        tables = _fetched(cursor, f"select {first} union all select {rest} from _rows")
        schema = pa.schema(zip(names, types, strict=True))
        for place, table in enumerate(tables):  # the row of examples only shows the driver types
            yield table.slice(int(place == 1)).rename_columns(names).cast(schema)
