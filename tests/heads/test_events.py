"""Summaries of events in the vocabulary, and what the default head makes of them."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from tabtransformer.data.arrays import frame_columns
from tabtransformer.data.schema import schema_of
from tabtransformer.features import builder
from tabtransformer.features.builder import Builder
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.finetuning.fit import fine_tune
from tabtransformer.finetuning.in_memory import new_backbone, vocabulary_of
from tabtransformer.labels.target import Examples, Target
from tabtransformer.related import Link, fit_relations, related_columns
from tabtransformer.settings import HeadSettings, VocabularySettings

ROWS = 900
random = np.random.RandomState(0)
OWN, TASTES = random.randn(4, ROWS), random.randn(ROWS, 8)
NOISE = 0.4 * random.randn(ROWS)


@cache
def table():
    """Return relations and columns: four own numbers, and about a hundred summaries."""
    random = np.random.RandomState(1)
    owners = np.repeat(range(10, ROWS), random.poisson(25, ROWS - 10))  # ten rows have no event
    liking = TASTES @ random.randn(8, 80) / 2
    events = {"id": owners, "at": random.rand(len(owners))}
    events["product"] = (liking[owners] + random.gumbel(size=(len(owners), 80))).argmax(axis=1)
    for at in range(14):
        events[f"x{at}"] = random.randn(ROWS)[owners] + random.randn(len(owners))
    rows = pl.DataFrame({"id": range(ROWS), **dict(zip("abcd", OWN, strict=True))})
    tables = {"log": pl.DataFrame(events)}
    relations = fit_relations(rows, {"log": Link.parse("id", "at")}, tables, 1, label=None)
    return relations, frame_columns(rows, [*"abcd"]) | related_columns(rows, relations, tables, 1)


@cache
def prepared(how="related"):
    relations, columns = table()
    if how != "related":
        is_kept = {"own": "abcd".__contains__, "flat": lambda name: not name.endswith("mix")}[how]
        relations, columns = None, {name: columns[name] for name in filter(is_kept, columns)}
    vocabulary = vocabulary_of(columns, "rows", None, relations)
    if how == "flat":  # as quick as with the relations
        features = [replace(each, head_only=at > 30) for at, each in enumerate(vocabulary.features)]
        vocabulary = replace(vocabulary, features=features)
    return new_backbone(vocabulary, None, 0, 0), frame_ids(columns, vocabulary)


def predicted(labels, rows, how="related"):
    backbone, ids = prepared(how)
    target = Target.infer(pl.Series(labels), "y")
    model = fine_tune(backbone, target, Examples(ids[rows], labels[rows]), HeadSettings(), 0)
    return model.predict_encoded(ids[500:])


def auc(score, count, draws, how="related"):
    labels = (score + NOISE > 0).astype(int)
    each = (predicted(labels, slice(at * count, (at + 1) * count), how) for at in range(draws))
    return np.mean([roc_auc_score(labels[500:], own[:, 1]) for own in each])


def test_a_hundred_useless_summaries_cost_little():
    assert len(table()[0].outputs) > 90
    score = OWN[0] + OWN[1] + OWN[2] / 2
    alone, beside, as_columns = (auc(score, 50, 4, how) for how in ("own", "related", "flat"))
    assert beside > max(alone - 0.04, as_columns + 0.01)


def test_an_interaction_is_still_found():
    assert auc(2 * OWN[0] * OWN[1], 200, 1) > 0.8


def test_a_label_that_follows_the_mix_is_learned_from_few_rows():
    assert auc(TASTES.mean(axis=1) * 3, 50, 3) > 0.75


def test_values_and_several_classes_follow_a_summary():
    level = np.nan_to_num(table()[1]["log.x3.mean"].to_numpy(zero_copy_only=False)).astype(float)
    values = predicted(level + NOISE, slice(100))
    assert np.corrcoef(values.ravel(), level[500:])[0, 1] > 0.9
    classes = np.digitize(level, [-0.5, 0.5])
    assert (predicted(classes, slice(100)).argmax(axis=1) == classes[500:]).mean() > 0.75


def test_a_mix_is_one_column_with_few_tokens():
    vocabulary = prepared()[0].vocabulary
    mix = [each for each in vocabulary.features if each.column == "log.product.mix"]
    assert [each.heading for each in mix if each.heading] == ["log.product.mix"]
    assert (len(mix), sum(not each.head_only for each in mix), mix[0].missing) == (32, 3, 10)
    assert vocabulary.own_columns == [*"abcd", "id"]


def test_all_tables_together_have_a_bounded_number_of_tokens(monkeypatch):
    monkeypatch.setattr(builder, "MOST_SUMMARY_TOKENS", 8)
    relations, columns = table()
    tokens = vocabulary_of(columns, "rows", None, relations).for_pretraining().names
    assert len(tokens) == 4 + 8
    assert "log.count" in tokens


def test_the_vocabulary_does_not_depend_on_the_batches():
    relations, columns = table()
    counting = Builder.for_table(
        schema_of(columns, "rows"), VocabularySettings(), None, (), relations
    )
    parts = (slice(0, 5), slice(400, None), slice(5, 400))  # the first has no mix at all
    first, second, third = (
        counting.count({n: c[part] for n, c in columns.items()}) for part in parts
    )
    assert counting.build(first.merge(second).merge(third)) == counting.build(
        counting.count(columns)
    )


@pytest.mark.parametrize("uses_events", [True, False])
def test_a_stored_vocabulary_has_the_relations_that_it_uses(uses_events):
    vocabulary = prepared()[0].vocabulary
    vocabulary = vocabulary.without(["a"] if uses_events else vocabulary.relations.outputs)
    again = Vocabulary.from_json(text := vocabulary.shipped().to_json(), "stored")
    assert ("relations" in json.loads(text)) == uses_events
    assert again.digest == vocabulary.digest != replace(vocabulary, relations=None).digest
    assert (frame_ids(table()[1], again) == frame_ids(table()[1], vocabulary)).all()
