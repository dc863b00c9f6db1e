"""The default head: a Gaussian process on the frozen encoders. docs/method.md explains it."""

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


@torch.no_grad()
def fit_head(backbone: Backbone, train: Examples, classes: int, seed: int) -> GaussianProcessHead:
    """The labels are class numbers or, with `classes` 0, standardised values."""
    outputs = classes if classes > 2 else 1
    rows = min(MOST_ROWS, round((MOST_CELLS / outputs) ** 0.5))
    ids, labels = train.take(draw_order(train.labels, seed)) if len(train.ids) > rows else train
    values = torch.tensor(labels)
    if classes:
        targets = 2.0 * torch.nn.functional.one_hot(values, classes).T[-outputs:] - 1
    else:
        targets = values.float().unsqueeze(0)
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
