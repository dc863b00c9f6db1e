"""Fitting the `gp` head to a regression's values.

Skewed values are fitted as logarithms. A mean logarithm says little of the mean where rows differ
in their spread, or in how often they are zero. So two more processes follow, each fitted to what
the earlier ones miss on left-out rows.

Under either link, the intervals are then stretched to follow what is missed on left-out rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from tabtransformer.backbone.runtime import in_batches
from tabtransformer.heads.base import NOISE_SCALES, Link, Pretrained, Weights
from tabtransformer.heads.gp import noise
from tabtransformer.heads.gp.fit import Fit, Solved, exact_rows
from tabtransformer.heads.gp.process import FittedProcess
from tabtransformer.labels.hints import Hint
from tabtransformer.labels.splits import draw_order, surplus, thinned
from tabtransformer.labels.target import Examples

LEAST_SKEW, MOST_NEGATIVE = 0.75, 0.25  # for logarithms to be tried
# A few large values decide a squared error. So the logarithm's may be somewhat larger, and more so
# the more likely it makes the labels: then it gets small values and the intervals right.
TOLERANCE, PER_NAT = 1.03, 0.3
TILT_STEPS = 12
NOISE_ROWS = 5000  # from which the noise is learned


class _Candidate(NamedTuple):
    """A regression under one link, with how well it predicts left-out rows."""

    link: Link
    fit: Fit  # of the first output
    parts: list[Solved]  # one per output
    error: float  # the RMSE of left-out rows
    surprise: float  # minus their mean log density, up to a constant


def fit_values(
    backbone: Pretrained, train: Examples, seed: int, hints: Sequence[Hint] = ()
) -> tuple[Link, Solved]:
    """Fit the values or, if they are skewed and left-out rows favour it, their logarithms."""
    if len(train.ids) > (rows := exact_rows(0)):
        train = train.take(draw_order(train.labels, seed))
    weights = None if train.is_even else train.weights
    link, best = Link.of(0, train.labels, weights), None
    if _is_skewed(train):
        part, logarithmic = train.take(slice(rows)), Link.logarithmic(train.labels, weights)
        best, other = (_candidate(backbone, part, each, hints) for each in (link, logarithmic))
        tolerance = TOLERANCE + PER_NAT * np.clip(best.surprise - other.surprise, 0, 1)
        if other.error < tolerance * best.error:
            link, best = logarithmic, other
    if best is None or len(train.ids) > rows:
        best = _candidate(backbone, train, link, hints)
    solved = _following_noise(best.fit, best.parts)
    return best.link, solved._replace(tensors=_side_by_side([solved, *best.parts[1:]]))


def _following_noise(fit: Fit, parts: list[Solved]) -> Solved:
    """Return the first output, with intervals that are wider where left-out rows are missed more.

    Unless it has a process for its noise, it is also fitted again so that those rows count less.
    """
    features, solved = fit.backbone.vocabulary.features, parts[0]
    rows = fit.train.take(slice(NOISE_ROWS))
    kept = ~surplus(rows.ids)
    kept[kept] = thinned(rows.take(kept))
    ids, errors = rows.ids[kept], _errors(fit, solved)[kept]
    if not (terms := noise.chosen_terms(features, ids, errors)):
        return solved
    if len(parts) > 1:
        errors = _errors(fit, solved, Link.noise_scale(_left_out(parts)[:NOISE_ROWS]))
    else:
        tables = noise.log_scales(features, terms, ids, errors)
        scales = sum(table[cells] for table, cells in zip(tables, fit.train.ids.T, strict=True))
        scales = np.clip(np.exp(scales) / np.exp(2 * scales).mean() ** 0.5, *NOISE_SCALES)
        solved = fit.solved(torch.tensor(scales / scipy.stats.gmean(scales)).float())
        errors = _errors(fit, solved)
    widths = torch.tensor(np.concatenate(noise.log_scales(features, terms, ids, errors[kept])))
    return solved._replace(uncertainty=replace(solved.uncertainty, log_widths=widths.float()))


def _errors(fit: Fit, solved: Solved, noise_scale: Tensor | float = 1.0) -> np.ndarray:
    """Return the first `NOISE_ROWS` left-out rows' errors, each in its interval's deviations."""
    rows, encoders = fit.train.take(slice(NOISE_ROWS)), fit.backbone.encoders
    variances = solved.variances[0]
    if len(rows.ids) > fit.rows:
        at = solved.uncertainty.variance(encoders, 0)
        later = in_batches(lambda ids: at(encoders(ids), ids)[:, None], rows.ids[fit.rows :])
        variances = torch.cat([variances, torch.from_numpy(later[:, 0])])
    deviations = solved.uncertainty.deviation(0, variances, noise_scale)
    return (rows.labels - solved.left_out[:NOISE_ROWS, 0].numpy()) / deviations.numpy()


def _is_skewed(train: Examples) -> bool:
    amounts = train.labels.clip(min=0)
    if train.mean(train.labels < 0) > MOST_NEGATIVE or not np.ptp(amounts):
        return False
    centred = (amounts - train.mean(amounts)) / amounts.max()
    return bool(train.mean(centred**3) > LEAST_SKEW * train.deviation(centred) ** 3)


def _fit(backbone: Pretrained, train: Examples, hints: Sequence[Hint] = ()) -> Fit:
    """Fit standardised labels in the rows' own order, so that every output uses the same rows."""
    return replace(Fit.of(backbone, train.take(slice(exact_rows(0))), 0, 0, hints), train=train)


