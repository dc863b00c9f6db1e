"""A fine-tuned model: all that it takes to score raw rows."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tabtransformer.model.heads import Classifier
from tabtransformer.model.inference import in_batches
from tabtransformer.scoring import bundle
from tabtransformer.scoring.backbone import build_encoders, describe_encoders
from tabtransformer.table.target import Target
from tabtransformer.table.vocabulary import Vocabulary


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    vocabulary: Vocabulary
    network: Classifier
    target: Target
    lineage: dict[str, str]

    def __post_init__(self) -> None:
        self.network.eval()

    def __repr__(self) -> str:
        return f"Model(classes={self.target.classes}, backbone={self.lineage.get('backbone')})"

    @property
    def classes_(self) -> np.ndarray:
        return np.array(self.target.classes)

    def predict_proba(self, frame: Any) -> np.ndarray:
        """Return (rows, classes) probabilities, in the order of `classes_`."""
        return self.probabilities(self.vocabulary.encode_frame(frame))

    def predict(self, frame: Any) -> np.ndarray:
        """Return each row's most probable class, in the label's own values."""
        return self.classes_[self.predict_proba(frame).argmax(axis=1)]

    def probabilities(self, ids: np.ndarray) -> np.ndarray:
        return in_batches(lambda batch: self.network(batch).double().softmax(dim=1), ids)

    def output_table(self, ids: np.ndarray) -> pa.Table:
        """Return what `predict` and MLflow give for encoded rows."""
        probabilities, classes = self.probabilities(ids), self.target.classes
        columns = {"prediction": pa.array(classes).take(probabilities.argmax(axis=1))}
        if self.target.positive is not None:
            columns["probability"] = probabilities[:, self.target.positive]
        else:
            columns |= {f"probability_{c}": probabilities[:, i] for i, c in enumerate(classes)}
        return pa.table(columns)

    def save(self, folder: str | Path) -> None:
        manifest = describe_encoders(self.network.encoders) | {
            "head": self.network.head_kind,
            "target": asdict(self.target),
            "lineage": self.lineage,
        }
        bundle.write(Path(folder), "model", manifest, self.vocabulary, self.network)

    @classmethod
    def load(cls, folder: str | Path, source: str | None = None) -> Self:
        manifest, vocabulary, weights = bundle.read(Path(folder), "model", source or str(folder))
        target = Target(**manifest["target"])
        encoders = build_encoders(manifest, vocabulary)
        network = Classifier(encoders, manifest["head"], len(target.classes))
        network.load_state_dict(weights)
        return cls(vocabulary, network, target, manifest["lineage"])
