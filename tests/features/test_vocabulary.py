import json
import tempfile
from functools import reduce
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN
from tabtransformer.errors import UserError
from tabtransformer.features.builder import Builder, Summary
from tabtransformer.features.drift import Unseen
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.kinds import numeric
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.settings import VocabularySettings
from tests.support import customers, scan_files, vocabulary_of, vocabulary_of_shards, write_shards

SCHEMA = {"text": pl.String, "code": pl.Int64, "number": pl.Float64}
ROWS = st.lists(
    st.tuples(
        st.none() | st.text("ab é", max_size=2),
        st.none() | st.integers(-3, 12),
        st.none() | st.floats() | st.floats(-3, 3),
    ),
    min_size=8,
    max_size=60,
)
TIGHT = VocabularySettings(min_count=2, max_categories=3, max_distinct=6)


def sharded_vocabulary(rows, random):
    """Shuffle the rows, cut them into shards, and merge the shards' summaries in any grouping."""
    rows = random.sample(rows, len(rows))
    cuts = sorted(random.choices(range(len(rows)), k=random.randint(0, 5)))
    shards = [rows[a:b] for a, b in zip([0, *cuts], [*cuts, len(rows)], strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        frames = [pl.DataFrame(shard, SCHEMA, orient="row") for shard in shards]
        table = scan_files(
            [write_shards(Path(folder), frames, row_group_size=random.randint(5, 60))]
        )
        builder = Builder.for_table(table, TIGHT, numeric=["number"])
        start = builder.screen(table) if random.random() < 0.5 else None
        parts = [builder.summarise([piece], start) for piece in table.row_groups]
    while len(parts) > 1:
        random.shuffle(parts)
        parts.append(parts.pop().merge(parts.pop()))
    return builder.build(parts[0])


@given(ROWS, st.randoms(use_true_random=True))
def test_the_vocabulary_is_the_same_under_any_sharding(rows, random):
    with (  # small tables then need a coarser grid too, and are only partly screened
        mock.patch.object(numeric, "GRID_CELLS", 12),
        mock.patch("tabtransformer.features.builder.SCREENED_ROWS", random.randint(1, 30)),
    ):
        first, second = (sharded_vocabulary(rows, random).to_json() for _ in range(2))
    assert first == second


@given(ROWS, st.randoms(use_true_random=True))
def test_the_stored_counts_are_those_of_the_encoded_rows(rows, random):
    vocabulary = Vocabulary.from_json(sharded_vocabulary(rows, random).to_json(), "test")
    ids = frame_ids(pl.DataFrame(rows, SCHEMA, orient="row"), vocabulary)
    for column, feature in zip(ids.T, vocabulary.features, strict=True):
        counts = feature.id_counts.tolist()
        assert np.bincount(column, minlength=len(counts)).tolist() == counts


@pytest.mark.parametrize("offset", [0, -40.7, 1.7e9])
def test_quantiles_of_many_numbers_merge_exactly_and_stay_even(tmp_path, offset):
    values = offset + np.random.RandomState(0).lognormal(size=100_000)
    frame = pl.DataFrame({"x": values})
    whole = vocabulary_of(frame)
    assert vocabulary_of_shards(write_shards(tmp_path, frame.sort("x").iter_slices(7000))) == whole
    levels = frame_ids(frame, whole)[:, 0] - FIRST_VALUE
    assert np.bincount(levels).tolist() == whole.features[0].counts
    ranks = values.argsort().argsort() / len(values)
    counts = np.array(whole.features[0].counts)
    assert len(counts) <= numeric.LEVELS
    assert np.abs(counts.cumsum()[levels] / len(values) - ranks).max() < 0.005


def test_minimum_count_and_size_cap(tmp_path):
    values = [*"ccccbbbaaadde", None]
    write_shards(tmp_path, [pl.DataFrame({"c": values})])
    for settings, kept, rare in (
        (VocabularySettings(min_count=2), "cabd", 1),
        (VocabularySettings(min_count=1, max_categories=2), "ca", 6),
    ):
        vocabulary = vocabulary_of_shards(tmp_path, settings)
        feature = vocabulary.features[0]
        assert (feature.values, feature.rare, feature.missing) == (list(kept), rare, 1)
        cells = pl.Series(["c", "e", "new", None])
        ids = frame_ids({"c": cells}, vocabulary)
        assert ids[:, 0].tolist() == [FIRST_VALUE, UNSEEN, UNSEEN, MISSING]
        unseen = Unseen()
        unseen.note(vocabulary, {"c": cells}, ids)
        assert (unseen.counts, unseen.examples) == ({"c": 2}, {"c": "e"})


def test_roles_are_inferred(tmp_path):
    frame = customers(500).with_columns(
        key=pl.format("k{}", pl.int_range(500)),
        row=pl.int_range(500),
        one=1,
        empty=None,
        flag=pl.when("autopay").then(1),
        tags=pl.concat_list(pl.struct("plan")),
    )
    vocabulary = vocabulary_of_shards(write_shards(tmp_path, [frame]), label="churned")
    assert {f.name: f.role for f in vocabulary.features} == {
        **dict.fromkeys(["autopay", "flag", "plan", "region"], "categorical"),
        **dict.fromkeys(["spend", "tenure"], "numeric"),
    }
    assert vocabulary.left_out == {
        "churned": "the label",
        "empty": "always empty",
        "key": "values hardly repeat: an id or free text",
        "one": "constant",
        "row": "whole numbers that count the rows: an id",
        "tags": "nested or binary values",
    }
    with pytest.raises(UserError, match="'tags' holds nested"):
        vocabulary_of_shards(tmp_path, categorical=["tags"])


def test_an_id_stops_costing_memory_at_the_limit(tmp_path):
    frame = pl.DataFrame({"key": [f"k{i}" for i in range(900)], "a": ["x", "y"] * 450})
    table = scan_files([write_shards(tmp_path, frame.iter_slices(60))])
    settings = VocabularySettings(max_distinct=100)
    builder = Builder.for_table(table, settings)
    merged = reduce(Summary.merge, [builder.summarise([p]) for p in table.row_groups])
    assert merged.counters["key"].categories.counts is None
    assert "more than 100 distinct" in builder.build(merged).left_out["key"]
    with pytest.raises(UserError, match=r"raise vocabulary\.max_distinct"):
        vocabulary_of_shards(tmp_path, settings, categorical=["key"])


def test_a_newer_format_is_refused():
    document = json.loads(vocabulary_of(customers(100)).to_json())
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        Vocabulary.from_json(json.dumps(document | {"format_version": 99}), "v.json")


@pytest.mark.parametrize("built_as", [pl.Boolean, pl.Int8])
@pytest.mark.parametrize("scored_as", [pl.Boolean, pl.Int8, pl.Float64])
def test_a_flag_is_the_same_as_booleans_or_as_0_and_1(built_as, scored_as):
    rows = pl.DataFrame({"flag": [True, True, False, None] * 20})
    ids = frame_ids(rows[:4].cast(scored_as), vocabulary_of(rows.cast(built_as)))
    assert ids.ravel().tolist() == [FIRST_VALUE, FIRST_VALUE, FIRST_VALUE + 1, MISSING]
