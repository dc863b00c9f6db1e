"""Scores of predictions."""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import log_loss, mean_absolute_error, roc_auc_score, root_mean_squared_error

from tabtransformer.table.target import Task

Scores = dict[str, float]  # by metric


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    sign: int  # 1 if higher is better, else -1


_CLASSIFICATION = Metric("auc", "AUC", 1), Metric("log_loss", "Log loss", -1)
_REGRESSION = Metric("rmse", "RMSE", -1), Metric("mae", "Mean absolute error", -1)


def metrics_of(task: Task) -> tuple[Metric, Metric]:
    """Return the metric that ranks methods, and the one shown beside it."""
    return _REGRESSION if task == "regression" else _CLASSIFICATION


def score(labels: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None = None) -> Scores:
    """Score (rows,) values, or (rows, classes) probabilities.

    AUC is the mean, over the classes present, of one against the rest.
    """
    if predicted.ndim == 1:
        return {
            "rmse": float(root_mean_squared_error(labels, predicted)),
            "mae": float(mean_absolute_error(labels, predicted)),
        }
    aucs = [roc_auc_score(labels == c, predicted[:, c]) for c in np.unique(labels)]
    loss = log_loss(labels, predicted, sample_weight=weights, labels=range(predicted.shape[1]))
    return {"auc": float(np.mean(aucs)), "log_loss": float(loss)}
