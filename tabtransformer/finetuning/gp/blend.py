"""Over two classes: the logits are a weighted sum of three fits, which held-out rows weigh.

Each class against the rest finds what is peculiar to one class. A process with one prior for all
classes needs only a few labels of each. Plain logistic regression suits a label that is linear.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from tabtransformer.finetuning.gp.basis import Basis
from tabtransformer.finetuning.gp.embeddings import embedded
from tabtransformer.finetuning.gp.low_rank import CHUNK_ROWS
from tabtransformer.finetuning.gp.prior import Prior
from tabtransformer.finetuning.gp.shared_prior import shared_prior
from tabtransformer.finetuning.gp.softmax import minimised, plain_effects, softmax_weights
from tabtransformer.model.gp_features import Design
from tabtransformer.model.gp_uncertainty import Uncertainty
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.training.examples import Examples

FOLDS, ENOUGH_HELD, MOST_HELD = 5, 400, 5000
SHARPNESS, LOGIT_VARIANCES = 3.0, (0.1, 100.0)
# A class's own prior was adapted to the very rows that are then left out. That flatters their log
# likelihood by about this much per class.
OPTIMISM = 0.5
LOGITS_PER_PROBIT = 1.7


@dataclass(frozen=True)
class _Shared:
    """All labeled rows as features whose products are the shared prior's covariance."""

    prior: Prior
    is_anchor: Tensor
    to_dual: Tensor  # (anchors, features)
    matrix: Tensor  # (rows, 1 + features), with a constant first

    @classmethod
    def of(
        cls, backbone: Backbone, basis: Basis, part: Design, train: Examples, is_anchor: Tensor
    ) -> Self:
        """The prior is adapted to some rows of the `part`, which starts the labeled rows."""
        labels, classes = torch.tensor(train.labels), int(train.labels.max()) + 1
        anchors = Design(part.features[is_anchor], part.met[is_anchor])
        prior = shared_prior(basis, anchors, labels[: len(is_anchor)][is_anchor], classes)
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

    def weights(self, labels: Tensor, rows: Tensor | slice) -> Tensor:
        matrix = self.matrix[rows]
        squares = torch.linalg.vector_norm(matrix, dim=0).square()
        return softmax_weights(matrix.matmul, squares, labels[rows], labels.bincount())

    def tensors(self, basis: Basis, part: Design, weights: Tensor) -> dict[str, Tensor]:
        dual = torch.zeros(len(self.is_anchor), weights.shape[1])
        dual[self.is_anchor] = self.to_dual @ weights[1:]
        tensors = basis.fold(self.prior.variances.T * (part.features.T @ dual))
        return tensors | {
            "bias": tensors["bias"] + weights[0],
            "rates": self.prior.rates[0],
            "coefficients": self.prior.interactions.view(-1, 1, 1) * dual,
        }


def _held_out(labels: Tensor, anchors: int) -> list[Tensor]:
    """Return a mask for each fold. A class's only row is in none."""
    count, can_go = len(labels), labels.bincount()[labels] > 1
    if count - anchors >= ENOUGH_HELD:  # the rows' order is stratified
        last = min(max(count // FOLDS, ENOUGH_HELD), count - anchors, MOST_HELD)
        return [torch.arange(count) >= count - last]
    folds = labels.argsort(stable=True).argsort() % FOLDS
    needed = min(FOLDS, -(-ENOUGH_HELD * FOLDS // count))
    return [held for fold in range(needed) if (held := (folds == fold) & can_go).any()]


def _blend(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the fits' weights, from their (rows, classes, fits) logits on held-out rows."""
    usual = torch.ones(logits.shape[2], dtype=torch.float64) / logits.shape[2]

    def loss(roots: Tensor) -> Tensor:
        weights = roots.square()
        surprise = nn.functional.cross_entropy(logits.double() @ weights, labels, reduction="sum")
        return (
            surprise
            + OPTIMISM * logits.shape[1] * weights[0]
            + (weights - usual).square().sum() / 2
        )

    return minimised(loss, usual.sqrt()).square().float()


def blended(
    backbone: Backbone,
    basis: Basis,
    part: Design,
    train: Examples,
    separate: dict[str, Tensor],
    left_out: Tensor,
) -> dict[str, Tensor]:
    """Return a head's tensors.

    Args:
        part: The first of the labeled rows, which are the head's anchors.
        separate: The tensors of each class against the rest.
        left_out: Their (rows, classes) probits, each without that row's label.
    """
    labels, features, anchors = (
        torch.tensor(train.labels),
        backbone.vocabulary.features,
        len(part.met),
    )
    cells, totals = torch.tensor(train.ids + np.cumsum([0, *basis.sizes])[:-1]), labels.bincount()
    shared = _Shared.of(backbone, basis, part, train, torch.ones(anchors, dtype=torch.bool))
    logits, truth, gains = [torch.zeros(0, len(totals), 3)], [labels[:0]], [torch.ones(1)]
    for held in _held_out(labels, anchors):
        own = shared
        if held[:anchors].any():
            own = _Shared.of(backbone, basis, part, train, ~held[:anchors])
        effects = plain_effects(features, train.ids[~held.numpy()], labels[~held], totals)
        plain = nn.functional.embedding_bag(cells[held], effects, mode="sum")
        each = left_out[held], own.matrix[held] @ own.weights(labels, ~held), plain
        logits.append(torch.stack(each, dim=2))
        truth.append(labels[held])
        # A row strays from the centre of k labels with a variance of 1 + 1/k. A fold has fewer.
        left = labels[~held].bincount(minlength=len(totals)).clamp(min=1)
        gains.append(((1 + 1 / left) / (1 + 1 / totals))[labels[held]])
    blend = _blend(torch.cat(logits), torch.cat(truth)) * torch.cat(gains).mean()
    ours = shared.tensors(basis, part, shared.weights(labels, slice(None)))
    tensors = {n: blend[0] * separate[n] + blend[1] * ours[n] for n in ("weight", "bias", "per_id")}
    tensors["per_id"] += blend[2] * plain_effects(features, train.ids, labels, totals)
    coefficients = blend[0] * separate["coefficients"], blend[1] * ours["coefficients"]
    tensors["rates"] = torch.cat([separate["rates"], ours["rates"]])
    return separate | tensors | {"coefficients": torch.cat(coefficients)}


def in_logits(separate: Uncertainty) -> Uncertainty:
    """A class's logit is taken to be as unsure as its probit against the rest."""
    factor = separate.factor * LOGITS_PER_PROBIT**2
    return replace(separate, factor=factor, stretch=torch.ones_like(factor))
