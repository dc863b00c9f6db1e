"""Which version is the champion, and labels that predate a column, on a real MLflow store."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tabtransformer import load_model
from tabtransformer.evaluation.champion import AUC_MARGIN, is_probably_worse
from tabtransformer.evaluation.metrics import Predictions, TrialPredictions
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.finetune_inputs import read_labels
from tabtransformer.registry.runs import Experiment
from tabtransformer.registry.store import Store
from tests.support import customers, fill_in, pretrained_backbone, register, write_shards

PIPELINE = """
name: churn
data: {unlabeled: shards, labeled: labels, label: churned, key: id, positive: 'yes'}
finetune: {budgets: [all], head: linear}
report: {draws: 1, baselines: [], analyses: false, find_groups: false}
"""
ROWS = customers(1200, seed=7).with_row_index("id").with_columns(day=pl.col("id") // 100)
WIDER = ROWS.with_columns(channel=pl.format("c{}", pl.col("id") % 3))


@pytest.fixture(scope="module")
def wider_backbone():
    return pretrained_backbone(WIDER.drop("id", "day", "churned"))


@pytest.fixture
def store(tmp_path, monkeypatch, backbone):
    monkeypatch.chdir(tmp_path)
    Path("p.yaml").write_text(PIPELINE)
    Path("labels").mkdir()
    write_shards(Path("shards"), [ROWS.drop("churned")])
    register(store := Store.for_pipeline(None, str(tmp_path / "runs/churn")), "churn", backbone)
    return store


@pytest.fixture
def finetune(store, cli):
    """Returns the champion's number, and all that the run said."""

    def finetune(*overrides):
        status, output, errors = cli("finetune", "p.yaml", *overrides)
        assert status == 0, errors
        return store.champion("churn-all").number, output + errors

    return finetune


@pytest.fixture
def select(cli):
    def select(name, *arguments):
        status, _, errors = cli("select", "p.yaml", f"--output=labels/{name}", *arguments)
        assert status == 0, errors
        return fill_in(f"labels/{name}", ROWS, "churned")

    return select


def give_labels(rows, are_noise=False):
    rows = rows.with_columns(pl.col("churned").shuffle(0)) if are_noise else rows
    rows.select("id", "churned").write_parquet("labels/given.parquet")


def test_equals_mostly_tie_and_a_clearly_worse_model_mostly_loses():
    random, units = np.random.RandomState(0), np.arange(100)

    def share_lost(noise):
        lost = 0
        for _ in range(200):
            signal = random.randn(100)
            labels = (signal + random.randn(100) / 2 > 0.8).astype(int)
            scores = (signal + each * random.randn(100) for each in (noise, 0.5))
            ours, theirs = (
                TrialPredictions([Predictions(labels, np.c_[-each, each], units)])
                for each in scores
            )
            lost += is_probably_worse(ours.minus(theirs, "auc"), AUC_MARGIN)
        return lost / 200

    assert 0.12 < share_lost(0.5) < 0.27
    assert share_lost(1.2) > 0.85  # an AUC of 0.78 against 0.89


def test_on_validation_rows_the_worse_loses_the_fresher_wins_a_tie_and_a_user_has_the_last_word(
    store, finetune, cli
):
    customers(300, seed=4).write_parquet("validation.parquet")
    held = "data.validation=validation.parquet"
    give_labels(ROWS[:80], are_noise=True)
    assert finetune()[0] == 1
    give_labels(ROWS[:80])
    champion, said = finetune()
    assert (champion, "Version 2 was not judged" in said) == (1, True)
    assert finetune(held)[0] == 2  # the same version, now with rows to judge it on
    give_labels(ROWS[:79], are_noise=True)
    champion, said = finetune(held)
    assert champion == 2
    assert re.search(r"Champion: +models:/churn-all/2. Version 3 lost to version 2: AUC -0", said)
    give_labels(ROWS[:80])
    assert finetune(held, "finetune.threshold={recall: 0.9}")[0] == 4
    listed = cli("models", "p.yaml")[1]
    assert re.search(r"all/2 .* beat version 1: AUC \+0.* on 300 validation labels", listed)
    assert re.search(r"all/4 .* champion +0\.\d+ \(recall 0\.9\) .* tied with version 2", listed)

    assert "It is pinned" in cli("promote", "models:/churn-all/3")[1]
    champion, said = finetune(held, "seed=1")
    assert (champion, "but a user has pinned version 3" in said) == (3, True)
    assert cli("promote", "models:/churn-all/latest")[0] == 0
    assert finetune(held, "seed=2")[0] == 6
    store.client.set_registered_model_alias("churn-all", "champion", "2")  # as in MLflow's page
    assert finetune(held, "seed=3")[0] == 2


