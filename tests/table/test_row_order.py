import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from tabtransformer.ids import FIRST_VALUE
from tabtransformer.table.files.scan import scan
from tabtransformer.table.row_order import RowOrder
from tests.support import vocabulary_of_shards, write_shards


def numbered(folder, sizes):
    """Write shards whose one column encodes to the row's number."""
    rows = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    write_shards(folder, [pl.DataFrame({"row": part}) for part in rows], row_group_size=90)
    return scan([str(folder)]).row_groups, vocabulary_of_shards(folder, numeric=["row"])


def windows(order, vocabulary, which):
    return [order.read_window(number, vocabulary)[:, 0] - FIRST_VALUE for number in which]


@given(
    st.lists(st.integers(1, 120), min_size=2, max_size=6), st.integers(1, 400), st.integers(0, 9)
)
def test_each_epoch_has_every_row_once_and_any_position_can_be_found(sizes, shuffle_rows, seed):
    with tempfile.TemporaryDirectory() as folder:
        row_groups, vocabulary = numbered(Path(folder), sizes)
        order = RowOrder(row_groups, seed, shuffle_rows)
        held_out = (order.read_held_out(vocabulary)[:, 0] - FIRST_VALUE).tolist()
        parts = windows(order, vocabulary, range(2 * order.windows_per_epoch))
    stream = np.concatenate(parts)
    assert 0 < len(held_out) < sum(sizes)
    for epoch in np.split(stream, 2):
        assert sorted([*epoch, *held_out]) == list(range(sum(sizes)))
    for position in range(0, len(stream), 7):
        window, place = order.locate(position)
        assert parts[window][place] == stream[position]


def test_rows_mix_across_shards_and_anew_each_epoch_but_repeatably(tmp_path):
    row_groups, vocabulary = numbered(tmp_path, [50] * 20)

    def epoch(seed, number):
        order = RowOrder(row_groups, seed, shuffle_rows=400)
        count = order.windows_per_epoch
        return np.concatenate(
            windows(order, vocabulary, range(number * count, (number + 1) * count))
        )

    first = epoch(0, 0)
    assert len(set(first[:64] // 50)) >= 6
    assert set(first[:64] // 50) != set(epoch(0, 1)[:64] // 50)
    assert (first == epoch(0, 0)).all()
    assert (first == epoch(0, 1)).mean() < 0.05
    assert (first == epoch(1, 0)).mean() < 0.05
