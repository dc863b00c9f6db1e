"""A table's features, and the JSON file that stores them. `encoding` applies them to rows."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import groupby
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer import migrations
from tabtransformer.backbone.ids import MISSING, UNSEEN, ColumnSpec
from tabtransformer.data.arrays import as_array
from tabtransformer.data.frames import frame_columns
from tabtransformer.data.reading import Batch, batch_rows_for, read_picked, read_sample
from tabtransformer.data.schema import Piece, Table
from tabtransformer.data.values import WRITTEN, Columns, as_series, find_mark, without_marks
from tabtransformer.errors import UserError
from tabtransformer.features import kinds
from tabtransformer.features.kinds.base import Feature, ReadFile
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.kinds.text import Sentence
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
    unused: tuple[str, ...] = ()  # a backbone's columns that a model takes as always missing
    null_values: tuple[str, ...] = ()  # what meant missing in the files that a model was fitted on
    # Maps the digest of a `shipped` vocabulary's content to the digest that it had before.
    known_as: dict[str, str] = field(default_factory=dict)
    # Whether `null_values` are encoded as missing. If not, they count as values, with a warning.
    takes_marks: bool = False

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def columns(self) -> list[str]:
        """The columns that the features are read from."""
        return list(dict.fromkeys(feature.column for feature in self._used))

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

    @property
    def _used(self) -> list[Feature]:
        return [feature for feature in self.features if feature.column not in self.unused]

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
        return replace(shipped, known_as={shipped._content_digest: self.digest})

    def check(self, table: Table) -> None:
        """Refuse a table that lacks a column, or in which one is ambiguous."""
        spelled = table.require(self.columns, "needed as features")
        for feature in self._used:
            feature.check(table, spelled[feature.column])
        table.warn_of_gaps(self.columns)

    @property
    def digest(self) -> str:
        """A hash that changes when an id or a count does. Being `shipped` does not change it."""
        return self.known_as.get(self._content_digest, self._content_digest)

    @cached_property
    def _content_digest(self) -> str:
        entries = [feature.stored() | {"reason": ""} for feature in self.features]
        for entry in entries:
            entry.pop("holds", None)  # like the reason, it changes no id
        return formats.digest(entries, *self.unused)

    def specs(self, settings: ModelSettings) -> list[ColumnSpec]:
        return [replace(f.spec(settings), is_token=not f.head_only) for f in self.features]

    @cached_property
    def _parsed_together(self) -> dict[tuple[str, type[Feature]], list[int]]:
        places = defaultdict(list)
        for place, feature in enumerate(self.features):
            if feature.column not in self.unused:
                places[feature.column, type(feature)].append(place)
        return dict(places)

    def encode(self, columns: Columns) -> np.ndarray:
        """Return (rows, features) int32 ids."""
        rows = len(columns[self._used[0].column])
        ids = np.full((len(self.features), rows), MISSING, dtype=np.int32)
        for (column, _), places in self._parsed_together.items() if rows else ():
            parse = self.features[places[0]].parse
            parsed = parse(self.cells_of(columns, column), column)
            for place in places:
                own, feature = ids[place], self.features[place]
                own[:] = feature.encode(parsed)
                if WRITTEN + column in columns and (unseen := own == UNSEEN).any():
                    own[unseen] = feature.encode(parse(columns[WRITTEN + column], column))[unseen]
        return np.ascontiguousarray(ids.T)

    def cells_of(self, columns: Columns, name: str) -> pl.Series | pa.Array:
        """Return a column of a batch, with null for the marks that meant missing in training."""
        if not (self.takes_marks and self.null_values):
            return columns[name]
        return without_marks(as_series(columns[name]), self.null_values)

    def encode_frame(self, frame: Any) -> np.ndarray:
        """Encode a pandas, polars or Arrow frame. Its other columns are ignored."""
        ids = self.encode(columns := frame_columns(frame, self.columns))
        for name, mark in self.marks_in(columns).items():
            message = f"{name!r} holds {mark}, which meant missing in training. Make it null."
            warnings.warn(message, stacklevel=4)
        return ids

    def marks_in(self, columns: Columns) -> dict[str, str]:
        """Return, by column, a mark that meant missing in training but is encoded as a value."""
        names = self.columns if self.null_values and not self.takes_marks else ()
        found = {name: find_mark(as_series(columns[name]), self.null_values) for name in names}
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

    def parse(self, values: pl.Series | pa.Array, column: str) -> int:
        return len(values)

    def encode(self, parsed: int) -> np.ndarray:
        return np.full(parsed, MISSING)

    def spec(self, settings: ModelSettings) -> ColumnSpec:
        missing, rare, *counts = self.counts
        if self.is_ordered:
            return Numeric(self.name, "", missing, [], counts).spec(settings)
        return Categorical(self.name, "", 0, missing, rare, [], counts).spec(settings)

    def exported(self) -> dict[str, Any]:
        return {"column": None}


def _feature_from(stored: dict[str, Any], read: ReadFile) -> Feature:
    every: list[type[Feature]] = [Ignored, Sentence, *(kind.feature for kind in kinds.KINDS)]
    for kind in every:
        if feature := kind.from_stored(stored, read):
            return feature
    raise UserError(
        f"The column {stored['name']!r} has the unknown role {stored['role']!r}. "
        "Upgrade tabtransformer."
    )


JOINED_ROWS = 16_384


def sample_ids(table: Table, vocabulary: Vocabulary, rows: int, seed: int) -> np.ndarray:
    """Return the (rows, features) ids of a fair sample of about so many rows, in random order."""
    batches = read_sample(table.sample(rows, seed), vocabulary.columns)
    ids = np.concatenate(list(_encoded(batches, vocabulary)))
    return ids[np.random.RandomState(seed).permutation(len(ids))]


def encoded(pieces: Iterable[Piece], vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """Yield the ids of the pieces' rows, in order, a bounded number of cells at a time."""
    names, size = vocabulary.columns, batch_rows_for(vocabulary.columns)
    return _encoded((b for piece in pieces for b in read_picked(piece, names, size)), vocabulary)


def _encoded(batches: Iterable[Batch], vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    enough = min(batch_rows_for(vocabulary.columns), JOINED_ROWS)
    return map(vocabulary.encode, _joined(batches, enough))


def _joined(batches: Iterable[Batch], enough: int) -> Iterator[Batch]:
    """Join small batches of the same types. Encoding has a fixed cost of thousands of rows."""

    def whole(parts: list[Batch]) -> Batch:
        if len(parts) == 1:
            return parts[0]
        return {name: pa.concat_arrays([part[name] for part in parts]) for name in parts[0]}

    def plain(batch: Batch) -> Batch:
        """A few rows would hold on to their whole dictionary."""
        arrays = {name: as_array(values) for name, values in batch.items()}
        return {
            name: values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
            for name, values in arrays.items()
        }

    def length(batch: Batch) -> int:
        return len(next(iter(batch.values())))

    ready = (batch if length(batch) >= enough else plain(batch) for batch in batches)
    for _, alike in groupby(ready, lambda batch: {n: values.type for n, values in batch.items()}):
        held, rows = [], 0
        for batch in alike:
            held.append(batch)
            if (rows := rows + length(batch)) >= enough:
                yield whole(held)
                held, rows = [], 0
        if held:
            yield whole(held)
