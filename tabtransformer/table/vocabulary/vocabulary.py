"""A table's features, the one encoder of its rows, and their file."""

import json
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from tabtransformer.ids import UNSEEN, ColumnSpec
from tabtransformer.settings import ModelSettings
from tabtransformer.storage import formats
from tabtransformer.table.columns import feature_from
from tabtransformer.table.columns.base import Feature
from tabtransformer.table.frames import frame_columns
from tabtransformer.table.schema import Table
from tabtransformer.table.values import Columns


@dataclass(frozen=True)
class Vocabulary:
    rows: int
    features: list[Feature]  # by name
    left_out: dict[str, str]  # column: reason

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def columns(self) -> list[str]:
        """The columns that the features are read from."""
        return list(dict.fromkeys(feature.column for feature in self.features))

    def check(self, table: Table) -> None:
        """Refuse a table that lacks a column, or in which one is ambiguous."""
        spelled = table.require(self.columns, "needed as features")
        for feature in self.features:
            feature.check(table, spelled[feature.column])

    @cached_property
    def digest(self) -> str:
        """Changes when an id or a count does."""
        return formats.digest([feature.stored() | {"reason": ""} for feature in self.features])

    def specs(self, settings: ModelSettings) -> list[ColumnSpec]:
        return [feature.spec(settings) for feature in self.features]

    def encode(self, columns: Columns) -> np.ndarray:
        """Return (rows, features) int32 ids."""
        rows = len(columns[self.features[0].column])
        ids = np.empty((len(self.features), rows), dtype=np.int32)
        if rows:
            parsed_as, parsed = None, None
            for own, feature in zip(ids, self.features, strict=True):
                if (feature.column, type(feature)) != parsed_as:  # a column's are neighbours
                    parsed_as = feature.column, type(feature)
                    parsed = feature.parse(columns[feature.column], feature.column)
                own[:] = feature.encode(parsed)
        return np.ascontiguousarray(ids.T)

    def encode_frame(self, frame: Any) -> np.ndarray:
        """Encode a pandas, polars or Arrow frame. Its other columns are ignored."""
        return self.encode(frame_columns(frame, self.columns))

    def count_unseen(self, ids: np.ndarray) -> Counter[str]:
        """Count, per feature that has any, the cells with a rare or unseen category."""
        return +Counter(dict(zip(self.names, (ids == UNSEEN).sum(axis=0).tolist(), strict=True)))

    def to_json(self) -> str:
        """Return JSON with each list on one line, so that a column fits on a screen."""

        def block(fields: dict[str, Any], indent: str) -> str:
            return ",\n".join(
                f'{indent}"{key}": {json.dumps(value, ensure_ascii=False)}'
                for key, value in fields.items()
            )

        head = formats.stamp("vocabulary") | {"rows": self.rows, "left_out": self.left_out}
        features = ",\n".join(
            f"    {{\n{block(f.stored(), ' ' * 6)}\n    }}" for f in self.features
        )
        return f'{{\n{block(head, "  ")},\n  "features": [\n{features}\n  ]\n}}\n'

    @classmethod
    def from_json(cls, text: str | bytes, source: str) -> Self:
        document = formats.parse(text, "vocabulary", source)
        features = list(map(feature_from, document["features"]))
        return cls(document["rows"], features, document["left_out"])

    def __getstate__(self) -> dict[str, Any]:
        return {"json": self.to_json()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "json" in state:
            loaded = self.from_json(state["json"], "The pickle")
        else:
            features = list(map(_feature_of_0_1, state["features"]))
            loaded = type(self)(state["rows"], features, state["left_out"])
        self.__dict__.update(vars(loaded))


def _feature_of_0_1(pickled: Feature) -> Feature:
    """Release 0.1 pickled a feature's attributes: its stored fields, and a cache named `ids`."""
    own = {key: value for key, value in vars(pickled).items() if key != "ids" and value is not None}
    return feature_from(own | {"role": pickled.role})
