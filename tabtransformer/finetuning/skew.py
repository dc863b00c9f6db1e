"""Whether the `gp` head learns a regression's values, or their logarithms.

A mean logarithm says little of the mean where rows differ in their spread, or in how often they are
zero. So two more processes follow, each fitted to what the earlier ones miss on left-out rows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import skew
from torch import Tensor

from tabtransformer.finetuning.draws import draw_order
from tabtransformer.finetuning.gp import Fit, Solved, exact_rows, head_of
from tabtransformer.model.gp_head import GaussianProcessHead
from tabtransformer.model.gp_uncertainty import Uncertainty
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.link import Link
from tabtransformer.training.examples import Examples

LEAST_SKEW, MOST_NEGATIVE = 0.75, 0.25
# A few large values decide a squared error. So the logarithm's may be somewhat larger, and more so
# the more likely it makes the labels: then it gets small values and the intervals right.
TOLERANCE, PER_NAT = 1.03, 0.3
TILT_STEPS = 12


class _Candidate(NamedTuple):
    link: Link
    parts: list[Solved]  # one per output
    error: float  # the RMSE of left-out rows
    surprise: float  # minus their mean log density, up to a constant


def fit_values(
    backbone: Backbone, train: Examples, seed: int
) -> tuple[Link, GaussianProcessHead, Uncertainty]:
    """Where the values are skewed and few are negative, try both, and judge by left-out rows."""
    if len(train.ids) > (rows := exact_rows(0)):
        train = train.take(draw_order(train.labels, seed))
    link, best = Link.of(0, train.labels), None
    if _is_skewed(train.labels):
        part, logarithmic = train.take(slice(rows)), Link.logarithmic(train.labels)
        best, other = _fitted(backbone, part, link), _fitted(backbone, part, logarithmic)
        tolerance = TOLERANCE + PER_NAT * np.clip(best.surprise - other.surprise, 0, 1)
        if other.error < tolerance * best.error:
            link, best = logarithmic, other
    if best is None or len(train.ids) > rows:
        best = _fitted(backbone, train, link)
    return best.link, head_of(backbone, _side_by_side(best.parts)), best.parts[0].uncertainty


def _is_skewed(labels: np.ndarray) -> bool:
    amounts = labels.clip(min=0)
    if np.mean(labels < 0) > MOST_NEGATIVE or not np.ptp(amounts):
        return False
    return bool(skew(amounts / amounts.max()) > LEAST_SKEW)


def _fit(backbone: Backbone, train: Examples) -> Fit:
    """The labels are standardised. Every fit on these rows has the same anchors."""
    return replace(Fit.of(backbone, train.take(slice(exact_rows(0))), 0, 0), train=train)


def _fitted(backbone: Backbone, train: Examples, link: Link) -> _Candidate:
    standardised, labels = link.standardise(train), train.labels

    def misses(part: Solved) -> np.ndarray:
        return link.spread * np.abs(part.left_out[:, 0].numpy() - standardised.labels) + 1e-300

    parts = [(fit := _fit(backbone, standardised)).solved()]
    surprise = np.log(misses(parts[0]).mean())
    if link.shift is not None:
        parts.append(_relative(backbone, train.ids, misses(parts[0])))
        unsure = Link.unsureness(_left_out(parts)).numpy()
        if np.ptp(unsure):  # then the surer rows count for more
            parts[0] = fit.solved(torch.tensor(unsure).float())
        logs, amounts = link.mean + link.spread * standardised.labels, labels + link.shift
        surprise = np.log(np.mean(misses(parts[0]) / unsure)) + np.mean(np.log(unsure) + logs)
        medians = (link.mean + link.spread * _left_out(parts)[:, 0]).exp().numpy()
        tilt = _tilt(amounts / medians, unsure, float(np.square(misses(parts[0])).mean()))
        means = medians * np.exp(tilt * (unsure - 1))
        parts.append(_relative(backbone, train.ids, amounts / means))
        means *= _left_out(parts)[:, 2].numpy()
        link = replace(link, tilt=tilt, gain=float(amounts.mean() / means.mean()))
    link = link.floored(labels, link.expected(_left_out(parts)).numpy())
    errors = link.expected(_left_out(parts)).numpy() - labels
    return _Candidate(link, parts, float(np.sqrt(np.square(errors).mean())), float(surprise))


def _left_out(parts: list[Solved]) -> Tensor:
    return torch.cat([part.left_out for part in parts], dim=1).double()


def _relative(backbone: Backbone, ids: np.ndarray, values: np.ndarray) -> Solved:
    """Fit the values over their mean, and keep of that as much as left-out rows bear out."""
    values = values / (np.abs(values.mean()) + 1e-300)
    centred, spread = values - values.mean(), values.std() + 1e-9
    tensors, left_out, uncertainty = _fit(backbone, Examples(ids, centred / spread)).solved()
    middle = left_out.mean()
    found = (left_out - middle)[:, 0].double().numpy()
    factor = float(np.clip(found @ centred / (found @ found + 1e-9), 0, spread))
    tensors = tensors | {"bias": tensors["bias"] - middle}
    tensors |= {name: factor * tensors[name] for name in GaussianProcessHead.PER_OUTPUT}
    tensors["bias"] = 1 + tensors["bias"]
    return Solved(tensors, 1 + factor * (left_out - middle), uncertainty)


def _tilt(ratios: np.ndarray, unsure: np.ndarray, variance: float) -> float:
    """Return how the log of the ratios' mean rises with `unsure`, by gamma quasi-likelihood.

    Under log-normal noise the slope is about the noise's variance. That is its prior's deviation.
    """
    tilt, centred = 0.0, unsure - unsure.mean()
    for _ in range(TILT_STEPS):
        left = ratios * np.exp(-tilt * centred)
        left = left / np.abs(left).mean()
        penalty = (left.var() + 1e-9) / (variance + 0.05) ** 2
        step = (centred @ left - penalty * tilt) / (centred @ centred + penalty)
        tilt += float(np.clip(step, -0.5, 0.5))
    return tilt


def _side_by_side(parts: list[Solved]) -> dict[str, Tensor]:
    """Return a head's tensors, with an output for each. Each has its own similarities."""
    each, places = [part.tensors for part in parts], torch.eye(len(parts))
    joined = {n: torch.cat([own[n] for own in each], dim=-1) for n in ("weight", "bias", "per_id")}
    used = [at for at, own in enumerate(each) if not at or own["coefficients"].any()]
    joined["rates"] = torch.cat([each[at]["rates"] for at in used])
    joined["coefficients"] = torch.cat([each[at]["coefficients"] * places[at] for at in used])
    return each[0] | joined
