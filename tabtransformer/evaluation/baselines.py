"""What a user would get from the same labels without a network."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge

from tabtransformer.ids import MISSING
from tabtransformer.model.columns import normal_scores
from tabtransformer.table.vocabulary import Numeric, Vocabulary
from tabtransformer.training.supervised import Examples

Predictor = Callable[[np.ndarray], np.ndarray]  # ids -> (rows, classes) probabilities, or values

MANY_LABELS = 2000
TREE_CATEGORIES = 255  # scikit-learn's limit; ids fall in frequency, so the rarest are pooled


def _fit(estimator: Any, features: Callable[[np.ndarray], Any], train: Examples) -> Predictor:
    estimator.fit(features(train[0]), train[1])
    predict = estimator.predict if _is_regression(train) else estimator.predict_proba
    return lambda ids: predict(features(ids))


def _is_regression(train: Examples) -> bool:
    return train[1].dtype.kind == "f"


def linear(vocabulary: Vocabulary, train: Examples) -> Predictor:
    """Fit on one-hot categories and normal scores; a regression, on standardised values too."""
    by_id = []  # each column's matrix has one row per id: that id's features
    for feature in vocabulary.features:
        column = feature.id_counts()
        if isinstance(feature, Numeric):
            values = [feature.standard_values()] * _is_regression(train)
            by_id.append(sparse.csr_array(np.stack([normal_scores(column), *values], axis=1)))
        else:
            by_id.append(sparse.eye_array(len(column.counts), format="csr"))

    def features(ids: np.ndarray) -> sparse.csr_array:
        parts = [matrix[column] for matrix, column in zip(by_id, ids.T, strict=True)]
        return sparse.hstack(parts, format="csr", dtype=np.float64)

    estimator = Ridge() if _is_regression(train) else LogisticRegression(C=0.3, max_iter=2000)
    return _fit(estimator, features, train)


def tree_features(vocabulary: Vocabulary, ids: np.ndarray, most: int | None = None) -> pd.DataFrame:
    """A number's level has the number's own order, which is all that a tree looks at."""
    return pd.DataFrame(
        {
            position: np.where(cells == MISSING, np.nan, cells)
            if isinstance(feature, Numeric)
            else cells.clip(0, most)
            for position, (feature, cells) in enumerate(
                zip(vocabulary.features, ids.T, strict=True)
            )
        }
    )


def category_positions(vocabulary: Vocabulary) -> list[int]:
    return [i for i, feature in enumerate(vocabulary.features) if not isinstance(feature, Numeric)]


def boosted_trees(vocabulary: Vocabulary, train: Examples, seed: int) -> Predictor:
    """Fit scikit-learn's, with leaves small enough to split 50 rows."""
    rows = len(train[1])
    kind = (
        HistGradientBoostingRegressor if _is_regression(train) else HistGradientBoostingClassifier
    )
    estimator = kind(
        learning_rate=0.05,
        max_iter=100 if rows < MANY_LABELS else 300,
        max_depth=4 if rows < MANY_LABELS else 6,
        min_samples_leaf=min(max(rows // 50, 3), 20),
        l2_regularization=1.0,
        max_features=0.3,
        categorical_features=category_positions(vocabulary) or None,
        early_stopping=False,
        random_state=seed,
    )
    # A number that no labeled row has cannot be binned.
    empty = {int(i): 0 for i in np.flatnonzero((train[0] == MISSING).all(axis=0))}
    return _fit(
        estimator,
        lambda ids: tree_features(vocabulary, ids, TREE_CATEGORIES - 1).fillna(empty),
        train,
    )


def catboost(vocabulary: Vocabulary, train: Examples, seed: int) -> Predictor:
    """Fit 300 slow trees on few labels, and with CatBoost's own defaults on many."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    few = {"iterations": 300, "learning_rate": 0.03} if len(train[1]) < MANY_LABELS else {}
    estimator = (CatBoostRegressor if _is_regression(train) else CatBoostClassifier)(
        cat_features=category_positions(vocabulary),
        random_seed=seed,
        verbose=False,
        allow_writing_files=False,
        **few,
    )
    return _fit(estimator, lambda ids: tree_features(vocabulary, ids), train)
