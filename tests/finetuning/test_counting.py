"""Columns that count up: how they are told, how later rows score, and what counts as drift."""

import pickle
import re
from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import log_loss

from tabtransformer import TabTransformerClassifier, TabTransformerRegressor
from tabtransformer.features.counting import counting_among, counting_in, tag_of, time_of
from tabtransformer.features.encoding import frame_ids
from tabtransformer.scoring.export import _WithLink
from tests.support import scan_files, till_log, vocabulary_of, write_shards

WEEKS, LATER = np.arange(1, 40), till_log(np.arange(40, 45), 100, seed=5)
ROWS = till_log(WEEKS, 40).with_columns(month=(pl.col("week") + 4) // 5)
OTHERS, MONTH = ("plan", "spend", "tenure"), "sold_on (month)"


def counting(rows):
    vocabulary = vocabulary_of(rows)
    return counting_among(vocabulary, frame_ids(rows, vocabulary))


def fitted(rows, *columns, **options):
    return TabTransformerClassifier(**options).fit(rows.select(*OTHERS, *columns), rows["returned"])


@pytest.fixture(scope="module")
def sale():
    """A model of a log whose last four weeks had far more returns."""
    rows = till_log(WEEKS, 10, lift=lambda week: 3.0 * (week > 35))
    return fitted(rows, "week", "sold_on").model_, rows


def test_a_log_counts_up_in_any_usual_order():
    named = ROWS.with_columns(
        t="week", label=pl.format("2026-{}", "month"), hours_per_week="tenure"
    )
    expected = ["month", "sold_on", "t", "week"]
    by_month = named.sample(fraction=1, shuffle=True, seed=0).sort("month", maintain_order=True)
    assert counting(named) == counting(named.reverse()) == counting(by_month) == expected
    one_each = named.unique(["plan", "week"], keep="first").sort("plan", "week")
    assert counting(one_each) == expected
    assert counting(named.sample(fraction=1, shuffle=True, seed=0)) == []


@pytest.mark.parametrize(
    "name", ["income", "age", "rating", "response_time", "month", "store", "tenure_month"]
)
def test_a_table_sorted_by_an_ordinary_column_has_none(name):
    random = np.random.RandomState(0)
    rows = pl.DataFrame(
        {
            "income": random.uniform(20, 90, 2000),
            "age": (18 + random.gamma(4, 6, 2000)).round(),
            "rating": random.randint(1, 6, 2000),
            "response_time": random.exponential(3, 2000),
            "month": random.randint(1, 13, 2000),  # it has gone round
            "store": random.randint(1, 41, 2000),
            "tenure_month": random.randint(1, 73, 2000),
        }
    )
    assert counting(rows.sort(name)) == []


def test_of_two_times_that_disagree_only_a_plain_name_counts():
    rows = ROWS.with_columns(joined=pl.date(2020, 1, 1) + pl.duration(days=pl.col("tenure")))
    rows = rows.drop("month").sort("week", "joined")
    assert counting(rows.drop("sold_on")) == ["week"]
    assert counting(rows.drop("week")) == []


def test_a_week_that_has_gone_round_no_longer_tells_the_time():
    rows = ROWS.with_columns(week=(pl.col("week") + 20) % 52 + 1)
    assert time_of(vocabulary_of(ROWS), ["week"]) == "week"
    assert time_of(vocabulary_of(rows), ["week"]) is None


def test_a_later_week_changes_no_other_time_and_no_hinted_part():
    joined = pl.date(2020, 1, 1) + pl.duration(days=pl.col("tenure"))
    rows, later = (each.with_columns(joined=joined) for each in (ROWS[::8], LATER))
    backbone = fitted(rows, "sold_on", "joined").model_.backbone
    backbone = replace(backbone, lineage=tag_of(["sold_on", "joined"]))
    model = fitted(rows, "sold_on", "joined", backbone=backbone, hints={MONTH: "up"}).model_
    ids = frame_ids(later.filter(pl.col("tenure") < 40), model.vocabulary)
    is_changed = (model.stand_in(ids) != ids).any(axis=0)
    assert np.array(model.vocabulary.names)[is_changed].tolist() == ["sold_on"]


def test_files_may_be_named_in_any_order(tmp_path):
    files = [ROWS.filter(month=month) for month in (4, 8, 1, 6, 3, 7, 2, 5)]
    table = scan_files([write_shards(tmp_path, files)])
    assert counting_in(vocabulary_of(ROWS), table) == ["month", "sold_on", "week"]


def test_later_rows_do_not_get_the_last_weeks_luck(sale):
    model, rows = sale
    leaning = replace(model, stand_in=None)
    ours, theirs = (log_loss(LATER["returned"], m.predict_proba(LATER)) for m in (model, leaning))
    assert ours < theirs - 0.1
    assert model.predict_proba(LATER)[:, 1].mean() == pytest.approx(
        LATER["returned"].mean(), abs=0.08
    )
    earlier = rows.filter(pl.col("week") < 39)  # the sale's own rows keep its level
    assert np.array_equal(model.predict_proba(earlier), leaning.predict_proba(earlier))


def test_every_way_of_scoring_agrees_on_later_rows(sale):

    model, rows = pickle.loads(pickle.dumps(sale[0])), pl.concat([sale[1][-30::6], LATER[::100]])
    chances = sale[0].predict_proba(rows)[:, 1]
    odds = np.log(chances / (1 - chances))
    assert model.decision_function(rows) == pytest.approx(odds, abs=1e-4)
    assert model.base_value + model.explain(rows).sum_horizontal().to_numpy() == pytest.approx(
        odds, abs=1e-3
    )
    low, high = model.predict_interval(rows).T
    assert ((low < chances) & (chances < high)).all()
    with torch.no_grad():
        exported = _WithLink(model)(torch.tensor(frame_ids(rows, model.vocabulary)).long())
    assert exported[:, 1].numpy() == pytest.approx(chances, abs=1e-4)


def test_a_lasting_trend_is_kept():
    rows, later = (
        each.with_columns(y=pl.col("week") / 4 + pl.col("spend").log())
        for each in (ROWS[::8], LATER)
    )
    model = TabTransformerRegressor().fit(rows.select(*OTHERS, "week"), rows["y"]).model_
    assert model.stand_in
    assert model.predict(later) == pytest.approx(replace(model, stand_in=None).predict(later))


def test_a_few_months_count_as_categories_and_a_hint_keeps_the_level():
    rows = ROWS[::8]
    model = fitted(rows, "month").model_
    next_month = model.predict_proba(LATER.with_columns(month=9))
    earlier = (model.predict_proba(LATER.with_columns(month=each)) for each in range(1, 9))
    assert any(np.array_equal(next_month, each) for each in earlier)
    assert fitted(rows, "week", hints={"week": "up"}).model_.stand_in is None


def days(count):
    return pl.col("sold_on") + timedelta(days=count)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (pl.col("week"), None),
        (pl.col("week") - 5, None),  # the newest rows that the model knows
        ([pl.col("week") + 52, days(364)], None),
        (
            pl.col("week") - 39,
            r"'week' has gone back: it is 5 or earlier in 100% .* 13%, such as 3",
        ),
        (pl.col("week") + 202600, r"'week' has another unit .* 100% .* 202,642 .* reached 39"),
        (days(-365), r"'sold_on' has gone back: it is 2026-01-06 .* such as 2025-10-2"),
        (pl.lit(None, pl.Int64).alias("week"), "'week' is missing in 100%"),
        (
            pl.col("spend") * 100,
            r"'spend' tends to be higher: it is over \d+.* such as [3-9]\d\d\.",
        ),
    ],
)
def test_a_time_that_goes_on_is_no_drift(cli, tmp_path, sale, change, words):
    sale[0].save(tmp_path / "model")
    LATER.with_columns(change).write_parquet(tmp_path / "new.parquet")
    status, _, errors = cli("predict", *(tmp_path / n for n in ("model", "new.parquet", "out.csv")))
    errors = " ".join(errors.split())
    assert (status, "drifted" in errors) == (0, bool(words)), errors
    assert re.search(words, errors) if words else "far outside" not in errors, errors


@pytest.mark.parametrize(
    ("month", "words"),
    [("2026-M9", None), ("2026-M1", "has gone back"), ("Sep", "another unit or spelling")],
)
def test_a_new_category_of_time_is_no_drift(cli, tmp_path, month, words):
    fitted(ROWS[::8].with_columns(month=pl.format("2026-M{}", "month")), "month").model_.save(
        tmp_path / "model"
    )
    LATER.with_columns(month=pl.lit(month)).write_parquet(tmp_path / "new.parquet")
    errors = cli("predict", *(tmp_path / n for n in ("model", "new.parquet", "out.csv")))[2]
    assert words in " ".join(errors.split()) if words else "drifted" not in errors
