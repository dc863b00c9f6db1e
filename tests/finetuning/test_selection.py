"""Choosing rows from a frame."""

from functools import reduce

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.metrics import log_loss

from tabtransformer import TabTransformerClassifier, select_rows
from tabtransformer.backbone.ids import row_hashes
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning.selector import Selector
from tabtransformer.finetuning.shortlist import Shortlist
from tabtransformer.heads.gp.basis import embedded
from tabtransformer.labels.target import Examples
from tests.support import customers, remarks

POOL = customers(3000, seed=5).drop("churned")
SPEND = POOL["spend"].to_numpy()


def in_rounds(backbone, labels, counts, chosen=(), pool=POOL, **options):
    chosen = list(chosen)
    for count in counts:
        labeled = (pool[chosen], labels[chosen]) if chosen else None
        chosen += select_rows(backbone, pool, count, labeled, **options).tolist()
    return chosen


@pytest.mark.parametrize(
    "labels",
    [
        SPEND > 9,
        np.zeros(3000, int),
        POOL["region"].cast(str).to_numpy(),
        SPEND,
        SPEND.astype(int) * 7,
    ],
    ids=["binary", "one class", "eight classes", "values", "whole values"],
)
def test_rounds_are_seeded_and_never_repeat_a_row(backbone, labels):
    chosen = in_rounds(backbone, labels, [12, 8])
    assert len(set(row_hashes(frame_ids(POOL[chosen], backbone.vocabulary)))) == 20
    again = select_rows(backbone, POOL.to_pandas(), 8, (POOL[chosen[:12]], labels[chosen[:12]]))
    assert again.tolist() == chosen[12:]


def test_chosen_labels_beat_random_ones(backbone):
    labels = (SPEND > 3) & (POOL["tenure"].fill_null(0).to_numpy() < 28)

    def loss(rows):
        fitted = TabTransformerClassifier(backbone).fit(POOL[rows], labels[rows])
        return log_loss(labels, fitted.predict_proba(POOL))

    at_random = np.mean([loss(list(range(start, start + 60))) for start in (0, 60, 120)])
    assert loss(in_rounds(backbone, labels, [20, 10, 10, 20])) < 0.8 * at_random


def test_a_class_of_one_in_500_is_found_once_two_are_known(backbone):
    pool = customers(10_000, seed=6).drop("churned")
    labels = (pool["spend"].rank(descending=True) <= 20).to_numpy()
    known = [*np.flatnonzero(labels)[:2].tolist(), *np.flatnonzero(~labels)[:18].tolist()]
    assert (
        labels[in_rounds(backbone, labels, [20, 30, 50, 80], known, pool)[20:]].sum() >= 5
    )  # by chance, 0.3


IS_RARE = np.quantile(SPEND, 0.995) < SPEND
USUAL = np.flatnonzero(~IS_RARE)[:20].tolist()


@pytest.mark.parametrize(
    ("names", "options"),
    [
        ((0, 1), {"hints": {"spend": "up"}}),
        (("no", "yes"), {"hints": {"spend": "up"}}),
        (("yes", "no"), {"hints": {"spend": "down"}}),
        (("fine", "bad"), {"hints": {"spend": "up"}, "positive": "bad"}),
        (("fine", "bad"), {"hints": {"spend": "down"}, "positive": "fine"}),
        (("fine", "bad"), {"hints": {"bad": {"spend": "up"}}}),
        (("fine", "bad"), {"hints": {"fine": {"spend": "down"}}, "classes": ["bad", "fine"]}),
    ],
)
def test_hints_lead_to_a_class_that_has_no_label(backbone, names, options):
    labels = np.array(names)[IS_RARE * 1]
    chosen = in_rounds(backbone, labels, [10], USUAL, **options)[20:]
    assert np.median(SPEND[chosen]) > np.quantile(SPEND, 0.9)


def test_the_first_round_follows_the_hints(backbone):
    up, down = (select_rows(backbone, POOL, 20, hints={"spend": way}) for way in ("up", "down"))
    assert np.median(SPEND[up[:5]]) > np.median(SPEND) > np.median(SPEND[down[:5]])


