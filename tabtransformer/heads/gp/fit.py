"""Fitting the `gp` head to classes or to values.

Skewed values are fitted as logarithms. A mean logarithm says little of the mean where rows differ
in their spread, or in how often they are zero. So two more processes follow, each fitted to what
the earlier ones miss on left-out rows.

Weights say how much each row matters, not how much is known. So they are scaled to a mean of 1, and
only the predictions take them in full. For the prior and the intervals, a row is one label at most.
A regression tunes its prior without the `surplus` rows, or it would find that there is no noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tabtransformer.heads.base import Link, Pretrained, Weights
from tabtransformer.heads.gp import low_rank
from tabtransformer.heads.gp import posterior as exact
from tabtransformer.heads.gp.basis import Basis, basis_for, embedded
from tabtransformer.heads.gp.multiclass import blended, in_logits
from tabtransformer.heads.gp.posterior import Posterior, Sites, fitted_posterior, orientation
from tabtransformer.heads.gp.process import Design, FittedProcess, Uncertainty
from tabtransformer.heads.gp.rules import with_rules
from tabtransformer.labels.hints import Hint, directions
from tabtransformer.labels.splits import draw_order, surplus, thinned
from tabtransformer.labels.target import Examples

# An exact fit's time and memory grow with outputs x rows**2.
MOST_ROWS, MOST_CELLS = 1000, 2e7
LEAST_SKEW, MOST_NEGATIVE = 0.75, 0.25  # for logarithms to be tried
# A few large values decide a squared error. So the logarithm's may be somewhat larger, and more so
# the more likely it makes the labels: then it gets small values and the intervals right.
TOLERANCE, PER_NAT = 1.03, 0.3
TILT_STEPS = 12


def exact_rows(classes: int) -> int:
    """Return the most labeled rows that an exact fit takes. More are fitted at a low rank."""
    return min(MOST_ROWS, round((MOST_CELLS / (classes if classes > 2 else 1)) ** 0.5))


def _targets(labels: np.ndarray, classes: int) -> Tensor:
    """Return (outputs, rows): a sign for each class against the rest, or the values."""
    values = torch.tensor(labels)
    if not classes:
        return values.float().unsqueeze(0)
    signs = 2.0 * torch.nn.functional.one_hot(values, classes).T - 1
    return signs[1:] if classes == 2 else signs


class Solved(NamedTuple):
    """A process that is fitted to all the labeled rows."""

    tensors: Weights  # of a `FittedProcess`
    left_out: Tensor  # (rows, outputs): each row's prediction, made without its own label
    uncertainty: Uncertainty


@dataclass(frozen=True)
class Fit:
    """The posterior on as many of the labeled rows as an exact fit takes."""

    backbone: Pretrained
    classes: int
    train: Examples  # all the labeled rows; the posterior's come first
    basis: Basis
    design: Design
    posterior: Posterior
    flips: Tensor  # (outputs, 1), which undo the outputs' orientation

    @classmethod
    @torch.no_grad()
    def of(
        cls,
        backbone: Pretrained,
        train: Examples,
        classes: int,
        seed: int,
        hints: Sequence[Hint] = (),
    ) -> Self:
        """Fit to class numbers or, if `classes` is 0, to standardised values."""
        if len(train.ids) > (rows := exact_rows(classes)):
            train = train.take(draw_order(train.labels, seed))
        targets = _targets(train.labels[:rows], classes)
        labeled, flips = embedded(backbone.encoders, train.ids[:rows]), orientation(targets)
        basis, ways = basis_for(backbone, labeled, hints), torch.tensor(directions(hints, classes))
        design = basis.design(labeled)
        part = train.take(slice(rows))
        tuning = np.ones(len(part.ids), bool) if classes else ~surplus(part.ids)
        if part.is_even and tuning.all():
            posterior = fitted_posterior(basis, design, targets * flips, classes > 0, ways * flips)
        else:
            tuning[tuning] = thinned(part.take(tuning))
            kept, weights = torch.tensor(tuning), torch.tensor(part.relative_weights).float()
            flips = orientation(targets[:, kept])
            targets, signs = targets * flips, classes > 0
            prior = fitted_posterior(
                basis, design[kept], targets[:, kept], signs, ways * flips
            ).prior
            posterior = exact.weighted_posterior(prior, design, targets, signs, weights)
        return cls(backbone, classes, train, basis, design, posterior, flips)

    @property
    def rows(self) -> int:
        return len(self.design.met)

    def latent(self, design: Design) -> Tensor:
        """Return the posterior's (outputs, rows) mean. Multiply by `flips` for the true signs."""
        prior, dual = self.posterior.prior, self.posterior.dual
        weights = self.posterior.weights(self.design)
        similar = (prior.similarities(design, self.design).sum(dim=1) @ dual.unsqueeze(2))[..., 0]
        return weights @ design.features.T + similar + (prior.bias * dual.sum(dim=1)).unsqueeze(1)

    @torch.no_grad()
    def solved(self, scales: Tensor | None = None) -> Solved:
        """Extend the fit to all the rows. `scales` says how noisy each row's value is."""
        posterior, prior, signs = self.posterior, self.posterior.prior, self.classes > 0
        noise = torch.zeros_like(prior.noise) if signs else prior.noise
        noises = torch.ones(len(self.train.ids)) if scales is None else scales.square()
        noises = noises / (usual := noises.mean())
        weights = torch.tensor(self.train.take(slice(self.rows)).relative_weights).float()
        if scales is not None:
            sites = Sites(posterior.sites.values, noise.outer(noises[: self.rows] / weights))
            covariance = prior.covariance(self.design, self.design)
            posterior = Posterior.of(prior, self.design, covariance, sites)
        left_out, variances = posterior.left_out()
        stretch, confidence = torch.ones_like(noise), prior.confidence
        if len(self.train.ids) == self.rows:
            tensors = exact.head_tensors(self.basis, self.design, posterior, signs)
            left_out, factor = left_out.T, 1 / confidence
            if signs:
                left_out = left_out * posterior.probit_scale()
                factor, stretch = confidence.square(), confidence / posterior.probit_scale()
        else:
            encoders, targets = self.backbone.encoders, _targets(self.train.labels, self.classes)
            features = low_rank.Features(encoders, self.basis, self.design, prior)
            tensors, found = low_rank.head_tensors(
                features, self.train, targets * self.flips, signs, noises
            )
            # The stored process has only the first rows, so it is less sure than all rows make it.
            left_out, factor = found.left_out, found.variance / (weights * variances).mean(dim=1)
            noise = found.noise / factor
        for name in FittedProcess.PER_OUTPUT:
            tensors[name] = tensors[name] * self.flips[:, 0]
        tensors["conditions"] = self.basis.conditions
        uncertainty = Uncertainty(
            features=self.basis.map,
            labeled=torch.tensor(self.train.ids[: self.rows]),
            label_noise=posterior.sites.noise * weights.clamp(min=1),
            variances=prior.variances,
            bias=prior.bias,
            interactions=prior.interactions,
            rates=prior.rates[0],
            noise=noise / usual,
            factor=factor,
            stretch=stretch,
        )
        return Solved(tensors, left_out * self.flips[:, 0], uncertainty)


