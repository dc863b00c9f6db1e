"""What a user would get from the same labels without a network."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from tabtransformer.model.columns import normal_scores
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.training.supervised import Examples

Predictor = Callable[[np.ndarray], np.ndarray]  # ids -> (rows, classes) probabilities


def logistic_regression(vocabulary: Vocabulary, train: Examples) -> Predictor:
    """Fit on one-hot categories and normal scores, both known from the unlabeled rows."""
    # Each column's matrix has one row per id: that id's features.
    by_id = [
        sparse.csr_array(normal_scores(column)[:, None])
        if column.numeric
        else sparse.eye_array(len(column.counts), format="csr")
        for column in vocabulary.id_counts()
    ]

    def features(ids: np.ndarray) -> sparse.csr_array:
        parts = [matrix[column] for matrix, column in zip(by_id, ids.T, strict=True)]
        return sparse.hstack(parts, format="csr", dtype=np.float64)

    regression = LogisticRegression(C=0.3, max_iter=2000).fit(features(train[0]), train[1])
    return lambda ids: regression.predict_proba(features(ids))
