"""A fine-tuned model: all that it takes to score raw rows."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa
from torch import Generator, Tensor

from tabtransformer.backbone.runtime import default_settings
from tabtransformer.data.frames import frame_columns, frame_like, keys_of
from tabtransformer.data.values import Columns
from tabtransformer.errors import UserError, listing
from tabtransformer.features.drift import far_cells
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads.base import Link, Network, new_head
from tabtransformer.heads.gp.head import GaussianProcessHead, Uncertainty
from tabtransformer.heads.gp.intervals import Intervals
from tabtransformer.heads.student import Student
from tabtransformer.labels.held_out import FittedRows
from tabtransformer.labels.target import ClassValue, Target
from tabtransformer.scoring.backbone import Backbone, build_encoders, describe_encoders
from tabtransformer.scoring.bundle import Bundle, naming_damage
from tabtransformer.scoring.explanations import Explainer
from tabtransformer.settings import Recipe
from tabtransformer.storage import formats

_UNCERTAINTY, _FITTED = "uncertainty.", "fitted."


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A fine-tuned model, as `load_model` returns it and as an estimator's `model_`.

    Example:
        model = load_model("models:/churn-500/latest")
        model.predict_proba(polars.read_parquet("new.parquet"))
    """

    vocabulary: Vocabulary
    network: Network | Student
    target: Target
    link: Link
    lineage: dict[str, str]
    uncertainty: Uncertainty | None = None  # of the `gp` head
    threshold: float | None = None  # from this probability on, the positive class is predicted
    fitted: FittedRows = field(default_factory=FittedRows)

    def __post_init__(self) -> None:
        self.network.eval()
        if isinstance(self.network, Network) and self.network.uncertainty:
            object.__setattr__(self, "uncertainty", self.network.uncertainty)

    def __repr__(self) -> str:
        label = f"{self.target.task} of {self.target.name!r}"
        return f"Model({label}, backbone={self.lineage.get('backbone')})"

    @property
    def backbone(self) -> Backbone:
        """The model's own encoders: its backbone's, unless the `mlp` head has tuned them."""
        if isinstance(self.network, Student):
            raise UserError("A model from `export --fast` has no encoders, and so no embeddings.")
        encoders = self.network.encoders
        recipe: Recipe = "default" if encoders.settings.numeric_tokens else "paper"
        return Backbone(self.vocabulary, encoders, recipe)

    @property
    def digest(self) -> str:
        """Changes with anything that is stored of it."""
        return self._to_bundle().digest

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
        """Return each row's class or, for a regression, its expected value.

        The class is the most probable one, unless the model has a `threshold`.

        Args:
            frame: A pandas, polars or Arrow frame. Columns are matched by name.

        Returns:
            An array of (rows,), in the label's own values.

        Example:
            leaving = new.filter(model.predict(new) == "yes")
        """
        predicted = self.predict_encoded(self.vocabulary.encode_frame(frame))
        return self.classes_[self.decide(predicted)] if self.target.classes else predicted

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Return each row's class number."""
        if self.threshold is None or (positive := self.target.positive) is None:
            return probabilities.argmax(axis=1)
        return np.where(probabilities[:, positive] >= self.threshold, positive, 1 - positive)

    def remark_on_flags(self, rows: int, flagged: int, expected: float) -> str | None:
        """Warn of a model with no threshold that all but never says yes, where it should."""
        is_silent = flagged <= expected / 50 and (expected >= 2 or rows >= 100)
        if self.threshold is not None or self.target.positive is None or not is_silent:
            return None
        return (
            f"The model {'hardly ever' if flagged else 'never'} predicts "
            f"{self.target.classes[self.target.positive]!r}: {flagged:,} of {rows:,} rows reach "
            f"the threshold of a half, though it expects about {expected:,.1f} such rows. Rank "
            "them by `probability`, set finetune.threshold, or give `predict --threshold`."
        )

    def with_threshold(self, threshold: float) -> Self:
        self.target.require_two_classes("A threshold")
        if not 0 <= threshold <= 1:
            raise UserError(f"A threshold is a probability, from 0 to 1, not {threshold:g}.")
        return replace(self, threshold=threshold)

    @default_settings()
    def predict_interval(self, frame: Any, level: float = 0.9) -> np.ndarray:
        """Bound each row's value, or its probability. Only the `gp` head can.

        The probability is the positive class's or, with over two classes, the predicted one's.

        Args:
            frame: A pandas, polars or Arrow frame. Columns are matched by name.
            level: How likely the truth is to lie within the bounds.

        Returns:
            An array of (rows, 2): the lower and the upper bound.

        Example:
            low, high = model.predict_interval(new).T
        """
        ids, vocabulary = self.vocabulary.encode_frame(frame), self.vocabulary
        numbers = [name for name, role in vocabulary.roles.items() if role == "numeric"]
        cells = frame_columns(frame, [name for name in numbers if name in vocabulary.columns])
        return self.interval_encoded(ids, level, cells)

    def interval_encoded(self, ids: np.ndarray, level: float, cells: Columns | None) -> np.ndarray:
        """`cells` has the rows' numbers and times: their ids do not say how far out they lie."""
        if not 0 < level < 1:
            raise UserError(f"An interval's level lies between 0 and 1, as 0.9 does, not {level}.")
        intervals, bounds = self._intervals, np.zeros((len(ids), 2))
        far = list(far_cells(self.vocabulary, cells)) if cells and len(ids) else []
        for number, rows in self._by_class(ids).items():
            bounds[rows] = intervals.bounds(ids[rows], number, level)
            if own := [each.among(rows) for each in far]:
                bounds[rows] = intervals.widened(bounds[rows], ids[rows], number, own)
        return bounds

    @cached_property
    def _intervals(self) -> Intervals:
        if isinstance(self.network, Student):
            raise UserError("A copy from `export --fast` has no intervals. Use the model itself.")
        if (kind := self.network.head_kind) != "gp":
            raise UserError(
                f"This model has the {kind} head, which does not know how sure it is. For "
                "intervals, fine-tune with the gp head: finetune.head=gp."
            )
        if self.uncertainty is None:
            raise UserError(
                "Release 0.1 fitted this model, and stored no uncertainty with it. For intervals, "
                "fine-tune it again."
            )
        return Intervals(self.network, self.link, self.uncertainty)

    def _by_class(self, ids: np.ndarray) -> dict[int, np.ndarray]:
        """Group rows by the class that is spoken of: the positive one, or the predicted one."""
        if self.target.task != "multiclass":
            return {self.target.positive or 0: np.arange(len(ids))}
        numbers = self.decide(self.predict_encoded(ids))
        return {n: np.flatnonzero(numbers == n) for n in np.unique(numbers).tolist()}

    @default_settings()
    def explain(self, frame: Any, of_class: ClassValue | None = None) -> Any:
        """Return how much each cell adds to its row's score.

        With `base_value`, a row's contributions add up to the log odds of the positive class or,
        for a regression, to the predicted value.

        Args:
            frame: A pandas, polars or Arrow frame. Columns are matched by name.
            of_class: The class whose log odds to explain. Over two classes need one.

        Returns:
            A frame with the same rows and columns: pandas for pandas, and else polars. A column
            that the model does not use contributes 0.

        Example:
            log_odds = model.base_value + model.explain(new).sum_horizontal()
        """
        explainer = self.explainer(self._number_of(of_class))
        parts = explainer.contributions(self.vocabulary.encode_frame(frame))
        columns = {str(key): np.zeros(len(parts)) for key in keys_of(frame) or ()}
        columns |= dict(zip(self.vocabulary.columns, parts.T, strict=True))
        return frame_like(frame, pl.DataFrame(columns))

    @property
    @default_settings()
    def base_value(self) -> Any:
        """The score that `explain` starts from. Over two classes, a dict has one for each."""
        if self.target.task == "multiclass":
            return {c: self.explainer(n).base_value for n, c in enumerate(self.target.classes)}
        return self.explainer(self._number_of(None)).base_value

    def _number_of(self, of_class: ClassValue | None) -> int:
        target = self.target
        if of_class is None and target.task != "multiclass":
            return target.positive or 0
        if not target.classes:
            raise UserError("A regression has no class to explain. Leave out of_class.")
        if of_class is None or (number := target.place_of(of_class)) is None:
            raise UserError(
                f"Name the class to explain: of_class is one of {listing(target.classes)}."
            )
        return number

    @cached_property
    def _explainers(self) -> dict[int, Explainer]:
        return {}

    def explainer(self, number: int) -> Explainer:
        if number not in self._explainers:
            self._explainers[number] = Explainer(self.vocabulary, self.network, self.link, number)
        return self._explainers[number]

    @default_settings()
    def explain_encoded(self, ids: np.ndarray) -> np.ndarray:
        """Return (rows, columns) contributions; over two classes, to each row's predicted one."""
        parts = np.zeros((len(ids), len(self.vocabulary.columns)))
        for number, rows in self._by_class(ids).items():
            parts[rows] = self.explainer(number).contributions(ids[rows])
        return parts

    def predict_encoded(self, ids: np.ndarray) -> np.ndarray:
        """Return (rows, classes) probabilities, or (rows,) values."""
        return self.link.predict(self.network, ids)

    @default_settings()
    def output_table(self, ids: np.ndarray) -> pa.Table:
        """Return what `predict` and MLflow give for encoded rows."""
        predicted, classes = self.predict_encoded(ids), self.target.classes
        if not classes:
            return pa.table({"prediction": predicted})
        columns = {"prediction": pa.array(classes).take(self.decide(predicted))}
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
        manifest = formats.stamp("model")
        if isinstance(self.network, Network):
            manifest |= describe_encoders(self.network.encoders)
            if isinstance(self.network.head, GaussianProcessHead):
                manifest["probits"] = self.network.head.has_probits
        manifest |= {
            "head": self.network.head_kind,
            "target": asdict(self.target),
            "link": asdict(self.link),
            "threshold": self.threshold,
            "lineage": self.lineage,
        }
        tensors = self.uncertainty.tensors() if self.uncertainty else {}
        others = {_UNCERTAINTY + name: tensor for name, tensor in tensors.items()}
        manifest["fitted"], tensors = self.fitted.stored()
        others |= {_FITTED + name: tensor for name, tensor in tensors.items()}
        return Bundle(manifest, self.vocabulary, self.network.state_dict() | others)

    @classmethod
    @default_settings()
    def _from_bundle(cls, bundle: Bundle) -> Self:
        manifest, vocabulary, weights = bundle.manifest, bundle.vocabulary, dict(bundle.weights)
        tensors = _pop_all(weights, _UNCERTAINTY)
        uncertainty = Uncertainty.from_tensors(tensors) if tensors else None
        fitted = FittedRows.from_stored(manifest["fitted"] or {}, _pop_all(weights, _FITTED))
        if manifest["fitted"] is None and uncertainty:  # then only the head knows its rows
            fitted = FittedRows.of(vocabulary, uncertainty.labeled.numpy())
        link = Link(**manifest["link"])
        network = _network_for(manifest, vocabulary, weights, link.outputs)
        network.load_state_dict(weights)
        target, lineage = Target(**manifest["target"]), manifest["lineage"]
        threshold = manifest["threshold"]
        return cls(vocabulary, network, target, link, lineage, uncertainty, threshold, fitted)

    def __getstate__(self) -> dict[str, Any]:
        return self._to_bundle().pickled()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(vars(self._from_bundle(Bundle.unpickled(state, "model"))))


def _pop_all(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    names = [name for name in weights if name.startswith(prefix)]
    return {name.removeprefix(prefix): weights.pop(name) for name in names}


def _network_for(
    manifest: dict[str, Any], vocabulary: Vocabulary, weights: dict[str, Tensor], outputs: int
) -> Network | Student:
    """Return one of the right shape to load the weights."""
    if (kind := manifest["head"]) == Student.head_kind:
        return Student([len(each.id_counts) for each in vocabulary.features], outputs, Generator())
    encoders = build_encoders(manifest, vocabulary)
    if kind != "gp":
        return Network(encoders, kind, new_head(kind, encoders, outputs))
    # Its shapes depend on the labeled rows.
    own = {k.removeprefix("head."): v for k, v in weights.items() if k.startswith("head.")}
    columns, has_probits = vocabulary.specs(encoders.settings), manifest["probits"]
    return Network(encoders, kind, GaussianProcessHead(columns, has_probits, **own))
