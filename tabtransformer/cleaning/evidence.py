"""The evidence against the cells of one column, and what was expected in their place."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN
from tabtransformer.cleaning.conditionals import Target
from tabtransformer.cleaning.imputation import best_guess
from tabtransformer.cleaning.outliers import tail_chances
from tabtransformer.features.kinds.numeric import Numeric

RTD_SHARE = 0.5  # of the joined evidence
WILD = 1e-4  # a number is as likely wrong as right if right ones lie as far out so rarely
OUTLYING = 0.003  # from this rarity on, it is a suspect
NOTABLE = 0.1  # odds from which a fault is named, and a cell is judged again
LEAST_RARE = 20  # rows of rare categories, from which a backbone has learned when to expect one
BY_HEART = 20_000  # a backbone of fewer rows may know which of them have a typo
FACTORS = 10.0 ** np.array([2, 3, 1, -2, -3, -1])  # of wrong units, the likeliest first
SOME_LIFT = 2  # on an outlier's chance, from which its row begins to vouch for it
FAR_ODDS = 100  # of a cell that is far from a column of a few numbers
MAY_BE_NEW = 0.8  # the most odds of a value that may only be new, such as next month's name


@dataclass
class Column:
    """What is known of one column's cells in a batch, with a value per row."""

    target: Target
    ids: np.ndarray
    evidence: np.ndarray  # the log of how much likelier a cell is if it is another row's
    numbers: np.ndarray | None = None
    tails: tuple[np.ndarray, np.ndarray] | None = None
    typos: pl.DataFrame | None = None  # a `row` with each of its meanings, as `Spellings` has them
    is_far: np.ndarray | None = None  # of a column of a few numbers
    most_odds: float = MAY_BE_NEW  # of an unseen value that is not misspelt
    odds: np.ndarray = field(init=False)  # of the column's own kind of fault
    expected: np.ndarray = field(init=False)  # ids
    factors: np.ndarray = field(init=False)  # by which a number is too large
    is_typo: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        count = len(self.ids)
        self.odds, self.factors = np.zeros(count), np.ones(count)
        self.expected, self.is_typo = np.full(count, MISSING), np.zeros(count, bool)

    def excuse(self, rows: np.ndarray) -> None:
        """Treat these cells as gaps, which are not judged."""
        self.ids = self.ids.copy()
        self.ids[rows], self.evidence[rows] = MISSING, -np.inf

    @property
    def is_odd_alone(self) -> np.ndarray:
        """A mask of the cells that are suspects whatever their rows hold."""
        if self.tails:
            return self.tails[0] < OUTLYING
        is_near = np.isin(np.arange(len(self.ids)), [] if self.typos is None else self.typos["row"])
        return is_near | ((self.ids == UNSEEN) & self._lacks_rare) | self._far

    @property
    def _far(self) -> np.ndarray:
        return np.zeros(len(self.ids), bool) if self.is_far is None else self.is_far

    @property
    def _lacks_rare(self) -> bool:
        return bool(self.target.feature.id_counts[UNSEEN] < LEAST_RARE)

    def judge(self, rows: np.ndarray, chances: np.ndarray, screened: np.ndarray | None) -> None:
        """Take in MLM's (rows, classes) chances for these rows."""
        target, cells, ids = self.target, np.arange(len(rows)), self.ids[rows]
        own = chances[cells, target.classes[ids]]
        usual = target.frequencies[target.classes[ids]] / (1 - target.frequencies[MISSING])
        is_other = 1 - own * target.shares[ids]  # a swap that draws the right value is none
        evidence = np.log(is_other.clip(1e-9) / (own / usual).clip(1e-9))
        if screened is not None:
            evidence += RTD_SHARE * (screened - evidence)
        self.evidence[rows], self.expected[rows] = evidence, best_guess(target, chances)
        if self.tails:
            # A row that leads one to expect an outlier vouches for what was counted so far out.
            continued, counted = (each[rows] for each in self.tails)
            vouched = self._vouching(ids, chances) * counted
            self.odds[rows] = (continued < OUTLYING) * WILD / np.maximum(continued, vouched)
            self._find_units(rows, chances)
            return
        best = target.classes[self.expected[rows]]
        is_new = (ids == UNSEEN) & self._lacks_rare
        surprise = (chances[cells, best] - target.frequencies[best]).clip(0)
        self.evidence[rows[is_new]] = 0
        self.odds[rows] = is_new * np.minimum(0.1 + 2 * surprise**2, self.most_odds)
        self.odds[rows] += FAR_ODDS * self._far[rows]
        if self.typos is not None and len(pairs := self.typos.filter(pl.col("row").is_in(rows))):
            self._weigh_typos(pairs, rows.searchsorted(pairs["row"].to_numpy()), chances)

    def _vouching(self, ids: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """Return, from 0 to 1, how far each row favours its cell's class and those beyond."""
        feature, classes = self.target.feature, self.target.classes
        assert isinstance(feature, Numeric)
        is_outlying = tail_chances(feature, feature.typical_values)[0] < OUTLYING
        sides = np.sign(feature.normal_scores)
        outer = np.zeros(chances.shape[1])
        outer[classes[FIRST_VALUE:][is_outlying]] = sides[FIRST_VALUE:][is_outlying]
        is_own = np.arange(len(outer)) == classes[ids, None]
        is_own |= outer * sides[ids, None] > 0
        lifts = (chances * is_own).sum(axis=1) / (is_own * self.target.frequencies).sum(axis=1)
        return ((lifts - SOME_LIFT) / SOME_LIFT).clip(0, 1) ** 2

    def _weigh_typos(self, pairs: pl.DataFrame, at: np.ndarray, chances: np.ndarray) -> None:
        """Weigh each value that a cell may stand for by its chance, which is in these rows."""
        classes, frequencies = self.target.classes, self.target.frequencies
        ids, meant = self.ids[pairs["row"].to_numpy()], classes[pairs["meant"].to_numpy()]
        lifts = chances[at, meant] / frequencies[meant] * (1 - frequencies[MISSING])
        if self.target.feature.id_counts.sum() < BY_HEART:  # so only the other values compete
            rest = 1 - chances[at, UNSEEN] - chances[at, classes[ids]] * (ids != UNSEEN)
            lifts *= (1 - frequencies[UNSEEN]) / rest.clip(1e-9)
        lifts = np.where(ids == UNSEEN, lifts, lifts.clip(max=1))
        likeliest = pl.col("meant").get((pl.col("odds") * pl.col("count")).arg_max())
        weighed = pairs.with_columns(pl.col("odds") * lifts).group_by("row")
        found = weighed.agg(pl.sum("odds"), likeliest, pl.all("is_code"))
        rows, odds, best, is_code = (each.to_numpy() for each in found)
        self.odds[rows] += odds
        codes = rows[is_code & ~self._far[rows]]
        self.odds[codes] = self.odds[codes].clip(max=self.most_odds)
        self.expected[rows[odds > NOTABLE]] = best[odds > NOTABLE]
        self.is_typo[rows] = odds > NOTABLE

    def _find_units(self, rows: np.ndarray, chances: np.ndarray) -> None:
        """Note the power of ten, if any, by which an unlikely number becomes a likely one."""
        assert self.numbers is not None
        target, feature = self.target, self.target.feature
        assert isinstance(feature, Numeric)
        if feature.holds not in (None, "number"):
            return
        scaled = self.numbers[rows, None] / FACTORS
        classes = target.classes[feature.encode(scaled.ravel())].reshape(scaled.shape)
        is_inside = tail_chances(feature, scaled.ravel())[0].reshape(scaled.shape) > OUTLYING
        fits = np.take_along_axis(chances, classes, axis=1) * is_inside
        fits *= fits > NOTABLE * target.frequencies[classes]
        fits *= np.where(np.abs(np.log10(FACTORS)) > 1, 1, 0.25)  # a factor of ten is rarer
        if (feature.typical_values % 1 == 0).mean() > 0.95:
            fits *= scaled.round(6) % 1 == 0
        is_mended = fits.any(axis=1) & (self.odds[rows] > NOTABLE)
        self.factors[rows] = np.where(is_mended, FACTORS[fits.argmax(axis=1)], 1)

    def told(self, rate: float) -> tuple[pl.Series, pl.Series]:
        """Return what was expected in each row, and the likeliest fault."""
        expected = self.target.feature.decode(self.expected)
        is_own = self.odds > rate * np.exp(self.evidence)
        own = np.where(self._far | bool(self.tails), "out of range", "unknown value")
        faults = np.where(is_own, own, "other value").astype(object)
        faults[self.is_typo & ~self._far] = "typo"
        if self.numbers is not None and (is_scaled := self.factors != 1).any():
            for factor in np.unique(self.factors[is_scaled]):
                size = f"{factor:,.0f} times too large" if factor > 1 else ""
                faults[self.factors == factor] = size or f"{1 / factor:,.0f} times too small"
            mended = pl.Series(self.numbers / self.factors).round_sig_figs(12)
            expected = mended.zip_with(pl.Series(is_scaled), expected)
        faults[self.expected == MISSING] = None
        return expected, pl.Series(faults.tolist(), dtype=pl.String)
