"""A few rows get the ids that they get among many."""

import warnings
from dataclasses import replace
from datetime import date
from decimal import Decimal
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tabtransformer.errors import UserError
from tabtransformer.features import encoding
from tabtransformer.features.encoding import frame_ids
from tests.support import customers, vocabulary_of

KNOWN = pl.DataFrame(
    {
        "words": ["a", "003", "3", "true", "-999", "0.1"] * 20,
        "flag": [True, False] * 60,
        "month": [1, 2, 6] * 40,
        "amount": np.arange(120) / 10 - 3,
    }
)
CELLS = [
    *("a", " a", "003", "3", "3.0", "06", "True", "true", "", "NA", "nan", "-999", "new", "0.1"),
    *(0, 1, 3, 6, -999, 2**53 + 1, 0.0, -0.0, 0.1, 3.0, 1e300, np.inf, -np.inf, np.nan),
    *(True, False, None, Decimal("3.0"), date(2020, 1, 1), np.float32(0.1), np.int8(3)),
]
FRAMES = {
    "polars": lambda cells: pl.DataFrame(cells, strict=False),
    "pandas": pd.DataFrame,
    "objects": lambda cells: pd.DataFrame(cells, dtype=object),
    "nullable": lambda cells: pd.DataFrame(cells).convert_dtypes(),
}


def outcome(frame, vocabulary, few_rows):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        patch.setattr(encoding, "FEW_ROWS", few_rows)
        try:
            return frame_ids(frame, vocabulary).tolist(), [str(each.message) for each in said]
        except UserError as error:
            return str(error)


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("kind", FRAMES)
@pytest.mark.parametrize("column", KNOWN.columns)
def test_any_cell_gets_the_id_of_its_feature(kind, column):
    plain = vocabulary_of(KNOWN.select(column))
    marked = [replace(plain, null_values=("-999", "a"), takes_marks=own) for own in (False, True)]
    cases = [*product([plain], CELLS, (1, 2)), *product(marked, ["a", "-999", -999, 3], [1])]
    for vocabulary, cell, rows in cases:
        frame = FRAMES[kind]({column: [cell] * rows, "other": [1] * rows})
        assert outcome(frame, vocabulary, 9) == outcome(frame, vocabulary, 0), cell


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("dtype", ["M8[ns]", "m8[ns]", "float32", "category", "uint64"])
def test_a_frame_of_one_type_keeps_it(dtype, rows):
    vocabulary = vocabulary_of(KNOWN.select("amount"))
    frame = pd.DataFrame({"amount": np.arange(rows) + 2}).astype(dtype)
    assert outcome(frame, vocabulary, 9) == outcome(frame, vocabulary, 0)


@pytest.mark.parametrize("takes_marks", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32", "Float32", "float32[pyarrow]"])
def test_a_narrow_float_holds_a_mark(dtype, takes_marks):
    plain = vocabulary_of(KNOWN.select("amount"))
    vocabulary = replace(plain, null_values=("-9.9", "1e300"), takes_marks=takes_marks)
    frame = pd.DataFrame({"amount": [-9.9]}).astype(dtype)
    for own in (frame, frame.assign(other=0.5), pl.from_pandas(frame)):
        assert outcome(own, vocabulary, 9) == outcome(own, vocabulary, 0)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(("cell", "kind"), [(2**60 + 1, pa.int64()), (3_000_000, pa.date32())])
def test_a_cell_that_pandas_cannot_convert_does_no_harm(cell, kind, rows):
    vocabulary = vocabulary_of(KNOWN.select("amount"))
    table = pa.table({"amount": [0.5] * rows, "other": pa.array([cell] * rows, kind)})
    frame = table.to_pandas(types_mapper=pd.ArrowDtype)
    assert frame_ids(frame, vocabulary).tolist() == frame_ids(table, vocabulary).tolist()


@pytest.mark.parametrize("convert", [pl.DataFrame, pl.DataFrame.to_pandas])
def test_known_cells_need_no_call_on_a_column(convert, monkeypatch):
    rows = customers(300).drop("churned")
    vocabulary = vocabulary_of(rows)
    expected = frame_ids(rows, vocabulary)
    monkeypatch.setattr(encoding, "frame_columns", None)
    for count in (1, 50):
        assert frame_ids(convert(rows[:count]), vocabulary).tolist() == expected[:count].tolist()
