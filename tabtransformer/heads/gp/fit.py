"""The default head: a Gaussian process on the frozen encoders. docs/method.md explains it.

A mean logarithm says little of the mean where rows differ in their spread, or in how often they are
zero. So two more processes follow, each fitted to what the earlier ones miss on left-out rows.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.stats import skew
from torch import Tensor

from tabtransformer.heads.base import Link
from tabtransformer.heads.gp import low_rank
from tabtransformer.heads.gp import posterior as exact
from tabtransformer.heads.gp.basis import Basis, basis_for, embedded
from tabtransformer.heads.gp.head import Design, GaussianProcessHead, Uncertainty
from tabtransformer.heads.gp.multiclass import blended, in_logits
from tabtransformer.heads.gp.posterior import Posterior, Sites, fitted_posterior, orientation
from tabtransformer.labels.splits import draw_order
from tabtransformer.labels.target import Examples
from tabtransformer.scoring.backbone import Backbone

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


def head_of(
    backbone: Backbone, tensors: dict[str, Tensor], has_probits: bool = False
) -> GaussianProcessHead:
    columns = backbone.vocabulary.specs(backbone.encoders.settings)
    return GaussianProcessHead(columns, has_probits, **tensors)


class Solved(NamedTuple):
    tensors: dict[str, Tensor]  # of a head
    left_out: Tensor  # (rows, outputs), each without that row's label
    uncertainty: Uncertainty


@dataclass(frozen=True)
class Fit:
    """The posterior on as many of the labeled rows as an exact fit takes."""

    backbone: Backbone
    classes: int
    train: Examples  # those rows come first
    basis: Basis
    design: Design
    posterior: Posterior
    flips: Tensor  # (outputs, 1), which undo the outputs' orientation

    @classmethod
    @torch.no_grad()
    def of(cls, backbone: Backbone, train: Examples, classes: int, seed: int) -> Self:
        """The labels are class numbers or, with `classes` 0, standardised values."""
        if len(train.ids) > (rows := exact_rows(classes)):
            train = train.take(draw_order(train.labels, seed))
        targets = targets_of(train.labels[:rows], classes)
        labeled, flips = embedded(backbone.encoders, train.ids[:rows]), orientation(targets)
        basis = basis_for(backbone, labeled)
        design = basis.design(labeled)
        posterior = fitted_posterior(basis, design, targets * flips, classes > 0)
        return cls(backbone, classes, train, basis, design, posterior, flips)

    @property
    def rows(self) -> int:
        return len(self.design.met)

    def latent(self, design: Design) -> Tensor:
        """Return the (outputs, rows) mean, oriented."""
        prior, dual = self.posterior.prior, self.posterior.dual
        weights = self.posterior.weights(self.design)
        similar = (prior.similarities(design, self.design).sum(dim=1) @ dual.unsqueeze(2))[..., 0]
        return weights @ design.features.T + similar + (prior.bias * dual.sum(dim=1)).unsqueeze(1)

    @torch.no_grad()
    def solved(self, unsure: Tensor | None = None) -> Solved:
        """Fit all the rows. A regression's noise may have a (rows,) factor on its deviation."""
        posterior, signs, noises = self.posterior, self.classes > 0, torch.ones(len(self.train.ids))
        noise = torch.zeros_like(posterior.prior.noise) if signs else posterior.prior.noise
        usual = 1.0 if unsure is None else unsure.square().mean()
        if unsure is not None:
            noises, prior = unsure.square() / usual, posterior.prior
            sites = Sites(posterior.sites.values, noise.outer(noises[: self.rows]))
            covariance = prior.covariance(self.design, self.design)
            posterior = Posterior.of(prior, self.design, covariance, sites)
        left_out, variances = posterior.left_out()
        stretch, confidence = torch.ones_like(noise), posterior.prior.confidence
        if len(self.train.ids) == self.rows:
            tensors = exact.head_tensors(self.basis, self.design, posterior, signs)
            left_out, factor = left_out.T, 1 / confidence
            if signs:
                left_out = left_out * posterior.probit_scale()
                factor, stretch = confidence.square(), confidence / posterior.probit_scale()
        else:
            encoders, targets = self.backbone.encoders, targets_of(self.train.labels, self.classes)
            features = low_rank.Features(encoders, self.basis, self.design, posterior.prior)
            tensors, found = low_rank.head_tensors(
                features, self.train.ids, targets * self.flips, signs, noises
            )
            # The stored process has only the first rows, so it is less sure than all rows make it.
            left_out, factor = found.left_out, found.variance / variances.mean(dim=1)
            noise = found.noise / factor
        for name in GaussianProcessHead.PER_OUTPUT:
            tensors[name] = tensors[name] * self.flips[:, 0]
        tensors["conditions"] = self.basis.conditions
        uncertainty = self._uncertainty(posterior, noise / usual, factor, stretch)
        return Solved(tensors, left_out * self.flips[:, 0], uncertainty)

    @torch.no_grad()
    def head(self) -> tuple[GaussianProcessHead, Uncertainty]:
        """Return the head of all the rows, for classes."""
        tensors, left_out, uncertainty = self.solved()
        if self.classes == 2:  # the first class's probit is minus the second's
            for name in GaussianProcessHead.PER_OUTPUT:
                tensors[name] = torch.cat([-tensors[name], tensors[name]], dim=-1)
            return head_of(self.backbone, tensors, has_probits=True), uncertainty
        tensors = blended(self.backbone, self.basis, self.design, self.train, tensors, left_out)
        return head_of(self.backbone, tensors), in_logits(uncertainty)

    def _uncertainty(
        self, posterior: Posterior, noise: Tensor, factor: Tensor, stretch: Tensor
    ) -> Uncertainty:
        prior = posterior.prior
        return Uncertainty(
            features=self.basis.map,
            labeled=torch.tensor(self.train.ids[: self.rows]),
            label_noise=posterior.sites.noise,
            variances=prior.variances,
            bias=prior.bias,
            interactions=prior.interactions,
            rates=prior.rates[0],
            noise=noise,
            factor=factor,
            stretch=stretch,
        )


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
