"""A refresh of the backbone, with one worker in this process."""

import os
import shutil
import sqlite3
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from deltalake import write_deltalake

from tabtransformer import load_backbone
from tabtransformer.cluster import process
from tabtransformer.data.reading import read_picked
from tabtransformer.features.counting import tagged_in
from tabtransformer.features.encoding import frame_ids
from tabtransformer.pipeline import run as stages
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.pretrain import new_rows, stage
from tabtransformer.pipeline.pretrain.continuation import what_is_new
from tests.pipeline import test_pretrain
from tests.pipeline.test_related import LOG
from tests.stored.test_workdirs import ARCHIVES
from tests.stored.write_workdirs import unpack
from tests.support import customers

workers = test_pretrain.workers

PIPELINE = """
name: till
data: {unlabeled: shards, label: churned, ignore: [row]}
model: {width: 8, layers: 1, heads: 2}
pretrain: {steps: 12, batch_size: 64, checkpoint_every: 2}
"""


def month(number, rows=300):
    """Return rows in time order: four weeks, and 28 days."""
    days = np.arange(rows) * 28 // rows
    return customers(rows, seed=number).with_columns(
        week=4 * number + days // 7 + 0.5,
        day=pl.Series([datetime(2026, number, 1 + day) for day in days]),
        row=1000 * number + np.arange(rows),
    )


def load(*overrides):
    store = [f"tracking_uri=sqlite:///{os.getcwd()}/store/mlflow.db"] * os.path.isdir("store")
    return load_pipeline("pipeline.yaml", [*store, *overrides])


def news(*overrides):
    return what_is_new(load(*overrides))


def refreshed(*overrides):
    outcome = stages.pretrain(load(*overrides), None, news(*overrides))
    return load_backbone(outcome.backbone, outcome.store.uri)


def mix_of(*overrides):
    """Return the `row` of those that a refresh would hold out, and of those it would train on."""
    inputs = news(*overrides).inputs(load(*overrides), None)
    with stage.RaySession("runs/till") as ray:
        growth = inputs.stage(ray)
        mix = inputs.pretraining(growth.table, growth.build(ray), ray).mix
    pieces = mix.table.row_groups
    rows = np.concatenate([b["row"] for piece in pieces for b in read_picked(piece, ["row"])])
    return mix.new_rows, rows[: mix.held_out], rows[mix.held_out :]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return tmp_path_factory.mktemp("till") / "project"


@pytest.fixture
def first(template, tmp_path, monkeypatch):
    """A project whose backbone has seen three months. Its work directory is gone."""
    if not template.exists():
        (template / "shards").mkdir(parents=True)
        (template / "store").mkdir()
        monkeypatch.chdir(template)
        (template / "pipeline.yaml").write_text(PIPELINE)
        for number in (1, 2, 3):
            month(number).write_parquet(f"shards/{number}.parquet")
        assert str(news()) == "There is no backbone yet, so one is pretrained."
        refreshed()
        shutil.rmtree("runs")
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return news().latest


def rewrite(*frames):
    shutil.rmtree("shards")
    os.mkdir("shards")
    pl.concat(frames).write_parquet("shards/all.parquet", row_group_size=250)


def test_a_new_month_is_learned_once_and_resumes_exactly(first, workers):
    assert (bool(news()), str(news())) == (False, "Nothing is new since models:/till-backbone/1.")
    april = month(4).with_columns(pl.col("plan").replace("team", "family"), coupon=pl.col("spend"))
    april.write_parquet("shards/4.parquet")
    assert str(news()) == (
        "New since models:/till-backbone/1: 1 new shard (300 more rows); the new column 'coupon'."
    )
    found = news()
    workers.at = {2: lambda group: setattr(group, "stop_wanted", True)}
    with pytest.raises(process.Terminated):
        refreshed()
    second = refreshed()
    assert (second.source, second.lineage["new_rows"]) == ("models:/till-backbone/2", "300")
    assert second.pretraining["curves"]["mlm_loss"][-1][0] == 12 // 3
    shutil.rmtree("runs")
    other = load("name=unbroken")
    assert load_backbone(*_place(stages.pretrain(other, None, found))).digest == second.digest

    features = dict(zip(second.vocabulary.names, second.vocabulary.features, strict=True))
    assert {own.id_counts.sum() for own in features.values()} == {1200}
    assert features["plan"].values[-1] == "family"
    old, places = month(2), [second.vocabulary.names.index(n) for n in first.vocabulary.names]
    ids = frame_ids(old.with_columns(coupon=None), second.vocabulary)[:, places]
    np.testing.assert_array_equal(ids, frame_ids(old, first.vocabulary))
    weeks = april[:1].drop("week").join(april.select("week").unique(), how="cross")
    assert len(np.unique(second.embed(weeks), axis=0)) == 4
    assert len(np.unique(first.embed(weeks), axis=0)) == 1
    starts = workers.starts
    assert (refreshed().source, workers.starts) == (second.source, starts)


def _place(outcome):
    return outcome.backbone, outcome.store.uri


def test_rewritten_rows_are_new_only_if_they_differ(first):
    rows = pl.concat(map(month, (1, 2, 3)))
    rewrite(rows.sample(fraction=1, shuffle=True, seed=0))
    assert not news()
    rewrite(rows.with_columns(pl.col("plan").gather([*range(1, 900), 0])))  # no count changes
    assert "1 new shard, 3 removed shards (as many rows)" in str(news())
    rewrite(rows.with_columns(coupon=pl.col("spend")))
    assert str(news()).endswith(": the new column 'coupon'.")


