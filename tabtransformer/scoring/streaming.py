"""Running a scorer over a table batch by batch, and watching the rows for drift."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch

from tabtransformer.backbone.devices import check_gpu
from tabtransformer.backbone.runtime import map_on_cores
from tabtransformer.data import writing
from tabtransformer.data.arrays import with_fields
from tabtransformer.data.names import match
from tabtransformer.data.schema import Column, File, Piece, Table, common_type, converted
from tabtransformer.data.values import Columns, ValueType, as_written
from tabtransformer.errors import UserError, listing, setting
from tabtransformer.features.counting import tagged_in
from tabtransformer.features.drift import FileDrift, Unseen, count_ids, far_cells, indented
from tabtransformer.features.encoding import batch_ids, read_batches
from tabtransformer.features.sentences import computing_on
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.scorers import Scorer

if TYPE_CHECKING:
    from tabtransformer.scoring.backbone import Backbone

BATCH_ROWS, BATCH_BYTES = 16_384, 32 << 20  # of output, at most
LEAST_ROWS = 256  # of a batch, where a few rows are shared out among the cores


class BatchSummary(NamedTuple):
    """What the command learns of one scored batch, besides its output."""

    rows: int
    counts: "BatchCounts"
    sums: dict[str, float]  # see `Scorer.sums`


ScoredBatch = tuple[pa.Table, BatchSummary]


class Place(NamedTuple):
    """Where a row lies."""

    file: File
    in_table: int  # from 0
    in_file: int  # from 1, with any header and the lines above it

    def after(self, rows: int) -> "Place":
        return Place(self.file, self.in_table + rows, self.in_file + rows)


@dataclass(frozen=True)
class Scoring:
    """A scorer, with the columns of its output for one table. It is sent to Ray's tasks.

    Its output has a row for each row. A subclass with an `_output` of its own may have any.
    """

    scorer: Scorer
    kept: pa.Schema  # the input's columns that are copied to the output
    scores: pa.Schema
    read_as: dict[str, str]  # the table's names for the features, each with the vocabulary's
    starts: dict[tuple[str, int], tuple[int, int]]  # by file and row group, its first row's numbers

    @classmethod
    def plan(cls, scorer: Scorer, table: Table, keep: Sequence[str], uri: str) -> Self:
        """Settle the output's columns, and make every check that needs no rows."""
        common, is_text = cls._settled(scorer, table), writing.is_text(uri)
        kept, scores = kept_schema(table, keep, is_text), scorer.schema()
        if both := [name for name in kept.names if name in scores.names]:
            raise UserError(f"The output has its own {listing(both)}, so that cannot be kept.")
        return cls(scorer, kept, scores, **common)

    @staticmethod
    def _settled(scorer: Scorer, table: Table) -> dict[str, Any]:
        """Check the table's features, and return the fields that depend on nothing else."""
        features = scorer.source.vocabulary.columns
        _refuse_earlier_outputs(table, features)
        scorer.source.vocabulary.check(table)
        starts, in_table, in_files = {}, 0, Counter[str]()
        for group in table.row_groups:
            uri = group.shard.file.uri
            starts[uri, group.row_group] = in_table, in_files[uri] + group.shard.lines_above + 1
            in_table, in_files[uri] = in_table + group.rows, in_files[uri] + group.rows
        read_as = {own: name for name, own in match(features, table.columns).items()}
        return {"read_as": read_as, "starts": starts}

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*self.kept, *self.scores], self.kept.metadata)

    @property
    def row_bytes(self) -> int:
        """About how large a row's scores are."""
        return 4 * sum(getattr(each, "list_size", 1) for each in self.scores.types)

    @property
    def batch_rows(self) -> int:
        return max(1, min(BATCH_ROWS, BATCH_BYTES // self.row_bytes))

    def score(self, pieces: Sequence[Piece]) -> Iterator[ScoredBatch]:
        """Yield the output for some pieces of the table, in order."""
        if on_gpu := self.scorer.device != "cpu":
            check_gpu(torch.device(self.scorer.device))
        vocabulary, rows = self.scorer.source.vocabulary, sum(piece.rows for piece in pieces)
        size = min(self.batch_rows, max(math.ceil(rows / torch.get_num_threads()), LEAST_ROWS))
        batches = (each for piece in pieces for each in self._read(piece, size))
        is_serial = on_gpu or vocabulary.attachments  # a sentence model has threads of its own
        return map(self._score, batches) if is_serial else map_on_cores(self._score, batches)

    def _read(self, piece: Piece, size: int) -> Iterator[tuple[Place, Columns]]:
        vocabulary, file = self.scorer.source.vocabulary, piece.shard.file
        place = Place(file, *self.starts[file.uri, piece.row_group]).after(piece.start)
        kept = [self.read_as.get(name, name) for name in self.kept.names]
        for batch in read_batches(piece, vocabulary, size, also=kept):
            yield place, batch
            place = place.after(len(batch[vocabulary.columns[0]]))

    def _score(self, read: tuple[Place, Columns]) -> ScoredBatch:
        (place, batch), vocabulary = read, self.scorer.source.vocabulary
        with computing_on(self.scorer.device):
            ids = batch_ids(batch, vocabulary)
        rows, sums = self._output(ids, batch, place)
        return rows, BatchSummary(
            len(ids), BatchCounts.of(self.scorer.source, place.file, batch, ids), sums
        )

    def _kept(self, batch: Columns) -> list[pa.Array]:
        return [
            converted(as_written(batch, self.read_as.get(f.name, f.name)), f) for f in self.kept
        ]

    def _output(
        self, ids: np.ndarray, batch: Columns, place: Place
    ) -> tuple[pa.Table, dict[str, float]]:
        """Return a batch's output and its sums. `place` is that of its first row."""
        scores = self.scorer.columns(ids, batch)
        rows = pa.table([*self._kept(batch), *scores.columns], schema=self.schema)
        return rows, self.scorer.sums(scores)

    def style(self, table: Table) -> writing.TextStyle:
        return writing.TextStyle.like(table)

    def write(
        self,
        scored: Iterable[ScoredBatch],
        uri: str,
        style: writing.TextStyle,
        opening: Any = writing.writing,
    ) -> Iterator[BatchSummary]:
        """Write the batches, and yield their summaries. The file appears after the last."""
        schema, footer = self.schema, self.scorer.footer
        with opening(uri, schema.with_metadata(footer) if footer else schema, style) as write:
            for rows, summary in scored:
                write(rows)
                yield summary


def kept_schema(table: Table, keep: Sequence[str], is_text: bool) -> pa.Schema:
    names = _kept_columns(table, keep, is_text)
    refuse_nested(table, list(names), is_text)
    return pa.schema((name, common_type(name, own)) for name, own in names.items())


def refuse_nested(table: Table, names: Sequence[str], is_text: bool) -> None:
    """Refuse columns that an output of text cannot hold."""
    if is_text and (
        nested := [n for n in names if ValueType.NESTED in table.columns[n].value_types]
    ):
        raise UserError(f"CSV cannot hold the values of {listing(nested)}. Write parquet.")


def _kept_columns(table: Table, keep: Sequence[str], is_text: bool) -> dict[str, Column]:
    """Return the columns to copy. A struct stays whole if the output can hold it so."""
    whole = {
        n: own for n, own in table.structs.items() if len(own.arrow_types) == 1 and not is_text
    }
    kept, fields = {}, with_fields(keep, table.columns)
    for name in keep:
        if name in whole and name not in table.columns:
            kept[name] = whole[name]
        else:
            spelled = table.require(fields.get(name, [name]), "given to --keep").values()
            kept |= {each: table.columns[each] for each in spelled}
    return kept


def _refuse_earlier_outputs(table: Table, features: Sequence[str]) -> None:
    for name in writing.FIRST_SCORES & table.columns.keys() - {*features}:
        if table.columns[name].first_gap and (held := table.columns[name].value_types):
            raise UserError(
                f"{next(iter(held.values()))} looks like an earlier output: unlike other files of "
                f"{table.source}, it has the column {name!r}. Move it, or name them with a glob."
            )


# Drift


@dataclass(frozen=True)
class BatchCounts:
    """How often one batch of one file holds each id, an unseen category, or a far value."""

    file: File
    unseen: Unseen
    places: np.ndarray  # where `count_ids` is not 0
    counts: np.ndarray
    far: dict[str, tuple[int, str]]  # per column: how many cells lie far out, and one in words

    @classmethod
    def of(cls, source: "Backbone | Model", file: File, batch: Columns, ids: np.ndarray) -> Self:
        vocabulary = source.vocabulary
        unseen, counts = Unseen(), count_ids(vocabulary, ids)
        unseen.note(vocabulary, batch, ids)
        far = {
            each.known.feature.name: (len(each.rows), each.known.describe(each.example))
            for each in far_cells(vocabulary, batch, tagged_in(source.lineage))
        }
        return cls(file, unseen, places := np.flatnonzero(counts), counts[places], far)


class DriftWatch:
    """Adds up batches' counts, file by file, to warn of rows unlike those that a model knows."""

    def __init__(self, source: "Backbone | Model") -> None:
        self.unseen, self._own_unseen = Unseen(), Unseen()
        self._drift = FileDrift(source.vocabulary, tagged_in(source.lineage))
        self._file: File | None = None
        self._own = np.zeros_like(self._drift.counts)
        self._far: Counter[str] = Counter()
        self._far_examples: dict[str, str] = {}

    def add(self, seen: BatchCounts) -> None:
        if self._file != seen.file:
            self._close_file()
            self._file = seen.file
        self._own[seen.places] += seen.counts
        self.unseen.add(seen.unseen)
        self._own_unseen.add(seen.unseen)
        for name, (count, example) in seen.far.items():
            self._far[name] += count
            self._far_examples.setdefault(name, example)

    def _close_file(self) -> None:
        if self._file is not None:
            self._drift.add(self._file.uri, self._own, self._own_unseen, dict(self._file.partition))
            self._own[:], self._own_unseen, self._file = 0, Unseen(), None

    def warnings(self, source: str) -> Iterator[str]:
        self._close_file()
        if found := self._drift.differences(self.unseen):
            yield (
                f"The rows of {source} have drifted from those that the model knows, so its scores "
                f"may be off. Check these columns' units and codes:{indented(found.values())}"
            )
        if self._far:
            lines = (
                f"{n}: {count:,}, {self._far_examples[n]}" for n, count in self._far.most_common()
            )
            yield (
                "Cells far outside the known range, which count as its nearer end. If one means "
                "missing, make it null. If they are new, pretrain and "
                f"fine-tune again:{indented(lines)}"
            )
        for name, mark in self.unseen.marks.items():
            yield (
                f"{name!r} holds {mark}, which meant missing in training. Make it null, or for "
                f"text give {setting('null_values', mark)}."
            )
