"""Filling gaps: with the best guess and how sure it is, or with a draw."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING
from tabtransformer.cleaning.conditionals import Conditionals, Target
from tabtransformer.data.arrays import covered
from tabtransformer.errors import UserError, suggestion
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.heads.base import Pretrained
from tabtransformer.related.partitions import scrambled

LEVEL = 0.9  # of the intervals
MOST_TURNS = 8  # in which a row's gaps are drawn, each seeing those before it
CHUNK_CELLS = 1 << 21  # of chances that are held at once
GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # spreads neighbouring seeds


class Filling(NamedTuple):
    """The values for one column's gaps in a batch."""

    rows: np.ndarray
    values: pl.Series
    certainty: dict[str, pl.Series]  # a category's `probability`, or a number's `low` and `high`


class Imputation:
    """Fills the cells whose id is MISSING. All of a row's gaps are masked, as in pretraining."""

    def __init__(self, backbone: Pretrained) -> None:
        self.model = Conditionals(backbone)
        self.columns, self.skipped = list(self.model.targets), self.model.skipped

    def fill(self, ids: np.ndarray, columns: Sequence[str]) -> dict[str, Filling]:
        """Return each column's likeliest category, or the value with its mean normal score."""
        ids, targets = ids[:, self.model.places], [self.model.targets[name] for name in columns]
        wanted = _gaps(ids, targets)
        rows = np.flatnonzero(wanted.any(axis=1))
        hidden = self.model.restored(ids[rows], ids[rows] == MISSING, wanted[rows])
        at, tokens = np.nonzero(wanted)
        return {
            name: _filling(target, at[own := tokens == target.token], hidden[own])
            for name, target in zip(columns, targets, strict=True)
        }

    def draw(
        self, ids: np.ndarray, columns: Sequence[str], seeds: np.ndarray
    ) -> dict[str, Filling]:
        """Return plausible values that also fit each other. `seeds` has a uint64 for each row."""
        drawn, found = self.drawn_ids(ids, columns, seeds), {}
        for name in columns:
            target = self.model.targets[name]
            rows = np.flatnonzero(ids[:, target.place] == MISSING)
            found[name] = Filling(rows, target.feature.decode(drawn[rows, target.token]), {})
        return found

    def drawn_ids(self, ids: np.ndarray, columns: Sequence[str], seeds: np.ndarray) -> np.ndarray:
        """Return the (rows, tokens) ids, with a draw in each of these columns' gaps."""
        ids, targets = ids[:, self.model.places], [self.model.targets[name] for name in columns]
        gaps, masked = _gaps(ids, targets), ids == MISSING
        turns = (gaps.cumsum(axis=1) - 1) % MOST_TURNS
        for turn in range(MOST_TURNS):
            rows = np.flatnonzero((wanted := gaps & (turns == turn)).any(axis=1))
            hidden = self.model.restored(ids[rows], masked[rows], wanted[rows])
            at, tokens = np.nonzero(wanted)
            for target in targets:
                own = at[is_own := tokens == target.token]
                bits = scrambled(seeds[own] * GOLDEN + np.uint64(target.token))
                ids[own, target.token] = _drawn(target, hidden[is_own], bits / 2**32)
            masked &= ~wanted
        return ids


def _gaps(ids: np.ndarray, targets: Sequence[Target]) -> np.ndarray:
    is_wanted = np.isin(np.arange(ids.shape[1]), [each.token for each in targets])
    return (ids == MISSING) & is_wanted


