"""One file of labels, with the rows that they are about."""

import logging
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import polars as pl

from tabtransformer.config.schema import Data
from tabtransformer.errors import UserError, listing
from tabtransformer.table.files import join
from tabtransformer.table.files.reading import read_table
from tabtransformer.table.names import match
from tabtransformer.table.readers.csv.dialect import setting
from tabtransformer.table.schema import Table
from tabtransformer.table.target import Target
from tabtransformer.table.values import ValueType, as_series, as_text, as_written
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.table.vocabulary.drift import Unseen, differences
from tabtransformer.training.examples import Examples

log = logging.getLogger(__name__)


def read_label(table: Table, label: str, data: Data) -> pl.Series:
    """Return every row's label, in the type that it has or that its text spells."""
    column = table.columns[name := table.require([label], "the label")[label]]
    is_text = column.inferred.value_type is ValueType.TEXT
    read = read_table(table, [name])
    batches = [as_series(as_written(batch, name) if is_text else batch[name]) for batch in read]
    frames = [batch.to_frame("label") for batch in batches if batch.null_count() < len(batch)]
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


def _joined(table: Table, labels: pl.Series, shards: Table, key: tuple[str, ...]) -> np.ndarray:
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
        if rows.max() < 0:
            raise UserError(
                f"No key of {table.source}, such as {examples}, is in {shards.source}. Keys are "
                "compared as text, so check for leading zeros that a spreadsheet has dropped."
            )
        message = "Left out %s labels of %s whose keys, such as %s, are not in the shards."
        log.warning(message, f"{len(absent):,}", table.source, examples)
    return rows


@dataclass(frozen=True)
class LabeledTable:
    origin: Table  # of the labels
    label: str
    table: Table  # of the features: the labels' own, or the shards
    rows: np.ndarray  # each label's row number in it
    labels: np.ndarray
    _encoded: dict[str, tuple[np.ndarray, Unseen]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, table: Table, labels: pl.Series, target: Target, key: tuple[str, ...], shards: Table
    ) -> Self:
        """With a key, the features are those of the shards."""
        has_label, encoded = target.encode(labels, table.source)
        if unlabeled := len(has_label) - len(encoded):
            log.warning("Left out %s rows of %s with no label.", f"{unlabeled:,}", table.source)
        rows = _joined(table, labels, shards, key)[has_label] if key else np.flatnonzero(has_label)
        return cls(table, target.name, shards, rows[rows >= 0], encoded[rows >= 0])

    @property
    def source(self) -> str:
        return self.origin.source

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
        if found := list(differences(vocabulary, *self._read_once(vocabulary))):
            if len(found) > 8:
                found[8:] = [f"and {len(found) - 8} more columns"]
            lines = "\n  ".join(found)
            log.warning("The rows of %s look unlike the unlabeled ones:\n  %s", self.source, lines)
