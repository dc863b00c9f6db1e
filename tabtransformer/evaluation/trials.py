"""The rows that a budget's methods are fitted on and scored on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tabtransformer.evaluation.estimates import Predictions, Scored
from tabtransformer.finetuning.draws import draw_order, drawn_rows
from tabtransformer.finetuning.splits import PLAIN, Layout
from tabtransformer.scoring.fitted_rows import FittedRows
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.training.examples import Examples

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
