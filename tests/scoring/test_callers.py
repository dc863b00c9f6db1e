"""Whether a model can stand in for another, against what really happens to the old one's calls."""

from dataclasses import replace
from datetime import date, timedelta
from functools import cache
from itertools import product

import numpy as np
import polars as pl
import pytest

from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning.fit import fine_tune
from tabtransformer.labels.target import Examples, Target
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.callers import breaks, other_target
from tabtransformer.scoring.model import Model
from tabtransformer.scoring.related import used_relations
from tabtransformer.settings import HeadSettings, PretrainSettings
from tests.support import ROOT, SMALL, vocabulary_of

NUMBERS = np.arange(200)
CELLS = {
    "absent": None,
    "numbers": NUMBERS / 7,
    "codes": [f"c{n % 4}" for n in NUMBERS],
    "dates": [date(2026, 1, 1) + timedelta(int(n)) for n in NUMBERS],
    "durations": [timedelta(int(n)) for n in NUMBERS],
    "lists": [["a", "b", "c"][: n % 4] for n in NUMBERS],
}


def rows_with(kind):
    return pl.DataFrame({"x": NUMBERS % 13 / 2} | ({} if kind == "absent" else {"y": CELLS[kind]}))


@cache
def model_of(kind="absent", classes=("no", "yes"), head="linear"):
    vocabulary = vocabulary_of(rows := rows_with(kind))
    encoders = PretrainingModel(vocabulary.specs(SMALL), SMALL, PretrainSettings(), 0).encoders
    target = Target.infer(pl.Series(classes * 2), "label", None, "binary")
    train = Examples(frame_ids(rows, vocabulary), NUMBERS % 2).take(slice(30))
    return fine_tune(
        Backbone(vocabulary, encoders, "default"), target, train, HeadSettings(head=head), 0
    )


@pytest.mark.parametrize(("old", "new"), list(product(CELLS, CELLS)))
def test_a_model_that_refuses_the_old_ones_rows_is_known_to(old, new):
    faults = list(breaks(model_of(new), model_of(old)))
    try:
        model_of(new).predict(rows_with(old))
    except UserError:
        assert faults
    if new in (old, "absent"):
        assert not faults


def test_outputs_classes_intervals_and_marks_must_stay():
    ones, truths = model_of(classes=(0, 1)), model_of.__wrapped__(classes=(False, True))
    model = model_of()
    assert list(breaks(truths, ones)) == ["it has no output 'prediction' of the same type"]
    assert other_target(model, ones)
    assert other_target(replace(model, target=replace(model.target, positive=0)), model)
    assert list(breaks(model, model_of(head="gp"))) == ["it gives no intervals"]
    assert not list(breaks(model_of(head="gp"), model))
    marked = replace(model.vocabulary, null_values=("-999",), takes_marks=True)
    assert "'-999'" in next(breaks(model, replace(model, vocabulary=marked)))


def test_related_tables_must_stay_as_callers_give_them():
    model = Model.load(ROOT / "tests/stored/related/0.3/model")
    relations = used_relations(vocabulary := model.vocabulary)

    def with_relations(**changes):
        return replace(
            model, vocabulary=replace(vocabulary, relations=replace(relations, **changes))
        )

    assert not list(breaks(model, model))
    without = replace(model, vocabulary=vocabulary.without(relations.outputs).shipped())
    assert "it needs the related table 'purchases'" in " ".join(breaks(model, without))
    assert "does not take all of the related tables" in " ".join(breaks(model_of(), model))
    assert "cut-offs" in " ".join(breaks(with_relations(clock="number"), model))
    purchases = relations.tables["purchases"]
    wider = replace(purchases, types={**purchases.types, "till": "text"})
    changed = with_relations(tables={**relations.tables, "purchases": wider})
    assert "it needs 'till' in purchases" in " ".join(breaks(changed, model))
