"""The chance that each cell is wrong: another row's value, a typo, or a number far out.

Each fault has its odds against a right value, and they add up. RTD screens all cells in one pass.
MLM then masks each suspect, and says what it expects there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN
from tabtransformer.cleaning.conditionals import Conditionals
from tabtransformer.cleaning.evidence import NOTABLE, OUTLYING, Column
from tabtransformer.cleaning.outliers import far_from_few, tail_chances
from tabtransformer.cleaning.typos import Spellings
from tabtransformer.data.values import Columns, as_series, as_text, as_written
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.heads.base import Pretrained

SAMPLE_ROWS = 4096  # from which error rates are estimated
LEAST_SAMPLE = 200
# An unseen value is new in so many of a column's cells, and numbers have moved if so many are out.
NEW_SHARE, MOVED_SHARE, LEAST_ALIKE = 0.02, 0.05, 10
USUAL_RATE, MOST_RATE = 0.01, 0.1  # prior odds that a cell holds another row's value
MOST_WRONG = 0.03  # of the cells; more exceptions than this are no errors
BORDERLINE, CLEAR = 0.6, 6  # how much likelier a cell is if it is another row's
APART_RATE, FEW_CELLS = 0.4, 3  # the odds in a column with a few clear ones
BOLDNESS = 4  # those odds per wrong cell, since the encoders' evidence is too timid
SUSPECT, MOST_SUSPECTS = 0.1, 3  # the least evidence by RTD; and how many cells of a row
LEAST_GAPS = 0.01  # a column with fewer has its gaps masked, since the encoders hardly know them


class Findings(NamedTuple):
    chances: np.ndarray  # (rows, columns); 0 for a gap
    expected: dict[str, pl.Series]  # by column, per row; null for a cell that was no suspect
    faults: dict[str, pl.Series]


@dataclass(frozen=True)
class Survey:
    """What a sample of the audited table shows, by column. Without one, the usual is assumed."""

    rates: Mapping[str, float] = field(default_factory=dict)  # prior odds of another row's value
    new: Mapping[str, list[str]] = field(default_factory=dict)  # unseen values that many rows have
    moved: Sequence[str] = ()  # numbers that have left their known range, and are not judged


USUAL = Survey()


def _ranks(scores: np.ndarray) -> np.ndarray:
    """Number each row's cells from 0, the highest first."""
    return (-scores).argsort(axis=1, kind="stable").argsort(axis=1)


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

    def findings(self, ids: np.ndarray, cells: Columns, survey: Survey = USUAL) -> Findings:
        """Judge each row of a batch by itself."""
        ids, priors = (
            ids[:, self.model.places],
            [survey.rates.get(n, USUAL_RATE) for n in self.columns],
        )
        columns = self._judged(ids, cells, survey)

        def odds() -> np.ndarray:
            each = (r * np.exp(c.evidence) + c.odds for c, r in zip(columns, priors, strict=True))
            return np.column_stack([np.zeros((len(ids), 0)), *each])

        # One wrong cell makes those that it contradicts look wrong too. So they share the blame,
        # and are judged again without the worst.
        first = odds()
        chances = _shared(first)
        is_rival = (first > NOTABLE) & (_ranks(first) <= MOST_SUSPECTS)
        rows = np.flatnonzero((is_rival.sum(axis=1) > 1) & (first > 0.5).any(axis=1))
        if len(rows):
            worst = first[rows].argmax(axis=1)
            masked = self._masked(ids, columns)
            for at, column in enumerate(columns):
                masked[np.ix_(rows[worst == at], column.target.tokens)] = True
            for at, column in enumerate(columns):
                own = rows[is_rival[rows, at] & (worst != at)]
                column.judge(own, self.model.chances(column.target, ids[own], masked[own]), None)
            again = odds()[rows] * is_rival[rows]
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

    def survey(self, ids: np.ndarray, cells: Columns) -> Survey:
        """Find in a fair sample of a table what is no fault there, and how much is swapped."""
        ids, new, moved = ids[:, self.model.places], {}, []
        for name, target in self.model.targets.items() if len(ids) else ():
            feature, own = target.feature, ids[:, target.token]
            filled = (own != MISSING).sum()
            if isinstance(feature, Numeric):
                numbers = feature.parse(self.vocabulary.cells_of(cells, name), name)
                is_out = tail_chances(feature, numbers)[0] < OUTLYING
                is_out &= np.isin(own, [FIRST_VALUE, len(target.classes) - 1])
                moved += [name] * bool(is_out.sum() >= max(MOVED_SHARE * filled, LEAST_ALIKE))
            elif filled >= LEAST_ALIKE:
                counts = (
                    _texts(cells, name, np.flatnonzero(own == UNSEEN)).alias("text").value_counts()
                )
                is_common = counts["count"] >= max(NEW_SHARE * filled, LEAST_ALIKE)
                new[name] = counts["text"].filter(is_common).drop_nulls().sort().to_list()
        return Survey(self._rates(ids), new, moved)

    def _rates(self, ids: np.ndarray) -> dict[str, float]:
        """Return each column's prior odds of another row's value.

        A backbone that was trained on wrong cells has learned to expect some. So the rows are
        compared with a copy in which each has a cell of another, and not with what it expects.
        """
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
            np.exp(np.column_stack([column.evidence for column in self._judged(each, {}, USUAL)]))
            for each in (ids, swapped)
        )

        real_chances = _shared(USUAL_RATE * real)[real > 0]
        made_chances = _shared(USUAL_RATE * made)[is_swapped]
        # The worst swaps are nearly never right, so real cells that look as bad tell the rate.
        # Where fewer do so at a stricter bound, they are only the tail of the right cells.
        bounds = np.quantile(made_chances, [0.95, 0.8])
        strict, loose = (
            (real_chances >= each).mean() / (made_chances >= each).mean() for each in bounds
        )
        wrong = strict * min(strict / max(loose, 1e-9), 1)
        wrong *= bounds[0] > NOTABLE and wrong <= MOST_WRONG  # else it is how the table is
        common = np.clip(BOLDNESS * wrong, USUAL_RATE, MOST_RATE)
        # Right cells thin out as the evidence grows. A few that stand apart from them are wrong.
        near, far = ((real > BORDERLINE) & (real <= CLEAR)).sum(0), (real > CLEAR).sum(0)
        blamed = (_shared(real) * (real > CLEAR)).sum(0)
        apart = (far / (far + near + FEW_CELLS)) ** 2 * (blamed <= MOST_WRONG * (real > 0).sum(0))
        rates = np.maximum(common, APART_RATE * apart)
        return dict(zip(self.columns, rates.tolist(), strict=True))

    def _masked(self, ids: np.ndarray, columns: Sequence[Column]) -> np.ndarray:
        """Return a mask of the cells that would only mislead MLM: excused ones, and rare gaps."""
        masked = (ids == MISSING) & self.is_seldom_empty
        for each in columns:
            masked[:, each.target.tokens] |= (each.ids != ids[:, each.target.token])[:, None]
        return masked

    def _judged(self, ids: np.ndarray, cells: Columns, survey: Survey) -> list[Column]:
        screened = self.model.replaced(ids)
        columns = [self._column(name, ids, cells, screened, survey) for name in self.columns]
        if not columns:
            return columns
        evidence = np.column_stack([each.evidence for each in columns])
        masked = self._masked(ids, columns)
        is_suspect = (_ranks(evidence) < MOST_SUSPECTS) & (evidence > SUSPECT) | (screened is None)
        for column, own in zip(columns, is_suspect.T, strict=True):
            rows = np.flatnonzero((own | column.is_odd_alone) & (column.ids != MISSING))
            chances = self.model.chances(column.target, ids[rows], masked[rows])
            column.judge(rows, chances, None if screened is None else column.evidence[rows])
        return columns

    def _column(
        self,
        name: str,
        ids: np.ndarray,
        cells: Columns,
        screened: np.ndarray | None,
        survey: Survey,
    ) -> Column:
        target = self.model.targets[name]
        own, feature = ids[:, target.token], target.feature
        evidence = np.log1p(-(target.frequencies[target.classes] * target.shares)[own])
        evidence += 0 if screened is None else screened[:, target.token]
        evidence = np.where(own == MISSING, -np.inf, evidence).astype(np.float64)
        column = Column(target, own, evidence)
        if not (cells and len(ids)):
            return column
        if name in survey.moved:
            column.excuse(np.arange(len(ids)))
            return column
        if isinstance(feature, Numeric):
            column.numbers = feature.parse(self.vocabulary.cells_of(cells, name), name)
            column.tails = tail_chances(feature, column.numbers)
            return column
        rows = np.flatnonzero(own == UNSEEN)
        unseen = pl.DataFrame({"row": rows, "text": _texts(cells, name, rows)})
        known = (
            pl.DataFrame({"id": own}, {"id": pl.UInt32})
            .with_row_index("row")
            .cast({"row": pl.Int64})
        )
        is_far = np.r_[[False] * FIRST_VALUE, far_from_few(feature, pl.Series(feature.values))][own]
        is_far[rows] = far_from_few(feature, unseen["text"])
        if name in survey.new:  # then an unseen value that is not among these is rare in the table
            is_new = unseen["text"].is_in(survey.new[name])
            column.excuse(unseen["row"].filter(is_new).to_numpy())
            column.most_odds, unseen = np.inf, unseen.filter(~is_new)
        spellings, column.is_far = self.spellings[name], is_far & (column.ids != MISSING)
        meanings = spellings.of_unseen(unseen["text"].drop_nulls().unique().sort().to_list())
        both = (
            unseen.join(meanings, on="text", maintain_order="left_right"),
            known.join(spellings.of_known, on="id", maintain_order="left_right"),
        )
        column.typos = pl.concat(
            each.select("row", "meant", "odds", "count", "is_code") for each in both
        )
        return column


def _texts(cells: Columns, name: str, rows: np.ndarray) -> pl.Series:
    return as_text(as_series(as_written(cells, name)).gather(rows), name)
