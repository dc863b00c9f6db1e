"""Lists of plain values, such as tags or a basket: a text whose words are the values, and a length.

Values are spelled as categories are. Their order does not matter, and a repeat counts only in the
length. An empty list has the length 0, and a missing one has none.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.data.schema import Column, Table
from tabtransformer.data.values import NOT_A_NUMBER, ValueType, as_series, as_text, with_values
from tabtransformer.errors import UserError
from tabtransformer.features.kinds.base import Feature, LeftOut, ReadFile, uninformative
from tabtransformer.features.kinds.categorical import LEAST_REPEATED_SHARE
from tabtransformer.features.kinds.numeric import Histogram, Numeric
from tabtransformer.features.kinds.text import Text, TextCounter
from tabtransformer.features.terms import TermEmbedder, TextSample
from tabtransformer.settings import VocabularySettings

BETWEEN = "\x1f"  # the values of a list, in its text
MOST_FRACTIONS = 15  # a list with more is a vector, whose numbers mean nothing out of their order
_MOMENT = r"^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(\.0+)?(Z|\+00:00)?$"  # as libraries spell one


def read_lists(values: pl.Series | pa.Array, column: str) -> pl.Series:
    """Return lists of text with no missing values. A cell of text, as in CSV, must be JSON."""
    lists = as_series(values)
    if lists.dtype == pl.String:
        texts = lists.str.strip_chars().replace(["", *NOT_A_NUMBER], None)
        lists = as_series([text and _from_json(text, column) for text in texts])
    if lists.dtype.is_float():  # pandas' column of missing cells
        lists = lists.fill_nan(None)
    if lists.null_count() == len(lists):
        return pl.Series(dtype=pl.List(pl.String)).clear(len(lists))
    if lists.dtype != pl.List:
        raise _no_list(column, "other cells")

    def spelled(each: pl.Series) -> pl.Series:
        text = as_text(each, column).replace(NOT_A_NUMBER, None)
        return text.str.replace(_MOMENT, "${1} ${2}").str.replace_all(BETWEEN, " ", literal=True)

    return with_values(lists, spelled).list.drop_nulls()


def _from_json(text: str, column: str) -> list[Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(cell := json.loads(text), list):
            return cell
    raise _no_list(column, repr(text[:40]))


def _no_list(column: str, held: str) -> UserError:
    return UserError(
        f"The column {column!r} is one of lists of plain values, but holds {held}. Give a list in "
        'each cell or, in a text file, JSON such as ["a", "b"].'
    )


def _as_texts(lists: pl.Series) -> pl.Series:
    return lists.list.unique().list.sort().list.join(BETWEEN)


def _lengths(lists: pl.Series) -> np.ndarray:
    return lists.list.len().cast(pl.Float64).to_numpy(writable=True)


class ValueEmbedder(TermEmbedder):
    """Takes each value as one term. A leading space makes it count as a pair of words does."""

    @staticmethod
    def split(text: str) -> list[str]:
        return [f" {value}" for value in text.split(BETWEEN) if value]


@dataclass(frozen=True)
class Values(Text):
    """A list's score on one direction of its embedding."""

    suffix: ClassVar = "list"
    usual_reason: ClassVar = "lists of values"

    is_list: bool = True  # which tells its entry in vocabulary.json from a text's

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], read: ReadFile) -> Self | None:
        return super().from_stored(stored, read) if "is_list" in stored else None

    @cached_property
    def _embed(self) -> Callable[[Sequence[str]], np.ndarray]:
        assert self.embedder
        return ValueEmbedder(**self.embedder).embed

    def parse(self, values: pl.Series | pa.Array, column: str) -> np.ndarray:
        return self._scores(_as_texts(read_lists(values, column)))

    def exported(self) -> dict[str, Any]:
        return super().exported() | {"list": "values"}


