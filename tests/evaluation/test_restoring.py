"""The score of a backbone."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from tabtransformer.data.arrays import frame_columns
from tabtransformer.evaluation.restoring import Pairs, restored
from tabtransformer.features.encoding import frame_ids
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import PretrainSettings
from tests.support import SMALL, new_learner, train, vocabulary_of


def table(rows, seed):
    """`twin` follows from `skewed`, and `noise` from nothing."""
    random = np.random.RandomState(seed)
    skewed = random.choice(4, rows, p=[0.7, 0.15, 0.1, 0.05])
    columns = {"skewed": skewed, "twin": 3 - skewed, "noise": random.geometric(0.5, rows)}
    return pl.DataFrame(columns).cast(pl.String)


def trained(rows, **settings):
    vocabulary = vocabulary_of(rows)
    learner = new_learner(vocabulary.specs(SMALL), PretrainSettings(steps=60, **settings))
    train(learner, frame_ids(rows, vocabulary))
    objectives = learner.model.objectives.state_dict()
    return Backbone(vocabulary, learner.model.encoders, "default", objectives=objectives)


def by_column(backbone, rows):
    batches = [frame_columns(rows, rows.columns)]
    pairs = Pairs.of(batches, rows.columns)
    found = restored(backbone, batches, pairs)
    return {name: found[pairs.column_of == at].mean() for at, name in enumerate(pairs.columns)}


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "mlm", "corruption_rate": 0.5},
        {"objective": "rtd", "corruption_rate": 0.3, "replacement": "uniform"},
    ],
    ids=["mlm", "rtd"],
)
def test_either_objective_restores_what_the_row_tells_and_no_more(settings):
    backbone, rows = trained(table(2000, 0), **settings), table(1000, 1)
    scores = by_column(backbone, rows)
    assert min(scores["skewed"], scores["twin"]) > 0.97
    assert abs(scores["noise"] - 0.5) < 0.06  # although its values are far from equally common
    silent = {
        name: 0 * own if "weight" in name else own for name, own in backbone.objectives.items()
    }
    assert set(by_column(replace(backbone, objectives=silent), rows).values()) == {0.5}


def test_cells_that_a_vocabulary_cannot_tell_apart_count_as_a_guess():
    backbone, rows = trained(table(2000, 0).drop("noise"), objective="rtd"), table(300, 1)
    scores = by_column(backbone, rows.with_columns(twin="new " + pl.col("twin")))
    assert (scores["twin"], scores["noise"]) == (0.5, 0.5)


def test_the_error_of_a_lead_allows_for_rows_that_are_in_many_pairs():
    random, rows = np.random.RandomState(0), table(200, 0)
    pairs = Pairs.of([frame_columns(rows, rows.columns)], rows.columns)
    leads = [
        pairs.lead(random.randn(200)[pairs.rows].sum(axis=1), random.randn(len(pairs)))
        for _ in range(400)
    ]
    spread = np.std([each.value for each in leads])
    assert np.mean([each.error for each in leads]) == pytest.approx(spread, rel=0.12)
