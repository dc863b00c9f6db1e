"""`init` with no label, `init --backbone`, and the commands that they suggest. No Ray starts."""

import re
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from demo.purchases import purchases
from tabtransformer import TabTransformerClassifier, load_model
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.registry.store import Store
from tests.support import customers, register, remarks, write_shards

ROWS = customers(600, seed=3).with_columns(id=pl.format("c{}", pl.int_range(600)))
QUICK = "report={draws: 1, baselines: [linear, single_column], analyses: false}"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch, backbone):
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "shards", ROWS.drop("churned").iter_slices(300))
    backbone.save("backbone")


@pytest.fixture
def done(cli):
    def done(*arguments):
        status, output, errors = cli(*arguments)
        assert status == 0, errors
        return output

    return done


def suggested(output):
    lines = re.findall(r"^(?:Next|Then): tabtransformer (.*)", output, re.MULTILINE)
    return list(map(shlex.split, lines))


def test_with_no_label_it_only_pretrains(cli, done):
    output = done("init", "--unlabeled=shards", "--name=shop", "--preset=single-v100")
    assert "which registers shop-backbone." in output
    assert "--backbone models:/shop-backbone@champion" in output
    assert suggested(output) == [["run", "pipeline.yaml"]]
    pipeline = load_pipeline("pipeline.yaml")
    assert (pipeline.ends_at_backbone, pipeline.data.ignore) == (True, ("id",))
    for stage in (["finetune"], ["report"], ["select", "--count=5", "--output=round.csv"]):
        status, _, errors = cli(*stage, "pipeline.yaml")
        assert (bool(status), "data.label" in errors) == (True, True), errors


def test_a_column_of_the_champion_is_the_label_and_run_does_not_pretrain(done, backbone):
    store = Store.for_pipeline(None, str(Path("runs/shop").absolute()))
    store.promote(store.resolve(register(store, "shop", backbone)))
    ROWS[:60].drop("autopay").write_csv("shop.csv")
    output = done("init", "shop.csv", "--label=tenure", "--backbone=models:/shop-backbone", QUICK)
    assert re.search(r"tenure +number +left out .* the label, regression, masked", output), output
    pipeline = load_pipeline("pipeline.yaml", ["finetune.budgets=all"])
    data = pipeline.data
    assert pipeline.name == "shop-tenure"
    assert pipeline.backbone_uri == "models:/shop-backbone@champion"
    assert (data.categorical, data.numeric) == (("plan", "region"), ("spend",))
    assert data.ignore == ("autopay",)
    (command,) = suggested(output)
    done(*command, "finetune.budgets=all")
    assert Path("runs/shop-tenure/report.html").exists()
    assert not Path("runs/shop-tenure/checkpoints").exists()

    uri, new = "models:/shop-tenure-all@champion", ROWS[300:]
    assert load_model(uri).lineage["backbone"] == "models:/shop-backbone/1"
    outputs = []
    for rows in (new, new.with_columns(tenure=pl.lit("?")), new.drop("tenure", "autopay")):
        rows.write_csv("new.csv")
        done("predict", uri, "new.csv", "scores.csv", "--explain=3", "--interval")
        outputs.append(Path("scores.csv").read_text())
    assert (len(set(outputs)), "tenure" in outputs[0]) == (1, False)
    new.drop("autopay").write_csv("new.csv")
    assert "RMSE" in done("evaluate", uri, "new.csv")


def test_a_round_neither_shows_nor_uses_the_column(done):
    def handed_out(name, shards):
        write_shards(Path(name, "shards"), shards.drop("churned").iter_slices(300))
        flags = "--label=autopay", "--backbone=backbone", "--key=id", f"--output={name}/p.yaml"
        select, run = suggested(done("init", f"--unlabeled={name}/shards", *flags, QUICK))
        assert run == ["run", f"{name}/p.yaml"]
        for number in (1, 2):
            done(*select[:-1], file := f"{name}/labels/{number}.parquet")
            rows = pl.read_parquet(file)
            assert rows["autopay"].count() == 0
            truth = rows.select("id").join(ROWS, "id", maintain_order="left")["autopay"]
            rows.with_columns(truth).write_parquet(file)
        return rows["id"].to_list()

    assert handed_out("with", ROWS) == handed_out("without", ROWS.drop("autopay"))


def test_the_backbones_own_file_serves_a_label_among_its_roles():
    Path("p.yaml").write_text("name: shop\ndata: {numeric: [spend, tenure], label: spend}")
    with pytest.raises(ValueError, match=r"name that in finetune\.backbone"):
        load_pipeline("p.yaml")
    assert load_pipeline("p.yaml", ["finetune.backbone=backbone"]).data.numeric == ("tenure",)


def test_text_and_related_tables_are_taken_from_the_backbone(cli, done):
    log = purchases(120).drop("product_id")
    keys = log["customer_id"].unique().sort()
    rows = remarks(len(keys)).select("remark", "angry", "plan").with_columns(keys)
    link = {"rows": log, "by": "customer_id", "time": "bought_at"}
    fitted = TabTransformerClassifier(head="linear", text=["remark"], as_of="2026-03-01")
    fitted.fit(rows, pl.Series("y", np.arange(len(rows)) % 2), related={"purchases": link})
    fitted.backbone_.pretraining = {"restored": {}}  # as after pretraining in memory: no curves
    fitted.backbone_.save("events")
    log.write_parquet("log.parquet")
    rows.write_parquet("labels.parquet")
    given = ["init", "labels.parquet", "--label=angry", "--backbone=events", QUICK]
    assert "Give --related purchases=PATH." in cli(*given)[2]
    assert "no related table 'log', only 'purchases'" in cli(*given, "--related=log=log.parquet")[2]
    given.append("--related=purchases=log.parquet")
    assert "Give --as-of" in cli(*given)[2]
    (command,) = suggested(done(*given, "--as-of=2026-03-01", "finetune.budgets=50"))
    data = load_pipeline("pipeline.yaml").data
    assert (data.text, data.related["purchases"].time) == (("remark",), "bought_at")
    done(*command)
    model = load_model("models:/labels-50@champion")
    predicted = model.predict(rows.drop("angry"), related={"purchases": log}, as_of="2026-03-01")
    assert (predicted == rows["angry"].to_numpy()).mean() > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("labels.csv", "Say which column to predict, with --label"),
        ("--unlabeled=shards --backbone=backbone", "Say what to predict: --label"),
        ("labels.csv --label=churned --backbone=backbone", "--unlabeled PATH --key COLUMN"),
        ("labels.csv --label=churned --backbone=backbone --related=a=shards", "without the rel"),
        (
            "labels.csv --label=churned --backbone=models:/a-backbone --name=a",
            "with --name",
        ),
    ],
)
def test_mistakes_are_named(cli, arguments, message):
    ROWS.select("id", "churned").write_csv("labels.csv")
    status, _, errors = cli("init", *arguments.split())
    assert (bool(status), message in errors, Path("pipeline.yaml").exists()) == (True, True, False)
