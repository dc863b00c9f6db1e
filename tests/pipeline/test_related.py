"""Related tables in the stages, the labels' cut-offs, `select` and `init`. No Ray starts."""

import shutil
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml

from demo.purchases import purchases
from tabtransformer.cluster.session import RaySession
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import sample_ids
from tabtransformer.labels import cut_offs
from tabtransformer.labels.cut_offs import related_to
from tabtransformer.pipeline import labels as labels_stage
from tabtransformer.pipeline import related, run
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.finetune import BudgetPlan
from tabtransformer.pipeline.finetune_inputs import FinetuneInputs, read_labels
from tabtransformer.pipeline.labels import Labels
from tabtransformer.pipeline.pretrain.stage import PretrainingInputs
from tabtransformer.pipeline.select import select
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import PretrainSettings
from tests.support import SMALL, new_learner

LOG = purchases(150).drop("product_id", "channel")
JANUARY, MARCH, APRIL = "2026-01-01", "2026-03-01", "2026-04-01"
KNOWN = LOG.filter(pl.col("bought_at") < datetime(2026, 1, 1))["customer_id"].unique().sort()
PIPELINE = f"""
name: shop
data:
  as_of: {MARCH}
  related:
    purchases: {{path: purchases.parquet, by: customer_id, time: bought_at}}
  labeled: labels
  label: churned
  positive: "yes"
finetune: {{budgets: [all], backbone: backbone}}
report: {{find_groups: false}}
"""


def load(*overrides):
    return load_pipeline("pipeline.yaml", overrides)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    LOG.write_parquet(folder / "purchases.parquet")
    (folder / "pipeline.yaml").write_text(PIPELINE)
    (folder / "labels").mkdir()
    pipeline = load_pipeline(folder / "pipeline.yaml")
    with RaySession(pipeline.workdir) as ray:
        vocabulary = PretrainingInputs(pipeline, None).stage(ray).build(ray)
    encoders = new_learner(vocabulary.specs(SMALL), PretrainSettings()).model.encoders
    Backbone(vocabulary, encoders, "default").save(folder / "backbone")
    return folder, vocabulary


@pytest.fixture(autouse=True)
def vocabulary(template, tmp_path, monkeypatch):
    shutil.copytree(template[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return template[1]


def label(path, keys=KNOWN[:20], flipped=False, **columns):
    answers = np.where((np.arange(len(keys)) % 2 == 0) ^ flipped, "yes", "no")
    rows = pl.DataFrame({"customer_id": keys, "churned": answers})
    rows.with_columns(**{name: pl.lit(cell) for name, cell in columns.items()}).write_csv(path)


def dated(*overrides):
    """Return how many labels have each cut-off."""
    return dict(Labels.read(load(*overrides), ()).labeled.cut_offs.value_counts().rows())


def counted(keys, days):
    return [
        len(LOG.filter(pl.col("bought_at") < datetime.fromisoformat(day), customer_id=key))
        for key, day in zip(keys, days, strict=True)
    ]


def context(*overrides):
    pipeline = load(*overrides)
    return FinetuneInputs.open(pipeline, read_labels(pipeline, ()), pipeline.backbone_uri)


# The stage


def test_a_rerun_reads_no_event_until_they_change(monkeypatch):
    label("labels/march.csv")
    first = BudgetPlan(context(), "all").inputs
    with monkeypatch.context() as patch:
        patch.setattr(related, "fit_relations", None)
        patch.setattr(cut_offs, "related_columns", None)
        assert BudgetPlan(context(), "all").inputs == first
        assert not run.check(load(), "vocab")
        LOG[::2].write_parquet("purchases.parquet")
        assert run.check(load(), "vocab")
        assert run.check(load(), "pretrain")
        assert run.check(load(), "finetune")
    assert BudgetPlan(context(), "all").inputs != first


def test_a_backbones_relations_are_never_fitted_again(vocabulary, monkeypatch):
    label("labels/march.csv")
    LOG[::2].write_parquet("purchases.parquet")
    monkeypatch.setattr(related, "fit_relations", None)
    pipeline = load("pretrain.continue_from=backbone", "model={width: 16, layers: 1, heads: 2}")
    with RaySession(pipeline.workdir) as ray:
        stage = PretrainingInputs(pipeline, None).stage(ray)
        assert stage.build(ray).relations == vocabulary.relations
    expected = sample_ids(stage.table, vocabulary, 1000, 0)
    np.testing.assert_array_equal(context().unlabeled(1000), expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.categorical=purchases.amount", "in another role than categorical"),
        ("data.related.purchases.time=none", '"time": "bought_at"}. Give it so'),
        ("data.related.again={path: purchases.parquet, by: customer_id}", "without .* 'again'"),
    ],
)
def test_a_pipeline_that_disagrees_with_its_backbone_is_refused(override, message):
    label("labels/march.csv")
    with pytest.raises(UserError, match=message):
        context(override)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.related.purchases.time=bought", "Did you mean 'bought_at'"),
        ("data.as_of=01/03/2026", "no number and no time"),
        ("data.ignore=amount", "Write purchases.amount"),
    ],
)
def test_mistakes_in_columns_are_refused_before_any_event_is_read(override, message):
    with pytest.raises(UserError, match=message):
        run.check(load(override), "pretrain")


