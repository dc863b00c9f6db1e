"""Comparing methods on the same labels: the rows that each is fitted on and scored on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import Self

import numpy as np
from threadpoolctl import ThreadpoolController

from tabtransformer.backbone.runtime import map_on_cores
from tabtransformer.errors import UserError
from tabtransformer.evaluation import baselines
from tabtransformer.evaluation.baselines import fit_mlp, fit_tabnet
from tabtransformer.evaluation.metrics import Predictions, Scored
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.fit import fit_model
from tabtransformer.finetuning.label_checks import BaseRates, shifted
from tabtransformer.labels.fitted_rows import FittedRows
from tabtransformer.labels.splits import PLAIN, Layout, draw_order, drawn_rows
from tabtransformer.labels.target import Examples, Target, Task
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.settings import HeadSettings

LEAST_SPARE_ROWS, MOST_SPARE_ROWS = 100, 20_000
CHOSEN = (
    "The models cannot be scored: their labels were chosen, so they are no sample of the table. "
    "Label some plain random rows, with `tabtransformer select --random 100`, or set data.test. "
    "Those must hold two classes or more."
)
UNSPLIT = (
    "The models cannot be scored: no split by group or time leaves labels that differ "
    "on both sides. Label rows of more groups or times, or set data.test."
)
REPEATED = (
    "The models cannot be scored: nearly every labeled row is there more than once. Give each row "
    "once, or set data.group to a column that its copies share."
)


@dataclass(frozen=True)
class Trial:
    train: Examples
    test: Examples
    units: np.ndarray  # of the test rows
    layout: Layout = PLAIN  # of the training rows

    def training_on(self, rows: np.ndarray) -> Self:
        return replace(self, train=self.train.take(rows), layout=self.layout.take(rows))

    def testing_on(self, rows: np.ndarray) -> Self:
        return replace(self, test=self.test.take(rows), units=self.units[rows])


@dataclass(frozen=True)
class HeldOut:
    """Rows that no budget trains on."""

    rows: Examples
    units: np.ndarray
    kind: str


@dataclass(frozen=True)
class Trials:
    """Several draws of a budget, or folds."""

    each: list[Trial]
    kind: str  # of the test rows, or of the folds
    cross_validated: bool = False
    are_drawn: bool = False  # each fold trains on a draw of its own
    unscored: str = ""  # why there is no trial
    shares: np.ndarray | None = None  # of the classes in the table, if the test rows have others

    @property
    def scored_on(self) -> str:
        if self.cross_validated:
            return f"{len(self.each)}-fold cross-validation{self.kind}"
        return f"{len(self.each[0].units):,} {self.kind} rows" if self.each else "nothing"

    def scored(self, predicted: Iterable[np.ndarray]) -> Scored:
        trials = [
            Predictions(trial.test.labels, own, trial.units, self._weights(trial.test.labels))
            for trial, own in zip(self.each, predicted, strict=True)
        ]
        return Scored(trials, self.cross_validated, self.are_drawn)

    def _weights(self, labels: np.ndarray) -> np.ndarray | None:
        if self.shares is None:
            return None
        return self.shares[labels] * len(labels) / np.bincount(labels)[labels]

    def halved(self, in_order: bool, seed: int) -> Self:
        """Return the same test rows, for half of the labels."""

        def half(labels: np.ndarray) -> np.ndarray:
            count = len(labels) // 2
            return np.arange(count) if in_order else drawn_rows(labels, count, seed)

        return replace(self, each=[each.training_on(half(each.train.labels)) for each in self.each])

    def without_repeats(self, vocabulary: Vocabulary) -> Self:
        """Return them without the test rows that their trial also trains on."""
        each = []
        for trial in self.each:
            fitted = FittedRows.of(vocabulary, trial.train.ids)
            rest = trial.testing_on(np.flatnonzero(~fitted.repeated_in(vocabulary, trial.test.ids)))
            if len(np.unique(rest.test.labels)) >= min(len(np.unique(trial.test.labels)), 2):
                each.append(rest)
            elif not self.cross_validated:
                return type(self)([], "", unscored=REPEATED)
        return (
            replace(self, each=each)
            if each or not self.each
            else type(self)([], "", unscored=REPEATED)
        )

    @classmethod
    def of_chosen(cls, train: Examples, test: HeldOut | None, layout: Layout = PLAIN) -> Self:
        """Chosen rows lie near the boundary, so a score on them would say little of the table."""
        if test is None:
            return cls([], "", unscored=CHOSEN)
        return cls([Trial(train, test.rows, test.units, layout)], test.kind)

    @classmethod
    def plan(
        cls,
        labeled: Examples,
        test: HeldOut | None,
        count: int,
        draws: int,
        seed: int,
        layout: Layout = PLAIN,
    ) -> Self:
        """Unless cross-validated, the first trial trains on the registered model's own draw."""
        labels = labeled.labels
        seeds = [(seed + index) % 2**32 for index in range(draws if count < len(labels) else 1)]
        drawn = [drawn_rows(labels, count, each) for each in seeds]
        if test is not None:
            whole = Trial(labeled, test.rows, test.units, layout)
            return cls(list(map(whole.training_on, drawn)), test.kind)
        if not layout.is_plain:
            return cls.folds(labeled, layout, count, seed)
        spare = [draw_order(labels, each)[count : count + MOST_SPARE_ROWS] for each in seeds]
        left = labels[spare[0]]  # every draw leaves the same number of each class
        if len(left) >= LEAST_SPARE_ROWS and (labeled.is_regression or set(left) == set(labels)):
            whole, pairs = (
                Trial(labeled, labeled, np.arange(len(labels))),
                zip(drawn, spare, strict=True),
            )
            return cls([whole.training_on(own).testing_on(rest) for own, rest in pairs], "undrawn")
        return cls.folds(labeled.take(drawn[0]), layout, count, seed)

    @classmethod
    def folds(cls, rows: Examples, layout: Layout, count: int, seed: int) -> Self:
        """Each fold trains on at most `count` rows."""
        if not (folds := layout.folds(rows.labels, seed)):
            return cls([], "", unscored=UNSPLIT)
        whole, each = Trial(rows, rows, layout.units(len(rows.labels)), layout), []
        for kept, held in folds:
            if len(held) > (most := MOST_SPARE_ROWS // len(folds)):
                held = held[draw_order(rows.labels[held], seed)[:most]]
            own = kept[drawn_rows(rows.labels[kept], count, seed)]
            each.append(whole.training_on(own).testing_on(held))
        return cls(each, layout.words, cross_validated=True, are_drawn=count < len(folds[0][0]))


_TITLES = {
    "pretrained": "Pretrained",
    "untrained": "No pretraining",
    "linear": "Logistic regression",
    "boosted_trees": "Boosted trees",
    "catboost": "CatBoost",
    "mlp": "MLP",
    "sparse_mlp": "Sparse MLP",
    "tabnet": "TabNet",
    "vib": "VIB",
    "entropy_regularisation": "Entropy regularisation",
    "pseudo_labelling": "Pseudo-labelling",
    "denoising_autoencoder": "Denoising autoencoder",
}
_PACKAGES = {"catboost": "catboost", "tabnet": "pytorch-tabnet"}
SIDE_BY_SIDE_ROWS = 20_000
_thread_pools = cache(ThreadpoolController)
NEED_CLASSES = {"entropy_regularisation", "pseudo_labelling"}
NEED_UNLABELED = NEED_CLASSES | {"denoising_autoencoder"}


def title(method: str, task: Task) -> str:
    return "Ridge regression" if (method, task) == ("linear", "regression") else _TITLES[method]


def check_methods(methods: tuple[str, ...], task: Task, has_unlabeled: bool) -> None:
    for method in methods:
        if method in NEED_CLASSES and task == "regression":
            raise UserError(f"The baseline {method} needs classes, but the task is a regression.")
        if method in NEED_UNLABELED and not has_unlabeled:
            raise UserError(f"The baseline {method} needs data.unlabeled.")
        if method in _PACKAGES and find_spec(_PACKAGES[method].replace("-", "_")) is None:
            raise UserError(
                f"The baseline {method} needs a package: pip install {_PACKAGES[method]}."
            )


@dataclass(frozen=True)
class Methods:
    """Fits any method on some labeled rows."""

    backbone: Backbone
    target: Target
    settings: HeadSettings
    seed: int
    validation: Examples | None = None  # labels beyond the budget, for networks to stop early on
    unlabeled: np.ndarray | None = None
    base_rates: BaseRates | None = None  # of the file that the rows are drawn from

    def _stopping(self, train: Examples, layout: Layout) -> tuple[Examples, Examples | None]:
        """Return a network's rows to train on and to stop early on. It splits plain rows itself."""
        if self.validation is None and (fold := layout.for_early_stopping(train.labels, self.seed)):
            return train.take(fold[0]), train.take(fold[1])
        return train, self.validation

    def model(self, train: Examples, layout: Layout = PLAIN, pretrained: bool = True) -> Model:
        backbone = self.backbone if pretrained else self.backbone.untrained(self.seed)
        stops_early = self.settings.kind(backbone.recipe) == "mlp"
        rows = self._stopping(train, layout if stops_early else PLAIN)
        model = fit_model(backbone, self.target, *rows, self.settings, self.seed)
        if self.base_rates and self.base_rates.distort(train.labels):
            offsets = self.base_rates.offsets(model.predict_encoded)
            return replace(model, link=replace(model.link, offsets=offsets))
        return model

    def fit(self, method: str, train: Examples, layout: Layout = PLAIN) -> baselines.Predictor:
        if self.target.classes and len(np.unique(train.labels)) < len(self.target.classes):
            return self._fit_some_classes(method, train, layout)
        if method in ("pretrained", "untrained"):
            return self.model(train, layout, method == "pretrained").predict_encoded
        predict = self._fit_baseline(method, train, layout)
        if self.base_rates and self.base_rates.distort(train.labels):
            offsets = self.base_rates.offsets(predict)
            return lambda ids: shifted(predict(ids), offsets)
        return predict

    def scored(
        self, method: str, trials: Trials, first: baselines.Predictor | None = None
    ) -> Scored:
        """Fit and predict in each trial. `first` is the first one's, if that is fitted already."""

        def predicted(trial: Trial) -> np.ndarray:
            if first and trial is trials.each[0]:
                return first(trial.test.ids)
            return self.fit(method, trial.train, trial.layout)(trial.test.ids)

        def on_one_core(trial: Trial) -> np.ndarray:
            with _thread_pools().limit(limits=1, user_api="openmp"):  # in this thread alone
                return predicted(trial)

        # These use all cores by themselves, or a global generator. And many labels need memory.
        most = max((len(trial.train.ids) for trial in trials.each), default=0)
        if method in _PACKAGES or len(trials.each) < 2 or most > SIDE_BY_SIDE_ROWS:
            return trials.scored(map(predicted, trials.each))
        with _thread_pools().limit(limits=1, user_api="blas"):
            return trials.scored(map_on_cores(on_one_core, trials.each))

    def _fit_some_classes(
        self, method: str, train: Examples, layout: Layout
    ) -> baselines.Predictor:
        """A fold by group or time may lack a class. That gets half a label's probability."""
        held, numbers = np.unique(train.labels, return_inverse=True)
        target = Target(self.target.name, [self.target.classes[c] for c in held], None)
        fewer = replace(self, target=target, validation=None, base_rates=None)
        predict = fewer.fit(method, Examples(train.ids, numbers), layout)

        def predict_all(ids: np.ndarray) -> np.ndarray:
            whole = np.full((len(ids), len(self.target.classes)), 0.5 / len(numbers))
            whole[:, held] = predict(ids)
            return whole / whole.sum(axis=1, keepdims=True)

        return predict_all

    def _fit_baseline(self, method: str, train: Examples, layout: Layout) -> baselines.Predictor:
        vocabulary = self.backbone.vocabulary
        match method:
            case "linear":
                return baselines.linear(vocabulary, train)
            case "boosted_trees":
                return baselines.boosted_trees(vocabulary, train, self.seed)
            case "catboost":
                return baselines.catboost(vocabulary, train, self.seed)
            case "tabnet":
                return fit_tabnet(vocabulary, *self._stopping(train, layout), self.seed)
        classes = len(self.target.classes)
        rows = self._stopping(train, layout)
        return fit_mlp(method, vocabulary, classes, *rows, self.unlabeled, self.seed)
