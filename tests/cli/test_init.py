import re
from pathlib import Path

import polars as pl
import pytest

from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.init_codes import is_named_as_a_code
from tabtransformer.pipeline.labels import Labels
from tests.support import customers, vocabulary_of, write_shards

ROWS = customers(2000).with_columns(key=pl.format("0{}", pl.int_range(2000)))
LABELS = ROWS[::-7].select("key", "churned")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "shards", ROWS.drop("churned").iter_slices(700), row_group_size=300)


def init(cli, rows, *arguments):
    rows.write_csv("labels.csv")
    return cli("init", "labels.csv", "--label=churned", *arguments)


def test_each_column_is_shown_with_its_type_role_counts_and_reason(cli):
    status, output, errors = init(cli, ROWS[:300], "--unlabeled=shards", "--preset=single-v100")
    assert (status, errors) == (0, "Warning: Left out as ids: 'key'.\n")
    tenure = ROWS["tenure"]
    for line in (
        "plan text categorical 4 0 values that repeat",
        "autopay boolean categorical 2 0 values that repeat",
        f"tenure number numeric {tenure.drop_nulls().n_unique()} {tenure.null_count()} numbers",
        "key text left out 2,000 0 values hardly repeat: an id or free text",
        "churned text left out 2 0 the label, binary",
        "2,000 rows; 300 labels.",
    ):
        assert line in re.sub(" +", " ", output)
    pipeline = load_pipeline("pipeline.yaml")
    assert (pipeline.compute.gpu, pipeline.pretrain.shuffle_rows) == (True, 1048576)


def test_it_warns_of_a_scattered_id_and_of_each_kind_of_giveaway(cli):
    left = pl.col("churned") == "yes"
    rows = ROWS[:300].with_columns(
        account=pl.int_range(300) * 7919 % 100_003,
        status=pl.when(left).then(pl.lit("closed")).otherwise(pl.lit("open")),
        refund=pl.when(left).then("spend"),
    )
    errors = init(cli, rows)[2]
    assert "No value of 'account' repeats" in errors
    assert re.findall(r"'(\w+)' alone gives the label away", errors) == ["refund", "status"]


def test_a_code_is_told_from_a_quantity_by_its_name():
    codes = """store_id storeId StoreID STOREID zip ZipCode zip5 postcode billing.zip product_code
        id_assessment diag_code_2 store store_nbr MGR_ID TrafficType sku"""
    others = """age year paid valid humid Android bid amount store_count n_store stores zip_income
        visits_per_store orders_by_zip lines_of_code week_number month_id date_key campaign price
        products_number number_outpatient id_count distinct_sku code_length quantity 7"""
    assert [name for name in codes.split() if not is_named_as_a_code(name)] == []
    assert [name for name in others.split() if is_named_as_a_code(name)] == []


def test_codes_that_look_like_numbers_are_listed_as_categories(cli):
    n = pl.int_range(2000)
    rows = ROWS.with_columns(
        store_id=pl.when(n % 9 > 0).then(n % 40 + 300),
        zip=(n % 23 * 1000 + 10_001).cast(pl.Float64),
        customer_id=n // 2 * 7919,  # hardly repeats
        shop_id=n // 10,  # with `visit`, the key
        visit=n % 10,
        size_code=n % 30,
        risk_category=n % 20 / 4,
        region_id=n % 3,
    )
    rows.drop("churned").write_parquet("all.parquet")
    flags = "--unlabeled=all.parquet", "--key=shop_id", "--key=visit", "--preset=single-v100"
    flags += ("data.numeric=Size_Code",)
    status, output, errors = init(cli, rows[::7].select("shop_id", "visit", "churned"), *flags)
    assert (status, "seem to be codes: 'store_id', 'zip'. " in errors) == (0, True), errors
    assert re.findall(r"'(\w+)' seems to be a code, but", errors) == ["customer_id"]
    assert re.search(r"store_id +number +categorical +40 +223 +a code", output), output
    data = load_pipeline("pipeline.yaml").data
    assert {"store_id", "zip", "region_id"} <= set(data.categorical)
    assert {"customer_id", "size_code", "risk_category"} <= set(data.numeric)
    assert "shop_id" not in (*data.categorical, *data.numeric)


