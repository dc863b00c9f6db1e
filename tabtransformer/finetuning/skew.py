"""Whether the `gp` head learns a regression's values, or their logarithms."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.stats import skew

from tabtransformer.finetuning.draws import draw_order
from tabtransformer.finetuning.gp import Fit, exact_rows
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.link import Link
from tabtransformer.training.examples import Examples

LEAST_SKEW = 0.75
# A few large values decide a squared error. So the logarithm's may be somewhat larger, and more so
# the more likely it makes the labels: then it gets small values and the intervals right.
TOLERANCE, PER_NAT = 1.03, 0.3


class _Candidate(NamedTuple):
    link: Link
    fit: Fit
    error: float  # the RMSE of left-out rows
    surprise: float  # minus their mean log density, up to a constant


def fit_values(backbone: Backbone, train: Examples, seed: int) -> tuple[Link, Fit]:
    """Where the values are skewed and not negative, try both, and judge by left-out rows."""
    if len(train.ids) > (rows := exact_rows(0)):
        train = train.take(draw_order(train.labels, seed))
    part, labels = train.take(slice(rows)), train.labels

    def fitted(link: Link) -> _Candidate:
        standardised = link.standardise(part)
        fit = Fit.of(backbone, standardised, 0, seed)
        left_out = fit.left_out()
        surprise = np.log(
            link.spread * np.abs(left_out.numpy() - standardised.labels).mean() + 1e-300
        )
        if link.shift is not None:
            surprise += np.log(part.labels + link.shift).mean()
            link = link.matching(left_out, part.labels)
        errors = link.expected(left_out.unsqueeze(1)).numpy() - part.labels
        whole = replace(fit, train=link.standardise(train))
        return _Candidate(link, whole, float(np.sqrt(np.square(errors).mean())), float(surprise))

    best = fitted(Link.of(0, labels).floored(labels))
    if 0 <= labels.min() < labels.max() and skew(labels / labels.max()) > LEAST_SKEW:
        logarithmic = fitted(Link.logarithmic(labels))
        tolerance = TOLERANCE + PER_NAT * np.clip(best.surprise - logarithmic.surprise, 0, 1)
        best = logarithmic if logarithmic.error < tolerance * best.error else best
    return best.link, best.fit
