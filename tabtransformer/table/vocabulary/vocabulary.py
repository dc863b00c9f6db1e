"""A table's features, the one encoder of its rows, and their file."""

import json
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tabtransformer.ids import MISSING, UNSEEN, ColumnSpec
from tabtransformer.settings import ModelSettings
from tabtransformer.storage import formats
from tabtransformer.table.columns import feature_from
from tabtransformer.table.columns.base import Feature
from tabtransformer.table.frames import frame_columns
from tabtransformer.table.schema import Table
from tabtransformer.table.values import WRITTEN, Columns, as_series, find_mark


@dataclass(frozen=True)
class Vocabulary:
    rows: int
    features: list[Feature]  # by name
    left_out: dict[str, str]  # column: reason
    unused: tuple[str, ...] = ()  # a backbone's columns that a model takes as always missing
    null_values: tuple[str, ...] = ()  # what meant missing in the files that a model was fitted on

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def columns(self) -> list[str]:
        """The columns that the features are read from."""
        return list(dict.fromkeys(feature.column for feature in self._used))

    @property
    def _used(self) -> list[Feature]:
        return [feature for feature in self.features if feature.column not in self.unused]

    def without(self, columns: Iterable[str]) -> Self:
        return replace(self, unused=tuple(sorted({*self.unused, *columns})))

    def check(self, table: Table) -> None:
        """Refuse a table that lacks a column, or in which one is ambiguous."""
        spelled = table.require(self.columns, "needed as features")
        for feature in self._used:
            feature.check(table, spelled[feature.column])
        table.warn_of_gaps(self.columns)

    @cached_property
    def digest(self) -> str:
        """Changes when an id or a count does."""
        entries = [feature.stored() | {"reason": ""} for feature in self.features]
        for entry in entries:
            entry.pop("holds", None)
        return formats.digest(entries, *self.unused)

    def specs(self, settings: ModelSettings) -> list[ColumnSpec]:
        return [feature.spec(settings) for feature in self.features]

    def encode(self, columns: Columns) -> np.ndarray:
        """Return (rows, features) int32 ids."""
        rows = len(columns[self._used[0].column])
        ids = np.full((len(self.features), rows), MISSING, dtype=np.int32)
        parsed_as, parsed = None, None
        for own, feature in zip(ids, self.features if rows else (), strict=False):
            if (column := feature.column) in self.unused:
                continue
            if (column, type(feature)) != parsed_as:  # a column's features are neighbours
                parsed_as, parsed = (column, type(feature)), feature.parse(columns[column], column)
            own[:] = feature.encode(parsed)
            if WRITTEN + column in columns and (unseen := own == UNSEEN).any():
                as_written = feature.encode(feature.parse(columns[WRITTEN + column], column))
                own[unseen] = as_written[unseen]
        return np.ascontiguousarray(ids.T)

    def encode_frame(self, frame: Any) -> np.ndarray:
        """Encode a pandas, polars or Arrow frame. Its other columns are ignored."""
        columns = frame_columns(frame, self.columns)
        ids = self.encode(columns)
        for name, mark in self.marks_in(columns).items():
            message = f"{name!r} holds {mark}, which meant missing in training. Make it null."
            warnings.warn(message, stacklevel=4)
        return ids

    def marks_in(self, columns: Columns) -> dict[str, str]:
        """Return, for each column that holds one of `null_values`, that value."""
        names = self.columns if self.null_values else ()
        found = {name: find_mark(as_series(columns[name]), self.null_values) for name in names}
        return {name: mark for name, mark in found.items() if mark}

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
        head |= {"unused": self.unused, "null_values": self.null_values}
        features = ",\n".join(
            f"    {{\n{block(f.stored(), ' ' * 6)}\n    }}" for f in self.features
        )
        return f'{{\n{block(head, "  ")},\n  "features": [\n{features}\n  ]\n}}\n'

    @classmethod
    def from_json(cls, text: str | bytes, source: str) -> Self:
        document = formats.parse(text, "vocabulary", source)
        features = list(map(feature_from, document["features"]))
        unused, null_values = (tuple(document.get(key, ())) for key in ("unused", "null_values"))
        return cls(document["rows"], features, document["left_out"], unused, null_values)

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
