"""The rows that a budget's methods are fitted on and scored on."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold

from tabtransformer.finetuning.draws import draw_order
from tabtransformer.training.supervised import Examples, take

FOLDS = 5
LEAST_SPARE_ROWS, MOST_SPARE_ROWS = 100, 20_000


def draw(labeled: Examples, count: int, seed: int) -> Examples:
    return take(labeled, np.sort(draw_order(labeled[1], seed)[:count]))


@dataclass(frozen=True)
class Trials:
    """Pairs of training rows and held-out rows: several draws, or the folds of one."""

    pairs: list[tuple[Examples, Examples]]
    scored_on: str
    cross_validated: bool = False

    @classmethod
    def plan(
        cls, labeled: Examples, test: Examples | None, count: int, draws: int, seed: int
    ) -> Self:
        """Unless cross-validated, the first pair trains on the registered model's own draw."""
        labels = labeled[1]
        seeds = [(seed + index) % 2**32 for index in range(draws if count < len(labels) else 1)]
        drawn = [draw(labeled, count, each) for each in seeds]
        if test is not None:
            return cls([(train, test) for train in drawn], f"{len(test[1]):,} test rows")

        has_classes = labels.dtype.kind != "f"
        spare = [
            take(labeled, draw_order(labels, s)[count : count + MOST_SPARE_ROWS]) for s in seeds
        ]
        left = spare[0][1]  # every draw leaves the same number of each class
        if len(left) >= LEAST_SPARE_ROWS and (not has_classes or set(left) == set(labels)):
            return cls(list(zip(drawn, spare, strict=True)), f"{len(left):,} undrawn rows")

        rows = drawn[0]
        folds = min(FOLDS, int(np.bincount(rows[1]).min())) if has_classes else FOLDS
        splitter = (StratifiedKFold if has_classes else KFold)(
            folds, shuffle=True, random_state=seed
        )
        pairs = [(take(rows, kept), take(rows, held)) for kept, held in splitter.split(*rows)]
        return cls(pairs, f"{folds}-fold cross-validation", cross_validated=True)