def _chunks(target: Target, cells: int) -> list[np.ndarray]:
    return np.array_split(np.arange(cells), cells * len(target.classes) // CHUNK_CELLS + 1)


def _filling(target: Target, rows: np.ndarray, hidden: np.ndarray) -> Filling:
    parts = [target.chances(hidden[at]) for at in _chunks(target, len(rows))]
    guesses = [best_guess(target, each) for each in parts]
    values = target.feature.decode(np.concatenate(guesses))
    if isinstance(target.feature, Numeric):
        bounds = np.concatenate([_interval(target, each) for each in parts])
        low, high = (target.feature.decode(each) for each in bounds.T)
        return Filling(rows, values, {"low": low.zip_with(low < values, values),
                                      "high": high.zip_with(high > values, values)})  # fmt: skip
    chances = [
        each[np.arange(len(own)), target.classes[own]] * target.shares[own]
        for each, own in zip(parts, guesses, strict=True)
    ]
    return Filling(
        rows, values, {"probability": pl.Series(np.concatenate(chances), dtype=pl.Float32)}
    )


def best_guess(target: Target, chances: np.ndarray) -> np.ndarray:
    """Return the id of each cell's likeliest category, or of its mean normal score."""
    classes, shares = target.classes, target.shares
    if isinstance(target.feature, Numeric):
        scores = target.feature.normal_scores
        means = np.einsum("rc,c->r", chances, np.bincount(classes, shares * scores))
        edges = (scores[FIRST_VALUE:-1] + scores[FIRST_VALUE + 1 :]) / 2
        # The outermost levels share one score. Of those, the inner one is the safer guess.
        levels = np.where(means < 0, edges.searchsorted(means, "right"), edges.searchsorted(means))
        return FIRST_VALUE + levels
    by_share = FIRST_VALUE + np.argsort(-shares[FIRST_VALUE:], kind="stable")
    firsts = by_share[np.unique(classes[by_share], return_index=True)[1]]  # of each class
    return firsts[(chances[:, classes[firsts]] * shares[firsts]).argmax(axis=1)]


def _cumulative(target: Target, chances: np.ndarray) -> np.ndarray:
    """Return (cells, values) chances of each value or an earlier one. UNSEEN is no value."""
    found = (chances[:, target.classes] * target.shares)[:, FIRST_VALUE:].cumsum(axis=1)
    return found / found[:, -1:]


def _interval(target: Target, chances: np.ndarray) -> np.ndarray:
    """Return the (cells, 2) ids whose range has the chance that is nearest to LEVEL.

    One value may have most of the chance. What its side cannot give up, the other side does.
    """
    up_to = _cumulative(target, chances)
    below, cells = np.pad(up_to[:, :-1], ((0, 0), (1, 0))), np.arange(len(up_to))
    high = np.abs(up_to - (1 + LEVEL) / 2).argmin(axis=1)
    low = np.abs(below - (up_to[cells, high] - LEVEL)[:, None]).argmin(axis=1)
    high = np.abs(up_to - (below[cells, low] + LEVEL)[:, None]).argmin(axis=1)
    return FIRST_VALUE + np.c_[low, high]


def _drawn(target: Target, hidden: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    parts = [
        (_cumulative(target, target.chances(hidden[at])) <= uniform[at, None]).sum(axis=1)
        for at in _chunks(target, len(hidden))
    ]
    return FIRST_VALUE + np.concatenate(parts)


def fillable(imputation: Imputation, asked: Sequence[str]) -> list[str]:
    """Return the columns to fill, in the backbone's order: those that are asked for, or all."""
    asked = [asked] if isinstance(asked, str) else list(map(str, asked))
    for name in asked:
        if not covered([name], imputation.columns):
            why = imputation.skipped.get(name, "the backbone has no such column")
            hint = "" if name in imputation.skipped else suggestion(name, imputation.columns)
            raise UserError(f"{name!r} cannot be filled: {why}.{hint}")
    wanted = set(covered(asked, imputation.columns))
    return [name for name in imputation.columns if name in wanted or not asked]


def every_value(feature: Feature) -> pl.Series:
    return feature.decode(np.arange(FIRST_VALUE, len(feature.id_counts)))


def in_rows(values: pl.Series, rows: np.ndarray, count: int) -> pl.Series:
    """Return so many rows, with the values in `rows` and null in the others."""
    places = np.full(count, len(values))
    places[rows] = np.arange(len(rows))
    return values.extend_constant(None, 1).gather(places)
