"""The chance that each cell is wrong: another row's value, a typo, or a number far out.

Each fault has its odds against a right value, and they add up. RTD screens all cells in one pass.
MLM then masks each suspect, and says what it expects there.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN
from tabtransformer.cleaning.conditionals import Conditionals, Target
from tabtransformer.cleaning.imputation import best_guess
from tabtransformer.cleaning.outliers import tail_chances
from tabtransformer.cleaning.typos import RARER, Spellings
from tabtransformer.data.values import Columns, as_series, as_text, as_written
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.heads.base import Pretrained

SAMPLE_ROWS = 4096  # from which error rates are estimated
LEAST_SAMPLE, PRIOR_CELLS = 200, 500  # rows; and for how many cells the table's rate counts
USUAL_RATE, MOST_RATE = 0.01, 0.1  # prior odds that a cell holds another row's value
BOLDNESS = 4  # those odds per wrong cell, since the encoders' evidence is too timid
SUSPECT, MOST_SUSPECTS = 0.0, 3  # the least evidence by RTD; and how many cells of a row
RTD_SHARE = 0.5  # of the joined evidence
WILD = 1e-4  # a number is as likely wrong as right if right ones lie as far out so rarely
OUTLYING = 0.003  # from this rarity on, it is a suspect
NOTABLE = 0.1  # odds from which a fault is named, and a cell is judged again
LEAST_RARE = 20  # rows of rare categories, from which a backbone has learned when to expect one
BY_HEART = 20_000  # a backbone of fewer rows may know which of them have a typo
LEAST_GAPS = 0.01  # a column with fewer has its gaps masked, since the encoders hardly know them
FACTORS = 10.0 ** np.array([2, 3, 1, -2, -3, -1])  # of wrong units, the likeliest first


class Findings(NamedTuple):
    chances: np.ndarray  # (rows, columns); 0 for a gap
    expected: dict[str, pl.Series]  # by column, per row; null for a cell that was no suspect
    faults: dict[str, pl.Series]


@dataclass
class _Column:
    """What is known of one column's cells in a batch, with a value per row."""

    target: Target
    ids: np.ndarray
    evidence: np.ndarray  # the log of how much likelier a cell is if it is another row's
    numbers: np.ndarray | None = None
    tails: tuple[np.ndarray, np.ndarray] | None = None
    typos: pl.DataFrame | None = None  # `row`, `meant` and `odds`
    odds: np.ndarray = field(init=False)  # of the column's own kind of fault
    expected: np.ndarray = field(init=False)  # ids
    factors: np.ndarray = field(init=False)  # by which a number is too large
    is_typo: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        count = len(self.ids)
        self.odds, self.factors = np.zeros(count), np.ones(count)
        self.expected, self.is_typo = np.full(count, MISSING), np.zeros(count, bool)

    @property
    def is_odd_alone(self) -> np.ndarray:
        """A mask of the cells that are suspects whatever their rows hold."""
        if self.tails:
            return self.tails[0] < OUTLYING
        is_near = np.isin(np.arange(len(self.ids)), [] if self.typos is None else self.typos["row"])
        return is_near | ((self.ids == UNSEEN) & self._lacks_rare)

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
            vouched = self._outer_chances(ids, chances) ** 2 * counted
            self.odds[rows] = (continued < OUTLYING) * WILD / np.maximum(continued, vouched)
            self._find_units(rows, chances)
            return
        best = target.classes[self.expected[rows]]
        is_new = (ids == UNSEEN) & self._lacks_rare
        surprise = (chances[cells, best] - target.frequencies[best]).clip(0)
        self.evidence[rows[is_new]], self.odds[rows] = 0, is_new * (0.1 + 2 * surprise**2)
        if self.typos is not None and len(pairs := self.typos.filter(pl.col("row").is_in(rows))):
            self._weigh_typos(pairs, rows.searchsorted(pairs["row"].to_numpy()), chances)

    def _outer_chances(self, ids: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """Return the chance of each cell's own class, with the outlying ones on its side."""
        feature, classes = self.target.feature, self.target.classes
        assert isinstance(feature, Numeric)
        is_outlying = tail_chances(feature, feature.typical_values)[0] < OUTLYING
        sides = np.sign(feature.normal_scores)
        outer = np.zeros(chances.shape[1])
        outer[classes[FIRST_VALUE:][is_outlying]] = sides[FIRST_VALUE:][is_outlying]
        is_own = np.arange(len(outer)) == classes[ids, None]
        return (chances * (is_own | (outer * sides[ids, None] > 0))).sum(axis=1)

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
        rows, odds, best = (each.to_numpy() for each in weighed.agg(pl.sum("odds"), likeliest))
        self.odds[rows] += odds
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
        is_mended = fits.any(axis=1) & (self.odds[rows] > NOTABLE)
        self.factors[rows] = np.where(is_mended, FACTORS[fits.argmax(axis=1)], 1)

    def told(self, rate: float) -> tuple[pl.Series, pl.Series]:
        """Return what was expected in each row, and the likeliest fault."""
        expected = self.target.feature.decode(self.expected)
        is_own = self.odds > rate * np.exp(self.evidence)
        own = "out of range" if self.tails else "unknown value"
        faults = np.where(is_own, own, "other value").astype(object)
        faults[self.is_typo] = "typo"
        if self.numbers is not None and (is_scaled := self.factors != 1).any():
            for factor in np.unique(self.factors[is_scaled]):
                size = f"{factor:,.0f} times too large" if factor > 1 else ""
                faults[self.factors == factor] = size or f"{1 / factor:,.0f} times too small"
            mended = pl.Series(self.numbers / self.factors).round_sig_figs(12)
            expected = mended.zip_with(pl.Series(is_scaled), expected)
        faults[self.expected == MISSING] = None
        return expected, pl.Series(faults.tolist(), dtype=pl.String)


def _shared(odds: np.ndarray) -> np.ndarray:
    """Return the chances of a row's cells, if at most one of them is wrong."""
    return odds / (1 + odds.sum(axis=1, keepdims=True))


class Audit:
    def __init__(self, backbone: Pretrained) -> None:
        self.model, self.vocabulary = Conditionals(backbone), backbone.vocabulary
        self.columns, self.skipped = list(self.model.targets), self.model.skipped
        self.spellings = {
            name: Spellings(target.feature)
            for name, target in self.model.targets.items()
            if isinstance(target.feature, Categorical)
        }
        counts = [each.counts for each in backbone.encoders.token_columns]
        self.is_seldom_empty = np.array([own[MISSING] < LEAST_GAPS * own.sum() for own in counts])

    def findings(
        self, ids: np.ndarray, cells: Columns, rates: Mapping[str, float] = {}
    ) -> Findings:
        """Judge each row of a batch by itself. `rates` are a table's `error_rates`."""
        ids, priors = ids[:, self.model.places], [rates.get(n, USUAL_RATE) for n in self.columns]
        columns = self._judged(ids, cells)

        def odds() -> np.ndarray:
            each = (r * np.exp(c.evidence) + c.odds for c, r in zip(columns, priors, strict=True))
            return np.column_stack([np.zeros((len(ids), 0)), *each])

        # One wrong cell makes those that it contradicts look wrong too. So they share the blame,
        # and are judged again without the worst.
        first = odds()
        chances = _shared(first)
        rows = np.flatnonzero((first > NOTABLE).sum(axis=1) > 1)
        if len(rows):
            worst = first[rows].argmax(axis=1)
            masked = self._masked(ids)
            for at, column in enumerate(columns):
                masked[np.ix_(rows[worst == at], column.target.tokens)] = True
            for at, column in enumerate(columns):
                own = rows[(first[rows, at] > NOTABLE) & (worst != at)]
                column.judge(own, self.model.chances(column.target, ids[own], masked[own]), None)
            again = odds()[rows] * (first[rows] > NOTABLE)
            again[np.arange(len(rows)), worst] = 0
            alone, of_worst = first[rows], first[rows, worst]
            with_worst = of_worst * (1 + again).prod(axis=1)
            total = (1 + alone.sum(axis=1) - of_worst + with_worst)[:, None]
            chances[rows] = (alone + with_worst[:, None] * again / (1 + again)) / total
            chances[rows, worst] = with_worst / total[:, 0]
        told = [column.told(rate) for column, rate in zip(columns, priors, strict=True)]
        expected, faults = (
            {n: own[at] for n, own in zip(self.columns, told, strict=True)} for at in (0, 1)
        )
        return Findings(chances.astype(np.float32), expected, faults)

    def error_rates(self, ids: np.ndarray, cells: Columns) -> dict[str, float]:
        """Return each column's prior odds of another row's value, from a fair sample of rows.

        A backbone that was trained on wrong cells has learned to expect some. So the rows are
        compared with a copy in which each has a cell of another, and not with what it expects.
        """
        ids = ids[:, self.model.places]
        if len(ids) < LEAST_SAMPLE or not self.columns:
            return {}
        swapped, places = ids.copy(), np.arange(len(ids)) % len(self.columns)
        others = ids[np.random.RandomState(0).permutation(len(ids))]
        is_swapped = np.zeros((len(ids), len(self.columns)), bool)
        for at, target in enumerate(self.model.targets.values()):
            ours, theirs = ids[:, target.token], others[:, target.token]
            is_swapped[:, at] = (places == at) & (ours != theirs) & (ours * theirs != MISSING)
            own = np.ix_(is_swapped[:, at], np.array(target.tokens))
            swapped[own] = others[own]
        if not is_swapped.any():
            return {}
        real, made = (
            np.exp(np.column_stack([column.evidence for column in self._judged(each, {})]))
            for each in (ids, swapped)
        )

        real_chances = _shared(USUAL_RATE * real)[real > 0]
        made_chances = _shared(USUAL_RATE * made)[is_swapped]
        # The worst swaps are nearly never right, so real cells that look as bad tell the rate.
        # Where fewer do so at a stricter bound, they are only the tail of the right cells.
        strict, loose = (
            (real_chances >= bound).mean() / (made_chances >= bound).mean()
            for bound in np.quantile(made_chances, [0.95, 0.8])
        )
        wrong = strict * min(strict / max(loose, 1e-9), 1)
        if wrong > MOST_RATE:  # no cell contradicts its row much
            return {}
        common = np.clip(BOLDNESS * wrong, USUAL_RATE, MOST_RATE)
        rates = np.full(len(self.columns), common)
        for _ in range(10):  # a column may have more than the others
            found = _shared(rates * real).sum(axis=0) + PRIOR_CELLS * common
            rates = (found / ((real > 0).sum(axis=0) + PRIOR_CELLS)).clip(common, MOST_RATE)
        return dict(zip(self.columns, rates.tolist(), strict=True))

    def _masked(self, ids: np.ndarray) -> np.ndarray:
        return (ids == MISSING) & self.is_seldom_empty

    def _judged(self, ids: np.ndarray, cells: Columns) -> list[_Column]:
        screened, masked = self.model.replaced(ids), self._masked(ids)
        columns = [self._column(name, ids, cells, screened) for name in self.columns]
        if not columns:
            return columns
        evidence = np.column_stack([each.evidence for each in columns])
        ranks = (-evidence).argsort(axis=1, kind="stable").argsort(axis=1)
        is_suspect = (ranks < MOST_SUSPECTS) & (evidence > SUSPECT) | (screened is None)
        for column, own in zip(columns, is_suspect.T, strict=True):
            rows = np.flatnonzero((own | column.is_odd_alone) & (column.ids != MISSING))
            chances = self.model.chances(column.target, ids[rows], masked[rows])
            column.judge(rows, chances, None if screened is None else column.evidence[rows])
        return columns

    def _column(
        self, name: str, ids: np.ndarray, cells: Columns, screened: np.ndarray | None
    ) -> _Column:
        target = self.model.targets[name]
        own, feature = ids[:, target.token], target.feature
        evidence = np.log1p(-(target.frequencies[target.classes] * target.shares)[own])
        evidence += 0 if screened is None else screened[:, target.token]
        evidence = np.where(own == MISSING, -np.inf, evidence).astype(np.float64)
        column = _Column(target, own, evidence)
        if not (cells and len(ids)):
            return column
        if isinstance(feature, Numeric):
            column.numbers = feature.parse(self.vocabulary.cells_of(cells, name), name)
            column.tails = tail_chances(feature, column.numbers)
            return column
        counts = feature.id_counts
        is_rare = (own == UNSEEN) | ((own >= FIRST_VALUE) & (RARER * counts[own] <= counts.max()))
        rows = np.flatnonzero(is_rare)
        texts = as_text(as_series(as_written(cells, name)).gather(rows), name)
        rare = pl.DataFrame({"row": rows, "text": texts, "id": own[rows]}).drop_nulls()
        distinct = rare.unique("text", maintain_order=True)
        near = self.spellings[name].neighbours(
            distinct["text"].to_list(), distinct["id"].to_numpy()
        )
        pairs = pl.DataFrame(
            {
                "text": distinct["text"].gather(near.spellings),
                "meant": near.meant,
                "odds": near.odds,
                "count": counts[near.meant],
            }
        )
        column.typos = rare.join(pairs, on="text", maintain_order="left_right")
        return column