def test_random_rows_keep_their_sides_and_judge_only_versions_of_earlier_rows(
    store, finetune, select
):
    def sides():
        labels = read_labels(load_pipeline("p.yaml", timed), ())
        return [
            {*rows.picks.label_ids}
            for rows in (labels.for_the_contest, labels.random_for_the_report)
        ]

    timed = ["data.time=day"]
    give_labels(ROWS[:60], are_noise=True)
    finetune(*timed)
    give_labels(ROWS[:60])
    assert finetune(*timed)[0] == 1  # version 2 waits for rows to be judged on
    select("1.csv", "--random=80", *timed)
    contest, report = sides()
    assert (len(contest), len(report), contest & report) == (40, 40, set())
    pl.read_csv("labels/1.csv")[::-1][:70].write_csv("labels/1.csv")
    select("2.csv", "--random=31", *timed)
    now = sides()
    assert (len(now[0] & contest), len(now[1] & report), len(now[0] ^ now[1])) == (35, 35, 101)

    give_labels(pl.concat([ROWS[:60], ROWS.filter(day=11)[:1]]))  # as late as any random row
    champion, said = finetune(*timed)
    assert "Version 3 was not judged: no random labels are new both" in said
    assert champion == 2
    assert re.match("beat version 1: .* on 5. random", store.champion("churn-all").tags["contest"])


@pytest.mark.slow
def test_a_network_that_stopped_early_on_the_validation_rows_has_no_edge(finetune):
    customers(100, seed=4).write_parquet("validation.parquet")
    give_labels(ROWS[:60], are_noise=True)
    finetune()
    give_labels(ROWS[:60])
    mlp = "finetune.head=mlp", "finetune.max_epochs=2", "data.validation=validation.parquet"
    champion, said = finetune(*mlp)
    assert (champion, "it stopped early on data.validation" in said) == (1, True)


def gain_a_column(store, wider_backbone, rows):
    write_shards(Path("shards"), [rows.drop("churned")])
    with Experiment(store, "churn").run("pretrain", "wider", {}) as run:
        run.register("churn-backbone", wider_backbone)


def test_a_version_that_needs_a_new_column_waits_for_the_user(
    store, finetune, select, wider_backbone
):
    select("1.csv", "--count=40", "--random=80")
    finetune()
    gain_a_column(store, wider_backbone, WIDER)
    champion, said = finetune()
    assert (champion, "but it needs the column 'channel'" in said) == (1, True)
    assert finetune("data.ignore=channel")[0] == 3
    assert len(load_model("models:/churn-all@champion").predict(ROWS)) == len(ROWS)


@pytest.mark.parametrize("labels", ["round", "file", "keyed file", "empty cells"])
def test_labels_that_predate_a_column_give_a_model_without_it(
    store, finetune, select, wider_backbone, labels, cli
):
    rows = WIDER[600:]  # the older half has left the shards
    if labels == "round":
        select("1.csv", "--count=40")
    else:
        ROWS[580:620].drop(["id"] * (labels == "file")).write_csv("labels/given.csv")
    if labels == "empty cells":
        rows = WIDER.with_columns(pl.when(pl.col("id") > 700).then("channel"))
    gain_a_column(store, wider_backbone, rows)
    assert "do without the new column 'channel'" in finetune()[1]
    model = load_model("models:/churn-all/1")
    assert (model.lineage["labels"], len(model.predict(ROWS))) == ("40", len(ROWS))
    assert len(select("2.csv", "--count=5")) == 5
    if labels == "file":  # a column that was always there is no new one
        ROWS[580:620].drop("id", "spend").write_csv("labels/given.csv")
        assert cli("finetune", "p.yaml")[0] == 1
