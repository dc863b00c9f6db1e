"""The `gp` head for more than two classes: its logits are a weighted sum of three fits.

Each class against the rest finds what is peculiar to one class. A process with one prior for all
classes needs only a few labels of each. Plain logistic regression suits a label that is linear.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from tabtransformer.features.kinds.base import Feature
from tabtransformer.heads.base import Pretrained, Weights
from tabtransformer.heads.gp.basis import Basis, Kind, embedded, trends_of
from tabtransformer.heads.gp.leaning import Leaning
from tabtransformer.heads.gp.low_rank import CHUNK_ROWS
from tabtransformer.heads.gp.prior import Prior, first_prior
from tabtransformer.heads.gp.process import Design, Uncertainty
from tabtransformer.labels.splits import thinned
from tabtransformer.labels.target import Examples

STEPS = 50  # of L-BFGS
UPDATES, RATE_STEP = 12, 0.3
FIRST_NOISE, LOWEST_NOISE = 0.5, 0.02
FOLDS, ENOUGH_HELD, MOST_HELD = 5, 400, 5000
SHARPNESS, LOGIT_VARIANCES = 3.0, (0.1, 100.0)
# A class's own prior was adapted to the very rows that are then left out. That flatters their log
# likelihood by about this much per class.
OPTIMISM = 0.5
LOGITS_PER_PROBIT = 1.7


def blended(
    backbone: Pretrained,
    basis: Basis,
    part: Design,
    train: Examples,
    separate: Weights,
    left_out: Tensor,
) -> Weights:
    """Return the tensors of a `FittedProcess` that blends the three fits.

    Args:
        part: The first of the labeled rows, which are the head's anchors.
        separate: The tensors of each class against the rest.
        left_out: Their (rows, classes) probits, each without that row's label.
    """
    labels, anchors = torch.tensor(train.labels), len(part.met)
    features = backbone.vocabulary.features
    cells, totals = torch.tensor(train.ids + np.cumsum([0, *basis.sizes])[:-1]), labels.bincount()
    everyone = _Labels.of(train)
    shared = _Shared.of(backbone, basis, part, train, torch.ones(anchors, dtype=torch.bool))
    logits, rows, gains = [torch.zeros(0, len(totals), 3)], [labels[:0]], [torch.ones(1)]
    for held in _held_out(labels, anchors):
        own = shared
        if held[:anchors].any():
            own = _Shared.of(backbone, basis, part, train, ~held[:anchors])
        effects = _plain_effects(features, train.ids[~held.numpy()], everyone[~held])
        plain = nn.functional.embedding_bag(cells[held], effects, mode="sum")
        each = left_out[held], own.matrix[held] @ own.weights(everyone, ~held), plain
        logits.append(torch.stack(each, dim=2))
        rows.append(held.nonzero()[:, 0])
        # A row strays from the centre of k labels with a variance of 1 + 1/k. A fold has fewer.
        left = labels[~held].bincount(minlength=len(totals)).clamp(min=1)
        gains.append(((1 + 1 / left) / (1 + 1 / totals))[labels[held]])
    blend = _blend(torch.cat(logits), everyone[torch.cat(rows)]) * torch.cat(gains).mean()
    ours = shared.tensors(basis, part, shared.weights(everyone, slice(None)))
    tensors = {n: blend[0] * separate[n] + blend[1] * ours[n] for n in ("weight", "bias", "per_id")}
    tensors["per_id"] += blend[2] * _plain_effects(features, train.ids, everyone)
    coefficients = blend[0] * separate["coefficients"], blend[1] * ours["coefficients"]
    tensors["rates"] = torch.cat([separate["rates"], ours["rates"]])
    return separate | tensors | {"coefficients": torch.cat(coefficients)}


def in_logits(separate: Uncertainty) -> Uncertainty:
    """Rescale the uncertainty of each class's probit against the rest to that of its logit."""
    factor = separate.factor * LOGITS_PER_PROBIT**2
    return replace(separate, factor=factor, stretch=torch.ones_like(factor))


@dataclass(frozen=True)
class _Labels:
    """Some of the labeled rows' classes and weights."""

    numbers: Tensor
    weights: Tensor | None
    totals: Tensor  # each class's weight, in all labeled rows

    @classmethod
    def of(cls, train: Examples) -> Self:
        numbers = torch.tensor(train.labels)
        weights = None if train.is_even else torch.tensor(train.relative_weights)
        return cls(numbers, weights, numbers.bincount(weights))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, numbers=self.numbers[rows], weights=weights)

    def surprise(self, logits: Tensor, per_class: Tensor | None = None) -> Tensor:
        """Return minus the weighted log likelihood."""
        if self.weights is None:
            return nn.functional.cross_entropy(logits, self.numbers, per_class, reduction="sum")
        each = nn.functional.cross_entropy(logits, self.numbers, per_class, reduction="none")
        return each @ self.weights


