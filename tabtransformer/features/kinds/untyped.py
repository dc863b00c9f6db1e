"""Strings that no reader has given a type. Their cells show whether they are numbers or times.

The type is known only once every row is counted, so each possible kind counts until then.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import pyarrow as pa

from tabtransformer.data import cells
from tabtransformer.data.schema import Column, Table
from tabtransformer.data.values import ValueType
from tabtransformer.errors import UserError
from tabtransformer.features.kinds.base import ColumnCounter, Feature, LeftOut
from tabtransformer.features.kinds.categorical import Categorical, value_counts
from tabtransformer.features.kinds.datetime import DatetimeCounter
from tabtransformer.features.kinds.numeric import Numeric, NumericCounter
from tabtransformer.features.kinds.text import TextCounter
from tabtransformer.settings import VocabularySettings

_NUMERIC = ValueType.NUMBER, ValueType.DURATION


@dataclass(frozen=True)
class UntypedCounter(ColumnCounter):
    """Counts strings as words, numbers and times at once. If `listed`, the role is numeric."""

    feature: ClassVar = Categorical
    counted_as: ClassVar = "either"

    categories: TextCounter
    numbers: NumericCounter
    times: DatetimeCounter
    is_category: bool  # declared so, which makes its numbers codes
    patterns: cells.PatternCounts = field(default_factory=dict)

    @staticmethod
    def recognises(column: Column, role: str | None) -> bool:
        is_text = column.value_types.keys() == {ValueType.TEXT}
        return is_text and not column.is_inferred and role in (Numeric.role, None)

    @classmethod
    def empty(cls, table: Table, name: str, listed: bool, settings: VocabularySettings) -> Self:
        same = table, name, listed, settings
        each = TextCounter.empty(*same), NumericCounter.empty(*same), DatetimeCounter.empty(*same)
        return cls(name, listed, settings, *each, table.columns[name].is_category)

    @property
    def _is_words(self) -> bool:
        """Whether most cells are words, so that no further cell can change the type."""
        words, _ = self.patterns.get(cells.Pattern.TEXT, (0, ""))
        return 2 * words > sum(count for count, _ in self.patterns.values())

    @property
    def is_open(self) -> bool:
        return self.listed or self.categories.is_open or not self._is_words

    def may_close(self, counted_rows: int, table_rows: int) -> bool:
        return self.categories.may_close(counted_rows, table_rows)

    @property
    def remark(self) -> str | None:
        inferred = cells.infer_type(self.patterns)
        if self.listed:
            return None
        of_words = self.categories.remark if inferred.value_type is ValueType.TEXT else None
        if self.is_category and inferred.value_type is not ValueType.TIME:
            return of_words
        doubt = inferred.doubt and f"{inferred.doubt}, so all of it is text"
        return inferred.remark or doubt or of_words

    def adding(self, values: pa.ChunkedArray) -> Self:
        added = self
        if self.listed:
            added = replace(added, numbers=self.numbers.adding(values))
        elif self.categories.is_open:
            added = replace(added, categories=self.categories.adding(values))
        if self._is_words:
            return added
        found = cells.patterns_of(value_counts(values))
        added = replace(added, patterns=cells.merge(self.patterns, found))
        # Markers such as NA leave the type open, also while there is nothing else.
        others = {name: own for name, own in added.patterns.items() if name != cells.Pattern.MARKER}
        held = cells.infer_type(others).value_type
        if held in (*_NUMERIC, None) and not self.listed:
            added = replace(added, numbers=self.numbers.adding(values))
        if held in (ValueType.TIME, None):
            try:
                added = replace(added, times=self.times.adding(values))
            except UserError:  # no day of the calendar, as 0000-00-00 is
                text = {cells.Pattern.TEXT.value: (1, "a date that does not exist")}
                added = replace(added, patterns=cells.merge(added.patterns, text))
        return added

    def merge(self, other: Self) -> Self:
        return replace(
            self,
            categories=self.categories.merge(other.categories),
            numbers=self.numbers.merge(other.numbers),
            times=self.times.merge(other.times),
            patterns=cells.merge(self.patterns, other.patterns),
        )

    def emptied(self) -> Self:
        return replace(
            self,
            categories=self.categories.emptied(),
            numbers=self.numbers.emptied(),
            times=self.times.emptied(),
            patterns=self.patterns if self._is_words else {},
        )

    def build(self) -> Mapping[str, Feature | LeftOut]:
        held = cells.infer_type(self.patterns).value_type
        if held is ValueType.TIME:
            return self.times.build()
        is_code = self.is_category and held is ValueType.NUMBER
        if self.listed or (held in _NUMERIC and not is_code):
            return self.numbers.build()
        return self.categories.build()
