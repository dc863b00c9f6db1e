"""How often a report names a winner between two methods that are equally good."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.accuracy.draws import encoded
from benchmarks.trust.tables import Rows, Tables
from tabtransformer.evaluation.baselines import Predictor
from tabtransformer.evaluation.comparison import HeldOut, Methods, Trials
from tabtransformer.evaluation.metrics import Predictions, independent_rows
from tabtransformer.labels.splits import drawn_rows
from tabtransformer.labels.target import Examples
from tabtransformer.pipeline.config import ReportSettings
from tabtransformer.report.verdict import side

BUDGETS, FILE_ROWS, TEST_ROWS = (50, 200), 1000, 500
TWINS, COINS = 8, 2  # reports per table

Fit = Callable[[Examples], Predictor]


def _names_a_winner(pair: tuple[Fit, Fit], labeled: Examples, test: Examples | None) -> bool:
    """With no test rows the report has one budget, of all the labels. Else it has both."""
    held = test and HeldOut(test, np.arange(len(test.labels)), "test")
    budgets, sides = BUDGETS if test else [len(labeled.labels)], []
    for count in budgets:
        trials = Trials.plan(labeled, held, count, ReportSettings().draws, 0)
        ours, theirs = (trials.scored(f(t.train)(t.test.ids) for t in trials.each) for f in pair)
        rows = Predictions.joined(ours.own.trials)
        result: Any = SimpleNamespace(independent_rows=independent_rows(rows.labels, rows.units))
        sides.append(side(result, ours.minus(theirs, "auc"), len(budgets)))
    return any(sides)


def _twin(methods: Methods, random: np.random.RandomState, train: Examples) -> Predictor:
    """Logistic regression on a random two thirds of the labels."""
    rows = drawn_rows(train.labels, 2 * len(train.labels) // 3, random.randint(2**31))
    return methods.fit("linear", train.take(rows))


def winners(tables: Tables) -> Rows:
    random = np.random.RandomState(0)
    named: dict[str, list[tuple[bool, bool]]] = {"Twins": [], "Coin tosses": []}
    for split, methods in tables.binary():
        train, scored = (encoded(split, methods.backbone, n) for n in ("train", tables.scored))
        twin = partial(_twin, methods, random)
        for number in range(TWINS + COINS):
            rows = train.take(random.permutation(len(train.labels))[:FILE_ROWS])
            test, pair, kind = scored.take(slice(TEST_ROWS)), (twin, twin), "Twins"
            if number >= TWINS:
                rows, test = (
                    Examples(e.ids, random.randint(2, size=len(e.ids))) for e in (rows, test)
                )
                pair = partial(methods.fit, "pretrained"), partial(methods.fit, "linear")
                kind = "Coin tosses"
            few = rows.take(drawn_rows(rows.labels, BUDGETS[number % 2], 0))
            named[kind].append(
                (_names_a_winner(pair, few, None), _names_a_winner(pair, rows, test))
            )
    yield "Methods", "Reports of each kind", "Cross-validated", "With test rows"
    for kind, each in named.items():
        yield kind, str(len(each)), *(f"{share:.0%}" for share in np.mean(each, axis=0))