def _held_out(labels: Tensor, anchors: int) -> list[Tensor]:
    """Return masks of the rows to hold out in turn. A class's only row is never held out."""
    count, can_go = len(labels), labels.bincount()[labels] > 1
    if count - anchors >= ENOUGH_HELD:  # the rows' order is stratified
        last = min(max(count // FOLDS, ENOUGH_HELD), count - anchors, MOST_HELD)
        return [torch.arange(count) >= count - last]
    folds = labels.argsort(stable=True).argsort() % FOLDS
    needed = min(FOLDS, -(-ENOUGH_HELD * FOLDS // count))
    return [held for fold in range(needed) if (held := (folds == fold) & can_go).any()]


def _blend(logits: Tensor, labels: _Labels) -> Tensor:
    """Return the fits' weights, from their (rows, classes, fits) logits on held-out rows."""
    usual = torch.ones(logits.shape[2], dtype=torch.float64) / logits.shape[2]

    def loss(roots: Tensor) -> Tensor:
        weights = roots.square()
        surprise = labels.surprise(logits.double() @ weights)
        optimism = OPTIMISM * logits.shape[1] * weights[0]
        return surprise + optimism + (weights - usual).square().sum() / 2

    return _minimised(loss, usual.sqrt()).square().float()


# One prior for all classes


@dataclass(frozen=True)
class _Shared:
    """All labeled rows as features whose products are the shared prior's covariance."""

    prior: Prior
    is_anchor: Tensor
    to_dual: Tensor  # (anchors, features)
    matrix: Tensor  # (rows, 1 + features), with a constant first

    @classmethod
    def of(
        cls, backbone: Pretrained, basis: Basis, part: Design, train: Examples, is_anchor: Tensor
    ) -> Self:
        """Adapt the prior to the rows of `part` that `is_anchor` marks, and map all rows by it."""
        labels, classes = torch.tensor(train.labels), int(train.labels.max()) + 1
        anchors, own = part[is_anchor], train.take(np.flatnonzero(is_anchor))
        kept = torch.tensor(thinned(own))
        prior = _shared_prior(basis, anchors[kept], torch.tensor(own.labels)[kept], classes)
        covariance = prior.covariance(anchors, anchors)[0].double()
        values, vectors = torch.linalg.eigh(covariance)
        kept = values > 1e-4 * values.mean()
        # The better the indicators are fitted, the further the logits may range.
        signal = (covariance.diagonal().mean() - covariance.mean()).clamp(min=1e-9)
        variance = (SHARPNESS * classes**0.5 * signal / prior.noise).clamp(*LOGIT_VARIANCES)
        to_dual = (vectors[:, kept] * (variance / signal / values[kept]).sqrt()).float()
        matrix = torch.ones(len(labels), 1 + to_dual.shape[1])
        matrix[: len(is_anchor), 1:] = prior.covariance(part, anchors)[0] @ to_dual
        for start in range(len(is_anchor), len(labels), CHUNK_ROWS):
            rows = basis.design(embedded(backbone.encoders, train.ids[start : start + CHUNK_ROWS]))
            matrix[start : start + CHUNK_ROWS, 1:] = prior.covariance(rows, anchors)[0] @ to_dual
        return cls(prior, is_anchor, to_dual, matrix)

    def weights(self, labels: _Labels, rows: Tensor | slice) -> Tensor:
        matrix = self.matrix[rows]
        squares = torch.linalg.vector_norm(matrix, dim=0).square()
        return _softmax_weights(matrix.matmul, squares, labels[rows])

    def tensors(self, basis: Basis, part: Design, weights: Tensor) -> Weights:
        dual = torch.zeros(len(self.is_anchor), weights.shape[1])
        dual[self.is_anchor] = self.to_dual @ weights[1:]
        tensors = basis.fold(self.prior.variances.T * (part.features.T @ dual))
        return tensors | {
            "bias": tensors["bias"] + weights[0],
            "rates": self.prior.rates[0],
            "coefficients": self.prior.interactions.view(-1, 1, 1) * dual,
        }


def _groups(basis: Basis) -> Tensor:
    """Number the features by their column, and by whether they are embeddings, trends or steps."""
    terms = basis.terms
    parts = (terms.kinds >= Kind.TREND).long() + (terms.kinds >= Kind.THRESHOLD)
    return (3 * terms.columns + parts).unique(return_inverse=True)[1].repeat_interleave(terms.sizes)


def _shared_prior(basis: Basis, rows: Design, labels: Tensor, classes: int) -> Prior:
    """Adapt one prior to the classes' indicators, by MacKay's evidence update."""
    groups, met = _groups(basis), rows.met
    prior = first_prior(basis, Leaning.of(basis, rows, torch.zeros(1, len(basis.hints))))
    prior = replace(prior, bias=torch.zeros(1), noise=torch.full((1,), FIRST_NOISE))
    columns = basis.conditions[:, 0].unique(return_inverse=True)[1]
    targets = torch.eye(classes)[labels]
    targets = (targets - targets.mean(dim=0)) / (targets.var(dim=0).mean().sqrt() + 1e-6)
    for _ in range(UPDATES):
        similar, variances = prior.similarities(rows, rows)[0], prior.variances[0]
        covariance = prior.linear(rows, rows)[0] + similar.sum(dim=0)
        covariance.diagonal().add_(prior.noise + 1e-4 * covariance.diagonal().mean())
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
        dual = inverse @ targets
        # One made-up weight of the prior's size keeps a variance from vanishing.
        squares = groups.bincount(variances * (rows.features.T @ dual).square().sum(dim=1))
        determined = groups.bincount(variances * (inverse @ rows.features * rows.features).sum(0))
        factors = (squares + 1) / (classes * determined.clamp(min=0) + 1)
        explained, expected = dual @ dual.T * similar, classes * inverse * similar
        # The slope of the log evidence by the log of each column's rates.
        slopes = explained - expected
        slopes = ((slopes @ met * met).sum(dim=1) - slopes.sum(dim=1) @ met) * prior.rates[0]
        slopes = torch.zeros(len(slopes), len(columns.unique())).index_add(1, columns, slopes)
        steps = slopes / (1 + slopes.abs() + 0.2 * slopes.abs().mean(dim=1, keepdim=True))
        noise = prior.noise * dual.square().sum() / (classes * inverse.trace())
        interactions = prior.interactions * (explained.sum((1, 2)) + 1)
        prior = replace(
            prior,
            variances=prior.variances * factors[groups],
            interactions=interactions / (expected.sum((1, 2)) + 1),
            rates=prior.rates * (RATE_STEP * steps).exp()[:, columns],
            noise=noise.clamp(min=LOWEST_NOISE),
        )
    return prior


# Logistic regression


def _minimised(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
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


def _softmax_weights(
    logits_of: Callable[[Tensor], Tensor], squares: Tensor, labels: _Labels
) -> Tensor:
    """Return the (features, classes) weights of a softmax regression, under a normal prior.

    `squares` has each feature's sum of squares over the rows. Each class's rows stand for all its
    labeled rows.
    """
    totals = labels.totals
    scales = (1 + squares / (2 * len(totals))).rsqrt().unsqueeze(1)  # they even out the curvature
    per_class = totals / labels.numbers.bincount(labels.weights, len(totals)).double().clamp(
        min=1e-30
    )

    def loss(point: Tensor) -> Tensor:
        logits = logits_of(weights := point * scales).double()
        return labels.surprise(logits, per_class) + weights.double().square().sum() / 2

    return _minimised(loss, torch.zeros(len(squares), len(totals))) * scales


def _plain_effects(features: Sequence[Feature], ids: np.ndarray, labels: _Labels) -> Tensor:
    """Regress on normal scores and categories. Return (ids of all columns, classes) logits."""
    places: list[np.ndarray] = []  # per id, its weight
    values = []  # and what that is multiplied by
    for feature, cells in zip(features, ids.T, strict=True):
        first, size = max(map(np.max, places[-1:]), default=0) + 1, len(feature.id_counts)
        is_held = np.bincount(cells, minlength=size) > 0
        trends = trends_of(feature)
        places.append(first + (np.zeros(size, int) if trends else is_held.cumsum()))
        values.append(trends[0] if trends else is_held)
    place = torch.tensor(np.concatenate(places))
    value = torch.tensor(np.concatenate(values)).float()
    cells = torch.tensor(ids + np.cumsum([0, *map(len, places)])[:-1])
    own, factors = place[cells], value[cells]
    squares = own.flatten().bincount(factors.square().flatten(), int(place.max()) + 1)
    squares[0] = len(ids)  # the first weight is the bias

    def logits_of(weights: Tensor) -> Tensor:
        sums = nn.functional.embedding_bag(own, weights, mode="sum", per_sample_weights=factors)
        return sums + weights[0]

    weights = _softmax_weights(logits_of, squares, labels)
    effects = weights[place] * value.unsqueeze(1)
    effects[: len(places[0])] += weights[0]
    return effects