def test_a_guess_of_the_hints_class_is_said_and_a_misspelt_class_refused(backbone):
    labeled = POOL[USUAL], ["fine"] * 20
    with pytest.warns(UserWarning, match="other than 'fine'.*positive="):
        select_rows(backbone, POOL, 3, labeled, hints={"spend": "up"})
    with pytest.raises(UserError, match="Did you mean 'fine'"):
        select_rows(backbone, POOL, 3, labeled, hints={"fien": {"spend": "up"}})
    with pytest.raises(UserError, match="nearest is 'spend'"):
        select_rows(backbone, POOL, 3, hints={"spent": "up"})


def test_a_model_is_no_backbone(backbone):
    model = TabTransformerClassifier(backbone).fit(POOL[:40], SPEND[:40] > 9).model_
    with pytest.raises(UserError, match="needs a backbone"):
        select_rows(model, POOL, 3)
    assert len(select_rows(model.backbone, POOL, 3)) == 3


def test_skipped_rows_and_duplicates_are_not_offered(backbone):
    pool = pl.concat([POOL[:10]] * 300)
    with pytest.warns(UserWarning, match="Only 7 rows are left"):
        chosen = select_rows(backbone, pool, 9, labeled=(POOL[:3], ["yes", None, "no"]))
    assert sorted(chosen % 10) == list(range(3, 10))
    with pytest.raises(UserError, match="No row is left"):
        select_rows(backbone, pool, 1, labeled=(POOL[:10], [0, 1] * 5))


@pytest.mark.parametrize("count", [0, -1, 2.5, 2001])
def test_a_count_out_of_range_is_refused(backbone, count):
    with pytest.raises(UserError, match="rows"):
        select_rows(backbone, POOL, count)


def test_it_chooses_by_text_too():
    pool = remarks(500).select("remark", "angry")
    backbone = TabTransformerClassifier().fit(pool, pool["angry"]).backbone_
    chosen = in_rounds(backbone, pool["angry"].to_numpy(), [6, 6], pool=pool)
    fitted = TabTransformerClassifier(backbone).fit(pool[chosen], pool["angry"][chosen])
    assert fitted.score(pool, pool["angry"]) > 0.9


@given(st.integers(0, 1000), st.integers(1, 60))
def test_shortlists_merge_in_any_grouping(seed, part):
    random = np.random.RandomState(seed)
    ids, interest, keys = random.randint(9, size=(200, 2)), random.rand(200), random.rand(200, 2)

    def of(rows):
        own = np.arange(200)[rows], ids[rows], interest[rows], keys[rows]
        return Shortlist(10, len(own[0]), interest[rows].sum(), *own)

    parts = [of(slice(start, start + part)) for start in range(0, 200, part)]
    whole = of(slice(200)).merge(of(slice(0)))
    assert reduce(Shortlist.merge, parts).positions.tolist() == whole.positions.tolist()


def test_a_shortlists_weights_stand_for_the_pool():
    is_rare, random = np.arange(50_000) % 500 == 0, np.random.RandomState(0)
    rows = np.arange(50_000)
    shortlist = Shortlist.of(800, rows, rows[:, None], np.where(is_rare, 1, 0.01), random)
    assert is_rare[shortlist.positions].sum() > 50
    assert shortlist.weights.sum() == pytest.approx(50_000, rel=0.05)
    assert shortlist.weights @ is_rare[shortlist.positions] == pytest.approx(100, rel=0.2)


def test_the_pool_is_screened_without_the_encoders(backbone, monkeypatch):
    ids = frame_ids(POOL, backbone.vocabulary)
    selector = Selector.of(backbone, Examples(ids[:100], (SPEND[:100] > 9).astype(int)), 0)
    nearness = -np.abs(selector.scores(embedded(backbone.encoders, ids))[0])
    monkeypatch.setattr(backbone.encoders, "forward", None)
    assert spearmanr(selector.interest(ids), nearness)[0] > 0.8
