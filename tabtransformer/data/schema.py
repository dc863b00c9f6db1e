"""A table as every stage sees it: its shards, their row groups, and one schema."""

import logging
import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.data.arrays import as_array, plain_type
from tabtransformer.data.cells import InferredType, are_quantities
from tabtransformer.data.dialect import NAME_THE_COLUMNS, Dialect
from tabtransformer.data.names import lacking, match
from tabtransformer.data.notation import Notation
from tabtransformer.data.readers.base import File, Reader
from tabtransformer.data.values import (
    ValueType,
    as_numbers,
    as_series,
    lists_as_text,
    value_type_of,
)
from tabtransformer.errors import UserError, listing, setting
from tabtransformer.storage import formats

log = logging.getLogger(__name__)

OPENING_ROWS = 20_000  # opening a row group, on S3 above all, costs about as much as so many
SAMPLE_ROWS = 400_000
# Parquet is decoded from a row group's start, so a sample costs all the row groups that it touches.
SAMPLE_CELLS, LEAST_SAMPLE_GROUPS, MOST_SAMPLE_GROUPS = 1_000_000_000, 32, 512


@dataclass(frozen=True)
class Shard:
    """One of a table's files, with the parquet file that holds its rows."""

    file: File
    reader: Reader
    parquet_uri: str  # where its rows are read from: the file itself, or a copy
    notations: Mapping[str, Notation] = field(default_factory=dict)  # of columns to respell
    lines_above: int = 0  # its first row, in a text file or a sheet

    @property
    def fingerprint(self) -> tuple[Any, ...]:
        """A value that changes when its rows do, but not when its folder moves."""
        return self.file.fingerprint


@dataclass(frozen=True)
class Added:
    """Columns that were computed for a table's rows. Each numbered file holds so many of them."""

    folder: str
    names: frozenset[str]
    file_rows: int

    def uri(self, number: int) -> str:
        return f"{self.folder}/{number:06}.parquet"


@dataclass(frozen=True)
class Piece:
    """Rows `start` to `stop` of one row group of one shard, or some of them."""

    shard: Shard
    row_group: int
    start: int
    stop: int
    picked: np.ndarray | None = field(default=None, compare=False)  # rising, in the row group
    added: Added | None = None
    rows_before: int = 0  # its row group, among the `added` ones

    @property
    def rows(self) -> int:
        return self.stop - self.start if self.picked is None else len(self.picked)

    @property
    def effort(self) -> int:
        """The cost of reading it, counted in rows."""
        return max(self.stop, OPENING_ROWS)

    def only(self, picked: np.ndarray) -> Self:
        """Return these rows of the row group, of which there is at least one."""
        start, stop = int(picked[0]), int(picked[-1]) + 1
        is_run = stop - start == len(picked)
        return replace(self, start=start, stop=stop, picked=None if is_run else picked)


@dataclass(frozen=True)
class Column:
    """One column across all shards: its types, declared or inferred, and any gap or fault."""

    value_types: dict[ValueType, str]  # each that it comes in, with a file that has it so
    shard_count: int  # of those that hold it
    arrow_types: tuple[pa.DataType, ...] = ()
    inferred: InferredType = field(default=InferredType(None))  # from text files and folders' names
    is_category: bool = False  # declared so, as by pandas' astype("category")
    zero_padded: bool = False  # whole numbers, as in folders named month=06
    first_gap: str | None = None  # a file that lacks it
    is_field: bool = False  # of a struct
    fault: str | None = None  # the message for whoever uses it, if its cells cannot be trusted

    @property
    def is_inferred(self) -> bool:
        return self.inferred.value_type is not None


def common_type(name: str, column: Column) -> pa.DataType:
    """Return the type that holds a column of every shard: the widest, or else text."""
    if ValueType.NESTED in column.value_types and len(column.arrow_types) > 1:
        raise UserError(f"The column {name!r} has several types, so it cannot be kept.")
    plain = map(plain_type, column.arrow_types)
    types = [each.value_type if pa.types.is_dictionary(each) else each for each in plain]
    with suppress(pa.ArrowException):
        schemas = [pa.schema([(name, each)]) for each in sorted(types, key=str)]
        widest = pa.unify_schemas(schemas, promote_options="permissive")[0].type
        if not (pa.types.is_floating(widest) and any(map(pa.types.is_integer, types))):
            return pa.string() if pa.types.is_null(widest) else widest
    return pa.string()  # a float would round a long id


def converted(values: pa.Array, field: pa.Field) -> pa.Array:
    if values.null_count == len(values):
        return pa.nulls(len(values), field.type)
    if value_type_of(values.type) is ValueType.LIST and field.type == pa.string():
        values = lists_as_text(as_series(values))
    try:
        return as_array(values).cast(field.type)
    except pa.ArrowException as error:
        raise UserError(f"The column {field.name!r} cannot be kept: {error}.") from error


