import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tabtransformer.labels.splits import draw_order, for_early_stopping
from tabtransformer.labels.target import Examples

COUNTS = st.lists(st.integers(2, 400), min_size=2, max_size=5)


@given(COUNTS, st.integers(0, 99))
def test_every_prefix_is_stratified_and_holds_each_class(counts, seed):
    classes = np.repeat(np.arange(len(counts)), counts)
    order = draw_order(classes, seed)
    assert sorted(order) == list(range(len(classes)))
    for budget in range(2 * len(counts), len(classes), 11):
        drawn = np.bincount(classes[order[:budget]], minlength=len(counts))
        assert drawn.min() >= 2
        fair = budget * np.array(counts) / len(classes)
        slack = 2 * len(counts) if fair.min() < 2 else 2
        assert np.abs(drawn - fair).max() <= slack


def test_the_seed_decides_the_draw():
    classes = (np.arange(5000) % 100 == 0).astype(int)
    first = draw_order(classes, 0)[:50]
    assert classes[first].sum() == 2
    assert (first == draw_order(classes, 0)[:50]).all()
    assert len(set(first) & set(draw_order(classes, 1)[:50])) < 5


@given(COUNTS)
def test_validation_comes_out_of_the_budget_and_both_parts_hold_each_class(counts):
    classes = np.repeat(np.arange(len(counts)), counts)
    rows = Examples(np.arange(len(classes)), classes)
    kept, held = (part.ids for part in for_early_stopping(rows, None, seed=0))
    assert sorted([*kept, *held]) == list(range(len(classes)))
    assert set(classes[kept]) == set(classes[held]) == set(classes)