@pytest.mark.parametrize("typed", ["PRO", "pro.", "\uff50\uff52\uff4f"])
def test_it_warns_of_a_category_typed_in_two_ways(cli, typed):
    errors = init(cli, pl.concat([ROWS[:300], ROWS[300].with_columns(plan=pl.lit(typed))]))[2]
    alike = ", ".join(map(repr, sorted(["pro", typed])))
    assert f"'plan' holds {alike}, which look alike" in errors


def test_it_sizes_the_pretraining_and_keeps_what_was_given(cli):
    assert "600 steps of 192 rows" in init(cli, ROWS[:300])[1]
    Path("pipeline.yaml").unlink()
    assert (
        "Pretraining takes 77 steps of 48 rows"
        in init(cli, ROWS[:300], "pretrain.steps=77", "pretrain.batch_size=48")[1]
    )
    assert load_pipeline("pipeline.yaml").pretrain.learning_rate == 0.0025


def test_it_warns_of_a_row_of_totals(cli):
    errors = init(cli, pl.concat([ROWS[:300], ROWS[300].with_columns(plan=pl.lit("Total"))]))[2]
    assert "'plan' holds 'Total' once" in errors


def test_an_accent_in_a_name_may_be_stored_either_way(cli, tmp_path):
    write_shards(tmp_path / "accents", [ROWS.rename({"region": "r\xe9gion"})])
    assert init(cli, ROWS[:300].rename({"region": "re\u0301gion"}), "--unlabeled=accents")[0] == 0
    assert "r\xe9gion" in load_pipeline("pipeline.yaml").data.categorical


def test_it_warns_of_labeled_rows_unlike_the_unlabeled(cli):
    rows = ROWS[:60].with_columns(pl.col("plan") + " 2", pl.col("spend") * 100)
    errors = init(cli, rows.with_columns(tenure=None), "--unlabeled=shards")[2]
    assert errors.count("\n  '") == 3
    assert re.search(r"'plan' is rare or unseen in 100% .* '[a-z]+ 2'", errors)
    assert "'spend' tends to be higher" in errors
    assert (
        f"'tenure' is missing in 100% of them, against {ROWS['tenure'].is_null().mean():.0%}"
        in errors
    )


def test_a_file_with_no_header_keeps_its_settings_and_its_labels_their_type(cli):
    rows = ROWS[:300].select("plan", "tenure", churned=(pl.col("churned") == "yes").cast(int))
    rows.write_csv("rows.data", include_header=False, null_value="?", separator="|")
    flags = ["--no-header", "--separator=|", "--null-values=?"]
    assert cli("init", "rows.data", "--label=column_3", *flags, "data.categorical=column_2")[0] == 0
    pipeline = load_pipeline("pipeline.yaml")
    assert pipeline.data.categorical == ("column_1", "column_2")
    assert repr(Labels.read(pipeline, ()).target.classes) == "[0, 1]"


def test_a_file_with_no_header_is_helped_to_its_label_and_its_missing_values(cli, tmp_path):
    plan = pl.col("plan").replace("pro", None)
    rows = ROWS[:300].select(*(pl.col("region").alias(str(n)) for n in range(9)), plan, "churned")
    rows.write_csv(file := tmp_path / "rows.data", include_header=False, null_value="?")
    assert "'column_1' to 'column_11'" in cli("init", file, "--no-header", "--label=churned")[2]
    _, output, errors = cli("init", file, "--no-header", "--label=column_11")
    assert "'?' counts as a category in 'column_10'. If it means missing, give --null" in errors
    assert re.findall(r"column_(\d+)", output) == [str(n) for n in range(1, 12)]
    assert f"labeled: {file}\n" in (tmp_path / "pipeline.yaml").read_text()


def test_one_source_has_settings_and_label_spellings_of_its_own(cli):
    assert init(cli, ROWS[:300])[0] == 0
    test = ROWS[300:400].with_columns(pl.col("churned") + ".")
    with open("test.csv", "w") as file:
        file.write("|1x3 Cross validator\n" + test.write_csv())
    overrides = ["data.test=test.csv", "data.csv.test.skip_rows=0"]
    for advice, mend in (
        ("line 3: 7 cells", "data.csv.test.skip_rows=1"),
        ("data.relabel", "data.relabel={'yes.': 'yes', 'no.': 'no'}"),
    ):
        with pytest.raises(UserError, match=advice):
            Labels.read(load_pipeline("pipeline.yaml", overrides), ())
        overrides.append(mend)
    labels = Labels.read(load_pipeline("pipeline.yaml", overrides), ())
    assert labels.test.labels.tolist() == (test["churned"] == "yes.").to_list()


