"""Scores of predicted probabilities."""

import numpy as np
from sklearn.metrics import log_loss, roc_auc_score


def score(classes: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Return AUC, as the mean over the classes present of one against the rest, and log loss."""
    aucs = [roc_auc_score(classes == c, probabilities[:, c]) for c in np.unique(classes)]
    loss = log_loss(classes, probabilities, labels=range(probabilities.shape[1]))
    return {"auc": float(np.mean(aucs)), "log_loss": float(loss)}
