import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tabtransformer.labels.splits import SplitBy


@given(st.integers(0, 2**32 - 1), st.integers(1, 40), st.booleans(), st.booleans(), st.booleans())
def test_no_group_is_on_both_sides_and_test_rows_are_later(seed, most, group, time, regression):
    random = np.random.RandomState(seed)
    labels = random.rand(200) if regression else random.randint(3, size=200)
    groups = random.randint(most, size=200).astype(str).astype(object)
    times = np.where(random.rand(200) < 0.1, np.nan, random.randint(most, size=200))
    folds = SplitBy(groups if group else None, times if time else None).folds(labels, seed)
    assert folds or most < 5
    for train, test in folds:
        assert not set(train) & set(test)
        assert not group or not set(groups[train]) & set(groups[test])
        assert not time or np.nanmax(times[train]) < times[test].min()
    tested = [row for _, test in folds for row in test]
    assert len(tested) == len(set(tested))
