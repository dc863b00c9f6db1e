"""The scikit-learn face of fine-tuning."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.validation import check_is_fitted

from tabtransformer.errors import UserError, listing
from tabtransformer.finetuning.fit import fit_model, refuse_leak
from tabtransformer.registry.loading import load_backbone
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import Head, HeadSettings
from tabtransformer.table.reading import as_series
from tabtransformer.table.target import ClassValue, Target
from tabtransformer.table.values import as_numbers, as_text
from tabtransformer.training.supervised import Examples


class _Estimator(BaseEstimator, ABC):
    C = HeadSettings.C

    def __init__(
        self,
        backbone: str | Path | Backbone | None = None,
        *,
        head: Head = HeadSettings.head,
        learning_rate: float = HeadSettings.learning_rate,
        patience: int = HeadSettings.patience,
        max_epochs: int = HeadSettings.max_epochs,
        random_state: int = 0,
        tracking_uri: str | None = None,
    ) -> None:
        self.backbone = backbone
        self.head = head
        self.learning_rate = learning_rate
        self.patience = patience
        self.max_epochs = max_epochs
        self.random_state = random_state
        self.tracking_uri = tracking_uri

    @abstractmethod
    def _target(self, labels: pl.Series, name: str) -> Target: ...

    def fit(self, X: Any, y: Any, validation: tuple[Any, Any] | None = None) -> Self:
        """Fit on a pandas, polars or Arrow frame. Rows with a null label are left out.

        `validation` is (X, y) for the `mlp` head to stop early on, in place of a fifth of the rows.
        """
        if self.backbone is None:
            raise UserError('Give a backbone, as in backbone="models:/churn-backbone/latest".')
        if self.head not in get_args(Head):
            raise UserError(f"head must be one of {listing(get_args(Head))}, not {self.head!r}.")
        backbone = self.backbone
        if not isinstance(backbone, Backbone):
            backbone = load_backbone(backbone, self.tracking_uri)
        if name := getattr(y, "name", None):
            refuse_leak(backbone, name)
        target = self._target(_as_labels(y), str(name or "y"))

        def examples(frame: Any, labels: Any, source: str) -> Examples:
            ids = backbone.vocabulary.encode_frame(frame)
            has_label, encoded = target.encode(_as_labels(labels), source)
            if len(ids) != len(has_label):
                raise UserError(f"{source} has {len(ids)} rows but {len(has_label)} labels.")
            return ids[has_label], encoded

        train = examples(X, y, "The training data")
        held = examples(*validation, "The validation data") if validation else None
        settings = HeadSettings(
            self.head, self.C, self.learning_rate, self.patience, self.max_epochs
        )
        self.model_ = fit_model(backbone, target, train, held, settings, self.random_state)
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, or a regression's R², on the rows that have a label."""
        check_is_fitted(self)
        target = self.model_.target
        read = as_text if target.classes else as_numbers
        labels, predicted = (
            pl.Series(read(_as_labels(values), target.name), nan_to_null=True)
            for values in (y, self.predict(X))
        )
        kept = labels.is_not_null()
        if len(labels) != len(predicted) or not kept.any():
            raise UserError(f"The scored data has {len(predicted)} rows but {kept.sum()} labels.")
        weights = None if sample_weight is None else np.asarray(sample_weight)[kept.to_numpy()]
        metric = accuracy_score if target.classes else r2_score
        return float(metric(labels.filter(kept), predicted.filter(kept), sample_weight=weights))


class TabTransformerClassifier(ClassifierMixin, _Estimator):
    """Fine-tunes a backbone on labeled rows, as `tabtransformer finetune` does on one draw.

    `backbone` is a registry URI, a pulled folder or a loaded backbone. `positive` is the pipeline's
    `data.positive`, `random_state` its `seed`, and the rest are its `finetune` keys. After `fit`,
    `model_.save(folder)` stores a model that `load_model` and `tabtransformer predict` open.
    """

    score = _Estimator.score  # the mixin's, which would come first, fails on a null label

    def __init__(
        self,
        backbone: str | Path | Backbone | None = None,
        *,
        head: Head = HeadSettings.head,
        C: float = HeadSettings.C,
        learning_rate: float = HeadSettings.learning_rate,
        patience: int = HeadSettings.patience,
        max_epochs: int = HeadSettings.max_epochs,
        positive: ClassValue | None = None,
        random_state: int = 0,
        tracking_uri: str | None = None,
    ) -> None:
        super().__init__(
            backbone,
            head=head,
            learning_rate=learning_rate,
            patience=patience,
            max_epochs=max_epochs,
            random_state=random_state,
            tracking_uri=tracking_uri,
        )
        self.C = C
        self.positive = positive

    def _target(self, labels: pl.Series, name: str) -> Target:
        return Target.of_classes(labels, name, self.positive)

    @property
    def classes_(self) -> np.ndarray:
        return self.model_.classes_

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return (rows, classes) probabilities, in the order of `classes_`."""
        check_is_fitted(self)
        return self.model_.predict_proba(X)


class TabTransformerRegressor(RegressorMixin, _Estimator):
    """Predicts a quantity's mean. The arguments are the classifier's, less `C` and `positive`."""

    score = _Estimator.score

    def _target(self, labels: pl.Series, name: str) -> Target:
        return Target.of_values(labels, name)


def _as_labels(y: Any) -> pl.Series:
    if len(getattr(y, "shape", ())) > 1:
        raise UserError(f"y must be one column of labels, but it has the shape {y.shape}.")
    return as_series(y)
