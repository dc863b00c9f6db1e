"""One file of labels, with the rows that they are about."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import polars as pl

from tabtransformer.config.schema import Data
from tabtransformer.errors import UserError, listing
from tabtransformer.finetuning.splits import Layout
from tabtransformer.table.files import join
from tabtransformer.table.files.reading import read_table
from tabtransformer.table.files.row_names import find_named
from tabtransformer.table.names import lacking, match
from tabtransformer.table.readers.csv.dialect import setting
from tabtransformer.table.rounds import Picks
from tabtransformer.table.schema import Column, Table
from tabtransformer.table.target import Target
from tabtransformer.table.values import (
    Columns,
    ValueType,
    as_numbers,
    as_series,
    as_text,
    as_written,
    written_text,
)
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.table.vocabulary.drift import Unseen, count_ids, differences, indented
from tabtransformer.training.examples import Examples

log = logging.getLogger(__name__)


def read_label(table: Table, label: str, data: Data, may_be_empty: bool = False) -> pl.Series:
    """Return every row's label, in the type that it has or that its text spells."""
    column = table.columns[name := table.require([label], "the label")[label]]
    is_text = column.inferred.value_type is ValueType.TEXT
    read = read_table(table, [name])
    batches = [as_series(as_written(batch, name) if is_text else batch[name]) for batch in read]
    frames = [batch.to_frame("label") for batch in batches if batch.null_count() < len(batch)]
    if not frames and may_be_empty:
        return pl.repeat(None, table.rows, dtype=pl.String, eager=True)
    if not frames:
        raise UserError(f"{table.source} has no row with a value in {label!r}.")
    common = pl.concat([frame.clear() for frame in frames], how="vertical_relaxed")["label"].dtype
    labels = pl.concat([batch.cast(common) for batch in batches])
    if data.relabel and (text := as_text(labels, name)).is_in(list(data.relabel)).any():
        return text.replace(data.relabel)
    table.refuse_doubt(name)
    if remark := column.inferred.remark:
        log.warning("The label %r holds %s.%s", name, remark, table.explain(name))
    if marker := column.inferred.marker:
        advice = setting("null_values", marker)
        log.warning(
            "The label %r has the class %r. If that means none, give %s.", name, marker, advice
        )
    if labels.dtype == pl.String and column.value_types.keys() == {ValueType.BOOLEAN}:
        return as_text(labels, name) == "true"
    if labels.dtype == pl.String and column.value_types.keys() == {ValueType.NUMBER}:
        whole = labels.cast(pl.Int64, strict=False)
        return whole if whole.null_count() == labels.null_count() else labels.cast(pl.Float64)
    return labels


def _joined(
    table: Table, labels: pl.Series, shards: Table, key: tuple[str, ...], found_others: bool
) -> np.ndarray:
    """Return each label's row in the shards; -1 for one that has none or repeats another."""
    given = pl.DataFrame(
        {"key": join.read_keys(table, key, shards), "label": as_text(labels, "the label")}
    )
    counts = (
        given["label"].is_not_null() & given.select(pl.struct(pl.all()).is_first_distinct())[:, 0]
    )
    keys = given["key"].set(~counts, None)
    if len(twice := keys.filter(keys.is_duplicated()).drop_nulls()):
        raise UserError(f"{table.source} gives the key {join.shown(twice[0])!r} different labels.")
    rows = join.find_rows(shards, key, keys, table)
    if len(absent := keys.filter(counts & pl.Series(rows < 0))):
        examples = listing(map(join.shown, absent[:3]))
        if rows.max() < 0 and not found_others:
            raise UserError(
                f"No key of {table.source}, such as {examples}, is in {shards.source}. Keys are "
                "compared as text, so check for leading zeros that a spreadsheet has dropped."
            )
        message = "Left out %s labels of %s whose keys, such as %s, are not in the shards."
        log.warning(message, f"{len(absent):,}", table.source, examples)
    return rows


def locate(
    table: Table, labels: pl.Series, picks: Picks, key: tuple[str, ...], shards: Table | None
) -> tuple[Table, np.ndarray]:
    """Return the table that has the labeled rows' features, and each one's row in it or -1.

    A row of a round is found in the shards by its name. Others go by key, or have their own cells.
    """
    is_wanted = as_text(labels, "the label").is_not_null().to_numpy()
    rows = np.full(table.rows, -1)
    if shards and picks.rounds.any():
        rows[is_wanted] = find_named(shards, picks.names)[is_wanted]
    is_lost = is_wanted & (rows < 0)
    if shards and key:
        if is_lost.any():
            by_key = _joined(
                table,
                labels.clone().scatter(np.flatnonzero(~is_lost), None),
                shards,
                key,
                rows.max() >= 0,
            )
            rows = np.where(is_lost, by_key, rows)
        return shards, _once_each(table, labels, rows)
    if not shards or rows.max() < 0:
        return table, np.where(is_wanted, np.arange(table.rows), -1)
    if not is_lost.any():
        return shards, _once_each(table, labels, rows)
    rows = np.where(is_lost, shards.rows + np.arange(table.rows), rows)
    both = shards.shards + table.shards, shards.row_groups + table.row_groups
    return Table(table.source, *both, table.columns, shards.rows + table.rows), _once_each(
        table, labels, rows
    )


