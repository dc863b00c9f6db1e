"""Made-up labels for real rows: rules, trees, smooth effects, and columns that were hidden."""

import numpy as np
from scipy.special import expit, ndtr, ndtri
from scipy.stats import rankdata

from tabtransformer.features.kinds.base import Feature
from tabtransformer.heads.gp.basis import trends_of


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() + 1e-9)


class LabelMaker:
    """Each method returns one value per row."""

    def __init__(
        self, features: list[Feature], ids: np.ndarray, random: np.random.Generator
    ) -> None:
        self.features, self.ids, self.random = features, ids, random

    def column(self, at: int, as_ranks: bool = False) -> np.ndarray:
        """A number keeps its order, and each category gets a random value."""
        cells = self.ids[:, at]
        if trends := trends_of(self.features[at], with_values=True):
            per_id = trends[0 if as_ranks else self.random.integers(len(trends))]
        else:
            per_id = self.random.standard_t(5, len(self.features[at].id_counts))
        return _standardised(per_id[cells]) * self.random.choice([-1, 1])

    def condition(self, at: int, share: float) -> np.ndarray:
        """It holds for as near that share of the rows as the column allows."""
        values = self.column(at, as_ranks=True)
        options = []
        for signed in (values, -values):
            distinct, counts = np.unique(signed, return_counts=True)
            gaps = np.abs(np.log(counts.cumsum() / len(values) / share))
            options.append((gaps.min() // 0.2, signed <= distinct[gaps.argmin()]))
        return min(options, key=lambda option: option[0])[1]

    def _some(self, among: np.ndarray, count: int) -> np.ndarray:
        return self.random.choice(among, min(count, len(among)), replace=False)

    def rules(self, among: np.ndarray, rate: float) -> np.ndarray:
        """Return chances: a low one, which each of a few rules raises."""
        random = self.random
        sure = random.random() < 0.5
        stays = np.full(len(self.ids), 1 - rate * random.uniform(0.05, 0.45))
        for part in random.dirichlet([5] * random.integers(1, 5)):
            effect = random.uniform(0.85, 1) if sure else random.uniform(0.35, 0.95)
            columns = self._some(among, random.choice([1, 2, 3], p=[0.3, 0.45, 0.25]))
            shares = min(0.85 * rate * part / effect, 0.6) ** random.dirichlet([5] * len(columns))
            met = [self.condition(at, share) for at, share in zip(columns, shares, strict=True)]
            stays *= 1 - effect * np.all(met, axis=0)
        return 1 - stays

    def effects(self, among: np.ndarray) -> np.ndarray:
        """Return a sum of columns' effects, of which a few are large, and some interactions."""
        random = self.random
        count = round(np.exp(random.uniform(np.log(2), np.log(2 * len(among) + 1))))
        columns, shapes = self._some(among, count), random.dirichlet([1.5, 0.5, 0.5, 0.3])
        weights = np.exp(random.uniform(0.3, 1.2) * random.standard_normal(len(columns)))
        parts = []
        for at in columns:
            values, knot = self.column(at), random.normal(0, 0.7)
            match random.choice(4, p=shapes):
                case 1:
                    values = np.maximum(values, knot)
                case 2:
                    values = 1.0 * self.condition(at, random.uniform(0.05, 0.5))
                case 3:
                    values = np.exp(-((values - knot) ** 2))
            parts.append(_standardised(values) * random.choice([-1, 1]))
        total = weights @ np.array(parts)
        for _ in range(random.choice([0, 0, 1, 3])):
            first, second = random.choice(len(parts), 2, p=weights / weights.sum())
            product = _standardised((parts[first] > 0) * parts[second])
            total += random.normal(0, 0.7) * np.sqrt(weights[first] * weights[second]) * product
        return _standardised(total)

    def tree(self, among: np.ndarray) -> np.ndarray:
        """Return the values of a shallow tree, whose deeper splits matter less."""
        random, columns = self.random, self._some(among, int(self.random.integers(3, 9)))
        total, leaves = np.zeros(len(self.ids)), np.zeros(len(self.ids), dtype=int)
        for depth in range(random.integers(2, 5)):
            sides = [
                self.condition(random.choice(columns), random.uniform(0.1, 0.5))
                for _ in range(2**depth)
            ]
            leaves = 2 * leaves + np.choose(leaves, sides)
            total += random.normal(0, 0.8**depth, 2 ** (depth + 1))[leaves]
        return _standardised(total)

    def network(self, among: np.ndarray) -> np.ndarray:
        """Return the output of a small random network."""
        columns = self._some(among, int(self.random.integers(2, 10)))
        hidden = np.array([self.column(at, as_ranks=True) for at in columns])
        for width in (6, 4):
            weights = self.random.standard_t(3, (width, len(hidden))) / np.sqrt(len(hidden))
            hidden = np.tanh(weights @ hidden + self.random.normal(0, 0.7, (width, 1)))
        return _standardised(self.random.standard_normal(len(hidden)) @ hidden)

    def chances(self, score: np.ndarray, rate: float) -> np.ndarray:
        """Return noisy chances that rise with a score, and average about `rate`."""
        slope = np.exp(self.random.uniform(np.log(0.8), np.log(6)))
        offsets = np.linspace(-15, 5, 41)
        means = expit(slope * score + offsets[:, None]).mean(axis=1)
        return expit(slope * score + np.interp(rate, means, offsets))

    def values(self, score: np.ndarray) -> np.ndarray:
        """Return a score with noise, and at times with a long tail."""
        noise = np.exp(self.random.uniform(np.log(0.02), np.log(2)))
        values = _standardised(score + noise * self.random.standard_t(8, len(score)))
        if self.random.random() < 0.3:
            ranks = ndtri(rankdata(values) / (len(values) + 1))
            return np.exp(self.random.uniform(0.2, 0.9) * ranks)
        return values

    def blurred(self, labels: np.ndarray) -> np.ndarray:
        """Return the chances of 0 and 1 labels of which, at times, some are drawn anew."""
        share = ndtr(self.random.normal(-1.5, 0.6)) * (self.random.random() < 0.5)
        return (1 - share) * labels + share * labels.mean()