@dataclass(frozen=True)
class Table:
    """A source's shards and their common schema. It holds no rows."""

    source: str
    shards: list[Shard]  # those with rows
    row_groups: list[Piece]
    columns: dict[str, Column]  # by name, so that the order of columns in the files is irrelevant
    rows: int
    dialect: Dialect = field(default_factory=Dialect)  # as given, and as found in the first shard
    structs: dict[str, Column] = field(default_factory=dict)  # whose fields are among `columns`
    added: str | None = None  # a digest of the columns that its shards do not hold
    order: tuple[str, ...] = ()  # its shards' own columns and whole structs, as they have them

    def adding(self, added: Added, schema: pa.Schema, digest: str) -> Self:
        """Return it with more columns, which replace any of their names."""
        columns = dict(self.columns)
        for own in schema:
            held = {value_type_of(own.type) or ValueType.TEXT: self.source}
            columns[own.name] = Column(held, len(self.shards), (own.type,))
        starts = accumulate((piece.rows for piece in self.row_groups), initial=0)
        pieces = [
            replace(piece, added=added, rows_before=start - piece.start)
            for piece, start in zip(self.row_groups, starts, strict=False)
        ]
        return replace(self, row_groups=pieces, columns=dict(sorted(columns.items())), added=digest)

    @property
    def files(self) -> list[File]:
        return [shard.file for shard in self.shards]

    @property
    def flat_columns(self) -> list[str]:
        """The names of the columns that hold plain values, or lists of them."""
        return [n for n, own in self.columns.items() if ValueType.NESTED not in own.value_types]

    @property
    def given_null_values(self) -> tuple[str, ...]:
        """What the user has said to mean missing."""
        return self.dialect.null_values

    def describe_reading(self) -> str:
        """Say how its first text file or sheet was read; empty if there is nothing to say."""
        shard = next((each for each in self.shards if each.lines_above or each.notations), None)
        if shard is None:
            return ""
        found, notations = self.dialect, shard.notations.values()
        orders = {each.day_first for each in notations if not each.date_formats}
        markers = sorted({marker for each in notations for marker in each.markers})
        phrases = {
            f"the sheet {found.sheet!r}": found.sheet,
            f"{found.separator!r} between cells": found.separator not in (None, ","),
            f"{found.skip_rows} line(s) skipped above the table": found.skip_rows,
            f"{found.skip_after_header} row(s) skipped below the header": found.skip_after_header,
            "decimal commas": found.decimal_mark == ",",
            "the day first in dates": True in orders,
            "the month first in dates": False in orders,
            f"{listing(markers)} as missing": markers,
        }
        told = ", ".join(phrase for phrase, holds in phrases.items() if holds)
        return f"Read {shard.file.uri} with {told}." if told else ""

    def has_several_notations(self, name: str) -> bool:
        """Say whether its files differ in a column's decimal mark, or in the order of its dates."""
        own = {shard.notations[name] for shard in self.shards if name in shard.notations}
        marks, orders = {each.decimal for each in own}, {each.day_first for each in own}
        return len(marks - {None}) > 1 or len(orders - {None}) > 1

    def file_of(self, row: int) -> File:
        ends = list(accumulate(piece.rows for piece in self.row_groups))
        return self.row_groups[bisect_right(ends, row)].shard.file

    def describe_row(self, row: int) -> str:
        """Name a row as its user counts it: within its file, and with any header."""
        file = self.file_of(row)
        for piece in self.row_groups:
            if piece.shard.file == file:
                break
            row -= piece.rows
        is_plain = file.uri in self.source or "/_copies/" in file.uri  # which users do not know
        name = self.source if len(self.shards) == 1 and is_plain else file.uri
        return f"row {row + 1 + piece.shard.lines_above} of {name}"

    @property
    def snapshots(self) -> str:
        """The Delta or Iceberg versions that it was read from; empty for plain files."""
        return ", ".join(dict.fromkeys(filter(None, (file.snapshot for file in self.files))))

    @property
    def fingerprint(self) -> str:
        """A digest that changes with any shard or reader setting, but not when the folder moves."""
        readers = {type(shard.reader): shard.reader for shard in self.shards}.values()
        settings = [each for reader in readers if (each := reader.settings()) is not None]
        added = [self.added] if self.added else []
        return formats.digest([shard.fingerprint for shard in self.shards], *settings, *added)

    def require(self, names: Iterable[str], wanted_as: str) -> dict[str, str]:
        """Return each name as this table spells it, or refuse."""
        names = list(names)
        found = match(names, self.columns)
        if absent := [name for name in names if name not in found]:
            others = self.columns.keys() - found.values()
            advice = self.header_advice
            if self.dialect.header is False and not self.dialect.columns:
                advice = (
                    f" With no header, its columns are 'column_1' to 'column_{len(self.columns)}'. "
                    f"{setting('columns', 'NAME,NAME,...')} names them."
                )
            raise UserError(lacking(self.source, absent, others, wanted_as) + advice)
        for fault in filter(None, (self.columns[name].fault for name in found.values())):
            raise UserError(fault)
        return found

    @property
    def header_advice(self) -> str:
        """A sentence for an error, if the names of its columns look like a row of data."""
        has_header = any(shard.lines_above for shard in self.shards)
        is_data = has_header and are_quantities(pl.Series(list(self.columns))).any()
        return NAME_THE_COLUMNS if is_data else ""

    def refuse_doubt(self, name: str, otherwise: str = "") -> None:
        """Refuse a column whose text may be numbers or times, but has no single reading."""
        self.require([name], "")
        if doubt := self.columns[name].inferred.doubt:
            cause = f"In {self.source}, the column {name!r} holds {doubt}."
            raise UserError(cause + self.columns[name].inferred.advice + otherwise)

    def refuse_non_numbers(self, name: str) -> None:
        """Refuse a column that is known to hold text which is no number and no time."""
        self.refuse_doubt(name)
        try:
            as_numbers(as_series(self.columns[name].inferred.examples), name)
        except UserError as error:
            advice = f" If it is a unit below the header, give {setting('skip_after_header', 1)}."
            has_header = any(shard.lines_above for shard in self.shards)
            raise UserError(f"{self.source}: {error}{advice * has_header}") from None

    def warn_of_gaps(self, names: Iterable[str]) -> None:
        """Warn of each of these columns that some shards lack."""
        for name in match(list(names), self.columns).values():
            column = self.columns[name]
            if column.first_gap:
                log.warning(
                    "%d of %d shards lack the column %r, the first being %s. It counts as missing "
                    "in their rows.",
                    len(self.shards) - column.shard_count,
                    len(self.shards),
                    name,
                    column.first_gap,
                    extra={"once": True},
                )

    def sample(self, rows: int = SAMPLE_ROWS, seed: int = 0) -> list[Piece]:
        """Return about so many rows from all over the table; all of a small one.

        Every row has the same chance. They come from every row group or, if that would take long to
        read, from a random choice that is spread over the table.
        """
        if self.rows <= rows:
            return self.row_groups
        random = np.random.RandomState(seed)
        sizes = np.array([group.rows for group in self.row_groups])
        chances = np.ones(len(sizes))
        affordable = SAMPLE_CELLS / (sizes.mean() * len(self.columns))
        if (most := np.clip(affordable, LEAST_SAMPLE_GROUPS, MOST_SAMPLE_GROUPS)) < len(sizes):
            chances = np.clip(most * sizes / self.rows, rows / self.rows, 1)
        # Neighbours change places, or every n-th row group might be the same hour of each day.
        order = np.argsort(chances.cumsum() + 2 * random.rand(len(sizes)))
        weights = np.zeros(len(sizes))
        weights[order] = _rounded(chances[order], random.rand()) * (sizes / chances)[order]
        counts = _rounded(rows * weights / weights.sum(), random.rand()).clip(max=sizes).tolist()
        pieces = []
        for group, count in zip(self.row_groups, counts, strict=True):
            if count:  # one row from each of so many equal parts
                edges = np.arange(count + 1) * group.rows // count
                pieces.append(group.only(random.randint(edges[:-1], edges[1:])))
        return pieces

    def tasks(self, rows: int) -> list[list[Piece]]:
        """Cut large row groups, and join small ones, into tasks of about so many rows."""
        tasks: list[list[Piece]] = []
        room = 0
        for group in self.row_groups:
            size = math.ceil(group.rows / math.ceil(group.rows / rows))
            for start in range(0, group.rows, size):
                piece = replace(group, start=start, stop=min(start + size, group.rows))
                if piece.rows > room:
                    tasks.append([])
                    room = rows
                tasks[-1].append(piece)
                room -= piece.rows
        return tasks

    def first_rows(self, rows: int) -> list[Piece]:
        pieces = []
        for piece in self.row_groups:
            if rows > 0:
                pieces.append(replace(piece, stop=min(piece.stop, rows)))
            rows -= piece.rows
        return pieces


def schema_of(columns: Mapping[str, pa.Array], source: str) -> Table:
    """Return a `Table` with the schema of columns in memory, and no shards."""
    described = {}
    for name in sorted(columns):
        arrow_type = columns[name].type
        value_types = {held: source} if (held := value_type_of(arrow_type)) else {}
        described[name] = Column(value_types, 1, is_category=pa.types.is_dictionary(arrow_type))
    return Table(source, [], [], described, rows=max(map(len, columns.values()), default=0))


def _rounded(amounts: np.ndarray, offset: float) -> np.ndarray:
    """Round each up or down, keeping the sum. With a random `offset` below 1, each is unbiased."""
    return np.diff(np.floor(amounts.cumsum() + offset).astype(int), prepend=0)
