"""Copies of the label, shares that the table contradicts, and rows that a model has seen."""

import ast
import re
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tabtransformer import TabTransformerClassifier
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning import fit
from tabtransformer.finetuning.base_rate import class_shares, contradicted_share, doubt_of_shares
from tabtransformer.finetuning.label_checks import label_copies
from tabtransformer.finetuning.threshold import with_threshold
from tabtransformer.labels.held_out import FittedRows
from tabtransformer.labels.splits import SplitBy
from tabtransformer.labels.target import Examples, Target
from tabtransformer.settings import HeadSettings
from tests.support import customers, vocabulary_of

ROWS = customers(4000, seed=4)
CHURNED = (ROWS["churned"] == "yes").to_numpy().astype(int)
NOISE = np.random.RandomState(0).randn(len(ROWS))
AMOUNT = np.exp(NOISE).round(2)


@pytest.mark.parametrize(
    ("labels", "column", "rows", "is_copy"),
    [
        (CHURNED, np.where(CHURNED, "closed", "open"), 60, True),
        (CHURNED, np.where(CHURNED, 1.5, np.nan), 60, True),
        (CHURNED, np.where(NOISE > 1, np.nan, 1 - CHURNED), 100, True),
        (CHURNED, CHURNED ^ (np.arange(len(ROWS)) == 7), 400, True),
        (CHURNED, np.where(CHURNED, NOISE, np.nan), 60, True),
        (CHURNED, CHURNED, 8, False),
        (CHURNED, CHURNED ^ (NOISE > 1.5), 400, False),
        (CHURNED, np.where(CHURNED, "a", np.where(NOISE > 0, "b", "c")), 400, False),
        (AMOUNT, -100 * np.log(AMOUNT), 30, True),
        (AMOUNT, AMOUNT, 4000, True),
        (AMOUNT * CHURNED, AMOUNT * CHURNED, 200, True),
        (AMOUNT, AMOUNT * np.exp(0.1 * NOISE[::-1]), 200, False),
        (AMOUNT, AMOUNT > 1, 200, False),
    ],
)
def test_a_copy_of_the_label_is_found_in_any_coding(labels, column, rows, is_copy):
    frame = ROWS.drop("churned").with_columns(other=pl.Series(column, nan_to_null=True))
    vocabulary = vocabulary_of(frame)
    labeled = Examples(frame_ids(frame[:rows], vocabulary), labels[:rows])
    assert label_copies(vocabulary, labeled) == ["other"] * is_copy


def test_the_estimator_warns_of_a_copy(backbone):
    with pytest.warns(UserWarning, match="'autopay' matches the label 'y' one to one"):
        TabTransformerClassifier(backbone, head="linear").fit(
            ROWS[:60], ROWS["autopay"][:60].to_list()
        )


def test_only_labels_that_are_no_plain_sample_contradict_the_table(backbone):
    labeled = Examples(frame_ids(ROWS, backbone.vocabulary), CHURNED)
    for seed in range(30):
        at = np.random.RandomState(seed).permutation(len(ROWS))[: (30, 200, 1000)[seed % 3]]
        assert contradicted_share(backbone.vocabulary, labeled.take(at), at) is None
    at = np.r_[np.flatnonzero(CHURNED)[:120], np.flatnonzero(1 - CHURNED)[:80]]
    number, share = contradicted_share(backbone.vocabulary, labeled.take(at), at)
    assert (number, share) == (1, pytest.approx(CHURNED.mean(), abs=0.08))
    assert contradicted_share(backbone.vocabulary, labeled.take(at), at, CHURNED[at] == 1)[0] == 1


@pytest.mark.parametrize("counts", [(950, 50), (80, 120), (600, 20, 20)])
def test_the_doubt_names_a_rare_class_and_its_example_is_about_right(backbone, counts):
    labels = CHURNED if len(counts) == 2 else np.where(ROWS["plan"] == "team", 2, CHURNED)
    target = Target("y", ["no", "yes", "team"][: len(counts)], 1 if len(counts) == 2 else None)
    at = np.concatenate([np.flatnonzero(labels == c)[:count] for c, count in enumerate(counts)])
    rows = Examples(frame_ids(ROWS, backbone.vocabulary), labels).take(at)
    doubt = doubt_of_shares(backbone.vocabulary, target, rows, at, at >= 0, "labels.csv")
    if len(counts) > 2:  # a map of one class would be refused
        assert re.search("94% .* are 'no', .* far fewer were.* each class to its share", doubt)
        return
    assert "are 'yes'" in doubt
    shares = class_shares(target, ast.literal_eval(re.search("{.*}", doubt)[0]), "base_rate")
    np.testing.assert_allclose(shares, np.bincount(labels) / len(labels), atol=0.15)


@pytest.mark.parametrize("columns", [None, ["spend"], ["plan", "region", "tenure"], ["plan"]])
def test_rows_that_are_alike_by_chance_are_no_repeats(columns):
    frame = ROWS.select(columns or pl.exclude("churned"))
    if columns is None:  # most customers are idle
        frame = frame[np.where(NOISE > 0.5, np.arange(len(ROWS)), 0)]
    vocabulary = vocabulary_of(frame)
    ids = frame_ids(frame, vocabulary)
    fitted = FittedRows.of(vocabulary, ids[:200])
    assert fitted.repeated_in(vocabulary, ids[200:1000]).sum() <= 8
    assert fitted.repeated_in(vocabulary, ids[:200][::-1]).all()
    if columns is None:
        is_repeated = fitted.repeated_in(vocabulary, ids[100:400])
        assert is_repeated.tolist() == [*(NOISE[100:200] > 0.5), *[False] * 200]


@pytest.mark.parametrize("by_time", [False, True])
def test_the_mlp_head_stops_early_on_other_groups_or_later_rows(backbone, by_time):
    days = np.arange(200) // 5
    split_by = SplitBy(times=days.astype(float)) if by_time else SplitBy(days)
    target, settings = Target("y", [0, 1], 1), HeadSettings(head="mlp")
    rows = Examples(frame_ids(ROWS[:200], backbone.vocabulary), CHURNED[:200], days + 1.0)
    with mock.patch.object(fit, "fit_head", side_effect=EOFError) as head, pytest.raises(EOFError):
        fit.fine_tune(backbone, target, rows, settings, 0, split_by=split_by)
    train, held = head.call_args.args[2:4]
    assert not set(train.weights) & set(held.weights)  # which hold each row's day
    assert not by_time or train.weights.max() < held.weights.min()


def test_a_model_that_cannot_tell_rows_apart_is_not_made_to_flag_them_all(backbone):
    model = TabTransformerClassifier(backbone).fit(ROWS[:100], np.arange(100) % 20 == 0).model_
    ids = frame_ids(ROWS[:1000], backbone.vocabulary)
    assert model.threshold is None
    assert with_threshold(model, "auto", ids, [], print).threshold < 0.5
    assert with_threshold(model, "auto", ids[[0] * 1000], [], print).threshold is None


def test_labels_from_cut_come_back_as_its_intervals(backbone):
    rows = ROWS[:200].to_pandas()
    bands = pd.cut(rows["spend"] + NOISE[:200] / 5, [-5, 2, 10, 1000])
    classifier = TabTransformerClassifier(backbone, head="linear").fit(rows, bands.rename("band"))
    assert classifier.classes_.tolist() == list(bands.cat.categories)
    predicted = classifier.predict(rows)
    assert (predicted == classifier.classes_[classifier.predict_proba(rows).argmax(axis=1)]).all()
    assert classifier.score(rows, bands) == np.mean(predicted == np.asarray(bands)) > 0.7
