"""The default head: a Gaussian process on the frozen encoders. docs/method.md explains it."""

import torch

from tabtransformer.finetuning.draws import draw_order
from tabtransformer.finetuning.gp import exact, low_rank
from tabtransformer.finetuning.gp.basis import Basis
from tabtransformer.finetuning.gp.prior import Kernel, Prior
from tabtransformer.finetuning.gp.sampling import sample
from tabtransformer.model.encoder import Encoders
from tabtransformer.model.gp_head import GaussianProcessHead
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.training.examples import Examples

# The sampler's time grows with outputs x rows**3, and its memory with tokens x rows**2.
MOST_WORK, MOST_CELLS = 1e9, 6e7
BASIS_ROWS = 4096


def fit_head(
    vocabulary: Vocabulary, encoders: Encoders, train: Examples, classes: int, seed: int
) -> GaussianProcessHead:
    """The labels are class numbers or, with `classes` 0, standardised values."""
    ids, labels = train.take(draw_order(train.labels, seed))
    values = torch.tensor(labels)
    if classes:
        targets = 2.0 * torch.nn.functional.one_hot(values, classes)[:, int(classes == 2) :] - 1
    else:
        targets = values.float().unsqueeze(1)
    signs, tokens = classes > 0, len(encoders.token_at)
    rows = round(min((MOST_WORK / targets.shape[1]) ** (1 / 3), (MOST_CELLS / tokens) ** 0.5))

    basis = Basis(vocabulary, encoders, ids[:BASIS_ROWS], values=not classes)
    design = basis.design(ids[:rows])
    generator = torch.Generator().manual_seed(seed)
    samples = sample(
        Prior(basis, len(ids)), Kernel(basis, design), targets[:rows], signs, generator
    )
    if len(ids) <= rows:
        tensors = exact.head_tensors(basis, design, samples)
    else:
        tensors = low_rank.head_tensors(basis, design, samples, ids, targets, signs)
    if classes == 2:  # the first class's probit is minus the second's
        for name in ("weight", "bias", "per_id", "coefficients"):
            tensors[name] = torch.cat([-tensors[name], tensors[name]], dim=-1)
    return GaussianProcessHead(basis.columns, conditions=basis.conditions, **tensors)
