"""`evaluate`, and what `predict` says of drift."""

import re
from pathlib import Path

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from tabtransformer import TabTransformerClassifier, TabTransformerRegressor
from tests.support import customers, write_shards

ROWS = customers(1200, seed=3)


@pytest.fixture(scope="module")
def model(backbone):
    rows = customers(100)
    return TabTransformerClassifier(backbone).fit(rows, rows["churned"]).model_


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    model.save("model")


def predict(cli, *frames):
    status, _, errors = cli("predict", "model", write_shards(Path("new"), frames), "out.csv")
    assert status == 0, errors
    return " ".join(errors.split())


@pytest.mark.parametrize("one_shard", [False, True])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (pl.col("spend") * 100, "'spend' tends to be higher"),
        (pl.lit(None, pl.Int64).alias("tenure"), "so it has gone empty"),
        (pl.col("plan").replace({"basic": "pro", "plus": "pro"}), "'plan' is 'pro' in 7"),
    ],
)
def test_drift_is_named_also_in_one_shard_of_many(cli, change, words, one_shard):
    shards = list(ROWS.iter_slices(120))
    changed = [
        s.with_columns(change) if i == 4 or not one_shard else s for i, s in enumerate(shards)
    ]
    errors = predict(cli, *changed)
    assert words in errors
    assert ("part-004.parquet" in errors) == one_shard
    assert errors.count("' is ") + errors.count("' tends") == 1


@pytest.mark.parametrize(
    "shards", [[ROWS], [ROWS[:1]], ROWS[:300].iter_slices(7), ROWS.sort("spend").iter_slices(300)]
)
def test_the_same_table_gives_no_warning_however_it_is_cut(cli, shards):
    assert "drifted" not in predict(cli, *shards)


@pytest.mark.parametrize("order", ["plan", "tenure", "spend"])
@pytest.mark.parametrize("change", [pl.col("spend") * 100 + 500, pl.col("spend") * 0 - 999])
def test_a_broken_file_is_named_among_sorted_ones(cli, order, change):
    shards = list(ROWS.sort(order).iter_slices(120))
    assert "drifted" not in predict(cli, *shards)
    shards[4] = shards[4].with_columns(change)
    (line,) = re.findall(r"'\w+' (?:tends|is) .*?, in \S+(?: and \d+ more)?", predict(cli, *shards))
    assert re.fullmatch(r"'spend' .*part-004.parquet", line)


def test_files_sorted_by_a_rare_value_are_no_drift(cli):
    rows = ROWS.sort(pl.col("region") == 31, maintain_order=True)
    assert "drifted" not in predict(cli, rows[:540], rows[540:1080], rows[1080:])


@pytest.mark.parametrize("command", ["predict", "embed", "evaluate"])
def test_far_numbers_are_counted(cli, command):
    def said(rows):
        write_shards(Path("new"), rows.iter_slices(400))
        output = [] if command == "evaluate" else ["out.parquet"]
        return " ".join(cli(command, "model", "new", *output)[2].split())

    assert "far outside" not in said(ROWS)
    broken = ROWS.with_columns(ROWS["spend"].clone().scatter([3, 500, 900], [-999.0, 1e9, 1e9]))
    assert "spend: 3, such as -999" in said(broken)


def test_a_model_that_never_says_yes_says_so(cli, backbone):
    rows = customers(300)
    TabTransformerClassifier(backbone).fit(
        rows, pl.int_range(300, eager=True) % 20 == 0
    ).model_.save("model")
    assert "never predicts True: 0 of 1,200 rows" in predict(cli, ROWS)
    assert "never" not in cli("predict", "model", "new", "out.csv", "--threshold=0.05")[2]


def test_evaluate_scores_all_rows_and_each_value(cli, model):
    rows = ROWS.with_columns(ROWS["churned"].scatter(0, None))
    rows.write_csv("new.csv", separator=";")
    status, output, errors = cli("evaluate", "model", "new.csv", "--by=plan", "--separator=;")
    assert (status, "Left out 1 rows" in errors) == (0, True), errors
    for name, own in {"All rows": rows[1:], "plus": rows[1:].filter(plan="plus")}.items():
        found = re.search(rf"{name} +([\d,]+) +(\d+) +(\S+) \((\S+) to (\S+)\)", output)
        assert found.groups()[:2] == (f"{len(own):,}", str((own["churned"] == "yes").sum()))
        auc = roc_auc_score(own["churned"], model.predict_proba(own)[:, 1])
        assert float(found[4]) < auc < float(found[5])
        assert float(found[3]) == pytest.approx(auc, abs=0.005)
    assert "of the flags are right" in output


def test_evaluate_counts_a_group_once_and_refuses_mistakes(cli, backbone):
    rows = ROWS[:60].with_columns(id=pl.int_range(60), y=pl.col("tenure").fill_null(0) * 1.5)
    TabTransformerRegressor(backbone).fit(rows[:30], rows["y"][:30]).model_.save("model")
    pl.concat([rows[30:]] * 20).write_parquet("new.parquet")

    def width(*flags):
        low, high = re.search(
            r"\((\S+) to (\S+)\)", cli("evaluate", "model", "new.parquet", *flags)[1]
        ).groups()
        return float(high) - float(low)

    assert width("--group=id") > 3 * width()
    rows.with_columns(pl.col("spend") * 2).write_parquet("new.parquet")
    for flag, words in {
        "--label=z": "lacks the column 'z'",
        "--by=id": "at most 50 values",
        "--by=pln": "Did you mean 'plan'",
        "--threshold=0.3": "needs a label of two classes",
    }.items():
        status, _, errors = cli("evaluate", "model", "new.parquet", flag)
        assert (status, words in errors) == (1, True), errors
