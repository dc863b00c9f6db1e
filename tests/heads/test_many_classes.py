"""Many classes: as accurate as logistic regression, and as sure as it is right."""

from functools import partial

import numpy as np
import pytest
from scipy.special import softmax

from benchmarks.trust.classes import clusters
from tabtransformer import TabTransformerClassifier, load_model
from tabtransformer.evaluation.baselines import linear
from tabtransformer.features.encoding import frame_ids
from tabtransformer.heads import student
from tabtransformer.heads.gp import fit
from tabtransformer.labels.target import Examples
from tabtransformer.scoring.export import distil


def drawn(classes, count, zipf=False, named=False):
    """Return labeled rows with two of each class at least, and 1,500 others."""
    rows, labels = clusters(classes, zipf, named, np.random.RandomState(2), 6000)
    firsts = np.concatenate([np.flatnonzero(labels == each)[:2] for each in range(classes)])
    own = np.union1d(firsts, np.arange(count))
    return rows[own], labels[own], rows[-1500:], labels[-1500:]


@pytest.mark.parametrize(
    ("classes", "count", "zipf", "exact_rows"),
    [(30, 120, False, 1000), (40, 150, True, 1000), (12, 200, False, 60), (12, 500, True, 60)],
)
def test_it_is_calibrated_and_level_with_logistic_regression(
    classes, count, zipf, exact_rows, monkeypatch
):
    monkeypatch.setattr(fit, "MOST_ROWS", exact_rows)
    rows, labels, new, truth = drawn(classes, count, zipf)
    model = TabTransformerClassifier().fit(rows, labels).model_
    chances, encode = model.predict_proba(new), partial(frame_ids, vocabulary=model.vocabulary)
    right = np.mean(chances.argmax(axis=1) == truth)
    assert chances.max(axis=1).mean() == pytest.approx(right, abs=0.08)
    theirs = linear(model.vocabulary, Examples(encode(rows), labels))(encode(new))
    assert right > np.mean(theirs.argmax(axis=1) == truth) - 0.015


def test_a_column_that_names_the_class_is_found_with_three_labels_of_each():
    rows, labels, new, truth = drawn(60, 150, named=True)
    classifier = TabTransformerClassifier(pretrain_steps=0).fit(rows, labels, unlabeled=new)
    assert classifier.score(new, truth) > 0.87  # of 0.9


def test_noise_gets_the_classes_shares():
    rows, labels, new, _ = drawn(20, 100)
    shuffled = np.random.RandomState(0).permutation(labels)
    assert TabTransformerClassifier().fit(rows, shuffled).predict_proba(new).max(1).mean() < 0.13


def test_it_is_stored_explained_bounded_and_distilled(tmp_path, monkeypatch):
    monkeypatch.setattr(student, "TAUGHT_ROWS", 4000)
    monkeypatch.setattr(student, "STEPS", 300)
    rows, labels, new, _ = drawn(20, 100)
    classifier = TabTransformerClassifier().fit(rows, labels)
    classifier.model_.save(tmp_path)
    model, chances = load_model(tmp_path), classifier.predict_proba(new)
    np.testing.assert_allclose(model.predict_proba(new), chances, atol=1e-6)
    (low, high), top = model.predict_interval(new).T, chances.max(axis=1)
    assert ((low < top) & (top < high)).all()
    odds = (model.base_value[3] + model.explain(new[:20], 3).sum_horizontal()).to_numpy()
    np.testing.assert_allclose(softmax([odds, 0 * odds], axis=0)[0], chances[:20, 3], atol=1e-5)
    assert distil(model, frame_ids(new, model.vocabulary))[1].same_class > 0.85
