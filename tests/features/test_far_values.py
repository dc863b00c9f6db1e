"""Codes for unknown, and numbers far beyond the known ones."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from tabtransformer.data.arrays import frame_columns
from tabtransformer.features.drift import far_cells
from tabtransformer.features.kinds.numeric import unknown_code
from tabtransformer.features.vocabulary import Vocabulary
from tests.support import vocabulary_of

DRAWS = {
    "ages": lambda r, n: r.randint(18, 91, n) * 1.0,
    "amounts": lambda r, n: (50 * np.exp(r.randn(n))).round(2),
    "mostly zero": lambda r, n: (r.rand(n) < 0.05) * np.exp(2 * r.randn(n)),
    "signed": lambda r, n: 20 * r.randn(n),
    "power law": lambda r, n: r.pareto(1.2, n),
    "from minus one": lambda r, n: r.poisson(6, n) - 1.0,
    "capped": lambda r, n: (300 * np.exp(r.randn(n))).clip(max=999),
}


def drawn(kind, rows, seed=0):
    return DRAWS[kind](np.random.RandomState(seed), rows)


def far_rows(vocabulary, values):
    found = far_cells(vocabulary, frame_columns(pl.DataFrame({"x": values}), ["x"]))
    return [row for each in found for row in each.rows.tolist()]


@pytest.mark.parametrize("rows", [300, 40_000])
@pytest.mark.parametrize(
    ("kind", "code"),
    [("ages", 999), ("ages", -1), ("amounts", -1), ("amounts", -999), ("signed", -9999)],
)
def test_a_code_for_unknown_is_found(kind, code, rows):
    values = drawn(kind, rows)
    values[::15] = code
    vocabulary = vocabulary_of(pl.DataFrame({"x": values}))
    assert unknown_code(vocabulary.features[0]) == code
    assert far_rows(vocabulary, values) == []
    assert Vocabulary.from_json(vocabulary.to_json(), "it") == vocabulary


@pytest.mark.parametrize("rows", [300, 40_000])
@pytest.mark.parametrize("kind", DRAWS)
def test_an_ordinary_column_has_no_code_and_no_far_value(kind, rows):
    vocabulary = vocabulary_of(pl.DataFrame({"x": drawn(kind, rows)}))
    assert unknown_code(vocabulary.features[0]) is None
    assert far_rows(vocabulary, drawn(kind, rows)) == []
    assert len(far_rows(vocabulary, drawn(kind, 2000, seed=1))) <= (4 if rows < 1000 else 0)


@pytest.mark.parametrize(
    ("kind", "near", "far"),
    [
        ("ages", [10, 100, None], [-999, -1, 250, np.inf]),
        ("amounts", [0, 3000], [-999, -1, 1e7]),
        ("signed", [-1, -99, 99], [-999, 999]),
    ],
)
def test_far_values_are_told_from_near_ones(kind, near, far):
    vocabulary = vocabulary_of(pl.DataFrame({"x": drawn(kind, 5000)}))
    values = pl.Series([*far, *near], dtype=pl.Float64)
    assert far_rows(vocabulary, values) == list(range(len(far)))


def test_a_much_later_date_is_far_and_the_next_week_is_not():
    days = [date(2024, 1, 1) + timedelta(day % 366) for day in range(2000)]
    vocabulary = vocabulary_of(pl.DataFrame({"x": days}))
    assert far_rows(vocabulary, [date(2025, 1, 7), date(2025, 9, 1), date(1970, 1, 1)]) == [1, 2]