def test_related_columns_take_roles_and_can_be_ignored():
    def built(override):
        with RaySession("runs") as ray:
            return PretrainingInputs(load(override), None).stage(ray).build(ray).columns

    assert not [name for name in built("data.ignore=purchases.amount") if "amount" in name]
    assert "purchases.amount.mean" not in built("data.categorical=purchases.amount")
    with pytest.raises(UserError, match=r"Did you mean 'purchases\.amount'"):
        built("data.ignore=purchases.amuont")


def test_hints_name_summaries_with_and_without_labels(cli):
    hints = "finetune.hints={purchases.count: down}", "data.classes=[yes,no]"
    assert cli("finetune", "pipeline.yaml", *hints, "finetune.budgets=0")[0] == 0
    events = "--related=purchases=purchases.parquet", f"--as-of={MARCH}"
    assert cli("predict", "models:/shop-0/1", "keys:purchases", "ranked.csv", *events)[0] == 0
    keys, scores = pl.read_csv("ranked.csv").sort("hint_score", descending=True)
    counts = counted(keys, [MARCH] * len(keys))
    assert (counts == sorted(counts), scores.n_unique() > 10) == (True, True)

    answers = {"customer_id": keys[::3][:40], "churned": ["yes", "no"] + ["yes"] * 19 + ["no"] * 19}
    pl.DataFrame(answers).write_csv("labels/march.csv")
    (check,) = context(*hints).hint_checks()
    assert (check.hint, check.support) == ("purchases.count: down", "borne out")
    for name, message in (("cuont", "nearest is 'purchases.count'"), ("amount", "amount.mean")):
        with pytest.raises(UserError, match=message):
            context(f"finetune.hints.purchases.{name}=up")


# Cut-offs


@pytest.mark.parametrize("column", ["_as_of", "as_of"])
def test_each_label_gets_the_events_before_its_own_cut_off(vocabulary, column):
    label("labels/january.csv", **{column: JANUARY})
    label("labels/march.csv", [*KNOWN[:20], "new"], flipped=True, note="checked")
    table = Labels.read(load(), ()).labeled

    assert sorted(table.cut_offs) == [JANUARY] * 20 + [MARCH] * 21
    counts = related_to(table, vocabulary.relations)["purchases.count"].to_pylist()
    assert counts == counted(table.keys(), table.cut_offs)


