"""A table's features, and the JSON file that stores them. `encoding` applies them to rows."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer import migrations
from tabtransformer.backbone.ids import MISSING, ColumnSpec
from tabtransformer.data.arrays import parents_of
from tabtransformer.data.schema import Table
from tabtransformer.data.values import Columns, as_series, find_mark, without_marks
from tabtransformer.errors import UserError
from tabtransformer.features import kinds
from tabtransformer.features.kinds.base import Feature, ReadFile
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.lists import Length
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.kinds.summaries import Mix
from tabtransformer.features.kinds.text import Sentence
from tabtransformer.features.kinds.words import Member, Word
from tabtransformer.features.shortcuts import Shortcut, shortcut_for
from tabtransformer.related.relations import Relations
from tabtransformer.settings import ModelSettings
from tabtransformer.storage import formats


def _no_file(name: str) -> bytes:
    raise FileNotFoundError(name)


@dataclass(frozen=True)
class Vocabulary:
    """The features that were counted from a table, and the columns that were left out."""

    rows: int
    features: list[Feature]  # by name
    left_out: dict[str, str]  # column: reason
    unused: tuple[str, ...] = ()  # a backbone's masked columns, which are always missing
    null_values: tuple[str, ...] = ()  # what meant missing in the files that a model was fitted on
    # Maps the digest of a `shipped` vocabulary's content to the digest that it had before.
    known_as: dict[str, str] = field(default_factory=dict)
    # Whether `null_values` are encoded as missing. If not, they count as values, with a warning.
    takes_marks: bool = False
    relations: Relations | None = None  # how related tables add some of the `columns`

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def columns(self) -> list[str]:
        """The columns that the features are read from."""
        return list(dict.fromkeys(f.column for f in self.features if f.column not in self.unused))

    @cached_property
    def shortcuts(self) -> dict[str, list[tuple[int, Shortcut | None]]]:
        """For each of the `columns`, the places of its features, and their shortcuts."""
        found: dict[str, list[tuple[int, Shortcut | None]]] = {name: [] for name in self.columns}
        for place, feature in enumerate(self.features):
            if feature.column in found:
                found[feature.column].append((place, shortcut_for(feature, self.null_values)))
        return found

    @property
    def own_columns(self) -> list[str]:
        """The columns that rows must have, before related tables add the others."""
        if not self.relations:
            return self.columns
        outputs = self.relations.outputs
        own = (name for name in self.columns if name not in outputs)
        return list(dict.fromkeys([*own, *self.relations.needs]))

    @cached_property
    def used_relations(self) -> Relations | None:
        """The relations without the tables that give no feature, and without masked columns."""
        if not (self.relations and (used := self.relations.outputs.keys() & self.columns)):
            return None
        return (self.relations.reading_for(used) if self.unused else self.relations).only(used)

    @property
    def size(self) -> int:
        """How many features users see. A text's directions count as one."""
        return sum(feature.heading is not None for feature in self.features)

    @property
    def roles(self) -> dict[str, str]:
        """Each column's role. Text that also has categories is text."""
        by_role = sorted(self.features, key=lambda feature: feature.role)
        roles = {feature.column: feature.role for feature in by_role}
        return {feature.column: roles[feature.column] for feature in self.features}

    @property
    def attachments(self) -> dict[str, bytes]:
        """The files, by name, that belong beside vocabulary.json."""
        return {name: file for each in self.features for name, file in each.attachments.items()}

    def for_pretraining(self) -> Self:
        """Return the vocabulary without the features that only a head takes."""
        return replace(self, features=[each for each in self.features if not each.head_only])

    def adding(self, features: Iterable[Feature]) -> Self:
        every = sorted([*self.features, *features], key=lambda feature: feature.name)
        columns = {feature.column for feature in every}
        left_out = {name: why for name, why in self.left_out.items() if name not in columns}
        return replace(self, features=every, left_out=left_out)

    def without(self, columns: Iterable[str]) -> Self:
        """Return a vocabulary that never reads these columns, and takes them as missing."""
        return replace(self, unused=tuple(sorted({*self.unused, *columns})))

    def shipped(self) -> Self:
        """Return the form that models store: no values of unused columns, and hashed words."""
        features = [
            Ignored.of(each) if each.column in self.unused else each.shipped()
            for each in self.features
        ]
        if features == self.features:
            return self
        shipped = replace(self, features=features)
        if self.unused:
            shipped = replace(shipped, relations=self.used_relations)
        return replace(shipped, known_as={shipped._content_digest: self.digest})

    def check(self, table: Table) -> None:
        """Refuse a table that lacks a column, or in which one is ambiguous."""
        # A struct that is null in every row has no fields in a file. They are all missing.
        empty = {name for name, own in table.columns.items() if not own.value_types}
        needed = [n for n in self.columns if n in table.columns or empty.isdisjoint(parents_of(n))]
        spelled = table.require(needed, "needed as features")
        for feature in self.features:
            if feature.column in spelled:
                feature.check(table, spelled[feature.column])
                feature.check_scale(table, spelled[feature.column])
        table.warn_of_gaps(self.columns)

    @property
    def digest(self) -> str:
        """A hash of the ids and counts. The stripped copy that a model stores has the same one."""
        return self.known_as.get(self._content_digest, self._content_digest)

    @cached_property
    def _content_digest(self) -> str:
        entries = [feature.stored() | {"reason": ""} for feature in self.features]
        for entry in entries:
            for key in ("holds", "takes_markers", "typical"):  # they change no counted id
                entry.pop(key, None)
        related = [self.relations.digest] if self.relations else []
        return formats.digest(entries, *self.unused, *related)

    def specs(self, settings: ModelSettings) -> list[ColumnSpec]:
        return [replace(f.spec(settings), is_token=not f.head_only) for f in self.features]

    def cells_of(self, columns: Columns, name: str) -> pl.Series | pa.Array:
        """Return a column of a batch, with null for the marks that meant missing in training."""
        if not (self.takes_marks and self.null_values):
            return columns[name]
        return without_marks(as_series(columns[name]), self.null_values)

    def marks_in(self, columns: Columns) -> dict[str, str]:
        """Return, by column, a mark that meant missing in training but is encoded as a value."""
        names = self.columns if self.null_values and not self.takes_marks else ()
        found = {
            n: find_mark(as_series(columns[n]), self.null_values) for n in names if n in columns
        }
        return {name: mark for name, mark in found.items() if mark}

    def to_json(self) -> str:
        """Return JSON with each list on one line, so that a column fits on a screen."""

        def block(fields: dict[str, Any], indent: str) -> str:
            return ",\n".join(
                f'{indent}"{key}": {json.dumps(value, ensure_ascii=False)}'
                for key, value in fields.items()
            )

        head = formats.stamp("vocabulary") | {"rows": self.rows, "left_out": self.left_out}
        head |= {"unused": self.unused, "null_values": self.null_values}
        head |= {"known_as": self.known_as, "takes_marks": self.takes_marks}
        head |= {"relations": self.relations.stored()} if self.relations else {}
        features = ",\n".join(
            f"    {{\n{block(f.stored(), ' ' * 6)}\n    }}" for f in self.features
        )
        return f'{{\n{block(head, "  ")},\n  "features": [\n{features}\n  ]\n}}\n'

    @classmethod
    def from_json(cls, text: str | bytes, source: str, read: ReadFile = _no_file) -> Self:
        """Parse vocabulary.json. `read` returns each of the `attachments` by name."""
        document, read = migrations.load(text, "vocabulary", source), cache(read)
        features = [_feature_from(each, read) for each in document["features"]]
        own = {key: document[key] for key in ("rows", "left_out", "known_as", "takes_marks")}
        own |= {key: tuple(document[key]) for key in ("unused", "null_values")}
        if stored := document.get("relations"):
            own["relations"] = Relations.from_stored(stored)
        return cls(features=features, **own)

    def __getstate__(self) -> dict[str, Any]:
        return {"json": self.to_json()} | self.attachments

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(vars(self.from_json(state["json"], "The pickle", state.__getitem__)))


@dataclass(frozen=True)
class Ignored(Feature):
    """What a model stores of a backbone's feature that it does not use: a shape, and no value.

    It reads no cell. The encoders' weights still have rows for the ids that the feature had.
    """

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

    def encode(self, parsed: pl.Series) -> np.ndarray:
        return np.full(len(parsed), MISSING)

    def spec(self, settings: ModelSettings) -> ColumnSpec:
        missing, rare, *counts = self.counts
        if self.is_ordered:
            return Numeric(self.name, "", missing, [], counts).spec(settings)
        return Categorical(self.name, "", 0, missing, rare, [], counts).spec(settings)

    def exported(self) -> dict[str, Any]:
        return {"column": None}


def _feature_from(stored: dict[str, Any], read: ReadFile) -> Feature:
    every: list[type[Feature]] = [
        Ignored,
        Word,
        Member,
        Sentence,
        Length,
        Mix,
        *(kind.feature for kind in kinds.KINDS),
    ]
    for kind in every:
        if feature := kind.from_stored(stored, read):
            return feature
    raise UserError(
        f"The column {stored['name']!r} has the unknown role {stored['role']!r}. "
        "Upgrade tabtransformer."
    )
