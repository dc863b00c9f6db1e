"""What a backbone stores of the table that it was pretrained on, to tell later what is new."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import torch

from tabtransformer.heads.base import Weights


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.int32)


@dataclass(frozen=True, eq=False)
class Seen:
    """A table's state at one pretraining. It holds no cell, only digests and hashes."""

    rows: int
    shards: list[list[str]]  # for each, a digest of its name and one of its state
    events: dict[str, tuple[str, int]] = field(default_factory=dict)  # each's fingerprint and rows
    as_of: str | None = None
    settings: str | None = None  # a digest of those that decide the features and the network
    hashes: np.ndarray = field(default_factory=_no_hashes)  # of all rows' ids, or of a sample's
    held_out: np.ndarray = field(default_factory=_no_hashes)  # of the rows that were held out

    @property
    def is_complete(self) -> bool:
        """Whether every row has its hash here."""
        return len(self.hashes) == self.rows

    def stored(self) -> tuple[dict[str, Any], Weights]:
        """Return its entry in a manifest, and its arrays."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        return own, {name: torch.tensor(own.pop(name)) for name in ("hashes", "held_out")}

    @classmethod
    def from_stored(cls, entry: dict[str, Any], arrays: Weights) -> Self:
        events = {name: tuple(own) for name, own in entry["events"].items()}
        read: dict[str, Any] = {name: own.numpy() for name, own in arrays.items()}
        read["events"] = events
        return cls(**entry | read)
