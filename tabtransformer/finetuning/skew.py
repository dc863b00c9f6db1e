"""Whether the `gp` head learns a regression's values, or their logarithms."""

from dataclasses import replace

import numpy as np
from scipy.stats import skew

from tabtransformer.finetuning.draws import draw_order
from tabtransformer.finetuning.gp import Fit, exact_rows
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.link import Link
from tabtransformer.training.examples import Examples

LEAST_SKEW = 0.75
# A few large values decide a squared error, so the logarithm is kept unless it is clearly worse.
TOLERANCE = 1.05


def fit_values(backbone: Backbone, train: Examples, seed: int) -> tuple[Link, Fit]:
    """Where the values are skewed and not negative, try both, and judge by left-out rows."""
    if len(train.ids) > (rows := exact_rows(0)):
        train = train.take(draw_order(train.labels, seed))
    part, labels = train.take(slice(rows)), train.labels

    def fitted(link: Link) -> tuple[float, Link, Fit]:
        fit = Fit.of(backbone, link.standardise(part), 0, seed)
        if link.shift is not None:
            link = link.matching(fit.left_out(), part.labels)
        errors = link.expected(fit.left_out().unsqueeze(1)).numpy() - part.labels
        whole = replace(fit, train=link.standardise(train))
        return float(np.sqrt(np.square(errors).mean())), link, whole

    best = fitted(Link.of(0, labels).floored(labels))
    if 0 <= labels.min() < labels.max() and skew(labels / labels.max()) > LEAST_SKEW:
        logarithmic = fitted(Link.logarithmic(labels))
        best = logarithmic if logarithmic[0] < TOLERANCE * best[0] else best
    return best[1:]