def _once_each(table: Table, labels: pl.Series, rows: np.ndarray) -> np.ndarray:
    """Drop a label that repeats another, as a copy of a round's file does."""
    given = pl.DataFrame({"row": rows, "label": as_text(labels, "the label")})
    is_first = given.select(pl.struct(pl.all()).is_first_distinct())[:, 0].to_numpy() & (rows >= 0)
    if len(np.unique(rows[is_first])) < is_first.sum():
        raise UserError(f"{table.source} gives one row different labels. Is a round there twice?")
    return np.where(is_first, rows, -1)


@dataclass(frozen=True)
class LabeledTable:
    origin: Table  # of the labels
    label: str
    table: Table  # of the features: the labels' own, or the shards
    rows: np.ndarray  # each label's row number in it
    labels: np.ndarray
    picks: Picks
    places: np.ndarray  # each label's row number in the origin
    _encoded: dict[str, tuple[np.ndarray, Unseen]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        table: Table,
        labels: pl.Series,
        target: Target,
        key: tuple[str, ...],
        shards: Table | None,
    ) -> Self:
        """With a key, and for the rows of rounds, the features are those of the shards."""
        has_label, encoded = target.encode(labels, table.source)
        if unlabeled := len(has_label) - len(encoded):
            log.warning("Left out %s rows of %s with no label.", f"{unlabeled:,}", table.source)
        picks = Picks.read(table)
        features, rows = locate(table, labels, picks, key, shards)
        kept = np.flatnonzero(has_label & (rows >= 0))
        return cls(
            table,
            target.name,
            features,
            rows[kept],
            encoded[rows[has_label] >= 0],
            picks.take(kept),
            kept,
        )

    def take(self, at: np.ndarray) -> Self:
        own = self.rows[at], self.labels[at], self.picks.take(at), self.places[at]
        return type(self)(self.origin, self.label, self.table, *own)

    @property
    def source(self) -> str:
        return self.origin.source

    @property
    def columns(self) -> dict[str, Column]:
        """All that `cells` can read."""
        return self.origin.columns | self.table.columns

    def cells(self, names: Sequence[str], read: Callable[[Columns, str], Any]) -> list[pl.Series]:
        """Return these columns for the labeled rows. `read` converts one column of a batch."""
        found: dict[str, pl.Series] = {}
        for table, rows in ((self.table, self.rows), (self.origin, self.places)):
            if own := [name for name in match(names, table.columns) if name not in found]:
                order = rows.argsort()
                batches = list(join.read_rows(table, own, rows[order]))
                for name in own:
                    parts = [pl.Series(read(batch, name)) for batch in batches]
                    found[name] = pl.concat(parts).gather(order.argsort())
        return [found[name] for name in names]

    def layout(self, data: Data) -> Layout:
        """Read `data.group` and `data.time`. A row with no group is one of its own."""
        groups = times = None
        for names, key in (
            (data.group, "data.group"),
            ([data.time] if data.time else [], "data.time"),
        ):
            found = match(names, self.columns)
            if absent := [name for name in names if name not in found]:
                raise UserError(lacking(self.source, absent, self.columns, key))
        if data.group:
            parts = self.cells(data.group, written_text)
            keys = pl.DataFrame(dict(zip(data.group, parts, strict=True)))
            joined = keys.select(pl.concat_str(pl.all(), separator="\x1f")).to_series()
            alone = pl.Series([f"\x1f{self.source} {place}" for place in self.places])
            groups = joined.fill_null(alone).to_numpy()
        if data.time:
            for table in (self.table, self.origin):
                for name in match([data.time], table.columns).values():
                    table.refuse_non_numbers(name)
            (read,) = self.cells([data.time], lambda batch, n: as_numbers(as_series(batch[n]), n))
            times = read.to_numpy()
        return Layout(groups, times)

    def encode(self, vocabulary: Vocabulary) -> Examples:
        ids, _ = self._read_once(vocabulary)
        return Examples(ids, self.labels)

    def _read_once(self, vocabulary: Vocabulary) -> tuple[np.ndarray, Unseen]:
        if vocabulary.digest not in self._encoded:
            self._encoded[vocabulary.digest] = self._read(vocabulary)
        return self._encoded[vocabulary.digest]

    def _read(self, vocabulary: Vocabulary) -> tuple[np.ndarray, Unseen]:
        vocabulary.check(self.table)
        held = self.table.columns
        if {*match([self.label], held).values()} & {*match(vocabulary.columns, held).values()}:
            raise UserError(f"The label {self.label!r} is a feature of the backbone.")
        order, parts, unseen = self.rows.argsort(), [], Unseen()
        for columns in join.read_rows(self.table, vocabulary.columns, self.rows[order]):
            parts.append(vocabulary.encode(columns))
            unseen.note(vocabulary, columns, parts[-1])
        return np.concatenate(parts)[order.argsort()], unseen

    def warn_if_unlike(self, vocabulary: Vocabulary) -> None:
        """Rows that `select` chose are meant to be."""
        ids, unseen = self._read_once(vocabulary)
        counts = count_ids(vocabulary, ids[~self.picks.is_chosen])
        if found := differences(vocabulary, counts, unseen):
            lines = indented(found.values())
            log.warning("The rows of %s look unlike the unlabeled ones:%s", self.source, lines)