@dataclass(frozen=True)
class Length(Numeric):
    """How many values a list has."""

    role: ClassVar = Text.role  # the column's

    length_of: str  # the column

    @property
    def column(self) -> str:
        return self.length_of

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], read: ReadFile) -> Self | None:
        return super().from_stored(stored, read) if "length_of" in stored else None

    @staticmethod
    def check(table: Table, column: str) -> None:
        """Only the cells show whether text holds lists."""

    def parse(self, values: pl.Series | pa.Array, column: str) -> np.ndarray:
        return _lengths(read_lists(values, column))

    def decode(self, ids: np.ndarray) -> pl.Series:
        """Return nulls: no list can be read back from its length."""
        return Feature.decode(self, ids)

    def exported(self) -> dict[str, Any]:
        return {"column": self.column, "cuts": self.cuts, "list": "length"}


@dataclass(frozen=True)
class ListCounter(TextCounter):
    """A sample of a column's lists, and counts of their lengths. Vectors have no sample."""

    feature: ClassVar = Values
    counted_as: ClassVar = "lists"

    lengths: Histogram = field(default_factory=Histogram)
    length_name: str = ""

    @staticmethod
    def recognises(column: Column, role: str | None) -> bool:
        return ValueType.LIST in column.value_types and role in (Text.role, None)

    @classmethod
    def empty(cls, table: Table, name: str, listed: bool, settings: VocabularySettings) -> Self:
        length_name = f"{name} (length)"
        while length_name in table.columns:
            length_name += "'"
        return cls(name, listed, settings, length_name=length_name)

    @property
    def feature_names(self) -> list[str]:
        return [self.name, self.length_name]

    @property
    def remark(self) -> None:
        return None

    def adding(self, values: pa.ChunkedArray) -> Self:
        cells = as_series(values)
        if not self.listed and cells.dtype == pl.List and _has_vectors(cells):
            return replace(self, sample=None)
        lists = read_lists(cells, self.name)
        counts = _as_texts(lists).drop_nulls().alias("value").value_counts()
        own = self._of_batch(counts.cast({"count": pl.Int64}), lists.null_count())
        return self.merge(replace(own, counts=None, lengths=Histogram().adding(_lengths(lists))))

    def merge(self, other: Self) -> Self:
        if self.sample is None or other.sample is None:
            return replace(self, sample=None)
        return replace(
            self,
            sample=self.sample.merge(other.sample),
            lengths=self.lengths.merge(other.lengths),
            missing=self.missing + other.missing,
            filled=self.filled + other.filled,
        )

    def emptied(self) -> Self:
        return replace(super().emptied(), lengths=Histogram())

    def build(self) -> Mapping[str, Feature | LeftOut]:
        if self.sample is None:
            return {self.name: LeftOut("lists of many fractions: a vector")}
        built: dict[str, Feature] = {}
        if len(self.sample) > 1 and (self.listed or _values_repeat(self.sample)):
            embedder = ValueEmbedder.fit(self.sample)
            if embedder.vectors:
                built = self._directions(
                    Values, embedder.embed(self.sample.texts), embedder.stored()
                )
        if not (left_out := uninformative(len(self.lengths.cells), self.missing)):
            reason = "listed" if self.listed else Values.usual_reason
            counted = self.missing, *self.lengths.levels()
            built[self.length_name] = Length(self.length_name, reason, *counted, self.name)
        elif not built:
            unshared = LeftOut("lists of one length, whose values hardly repeat")
            return {self.name: unshared if len(self.sample) > 1 else left_out}
        return built


def _has_vectors(lists: pl.Series) -> bool:
    def are_fractions(values: pl.Series) -> pl.Series:
        return values.cast(pl.Float64, strict=False).fill_nan(None) % 1 != 0

    long = lists.filter(lists.list.len() > MOST_FRACTIONS)
    return bool((with_values(long, are_fractions).list.sum() > MOST_FRACTIONS).any())


def _values_repeat(sample: TextSample) -> bool:
    """Say whether enough of the values are in several rows, as ids of events are not."""
    values = sample.kept.with_columns(pl.col("value").str.split(BETWEEN)).explode("value")
    rows = values.filter(pl.col("value") != "").group_by("value").sum()["count"]
    return bool(rows.filter(rows > 1).sum() >= LEAST_REPEATED_SHARE * int(rows.sum()))
