"""Columns that give the label away."""

import numpy as np
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tabtransformer.finetuning.draws import draw_order
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.training.examples import Examples

LEAST_ROWS, MOST_ROWS = 20, 5000
SUSPECT_SCORE = 0.97  # of balanced accuracy, or of R²


def giveaways(vocabulary: Vocabulary, labeled: Examples) -> list[str]:
    """Return the features from which alone a tree predicts held-out labels almost perfectly."""
    ids, labels = labeled.take(draw_order(labeled.labels, seed=0)[:MOST_ROWS])
    if len(labels) < LEAST_ROWS:
        return []
    is_quantity, folds = labeled.is_regression, KFold(10, shuffle=True, random_state=0)
    if is_quantity:  # as ranks, or a few large values would decide
        labels = np.unique(labels, return_inverse=True)[1].astype(float)

    def score(column: np.ndarray) -> float:
        tree = DecisionTreeRegressor if is_quantity else DecisionTreeClassifier
        guesses = cross_val_predict(tree(random_state=0), column[:, None], labels, cv=folds)
        if is_quantity:
            return float(r2_score(labels, guesses))
        return float(np.mean([(guesses[labels == c] == c).mean() for c in np.unique(labels)]))

    shown = zip((feature.heading for feature in vocabulary.features), ids.T, strict=True)
    return [name for name, column in shown if name and score(column) >= SUSPECT_SCORE]
