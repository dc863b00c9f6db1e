"""A table as every stage sees it: its shards, their row groups, and one schema."""

import logging
import math
import posixpath
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Self

import numpy as np
import pyarrow as pa

from tabtransformer.data.arrays import as_array, plain_type
from tabtransformer.data.cells import InferredType
from tabtransformer.data.dialect import Dialect, setting
from tabtransformer.data.names import lacking, match
from tabtransformer.data.readers.base import File, Reader
from tabtransformer.data.values import ValueType, as_numbers, as_series
from tabtransformer.errors import UserError
from tabtransformer.storage import formats

log = logging.getLogger(__name__)

OPENING_ROWS = 20_000  # opening a row group, on S3 above all, costs about as much as so many
SAMPLE_ROWS = 400_000
# Parquet is decoded from a row group's start, so a sample costs all the row groups that it touches.
SAMPLE_CELLS, LEAST_SAMPLE_GROUPS, MOST_SAMPLE_GROUPS = 1_000_000_000, 32, 512


@dataclass(frozen=True)
class Shard:
    """One of a table's files."""

    file: File
    reader: Reader
    parquet_uri: str  # where its rows are read from: the file itself, or a copy


@dataclass(frozen=True)
class Piece:
    """Rows `start` to `stop` of one row group of one shard, or some of them."""

    shard: Shard
    row_group: int
    start: int
    stop: int
    picked: np.ndarray | None = field(default=None, compare=False)  # rising, in the row group

    @property
    def rows(self) -> int:
        return self.stop - self.start if self.picked is None else len(self.picked)

    @property
    def effort(self) -> int:
        """What reading it costs, in rows."""
        return max(self.stop, OPENING_ROWS)

    def only(self, picked: np.ndarray) -> Self:
        """Return these rows of the row group, of which there is at least one."""
        start, stop = int(picked[0]), int(picked[-1]) + 1
        is_run = stop - start == len(picked)
        return replace(self, start=start, stop=stop, picked=None if is_run else picked)


@dataclass(frozen=True)
class Column:
    value_types: dict[ValueType, str]  # each that it comes in, with a file that has it so
    shard_count: int  # of those that hold it
    arrow_types: tuple[pa.DataType, ...] = ()
    inferred: InferredType = field(default=InferredType(None))  # from text files and folders' names
    is_category: bool = False  # declared so, as by pandas' astype("category")
    zero_padded: bool = False  # whole numbers, as in folders named month=06
    first_gap: str | None = None  # a file that lacks it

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
    try:
        return as_array(values).cast(field.type)
    except pa.ArrowException as error:
        raise UserError(f"The column {field.name!r} cannot be kept: {error}.") from error


@dataclass(frozen=True)
class Table:
    source: str
    shards: list[Shard]  # those with rows
    row_groups: list[Piece]
    columns: dict[str, Column]  # by name, so that the order of columns in the files is irrelevant
    rows: int
    dialect: Dialect = field(default_factory=Dialect)

    @property
    def files(self) -> list[File]:
        return [shard.file for shard in self.shards]

    @property
    def flat_columns(self) -> list[str]:
        """All that hold no nested or binary values."""
        return [n for n, own in self.columns.items() if ValueType.NESTED not in own.value_types]

    def file_of(self, row: int) -> File:
        ends = list(accumulate(piece.rows for piece in self.row_groups))
        return self.row_groups[bisect_right(ends, row)].shard.file

    @property
    def snapshots(self) -> str:
        """Which states of Delta or Iceberg tables its files are; empty for other files."""
        return ", ".join(dict.fromkeys(filter(None, (file.snapshot for file in self.files))))

    def _first_of_each_format(self) -> list[Shard]:
        firsts: dict[type[Reader], Shard] = {}
        for shard in self.shards:
            firsts.setdefault(type(shard.reader), shard)
        return list(firsts.values())

    @property
    def fingerprint(self) -> str:
        """Changes when a shard or how it is read does, but not when the whole folder moves."""
        files = [(posixpath.basename(f.uri), f.partition, f.size, f.mtime_ns) for f in self.files]
        settings = (shard.reader.settings() for shard in self._first_of_each_format())
        return formats.digest(files, *(each for each in settings if each is not None))

    def require(self, names: Iterable[str], wanted_as: str) -> dict[str, str]:
        """Return each name as this table spells it, or refuse."""
        names = list(names)
        found = match(names, self.columns)
        if absent := [name for name in names if name not in found]:
            others = self.columns.keys() - found.values()
            advice = self.explain()
            if not advice and self.dialect.header is False and not self.dialect.columns:
                advice = (
                    f" With no header, its columns are 'column_1' to 'column_{len(self.columns)}'. "
                    f"{setting('columns', 'NAME,NAME,...')} names them."
                )
            raise UserError(lacking(self.source, absent, others, wanted_as) + advice)
        return found

    def explain(self, name: str | None = None) -> str:
        """Return, after a failure, the settings that may mend it. `name` is the column at fault."""
        if name is None:
            shards = self._first_of_each_format()
            return "".join(shard.reader.explain(shard.file, {}) for shard in shards)
        uri = self.columns[name].value_types.get(ValueType.TEXT)
        examples = {
            each: column.inferred.examples
            for each, column in self.columns.items()
            if each == name or column.inferred.doubt
        }
        shards = [shard for shard in self.shards if shard.file.uri == uri]
        return "".join(shard.reader.explain(shard.file, examples) for shard in shards)

    def refuse_doubt(self, name: str, otherwise: str = "") -> None:
        """Refuse a column whose text would be numbers or times under other settings."""
        if doubt := self.columns[name].inferred.doubt:
            cause = f"In {self.source}, the column {name!r} holds {doubt}."
            raise UserError(cause + self.explain(name) + otherwise)

    def refuse_non_numbers(self, name: str) -> None:
        """Refuse a column that is known to hold text which is no number and no time."""
        self.refuse_doubt(name)
        try:
            as_numbers(as_series(self.columns[name].inferred.examples), name)
        except UserError as error:
            raise UserError(f"{self.source}: {error}{self.explain(name)}") from None

    def warn_of_gaps(self, names: Iterable[str]) -> None:
        """Name those of these columns that some shards lack."""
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
            if count:  # one row from each of so many equal stretches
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


def _rounded(amounts: np.ndarray, offset: float) -> np.ndarray:
    """Round each up or down, keeping the sum. With a random `offset` below 1, each is unbiased."""
    return np.diff(np.floor(amounts.cumsum() + offset).astype(int), prepend=0)
