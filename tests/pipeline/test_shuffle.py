"""The shuffled rows in a work directory. tests/on_ray has Ray Data write them."""

import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tabtransformer.errors import UserError
from tabtransformer.features import encoding
from tabtransformer.features.encoding import frame_ids
from tabtransformer.pipeline.pretrain import shuffle as shuffling
from tabtransformer.pipeline.pretrain.shuffle import Shuffle
from tabtransformer.settings import PretrainSettings, VocabularySettings
from tests.backbone.test_row_order import batches_of, rows_by_place
from tests.support import customers, scan_files, vocabulary_of_shards, write_shards


def shuffle_of(shards, workdir, settings, block_rows, vocabulary=None):
    table, vocabulary = scan_files([str(shards)]), vocabulary or vocabulary_of_shards(shards)
    shuffle = Shuffle.of(str(workdir), str(settings), table, vocabulary, 3, settings)
    return replace(shuffle, rows=replace(shuffle.rows, block_rows=block_rows))


def files_of(shuffle):
    return {path: path.stat().st_mtime_ns for path in Path(shuffle.rows.uri).parent.rglob("*")}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    return write_shards(folder, customers(3000).iter_slices(700), row_group_size=300)


@settings(max_examples=15)
@given(
    st.lists(st.integers(2, 300), min_size=1, max_size=5),
    st.integers(1, 30),
    st.integers(1, 400),
    st.sampled_from([40, 256, 100_000]),
    st.data(),
)
def test_a_worker_gets_the_rows_that_the_order_names(sizes, steps, shuffle_rows, block_rows, data):
    rows, settings = customers(50 + sum(sizes)), PretrainSettings(steps=steps, batch_size=21)
    start = data.draw(st.integers(0, steps - 1))
    share = data.draw(st.sampled_from([slice(0, 21), slice(0, 10), slice(14, 21)]))
    edges = np.cumsum([0, 50, *sizes])
    with tempfile.TemporaryDirectory() as folder:
        shards = Path(folder, "shards")
        write_shards(shards, map(rows.slice, edges, np.diff(edges)), row_group_size=256)
        shuffle = shuffle_of(
            shards, folder, replace(settings, shuffle_rows=shuffle_rows), block_rows
        )
        from_the_table = shuffle.held_out()
        shuffle.write(map)
        batches = np.concatenate(list(shuffle.rows.batches(start, share)))
        held_out = shuffle.held_out()
    ids, order = frame_ids(rows, shuffle.vocabulary), shuffle.rows.order
    np.testing.assert_array_equal(batches, ids[batches_of(order)[start:, share]], strict=True)
    np.testing.assert_array_equal(held_out, ids[rows_by_place(order)[order.held_out]], strict=True)
    np.testing.assert_array_equal(held_out, from_the_table, strict=True)


def test_a_row_group_of_many_blocks_and_ids_beyond_two_bytes(tmp_path):
    rows = pl.select(name=pl.format("n{}", pl.int_range(140_000) // 2))
    shards = write_shards(tmp_path / "shards", [rows], row_group_size=140_000)
    limits = VocabularySettings(min_count=1, max_categories=70_000, max_distinct=200_000)
    vocabulary = vocabulary_of_shards(shards, limits, categorical=["name"])
    settings = PretrainSettings(steps=100, batch_size=1000)
    shuffle = shuffle_of(shards, tmp_path, settings, 30_000, vocabulary)
    shuffle.write(map)
    batches = np.concatenate(list(shuffle.rows.batches(0, slice(0, 1000))))
    assert batches.max() > 1 << 16
    expected = frame_ids(rows, vocabulary)[batches_of(shuffle.rows.order)]
    np.testing.assert_array_equal(batches, expected)


def test_a_short_run_encodes_its_own_rows_and_a_worker_reads_its_share(
    shards, tmp_path, monkeypatch
):
    shuffle = shuffle_of(shards, tmp_path, PretrainSettings(steps=20, batch_size=40), 300)
    encode, read_into, encoded, read = encoding.batch_ids, shuffling.read_into, [], []
    monkeypatch.setattr(encoding, "batch_ids", lambda *a: encoded.append(encode(*a)) or encoded[-1])
    shuffle.write(map)
    assert sum(map(len, encoded)) == 20 * 40 + 150
    monkeypatch.setattr(shuffling, "read_into", lambda *a: read.append(a[0]) or read_into(*a))
    list(shuffle.rows.batches(0, slice(10, 20)))
    assert sum(map(len, read)) == 20 * 10


def test_rows_are_kept_for_a_resume_and_written_again_if_damaged_or_another_runs(shards, tmp_path):
    shuffle = shuffle_of(shards, tmp_path, PretrainSettings(steps=20, batch_size=40), 300)
    shuffle.write(map)
    written, block = files_of(shuffle), Path(shuffle.rows.path(1))
    assert len(written) == 1 + 4
    shuffle.write(map)
    assert files_of(shuffle) == written
    content = block.read_bytes()
    block.write_bytes(content[:-1])
    with pytest.raises(OSError, match="cut short"):
        list(shuffle.rows.batches(0, slice(0, 40)))
    shuffle.write(map)
    assert block.read_bytes() == content
    shuffle_of(shards, tmp_path, PretrainSettings(steps=2), 300).write(map)
    assert not files_of(shuffle).keys() & written.keys()


def test_a_disk_that_is_too_small_is_refused_before_any_reading(shards, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=9000))
    with pytest.raises(UserError, match=r"Make room, or set workdir"):
        shuffle_of(shards, tmp_path, PretrainSettings(), 300).write(map)
