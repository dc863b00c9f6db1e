"""The order of pretraining, as arithmetic: no file is read, and nothing is trained."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from tabtransformer.backbone.distributed import share_of
from tabtransformer.backbone.row_order import RowOrder
from tabtransformer.settings import PretrainSettings


def places_met(order, start=0, share=None):
    """Return (steps, rows) places."""
    windows = order.windows(start, share or slice(0, order.settings.batch_size))
    return np.concatenate(
        [
            np.concatenate([np.arange(run.start, run.stop) for run in places])[batches]
            for places, batches in windows
        ]
    )


def rows_by_place(order):
    rows = np.empty(order.used_rows, int)
    for start in range(0, order.table_rows, 1 << 16):
        own = np.arange(start, min(start + (1 << 16), order.table_rows))
        places = order.places_of(own)
        rows[places[places < len(rows)]] = own[places < len(rows)]
    return rows


def batches_of(order):
    """Return the (steps, rows) numbers of the table's rows."""
    return rows_by_place(order)[places_met(order)]


ORDERS = st.builds(
    RowOrder,
    st.integers(2, 700),
    st.integers(0, 2**32 - 1),
    st.builds(
        PretrainSettings,
        steps=st.integers(1, 40),
        batch_size=st.integers(3, 50),
        shuffle_rows=st.integers(1, 900),
    ),
)


@given(ORDERS)
def test_a_run_meets_its_rows_equally_often_and_no_held_out_one(order):
    places = order.places_of(np.arange(order.table_rows))
    assert sorted(places) == list(range(order.table_rows))
    met = np.bincount(places_met(order).ravel())
    assert 0 < len(order.held_out) < len(met) == order.used_rows
    assert not met[order.held_out].any()
    trained = met[len(order.held_out) :]
    assert 1 <= trained.min() >= trained.max() - 1


@given(ORDERS, st.integers(1, 3), st.data())
def test_any_workers_from_any_step_get_the_same_batches(order, workers, data):
    start = data.draw(st.integers(0, order.settings.steps - 1))
    shares = (share_of(order.settings.batch_size, rank, workers) for rank in range(workers))
    parts = [places_met(order, start, slice(share.start, share.stop)) for share in shares]
    np.testing.assert_array_equal(np.hstack(parts), places_met(order)[start:])


@pytest.mark.parametrize(
    ("table_rows", "periods", "steps", "batch_size"),
    [
        pytest.param(36_000_000, 36, 3000, 192, id="a short run on months of a million rows"),
        pytest.param(3_650_000, 365, 3000, 192, id="a short run on days"),
        pytest.param(1_000_000, 5000, 488, 2048, id="a whole pass over tiny shards"),
        pytest.param(60_000, 60, 1000, 192, id="three passes"),
    ],
)
def test_any_part_of_a_run_is_a_fair_sample_of_a_sorted_table(
    table_rows, periods, steps, batch_size
):
    order = RowOrder(table_rows, 0, PretrainSettings(steps=steps, batch_size=batch_size))
    rows = rows_by_place(order)
    batches, length = rows[places_met(order)], -(-10 * periods // batch_size)
    starts = [*range(0, steps - length, length), steps - length]
    samples = [batches[start : start + length] for start in starts]
    for part in (lambda row: row * periods // table_rows, lambda row: row % periods):
        chances = [
            chisquare(np.bincount(part(each).ravel(), minlength=periods)).pvalue for each in samples
        ]
        assert min(chances) > 0.001 / len(chances)
    held_out = rows[order.held_out] * 36 // table_rows
    assert chisquare(np.bincount(held_out, minlength=36)).pvalue > 0.001


@pytest.mark.parametrize("length", [7000, 36_000_000, 10**11])
def test_neighbours_get_independent_places(length):
    rows = (np.arange(700) + length // 10 * np.arange(10)[:, None]).ravel()
    orders = [RowOrder(length, seed, PretrainSettings()) for seed in range(9)]
    tenths = np.concatenate([order.places_of(rows) for order in orders]) * 10 // length
    assert chisquare(np.bincount(10 * tenths[::2] + tenths[1::2], minlength=100)).pvalue > 0.001


def test_each_pass_and_each_seed_has_other_batches():
    settings = PretrainSettings(steps=100, batch_size=38)  # two passes of 50 steps
    first, second = np.split(batches_of(RowOrder(2000, 0, settings)), 2)
    assert sorted(first.ravel()) == sorted(second.ravel())
    for others in (second, batches_of(RowOrder(2000, 1, settings))):
        assert max(len(set(one) & set(other)) for one in first for other in others) < 9


@given(ORDERS)
def test_every_seed_holds_out_the_same_rows(order):
    held_out = rows_by_place(order)[order.held_out]
    np.testing.assert_array_equal(order.held_out_numbers(), held_out)
    np.testing.assert_array_equal(rows_by_place(replace(order, seed=0))[order.held_out], held_out)