def test_old_labels_keep_their_cut_off_when_as_of_moves(caplog):
    caplog.set_level("INFO")
    later = f"data.as_of={APRIL}"
    label("labels/march.csv")
    assert dated() == dated(later) == {MARCH: 20}
    assert f"first seen: '{MARCH}'. A column _as_of" in caplog.text

    label("labels/april.csv", KNOWN[10:40], flipped=True)
    assert dated(later) == {MARCH: 20, APRIL: 30}
    Path("labels/march.csv").unlink()
    assert dated(later) == {APRIL: 30}
    label("labels/renamed-and-corrected.csv", [KNOWN[1], KNOWN[0], *KNOWN[2:20]])
    assert dated("data.as_of=2026-05-01") == {MARCH: 20, APRIL: 30}
    label("labels/renamed-and-corrected.csv", _as_of=JANUARY)
    assert dated(later) == {JANUARY: 20, APRIL: 30}


def test_an_earlier_as_of_is_a_trial_or_else_a_correction_that_is_not_undone_unasked():
    later = f"data.as_of={APRIL}"
    label("labels/march.csv")
    dated()
    label("labels/april.csv", KNOWN[20:50])
    first = dated(later)
    assert dated(f"data.as_of={JANUARY}") == {JANUARY: 50}
    assert dated(later) == first == {MARCH: 20, APRIL: 30}

    assert dated() == {MARCH: 50}
    LOG[::2].write_parquet("purchases.parquet")
    with pytest.raises(UserError, match=f"30 labels .* then used at {MARCH}. If {APRIL} is right"):
        dated(later)
    Path("runs/shop/cut-offs/churned.earlier.parquet").unlink()
    assert dated(later) == first


@pytest.mark.parametrize(
    ("file", "flipped", "message"),
    [("march.csv", True, "Are they corrections, or"), ("copy.csv", False, "may be a copy")],
)
def test_labels_that_may_be_old_or_new_must_state_their_cut_off(file, flipped, message):
    label("labels/march.csv")
    dated()
    label(f"labels/{file}", flipped=flipped, note="later")
    with pytest.raises(UserError, match=message):
        dated(f"data.as_of={APRIL}")
    label(f"labels/{file}", flipped=flipped, _as_of=APRIL)
    assert dated(f"data.as_of={APRIL}")[APRIL] == 20


def test_earlier_dates_beside_the_labels_are_not_passed_over():
    label("labels/march.csv", snapshot=JANUARY, checked_on=APRIL)
    with pytest.raises(UserError, match="'snapshot' holds times before"):
        dated()
    assert dated("data.ignore=snapshot") == {MARCH: 20}


def test_a_label_keeps_its_cut_off_when_its_rows_column_moves_or_it_becomes_a_test_row():
    label("labels/march.csv")
    label("labels/more.csv", KNOWN[20:40])
    own = "data.unlabeled=rows.csv", "data.key=customer_id", "data.as_of=day"
    for day in (MARCH, APRIL):
        pl.DataFrame({"customer_id": KNOWN, "day": day}).write_csv("rows.csv")
        assert dated(*own) == {MARCH: 40}
    label("test.csv", KNOWN[20:40])
    Path("labels/more.csv").unlink()
    assert set(Labels.read(load(*own, "data.test=test.csv"), ()).test.cut_offs) == {MARCH}


def test_a_label_finds_its_row_by_key_and_cut_off():
    days = pl.DataFrame({"day": [datetime(2026, 1, 1), datetime(2026, 3, 1)], "plan": ["a", "b"]})
    KNOWN.to_frame().join(days, how="cross").write_parquet("rows.parquet")
    own = "data.unlabeled=rows.parquet", "data.key=customer_id", "data.as_of=day"
    label("labels/january.csv", day=JANUARY)
    label("labels/march.csv", flipped=True, _as_of=f"{MARCH}T01:00:00+01:00")
    table = Labels.read(load(*own), ()).labeled
    assert set(zip(table.cut_offs, *table.group_texts(["plan"]), strict=True)) == {
        (JANUARY, "a"),
        (MARCH, "b"),
    }
    label("labels/march.csv")
    with pytest.raises(UserError, match="give each label its row's cut-off"):
        Labels.read(load(*own), ())


