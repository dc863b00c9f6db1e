"""Comparing the model with baselines: the trials that all share, and each method's scores."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Self

import numpy as np
from threadpoolctl import ThreadpoolController

from tabtransformer.backbone.runtime import map_on_cores
from tabtransformer.errors import UserError
from tabtransformer.evaluation import baselines
from tabtransformer.evaluation.baselines import Predictor
from tabtransformer.evaluation.metrics import (
    Difference,
    Predictions,
    TrialPredictions,
    metrics_of,
    score,
)
from tabtransformer.evaluation.results import BudgetResult, Doubling
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.base_rate import BaseRates, shifted
from tabtransformer.finetuning.fit import fine_tune, without_hinted_words
from tabtransformer.labels.held_out import FittedRows
from tabtransformer.labels.hints import Hint, hints_of
from tabtransformer.labels.splits import BY_ROW, SplitBy, draw_order, drawn_rows, least_budget
from tabtransformer.labels.target import Examples, Target, Task
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.settings import HeadSettings

log = logging.getLogger(__name__)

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
_TITLES = {
    "pretrained": "Pretrained",
    "untrained": "No pretraining",
    "no_hints": "Without hints",
    "linear": "Logistic regression",
    "single_column": "Best single column",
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


@dataclass(frozen=True)
class Trial:
    """One split of the labels, into rows to fit on and rows to score on."""

    train: Examples
    test: Examples
    units: np.ndarray  # of the test rows
    split_by: SplitBy = BY_ROW  # of the training rows

    def training_on(self, rows: np.ndarray) -> Self:
        return replace(self, train=self.train.take(rows), split_by=self.split_by.take(rows))

    def testing_on(self, rows: np.ndarray) -> Self:
        return replace(self, test=self.test.take(rows), units=self.units[rows])


@dataclass(frozen=True)
class HeldOut:
    """Test rows, or random rows from `select`, that no budget trains on."""

    rows: Examples
    units: np.ndarray
    kind: str


@dataclass(frozen=True)
class Trials:
    """The trials of one budget: several draws of its labels, or cross-validation folds."""

    each: list[Trial]
    kind: str = ""  # of the test rows, or of the folds
    cross_validated: bool = False
    are_drawn: bool = False  # each fold trains on a draw of its own
    unscored: str = ""  # why there is no trial
    shares: np.ndarray | None = None  # of the classes in the table, if the test rows have others

    @property
    def scored_on(self) -> str:
        if self.cross_validated:
            return f"{len(self.each)}-fold cross-validation{self.kind}"
        return f"{len(self.each[0].units):,} {self.kind} rows" if self.each else "nothing"

    def scored(self, predicted: Iterable[np.ndarray]) -> TrialPredictions:
        trials = [
            Predictions(trial.test.labels, own, trial.units, self._weights(trial.test.labels))
            for trial, own in zip(self.each, predicted, strict=True)
        ]
        return TrialPredictions(trials, self.cross_validated, self.are_drawn)

    def _weights(self, labels: np.ndarray) -> np.ndarray | None:
        if self.shares is None:
            return None
        return self.shares[labels] * len(labels) / np.bincount(labels)[labels]

    def without_repeats(self, vocabulary: Vocabulary) -> Self:
        """Drop the test rows that repeat one of their trial's training rows."""
        each = []
        for trial in self.each:
            fitted = FittedRows.of(vocabulary, trial.train.ids)
            rest = trial.testing_on(np.flatnonzero(~fitted.repeated_in(vocabulary, trial.test.ids)))
            if len(np.unique(rest.test.labels)) >= min(len(np.unique(trial.test.labels)), 2):
                each.append(rest)
            elif not self.cross_validated:
                return type(self)([], unscored=REPEATED)
        if self.each and not each:
            return type(self)([], unscored=REPEATED)
        return replace(self, each=each)

    @classmethod
    def plan(
        cls,
        labeled: Examples,
        test: HeldOut | None,
        count: int,
        draws: int,
        seed: int,
        split_by: SplitBy = BY_ROW,
        are_chosen: bool = False,
    ) -> Self:
        """Plan trials on the test rows, else on undrawn rows, else by cross-validation.

        Unless cross-validated, the first trial trains on the registered model's own draw. Rows
        that `select` chose are no sample: they are taken in order, and cannot score.
        """
        labels = labeled.labels
        seeds = [(seed + index) % 2**32 for index in range(draws if count < len(labels) else 1)]
        drawn = [np.arange(count)] if are_chosen else [drawn_rows(labels, count, s) for s in seeds]
        if test is not None:
            whole = Trial(labeled, test.rows, test.units, split_by)
            return cls(list(map(whole.training_on, drawn)), test.kind)
        if are_chosen:
            return cls([], unscored=CHOSEN)
        if not split_by.is_by_row:
            return cls.folds(labeled, split_by, count, seed)
        spare = [draw_order(labels, each)[count : count + MOST_SPARE_ROWS] for each in seeds]
        left = labels[spare[0]]  # every draw leaves the same number of each class
        if len(left) >= LEAST_SPARE_ROWS and (labeled.is_regression or set(left) == set(labels)):
            whole = Trial(labeled, labeled, np.arange(len(labels)))
            pairs = zip(drawn, spare, strict=True)
            return cls([whole.training_on(own).testing_on(rest) for own, rest in pairs], "undrawn")
        return cls.folds(labeled.take(drawn[0]), split_by, count, seed)

    @classmethod
    def folds(cls, rows: Examples, split_by: SplitBy, count: int, seed: int) -> Self:
        """Plan a cross-validation in which each fold trains on at most `count` rows."""
        if not (folds := split_by.folds(rows.labels, seed)):
            return cls([], unscored=UNSPLIT)
        whole, each = Trial(rows, rows, split_by.units(len(rows.labels)), split_by), []
        for kept, held in folds:
            if len(held) > (most := MOST_SPARE_ROWS // len(folds)):
                held = held[draw_order(rows.labels[held], seed)[:most]]
            own = kept[drawn_rows(rows.labels[kept], count, seed)]
            each.append(whole.training_on(own).testing_on(held))
        kind = "" if split_by.groups is None else " by group"
        kind += "" if split_by.times is None else ", on later rows"
        return cls(each, kind, cross_validated=True, are_drawn=count < len(folds[0][0]))


def title(method: str, task: Task) -> str:
    return "Ridge regression" if (method, task) == ("linear", "regression") else _TITLES[method]


def check_methods(methods: tuple[str, ...], task: Task, has_unlabeled: bool) -> None:
    for method in methods:
        if method in NEED_CLASSES and task == "regression":
            raise UserError(f"The baseline {method} needs classes, but the task is a regression.")
        if method in NEED_UNLABELED and not has_unlabeled:
            raise UserError(f"The baseline {method} needs data.unlabeled.")
        if (package := _PACKAGES.get(method)) and not find_spec(package.replace("-", "_")):
            raise UserError(f"The baseline {method} needs a package: pip install {package}.")


@dataclass(frozen=True)
class Methods:
    """Fits and scores the model or any baseline, by its name, with the same settings for all."""

    backbone: Backbone
    target: Target
    settings: HeadSettings
    seed: int
    validation: Examples | None = None  # labels beyond the budget, for networks to stop early on
    unlabeled: np.ndarray | None = None
    base_rates: BaseRates | None = None
    own_hints: Sequence[Hint] | None = None  # in place of those in the settings

    @cached_property
    def hints(self) -> Sequence[Hint]:
        if self.own_hints is not None:
            return self.own_hints
        return hints_of(self.settings.hints, self.backbone.vocabulary, self.target)

    def model(self, train: Examples, split_by: SplitBy = BY_ROW, pretrained: bool = True) -> Model:
        return fine_tune(
            self.backbone if pretrained else self.backbone.untrained(self.seed),
            self.target,
            train,
            self.settings,
            self.seed,
            validation=self.validation,
            split_by=split_by,
            base_rates=self.base_rates,
            hints=self.hints,
        )

    def fit(self, method: str, train: Examples, split_by: SplitBy = BY_ROW) -> Predictor:
        if self.target.classes and len(np.unique(train.labels)) < len(self.target.classes):
            return self._fit_some_classes(method, train, split_by)
        if method in ("pretrained", "untrained"):
            return self.model(train, split_by, method == "pretrained").predict_encoded
        if method == "no_hints":
            return self._fit_without_hints(train, split_by)
        predict = self._fit_baseline(method, train, split_by)
        if self.base_rates and self.base_rates.apply_to(train.labels):
            offsets = self.base_rates.offsets(predict)
            return lambda ids: shifted(predict(ids), offsets)
        return predict

    def scored(
        self, method: str, trials: Trials, first: Predictor | None = None
    ) -> TrialPredictions:
        """Fit and predict in each trial. `first` is the first trial's model, if already fitted."""

        def predicted(trial: Trial) -> np.ndarray:
            if first and trial is trials.each[0]:
                return first(trial.test.ids)
            return self.fit(method, trial.train, trial.split_by)(trial.test.ids)

        def on_one_core(trial: Trial) -> np.ndarray:
            with _thread_pools().limit(limits=1, user_api="openmp"):  # in this thread alone
                return predicted(trial)

        # These use all cores by themselves, or a global generator. And many labels need memory.
        most = max((len(trial.train.ids) for trial in trials.each), default=0)
        if method in _PACKAGES or len(trials.each) < 2 or most > SIDE_BY_SIDE_ROWS:
            return trials.scored(map(predicted, trials.each))
        with _thread_pools().limit(limits=1, user_api="blas"):
            return trials.scored(map_on_cores(on_one_core, trials.each))

    def _fit_some_classes(self, method: str, train: Examples, split_by: SplitBy) -> Predictor:
        """Fit on a fold that lacks a class, and give that class half a label's probability."""
        held, numbers = np.unique(train.labels, return_inverse=True)
        target = Target(self.target.name, [self.target.classes[c] for c in held], None)
        places = {number: place for place, number in enumerate(held.tolist()) if len(held) > 1}
        hints = [replace(h, number=places[h.number]) for h in self.hints if h.number in places]
        fewer = replace(self, target=target, validation=None, base_rates=None, own_hints=hints)
        predict = fewer.fit(method, Examples(train.ids, numbers), split_by)

        def predict_all(ids: np.ndarray) -> np.ndarray:
            whole = np.full((len(ids), len(self.target.classes)), 0.5 / len(numbers))
            whole[:, held] = predict(ids)
            return whole / whole.sum(axis=1, keepdims=True)

        return predict_all

    def _fit_without_hints(self, train: Examples, split_by: SplitBy) -> Predictor:
        """Fit the model with no hints, and without the features for the words that they name."""
        backbone, rates = without_hinted_words(self.backbone), self.base_rates
        kept = np.isin(self.backbone.vocabulary.names, backbone.vocabulary.names)

        def narrow(ids: np.ndarray) -> np.ndarray:
            return ids.compress(kept, axis=1)

        rates = rates and replace(rates, ids=narrow(rates.ids))
        plain = replace(self, backbone=backbone, base_rates=rates, own_hints=())
        model = plain.model(replace(train, ids=narrow(train.ids)), split_by)
        return lambda ids: model.predict_encoded(narrow(ids))

    def _fit_baseline(self, method: str, train: Examples, split_by: SplitBy) -> Predictor:
        vocabulary = self.backbone.vocabulary
        match method:
            case "linear":
                return baselines.linear(vocabulary, train, self.hints)
            case "single_column":
                return baselines.single_column(vocabulary, train)
            case "boosted_trees":
                return baselines.boosted_trees(vocabulary, train, self.seed)
            case "catboost":
                return baselines.catboost(vocabulary, train, self.seed)
        rows = split_by.stopping_rows(train, self.validation, self.seed)
        if method == "tabnet":
            return baselines.fit_tabnet(vocabulary, *rows, self.seed)
        classes = len(self.target.classes)
        return baselines.fit_mlp(method, vocabulary, classes, *rows, self.unlabeled, self.seed)


def with_scores(
    result: BudgetResult,
    earlier: BudgetResult | None,
    methods: Methods,
    trials: Trials,
    ours: Callable[[], TrialPredictions],
) -> BudgetResult:
    """Score each method in `result.inputs`, unless `earlier` has its scores for the same inputs.

    `ours` returns the pretrained model's predictions in the trials.
    """
    metrics = metrics_of(result.task, result.only_ranks)
    each, intervals, own, leads = {}, {}, {}, {}
    for method, inputs in result.inputs.items():
        if earlier and earlier.inputs.get(method) == inputs:
            each[method], intervals[method] = earlier.trials[method], earlier.intervals[method]
            own[method], leads[method] = earlier.own_intervals[method], earlier.leads[method]
            continue
        log.info("  scoring at %s labels: %s", result.budget, title(method, result.task))
        scored = ours() if method == "pretrained" else methods.scored(method, trials)
        found = (score(t.labels, t.predicted, t.given_weights) for t in scored.trials)
        each[method] = [{m.key: scores[m.key] for m in metrics} for scores in found]
        intervals[method] = {m.key: scored.estimate(m.key) for m in metrics}
        own[method] = {m.key: scored.own.estimate(m.key) for m in metrics}
        leads[method] = _lead(ours(), scored, result.task)
    scores, own_scores = (
        {method: {key: e.value for key, e in of[method].items()} for method in of}
        for of in (intervals, own)
    )
    result = replace(result, scores=scores, own_scores=own_scores, trials=each, leads=leads)
    return replace(result, intervals=intervals, own_intervals=own)


def doubling(
    methods: Methods, trials: Trials, ours: TrialPredictions, in_order: bool
) -> Doubling | None:
    """Measure what the second half of the labels gained; None if half are too few to fit on."""
    halved = replace(trials, each=[])
    for trial in trials.each:
        labels = trial.train.labels
        half = drawn_rows(labels, len(labels) // 2, methods.seed)
        halved.each.append(trial.training_on(np.arange(len(half)) if in_order else half))
    fewer, more = (round(np.mean([len(t.train.ids) for t in of.each])) for of in (halved, trials))
    is_varied = all(len(np.unique(trial.train.labels)) > 1 for trial in halved.each)
    if fewer < least_budget(methods.target) or not is_varied:
        return None
    theirs = methods.scored("pretrained", halved)
    return Doubling(fewer, more, _lead(ours, theirs, methods.target.task))


def _lead(ours: TrialPredictions, theirs: TrialPredictions, task: Task) -> Difference:
    """Return the difference in the task's first metric, positive if `ours` is better."""
    metric = metrics_of(task)[0]
    difference = ours.minus(theirs, metric.key)
    return replace(difference, value=metric.sign * difference.value)
