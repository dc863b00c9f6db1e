"""Logistic regression of all classes at once, with weights that start as standard normal."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tabtransformer.table.columns.base import Feature

STEPS = 50


def minimised(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    point = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [point], max_iter=STEPS, history_size=8, line_search_fn="strong_wolfe"
    )

    def evaluated() -> Tensor:
        point.grad = None
        (value := loss(point)).backward()
        return value.detach()

    optimizer.step(evaluated)
    return point.detach()


def softmax_weights(
    logits_of: Callable[[Tensor], Tensor], squares: Tensor, labels: Tensor, totals: Tensor
) -> Tensor:
    """Return (features, classes) weights.

    Args:
        squares: Each feature's sum of squares over the rows.
        totals: How many rows each class's rows stand for.
    """
    scales = (1 + squares / (2 * len(totals))).rsqrt().unsqueeze(1)  # they even out the curvature
    per_class = totals / labels.bincount(minlength=len(totals)).clamp(min=1).double()

    def loss(point: Tensor) -> Tensor:
        logits = logits_of(weights := point * scales).double()
        surprise = nn.functional.cross_entropy(logits, labels, per_class, reduction="sum")
        return surprise + weights.double().square().sum() / 2

    return minimised(loss, torch.zeros(len(squares), len(totals))) * scales


def plain_effects(
    features: Sequence[Feature], ids: np.ndarray, labels: Tensor, totals: Tensor
) -> Tensor:
    """Fit on normal scores and categories. Returns (ids of all columns, classes) logits."""
    places: list[np.ndarray] = []  # per id, its weight
    values = []  # and what that is multiplied by
    for feature, cells in zip(features, ids.T, strict=True):
        first, size = max(map(np.max, places[-1:]), default=0) + 1, len(feature.id_counts)
        is_held = np.bincount(cells, minlength=size) > 0
        trends = feature.trends()
        places.append(first + (np.zeros(size, int) if trends else is_held.cumsum()))
        values.append(trends[0] if trends else is_held)
    place, value = (
        torch.tensor(np.concatenate(places)),
        torch.tensor(np.concatenate(values)).float(),
    )
    cells = torch.tensor(ids + np.cumsum([0, *map(len, places)])[:-1])
    own, factors = place[cells], value[cells]
    squares = own.flatten().bincount(factors.square().flatten(), int(place.max()) + 1)
    squares[0] = len(ids)  # the first weight is the bias

    def logits_of(weights: Tensor) -> Tensor:
        sums = nn.functional.embedding_bag(own, weights, mode="sum", per_sample_weights=factors)
        return sums + weights[0]

    weights = softmax_weights(logits_of, squares, labels, totals)
    effects = weights[place] * value.unsqueeze(1)
    effects[: len(places[0])] += weights[0]
    return effects
