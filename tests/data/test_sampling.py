"""Samples of tables that are sorted, as lakes are by time."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tabtransformer.data.reading import read_picked
from tabtransformer.data.schema import Piece, Table
from tabtransformer.features.builder import Builder
from tabtransformer.features.encoding import batch_ids, piece_ids, sample_ids
from tabtransformer.settings import VocabularySettings
from tests.support import customers, scan_files, vocabulary_of_shards, write_shards

LAKES = {
    "monthly": [1_000_000] * 36,
    "daily": [100_000] * 365,
    "tiny": [100] * 5000,
    "one file": [20_000_000],
    "hourly": [50_000] * 24 * 512,
    "one large among tiny ones": [50] * 4000 + [3_000_000] + [50] * 4000,
    "a billion": [1_000_000] * 1000,
}


def sampled_rows(sizes, rows, seed):
    """Return the sample's row numbers in a table of 20 columns, with no file read."""
    groups = [Piece(None, index, 0, size) for index, size in enumerate(sizes)]
    table, starts = (
        Table("", [], groups, dict.fromkeys(range(20)), sum(sizes)),
        np.cumsum([0, *sizes]),
    )
    return np.concatenate(
        [
            starts[p.row_group] + (np.arange(p.start, p.stop) if p.picked is None else p.picked)
            for p in table.sample(rows, seed)
        ]
    )


@pytest.mark.parametrize("lake", LAKES)
def test_a_sample_is_spread_over_the_table_and_within_its_row_groups(lake):
    sizes = np.array(LAKES[lake])
    rows = sampled_rows(sizes, 50_000, 0)
    assert 49_000 <= len(set(rows)) == len(rows) <= 50_000
    assert np.abs(np.sort(rows) / sizes.sum() - np.linspace(0, 1, len(rows))).max() < 0.04
    group = sizes.cumsum().searchsorted(rows, "right")
    within = (rows - (sizes.cumsum() - sizes)[group]) / sizes[group]
    assert np.abs(np.sort(within) - np.linspace(0, 1, len(rows))).max() < 0.03
    if lake in ("monthly", "daily"):
        assert len(set(group)) == len(sizes)
    if lake == "hourly":
        assert len(set(group % 24)) == 24
    if lake == "a billion":
        assert len(set(group)) <= 50


def test_picked_rows_are_read_and_encoded_as_they_are_in_the_whole(tmp_path):
    rows = customers(900)
    shards = [rows[:300], rows[300:600].with_columns(pl.col("plan").cast(pl.Categorical))]
    write_shards(tmp_path, [*shards, rows[600:700].drop("spend")], row_group_size=120)
    views = rows[700:].to_arrow()
    views = views.set_column(0, "plan", views["plan"].cast(pa.string_view()))
    pq.write_table(views, tmp_path / "part-003.parquet")
    table, vocabulary = scan_files([str(tmp_path)]), vocabulary_of_shards(tmp_path)
    expected, pieces = [], []
    for group in table.row_groups:
        (batch,) = read_picked(group, vocabulary.columns)
        picked = np.array([3, 4, 41, group.rows - 2])
        expected.append(batch_ids(batch, vocabulary)[picked])
        pieces.append(group.only(picked))
        in_batches = (
            batch_ids(b, vocabulary) for b in read_picked(pieces[-1], vocabulary.columns, 7)
        )
        np.testing.assert_array_equal(np.concatenate(list(in_batches)), expected[-1])
    found = np.concatenate(list(piece_ids(pieces, vocabulary)))
    np.testing.assert_array_equal(found, np.concatenate(expected))


def test_a_preview_and_a_sample_of_ids_have_every_day_of_a_sorted_file(tmp_path):
    days = pl.select(day=pl.format("day {}", pl.int_range(500_000) // 10_000))
    table = scan_files([write_shards(tmp_path, [days], row_group_size=500_000)])
    vocabulary = Builder.for_table(table, VocabularySettings()).preview(table)
    assert len(vocabulary.features[0].values) == 50
    ids = sample_ids(table, vocabulary, 5000, seed=1)
    assert (len(ids), len(np.unique(ids[:1000]))) == (5000, 50)
    assert (ids == sample_ids(table, vocabulary, 5000, seed=1)).all()
    assert (ids != sample_ids(table, vocabulary, 5000, seed=2)).mean() > 0.9


def test_a_column_that_only_varies_late_in_a_file_counts_as_a_feature(tmp_path):
    row = pl.int_range(500_000)
    rows = pl.select(plan=row % 3, late=row > 450_000, constant=1, id=pl.format("c{}", row))
    table = scan_files([write_shards(tmp_path, [rows], row_group_size=500_000)])
    builder = Builder.for_table(table, VocabularySettings())
    assert builder.features_lacking_in(["PLAN"], table) == ["late"]
    assert builder.features_lacking_in(rows.columns, table) == []
