"""Measures of predictions, with intervals: scores, paired differences, flags and calibration.

A score's error comes from each test row's *influence* on it. Rows of one *unit*, such as a
customer, are not independent, so their influences are summed before they are squared.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import scipy

if TYPE_CHECKING:
    from tabtransformer.labels.target import Task

LEVEL = 0.9
# Folds share their training rows, and none scores the model of all the rows.
FOLD_INFLATION = 1.2
PRIOR_ROWS = 10  # how much a textbook AUC's variance counts, beside the measured one
CURVE_POINTS, CALIBRATION_BINS, LEAST_BIN_ROWS = 50, 10, 20

Scores = dict[str, float]  # by metric


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    sign: int  # 1 if higher is better, else -1


_CLASSIFICATION = Metric("auc", "AUC", 1), Metric("log_loss", "Log loss", -1)
_REGRESSION = Metric("rmse", "RMSE", -1), Metric("mae", "Mean absolute error", -1)


def metrics_of(task: "Task", only_ranks: bool = False) -> tuple[Metric, ...]:
    """Return the metric that ranks methods and, unless a model `only_ranks`, one more."""
    return _REGRESSION if task == "regression" else _CLASSIFICATION[: 1 if only_ranks else 2]


def score(labels: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None = None) -> Scores:
    """Score (rows,) values, or (rows, classes) probabilities.

    AUC is the mean, over the classes present, of one against the rest.
    """
    from sklearn import metrics

    if predicted.ndim == 1:
        return {
            "rmse": float(metrics.root_mean_squared_error(labels, predicted)),
            "mae": float(metrics.mean_absolute_error(labels, predicted)),
        }
    aucs = [metrics.roc_auc_score(labels == c, predicted[:, c]) for c in np.unique(labels)]
    loss = metrics.log_loss(
        labels, predicted, sample_weight=weights, labels=range(predicted.shape[1])
    )
    return {"auc": float(np.mean(aucs)), "log_loss": float(loss)}


@dataclass(frozen=True)
class Estimate:
    """A score with its 90% interval."""

    value: float
    low: float
    high: float

    def digits(self, number: float) -> str:
        """Round to the place of the margin's first digit, or of its second if the first is 1."""
        margin = max((self.high - self.low) / 2, 1e-5 * abs(self.value)) or 0.01
        places = -math.floor(math.log10(margin / 2))
        return f"{round(number, places) + 0.0:,.{max(places, 0)}f}"

    @property
    def shown(self) -> str:
        return self.digits(self.value)

    @property
    def span(self) -> str:
        return f"{self.digits(self.low)} to {self.digits(self.high)}"

    def __str__(self) -> str:
        return f"{self.shown} ({self.span})"

    @property
    def percent(self) -> str:
        return f"{self.value:.0%} ({self.low:.0%} to {self.high:.0%})"


@dataclass(frozen=True)
class Difference:
    """The difference between two scores, with its standard error and degrees of freedom."""

    value: float
    error: float
    freedom: float

    def at(self, level: float = LEVEL) -> Estimate:
        margin = float(scipy.stats.t.ppf((1 + level) / 2, self.freedom)) * self.error
        return Estimate(self.value, self.value - margin, self.value + margin)


@dataclass(frozen=True)
class Predictions:
    """One model's predictions for rows that it was not fitted on, with their true labels."""

    labels: np.ndarray
    predicted: np.ndarray  # (rows, classes) probabilities, or (rows,) values
    units: np.ndarray  # each row's number, or its group's; the same in every draw and fold
    given_weights: np.ndarray | None = None

    @property
    def weights(self) -> np.ndarray:
        """Each row's weight, which gives the classes the shares that they have in the table."""
        return np.ones(len(self.labels)) if self.given_weights is None else self.given_weights

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.labels, self.predicted, self.units, self.weights

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(*(each[rows] for each in self._arrays))

    def estimate(self, metric: str) -> Estimate:
        return TrialPredictions([self]).estimate(metric)

    @classmethod
    def joined(cls, each: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(part._arrays for part in each), strict=True)))


