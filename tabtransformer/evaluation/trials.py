"""The rows that a budget's methods are fitted on and scored on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tabtransformer.evaluation.estimates import Predictions, Scored
from tabtransformer.finetuning.draws import draw, draw_order
from tabtransformer.finetuning.splits import Layout
from tabtransformer.training.examples import Examples

LEAST_SPARE_ROWS, MOST_SPARE_ROWS = 100, 20_000
CHOSEN = (
    "The models cannot be scored: their labels were chosen, so they are no sample of the table. "
    "Label some plain random rows, with `tabtransformer select --random 100`, or set data.test. "
    "Those must hold two classes or more."
)
UNSPLIT = (
    "The models cannot be scored: no split by data.group or data.time leaves labels that differ "
    "on both sides. Label rows of more groups or times, or set data.test."
)


@dataclass(frozen=True)
class Trial:
    train: Examples
    test: Examples
    units: np.ndarray  # of the test rows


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
    scored_on: str
    cross_validated: bool = False
    are_drawn: bool = False  # each fold trains on a draw of its own
    unscored: str = ""  # why there is no trial

    def scored(self, predicted: Iterable[np.ndarray]) -> Scored:
        pairs = zip(self.each, predicted, strict=True)
        trials = [Predictions(trial.test.labels, own, trial.units) for trial, own in pairs]
        return Scored(trials, self.cross_validated, self.are_drawn)

    def halved(self, in_order: bool, seed: int) -> Self:
        """Return the same test rows, for half of the labels."""

        def half(train: Examples) -> Examples:
            count = len(train.labels) // 2
            return train.take(slice(count)) if in_order else draw(train, count, seed)

        return replace(self, each=[replace(trial, train=half(trial.train)) for trial in self.each])

    @classmethod
    def on(cls, drawn: list[Examples], test: HeldOut) -> Self:
        each = [Trial(train, test.rows, test.units) for train in drawn]
        return cls(each, f"{len(test.units):,} {test.kind} rows")

    @classmethod
    def of_chosen(cls, train: Examples, test: HeldOut | None) -> Self:
        """Chosen rows lie near the boundary, so a score on them would say little of the table."""
        return cls.on([train], test) if test else cls([], "nothing", unscored=CHOSEN)

    @classmethod
    def plan(
        cls,
        labeled: Examples,
        test: HeldOut | None,
        count: int,
        draws: int,
        seed: int,
        layout: Layout = Layout(),  # noqa: B008  # it is frozen
    ) -> Self:
        """Unless cross-validated, the first trial trains on the registered model's own draw."""
        labels = labeled.labels
        seeds = [(seed + index) % 2**32 for index in range(draws if count < len(labels) else 1)]
        drawn = [draw(labeled, count, each) for each in seeds]
        if test is not None:
            return cls.on(drawn, test)
        if not layout.is_plain:
            return cls.folds(labeled, layout, count, seed)

        spare = [draw_order(labels, each)[count : count + MOST_SPARE_ROWS] for each in seeds]
        left = labels[spare[0]]  # every draw leaves the same number of each class
        if len(left) >= LEAST_SPARE_ROWS and (labeled.is_regression or set(left) == set(labels)):
            each = [
                Trial(t, labeled.take(rows), rows) for t, rows in zip(drawn, spare, strict=True)
            ]
            return cls(each, f"{len(left):,} undrawn rows")
        return cls.folds(drawn[0], layout, count, seed)

    @classmethod
    def folds(cls, rows: Examples, layout: Layout, count: int, seed: int) -> Self:
        """Each fold trains on at most `count` rows."""
        if not (folds := layout.folds(rows.labels, seed)):
            return cls([], "nothing", unscored=UNSPLIT)
        units, each = layout.units(len(rows.labels)), []
        for kept, held in folds:
            if len(held) > (most := MOST_SPARE_ROWS // len(folds)):
                held = held[draw_order(rows.labels[held], seed)[:most]]
            each.append(Trial(draw(rows.take(kept), count, seed), rows.take(held), units[held]))
        name = f"{len(folds)}-fold cross-validation{layout.words}"
        return cls(each, name, cross_validated=True, are_drawn=count < len(folds[0][0]))
