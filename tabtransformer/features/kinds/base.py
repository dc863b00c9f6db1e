"""What a column kind defines: a counter for the unlabeled rows, and the feature that it builds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.backbone.ids import UNSEEN, ColumnSpec
from tabtransformer.data.schema import Column, Table
from tabtransformer.data.values import as_series
from tabtransformer.errors import UserError
from tabtransformer.settings import ModelSettings, VocabularySettings

ReadFile = Callable[[str], bytes]  # returns, by name, a file that lies beside vocabulary.json


@dataclass(frozen=True)
class Feature(ABC):
    """One input of the model: it gives each cell of a column an id. Its fields are stored."""

    role: ClassVar[str]  # what users and vocabulary.json call this kind
    unstored: ClassVar[tuple[str, ...]] = ()  # the fields that vocabulary.json leaves out

    name: str
    reason: str  # why the column has this role, in words for the user
    head_only: bool = field(default=False, kw_only=True)  # the encoders have no token for it

    @property
    def column(self) -> str:
        """The column that the feature is read from."""
        return self.name

    @property
    def heading(self) -> str | None:
        """The name that users see; None if the feature is shown as a part of another."""
        return self.name

    @property
    @abstractmethod
    def id_counts(self) -> np.ndarray:
        """How many unlabeled rows hold each id."""

    @staticmethod  # noqa: B027
    def check(table: Table, column: str) -> None:
        """Refuse, before any row is read, a column that cannot be of this kind."""

    def check_scale(self, table: Table, column: str) -> None:  # noqa: B027
        """Refuse a column whose cells would fit this feature far better if read another way."""

    def parse(self, values: pl.Series | pa.Array, column: str) -> Any:
        """Convert raw cells to what `encode` takes. The features of one column share the result."""
        return as_series(values)

    @abstractmethod
    def encode(self, parsed: Any) -> np.ndarray:
        """Return each row's id."""

    def decode(self, ids: np.ndarray) -> pl.Series:
        """Return for each id a typical cell that has it, in the column's own units.

        It is null for missing and unseen, and where an id stands for no one cell, as in text.
        """
        return pl.repeat(None, len(ids), eager=True).alias("")

    @abstractmethod
    def spec(self, settings: ModelSettings) -> ColumnSpec:
        """Say how the ids are embedded. Stored weights depend on this, so it must never change."""

    def earlier_ids(self, earlier: Self) -> np.ndarray:
        """Return for each id the one that its cells had before the feature grew."""
        ids = np.arange(len(self.id_counts))
        return np.where(ids < len(earlier.id_counts), ids, UNSEEN)

    def stored(self) -> dict[str, Any]:
        """Return the feature's entry in vocabulary.json."""
        own = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in self.unstored}
        if not self.head_only:  # a token's entry has no such key, and digests cover the keys
            del own["head_only"]
        return {"name": self.name, "role": self.role} | own

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], read: ReadFile) -> Self | None:
        """Return the feature of an entry in vocabulary.json; None if it is another kind's."""
        own = {key: value for key, value in stored.items() if key != "role"}
        return cls(**own) if stored["role"] == cls.role else None

    @property
    def attachments(self) -> dict[str, bytes]:
        """The files, by name, that the feature needs beside vocabulary.json."""
        return {}

    def shipped(self) -> Self:
        """Return the feature as backbones, models and exports store it. It gives the same ids."""
        return self

    def exported(self) -> dict[str, Any]:
        """Return the feature's entry in encoding.json, which `scoring/standalone.py` reads."""
        raise UserError(f"The {self.role} column {self.column!r} cannot be exported.")


@dataclass(frozen=True)
class LeftOut:
    """Why a column gives no feature."""

    reason: str  # in words for the user
    is_id: bool = False  # or free text


def uninformative(distinct: int, missing: int) -> LeftOut | None:
    """Leave out a column whose cells are all the same; return None for any other."""
    if distinct == 0:
        return LeftOut("always empty")
    if distinct == 1 and not missing:
        return LeftOut("constant")
    return None


@dataclass(frozen=True)
class ColumnCounter(ABC):
    """One column's counts over some rows, from which its features are built.

    Counts take bounded memory, and merge to the same result in any order and grouping.
    """

    feature: ClassVar[type[Feature]]
    counted_as: ClassVar[str]  # part of the vocabulary stage's identity

    name: str
    listed: bool  # the user gave the column's role
    settings: VocabularySettings

    @staticmethod
    @abstractmethod
    def recognises(column: Column, role: str | None) -> bool:
        """Say whether a column is of this kind. `role` is the one that the user gave, if any."""

    @classmethod
    def empty(cls, table: Table, name: str, listed: bool, settings: VocabularySettings) -> Self:
        return cls(name, listed, settings)

    @property
    def feature_names(self) -> list[str]:
        """The names of the features that `build` may return."""
        return [self.name]

    @property
    def is_open(self) -> bool:
        """False once more rows cannot change the outcome."""
        return True

    def may_close(self, counted_rows: int, table_rows: int) -> bool:
        """Say whether the column is likely to exceed `max_distinct` values, ending its count."""
        return False

    @property
    def remark(self) -> str | None:
        """A warning about the counted cells, worded to follow "The column holds"."""
        return None

    @abstractmethod
    def adding(self, values: pa.ChunkedArray) -> Self: ...

    @abstractmethod
    def merge(self, other: Self) -> Self: ...

    @abstractmethod
    def emptied(self) -> Self:
        """Drop the counts, but keep what no further rows can change, such as "this is an id"."""

    @abstractmethod
    def build(self) -> Mapping[str, Feature | LeftOut]:
        """Return, by name, the features of all the rows that were counted."""
