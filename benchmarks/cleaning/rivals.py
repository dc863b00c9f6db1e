"""The usual imputers, each fitted on 10,000 rows. They give numbers as unrounded normal scores."""

from typing import Any, Self

import numpy as np
import polars as pl
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import BaseEstimator
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

from benchmarks.cleaning.tasks import Task, blanked

ROWS = 10_000
MOST_CLASSES = 30  # the commonest categories, which are the only ones predicted
NEIGHBOURS, ROUNDS = 20, 3
TREES: dict[str, Any] = {"n_estimators": 100, "learning_rate": 0.07, "num_leaves": 15}
TREES |= {"reg_lambda": 1, "n_jobs": 1, "verbose": -1}

Filled = dict[str, Any]


class _Trees(BaseEstimator):
    """Boosted trees for any column of `_matrix`, in which only categories are whole numbers."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        if (y != y.round()).any():
            self.trees_ = LGBMRegressor(**TREES).fit(X, y)
        else:
            self.trees_ = LGBMClassifier(**TREES).fit(X[y < MOST_CLASSES], y[y < MOST_CLASSES])
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return np.asarray(self.trees_.predict(X))


def _values(task: Task, name: str) -> pl.Series:
    counts = task.train[name].drop_nulls().value_counts(name="_count")
    return counts.sort("_count", name, descending=[True, False])[name]


def _matrix(task: Task, rows: pl.DataFrame) -> np.ndarray:
    """Return numbers as normal scores, then categories as their ranks by count."""
    columns = [task.scores(rows[name]) for name in task.numbers]
    for name in task.categories:
        values = _values(task, name)
        ranks = rows[name].replace_strict(values, range(len(values)), default=None)
        columns.append(ranks.cast(pl.Float64).to_numpy())
    return np.column_stack(columns)


def _filled(task: Task, matrix: np.ndarray) -> Filled:
    filled: Filled = dict(zip([*task.numbers, *task.categories], matrix.T, strict=True))
    return filled | {n: _values(task, n).gather(filled[n].astype(int)) for n in task.categories}


def commonest(task: Task) -> Filled:
    return _filled(task, np.zeros(task.truth.shape))


def per_column(task: Task) -> Filled:
    """One model for each column, trained on rows that have blanks like the scored ones."""
    train = task.train.head(ROWS)
    whole, shown, scored = (_matrix(task, r) for r in (train, blanked(train, 1), task.blanked))
    found = np.zeros_like(scored)
    for at, own in enumerate(whole.T):
        known = ~np.isnan(own)
        trees = _Trees().fit(np.delete(shown, at, 1)[known], own[known])
        found[:, at] = trees.predict(np.delete(scored, at, 1))
    return _filled(task, found)


def iterative(task: Task) -> Filled:
    imputer = IterativeImputer(_Trees(), max_iter=ROUNDS, initial_strategy="median", tol=0)
    imputer.fit(_matrix(task, task.train.head(ROWS)))
    return _filled(task, imputer.transform(_matrix(task, task.blanked)))


def neighbours(task: Task) -> Filled:
    def one_hot(rows: pl.DataFrame) -> np.ndarray:
        numbers, ranks = np.hsplit(_matrix(task, rows), [len(task.numbers)])
        ranks = ranks[:, :, None]
        flags = np.where(np.isnan(ranks), np.nan, ranks == np.arange(MOST_CLASSES))
        return np.c_[numbers, flags.reshape(len(rows), -1)]

    train, scored = one_hot(task.train.head(ROWS)), one_hot(task.blanked)
    used = np.nanmax(np.abs(train), axis=0) > 0
    scored[:, used] = (
        KNNImputer(n_neighbors=NEIGHBOURS).fit(train[:, used]).transform(scored[:, used])
    )
    numbers, flags = np.hsplit(np.nan_to_num(scored), [len(task.numbers)])
    shape = len(scored), len(task.categories), MOST_CLASSES
    return _filled(task, np.c_[numbers, flags.reshape(shape).argmax(axis=2)])


def rounded(task: Task) -> Filled:
    """The trees of `per_column`, held to values that the column has, as `impute` is."""
    filled = per_column(task)
    for name in task.numbers:
        held = task.scores(task.train[name].drop_nulls().unique().sort())
        filled[name] = held[((held[1:] + held[:-1]) / 2).searchsorted(filled[name])]
    return filled


RIVALS = {each.__name__: each for each in (commonest, neighbours, iterative, per_column, rounded)}
