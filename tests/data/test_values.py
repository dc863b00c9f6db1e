from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabtransformer.data.values import LARGEST, as_numbers, as_series, as_text
from tabtransformer.errors import UserError


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([3, None], ["3", None]),
        ([3.0, np.nan, -0.0, 2.5], ["3", None, "0", "2.5"]),
        (["3", " 3 ", "3.0", "003", "1.10", " "], ["3", "3", "3", "003", "1.10", None]),
        (["Ko\u0308ln", "K\xf6ln", "\xa0New\xa0York"], ["K\xf6ln", "K\xf6ln", "New York"]),
        (pl.Series([0.1], dtype=pl.Float32), ["0.1"]),
        ([Decimal("3.00"), Decimal("2.50")], ["3", "2.5"]),
        ([True, None], ["true", None]),
        (["True", "FALSE"], ["true", "false"]),
        (pd.Series([3, "3", 3.0, None, pd.NA, np.nan, True]), [*"333", None, None, None, "true"]),
        (pd.Series([3, None], dtype="category"), ["3", None]),
        (pd.Series([None, None]), [None, None]),
    ],
)
def test_a_category_has_one_spelling(values, expected):
    assert as_text(as_series(values), "c").to_list() == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([" 1.5", "", None, "1e3"], [1.5, np.nan, np.nan, 1000]),
        ([np.inf, -np.inf, 1e30], [LARGEST, -LARGEST, 1e30]),
        ([Decimal("1.25")], [1.25]),
        ([date(1970, 1, 2)], [86_400]),
        ([datetime(1970, 1, 2, tzinfo=UTC)], [86_400]),
        (["1970-01-02", "1970-01-02T01:00:00+01:00", "7"], [86_400, 86_400, 7]),
        ([timedelta(minutes=2)], [120]),
        ([time(0, 2)], [120]),
    ],
)
def test_numbers(values, expected):
    np.testing.assert_array_equal(as_numbers(as_series(values), "n"), expected)


def test_text_among_numbers_is_named():
    with pytest.raises(UserError, match="'price' holds '1,5'"):
        as_numbers(as_series(["2", "1,5"]), "price")


@given(
    st.lists(st.datetimes(), min_size=1, max_size=3),
    st.sampled_from(["hours", "minutes", "seconds", "milliseconds", "microseconds"]),
    st.lists(st.sampled_from(["", "Z", "+01", "-0330", "+05:45"]), min_size=3, max_size=3),
    st.sampled_from("T "),
)
def test_iso_times_are_pythons_to_the_bit(moments, precision, zones, between):
    texts = [m.isoformat(between, precision) + z for m, z in zip(moments, zones, strict=False)]
    parsed = map(datetime.fromisoformat, texts)
    expected = [moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() for moment in parsed]
    assert as_numbers(pl.Series(texts), "at").tolist() == expected


@pytest.mark.parametrize("text", ["0000-01-01", "2025-02-30", "2025-01-01T25:00", "2025-1-5"])
def test_what_is_no_time_is_named(text):
    with pytest.raises(UserError, match=f"holds '{text}'"):
        as_numbers(pl.Series(["2025-01-01", text]), "at")
