"""The column kind `text`: what is taken for it, how it is counted, and what it encodes."""

import hashlib
import uuid
from functools import reduce
from unittest import mock

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabtransformer.features import terms
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.terms import TextSample
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads.gp.basis import trends_of
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import encoding_tables
from tabtransformer.settings import ModelSettings, VocabularySettings
from tests.support import remarks, vocabulary_of, vocabulary_of_shards, write_shards

ROWS = remarks(600)
JOBS = [
    f"{rank} {field} {job}"
    for rank in ("senior", "junior", "lead", "deputy", "acting")
    for field in ("tax", "road", "water", "school", "fire", "park", "court", "health")
    for job in ("clerk", "engineer", "inspector", "driver", "analyst", "nurse", "guard", "cook")
]


@pytest.fixture(scope="module")
def vocabulary():
    return vocabulary_of(ROWS.select("remark", "plan"))


def test_words_are_text_and_ids_are_not():
    random = np.random.RandomState(0)
    rows = pl.DataFrame(
        {
            "remark": ROWS["remark"],
            "job": random.choice(JOBS[::5], 600),
            "few": random.choice(JOBS[:8], 600),
            "uuid": [str(uuid.UUID(bytes=random.bytes(16))) for _ in range(600)],
            "hash": [hashlib.sha1(bytes(n)).hexdigest() for n in range(600)],
            "order": [f"order no {n * 7919}" for n in range(600)],
            "mail": [f"{JOBS[n % 320].replace(' ', '.')}{n}@example.com" for n in range(600)],
        }
    )
    found = vocabulary_of(rows)
    assert found.roles == {"few": "categorical", "job": "text", "remark": "text"}
    assert found.left_out.keys() == {"uuid", "hash", "order", "mail"}
    assert "job" in found.names, "repeated names keep their categories"
    assert "remark" not in found.names
    assert sum(spec.is_token for spec in found.specs(ModelSettings())) == 1 + 4 + 3


@given(st.lists(st.text("ab ", min_size=1, max_size=6), max_size=40), st.randoms())
def test_the_sample_is_the_same_in_any_order_and_grouping(texts, random):
    def of(part):
        counts = pl.Series("value", part, pl.String).value_counts()
        return TextSample.of(counts.cast({"count": pl.Int64}))

    with mock.patch.multiple(terms, MOST_TEXTS=8, MOST_CHARACTERS=25):
        whole = of(texts)
        random.shuffle(texts)
        size = random.randint(1, 9)
        parts = [of(texts[start : start + size]) for start in range(0, len(texts), size)]
        assert reduce(TextSample.merge, parts, TextSample()).kept.equals(whole.kept)
    assert all(texts.count(text) == count for text, count, _ in whole.kept.rows())


def test_the_vocabulary_depends_on_the_rows_alone(tmp_path, vocabulary):
    rows = ROWS.select("remark", "plan").sample(fraction=1, shuffle=True, seed=1)
    sharded = vocabulary_of_shards(write_shards(tmp_path, rows.iter_slices(170)))
    assert sharded.digest == vocabulary.digest
    assert Vocabulary.from_json(sharded.to_json(), "it").digest == vocabulary.digest


def test_text_stays_text_beyond_the_limit_of_distinct_values(tmp_path):
    source = write_shards(tmp_path, ROWS.select("remark").iter_slices(200))
    found = vocabulary_of_shards(source, VocabularySettings(max_distinct=50))
    assert found.roles == {"remark": "text"}


def distance(vocabulary, column, first, second):
    ids = frame_ids({column: [first, second]}, vocabulary)
    trends = [trends_of(feature)[0] for feature in vocabulary.features]
    return np.linalg.norm([trend[a] - trend[b] for trend, a, b in zip(trends, *ids, strict=True)])


def test_a_misspelt_word_lies_near_the_right_one():
    found = vocabulary_of(pl.DataFrame({"job": JOBS}))
    near, far = (
        distance(found, "job", "senior water enginer", f"senior water {job}")
        for job in ("engineer", "inspector")
    )
    assert near < far - 0.5


def test_a_script_with_no_spaces_is_cut_into_words():
    random = np.random.RandomState(0)
    good, bad = (
        ["质量很好", "非常满意", "物流很快", "值得推荐"],
        ["包装破损", "太失望了", "不会再买", "客服态度差"],
    )
    texts = ["".join(random.choice(side, 4)) for side in [good, bad] * 100]
    found = vocabulary_of(pl.DataFrame({"评论": texts}))
    assert found.roles == {"评论": "text"}
    happy, other, upset = frame_ids({"评论": ["非常满意了", "质量很好", "太失望"]}, found)[:, 0]
    assert abs(happy - other) < abs(happy - upset) / 2


@given(
    st.lists(
        st.none() | st.sampled_from(ROWS["remark"].to_list()) | st.text(max_size=30), min_size=1
    )
)
def test_a_text_is_encoded_alike_alone_among_others_as_hashes_and_by_the_export(vocabulary, texts):
    texts = [text and text.translate(dict.fromkeys(range(0x1C, 0x20))) for text in texts]
    rows = pl.DataFrame({"remark": texts, "plan": "pro"}, schema_overrides={"remark": pl.String})
    ids = frame_ids(rows, vocabulary)
    assert (frame_ids(rows[-1], vocabulary) == ids[-1]).all()
    assert (frame_ids(rows, vocabulary.shipped()) == ids).all()
    for given_as in (rows.to_dicts(), rows.to_arrow()):
        assert (standalone.encode(given_as, encoding_tables(vocabulary)) == ids).all()


@pytest.mark.parametrize(
    "cells", [[None, None], ["same", "same"], ["a", "b"], ["--", "++"], [1, 2]]
)
def test_listed_text_with_next_to_no_words_breaks_nothing(tmp_path, cells):
    rows = pl.DataFrame({"note": cells * 10, "x": np.arange(20) / 3})
    found = vocabulary_of_shards(write_shards(tmp_path, [rows]), text=["note"])
    assert frame_ids(rows, found).shape == (20, len(found.features))
