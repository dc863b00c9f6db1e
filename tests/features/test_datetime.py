from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.kinds.datetime import as_seconds, part_of
from tests.support import vocabulary_of

MOMENTS = pl.Series([datetime(2025, 1, 1) + timedelta(hours=37 * step) for step in range(300)])


@given(st.datetimes(datetime(1800, 1, 1), datetime(2200, 1, 1), timezones=st.just(UTC)))
def test_the_parts_are_the_calendars(moment):
    seconds = as_seconds(pl.Series([moment]), "at")
    found = tuple(part_of(seconds, part).item() for part in ("month", "day", "weekday", "hour"))
    assert found == (moment.month, moment.day, moment.isoweekday(), moment.hour)


def test_a_databases_infinite_time_has_parts():
    seconds = as_seconds(pl.Series([2**63 - 1, None]).cast(pl.Datetime("us")), "at")
    np.testing.assert_array_equal(part_of(seconds, "day"), [10, np.nan])  # 294247-01-10


def test_a_time_is_the_same_in_any_zone_and_as_iso_text():
    vocabulary = vocabulary_of(pl.DataFrame({"at": MOMENTS}))
    assert vocabulary.names == ["at", "at (day)", "at (hour)", "at (month)", "at (weekday)"]
    assert vocabulary.columns == ["at"]
    zoned = MOMENTS.dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Kolkata")
    expected = frame_ids({"at": MOMENTS}, vocabulary).tolist()
    for form in (zoned, zoned.to_pandas(), [moment.isoformat() for moment in zoned]):
        assert frame_ids({"at": form}, vocabulary).tolist() == expected
    assert frame_ids({"at": [None]}, vocabulary).tolist() == [[0] * 5]
    assert frame_ids({"at": MOMENTS.dt.epoch("ms")}, vocabulary).tolist() == expected
    with pytest.raises(UserError, match="45658 is a number"):
        frame_ids({"at": [45658]}, vocabulary)


def test_a_few_dates_or_durations_are_still_told_apart():
    days = [date(2025, 1, 6), date(2025, 1, 13), None] * 10
    spans = [timedelta(hours=1), timedelta(hours=2), None] * 10
    rows = pl.DataFrame({"day": days, "span": spans})
    vocabulary = vocabulary_of(rows)
    assert vocabulary.names == ["day", "day (day)", "span"]
    assert frame_ids(rows[:3], vocabulary).tolist() == [[2, 2, 2], [3, 3, 3], [0, 0, 0]]
