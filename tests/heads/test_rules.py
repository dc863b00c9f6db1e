"""The default head finds a label's few rules, and leaves other labels to its process."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

from tabtransformer import TabTransformerClassifier, load_model
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning.in_memory import new_backbone
from tabtransformer.heads import student
from tabtransformer.heads.gp import fit, rules
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import distil, export
from tests.support import vocabulary_of

RANDOM = np.random.RandomState(0)
X, PLAN, LUCK = RANDOM.rand(8, 2000), RANDOM.choice(list("abc"), 2000), RANDOM.rand(2000)
ROWS = pl.DataFrame({f"x{at}": each for at, each in enumerate(X)} | {"plan": PLAN})
HOLDS = (
    ((X[0] > 0.7) & (X[1] < 0.3))
    | ((PLAN == "a") & (X[2] > 0.7))
    | ((X[3] < 0.4) & (X[4] > 0.6) & (X[5] > 0.5))
)
CHANCES = np.where(HOLDS, 0.95, 0.03)
LABELS, TRAIN, NEW = LUCK < CHANCES, slice(300), slice(1000, None)


@pytest.fixture(scope="module")
def classifier():
    return TabTransformerClassifier(new_backbone(vocabulary_of(ROWS), None, 0, 0), positive=True)


@pytest.fixture(scope="module")
def model(classifier):
    return classifier.fit(ROWS[TRAIN], LABELS[TRAIN]).model_


def chances(classifier, labels, **options):
    return classifier.fit(ROWS[TRAIN], labels[TRAIN], **options).predict_proba(ROWS[NEW])[:, 1]


@pytest.mark.parametrize(("labels", "exact_rows"), [(LABELS, 1000), (HOLDS, 1000), (LABELS, 150)])
def test_rules_lower_the_log_loss(classifier, labels, exact_rows, monkeypatch):
    monkeypatch.setattr(fit, "MOST_ROWS", exact_rows)
    with_rules = log_loss(labels[NEW], chances(classifier, labels))
    monkeypatch.setattr(rules, "LEAST_LABELED", 10_000)
    assert with_rules < 0.85 * log_loss(labels[NEW], chances(classifier, labels))


def test_a_fit_repeats_itself_whichever_class_the_rules_cause(classifier):
    first = chances(classifier, LABELS)
    assert (chances(classifier, LABELS) == first).all()
    np.testing.assert_allclose(1 - chances(classifier, ~LABELS), first, atol=1e-3)


def test_a_smooth_label_gets_no_rules(classifier):
    labels = expit(4 * (X[:4].sum(axis=0) - 2)) > LUCK
    assert not classifier.fit(ROWS[TRAIN], labels[TRAIN]).model_.network.head.has_rules


def test_weights_move_the_rules_chances(classifier):
    plain = chances(classifier, LABELS)
    weighted = chances(classifier, LABELS, sample_weight=np.where(LABELS, 4, 1)[TRAIN])
    assert classifier.model_.network.head.has_rules
    assert 2 < np.median((weighted / plain)[~HOLDS[NEW]]) < 6


def test_intervals_hold_the_true_chances(model):
    low, high = model.predict_interval(ROWS[NEW]).T
    assert ((low <= CHANCES[NEW]) & (CHANCES[NEW] <= high)).mean() > 0.8


def test_rules_are_stored_exported_explained_and_distilled(model, tmp_path, monkeypatch):
    monkeypatch.setattr(student, "TAUGHT_ROWS", 4000)
    monkeypatch.setattr(student, "STEPS", 300)
    ids = frame_ids(ROWS, model.vocabulary)
    model.save(tmp_path)
    loaded, expected = load_model(tmp_path), model.predict_encoded(ids)
    assert loaded.network.head.has_rules
    assert (loaded.predict_encoded(ids) == expected).all()
    export(loaded, tmp_path)
    np.testing.assert_allclose(standalone.score(ROWS, tmp_path), expected, atol=1e-4)
    sizes = loaded.explain(ROWS[:100]).select(pl.all().abs().mean()).row(0, named=True)
    assert set(sorted(sizes, key=sizes.get)[:2]) == {"x6", "x7"}
    assert distil(loaded, ids)[1].same_class > 0.9
