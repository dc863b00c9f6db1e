"""What a file format defines: how its files are recognised, and how their rows become parquet.

Pretraining needs rows in any order and on any node, so every stage reads parquet.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pyarrow.parquet as pq

from tabtransformer.table.readers.csv.cells import PatternCounts
from tabtransformer.table.readers.csv.dialect import Dialect


@dataclass(frozen=True)
class File:
    uri: str
    size: int
    mtime_ns: int | None
    partition: tuple[tuple[str, str | None], ...]  # from folders named key=value
    snapshot: str | None = None  # of the Delta or Iceberg table that it belongs to


@dataclass
class Findings:
    """What reading a whole file showed."""

    # What the cells look like, for each column that the format gives no type.
    patterns: dict[str, PatternCounts] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Reader(ABC):
    suffixes: ClassVar[tuple[str, ...]] = ()  # that decide, for a file that may be text

    dialect: Dialect  # the user's settings for the source

    @staticmethod
    @abstractmethod
    def recognises(first_bytes: bytes) -> bool:
        """Say whether a file that begins so is of this format."""

    @abstractmethod
    def as_parquet(self, file: File, folder: str) -> str:
        """Return the URI of the file's rows as parquet. A copy belongs in `folder`."""

    def settings(self) -> dict[str, Any] | None:
        """Return what shapes the rows besides the file, for the table's fingerprint."""
        return None

    def findings(self, footer: pq.FileMetaData) -> Findings:
        return Findings()

    def explain(self, file: File, examples: Mapping[str, Sequence[str]]) -> str:
        """After a failure, return a sentence on the settings that may mend it, after a space.

        `examples` has, by column, cells that could not be read.
        """
        return ""
