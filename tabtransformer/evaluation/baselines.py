"""What a user would get from the same labels without a network."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge

from tabtransformer.ids import MISSING
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.training.examples import Examples

Predictor = Callable[[np.ndarray], np.ndarray]  # ids -> (rows, classes) probabilities, or values

MANY_LABELS = 2000
TREE_CATEGORIES = 255  # scikit-learn's limit; ids fall in frequency, so the rarest are pooled


def _fit(estimator: Any, features: Callable[[np.ndarray], Any], train: Examples) -> Predictor:
    estimator.fit(features(train.ids), train.labels)
    predict = estimator.predict if train.is_regression else estimator.predict_proba
    return lambda ids: predict(features(ids))


def linear(vocabulary: Vocabulary, train: Examples) -> Predictor:
    """Fit on one-hot categories and normal scores; a regression, on standardised values too."""
    by_id = []  # each column's matrix has one row per id: that id's features
    for feature in vocabulary.features:
        if trends := feature.trends(with_values=train.is_regression):
            by_id.append(sparse.csr_array(np.stack(trends, axis=1)))
        else:
            by_id.append(sparse.eye_array(len(feature.id_counts), format="csr"))

    def features(ids: np.ndarray) -> sparse.csr_array:
        parts = [matrix[column] for matrix, column in zip(by_id, ids.T, strict=True)]
        return sparse.hstack(parts, format="csr", dtype=np.float64)

    estimator = Ridge() if train.is_regression else LogisticRegression(C=0.3, max_iter=2000)
    return _fit(estimator, features, train)


def tree_features(vocabulary: Vocabulary, ids: np.ndarray, most: int | None = None) -> pd.DataFrame:
    """A number's level has the number's own order, which is all that a tree looks at."""
    categories = set(category_positions(vocabulary))
    columns = {}
    for position, cells in enumerate(ids.T):
        if position in categories:
            columns[position] = cells.clip(0, most)
        else:
            columns[position] = np.where(cells == MISSING, np.nan, cells)
    return pd.DataFrame(columns)


def category_positions(vocabulary: Vocabulary) -> list[int]:
    """Return the places of the features whose ids have no order."""
    return [i for i, feature in enumerate(vocabulary.features) if not feature.trends()]


def boosted_trees(vocabulary: Vocabulary, train: Examples, seed: int) -> Predictor:
    """Fit scikit-learn's, with leaves small enough to split 50 rows."""
    rows = len(train.labels)
    kind = HistGradientBoostingRegressor if train.is_regression else HistGradientBoostingClassifier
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
    empty = {int(i): 0 for i in np.flatnonzero((train.ids == MISSING).all(axis=0))}
    return _fit(
        estimator,
        lambda ids: tree_features(vocabulary, ids, TREE_CATEGORIES - 1).fillna(empty),
        train,
    )


def catboost(vocabulary: Vocabulary, train: Examples, seed: int) -> Predictor:
    """Fit 300 slow trees on few labels, and with CatBoost's own defaults on many."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    few = {"iterations": 300, "learning_rate": 0.03} if len(train.labels) < MANY_LABELS else {}
    estimator = (CatBoostRegressor if train.is_regression else CatBoostClassifier)(
        cat_features=category_positions(vocabulary),
        random_seed=seed,
        verbose=False,
        allow_writing_files=False,
        **few,
    )
    return _fit(estimator, lambda ids: tree_features(vocabulary, ids), train)