def test_two_labels_at_one_cut_off_conflict_and_unknown_keys_are_refused():
    label("labels/a.csv", note="one")
    label("labels/b.csv", flipped=True, note="two", _as_of=MARCH)
    with pytest.raises(UserError, match="One row has different labels"):
        dated()
    Path("labels/b.csv").unlink()
    label("labels/a.csv", KNOWN[:20].str.slice(1))
    with pytest.raises(UserError, match=r"All labels .* have no row in purchases"):
        context()
    label("labels/a.csv", [*KNOWN[:20], None])
    with pytest.raises(UserError, match=r"row 22 of .* has no 'customer_id'"):
        context()


def test_keys_that_lost_their_zeros_are_not_taken_for_customers_with_no_events():
    def short(keys):
        return keys.str.slice(3)

    LOG.with_columns(short(pl.col("customer_id"))).write_parquet("purchases.parquet")
    label("labels/a.csv", short(KNOWN).cast(int))
    with pytest.raises(UserError, match=r"leading zeros"):
        context()
    label("labels/a.csv", [*short(KNOWN), "777"])
    assert len(context().labels.labeled) == len(KNOWN) + 1


def test_labels_of_another_cut_off_may_have_other_class_shares(vocabulary, monkeypatch):
    label("labels/january.csv", _as_of=JANUARY)
    label("labels/march.csv", KNOWN[20:50])
    monkeypatch.setattr(labels_stage, "doubt_of_shares", lambda *given: given[4].sum())
    labels = Labels.read(load(), ())
    assert [labels.doubt_of_shares(vocabulary, day) for day in (None, JANUARY)] == [30, 20]


def test_one_keys_labels_never_score_each_other_unless_they_are_later():
    label("labels/january.csv", KNOWN[:40], _as_of=JANUARY)
    label("labels/march.csv", KNOWN[:40], _as_of=MARCH)
    labels = Labels.read(load(), ())
    keys, folds = labels.labeled.keys(), labels.split_by.folds(labels.labeled.labels, 0)
    assert folds
    assert all(set(keys.gather(a)).isdisjoint(keys.gather(b)) for a, b in folds)
    by_time = Labels.read(load("data.time=_as_of"), ())
    ((earlier, later),) = by_time.split_by.folds(labels.labeled.labels, 0)
    assert [set(by_time.labeled.cut_offs.gather(at)) for at in (earlier, later)] == [
        {JANUARY},
        {MARCH},
    ]

    for day, scored in (("2026-02-01", 10), (MARCH, 10), (APRIL, 20)):
        label("test.csv", KNOWN[30:50], _as_of=day)
        assert len(context("data.test=test.csv").labels.test) == scored
    label("test.csv", KNOWN[30:50])  # these may be the old labels, at another cut-off
    assert len(context("data.test=test.csv", f"data.as_of={APRIL}").labels.test) == 10


def test_customers_with_no_events_are_no_repeats_of_each_other():
    label("labels/march.csv", [*KNOWN[:20], *(f"new{n}" for n in range(40))])
    assert sum(len(trial.units) for trial in context().trials(60).each) == 60
    label("test.csv", [*KNOWN[20:30], *(f"newer{n}" for n in range(20))])
    assert len(context("data.test=test.csv").labels.test) == 30


def test_snapshots_with_no_key_are_known_by_the_column_that_joins_their_events():
    label("labels/march.csv", KNOWN[:40], _as_of=MARCH)
    label("test.csv", KNOWN[30:50], _as_of=JANUARY)
    assert len(context("data.unlabeled=labels", "data.test=test.csv").labels.test) == 10


# Rounds


