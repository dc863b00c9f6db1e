"""Spoiling a table's rows, and scoring what a method makes of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl
from scipy.special import ndtri

from benchmarks.accuracy.splits import Split
from tabtransformer.data.values import as_text

SCORED_ROWS, BLANK_SHARE, WRONG_SHARE = 2000, 0.2, 0.02
RANK_CLIP = 0.005
Fault = Literal["swaps", "typos", "units"]


@dataclass(frozen=True)
class Task:
    split: Split
    which: Literal["test", "validation"]

    def _rows(self, name: str) -> pl.DataFrame:
        rows = self.split.rows(name)
        return rows.select(
            *self.numbers, *(as_text(rows[own], own).alias(own) for own in self.categories)
        )

    @property
    def categories(self) -> list[str]:
        return list(self.split.spec["categorical"])

    @property
    def numbers(self) -> list[str]:
        return list(self.split.spec["numeric"])

    @cached_property
    def train(self) -> pl.DataFrame:
        return self._rows("train")

    @cached_property
    def truth(self) -> pl.DataFrame:
        return self._rows(self.which).head(SCORED_ROWS)

    def scores(self, numbers: pl.Series) -> np.ndarray:
        """Return normal scores, by the mid-ranks of the training rows' values."""
        values, counts = np.unique(self.train[numbers.name].drop_nulls(), return_counts=True)
        ranks = ((counts.cumsum() - counts / 2) / counts.sum()).clip(RANK_CLIP, 1 - RANK_CLIP)
        return np.interp(numbers.cast(pl.Float64).to_numpy(), values, ndtri(ranks))

    # Filling

    @cached_property
    def blanked(self) -> pl.DataFrame:
        return blanked(self.truth, 0)

    def gaps(self, name: str) -> pl.Series:
        """Return a mask of the cells that were blanked, and had a value."""
        return self.blanked[name].is_null() & self.truth[name].is_not_null()

    def judge_filling(self, filled: Mapping[str, pl.Series | np.ndarray]) -> dict[str, float]:
        """Return means over the columns. `filled` has whole columns, with numbers as scores."""
        right = [
            (pl.Series(filled[name]) == self.truth[name]).filter(self.gaps(name)).mean()
            for name in self.categories
        ]
        errors = [
            np.sqrt(np.mean((filled[name] - self.scores(self.truth[name]))[self.gaps(name)] ** 2))
            for name in self.numbers
        ]
        found = {"accuracy": np.array(right), "rmse": np.array(errors)}
        return {metric: float(each.mean()) for metric, each in found.items() if len(each)}

    # Spotting

    def spoiled(
        self, fault: Fault, rows: pl.DataFrame | None = None
    ) -> tuple[pl.DataFrame, np.ndarray]:
        """Return rows in which some cells are wrong, and a mask of those."""
        rows, random = self.truth if rows is None else rows, np.random.RandomState(1)
        names = {"swaps": rows.columns, "typos": self.categories, "units": self.numbers}[fault]
        spoil = _SPOILERS[fault]
        changed = rows.with_columns(
            spoil(rows[name], random).zip_with(is_hit & rows[name].is_not_null(), rows[name])
            for name in names
            for is_hit in [pl.Series(random.rand(len(rows)) < WRONG_SHARE)]
        )
        wrong = [changed[name].ne(rows[name]).fill_null(False) for name in rows.columns]
        return changed, np.column_stack(wrong)


def blanked(rows: pl.DataFrame, seed: int) -> pl.DataFrame:
    kept = np.random.RandomState(seed).rand(rows.width, len(rows)) >= BLANK_SHARE
    return rows.select(
        pl.when(pl.Series(own)).then(name) for name, own in zip(rows.columns, kept, strict=True)
    )


def _swapped(cells: pl.Series, random: np.random.RandomState) -> pl.Series:
    others = cells.drop_nulls()
    return others.gather(random.randint(len(others), size=len(cells)))


def _mistyped(cells: pl.Series, random: np.random.RandomState) -> pl.Series:
    """Drop a character, add a letter, or put one in a character's place."""

    def typo(text: str) -> str:
        at, edit = random.randint(max(len(text), 1)), random.randint(3)
        letter = chr(ord("a") + random.randint(26)) if edit or len(text) < 2 else ""
        return text[:at] + letter + text[at + (edit < 2) :]

    return pl.Series(cells.name, [typo(text) for text in cells.fill_null("")])


def _in_cents(cells: pl.Series, random: np.random.RandomState) -> pl.Series:
    return cells * 100


_SPOILERS: dict[Fault, Callable[[pl.Series, np.random.RandomState], pl.Series]] = {
    "swaps": _swapped,
    "typos": _mistyped,
    "units": _in_cents,
}