@pytest.mark.parametrize("is_large", [False, True])
def test_the_new_rows_of_a_table_that_is_rewritten_whole_are_found(first, monkeypatch, is_large):
    held_before = first.seen.held_out
    rewrite(*map(month, (1, 2, 3)), month(4, 100))
    if is_large:
        monkeypatch.setattr(type(first.seen), "is_complete", False)
    count, held_out, trained = mix_of()
    assert count == 100
    assert not set(held_out) & set(trained)
    assert 0.2 < (trained > 4000).mean() < 0.3
    assert set(trained // 1000) == {1, 2, 3, 4}
    if not is_large:  # so the backbone has never trained on a row that is held out
        old = pl.concat(map(month, (1, 2, 3))).filter(pl.col("row").is_in(held_out.tolist()))
        assert len(old) == 45
        assert set(new_rows.hashes_of([frame_ids(old, first.vocabulary)])) == set(held_before)


def test_a_corrected_and_a_removed_shard_are_counted_as_they_now_are(first):
    os.remove("shards/1.parquet")
    plan = pl.when(pl.col("row") < 2010).then(pl.lit("family")).otherwise("plan")
    month(2).with_columns(plan=plan).write_parquet("shards/2.parquet")
    assert "1 rewritten shard, 1 removed shard (300 fewer rows)" in str(news())
    second = refreshed()
    assert second.lineage["new_rows"] == "10"
    assert {own.id_counts.sum() for own in second.vocabulary.features} == {600}
    rows = pl.concat([month(1), month(3)])
    assert np.isfinite(second.audit(rows).to_numpy()).all()
    filled = second.impute(rows.with_columns(week=pl.lit(None, pl.Float64)))
    assert filled["week"].min() >= 8.5


def test_other_settings_need_a_new_backbone(first):
    for override, reason in {
        "model.layers=2": "it has model.layers=1",
        "data.numeric=region": "it has 'region' in another role than numeric",
        "data.ignore=[row, spend]": "it has 'spend', which the pipeline leaves out",
        "data.label=plan": "the label 'plan' is among its features",
    }.items():
        assert news(override).afresh == reason
    assert not news("pretrain.steps=99", "data.categorical=plan", "seed=3")


def test_a_table_that_lost_a_column_is_pretrained_afresh_once(first):
    rewrite(month(1).drop("tenure"))
    assert "the table no longer has 'tenure'. One is pretrained afresh." in str(news())
    assert "continued_from" not in refreshed().lineage
    assert not news()


def test_a_lake_and_a_query_are_compared_by_their_rows(first):
    rows = pl.concat(map(month, (1, 2, 3)))
    write_deltalake("lake", rows)
    assert not news("data.unlabeled=lake")
    write_deltalake("lake", month(4), mode="append")
    assert "the snapshot " in str(news("data.unlabeled=lake"))
    assert mix_of("data.unlabeled=lake")[0] == 300

    query = "data.unlabeled={uri: 'sqlite:///till.db', query: select * from till}"
    with sqlite3.connect("till.db") as database:
        rows.to_pandas().to_sql("till", database, index=False)
    assert not news(query)
    with database:
        database.execute("update till set plan = 'family' where row < 1007")
    database.close()
    assert "changed rows (as many rows)" in str(news(query))
    assert mix_of(query)[0] == 7


def test_events_are_new_only_if_they_change_a_row(first):
    link = "{path: purchases.parquet, by: customer_id, time: bought_at}"
    shop = "name=shop", f"data={{as_of: 2026-01-01, related: {{purchases: {link}}}}}"
    shop += "data.unlabeled=[]", "data.ignore=[]"
    early = LOG.filter(pl.col("bought_at") < datetime(2026, 1, 1))
    early.write_parquet("purchases.parquet")
    assert refreshed(*shop).source == "models:/shop-backbone/1"
    early.reverse().write_parquet("purchases.parquet")
    assert not news(*shop)
    LOG.write_parquet("purchases.parquet")
    assert f"{len(LOG) - len(early):,} more rows in purchases" in str(news(*shop))
    assert (refreshed(*shop).source, bool(news(*shop))) == ("models:/shop-backbone/1", False)
    later = *shop, "data.as_of=2026-03-01"
    assert "data.as_of is now 2026-03-01" in str(news(*later))
    assert refreshed(*later).lineage["continued_from"] == "models:/shop-backbone/1"
    assert not news(*later)
    LOG.with_columns(till=1).write_parquet("purchases.parquet")
    assert news(*later).afresh == "its summaries of purchases lack 'till'"


@pytest.mark.parametrize("archive", ARCHIVES[:2], ids=["0.1", "0.2"])
def test_a_backbone_of_an_earlier_release_is_refreshed(archive, tmp_path, monkeypatch):
    unpack(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert not news("workdir=finished")
    (path,) = load().data.source("unlabeled").paths
    shards = sorted(tmp_path.joinpath(path).iterdir())
    shutil.copy(shards[0], added := shards[0].with_name(f"0-{shards[0].name}"))
    assert "1 new shard" in str(found := news("workdir=finished"))
    added.unlink()
    os.utime(shards[0])
    assert not news("workdir=finished")
    if archive == ARCHIVES[0]:
        shutil.copy(shards[0], added)
        assert refreshed("workdir=finished").lineage["continued_from"] == found.backbone
        assert not news("workdir=finished")


def test_a_backbone_knows_which_columns_count_up(first):
    assert tagged_in(refreshed().lineage) == ["day", "week"]
