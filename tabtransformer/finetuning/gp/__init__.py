"""The default head: a Gaussian process on the frozen encoders. docs/method.md explains it."""

import numpy as np
import torch

from tabtransformer.finetuning.draws import draw_order
from tabtransformer.finetuning.gp import exact, low_rank
from tabtransformer.finetuning.gp.adaptation import fitted_posterior, orientation
from tabtransformer.finetuning.gp.embeddings import basis_for, embedded
from tabtransformer.model.gp_head import GaussianProcessHead
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.training.examples import Examples

# An exact fit's time and memory grow with outputs x rows**2.
MOST_ROWS, MOST_CELLS = 1000, 2e7


def _outputs(classes: int) -> int:
    return classes if classes > 2 else 1


def exact_rows(classes: int) -> int:
    return min(MOST_ROWS, round((MOST_CELLS / _outputs(classes)) ** 0.5))


def targets_of(labels: np.ndarray, classes: int) -> torch.Tensor:
    """Return (outputs, rows): a sign for each class against the rest, or the values."""
    values = torch.tensor(labels)
    if not classes:
        return values.float().unsqueeze(0)
    return 2.0 * torch.nn.functional.one_hot(values, classes).T[-_outputs(classes) :] - 1


@torch.no_grad()
def fit_head(backbone: Backbone, train: Examples, classes: int, seed: int) -> GaussianProcessHead:
    """The labels are class numbers or, with `classes` 0, standardised values."""
    rows = exact_rows(classes)
    ids, labels = train.take(draw_order(train.labels, seed)) if len(train.ids) > rows else train
    targets = targets_of(labels, classes)
    signs, flips = classes > 0, orientation(targets[:, :rows])
    targets = targets * flips

    labeled = embedded(backbone.encoders, ids[:rows])
    basis = basis_for(backbone, labeled)
    design = basis.design(labeled)
    posterior = fitted_posterior(basis, design, targets[:, :rows], signs)
    if len(ids) <= rows:
        tensors = exact.head_tensors(basis, design, posterior, signs)
    else:
        features = low_rank.Features(backbone.encoders, basis, design, posterior.prior)
        tensors = low_rank.head_tensors(features, ids, targets, signs)
    for name in ("weight", "bias", "per_id", "coefficients"):
        tensors[name] = tensors[name] * flips[:, 0]
        if classes == 2:  # the first class's probit is minus the second's
            tensors[name] = torch.cat([-tensors[name], tensors[name]], dim=-1)
    columns = backbone.vocabulary.specs(backbone.encoders.settings)
    return GaussianProcessHead(columns, conditions=basis.conditions, **tensors)
