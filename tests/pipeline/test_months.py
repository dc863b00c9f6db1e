"""`select --newest`, and the report's part over the months, with a real MLflow store."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tabtransformer import TabTransformerClassifier, load_model
from tabtransformer.evaluation.metrics import Predictions
from tabtransformer.evaluation.months import labels_to_tell, month_score
from tabtransformer.features.periods import Periods
from tabtransformer.registry.store import Store
from tests.support import fill_in, till_log, write_shards

NAME = "<i>plan</i>"
LOG = (
    till_log(np.arange(1, 17), 250)
    .drop("sold_on", "region", "autopay")
    .rename({"plan": NAME})
    .with_columns(
        pl.when(pl.col("week") > 12).then(pl.col("spend") / 8).otherwise("spend").alias("spend")
    )
)
PIPELINE = """
name: till
data: {unlabeled: shards, labeled: [labeled.parquet, labels], label: returned}
finetune: {backbone: backbone, budgets: all, threshold: {recall: 0.8}}
report: {draws: 1, baselines: [], analyses: false, find_groups: false}
"""


@pytest.fixture(scope="module")
def classifier():
    rows = LOG.filter(pl.col("week") <= 12)
    rows, labeled = rows.drop("returned"), rows[::10]
    return TabTransformerClassifier(pretrain_steps=0).fit(
        labeled, labeled["returned"], unlabeled=rows
    )


@pytest.fixture
def ask(tmp_path, monkeypatch, cli, classifier):
    """Run a command in a project whose labels and backbone know the first twelve weeks."""
    monkeypatch.chdir(tmp_path)
    classifier.backbone_.save("backbone")
    LOG.filter(pl.col("week") <= 12)[::10].write_parquet("labeled.parquet")
    changed = pl.when(pl.col("week") > 12).then(pl.lit("<b>")).otherwise(NAME).alias(NAME)
    write_shards(Path("shards"), LOG.with_columns(changed).drop("returned").iter_slices(1000))
    Path("labels").mkdir()
    Path("p.yaml").write_text(PIPELINE)

    def ask(command, *arguments, status=0):
        ended, output, errors = cli(command, "p.yaml", *arguments)
        assert ended == status, errors
        return " ".join((output + errors).split())

    return ask


def labeled_round(ask, name, *arguments):
    ask("select", "--newest", f"--output=labels/{name}.parquet", *arguments)
    fill_in(f"labels/{name}.parquet", LOG, "returned")
    return pl.read_parquet(f"labels/{name}.parquet")


def results():
    return json.loads(Path("runs/till/results.json").read_text())


def test_a_missed_aim_is_shown_with_its_remedy_and_the_newest_rows_mend_it(ask):
    labeled_round(ask, "1", "--random=400")
    said, months = ask("finetune"), results()["months"]
    *earlier, last = months["each"]
    assert [each["title"] for each in months["each"]][::3] == ["week 1 to 4", "week 13 to 16"]
    assert not any(each["drift"] or each["scores"] for each in earlier)
    assert [each["column"] for each in last["drift"]] == [NAME, "spend"]
    ((score, aim),) = [(each, each["aim"]) for each in last["scores"]]
    assert (score["model"], score["rows"], aim["held"]) == ("models:/till-all/1", 200, False)
    assert aim["found"]["value"] < 0.7 < 0.8 <= aim["remedy"]["recall"]["value"]
    remedy, page = (
        f"predict --threshold {aim['remedy']['threshold']:g}",
        Path("runs/till/report.html").read_text(),
    )
    assert (remedy in said, remedy in page, "'week'" in said) == (True, True, False)
    assert ("&lt;i&gt;plan" in page, NAME in page, "&#39;&lt;b&gt;&#39;" in page) == (
        True,
        False,
        True,
    )

    # The model of the newest rows is scored on later ones alone. The first keeps its month.
    rows = labeled_round(ask, "2", "--count=20", "--random=60", "--pool=100")
    chosen, random = rows[:20]["week"], rows[20:]["week"]
    assert 13 <= chosen.min() <= chosen.max() < random.min()
    ask("finetune")
    assert load_model("models:/till-all/2").fitted.latest == chosen.max()
    both = pl.concat([pl.read_parquet("labels/1.parquet"), rows[20:]])
    later = len(both.filter(pl.col("_order") % 2 == 0, pl.col("week") > chosen.max()))
    scores = results()["months"]["each"][-1]["scores"]
    assert [(each["model"][-1], each["rows"]) for each in scores] == [("2", later), ("1", 230)]
    assert results()["budgets"][0]["rows"] == later
    store = Store.for_pipeline(None, "runs/till")
    store.promote(store.resolve("models:/till-all/2"))
    assert "till-all/1 the report follows it over the months" in ask("prune", "--keep=1")


def test_a_months_rows_do_not_score_a_model_of_later_labels(ask):
    rows = labeled_round(ask, "1", "--random=100")
    LOG.filter(pl.col("week") <= 14)[::10].write_parquet("labeled.parquet")
    ask("finetune")
    later = len(rows.filter(pl.col("_order") % 2 == 0, pl.col("week") > 14))
    assert results()["budgets"][0]["rows"] == results()["months"]["each"][-1]["scores"][0]["rows"]
    assert results()["budgets"][0]["rows"] == later


def test_newest_refuses_what_would_waste_labels(ask, backbone):
    given = "--newest", "--output=labels/1.csv"
    LOG[5:3000:10].write_parquet("test.parquet")
    said = ask("select", *given, "--count=5", "data.test=test.parquet", status=1)
    assert "has none that is later in week" in said
    LOG[::10].write_parquet("labeled.parquet")
    assert "No row can be drawn" in ask("select", *given, "--random=5", status=1)
    assert "Name one in data.time" in ask(
        "select", *given, "--count=5", "data.ignore=week", status=1
    )
    assert not list(Path("labels").iterdir())


DAYS = np.arange("2026-01-01", "2026-04-03", dtype="M8[D]").astype("M8[s]").astype(float)


@pytest.mark.parametrize(
    ("column", "times", "newest"),
    [
        ("sold_on", DAYS[:-2], "2026-03"),
        ("sold_on", DAYS, "2026-03"),  # April has only begun
        ("sold_on", np.append(DAYS[:-2], 253402214400), "2026-03"),  # a row of the year 9999
        ("sold_on", DAYS[:10], "2026-01-10"),
        ("week", np.arange(1.0, 45), "week 41 to 44"),
        ("month", np.arange(202501.0, 202510), "month 202509"),
    ],
)
def test_the_newest_month(column, times, newest):
    periods = Periods.of(column, times, column == "sold_on")
    assert periods.title(periods.newest(times)) == newest


@pytest.mark.parametrize("measure", ["recall", "precision", "share"])
def test_an_aim_that_holds_is_seldom_called_missed_and_a_remedy_meets_it(classifier, measure):
    """Positives' chances are uniform, so a threshold of 0.2 has a recall of 0.8."""
    random, model = np.random.RandomState(0), classifier.model_.with_threshold(0.2)
    truth = {"recall": 0.8, "precision": 0.5, "share": 0.4}[measure]

    def check(rows, wanted):
        labels = (random.rand(rows) < 0.25).astype(int)
        chances = random.rand(rows) * np.where(labels, 1, 3 / 11)
        found = Predictions(labels, np.c_[1 - chances, chances], np.arange(rows))
        return month_score("", model, found, {measure: wanted}).aim

    assert np.mean([check(200, truth).held is False for _ in range(150)]) <= 0.1
    assert check(4000, truth).held
    missed = check(4000, truth + 0.18)
    reached = getattr(missed.remedy, measure)
    assert missed.held is False
    assert getattr(reached, "value", reached) == pytest.approx(truth + 0.18, abs=0.01)


def test_rarer_positives_need_more_labels(classifier):
    common, rare = (
        labels_to_tell(classifier.model_, np.array([[1 - p, p]]), {"recall": 0.8})[0]
        for p in (0.2, 0.02)
    )
    assert (common, rare) == (285, 2842)  # 57 positives put 0.8 outside the interval of 0.7
