"""What acting on a model's scores would give: flags, precision, recall, lift and calibration."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tabtransformer.evaluation.metrics import Estimate, Predictions, proportion

CURVE_POINTS, CALIBRATION_BINS, LEAST_BIN_ROWS = 50, 10, 20


@dataclass(frozen=True)
class Flags:
    """The rows whose probability reaches a threshold."""

    threshold: float
    share: float  # of all rows
    recall: Estimate | None  # None with no positive
    precision: Estimate | None  # None with no flag

    @classmethod
    def at(cls, threshold: float, rows: Predictions, positive: int) -> Self:
        is_flagged, is_positive = rows.predicted[:, positive] >= threshold, rows.labels == positive
        recall = precision = None
        if is_positive.any():
            recall = proportion(is_flagged[is_positive], rows.units[is_positive])
        if is_flagged.any():
            precision = _share(is_positive, rows, is_flagged)
        return cls(
            threshold, float(np.average(is_flagged, weights=rows.weights)), recall, precision
        )


@dataclass(frozen=True)
class Decisions:
    """Each list has an entry per threshold, from the highest."""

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
            Flags.at(0.5 if threshold is None else threshold, rows, positive),
            [Flags.at(float(f"{each:.2g}"), rows, positive) for each in options],
            [mean(each) for each in flagged],
            [mean(each, is_positive) for each in flagged],
            [mean(is_positive, each) for each in flagged],
        )


@dataclass(frozen=True)
class Calibration:
    """In bins of rows, what was predicted and what came true."""

    predicted: list[float]
    observed: list[Estimate]

    @classmethod
    def of(cls, rows: Predictions, positive: int | None) -> Self:
        """With over two classes, that is each row's predicted class."""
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
