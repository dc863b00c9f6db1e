"""Categories: each frequent value has an id and a learned vector of its own."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN, ColumnSpec
from tabtransformer.data.arrays import as_array
from tabtransformer.data.cells import Pattern, fit
from tabtransformer.data.schema import Column, Table
from tabtransformer.data.values import NOT_A_NUMBER, as_series, as_text
from tabtransformer.errors import UserError, listing
from tabtransformer.features.kinds.base import ColumnCounter, Feature, LeftOut, uninformative
from tabtransformer.settings import ModelSettings, VocabularySettings

LEAST_REPEATED_SHARE = 0.1  # text with fewer of its rows in kept categories is an id or free text
FLAG_SPELLINGS = ({"false": "0", "true": "1"}, {"0": "false", "1": "true"})
_TOTAL = r"^(grand |sub)?totals?:?$"
_MOMENT = re.compile(
    r"(?P<day>\d{4}-\d\d-\d\d)?[T ]?((?P<clock>\d\d:\d\d:\d\d)(\.(?P<fraction>\d*?)0*)?)?"
    r"(Z|\+00:00)?"
)


@dataclass(frozen=True)
class Categorical(Feature):
    """A column of categories. Rare and unknown values share the id UNSEEN."""

    role: ClassVar = "categorical"

    distinct: int
    missing: int
    rare: int  # rows whose value is below the minimum count or beyond the size cap
    values: list[str]  # by falling count, then by value; those of a later pretraining follow
    counts: list[int]
    # Whether an unknown marker such as NA is a missing cell. False in older vocabularies.
    takes_markers: bool = field(default=False, kw_only=True, compare=False)

    @classmethod
    def from_counts(
        cls,
        name: str,
        reason: str,
        counts: pl.DataFrame,
        missing: int,
        settings: VocabularySettings,
    ) -> Self:
        """Keep the frequent values of a frame with the columns `value` and `count`."""
        kept = (
            counts.filter(pl.col("count") >= settings.min_count)
            .sort("count", "value", descending=[True, False])
            .head(settings.max_categories)
        )
        is_gap = fit(counts["value"], Pattern.MARKER) & ~counts["value"].is_in(
            kept["value"].implode()
        )
        missing, counts = (
            missing + int(counts["count"].filter(is_gap).sum()),
            counts.filter(~is_gap),
        )
        rare = int(counts["count"].sum()) - int(kept["count"].sum())
        values, kept_counts = kept["value"].to_list(), kept["count"].to_list()
        return cls(
            name, reason, len(counts), missing, rare, values, kept_counts, takes_markers=True
        )

    def extended(self, counts: pl.DataFrame, scale: float, settings: VocabularySettings) -> Self:
        """Add the frequent new values of other rows. Known values keep their ids.

        The new `counts` are multiplied by `scale`, to be comparable with the known ones.
        """
        new = counts.filter(~pl.col("value").is_in([text for text in self.ids if text is not None]))
        new = new.filter(~(fit(new["value"], Pattern.MARKER) & self.takes_markers))
        found = self.from_counts(self.name, "", new, 0, settings)
        values = found.values[: max(settings.max_categories - len(self.values), 0)]
        scaled = [math.ceil(scale * count) for count in found.counts[: len(values)]]
        distinct = self.distinct + len(values)
        return replace(
            self, distinct=distinct, values=self.values + values, counts=self.counts + scaled
        )

    def recounted(self, counts: pl.DataFrame, missing: int) -> Self:
        """Return the same values with the counts of other rows."""
        ids = np.array(self._look_up(counts["value"]), int)
        found = np.bincount(ids, counts["count"].to_numpy(), len(self.id_counts)).astype(int)
        gaps, rare, *own = found.tolist()
        distinct = len(self.values) + int((ids == UNSEEN).sum())
        return replace(self, distinct=distinct, missing=missing + gaps, rare=rare, counts=own)

    @property
    def id_counts(self) -> np.ndarray:
        return np.array([self.missing, self.rare, *self.counts])

    @cached_property
    def ids(self) -> dict[str | None, int]:
        """The id of each spelling that `as_text` can give."""
        ids = {value: i for i, value in enumerate(self.values, FIRST_VALUE)}
        for other in FLAG_SPELLINGS:  # exports turn booleans into 0 and 1, and back
            if ids.keys() <= other.keys():
                ids |= {other[value]: i for value, i in ids.items()}
        others: dict[str | None, int] = dict.fromkeys([None, *NOT_A_NUMBER], MISSING)
        if all(re.fullmatch(r"0|[1-9][0-9]*", value) for value in self.values):
            others |= {f"0{value}": i for value, i in ids.items() if len(value) == 1}  # month=06
        if all(map(_MOMENT.fullmatch, self.values)):
            others |= {text: i for value, i in ids.items() for text in _spellings_of_time(value)}
        return others | ids

    def parse(self, values: pl.Series | pa.Array, column: str) -> pl.Series | pa.DictionaryArray:
        if isinstance(values, pa.DictionaryArray) and len(values.dictionary) <= len(values):
            return as_array(values)
        return as_series(values)

    def encode(self, parsed: pl.Series | pa.DictionaryArray) -> np.ndarray:
        if isinstance(parsed, pa.DictionaryArray):
            ids = np.array([*self._look_up(as_series(parsed.dictionary)), MISSING])
            return ids[_codes_of(parsed)]
        distinct = parsed.unique()
        known = pl.Series(self._look_up(distinct), dtype=pl.Int32)
        return parsed.replace_strict(distinct, known).to_numpy()

    def _look_up(self, distinct: pl.Series) -> list[int]:
        texts = as_text(distinct, self.name)
        is_gap = (fit(texts, Pattern.MARKER) & self.takes_markers).to_list()
        pairs = zip(texts.to_list(), is_gap, strict=True)
        return [self.ids.get(text, MISSING if gap else UNSEEN) for text, gap in pairs]

    def decode(self, ids: np.ndarray) -> pl.Series:
        return pl.Series([None] * FIRST_VALUE + self.values, dtype=pl.String).gather(ids)

    def spec(self, settings: ModelSettings) -> ColumnSpec:
        return ColumnSpec(self.id_counts, tokens=np.arange(FIRST_VALUE + len(self.counts)))

    def exported(self) -> dict[str, Any]:
        ids = {text: i for text, i in self.ids.items() if text is not None}
        return {"column": self.column, "ids": ids, "takes_markers": self.takes_markers}

    def respelled(self, unseen: str) -> str | None:
        """Return the known value that a spreadsheet may have turned into an unseen one."""

        def bare(value: str) -> str:
            return " ".join(value.casefold().split()).lstrip("0")

        return next((value for value in self.values if bare(value) == bare(unseen)), None)


def _are_numbers(values: pl.Series) -> bool:
    """Among such categories, as among any numbers, a marker such as NA is a missing cell."""
    return len(values) > 0 and fit(values, Pattern.NUMBER).all()


def _spellings_of_time(value: str) -> Iterator[str]:
    """Yield how libraries write one moment, or one time of day, at their several precisions."""
    day, clock, fraction = _MOMENT.fullmatch(value).group("day", "clock", "fraction")  # type: ignore[union-attr]
    clock, fraction = clock or "00:00:00", fraction or ""
    if day and clock == "00:00:00" and not fraction:
        yield day
    for digits in (0, 3, 6, 9):
        if len(fraction) <= digits:
            time = f"{clock}.{fraction.ljust(digits, '0')}" if digits else clock
            zones = ("", "Z", "+00:00")
            yield from [day + gap + time + z for gap in " T" for z in zones] if day else [time]


def _no_counts() -> pl.DataFrame:
    return pl.DataFrame(schema={"value": pl.String, "count": pl.Int64})


@dataclass(frozen=True)
class CategoricalCounter(ColumnCounter):
    """Exact counts of a column's values, given up once there are over `max_distinct` of them.

    Whether that happens depends only on the whole column, and it bounds the memory of an id.
    """

    feature: ClassVar[type[Feature]] = Categorical
    counted_as: ClassVar = "categories"

    counts: pl.DataFrame | None = field(default_factory=_no_counts)
    missing: int = 0
    zero_padded: bool = False  # whole numbers, as in folders named month=06

    @staticmethod
    def recognises(column: Column, role: str | None) -> bool:
        return role in (Categorical.role, None)

    @classmethod
    def empty(cls, table: Table, name: str, listed: bool, settings: VocabularySettings) -> Self:
        return cls(name, listed, settings, zero_padded=table.columns[name].zero_padded)

    @property
    def is_open(self) -> bool:
        return self.counts is not None

    def may_close(self, counted_rows: int, table_rows: int) -> bool:
        mostly_distinct = self.counts is not None and len(self.counts) > counted_rows / 2
        return mostly_distinct and table_rows > self.settings.max_distinct

    @property
    def remark(self) -> str | None:
        if self.counts is None or not isinstance(self._outcome(), Feature):
            return None
        spellings = self.counts["value"]
        plain = spellings.str.normalize("NFKC").str.to_lowercase().str.strip_suffix(".")
        if (first := plain.filter(plain.is_duplicated()).min()) is not None:
            alike = listing(spellings.filter(plain == first).sort())
            return f"{alike}, which look alike but are different categories"
        totals = spellings.filter(plain.str.contains(_TOTAL) & (self.counts["count"] == 1))
        if any(totals):
            return f"{totals.min()!r} once. If that row sums the others, delete it"
        return None

    def adding(self, values: pa.ChunkedArray) -> Self:
        raw = value_counts(values)
        text = as_text(raw["value"], self.name).replace(NOT_A_NUMBER, None)
        if self.zero_padded:
            text = text.str.replace(r"^0([0-9])$", "${1}")
        found = pl.DataFrame({"value": text, "count": raw["count"].cast(pl.Int64)}).drop_nulls()
        return self.merge(self._of_batch(found, len(values) - int(found["count"].sum())))

    def _of_batch(self, counts: pl.DataFrame, missing: int) -> Self:
        return replace(self, counts=counts, missing=missing)

    def merge(self, other: Self) -> Self:
        missing = self.missing + other.missing
        if self.counts is not None and other.counts is not None:
            counts = pl.concat([self.counts, other.counts]).group_by("value").sum()
            if len(counts) <= self.settings.max_distinct:
                return replace(self, counts=counts, missing=missing)
        return replace(self, counts=None, missing=missing)

    def emptied(self) -> Self:
        return replace(self, counts=None if self.counts is None else _no_counts(), missing=0)

    def build(self) -> Mapping[str, Feature | LeftOut]:
        return {self.name: self._outcome()}

    def _outcome(self) -> Feature | LeftOut:
        if self.counts is None:
            too_many = f"more than {self.settings.max_distinct:,} distinct values"
            if self.listed:
                raise UserError(
                    f"The column {self.name!r} has {too_many}. Move it from data.categorical to "
                    "data.ignore, or raise vocabulary.max_distinct."
                )
            return LeftOut(f"{too_many}: an id or free text", is_id=True)
        reason = "listed" if self.listed else "values that repeat"
        counts, missing = self.counts, self.missing
        is_marker = fit(counts["value"], Pattern.MARKER)
        is_answer = self.listed and missing > 0  # as `none` is beside empty cells
        if is_marker.any() and not is_answer and _are_numbers(counts["value"].filter(~is_marker)):
            missing += int(counts["count"].filter(is_marker).sum())
            counts = counts.filter(~is_marker)
        built = Categorical.from_counts(self.name, reason, counts, missing, self.settings)
        if self.listed:
            return built
        if left_out := uninformative(built.distinct, built.missing):
            return left_out
        if sum(built.counts) < LEAST_REPEATED_SHARE * (sum(built.counts) + built.rare):
            return LeftOut("values hardly repeat: an id or free text", is_id=True)
        return built


def _codes_of(coded: pa.DictionaryArray) -> np.ndarray:
    """Return each row's place in the dictionary. A null's is one past the end."""
    indices = coded.indices
    if indices.null_count:
        indices = indices.cast(pa.int64()).fill_null(len(coded.dictionary))
    return indices.to_numpy()


def value_counts(values: pa.ChunkedArray) -> pl.DataFrame:
    """Return a frame of each `value` that occurs, with its `count`."""
    if not pa.types.is_dictionary(values.type) or not values.num_chunks:
        return as_series(values).alias("value").value_counts()
    counts = [
        np.bincount(_codes_of(chunk), minlength=len(chunk.dictionary))[: len(chunk.dictionary)]
        for chunk in values.chunks
    ]
    distinct = as_series(pa.chunked_array([chunk.dictionary for chunk in values.chunks]))
    found = pl.DataFrame({"value": distinct, "count": np.concatenate(counts)})
    return found.filter(pl.col("count") > 0).group_by("value").sum()
