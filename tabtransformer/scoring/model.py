"""A fine-tuned model: all that it takes to score raw rows."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from torch import nn

from tabtransformer.errors import UserError
from tabtransformer.model.gp_head import GaussianProcessHead
from tabtransformer.model.heads import Network, new_head
from tabtransformer.model.isolation import default_settings
from tabtransformer.scoring import pickles
from tabtransformer.scoring.backbone import Backbone, build_encoders, describe_encoders
from tabtransformer.scoring.bundle import Bundle, naming_damage
from tabtransformer.scoring.link import Link
from tabtransformer.settings import Recipe
from tabtransformer.storage import formats
from tabtransformer.table.target import Target
from tabtransformer.table.vocabulary import Vocabulary


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A fine-tuned model, as `load_model` returns it and as an estimator's `model_`.

    Example:
        model = load_model("models:/churn-500/latest")
        model.predict_proba(polars.read_parquet("new.parquet"))
    """

    vocabulary: Vocabulary
    network: Network
    target: Target
    link: Link
    lineage: dict[str, str]

    def __post_init__(self) -> None:
        self.network.eval()

    def __repr__(self) -> str:
        label = f"{self.target.task} of {self.target.name!r}"
        return f"Model({label}, backbone={self.lineage.get('backbone')})"

    @property
    def backbone(self) -> Backbone:
        """The model's own encoders: its backbone's, unless the `mlp` head has tuned them."""
        encoders = self.network.encoders
        recipe: Recipe = "default" if encoders.settings.numeric_tokens else "paper"
        return Backbone(self.vocabulary, encoders, recipe)

    @property
    def classes_(self) -> np.ndarray:
        """The label's classes, sorted, in its own type. Empty for a regression."""
        return np.array(self.target.classes)

    @default_settings()
    def predict_proba(self, frame: Any) -> np.ndarray:
        """Return each row's probability of each class.

        Args:
            frame: A pandas, polars or Arrow frame. Columns are matched by name.

        Returns:
            An array of (rows, classes), in the order of `classes_`.

        Example:
            chances = dict(zip(model.classes_, model.predict_proba(new).T))
        """
        if not self.target.classes:
            raise UserError("A regression has no probabilities. Call predict.")
        return self.predict_encoded(self.vocabulary.encode_frame(frame))

    @default_settings()
    def predict(self, frame: Any) -> np.ndarray:
        """Return each row's most probable class or, for a regression, its expected value.

        Args:
            frame: A pandas, polars or Arrow frame. Columns are matched by name.

        Returns:
            An array of (rows,), in the label's own values.

        Example:
            leaving = new.filter(model.predict(new) == "yes")
        """
        predicted = self.predict_encoded(self.vocabulary.encode_frame(frame))
        return self.classes_[predicted.argmax(axis=1)] if self.target.classes else predicted

    def predict_encoded(self, ids: np.ndarray) -> np.ndarray:
        """Return (rows, classes) probabilities, or (rows,) values."""
        return self.link.predict(self.network, ids)

    @default_settings()
    def output_table(self, ids: np.ndarray) -> pa.Table:
        """Return what `predict` and MLflow give for encoded rows."""
        predicted, classes = self.predict_encoded(ids), self.target.classes
        if not classes:
            return pa.table({"prediction": predicted})
        columns = {"prediction": pa.array(classes).take(predicted.argmax(axis=1))}
        if self.target.positive is not None:
            columns["probability"] = predicted[:, self.target.positive]
        else:
            columns |= {f"probability_{c}": predicted[:, i] for i, c in enumerate(classes)}
        return pa.table(columns)

    def save(self, folder: str | Path) -> None:
        """Write a folder that `load_model`, `predict` and `export` open.

        Args:
            folder: A local path. It is created if need be.

        Example:
            classifier.model_.save("my-model")
        """
        self._to_bundle().write(Path(folder))

    @classmethod
    def load(cls, folder: str | Path, source: str | None = None) -> Self:
        source = source or str(folder)
        with naming_damage(source):
            return cls._from_bundle(Bundle.read(Path(folder), "model", source))

    def _to_bundle(self) -> Bundle:
        manifest = formats.stamp("model") | describe_encoders(self.network.encoders)
        manifest |= {
            "head": self.network.head_kind,
            "target": asdict(self.target),
            "link": asdict(self.link),
            "lineage": self.lineage,
        }
        return Bundle(manifest, self.vocabulary, self.network.state_dict())

    @classmethod
    @default_settings()
    def _from_bundle(cls, bundle: Bundle) -> Self:
        manifest, vocabulary, weights = bundle.manifest, bundle.vocabulary, bundle.weights
        link, kind = Link(**manifest["link"]), manifest["head"]
        encoders = build_encoders(manifest, vocabulary)
        head: nn.Module
        if kind == "gp":  # its shapes depend on the labeled rows
            own = {k.removeprefix("head."): v for k, v in weights.items() if k.startswith("head.")}
            head = GaussianProcessHead(vocabulary.specs(encoders.settings), **own)
        else:
            head = new_head(kind, encoders, link.outputs)
        network = Network(encoders, kind, head)
        network.load_state_dict(weights)
        return cls(vocabulary, network, Target(**manifest["target"]), link, manifest["lineage"])

    def __getstate__(self) -> dict[str, Any]:
        return pickles.state_of(self._to_bundle())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(vars(self._from_bundle(pickles.pop_bundle(state, "model"))))
