"""The scikit-learn estimators, which fine-tune on rows in memory."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from itertools import chain
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from tabtransformer.backbone.runtime import default_settings
from tabtransformer.data.arrays import frame_columns, keys_of
from tabtransformer.data.names import lacking
from tabtransformer.data.schema import schema_of
from tabtransformer.data.values import ValueType, as_numbers, as_series, as_text, value_type_of
from tabtransformer.errors import UserError, listing
from tabtransformer.features.builder import Builder, Summary
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.kinds import ROLES
from tabtransformer.finetuning.base_rate import BaseRates, class_shares, population_of
from tabtransformer.finetuning.fit import Roles, builder_of, fine_tune, refuse_leak, with_roles
from tabtransformer.finetuning.in_memory import new_backbone, vocabulary_of
from tabtransformer.finetuning.label_checks import describe_copies, label_copies
from tabtransformer.labels.splits import BY_ROW
from tabtransformer.labels.target import ClassValue, Examples, Target
from tabtransformer.migrations import LATER_ESTIMATOR_PARAMETERS
from tabtransformer.registry.loading import load_backbone
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import (
    Head,
    HeadSettings,
    PretrainSettings,
    Threshold,
    VocabularySettings,
    as_threshold,
)


@dataclass(repr=False, eq=False)
class _Estimator(BaseEstimator, ABC):
    _parameter_constraints: ClassVar = {
        "backbone": [str, Path, Backbone, None],
        "head": [StrOptions(set(get_args(Head)))],
        "C": [Interval(Real, 0, None, closed="neither")],
        "learning_rate": [Interval(Real, 0, None, closed="neither")],
        "patience": [Interval(Integral, 1, None, closed="left")],
        "max_epochs": [Interval(Integral, 1, None, closed="left")],
        "pretrain_steps": [Interval(Integral, 0, None, closed="left")],
        "categorical": ["array-like"],
        "numeric": ["array-like"],
        "text": ["array-like"],
        "text_model": [str, None],
        "ignore": ["array-like"],
        "threshold": [Real, dict, None],
        "base_rate": [Interval(Real, 0, 1, closed="neither"), dict, None],
        "random_state": ["random_state"],
    }

    backbone: str | Path | Backbone | None = None
    _: KW_ONLY
    head: Head = HeadSettings.head
    learning_rate: float = HeadSettings.learning_rate
    patience: int = HeadSettings.patience
    max_epochs: int = HeadSettings.max_epochs
    pretrain_steps: int = PretrainSettings.steps
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    ignore: Sequence[str] = ()
    random_state: int | np.random.RandomState | None = 0
    tracking_uri: str | None = None
    text: Sequence[str] = ()
    text_model: str | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(LATER_ESTIMATOR_PARAMETERS | state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @abstractmethod
    def _target(self, y: Any, labels: pl.Series, name: str) -> Target: ...

    @default_settings()
    def fit(
        self, X: Any, y: Any, validation: tuple[Any, Any] | None = None, unlabeled: Any = None
    ) -> Self:
        """Fit on labeled rows. Those with a null label are left out.

        Args:
            X: A pandas, polars or Arrow frame. With no backbone, an array will do.
            y: One label per row. A column of `X` with its name is never a feature.
            validation: `(X, y)` for the `mlp` head to stop early on, in place of a fifth of the
                rows.
            unlabeled: Rows with the columns of `X`, to pretrain a backbone on first, in this
                process. With a backbone, they only serve as the rows on which `base_rate` is met.

        Returns:
            This estimator.

        Example:
            TabTransformerClassifier().fit(X, y, unlabeled=all_rows)
        """
        self._validate_params()
        state = self.random_state
        seed = int(
            state if isinstance(state, Integral) else check_random_state(state).randint(2**31)
        )
        labels, name = as_labels(y), getattr(y, "name", None)
        name = None if name is None else str(name)
        if (keys := keys_of(X)) is None:
            X = self._array(X, least_rows=2)
            self._names = [f"x{place}" for place in range(X.shape[1])]
            self.__dict__.pop("feature_names_in_", None)
        else:
            self._names = [str(key) for key in keys]
            self.feature_names_in_ = np.array(self._names, dtype=object)
        self.n_features_in_ = len(self._names)
        target = self._target(y, labels, name or "y")
        given = self.get_params(deep=False)  # a regressor lacks some of the classifier's
        if (aim := as_threshold(given.get("threshold"))) is not None:
            target.require_two_classes("A threshold")
        rate = given.get("base_rate")
        shares = None if rate is None else class_shares(target, rate, "base_rate")
        if self.backbone is None:
            backbone = self._new_backbone(X, unlabeled, name, seed)
        elif len(self.ignore) or (unlabeled is not None and shares is None):
            raise UserError(
                "A backbone is pretrained already, and has its columns. Leave out either it, or "
                "unlabeled and ignore."
            )
        else:
            backbone = self._given_backbone(self.backbone, X, name)
        self._warn_of_left_out(backbone, name)

        def examples(rows: Any, labels: Any, source: str) -> Examples:
            ids = frame_ids(self._named(rows), backbone.vocabulary)
            has_label, encoded = target.encode(as_labels(labels), source)
            if len(ids) != len(has_label):
                raise UserError(f"{source} has {len(ids)} rows but {len(has_label)} labels.")
            return Examples(ids[has_label], encoded)

        train = examples(X, labels, "The training data")
        held = examples(*validation, "The validation data") if validation else None
        if remark := target.remark_on(train.labels, "the training data"):
            warnings.warn(remark, stacklevel=3)
        if copies := label_copies(backbone.vocabulary, train):
            warnings.warn(describe_copies(copies, target.name), stacklevel=3)
        population = population_of(train, shares, seed)
        if shares is not None and unlabeled is not None:
            if not len(ids := frame_ids(self._named(unlabeled), backbone.vocabulary)):
                raise UserError("unlabeled has no rows. Give some, or leave it out.")
            population = population_of(Examples(ids, np.zeros(len(ids))), None, seed)
        settings = {each.name: given.get(each.name, each.default) for each in fields(HeadSettings)}
        model = fine_tune(
            backbone,
            target,
            train,
            HeadSettings(**settings),
            seed,
            validation=held,
            base_rates=None if shares is None else BaseRates.of(train.labels, population, shares),
            threshold=aim,
            population=population,
            folds=BY_ROW.folds(train.labels, seed) if aim else (),
            warn=partial(warnings.warn, stacklevel=5),
        )
        self.model_, self.backbone_ = model, backbone
        return self

    def _array(self, X: Any, least_rows: int = 0) -> np.ndarray:
        if isinstance(X, list) and any(isinstance(cell, str) for cell in np.ravel(X[:1])):
            X = np.array(X, dtype=object)  # or None would become the text "None"
        how = {"dtype": None, "ensure_all_finite": False, "ensure_min_samples": least_rows}
        return check_array(X, estimator=self, **how)

    def _named(self, X: Any) -> Any:
        """Return a frame as it is, and an array's columns under the names that `fit` saw."""
        if keys_of(X) is not None:
            return X
        if (array := self._array(X)).shape[1] != self.n_features_in_:
            raise UserError(
                f"X has {array.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return dict(zip(self._names, array.T, strict=True))

    def _given_backbone(self, given: str | Path | Backbone, X: Any, label: str | None) -> Backbone:
        backbone = given if isinstance(given, Backbone) else load_backbone(given, self.tracking_uri)
        if keys_of(X) is None and not set(backbone.vocabulary.columns) <= set(self._names):
            raise UserError("With a backbone, give X as a frame: columns are matched by name.")

        def count(roles: Roles) -> Iterator[tuple[Builder, Summary]]:
            columns = frame_columns(self._named(X), list(chain(*roles.values())), "X")
            settings = VocabularySettings(text_model=self.text_model)
            builder = builder_of(schema_of(columns, "X"), settings, roles)
            yield builder, builder.count(columns)

        backbone = with_roles(backbone, self._roles(), count)
        if label:
            refuse_leak(backbone, label)
        return backbone

    def _roles(self) -> dict[str, list[str]]:
        return {role: self._listed(getattr(self, role)) for role in ROLES}

    def _new_backbone(self, X: Any, unlabeled: Any, label: str | None, seed: int) -> Backbone:
        listed, ignore = self._roles(), self._listed(self.ignore)
        if absent := [name for name in ignore if name not in self._names]:
            raise UserError(lacking("X", absent, self._names, "listed in ignore"))
        names = [name for name in self._names if name != label and name not in ignore]
        rows, source = (X, "X") if unlabeled is None else (unlabeled, "unlabeled")
        columns = frame_columns(self._named(rows), names, source)
        if keys_of(X) is None:  # as everywhere in scikit-learn, an array's numbers are quantities
            types = {name: value_type_of(columns[name].type) for name in names}
            others = {*listed["categorical"], *listed["text"]}
            listed["numeric"] += [
                n for n in names if types[n] is ValueType.NUMBER and n not in others
            ]
        vocabulary = vocabulary_of(columns, source, self.text_model, **listed)
        ids = None if unlabeled is None else frame_ids(columns, vocabulary)
        return new_backbone(vocabulary, ids, self.pretrain_steps, seed)

    def _listed(self, names: Sequence[str | int]) -> list[str]:
        """Return listed columns' names as text. For an array, the number 0 stands for `x0`."""
        prefix = "" if hasattr(self, "feature_names_in_") else "x"
        return [prefix * isinstance(name, Integral) + str(name) for name in names]

    def _warn_of_left_out(self, backbone: Backbone, label: str | None) -> None:
        vocabulary = backbone.vocabulary
        expected = {*vocabulary.columns, *self._listed(self.ignore), label}
        if names := [name for name in self._names if name not in expected]:
            reasons = {name: vocabulary.left_out.get(name, "not in the backbone") for name in names}
            columns = "; ".join(
                f"{listing(name for name in names if reasons[name] == why)} ({why})"
                for why in dict.fromkeys(reasons.values())
            )
            warnings.warn(f"Left out {columns}.", stacklevel=4)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's class or, for a regression, its expected value.

        Args:
            X: Rows with the columns that `fit` saw.

        Example:
            predictions = estimator.fit(X, y).predict(new)
        """
        check_is_fitted(self)
        return self.model_.predict(self._named(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, or a regression's R², on the rows that have a label.

        Args:
            X: Rows with the columns that `fit` saw.
            y: Their labels. A class that `fit` never saw counts as a miss.
            sample_weight: A weight for each row.

        Example:
            accuracy = classifier.fit(X, y).score(X_test, y_test)
        """
        check_is_fitted(self)
        target = self.model_.target
        read = as_text if target.classes else as_numbers
        labels, predicted = (
            pl.Series(read(as_labels(values), target.name), nan_to_null=True)
            for values in (y, self.predict(X))
        )
        kept = labels.is_not_null()
        if len(labels) != len(predicted) or not kept.any():
            raise UserError(f"The scored data has {len(predicted)} rows but {kept.sum()} labels.")
        weights = None if sample_weight is None else np.asarray(sample_weight)[kept.to_numpy()]
        metric = accuracy_score if target.classes else r2_score
        return float(metric(labels.filter(kept), predicted.filter(kept), sample_weight=weights))


@dataclass(repr=False, eq=False, kw_only=True)
class TabTransformerClassifier(ClassifierMixin, _Estimator):
    """Fine-tunes a backbone on labeled rows, as `tabtransformer finetune` does on one draw.

    Args:
        backbone: A registry URI, a pulled folder or a loaded backbone. Without one, `fit` builds
            its own, and pretrains it if it is given unlabeled rows.
        head: `gp`, `linear` or `mlp`. `auto` is `gp`, and `mlp` on a backbone of the paper's
            recipe.
        C: The `linear` head's inverse penalty.
        learning_rate: Of the `mlp` head.
        patience: Epochs without gain that stop the `mlp` head.
        max_epochs: Of the `mlp` head.
        positive: Of two classes, the one whose probability a saved model reports. By default
            1, true or yes; else the clearly rarer one; else `classes_[1]`.
        pretrain_steps: How long `fit` pretrains on unlabeled rows.
        categorical: The columns of categories. With no backbone, others' roles are inferred. With
            one, a listed column that it lacks goes to the head, and an unlisted one is left out.
        numeric: The columns of numbers or times.
        text: The columns of words.
        text_model: A sentence model, on the hub or in a folder, for text that no backbone has.
        ignore: With no backbone, the columns to leave out.
        random_state: The seed.
        tracking_uri: The MLflow store that holds `backbone`, if that is a registry URI.
        threshold: The probability from which `predict` gives the positive class, or an aim such
            as `{"recall": 0.8}`.
        base_rate: The positive class's share of the table, or a map of class to share, if the
            labels have other shares. The mean probabilities are corrected to it.

    Attributes:
        model_: The fitted model. `model_.save(folder)` stores it for `load_model` and the commands.
        backbone_: The backbone that it was fitted on.

    Example:
        >>> rows = {"plan": ["basic", "pro"] * 10, "spend": [3.5, 40.0] * 10}
        >>> classifier = TabTransformerClassifier().fit(rows, ["stays", "leaves"] * 10)
        >>> classifier.predict({"plan": ["pro"], "spend": [38.0]}).tolist()
        ['leaves']
    """

    C: float = HeadSettings.C
    positive: ClassValue | None = None
    threshold: Threshold | None = None
    base_rate: float | dict[Any, float] | None = None
    # The classes as `y` had them, in the model's order, if the model only has their text.
    _given_classes: np.ndarray | None = field(default=None, init=False)

    score = _Estimator.score  # the mixin's, which would come first, fails on a null label

    def _target(self, y: Any, labels: pl.Series, name: str) -> Target:
        target = Target.of_classes(labels, name, self.positive, as_given=True)
        self._given_classes = _as_given(y, labels, target)
        return target

    @property
    def classes_(self) -> np.ndarray:
        """The label's classes, sorted, in its own type."""
        given = self._given_classes
        return self.model_.classes_ if given is None else np.sort(given)

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's class.

        Args:
            X: Rows with the columns that `fit` saw.

        Example:
            predictions = classifier.fit(X, y).predict(new)
        """
        predicted, given = super().predict(X), self._given_classes
        return predicted if given is None else given[self.model_.classes_.searchsorted(predicted)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return (rows, classes) probabilities, in the order of `classes_`.

        Args:
            X: Rows with the columns that `fit` saw.

        Example:
            chances = classifier.fit(X, y).predict_proba(new)[:, 1]
        """
        check_is_fitted(self)
        chances, given = self.model_.predict_proba(self._named(X)), self._given_classes
        return chances if given is None else chances[:, given.argsort()]


class TabTransformerRegressor(RegressorMixin, _Estimator):
    """Fine-tunes a backbone to predict a quantity's mean.

    The arguments and attributes are those of `TabTransformerClassifier`, less `C`, `positive`,
    `threshold` and `base_rate`.

    Example:
        >>> rows = {"seats": [1.5 * number for number in range(40)]}
        >>> regressor = TabTransformerRegressor().fit(rows, [10 * x for x in rows["seats"]])
        >>> float(regressor.predict({"seats": [30.0]}).round(-2).item())
        300.0
    """

    score = _Estimator.score

    def _target(self, y: Any, labels: pl.Series, name: str) -> Target:
        return Target.of_values(labels, name)


def _as_given(y: Any, labels: pl.Series, target: Target) -> np.ndarray | None:
    """Return the classes as `y` has them, if they are objects such as the bins of `pandas.cut`."""
    if not isinstance(target.classes[0], str) or _is_a_table(y):
        return None
    texts, cells = labels.cast(pl.String), np.asarray(y, dtype=object).ravel()
    given = cells[np.array([texts.index_of(name) for name in target.classes])]
    return given if len(set(map(type, given))) == 1 and not isinstance(given[0], str) else None


def _is_a_table(y: Any) -> bool:
    return getattr(y, "ndim", 1) > 1 or keys_of(y) is not None


def as_labels(y: Any) -> pl.Series:
    """Return `y`, in any form that scikit-learn takes, as one series."""
    if y is None:
        raise UserError("This estimator requires y to be passed, but the target y is None.")
    if isinstance(y, pl.LazyFrame):
        y = y.collect()
    if not hasattr(y, "__len__"):
        y = np.asarray(y)
    if _is_a_table(y) or (isinstance(y, list) and np.ndim(y) > 1):
        y = column_or_1d(y, warn=True)
    return as_series(y)
