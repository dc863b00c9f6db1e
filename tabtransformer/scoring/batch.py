"""Scoring a table's files into one file, a batch at a time."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import torch

from tabtransformer.errors import UserError, listing
from tabtransformer.model.cores import map_on_cores
from tabtransformer.scoring import output
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.extras import Extras
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.watch import Sighting
from tabtransformer.table.arrays import as_array, plain_type
from tabtransformer.table.files.reading import read_piece
from tabtransformer.table.readers.base import File
from tabtransformer.table.readers.csv.dialect import Dialect
from tabtransformer.table.schema import Column, Piece, Table
from tabtransformer.table.text.sentences import computing_on
from tabtransformer.table.values import Columns, ValueType, as_written
from tabtransformer.training.gpu_probe import check_gpu

BATCH_ROWS, BATCH_BYTES = 16_384, 32 << 20  # of output, at most
LEAST_ROWS = 256


@dataclass(frozen=True)
class Tally:
    """What the user is told of one batch."""

    rows: int
    seen: Sighting
    flagged: int = 0  # at a probability of a half
    expected: float = 0.0


Scored = tuple[pa.Table, Tally]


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


@dataclass(frozen=True)
class Scoring:
    """What to compute for each row. It travels to Ray's tasks as it is."""

    scorer: Model | Backbone
    kept: pa.Schema  # the input's columns that come along
    scores: pa.Schema
    extras: Extras
    device: str = "cpu"

    @classmethod
    def plan(
        cls, scorer: Model | Backbone, table: Table, keep: Sequence[str], uri: str, extras: Extras
    ) -> Self:
        """Make every check that needs no rows."""
        _refuse_earlier_outputs(table, scorer.vocabulary.columns)
        scorer.vocabulary.check(table)
        output.check_name(uri)
        names = list(dict.fromkeys(table.require(keep, "given to --keep").values()))
        kept = pa.schema((name, common_type(name, table.columns[name])) for name in names)
        nested = [name for name in names if ValueType.NESTED in table.columns[name].value_types]
        if nested and uri.lower().endswith(output.TEXT_SUFFIXES):
            raise UserError(f"CSV cannot hold the values of {listing(nested)}. Write parquet.")
        no_rows = np.zeros((0, len(scorer.vocabulary.names)), np.int32)
        scores = _with_extras(scorer.output_table(no_rows), scorer, extras, None, no_rows).schema
        if both := [name for name in names if name in scores.names]:
            raise UserError(f"The output has its own {listing(both)}, so that cannot be kept.")
        return cls(scorer, kept, scores, extras)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*self.kept, *self.scores])

    @property
    def row_bytes(self) -> int:
        """About how large a row's scores are."""
        return 4 * (self.scorer.width if isinstance(self.scorer, Backbone) else len(self.scores))

    @property
    def batch_rows(self) -> int:
        return max(1, min(BATCH_ROWS, BATCH_BYTES // self.row_bytes))

    @cached_property
    def _on_device(self) -> Model | Backbone:
        """Intervals and explanations stay on the CPU."""
        if self.device == "cpu":
            return self.scorer
        check_gpu(device := torch.device(self.device))
        moved = copy.deepcopy(self.scorer)
        (moved.network if isinstance(moved, Model) else moved.encoders).to(device)
        return moved

    def score(self, pieces: Sequence[Piece]) -> Iterator[Scored]:
        vocabulary, rows = self.scorer.vocabulary, sum(piece.rows for piece in pieces)
        size = min(self.batch_rows, max(math.ceil(rows / torch.get_num_threads()), LEAST_ROWS))
        names = list(dict.fromkeys([*vocabulary.columns, *self.kept.names]))
        batches = ((p.shard.file, batch) for p in pieces for batch in read_piece(p, names, size))
        is_serial = self.device != "cpu" or vocabulary.attachments  # a sentence model has threads
        return map(self._score, batches) if is_serial else map_on_cores(self._score, batches)

    def _score(self, read: tuple[File, Columns]) -> Scored:
        (file, batch), vocabulary = read, self.scorer.vocabulary
        scorer = self._on_device  # first, since that checks the GPU
        with computing_on(self.device):
            ids = vocabulary.encode(batch)
        kept = [converted(as_written(batch, field.name), field) for field in self.kept]
        scores = _with_extras(scorer.output_table(ids), self.scorer, self.extras, batch, ids)
        tally = Tally(len(ids), Sighting.of(vocabulary, file, batch, ids))
        if "probability" in self.scores.names:
            chances = scores["probability"].to_numpy()
            tally = replace(tally, flagged=(chances > 0.5).sum(), expected=chances.sum())
        return pa.table([*kept, *scores.columns], schema=self.schema), tally

    def write(self, scored: Iterable[Scored], uri: str, dialect: Dialect) -> Iterator[Tally]:
        """The file appears once the last tally has been taken."""
        with output.writing(uri, self.schema, dialect) as write:
            for rows, tally in scored:
                write(rows)
                yield tally


def _with_extras(
    table: pa.Table,
    scorer: Model | Backbone,
    extras: Extras,
    batch: Columns | None,
    ids: np.ndarray,
) -> pa.Table:
    if isinstance(scorer, Model):
        for name, values in extras.columns(scorer, batch, ids).items():
            table = table.append_column(name, values)
    return table


def converted(values: pa.Array, field: pa.Field) -> pa.Array:
    if values.null_count == len(values):
        return pa.nulls(len(values), field.type)
    try:
        return as_array(values).cast(field.type)
    except pa.ArrowException as error:
        raise UserError(f"The column {field.name!r} cannot be kept: {error}.") from error


def _refuse_earlier_outputs(table: Table, features: Sequence[str]) -> None:
    for name in output.FIRST_SCORES & table.columns.keys() - {*features}:
        if table.columns[name].first_gap and (held := table.columns[name].value_types):
            raise UserError(
                f"{next(iter(held.values()))} looks like an earlier output: unlike other files of "
                f"{table.source}, it has the column {name!r}. Move it, or name them with a glob."
            )
