"""The scikit-learn estimators, which fine-tune on rows in memory."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from datetime import date
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from tabtransformer.backbone.runtime import default_settings
from tabtransformer.data.arrays import column_names, covered, frame_columns, keys_of
from tabtransformer.data.names import lacking
from tabtransformer.data.values import Columns, ValueType, as_numbers, as_text, value_type_of
from tabtransformer.errors import UserError, listing
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.kinds import ROLES
from tabtransformer.finetuning import base_rate, in_memory
from tabtransformer.finetuning.base_rate import BaseRates
from tabtransformer.finetuning.fit import (
    fine_tune,
    with_counting,
    with_hinted_words,
    with_label_masked,
    with_roles_from,
)
from tabtransformer.finetuning.in_memory import as_labels, as_weights
from tabtransformer.finetuning.label_checks import describe_copies, label_copies
from tabtransformer.labels.hints import are_of_the_positive_class, hints_of, validated, with_words
from tabtransformer.labels.splits import BY_ROW
from tabtransformer.labels.target import ClassValue, Examples, Target, names_leave_doubt
from tabtransformer.migrations import LATER_ESTIMATOR_PARAMETERS
from tabtransformer.registry.loading import load_backbone
from tabtransformer.related import AsOf
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.masking import without_ignored
from tabtransformer.scoring.model import array_names, as_matrix, named
from tabtransformer.scoring.related import Related, with_related_columns
from tabtransformer.settings import (
    Head,
    HeadSettings,
    Hints,
    PretrainSettings,
    Threshold,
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
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "random_state": ["random_state"],
        "related": [Mapping, None],
        "as_of": [str, Real, date, np.datetime64, None],
        "hints": [Mapping, None],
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
    related: Related = None
    as_of: AsOf = None
    hints: Mapping[Any, Any] | None = None
    # The classes as `y` had them, in the model's order, if the model has them in another type.
    _given_classes: np.ndarray | None = field(default=None, init=False)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self.related and hasattr(self, "model_"):
            return state | in_memory.without_frames(
                self.related, self.as_of, self.model_.vocabulary
            )
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Keep the related tables, which a pickle leaves out."""
        copied = type(self).__new__(type(self))
        copied.__dict__.update(deepcopy(vars(self), memo))
        return copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(LATER_ESTIMATOR_PARAMETERS | state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @abstractmethod
    def _target(self, labels: pl.Series, name: str) -> Target: ...

    @default_settings()
    def fit(
        self,
        X: Any,
        y: Any,
        validation: Any = None,
        unlabeled: Any = None,
        sample_weight: Any = None,
        *,
        related: Related = None,
        as_of: AsOf = None,
    ) -> Self:
        """Fit on labeled rows. Those with a null label are left out.

        Args:
            X: A pandas, polars or Arrow frame. With no backbone, an array will do.
            y: One label per row. A column of its name is never a feature: a backbone's is masked.
            validation: `(X, y)` or `(X, y, sample_weight)` for the `mlp` head to stop early on, in
                place of a fifth of the rows.
            unlabeled: Rows with the columns of `X`, to pretrain a backbone on first, in this
                process. With a backbone, they only serve as the rows on which `base_rate` is met.
            sample_weight: How much each row counts. 0 leaves it out. Only the ratios matter, except
                that the `linear` head takes weights with a mean from 1 to 5 as repeats.
            related, as_of: In place of the estimator's own, for this call alone.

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
        name = in_memory.label_name(y)
        if (keys := keys_of(X)) is None:
            self._names = array_names(as_matrix(X, least_rows=2).shape[1])
            self.__dict__.pop("feature_names_in_", None)
        else:
            self._names = [str(key) for key in keys]
            self.feature_names_in_ = np.array(self._names, dtype=object)
        self.n_features_in_ = len(self._names)
        X, labels, weights = self._rows(X, y, sample_weight, source="The training data")
        target = self._target(labels, name or "y")
        given = self.get_params(deep=False)  # a regressor lacks some of the classifier's
        given["hints"] = hints = self._hints(target)
        settings = HeadSettings(
            **{each.name: given.get(each.name, each.default) for each in fields(HeadSettings)}
        )
        if self.backbone is None and (message := settings.unused_hints("default")):
            raise UserError(message)
        if (aim := as_threshold(given.get("threshold"))) is not None:
            target.require_two_classes("A threshold")
        rate = given.get("base_rate")
        shares = None if rate is None else base_rate.class_shares(target, rate, "base_rate")
        events = self._events(X, related, as_of)
        if self.backbone is None:
            if name is None:
                in_memory.refuse_unknown_label(self._names, events["related"])
            backbone = self._new_backbone(X, unlabeled, name, seed, events, target)
        elif unlabeled is not None and shares is None:
            raise UserError("A backbone is pretrained already. Leave out either it or unlabeled.")
        else:
            backbone = self._given_backbone(self.backbone, X, name)
        expected = {*backbone.vocabulary.own_columns, *backbone.vocabulary.unused, name}
        offered = in_memory.own_names(X, self._offered(X), backbone.vocabulary.relations)
        if names := [each for each in offered if each not in expected]:
            warnings.warn(in_memory.describe_left_out(backbone.vocabulary, names), stacklevel=3)

        def joined(rows: Any) -> Any:
            return with_related_columns(rows, backbone.vocabulary, **events)

        def read(column: str) -> list[Columns]:
            rows = X if unlabeled is None else self._named(unlabeled)
            return [frame_columns(joined(rows), [column])]

        backbone = with_hinted_words(backbone, hints, read)

        def examples(rows: Any, *rest: Any) -> Examples:
            return in_memory.examples_of(target, backbone.vocabulary, joined(rows), *rest)

        train, source = examples(X, labels, weights, "The training data"), "The validation data"
        backbone = with_counting(backbone, train.ids)
        held = examples(*self._rows(*validation, source=source), source) if validation else None
        if remark := target.remark_on(train.labels, "the training data"):
            warnings.warn(remark, stacklevel=3)
        if copies := label_copies(backbone.vocabulary, train):
            warnings.warn(describe_copies(copies, target.name), stacklevel=3)
        is_guess = given.get("positive") is None and are_of_the_positive_class(hints, target)
        if is_guess and names_leave_doubt(target.classes):
            message = f"The hints are taken to be about the class {target.positive_class!r}."
            warnings.warn(f"{message} To be sure, name it in positive=.", stacklevel=3)
        population = base_rate.population_of(train, shares, seed)
        if shares is not None and unlabeled is not None:
            if not len(ids := frame_ids(joined(self._named(unlabeled)), backbone.vocabulary)):
                raise UserError("unlabeled has no rows. Give some, or leave it out.")
            population = base_rate.population_of(Examples(ids, np.zeros(len(ids))), None, seed)
        rates = None if shares is None else BaseRates.of(train.labels, population, shares)
        model = fine_tune(
            backbone,
            target,
            train,
            settings,
            seed,
            validation=held,
            class_weights=base_rate.class_weights_of(target, given.get("class_weight"), train),
            base_rates=rates,
            threshold=aim,
            population=population,
            folds=BY_ROW.folds(train.labels, seed) if aim else (),
            warn=partial(warnings.warn, stacklevel=5),
        )
        if keys is None or all(isinstance(key, Integral) for key in keys):
            model = replace(model, array_columns=self._names)
        self.model_, self.backbone_ = model, backbone
        self._given_classes = in_memory.own_classes(y, target) if target.classes else None
        return self

    def _hints(self, target: Target) -> Hints | None:
        """Return the hints with text for keys. For an array, the column 0 is `x0`."""

        def by_column(hints: Any) -> Any:
            if not (self._took_array and isinstance(hints, Mapping)):
                return hints
            named = dict(zip(self._listed(list(hints)), hints.values(), strict=True))
            if len(named) < len(hints):
                raise UserError("hints names a column twice: by its number, and by its name.")
            return named

        if target.task != "multiclass":
            return validated(by_column(self.hints))
        return validated({name: by_column(own) for name, own in (self.hints or {}).items()})

    def _named(self, X: Any) -> Any:
        return named(X, self._names, type(self).__name__)

    def _events(self, X: Any, related: Related, as_of: AsOf) -> dict[str, Any]:
        return in_memory.events_for(X, related, as_of, self.related, self.as_of)

    def _rows(
        self, X: Any, y: Any, weights: Any = None, *, source: str
    ) -> tuple[Any, pl.Series, np.ndarray]:
        labels = as_labels(y)
        weights = as_weights(weights, len(labels))
        return in_memory.without_weightless(self._named(X), labels, weights, source)

    def _given_backbone(self, given: str | Path | Backbone, X: Any, label: str | None) -> Backbone:
        backbone = given if isinstance(given, Backbone) else load_backbone(given, self.tracking_uri)
        roles, ignore = self._roles(), self._listed(self.ignore)
        if twice := [name for names in roles.values() for name in names if name in ignore]:
            raise UserError(f"List {listing(twice)} either in ignore or as a feature, not in both.")
        source, held, relations = backbone.source, column_names(X), backbone.vocabulary.relations
        own = [*backbone.vocabulary.own_columns, *held]
        used = without_ignored(backbone.vocabulary, source, ignore, "ignore", held)
        backbone, labels = replace(backbone, vocabulary=used), self._names_of(label, own)
        for name in labels:
            backbone = with_label_masked(backbone, name)
        roles = {role: [n for n in names if n not in labels] for role, names in roles.items()}
        if self._took_array and not set(backbone.vocabulary.columns) <= set(self._names):
            raise UserError("With a backbone, give X as a frame: columns are matched by name.")
        if not label:
            in_memory.refuse_absent(backbone.vocabulary, held)
        if relations:  # their columns' roles are settled
            roles = in_memory.unsettled(roles, relations, backbone.vocabulary.columns)
        return with_roles_from(backbone, roles, X, self.text_model)

    def _names_of(self, label: str | None, columns: Sequence[str]) -> list[str]:
        """Return the columns that `y` may be. Taken from a struct, it has only its field's name."""
        if not label or label in self._names:
            return [label] if label else []
        return [label, *(n for n in columns if n not in self._names and n.endswith(f".{label}"))]

    @property
    def _took_array(self) -> bool:
        return not hasattr(self, "feature_names_in_")

    def _offered(self, X: Any) -> list[str]:
        """Return the names of the columns, and of the structs' fields, that are not ignored."""
        names = self._names if self._took_array else column_names(X)
        ignored = set(covered(self._listed(self.ignore), names))
        return [name for name in names if name not in ignored]

    def _roles(self) -> dict[str, list[str]]:
        return {role: self._listed(getattr(self, role)) for role in ROLES}

    def _new_backbone(
        self,
        X: Any,
        unlabeled: Any,
        label: str | None,
        seed: int,
        events: dict[str, Any],
        target: Target,
    ) -> Backbone:
        listed, ignore = self._roles(), self._listed(self.ignore)
        rows, source = (X, "X") if unlabeled is None else (self._named(unlabeled), "unlabeled")
        relations = in_memory.relations_of(rows, label, ignore, listed, **events)
        held = [
            *column_names(X),
            *([*relations.source_columns, *relations.outputs] if relations else ()),
        ]
        if absent := [name for name in ignore if not covered([name], held)]:
            raise UserError(lacking("X", absent, held, "listed in ignore"))
        names = in_memory.own_names(X, self._offered(X), relations)
        labels = self._names_of(label, names)
        names = [name for name in names if name not in labels]
        columns = frame_columns(rows, names, source)
        if self._took_array:  # as everywhere in scikit-learn, an array's numbers are quantities
            types = {name: value_type_of(columns[name].type) for name in names}
            others = {*listed["categorical"], *listed["text"]}
            listed["numeric"] += [
                n for n in names if types[n] is ValueType.NUMBER and n not in others
            ]
        if relations:
            columns, listed = in_memory.with_outputs(
                columns, rows, relations, ignore, listed, **events
            )
        vocabulary = in_memory.vocabulary_of(columns, source, self.text_model, relations, **listed)
        hints = self._hints(target)
        hints_of(hints, with_words(vocabulary, hints, lambda _: [columns]), target)  # or refuses
        ids = None if unlabeled is None else frame_ids(columns, vocabulary)
        backbone = in_memory.new_backbone(vocabulary, ids, self.pretrain_steps, seed)
        return backbone if ids is None else with_counting(backbone, ids)

    def _listed(self, names: Sequence[str | int]) -> list[str]:
        """Return listed columns' names as text. For an array, the number 0 stands for `x0`."""
        return ["x" * (self._took_array and isinstance(n, Integral)) + str(n) for n in names]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def predict(self, X: Any, *, related: Related = None, as_of: AsOf = None) -> np.ndarray:
        """Return each row's class or, for a regression, its expected value.

        Args:
            X: Rows with the columns that `fit` saw.
            related, as_of: As in `fit`.

        Example:
            predictions = estimator.fit(X, y).predict(new)
        """
        check_is_fitted(self)
        predicted = self.model_.predict(self._named(X), **self._events(X, related, as_of))
        given = self._given_classes
        return predicted if given is None else given[self.model_.classes_.searchsorted(predicted)]

    def predict_interval(
        self, X: Any, level: float = 0.9, *, related: Related = None, as_of: AsOf = None
    ) -> np.ndarray:
        """Return (rows, 2) bounds on each row's value or probability, as `model_` does.

        Args:
            X: Rows with the columns that `fit` saw.
            level: How likely the truth is to lie within the bounds.
            related, as_of: As in `fit`.

        Example:
            low, high = estimator.fit(X, y).predict_interval(new).T
        """
        check_is_fitted(self)
        return self.model_.predict_interval(
            self._named(X), level, **self._events(X, related, as_of)
        )

    def explain(
        self, X: Any, of_class: Any = None, *, related: Related = None, as_of: AsOf = None
    ) -> Any:
        """Return a frame of what each cell adds to its row's score, as `model_` does.

        Args:
            X: Rows with the columns that `fit` saw. An array's are named `x0`, `x1` and so on.
            of_class: The class whose log odds to explain. Over two classes need one.
            related, as_of: As in `fit`.

        Example:
            reasons = estimator.fit(X, y).explain(new)
        """
        check_is_fitted(self)
        rows = self._named(X) if keys_of(X) is None else X
        return self.model_.explain(rows, of_class, **self._events(X, related, as_of))

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        related: Related = None,
        as_of: AsOf = None,
    ) -> float:
        """Return the accuracy, or a regression's R², on the rows that have a label.

        Args:
            X: Rows with the columns that `fit` saw.
            y: Their labels. A class that `fit` never saw counts as a miss.
            sample_weight: A weight for each row.
            related, as_of: As in `fit`.

        Example:
            accuracy = classifier.fit(X, y).score(X_test, y_test)
        """
        check_is_fitted(self)
        target = self.model_.target
        read = as_text if target.classes else as_numbers
        events = self._events(X, related, as_of)
        labels, predicted = (
            pl.Series(read(as_labels(values), target.name), nan_to_null=True)
            for values in (y, self.model_.predict(self._named(X), **events))
        )
        kept = labels.is_not_null()
        if len(labels) != len(predicted) or not kept.any():
            raise UserError(f"The scored data has {len(predicted)} rows but {kept.sum()} labels.")
        weights = as_weights(sample_weight, len(labels))[kept.to_numpy()]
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
        ignore: The columns to leave out, also of those that the backbone has.
        random_state: The seed.
        tracking_uri: The MLflow store that holds `backbone`, if that is a registry URI.
        threshold: The probability from which `predict` gives the positive class, or an aim such
            as `{"recall": 0.8}`.
        base_rate: The positive class's share of the table, or a map of class to share, if the
            labels have other shares. The mean probabilities are corrected to it.
        class_weight: `balanced`, or a map of class to a factor on its rows' weights. It raises a
            class's probabilities, unless `base_rate` corrects them. An aim disregards it.
        related: Related tables by name, each as in a pipeline file but with `rows` for a frame:
            `{"purchases": {"rows": frame, "by": "id", "time": "at"}}`. With a backbone, a frame or
            a path is enough. A fitted estimator's pickle leaves the frames out.
        as_of: Only events before this time or number count. Text may name a column of `X`.
        hints: What you know beforehand, as in `{"tenure": "down", "plan": {"monthly": "up"}}`.
            They are about the positive class or the value. Over two classes, each begins with its
            class: `{"gold": {"spend": "up"}}`.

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
    class_weight: str | dict[Any, float] | None = None

    score = _Estimator.score  # the mixin's, which would come first, fails on a null label

    def _target(self, labels: pl.Series, name: str) -> Target:
        target = Target.of_classes(labels, name, self.positive, as_given=True)
        if self.positive is None and self.base_rate is not None:
            return base_rate.with_positive_under(target, self.base_rate)
        return target

    def _order(self) -> Any:
        """Return the places of `classes_` among the model's classes."""
        with suppress(TypeError):  # enums have no order
            if self._given_classes is not None:
                return self._given_classes.argsort()
        return slice(None)

    @property
    def classes_(self) -> np.ndarray:
        """The label's classes, sorted, in its own type."""
        given = self._given_classes
        return self.model_.classes_ if given is None else given[self._order()]

    def predict_proba(self, X: Any, *, related: Related = None, as_of: AsOf = None) -> np.ndarray:
        """Return (rows, classes) probabilities, in the order of `classes_`.

        Args:
            X: Rows with the columns that `fit` saw.
            related, as_of: As in `fit`.

        Example:
            chances = classifier.fit(X, y).predict_proba(new)[:, 1]
        """
        check_is_fitted(self)
        events = self._events(X, related, as_of)
        return self.model_.predict_proba(self._named(X), **events)[:, self._order()]


class TabTransformerRegressor(RegressorMixin, _Estimator):
    """Fine-tunes a backbone to predict a quantity's mean.

    The arguments and attributes are those of `TabTransformerClassifier`, less `C`, `positive`,
    `threshold`, `base_rate` and `class_weight`.

    Example:
        >>> rows = {"seats": [1.5 * number for number in range(40)]}
        >>> regressor = TabTransformerRegressor().fit(rows, [10 * x for x in rows["seats"]])
        >>> float(regressor.predict({"seats": [30.0]}).round(-2).item())
        300.0
    """

    score = _Estimator.score

    def _target(self, labels: pl.Series, name: str) -> Target:
        return Target.of_values(labels, name)
