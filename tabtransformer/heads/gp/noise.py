"""Where a regression's labels are noisier than elsewhere.

The log of a row's scale is a sum of a few terms, each a category, a threshold or a trend of one
column. Terms are added one at a time, for as long as the evidence outweighs the number that there
were to choose from. So even noise seldom gets one, and five wild rows of one category can.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaln

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.numeric import Numeric

FREEDOM = 10  # the prior network learned the size of a value's error under Student's t
HEAVY_FREEDOM = 3  # a term must also explain the errors better than heavy tails do
MOST_TERMS, SHORTLIST, SCORING_STEPS = 12, 6, 20
NOISY_CATEGORIES, CUTS = 48, (0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95)
ODDS = 3.0  # before any label, that there is one more term
TERM_SPREAD = 2.0  # the prior's standard deviation of what a term adds to the log of the scale
# A scale that rests on few rows is unsure, and too low, since the process's prior has seen those
# rows. So its log is raised by this many standard errors.
CAUTION = 1.0
TREND_REACH = 2.5  # a trend stops at this normal score
LEAST_ERROR = 0.02  # in units of the mean error, so that exact labels leave a scale above 0


class Term(NamedTuple):
    column: int
    per_id: np.ndarray
    log_prior: float


class _Scales(NamedTuple):
    weights: np.ndarray  # of a constant, and then of each term
    variances: np.ndarray  # of the weights
    slopes: np.ndarray  # (rows,), of the log likelihood by the log of the row's scale
    evidence: float  # the log of the marginal likelihood, up to a constant


def log_scales(
    features: Sequence[Feature], terms: list[Term], ids: np.ndarray, errors: np.ndarray
) -> list[np.ndarray]:
    """Return for each column what its ids add to the log of the errors' scale, as Student's t."""
    fit = _fitted(terms, ids, _squares(errors), FREEDOM)
    tables = [np.zeros(len(feature.id_counts)) for feature in features]
    for term, weight, variance in zip(terms, fit.weights[1:], fit.variances[1:], strict=True):
        centred = term.per_id - term.per_id[ids[:, term.column]].mean()
        tables[term.column] += weight * term.per_id + CAUTION * variance**0.5 * np.abs(centred)
    for feature, table, cells in zip(features, tables, ids.T, strict=True):
        is_new = np.bincount(cells, minlength=len(table)) == 0
        is_new[FIRST_VALUE:] &= not isinstance(feature, Numeric)
        table[is_new] = np.log(np.exp(2 * table[cells]).mean()) / 2  # it may be like any other
    tables[0] += fit.weights[0]
    return tables


def _squares(errors: np.ndarray) -> np.ndarray:
    return np.square(errors) + np.square(LEAST_ERROR * np.abs(errors).mean()) + 1e-30


def chosen_terms(features: Sequence[Feature], ids: np.ndarray, errors: np.ndarray) -> list[Term]:
    """Return the terms by which these rows' errors differ in size. Often there are none."""
    squares = _squares(errors)

    def judged(terms: list[Term]) -> _Scales:
        fits = (_fitted(terms, ids, squares, freedom) for freedom in (FREEDOM, HEAVY_FREEDOM))
        return max(fits, key=lambda fit: fit.evidence)

    chosen: list[Term] = []
    every, best = _candidates(features, ids), judged(chosen)
    spreads = [term.per_id[ids[:, term.column]].std() for term in every]
    while every and len(chosen) < MOST_TERMS:
        by_id = [
            np.bincount(cells, best.slopes, len(feature.id_counts))
            for feature, cells in zip(features, ids.T, strict=True)
        ]
        pulls = np.array([term.per_id @ by_id[term.column] for term in every]) / spreads
        promise = np.square(pulls / best.slopes.std().clip(1e-9)) / (2 * len(ids))
        promise += [term.log_prior for term in every]
        shortlist = [every[at] for at in np.argsort(-promise)[:SHORTLIST]]
        tried = [(term, judged([*chosen, term])) for term in shortlist]
        term, fit = max(tried, key=lambda pair: pair[1].evidence)
        if fit.evidence <= best.evidence:
            break
        chosen, best = [*chosen, term], fit
    return chosen


def _candidates(features: Sequence[Feature], ids: np.ndarray) -> list[Term]:
    """Return the terms that vary among these rows. All columns are equally likely to have one."""
    terms, columns = [], len({feature.column for feature in features})
    for column, (feature, cells) in enumerate(zip(features, ids.T, strict=True)):
        own = np.arange(len(feature.id_counts))
        if isinstance(feature, Numeric):
            known = cells[cells >= FIRST_VALUE]
            cuts = np.unique(np.quantile(known, CUTS, method="lower")) if len(known) else known
            steps = [own == MISSING, *(own > cut for cut in cuts)]
            kinds = [steps, [feature.normal_scores.clip(-TREND_REACH, TREND_REACH)]]
        else:
            commonest = np.argsort(-np.bincount(cells), kind="stable")[:NOISY_CATEGORIES]
            kinds = [[own == each for each in commonest]]
        peers = sum(other.column == feature.column for other in features)
        for kind in kinds:
            varying = [each for each in kind if (each[cells] != each[cells[0]]).any()]
            choices = columns * peers * len(kinds) * len(varying)
            terms += [Term(column, each.astype(float), np.log(ODDS / choices)) for each in varying]
    return terms


def _fitted(terms: list[Term], ids: np.ndarray, squares: np.ndarray, freedom: int) -> _Scales:
    """Fit the terms' weights by Fisher scoring, and take the evidence by Laplace's method."""
    design = np.column_stack([np.ones(len(ids)), *(t.per_id[ids[:, t.column]] for t in terms)])
    precision = np.r_[0, np.full(len(terms), TERM_SPREAD**-2)]
    information = 2 * freedom / (freedom + 3) * design.T @ design + np.diag(precision)
    weights = np.r_[np.log(np.sqrt(squares).mean()), np.zeros(len(terms))]
    inverse = np.linalg.inv(information)
    for _ in range(SCORING_STEPS):
        ratios = squares * np.exp(-2 * (logs := design @ weights)) / freedom
        slopes = (freedom + 1) * ratios / (1 + ratios) - 1
        step = inverse @ (slopes @ design - precision * weights)
        if (size := np.abs(design @ step).max()) < 0.01:
            break
        weights = weights + step / max(1, 2 * size)
    densities = -logs - (freedom + 1) / 2 * np.log1p(ratios)
    densities -= np.log(freedom) / 2 + betaln(0.5, freedom / 2)
    prior = sum(t.log_prior - np.log(TERM_SPREAD) for t in terms) - precision @ weights**2 / 2
    evidence = densities.sum() + prior - np.linalg.slogdet(information)[1] / 2
    return _Scales(weights, inverse.diagonal(), slopes, float(evidence))