@torch.no_grad()
def fit_classes(
    backbone: Pretrained, train: Examples, classes: int, seed: int, hints: Sequence[Hint] = ()
) -> Solved:
    """Fit probits for two classes, and logits for more."""
    fit = Fit.of(backbone, train, classes, seed, hints)
    tensors, left_out, uncertainty = fit.solved()
    if classes == 2:
        tensors = with_rules(tensors, fit.train, left_out[:, 0], fit.posterior.left_out()[1][0])
        # The first class's probit is minus the second's.
        for name in tensors.keys() & {*FittedProcess.PER_OUTPUT, "rule_weight"}:
            tensors[name] = torch.cat([-tensors[name], tensors[name]], dim=-1)
        return Solved(tensors, left_out, uncertainty)
    tensors = blended(backbone, fit.basis, fit.design, fit.train, tensors, left_out)
    return Solved(tensors, left_out, in_logits(uncertainty))


# Regression


class _Candidate(NamedTuple):
    """A regression under one link, with how well it predicts left-out rows."""

    link: Link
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
    return best.link, best.parts[0]._replace(tensors=_side_by_side(best.parts))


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
    return _Candidate(link, parts, float(np.sqrt(mean(np.square(errors)))), float(surprise))


def _left_out(parts: list[Solved]) -> Tensor:
    return torch.cat([part.left_out for part in parts], dim=1).double()


def _relative(backbone: Pretrained, rows: Examples, values: np.ndarray) -> Solved:
    """Fit a process that predicts each value divided by the values' mean.

    Its predictions are shrunk towards 1, by a factor fitted on leave-one-out predictions.
    """
    values = values / (np.abs(rows.mean(values)) + 1e-300)
    centred, spread = values - rows.mean(values), rows.deviation(values) + 1e-9
    tensors, left_out, uncertainty = _fit(backbone, replace(rows, labels=centred / spread)).solved()
    weights = rows.relative_weights
    middle = (torch.tensor(weights).float().unsqueeze(1) * left_out).mean()
    found = (left_out - middle)[:, 0].double().numpy()
    factor = float(np.clip(weights * found @ centred / (weights * found @ found + 1e-9), 0, spread))
    tensors = tensors | {"bias": tensors["bias"] - middle}
    tensors |= {name: factor * tensors[name] for name in FittedProcess.PER_OUTPUT}
    tensors["bias"] = 1 + tensors["bias"]
    return Solved(tensors, 1 + factor * (left_out - middle), uncertainty)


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