def _won_pairs(is_positive: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Count each row's pairs with the other class: those ranked rightly, and all of them."""
    positives, below = is_positive.sum(), scipy.stats.rankdata(chances)
    for side in (is_positive, ~is_positive):
        below[side] -= scipy.stats.rankdata(chances[side])
    won = np.where(is_positive, below, positives - below)
    return np.stack([won, np.where(is_positive, len(chances) - positives, positives)])


def _influences(folds: Sequence[Predictions], metric: str) -> tuple[float, np.ndarray]:
    """Return the score of some folds together, and each row's influence on it."""
    labels, predicted, _, weights = Predictions.joined(folds)._arrays
    if metric == "auc":  # rows are compared within a fold, since each model has its own scale
        values, influences = [], []
        for number in np.unique(labels)[predicted.shape[1] == 2 :]:
            each = [_won_pairs(f.labels == number, f.predicted[:, number]) for f in folds]
            won, pairs = np.concatenate(each, axis=1)
            values.append(won.sum() / pairs.sum())
            influences.append(2 * (won - values[-1] * pairs) / pairs.sum())
        return float(np.mean(values)), np.mean(influences, axis=0)
    if metric == "log_loss":
        losses = -np.log(predicted[np.arange(len(labels)), labels].clip(min=np.finfo(float).eps))
    else:
        losses = np.abs(labels - predicted) ** (2 if metric == "rmse" else 1)
    mean = float(np.average(losses, weights=weights))
    influence = weights * (losses - mean) / weights.sum()
    return (mean**0.5, influence / (2 * mean**0.5 or 1)) if metric == "rmse" else (mean, influence)


def _variance(influence: np.ndarray, units: np.ndarray) -> tuple[float, int]:
    """Return a score's variance and degrees of freedom, from its rows' influences."""
    sums = np.bincount(np.unique(units, return_inverse=True)[1], influence)
    freedom = max(len(sums) - 1, 1)
    return float(np.square(sums).sum()) * len(sums) / freedom, freedom


def _summed(parts: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Add variances, with Satterthwaite's degrees of freedom."""
    if not (total := sum(variance for variance, _ in parts)):
        return 0.0, parts[0][1]
    return total, 1 / sum((variance / total) ** 2 / freedom for variance, freedom in parts)


def _repeats(is_positive: np.ndarray, units: np.ndarray) -> float:
    """Return the design effect: how many times grouping inflates the labels' variance (>= 1)."""
    centred = is_positive - is_positive.mean()
    by_unit, by_row = (_variance(centred, each)[0] for each in (units, np.arange(len(units))))
    return max(1.0, by_unit / (by_row or 1))


def proportion(
    is_hit: np.ndarray, units: np.ndarray, weights: np.ndarray | None = None
) -> Estimate:
    """Return the share of hits, with Wilson's interval. A row of weight 1 counts in full."""
    share, z = float(np.average(is_hit, weights=weights)), 1.645
    rows = len(is_hit) / _repeats(is_hit, units) if 0 < share < 1 else len(np.unique(units))
    rows *= 1 if weights is None else weights.mean()
    middle = share + z**2 / (2 * rows)
    margin = z * math.sqrt(share * (1 - share) / rows + z**2 / (4 * rows**2))
    low, high = ((middle + side * margin) / (1 + z**2 / rows) for side in (-1, 1))
    return Estimate(share, max(low, 0.0), min(high, 1.0))


@dataclass(frozen=True)
class TrialPredictions:
    """One method's predictions in each trial: the draws of a budget, or the folds of one."""

    trials: Sequence[Predictions]
    are_folds: bool = False
    are_drawn: bool = False  # each fold's model has a draw of its own

    @property
    def own(self) -> "TrialPredictions":
        """The predictions that score the registered model: the first draw's, or all the folds'."""
        return self if self.are_folds else TrialPredictions(self.trials[:1])

    def _linearised(self, metric: str) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the score, each row's influence, and each trial's score."""
        each = [_influences([trial], metric) for trial in self.trials]
        values = np.array([value for value, _ in each])
        if self.are_folds:
            return *_influences(self.trials, metric), values
        return float(values.mean()), np.concatenate([i for _, i in each]) / len(each), values

    def estimate(self, metric: str) -> Estimate:
        """Return the score over all trials, with its interval."""
        value, influence, values = self._linearised(metric)
        rows, count = Predictions.joined(self.trials), len(values)
        variance, freedom = _variance(influence, rows.units)
        parts = [(variance, float(freedom))]
        if count > 1 and not self.are_folds:
            parts.append((values.var(ddof=1) / count, count - 1))
        elif count > 1 and self.are_drawn:  # the registered model is one more such draw
            between = max(values.var(ddof=1) - count * variance, 0)
            parts.append((between * (1 + 1 / count), count - 1))
        variance, degrees = _summed(parts)
        reach = float(scipy.stats.t.ppf((1 + LEVEL) / 2, degrees))
        reach *= FOLD_INFLATION**0.5 if self.are_folds else 1
        if metric == "auc":
            return _auc_interval(value, variance, reach, Predictions.joined(self.own.trials))
        factor = math.exp(reach * variance**0.5 / (value or 1))  # a loss is skewed, and positive
        return Estimate(value, value / factor, value * factor)

    def minus(self, other: "TrialPredictions", metric: str) -> Difference:
        """Return this score less another method's, which was tested on the same rows."""
        ours, theirs = self._linearised(metric), other._linearised(metric)
        values, units = ours[2] - theirs[2], Predictions.joined(self.trials).units
        variance, freedom = _variance(ours[1] - theirs[1], units)
        own = Predictions.joined(self.own.trials)
        freedom = min(freedom, max(independent_rows(own.labels, own.units) - 1, 1))
        parts = [(variance, float(freedom))]
        if (count := len(values)) > 1:
            between = values.var(ddof=1) / count
            parts.append((max(between - variance, 0) if self.are_folds else between, count - 1))
        variance, degrees = _summed(parts)
        inflation = FOLD_INFLATION if self.are_folds else 1
        return Difference(ours[0] - theirs[0], math.sqrt(inflation * variance), degrees)


def independent_rows(labels: np.ndarray, units: np.ndarray) -> int:
    """Count the independent units, leaving out the commonest class, which is never scarce."""
    if labels.dtype.kind != "f":
        units = units[labels != np.bincount(labels).argmax()]
    return len(np.unique(units))


def _auc_interval(value: float, variance: float, reach: float, rows: Predictions) -> Estimate:
    """Return a Wilson-style interval: each AUC within `reach` standard errors of `value`.

    Each candidate AUC has its own error, by Newcombe's formula scaled to the measured `variance`.
    The measured error alone would be 0 when a few positives all rank first.
    """
    aucs = np.append(np.linspace(0, 1, 20_001), value)
    numbers = np.unique(rows.labels)[rows.predicted.shape[1] == 2 :]
    shape, least = np.zeros(len(aucs)), math.inf
    for number in numbers:
        is_positive = rows.labels == number
        yes, no = np.bincount(~is_positive) / _repeats(is_positive, rows.units)
        pairs = 1 + ((yes + no) / 2 - 1) * ((1 - aucs) / (2 - aucs) + aucs / (1 + aucs))
        shape += aucs * (1 - aucs) * pairs / (yes * no) / len(numbers) ** 2
        least = min(least, yes, no)
    measured = variance / shape[-1] if shape[-1] else 1.0
    scale = (least * measured + PRIOR_ROWS) / (least + PRIOR_ROWS)
    scale = max(scale, measured) if least > PRIOR_ROWS else scale
    within = aucs[np.square(aucs - value) <= reach**2 * scale * shape]
    return Estimate(value, float(within.min()), float(within.max()))


# What acting on the predictions would give


@dataclass(frozen=True)
class Flags:
    """The share, recall and precision of the rows whose probability reaches a threshold."""

    threshold: float
    share: float  # of all rows
    recall: Estimate | None  # None with no positive
    precision: Estimate | None  # None with no flag

    @classmethod
    def at(cls, threshold: float | None, rows: Predictions, positive: int) -> Self:
        threshold = 0.5 if threshold is None else threshold
        is_flagged, is_positive = rows.predicted[:, positive] >= threshold, rows.labels == positive
        recall = precision = None
        if is_positive.any():
            recall = proportion(is_flagged[is_positive], rows.units[is_positive])
        if is_flagged.any():
            precision = _share(is_positive, rows, is_flagged)
        share = float(np.average(is_flagged, weights=rows.weights))
        return cls(threshold, share, recall, precision)


@dataclass(frozen=True)
class Decisions:
    """What flagging gives at a range of thresholds. The lists start at the highest one."""

    rate: float  # of positives
    flags: Flags  # at the model's own threshold
    options: list[Flags]  # for a few shares of the rows
    shares: list[float]
    recalls: list[float]
    precisions: list[float]

    @classmethod
    def of(cls, rows: Predictions, positive: int, threshold: float | None) -> Self:
        chances, is_positive = rows.predicted[:, positive], rows.labels == positive
        weights = rows.weights

        def for_shares(shares: np.ndarray) -> np.ndarray:
            found = np.quantile(chances, 1 - shares, method="inverted_cdf", weights=weights)
            return np.unique(found)[::-1]

        def mean(values: np.ndarray, among: np.ndarray | slice = slice(None)) -> float:
            return float(np.average(values[among], weights=weights[among]))

        rate, least = mean(is_positive), min(10 / len(chances), 0.5)
        shares = np.geomspace(max(least, rate / 10), 1, CURVE_POINTS)
        flagged = [chances >= each for each in for_shares(shares)]
        options = for_shares(np.clip(rate * np.array([0.5, 1, 2]), least, 0.9))
        return cls(
            rate,
            Flags.at(threshold, rows, positive),
            [Flags.at(float(f"{each:.2g}"), rows, positive) for each in options],
            [mean(each) for each in flagged],
            [mean(each, is_positive) for each in flagged],
            [mean(is_positive, each) for each in flagged],
        )


@dataclass(frozen=True)
class Calibration:
    """The mean prediction and the mean outcome, in bins of rows sorted by prediction."""

    predicted: list[float]
    observed: list[Estimate]

    @classmethod
    def of(cls, rows: Predictions, positive: int | None) -> Self:
        """Bin by the positive class's probability or, with over two classes, the likeliest's."""
        said, truth = rows.predicted, rows.labels
        if said.ndim > 1:
            numbers = said.argmax(axis=1) if positive is None else positive
            said, truth = said[np.arange(len(said)), numbers], truth == numbers
        count = max(1, min(CALIBRATION_BINS, len(said) // LEAST_BIN_ROWS))
        bins = np.array_split(said.argsort(kind="stable"), count)
        observed = [
            _share(truth, rows, at) if truth.dtype == bool else _mean(truth[at]) for at in bins
        ]
        return cls([float(np.average(said[at], weights=rows.weights[at])) for at in bins], observed)


def _share(is_hit: np.ndarray, rows: Predictions, among: np.ndarray) -> Estimate:
    return proportion(is_hit[among], rows.units[among], rows.weights[among] / rows.weights.max())


def _mean(values: np.ndarray) -> Estimate:
    mean, margin = float(values.mean()), 1.645 * float(values.std()) / len(values) ** 0.5
    return Estimate(mean, mean - margin, mean + margin)
