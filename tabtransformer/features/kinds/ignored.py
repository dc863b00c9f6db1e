"""What a model stores of a backbone's feature that it does not use: a shape, and no value."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.backbone.ids import MISSING, ColumnSpec
from tabtransformer.data.schema import Table
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.settings import ModelSettings


@dataclass(frozen=True)
class Ignored(Feature):
    """Every cell is missing. The encoders' weights still have rows for the ids that it had."""

    role: ClassVar = "ignored"

    source: str  # the column
    counts: list[int]  # per id
    is_ordered: bool

    @classmethod
    def of(cls, feature: Feature) -> Self:
        if isinstance(feature, cls):
            return feature
        shape = feature.id_counts.tolist(), isinstance(feature, Numeric)
        return cls(feature.name, "ignored", feature.column, *shape, head_only=feature.head_only)

    @property
    def column(self) -> str:
        return self.source

    @property
    def heading(self) -> None:
        return None

    @property
    def id_counts(self) -> np.ndarray:
        return np.array(self.counts)

    def spec(self, settings: ModelSettings) -> ColumnSpec:
        missing, rare, *counts = self.counts
        if self.is_ordered:
            return Numeric(self.name, "", missing, [], counts).spec(settings)
        return Categorical(self.name, "", 0, missing, rare, [], counts).spec(settings)

    def exported(self) -> dict[str, Any]:
        return {"column": None}

    @staticmethod
    def check(table: Table, column: str) -> None:
        """It reads no cell."""

    def parse(self, values: pl.Series | pa.Array, column: str) -> int:
        return len(values)

    def encode(self, parsed: int) -> np.ndarray:
        return np.full(parsed, MISSING)

    def trends(self, with_values: bool = False) -> list[np.ndarray]:
        return []

    def conditions(self, labeled: np.ndarray) -> Iterator[tuple[int, int]]:
        return iter(())

    def describe_shift(
        self, expected: np.ndarray, observed: np.ndarray, unseen_example: str | None
    ) -> str:
        return "is ignored"
