"""What a column kind defines: a counter for the unlabeled rows, and the feature that it builds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN, ColumnSpec
from tabtransformer.data.schema import Column, Table
from tabtransformer.settings import ModelSettings, VocabularySettings

DRIFT_BINS = 10


@dataclass(frozen=True)
class Feature(ABC):
    """One input of the model: it gives each cell of a column an id. Its fields are stored."""

    role: ClassVar[str]  # the key of `data` that lists such columns
    is_time: ClassVar = False

    name: str
    reason: str  # for its role, in words for the user
    head_only: bool = field(default=False, kw_only=True)  # the encoders have no token for it

    @property
    def heading(self) -> str | None:
        """What users see it as; None if another feature stands for it."""
        return self.name

    @property
    def attachments(self) -> dict[str, bytes]:
        """Files, by name, that are stored beside vocabulary.json."""
        return {}

    def with_attachments(self, read: Callable[[str], bytes]) -> Self:
        return self

    def shipped(self) -> Self:
        """Return it as backbones, models and exports store it. It gives the same ids."""
        return self

    def drift_bins(self) -> np.ndarray:
        """Return, per id, one of the groups in which two tables' shares are compared."""
        held = self.id_counts[FIRST_VALUE:]
        of_values = (held.cumsum() - held) * DRIFT_BINS // max(held.sum(), 1)
        return np.concatenate([[MISSING, UNSEEN], FIRST_VALUE + of_values])

    @property
    def column(self) -> str:
        """The column that it is read from."""
        return self.name

    @property
    @abstractmethod
    def id_counts(self) -> np.ndarray:
        """How many unlabeled rows hold each id."""

    def stored(self) -> dict[str, Any]:
        """Return its entry of vocabulary.json."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        if not self.head_only:  # so that earlier vocabularies keep their digests
            del own["head_only"]
        return {"name": self.name, "role": self.role} | own

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self | None:
        """Return the feature of such an entry; None if it is another kind's."""
        own = {key: value for key, value in stored.items() if key != "role"}
        return cls(**own) if stored["role"] == cls.role else None

    @staticmethod
    @abstractmethod
    def check(table: Table, column: str) -> None:
        """Refuse a column that cannot be read as this kind, before any row is."""

    @abstractmethod
    def parse(self, values: pl.Series | pa.Array, column: str) -> Any:
        """Return what `encode` takes. The features of one column share the result."""

    @abstractmethod
    def encode(self, parsed: Any) -> np.ndarray:
        """Return each row's id."""

    @abstractmethod
    def spec(self, settings: ModelSettings) -> ColumnSpec:
        """Say how its ids are embedded. Stored backbones rebuild this, so it is their format."""

    @abstractmethod
    def trends(self, with_values: bool = False) -> list[np.ndarray]:
        """Return numbers per id that a label may rise or fall with; none if ids have no order."""

    @abstractmethod
    def conditions(self, labeled: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yield ranges of ids, ends included, at which a label may step. Takes labeled ids."""

    @abstractmethod
    def exported(self) -> dict[str, Any]:
        """Return its entry of encoding.json, which `scoring/standalone.py` reads."""

    @abstractmethod
    def describe_shift(
        self, expected: np.ndarray, observed: np.ndarray, unseen_example: str | None
    ) -> str:
        """Say how some rows' shares of the ids differ from the unlabeled rows'."""

    def stretches(self, most: int) -> tuple[np.ndarray, list[str]]:
        """Cut its ids into a few for a chart. Returns each id's number or -1, and their names."""
        return np.full(len(self.id_counts), -1), []

    def describe_unseen(self, example: str) -> str:
        return f"such as {example[:40]!r}"


class Cause(Enum):
    LABEL = auto()
    IGNORED = auto()
    NESTED = auto()
    UNINFORMATIVE = auto()
    IDENTIFIER = auto()  # or free text


@dataclass(frozen=True)
class LeftOut:
    """Why a column gives no feature."""

    cause: Cause
    reason: str  # in words for the user


def uninformative(distinct: int, missing: int) -> LeftOut | None:
    if distinct == 0:
        return LeftOut(Cause.UNINFORMATIVE, "always empty")
    if distinct == 1 and not missing:
        return LeftOut(Cause.UNINFORMATIVE, "constant")
    return None


@dataclass(frozen=True)
class ColumnCounter(ABC):
    """One column's counts over some rows.

    They take bounded memory, and merge to the same result in any order and grouping.
    """

    feature: ClassVar[type[Feature]]
    counted_as: ClassVar[str]  # part of the vocabulary stage's identity

    name: str
    listed: bool  # the user gave its role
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
        """The features that it may build."""
        return [self.name]

    @property
    def is_open(self) -> bool:
        """False once more rows cannot change the outcome."""
        return True

    def may_close(self, counted_rows: int, table_rows: int) -> bool:
        """Say whether counting `max_distinct` more rows is likely to settle the outcome."""
        return False

    @property
    def remark(self) -> str | None:
        """What the user may not expect of the counted rows. It goes on from "the column holds"."""
        return None

    @abstractmethod
    def adding(self, values: pa.ChunkedArray) -> Self: ...

    @abstractmethod
    def merge(self, other: Self) -> Self: ...

    @abstractmethod
    def emptied(self) -> Self:
        """Drop the counts, and keep what holds for any table that has these rows."""

    @abstractmethod
    def build(self) -> Mapping[str, Feature | LeftOut]:
        """Return, by name, the features of all the rows that were counted."""
