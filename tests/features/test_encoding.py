"""Every way to ask for ids gives the same ones, and decoding them gives cells that have them."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN
from tabtransformer.features import encoding
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.vocabulary import Vocabulary
from tests.support import customers, remarks, scan_files, vocabulary_of, write_shards

COLUMNS = {
    "words": lambda r, n: r.choice(["a", "B", "b ", "é", "003", "3.0", "True"], n),
    "flags": lambda r, n: r.rand(n) < 0.3,
    "codes": lambda r, n: r.randint(-2, 6, n),
    "counts": lambda r, n: r.poisson(30, n),
    "amounts": lambda r, n: r.lognormal(0, 3, n) * r.choice([-1, 0, 1], n),
    "two numbers": lambda r, n: r.choice(r.randn(2) * 10.0 ** r.randint(-20, 20), n),
    "neighbouring floats": lambda r, n: 1 + r.randint(5, size=n) * np.finfo(float).eps,
    "extremes": lambda r, n: r.choice([-np.inf, -1e200, -1e-200, 0.5, 1e200, np.inf], n),
    "dates": lambda r, n: r.randint(-30_000, 30_000, n).astype("M8[D]"),
    "times": lambda r, n: (1.7e15 + r.randint(10 ** r.randint(1, 14), size=n)).astype("M8[us]"),
    "durations": lambda r, n: r.randint(-5, 10 ** r.randint(1, 12), n).astype("m8[us]"),
}


def test_frames_pieces_samples_and_batches_give_the_same_ids(tmp_path):
    rows = customers(500)
    table = scan_files([write_shards(tmp_path, rows.iter_slices(170), row_group_size=60)])
    vocabulary = vocabulary_of(rows.drop("churned"))
    expected = frame_ids(rows, vocabulary).tolist()
    pieces = table.row_groups
    assert np.concatenate(list(encoding.piece_ids(pieces, vocabulary))).tolist() == expected
    assert sorted(encoding.sample_ids(table, vocabulary, 500, seed=0).tolist()) == sorted(expected)
    batches = [b for p in pieces for b in encoding.read_batches(p, vocabulary, 25, ["churned"])]
    assert np.concatenate([encoding.batch_ids(b, vocabulary) for b in batches]).tolist() == expected
    assert [cell for b in batches for cell in b["churned"].to_pylist()] == rows["churned"].to_list()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", COLUMNS)
def test_a_decoded_id_is_encoded_as_itself(kind, seed):
    random = np.random.RandomState(seed)
    cells = pl.Series(COLUMNS[kind](random, random.choice([60, 900, 20_000]))).scatter(0, None)
    vocabulary = Vocabulary.from_json(vocabulary_of(pl.DataFrame({"x": cells})).to_json(), "it")
    feature = vocabulary.features[0]
    ids = np.arange(len(feature.id_counts))
    decoded = feature.decode(ids)
    assert decoded.is_null().to_list() == (ids < FIRST_VALUE).tolist()
    again = frame_ids({"x": decoded}, vocabulary)[:, 0]
    assert again.tolist() == np.where(ids == UNSEEN, MISSING, ids).tolist()


@pytest.mark.parametrize(
    "cells",
    [
        ["basic", "pro", "team"],
        [0.5, 1.5, 2.5],
        [timedelta(hours=hours) for hours in (1, 2, 3)],
        [datetime(2026, 1, day, tzinfo=UTC) for day in (1, 2, 3)],
    ],
)
def test_evenly_spread_cells_are_decoded_as_they_were(cells):
    vocabulary = vocabulary_of(pl.DataFrame({"x": cells * 20}))
    ids = frame_ids({"x": cells}, vocabulary)[:, 0]
    assert vocabulary.features[0].decode(ids).to_list() == cells


def without_typical_values(vocabulary):
    features = [replace(each, typical=None) for each in vocabulary.features]
    return Vocabulary.from_json(replace(vocabulary, features=features).to_json(), "older")


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize("rows", [40, 900, 5000, 60_000])
@pytest.mark.parametrize("kind", ["whole", "cents", "days"])
def test_decoded_cells_have_the_columns_precision_and_its_spike(kind, rows, is_stored):
    random = np.random.RandomState(rows)
    whole = np.exp(random.normal(9, 1, rows)).round() * (random.rand(rows) < 0.7)
    cells = pl.Series(whole / 100 if kind == "cents" else whole)
    cells = cells.cast(pl.Int32).cast(pl.Date) if kind == "days" else cells
    vocabulary = vocabulary_of(pl.DataFrame({"x": cells}))
    if not is_stored:
        digest, vocabulary = vocabulary.digest, without_typical_values(vocabulary)
        assert vocabulary.digest == digest
    feature = vocabulary.features[0]
    values, ids = feature.typical_values, np.arange(FIRST_VALUE, len(feature.id_counts))
    assert values[0] == 0
    steps = {"whole": values.round(), "cents": values.round(2), "days": values // 86400 * 86400}
    assert (values == steps[kind]).all()
    assert (frame_ids({"x": feature.decode(ids)}, vocabulary)[:, 0] == ids).all()


@pytest.mark.parametrize(
    "cells", [[0, 114, 401.5], [0.5, 1.5, 2.5], [9.98, 9.99, 10.0, 19.99, 250]]
)
def test_a_vocabulary_with_only_cuts_gives_the_values_between_them(cells):
    vocabulary = vocabulary_of(pl.DataFrame({"x": cells * 20}, strict=False))
    for each in (vocabulary, without_typical_values(vocabulary)):
        assert each.features[0].typical_values.tolist() == cells


def test_an_id_that_stands_for_no_one_cell_is_decoded_as_null():
    rows = remarks(300).select(
        "remark",
        "plan",
        day=pl.date(2026, 1, 1) + pl.duration(days=pl.int_range(300)),
        single=pl.when("angry").then(0.5),
    )
    vocabulary = vocabulary_of(rows).without(["plan"]).shipped()
    each = zip(vocabulary.features, frame_ids(rows, vocabulary).T, strict=True)
    nulls = {feature.name: feature.decode(ids).null_count() for feature, ids in each}
    assert nulls == dict.fromkeys(vocabulary.names, len(rows)) | {
        "day": 0,
        "single": rows["single"].null_count(),
    }
