"""Scoring a budget's model beside the same network untrained, and logistic regression."""

from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import StratifiedKFold

from tabtransformer.evaluation.baselines import Predictor, logistic_regression
from tabtransformer.evaluation.metrics import score
from tabtransformer.finetuning.fit import fit_model
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.settings import HeadSettings
from tabtransformer.table.target import Target
from tabtransformer.training.supervised import Examples

METHODS = {
    "pretrained": "Pretrained",
    "untrained": "No pretraining",
    "logistic_regression": "Logistic regression",
}
FOLDS = 5
LEAST_SPARE_ROWS, MOST_SPARE_ROWS = 100, 20_000

Scores = dict[str, dict[str, float]]  # method -> metric -> value


def take(examples: Examples, rows: np.ndarray) -> Examples:
    return examples[0][rows], examples[1][rows]


def spare_rows(labeled: Examples, order: np.ndarray, drawn: int) -> Examples | None:
    """Return labeled rows outside a draw to score on, if they are enough and hold every class."""
    spare = take(labeled, order[drawn : drawn + MOST_SPARE_ROWS])
    enough = len(spare[1]) >= LEAST_SPARE_ROWS and set(spare[1]) == set(np.unique(labeled[1]))
    return spare if enough else None


@dataclass(frozen=True)
class Comparison:
    backbone: Backbone
    target: Target
    validation: Examples | None
    settings: HeadSettings
    seed: int

    def fit(self, train: Examples, backbone: Backbone | None = None) -> Model:
        backbone = backbone or self.backbone
        return fit_model(backbone, self.target, train, self.validation, self.settings, self.seed)

    def on_rows(self, model: Model, train: Examples, test: Examples) -> Scores:
        """Score a model fitted on `train`, and the other methods fitted on the same rows."""
        predictors: dict[str, Predictor] = {
            "pretrained": model.probabilities,
            "untrained": self.fit(train, self.backbone.untrained(self.seed)).probabilities,
            "logistic_regression": logistic_regression(self.backbone.vocabulary, train),
        }
        return {method: score(test[1], predict(test[0])) for method, predict in predictors.items()}

    def cross_validated(self, drawn: Examples) -> tuple[Scores, int]:
        """Return the mean scores over folds of the draw, and the number of folds."""
        folds = min(FOLDS, int(np.bincount(drawn[1]).min()))
        per_fold = []
        for kept, held in StratifiedKFold(folds, shuffle=True, random_state=self.seed).split(
            *drawn
        ):
            train = take(drawn, kept)
            per_fold.append(self.on_rows(self.fit(train), train, take(drawn, held)))
        means = {
            method: {key: float(np.mean([f[method][key] for f in per_fold])) for key in metrics}
            for method, metrics in per_fold[0].items()
        }
        return means, folds
