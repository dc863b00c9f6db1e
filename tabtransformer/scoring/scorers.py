"""Scoring a table's files, a batch at a time."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
import torch

from tabtransformer.backbone.devices import check_gpu
from tabtransformer.backbone.runtime import map_on_cores
from tabtransformer.data import writing
from tabtransformer.data.dialect import Dialect
from tabtransformer.data.readers.base import File
from tabtransformer.data.reading import read_piece
from tabtransformer.data.schema import Piece, Table, common_type, converted
from tabtransformer.data.values import Columns, ValueType, as_series, as_written
from tabtransformer.errors import UserError, listing
from tabtransformer.features.sentences import computing_on
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.streaming import BatchCounts, DriftWatch

LEVEL, LONGEST_VALUE = 0.9, 200


@dataclass(frozen=True)
class Extras:
    interval: bool = False
    reasons: int = 0

    def columns(self, model: Model, batch: Columns | None, ids: np.ndarray) -> dict[str, pa.Array]:
        """With no rows there need be no batch."""
        columns: dict[str, pa.Array] = {}
        if self.interval:
            name = "probability" if model.target.classes else "prediction"
            low, high = model.interval_encoded(ids, LEVEL, batch or {}).T
            columns |= {f"{name}_low": pa.array(low), f"{name}_high": pa.array(high)}
        return columns | (self._reasons(model, batch, ids) if self.reasons else {})

    def _reasons(self, model: Model, batch: Columns | None, ids: np.ndarray) -> dict[str, pa.Array]:
        names, parts = model.vocabulary.columns, model.explain_encoded(ids)
        cells = pl.concat(_text(batch, name) for name in names).to_arrow()
        ranked, rows = np.argsort(-np.abs(parts), axis=1, kind="stable"), np.arange(len(ids))
        columns = {}
        for rank, places in enumerate(ranked.T[: self.reasons], start=1):
            columns[f"reason_{rank}"] = pa.array(names).take(places)
            columns[f"reason_{rank}_value"] = cells.take(places * len(ids) + rows).cast(pa.string())
            columns[f"reason_{rank}_effect"] = pa.array(parts[rows, places])
        return columns


def _text(batch: Columns | None, name: str) -> pl.Series:
    cells = as_series(as_written(batch, name) if batch else [])
    text = cells.dt.to_string("iso") if cells.dtype == pl.Duration else cells.cast(pl.String)
    return text.str.head(LONGEST_VALUE)


Sighting, Watch = BatchCounts, DriftWatch
BATCH_ROWS, BATCH_BYTES = 16_384, 32 << 20  # of output, at most
LEAST_ROWS = 256


@dataclass(frozen=True)
class Tally:
    """What the user is told of one batch."""

    rows: int
    seen: BatchCounts
    flagged: int = 0  # at a probability of a half
    expected: float = 0.0


Scored = tuple[pa.Table, Tally]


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
        writing.check_name(uri)
        names = list(dict.fromkeys(table.require(keep, "given to --keep").values()))
        kept = pa.schema((name, common_type(name, table.columns[name])) for name in names)
        nested = [name for name in names if ValueType.NESTED in table.columns[name].value_types]
        if nested and uri.lower().endswith(writing.TEXT_SUFFIXES):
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
        with writing.writing(uri, self.schema, dialect) as write:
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


def _refuse_earlier_outputs(table: Table, features: Sequence[str]) -> None:
    for name in writing.FIRST_SCORES & table.columns.keys() - {*features}:
        if table.columns[name].first_gap and (held := table.columns[name].value_types):
            raise UserError(
                f"{next(iter(held.values()))} looks like an earlier output: unlike other files of "
                f"{table.source}, it has the column {name!r}. Move it, or name them with a glob."
            )
