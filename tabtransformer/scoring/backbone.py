"""A vocabulary with its pretrained encoders."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tabtransformer.model.encoder import Encoders
from tabtransformer.model.inference import in_batches
from tabtransformer.scoring import bundle
from tabtransformer.settings import ModelSettings, Recipe
from tabtransformer.table.vocabulary import Vocabulary


@dataclass(frozen=True, repr=False, eq=False)
class Backbone:
    vocabulary: Vocabulary
    encoders: Encoders
    recipe: Recipe
    lineage: dict[str, str] = field(default_factory=dict)
    source: str = "memory"  # the registry version or the folder that it was loaded from
    # For the report: `curves`, each loss as [step, value] pairs, and columns' `predictability`.
    pretraining: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.encoders.eval()

    def __repr__(self) -> str:
        return f"Backbone({self.source}, {len(self.vocabulary.features)} features)"

    @property
    def width(self) -> int:
        return self.encoders.width

    def embed(self, frame: Any) -> np.ndarray:
        """Return (rows, width): each encoder's contextual embeddings of a row, end to end."""
        return in_batches(self.encoders, self.vocabulary.encode_frame(frame))

    def output_table(self, ids: np.ndarray) -> pa.Table:
        """Return the embeddings of encoded rows as one column, `embedding`."""
        flat = in_batches(self.encoders, ids).ravel()
        return pa.table({"embedding": pa.FixedSizeListArray.from_arrays(flat, self.width)})

    def untrained(self, seed: int) -> Self:
        """Return the same network with the weights that pretraining starts from."""
        encoders = build_encoders(describe_encoders(self.encoders), self.vocabulary, seed)
        return replace(self, encoders=encoders, lineage={}, source="untrained", pretraining={})

    def save(self, folder: str | Path) -> None:
        manifest = describe_encoders(self.encoders) | {
            "recipe": self.recipe,
            "lineage": self.lineage,
            "pretraining": self.pretraining,
        }
        bundle.write(Path(folder), "backbone", manifest, self.vocabulary, self.encoders)

    @classmethod
    def load(cls, folder: str | Path, source: str | None = None) -> Self:
        source = source or str(folder)
        manifest, vocabulary, weights = bundle.read(Path(folder), "backbone", source)
        encoders = build_encoders(manifest, vocabulary)
        encoders.load_state_dict(weights)
        recipe, lineage = manifest["recipe"], manifest["lineage"]
        return cls(vocabulary, encoders, recipe, lineage, source, manifest.get("pretraining", {}))


def describe_encoders(encoders: Encoders) -> dict[str, Any]:
    return {"model": asdict(encoders.settings), "encoders": list(encoders.members)}


def build_encoders(manifest: dict[str, Any], vocabulary: Vocabulary, seed: int = 0) -> Encoders:
    settings = ModelSettings(**manifest["model"])
    return Encoders(vocabulary.id_counts(), settings, manifest["encoders"], seed)
