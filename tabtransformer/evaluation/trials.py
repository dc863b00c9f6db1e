"""The rows that a budget's methods are fitted on and scored on."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold

from tabtransformer.finetuning.draws import draw, draw_order
from tabtransformer.training.examples import Examples

FOLDS = 5
LEAST_SPARE_ROWS, MOST_SPARE_ROWS = 100, 20_000
UNSCORED = (
    "The models cannot be scored: their labels were chosen, so they are no sample of the table. "
    "Label some plain random rows, with `tabtransformer select --random 100`, or set data.test. "
    "Those must hold two classes or more."
)


@dataclass(frozen=True)
class Trial:
    train: Examples
    test: Examples


@dataclass(frozen=True)
class Trials:
    """Several draws of a budget, or the folds of one."""

    each: list[Trial]
    scored_on: str
    cross_validated: bool = False

    @classmethod
    def of_chosen(cls, train: Examples, test: Examples | None, kind: str) -> Self:
        """Chosen rows lie near the boundary, so a score on them would say little of the table."""
        if test is None:
            return cls([], "nothing")
        return cls([Trial(train, test)], f"{len(test.labels):,} {kind} rows")

    @classmethod
    def plan(
        cls,
        labeled: Examples,
        test: Examples | None,
        count: int,
        draws: int,
        seed: int,
        kind: str = "test",
    ) -> Self:
        """Unless cross-validated, the first trial trains on the registered model's own draw."""
        labels = labeled.labels
        seeds = [(seed + index) % 2**32 for index in range(draws if count < len(labels) else 1)]
        drawn = [draw(labeled, count, each) for each in seeds]
        if test is not None:
            return cls([Trial(train, test) for train in drawn], f"{len(test.labels):,} {kind} rows")

        has_classes = not labeled.is_regression
        spare = [
            labeled.take(draw_order(labels, s)[count : count + MOST_SPARE_ROWS]) for s in seeds
        ]
        left = spare[0].labels  # every draw leaves the same number of each class
        if len(left) >= LEAST_SPARE_ROWS and (not has_classes or set(left) == set(labels)):
            return cls(list(map(Trial, drawn, spare)), f"{len(left):,} undrawn rows")

        rows = drawn[0]
        folds = min(FOLDS, int(np.bincount(rows.labels).min())) if has_classes else FOLDS
        splitter = (StratifiedKFold if has_classes else KFold)(
            folds, shuffle=True, random_state=seed
        )
        each = [Trial(rows.take(kept), rows.take(held)) for kept, held in splitter.split(*rows)]
        return cls(each, f"{folds}-fold cross-validation", cross_validated=True)