def _candidate(
    backbone: Pretrained, train: Examples, link: Link, hints: Sequence[Hint]
) -> _Candidate:
    standardised, labels, mean = link.standardise(train), train.labels, train.mean

    def misses(part: Solved) -> np.ndarray:
        return link.spread * np.abs(part.left_out[:, 0].numpy() - standardised.labels) + 1e-300

    parts = [(fit := _fit(backbone, standardised, hints)).solved()]
    surprise = np.log(mean(misses(parts[0])))
    if link.shift is not None:
        parts.append(_relative(backbone, train, misses(parts[0])))
        scales = Link.noise_scale(_left_out(parts)).numpy()
        if np.ptp(scales):  # then the less noisy rows count for more
            parts[0] = fit.solved(torch.tensor(scales).float())
        logs, amounts = link.mean + link.spread * standardised.labels, labels + link.shift
        surprise = np.log(mean(misses(parts[0]) / scales)) + mean(np.log(scales) + logs)
        medians = (link.mean + link.spread * _left_out(parts)[:, 0]).exp().numpy()
        tilt = _tilt(train, amounts / medians, scales, float(mean(np.square(misses(parts[0])))))
        means = medians * np.exp(tilt * (scales - 1))
        parts.append(_relative(backbone, train, amounts / means))
        means *= _left_out(parts)[:, 2].numpy()
        link = replace(link, tilt=tilt, gain=float(mean(amounts) / mean(means)))
    link = link.floored(labels, link.expected(_left_out(parts)).numpy())
    errors = link.expected(_left_out(parts)).numpy() - labels
    return _Candidate(link, fit, parts, float(np.sqrt(mean(np.square(errors)))), float(surprise))


def _left_out(parts: list[Solved]) -> Tensor:
    return torch.cat([part.left_out for part in parts], dim=1).double()


def _relative(backbone: Pretrained, rows: Examples, values: np.ndarray) -> Solved:
    """Fit a process that predicts each value divided by the values' mean.

    Its predictions are shrunk towards 1, by a factor fitted on leave-one-out predictions.
    """
    values = values / (np.abs(rows.mean(values)) + 1e-300)
    centred, spread = values - rows.mean(values), rows.deviation(values) + 1e-9
    solved = _fit(backbone, replace(rows, labels=centred / spread)).solved()
    tensors, left_out, weights = solved.tensors, solved.left_out, rows.relative_weights
    middle = (torch.tensor(weights).float().unsqueeze(1) * left_out).mean()
    found = (left_out - middle)[:, 0].double().numpy()
    factor = float(np.clip(weights * found @ centred / (weights * found @ found + 1e-9), 0, spread))
    tensors = tensors | {"bias": tensors["bias"] - middle}
    tensors |= {name: factor * tensors[name] for name in FittedProcess.PER_OUTPUT}
    tensors["bias"] = 1 + tensors["bias"]
    return solved._replace(tensors=tensors, left_out=1 + factor * (left_out - middle))


def _tilt(rows: Examples, ratios: np.ndarray, scales: np.ndarray, variance: float) -> float:
    """Return the slope of log(mean ratio) against `scales`, by a penalised gamma regression.

    Under log-normal noise the slope is about the noise's `variance`, so that sets the standard
    deviation of the slope's prior.
    """
    tilt, centred = 0.0, scales - rows.mean(scales)
    weighted = rows.relative_weights * centred
    for _ in range(TILT_STEPS):
        left = ratios * np.exp(-tilt * centred)
        left = left / rows.mean(np.abs(left))
        penalty = (rows.mean(np.square(left - rows.mean(left))) + 1e-9) / (variance + 0.05) ** 2
        step = (weighted @ left - penalty * tilt) / (weighted @ centred + penalty)
        tilt += float(np.clip(step, -0.5, 0.5))
    return tilt


def _side_by_side(parts: list[Solved]) -> Weights:
    """Join processes of one output each into the tensors of one process."""
    each, places = [part.tensors for part in parts], torch.eye(len(parts))
    joined = {n: torch.cat([own[n] for own in each], dim=-1) for n in ("weight", "bias", "per_id")}
    used = [at for at, own in enumerate(each) if not at or own["coefficients"].any()]
    joined["rates"] = torch.cat([each[at]["rates"] for at in used])
    joined["coefficients"] = torch.cat([each[at]["coefficients"] * places[at] for at in used])
    return each[0] | joined