def test_a_round_shows_earlier_events_and_keeps_its_cut_off(vocabulary):
    select(load(f"data.as_of={JANUARY}"), len(KNOWN) - 10, 10, str(Path.cwd() / "labels/1.csv"))
    first = pl.read_csv("labels/1.csv")
    assert first.columns[:5] == ["customer_id", "_label_id", "churned", "_as_of", "purchases.count"]
    assert first["purchases.count"].to_list() == counted(first["customer_id"], first["_as_of"])
    assert first["purchases.latest"].str.starts_with("2025-").all()
    answers = pl.Series(np.where(first["purchases.recency"] > 20, "yes", "no"))
    # A spreadsheet respells the cut-off.
    first.with_columns(churned=answers, _as_of=pl.lit("1/1/26")).write_csv("labels/1.csv")

    select(load(), 60, 5, str(Path.cwd() / "labels/2.csv"))
    second = pl.read_csv("labels/2.csv")
    again = first.join(second, on="customer_id")
    assert "model" in again["_chosen_by"]
    assert (again["_chosen_by"] == again["_chosen_by_right"]).all()
    # These answers come back by key, and stay with that round when a third has the keys too.
    label("labels/answers.csv", second["customer_id"])
    select(load(f"data.as_of={APRIL}"), 60, 0, str(Path.cwd() / "labels/3.csv"))
    labels = Labels.read(load(f"data.as_of={APRIL}"), ())
    table = labels.labeled
    assert set(zip(table.picks.rounds, table.cut_offs, strict=True)) == {(1, JANUARY), (2, MARCH)}
    assert (len(table), len(labels.random)) == (len(KNOWN) + 50, 15)

    # These are new labels, and no conflict with the first round's.
    label("labels/april.csv", first["customer_id"].filter(first["_chosen_by"] == "random"))
    assert dated(f"data.as_of={APRIL}")[APRIL] == 10

    LOG[::2].write_parquet("purchases.parquet")
    Path("labels/april.csv").unlink()
    table = Labels.read(load(), ()).labeled
    counts = related_to(table, vocabulary.relations)["purchases.count"].to_numpy()
    assert counts.sum() < 0.6 * sum(counted(table.keys(), table.cut_offs))


# `init`


@pytest.fixture
def init(cli):
    def init(*arguments):
        Path("new.yaml").unlink(missing_ok=True)
        given = "--label=churned", "--output=new.yaml", "--preset=single-v100"
        status, output, errors = cli("init", *arguments, *given)
        return errors if status else (output, yaml.safe_load(Path("new.yaml").read_text())["data"])

    return init


def test_init_takes_a_file_of_keys_and_labels_and_asks_for_the_cut_off(init):
    label("labels.csv")
    arguments = "labels.csv", "--related=purchases=purchases.parquet"
    assert "timed by 'bought_at'. Give --as-of" in init(*arguments)
    output, data = init(*arguments, f"--as-of={MARCH}")
    assert "They match 100.0% of the rows" in output
    assert ("unlabeled" in data, data["key"], data["as_of"]) == (False, ["customer_id"], MARCH)
    assert not list(Path("runs").glob("*/cut-offs"))


def test_init_joins_a_main_table_a_lookup_and_the_items_of_events(init):
    orders = LOG.with_row_index("order_id").rename({"customer_id": "buyer"})
    orders.write_parquet("orders.parquet")
    items = pl.concat(orders.select("order_id", size=pl.col("amount") * n) for n in (1, 2))
    items.write_parquet("items.parquet")
    regions = pl.Series(["north", "south"]).gather(np.arange(len(KNOWN)) % 2)
    pl.DataFrame({"customer_id": KNOWN, "region": regions}).write_csv("rows.csv")
    pl.DataFrame({"region": ["north", "west"], "shops": [3, 4]}).write_csv("regions.csv")
    related = [f"--related={name}={name}.parquet" for name in ("items", "orders")]
    output, data = init(
        *("--unlabeled=rows.csv", *related, "--related=regions=regions.csv", f"--as-of={MARCH}"),
        *("data.related.orders.by={customer_id: buyer}", "data.ignore=orders.amount"),
    )
    assert {name: {**own, "path": 0} for name, own in data["related"].items()} == {
        "orders": {"path": 0, "by": {"customer_id": "buyer"}, "time": "bought_at"},
        "regions": {"path": 0, "by": "region"},
        "items": {"path": 0, "by": "order_id", "time": "none", "of": "orders"},
    }
    assert (data["key"], data["categorical"]) == (["customer_id"], ["region"])
    assert data["ignore"] == ["orders.amount"]
    assert f"They match {(regions == 'north').mean():.1%} of the rows" in output
    assert "items.size.mean" in run.vocab(load_pipeline("new.yaml")).columns