def test_labels_by_key_are_the_shards_rows_with_those_labels(cli):
    more = pl.DataFrame({"key": ["x1", None, "05"], "churned": ["no", "no", None]})
    status, _, errors = init(
        cli, pl.concat([LABELS, more, LABELS[:3]]), "--unlabeled=shards", "--key=key"
    )
    assert status == 0, errors
    assert "Left out 2 labels" in errors
    pipeline, vocabulary = load_pipeline("pipeline.yaml"), vocabulary_of(ROWS.drop("churned"))
    assert "key" not in pipeline.data.categorical
    ids, labels = Labels.read(pipeline, ()).labeled.encode(vocabulary)
    assert ids.tolist() == frame_ids(ROWS[::-7], vocabulary).tolist()
    assert labels.tolist() == (LABELS["churned"] == "yes").to_list()
    LABELS[:40].write_csv("test.csv")
    with pytest.raises(UserError, match=r"All rows of .* have the key of a row that the model"):
        Labels.read(load_pipeline("pipeline.yaml", ["data.test=test.csv"]), ())


def test_it_warns_of_a_key_that_repeats(cli, tmp_path):
    rows = ROWS.drop("churned").with_columns(key=pl.int_range(2000) // 4, n=pl.int_range(2000) % 4)
    write_shards(tmp_path / "months", [rows])
    given = "init", "--unlabeled=months", "--label=churned", "--key=key"
    status, _, errors = cli(*given)
    assert status == 0
    assert "The key 'key' repeats: 2,000 rows have 500 keys" in errors
    assert "data.group or data.time" in errors
    status, _, errors = cli(*given, "--key=n", "--output=other.yaml")
    assert status == 0
    assert "repeats:" not in errors


def test_a_key_of_two_columns(cli, tmp_path):
    rows = ROWS.drop("key").with_columns(a=pl.int_range(2000) // 50, b=pl.int_range(2000) % 50)
    write_shards(tmp_path / "pairs", [rows.drop("churned").cast({"a": pl.Float64})])
    labels = rows[::9].select("a", "b", "churned")
    assert init(cli, labels, "--unlabeled=pairs", "--key=a", "--key=b")[0] == 0
    found = Labels.read(load_pipeline("pipeline.yaml"), ()).labeled.rows.rows
    assert found.tolist() == list(range(0, 2000, 9))


@pytest.mark.parametrize(
    ("labels", "arguments", "message"),
    [
        (LABELS, "", "give it as --key"),
        (LABELS.cast({"key": int}), "--key=key", "leading zeros"),
        (LABELS, "--key=kye", "Did you mean 'key'"),
        (
            pl.concat(
                [
                    LABELS,
                    LABELS[:1].with_columns(
                        churned=pl.lit("yes" if LABELS["churned"][0] == "no" else "no")
                    ),
                ]
            ),
            "--key=key",
            "in row 2 of",
        ),
        (pl.DataFrame({"plan": ["pro", "team"], "churned": [0, 1]}), "--key=plan", "more than one"),
        (ROWS[:3].with_columns(churned=pl.Series(["no", "yes", "Yes"])), "", "another spelling"),
        (ROWS[:3].with_columns(churned=pl.Series(["0", "1", "?"])), "", "row 4 of"),
        (LABELS, "--separator=;;", "one character"),
        (LABELS, "--encoding=klingon", "'klingon' is unknown"),
        (LABELS, "--preset=lapto", "Did you mean 'laptop'"),
    ],
    ids=range(10),
)
def test_mistakes_are_named_and_no_file_is_written(cli, tmp_path, labels, arguments, message):
    status, output, errors = init(cli, labels, "--unlabeled=shards", *arguments.split())
    assert (status, output) == (1, "")
    assert message in errors
    assert not (tmp_path / "pipeline.yaml").exists()
