"""`impute` and `audit`: what they write and keep. tests/cleaning has their statistics."""

import re
from dataclasses import replace
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import load_workbook
from polars.testing import assert_frame_equal

from tabtransformer import TabTransformerClassifier, load_backbone
from tabtransformer.data.filling import Spelling, as_type
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning import in_memory
from tabtransformer.pipeline import predict
from tabtransformer.scoring import cleaning, streaming
from tabtransformer.settings import PretrainSettings
from tests.support import ROOT, SMALL, remarks, vocabulary_of, write_shards

FEATURES = ["plan", "code", "autopay", "seats", "price", "due", "at", "took"]


def orders(rows, seed=0):
    """The plan decides the code, autopay and the price, and nearly the rest. Sorted by time."""
    random = np.random.RandomState(seed)
    kind = random.randint(4, size=rows)
    days = pl.Series(np.sort(random.randint(20_000, 20_300, rows))).cast(pl.Int32)
    return pl.DataFrame(
        {
            "id": [f"{number // 2:05}" for number in range(rows)],
            "plan": np.array(["basic", "plus", "=pro", "team"])[kind],
            "code": np.array(["007", "020", "100", "300"])[kind],
            "autopay": kind % 2 == 0,
            "seats": (20 * kind + random.randint(15, size=rows)).astype(np.int16),
            "price": np.array([1.5, 9.99, 20, 49.5])[kind],
            "due": days.cast(pl.Date),
            "at": days.cast(pl.Date).cast(pl.Datetime("ms")).dt.replace_time_zone("Asia/Tokyo"),
            "took": pl.Series(60_000 * (30 * kind + random.randint(20, size=rows))).cast(
                pl.Duration("ms")
            ),
            "remark": remarks(rows, seed)["remark"],
        }
    )


def with_gaps(frame):
    """Blank one cell in each row, a column at a time."""
    names = [*FEATURES, "remark"]
    turn = pl.int_range(pl.len()) % len(names)
    return frame.with_columns(
        pl.when(turn != at).then(name).name.keep() for at, name in enumerate(names)
    )


WHOLE = orders(450, seed=1)
GAPPY = with_gaps(WHOLE)
DIRTY = WHOLE.with_columns(WHOLE["price"].clone().scatter([7, 300], [99_900.0, -5000.0]))


@pytest.fixture(scope="module")
def trained():
    rows = orders(3000).drop("id")
    vocabulary = vocabulary_of(rows).for_pretraining()
    settings, ids = PretrainSettings(steps=300, batch_size=128), frame_ids(rows, vocabulary)
    backbone = in_memory.pretrained(vocabulary, ids, "default", SMALL, settings, 0)
    return replace(backbone, lineage={"key": '["id"]'})


@pytest.fixture
def run(trained, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained.save("backbone")
    GAPPY.write_parquet("gappy.parquet", row_group_size=200)

    def run(command, *arguments, fails=False):
        status, output, errors = cli(command, "backbone", *arguments)
        assert bool(status) == fails, errors
        return output + errors

    return run


def check_filled(filled, given=GAPPY):
    assert filled.schema == given.schema
    for name in given.columns:
        held = given[name].is_not_null()
        assert filled[name].filter(held).equals(given[name].filter(held))
        assert filled[name].null_count() == (0 if name in FEATURES else given[name].null_count())
    for name in ("plan", "code", "autopay"):
        assert (filled[name].cast(pl.String) == WHOLE[name].cast(pl.String)).mean() > 0.98
    assert set(filled["price"].cast(float).round(2)) == set(WHOLE["price"])


@pytest.mark.parametrize("output", ["out.parquet", "out/"])
def test_a_table_keeps_its_columns_types_and_cells(run, output):
    given = GAPPY.cast(
        {
            "plan": pl.Enum(["team", "=pro", "plus", "basic"]),
            "code": pl.Categorical,
            "price": pl.Decimal(9, 2),
        }
    )
    given = given.with_columns(blob=pl.lit(b"\x00"), tags=pl.lit([1, 2]))
    write_shards(Path("shards"), given.iter_slices(200))
    said = run("impute", "shards", output)
    check_filled(pl.read_parquet(output + "*.parquet" * output.endswith("/")), given)
    assert "Filled 400 cells of 450 rows.\n  at: 50" in said
    assert "'remark' (free text)" in said


def test_pandas_gets_its_index_and_types_back(run):
    given = GAPPY.to_pandas().astype({"seats": "Int16", "autopay": "boolean"})
    given["plan"] = pd.Categorical(given["plan"], ["team", "none", "=pro", "plus", "basic"], True)
    given.index = given.index[::-1].astype(str)
    given.to_parquet("rows.parquet")
    run("impute", "rows.parquet", "out.parquet")
    filled = pd.read_parquet("out.parquet")
    pd.testing.assert_frame_equal(filled.mask(given.isna()), pd.read_parquet("rows.parquet"))
    assert filled[FEATURES].notna().all(axis=None)


def test_a_spreadsheets_csv_keeps_its_cells_and_fills_look_like_them(run):
    written = GAPPY.with_columns(
        pl.col("autopay").cast(pl.String).str.to_uppercase(),
        pl.col("price").cast(pl.Decimal(9, 2)).cast(pl.String).str.replace(".", ",", literal=True)
        + " €",
        pl.col("due").dt.to_string("%d.%m.%Y"),
        pl.col("at").dt.convert_time_zone("UTC").dt.to_string("%Y-%m-%d %H:%M"),
        (pl.col("took").cast(pl.Int64) * 10**6).cast(pl.Time).dt.to_string("%H:%M"),
        pl.col("seats").cast(pl.String).fill_null("NA"),
        note=pl.lit('-1,5; "so"'),
    ).rename({"plan": "Plan"})
    written.write_csv("rows.csv", separator=";")
    run("impute", "rows.csv", "out.csv", "--keep=id")
    before, after = (Path(name).read_text().splitlines() for name in ("rows.csv", "out.csv"))
    assert (after[0], after[9]) == (before[0], before[9])
    filled = pl.read_csv("out.csv", separator=";", infer_schema=False)
    for name in written.columns:
        held = written[name].fill_null("NA") != "NA"
        assert filled[name].filter(held).equals(written[name].filter(held))
    for name in ("Plan", "code", "autopay", "price"):
        assert set(filled[name]) == set(written[name].drop_nulls())
    shapes = {
        "seats": r"\d+",
        "due": r"\d\d\.\d\d\.202\d",
        "at": r"\S{10} 15:00",
        "took": r"0\d:\d\d",
    }
    assert all(filled[name].str.contains(f"^{own}$").sum() == 450 for name, own in shapes.items())
    run("impute", "rows.csv", "typed.parquet")
    typed = pl.read_parquet("typed.parquet")
    kept = ["id", "code", "autopay", "price", "due"]
    assert typed[kept].schema == WHOLE[kept].schema
    assert (typed["seats"].dtype, typed["due"][0]) == (pl.Int64, WHOLE["due"][0])


@pytest.mark.parametrize(
    ("values", "own", "expected"),
    [
        (["3", "x", None], pa.int8(), [3, None, None]),
        ([2.6, 300.0], pa.int8(), [3, None]),
        ([1e17], pa.int64(), [None]),
        ([-1e300], pa.float64(), [-np.inf]),
        (["1", "false"], pa.bool_(), [True, False]),
        (["true"], pa.float32(), [1.0]),
        ([9.99], pa.decimal128(5, 1), [Decimal("10.0")]),
        (["2026-01-31"], pa.date32(), [date(2026, 1, 31)]),
        ([86_400.0], pa.date32(), [date(1970, 1, 2)]),
        ([timedelta(hours=9)], pa.time32("s"), [time(9)]),
        ([1e-7, 1e20, float(np.float32(0.1))], pa.string(), ["0.0000001", "1" + "0" * 20, "0.1"]),
    ],
)
def test_a_value_takes_its_columns_type_or_stays_out(values, own, expected):
    assert as_type(pl.Series(values), own, Spelling()).to_pylist() == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_a_spreadsheet_opens_the_output_as_it_did_the_input(run, encoding):
    rows = GAPPY.with_columns(took=None, note=pl.lit("Müller"))
    Path("in.csv").write_bytes(rows.write_csv().encode(encoding))
    flags = ["--encoding=cp1252"] * (encoding == "cp1252")
    run("impute", "in.csv", "out.csv", *flags)
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbfid") == (encoding != "utf-8")


def test_certainty_and_a_choice_of_columns(run):
    run("impute", "gappy.parquet", "out.parquet", "--columns=seats,plan", "--certainty")
    filled = pl.read_parquet("out.parquet")
    added = ["plan_filled", "plan_probability", "seats_filled", "seats_low", "seats_high"]
    assert filled.columns == GAPPY.columns + added
    assert filled["price"].equals(GAPPY["price"])
    assert filled["plan_filled"].equals(GAPPY["plan"].is_null())
    assert filled["plan_probability"].is_not_null().equals(filled["plan_filled"])
    assert filled["seats"].is_between(filled["seats_low"], filled["seats_high"]).sum() == 50
    assert "has its own" in run("impute", "out.parquet", "x.csv", "--certainty", fails=True)
    assert "free text" in run("impute", "gappy.parquet", "x.csv", "--columns=remark", fails=True)
    assert "mean 'seats'" in run("impute", "gappy.parquet", "x.csv", "--columns=seat", fails=True)


def test_draws_depend_on_a_rows_place_and_not_on_the_batches(run, monkeypatch):
    GAPPY[[3] * 300].write_parquet("same.parquet", row_group_size=130)
    assert "Wrote 900 rows" in run("impute", "same.parquet", "one.parquet", "--draws=3")
    monkeypatch.setattr(streaming, "BATCH_ROWS", 17)
    run("impute", "same.parquet", "parts/", "--draws=3")
    drawn = pl.read_parquet("one.parquet")
    assert_frame_equal(pl.read_parquet("parts/*.parquet"), drawn)
    assert drawn["_draw"].to_list() == [1, 2, 3] * 300
    assert drawn.group_by(pl.int_range(900) // 3).agg("seats")["seats"].n_unique() > 200


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_impute_replaces_only_what_it_would_write(run, output):
    for _ in range(2):
        run("impute", "gappy.parquet", output)
    edited = WHOLE.drop("took")
    (edited.write_csv if output.endswith("csv") else edited.write_parquet)(output)
    content = Path(output).read_bytes()
    assert "--overwrite" in run("impute", "gappy.parquet", output, fails=True)
    assert Path(output).read_bytes() == content
    run("impute", "gappy.parquet", output, "--overwrite")
    assert "also an input" in run("impute", output, output, "--overwrite", fails=True)
    write_shards(Path("shards"), [GAPPY])
    assert "lies in the input" in run("impute", "shards", f"shards/{output}", fails=True)


def test_no_rows_and_a_column_with_no_type(run):
    GAPPY[:0].write_parquet("none.parquet")
    run("impute", "none.parquet", "out.parquet")
    assert pl.read_parquet("out.parquet").columns == GAPPY.columns
    assert "Wrote 0 cells" in run("audit", "none.parquet", "odd.xlsx")
    GAPPY.with_columns(seats=None, autopay=None, plan=np.nan).write_parquet("empty.parquet")
    run("impute", "empty.parquet", "filled.parquet")
    filled = pl.read_parquet("filled.parquet")["seats", "autopay", "plan"]
    assert (filled.dtypes, len(filled.drop_nulls())) == ([pl.Float64, pl.Boolean, pl.String], 450)


def test_whole_numbers_that_some_shards_have_as_floats_stay_numbers(run):
    rows = GAPPY.with_columns(long=pl.lit(2**60 + 1))
    floats = rows[200:].with_columns(pl.col("seats").cast(float).fill_null(np.nan), long=1.0)
    write_shards(Path("shards"), [rows[:200], floats])
    run("impute", "shards", "out.parquet")
    filled = pl.read_parquet("out.parquet")
    assert (filled["seats"].dtype, filled["seats"].is_finite().sum()) == (pl.Float64, 450)
    assert filled["long"][0] == str(2**60 + 1)


def test_related_tables_help_and_add_no_column(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = WHOLE.select("plan", "seats", customer=pl.int_range(450))
    events = WHOLE.select("price", customer=pl.int_range(450), at="due")[list(range(450)) * 3]
    related = {"bought": {"rows": events, "by": "customer", "time": "at"}}
    estimator = TabTransformerClassifier(
        head="linear", pretrain_steps=5, related=related, as_of="2027-01-01"
    )
    backbone = estimator.fit(rows[:40], pl.Series("y", [0, 1] * 20), unlabeled=rows).backbone_
    backbone.save("backbone")
    (given := rows.with_columns(GAPPY["plan"])).write_parquet("rows.parquet")
    events.write_parquet("events.parquet")
    for command in ("impute", "audit"):
        flags = "--related=bought=events.parquet", "--as-of=2027-01-01"
        status, _, errors = cli(command, "backbone", "rows.parquet", f"{command}.parquet", *flags)
        assert status == 0, errors
    filled, given_too = (
        pl.read_parquet("impute.parquet"),
        {"related": {"bought": events}, "as_of": "2027-01-01"},
    )
    assert (filled.schema, filled["plan"].null_count()) == (given.schema, 0)
    assert_frame_equal(backbone.impute(given, **given_too), filled)
    assert backbone.audit(given, **given_too).columns[:2] == ["plan", "seats"]


def test_a_structs_fields_are_filled_in_place(cli, tmp_path):
    def nested(rows):
        return rows.select("code", account=pl.struct("plan", "seats"))

    rows = nested(orders(500))
    columns = {
        "code": rows["code"],
        **{f"account.{n}": rows["account"].struct[n] for n in ("plan", "seats")},
    }
    vocabulary, settings = vocabulary_of(pl.DataFrame(columns)), PretrainSettings(steps=5)
    backbone = in_memory.pretrained(
        vocabulary, frame_ids(rows, vocabulary), "default", SMALL, settings, 0
    )
    backbone.save(tmp_path / "backbone")
    (given := nested(GAPPY)).write_parquet(tmp_path / "rows.parquet")
    assert (
        cli("impute", *(tmp_path / n for n in ("backbone", "rows.parquet", "out.parquet")))[0] == 0
    )
    filled = pl.read_parquet(tmp_path / "out.parquet")
    assert (filled.schema, len(filled.unnest("account").drop_nulls())) == (given.schema, 450)
    assert_frame_equal(backbone.impute(given), filled)


def test_frames_come_back_in_their_kind(trained, run):
    run("impute", "gappy.parquet", "out.parquet")
    check_filled(filled := trained.impute(GAPPY))
    assert_frame_equal(filled, pl.read_parquet("out.parquet"))
    assert_frame_equal(trained.impute(GAPPY.lazy()).collect(), filled)
    assert trained.impute(GAPPY.to_arrow()).equals(filled.to_arrow())
    coded = GAPPY.cast({"plan": pl.Enum(["team", "=pro", "plus", "basic"]), "code": pl.Categorical})
    check_filled(trained.impute(coded), coded)
    assert trained.impute(GAPPY, ["plan"]).drop("plan").equals(GAPPY.drop("plan"))
    assert trained.impute(GAPPY[:0]).equals(GAPPY[:0])


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: rows,
        lambda rows: rows.convert_dtypes(),
        lambda rows: rows.convert_dtypes(dtype_backend="pyarrow"),
        lambda rows: rows.astype(object),
        lambda rows: rows.assign(price=np.nan, plan=None, code=pd.Categorical([None] * 450)),
        lambda rows: rows.assign(due=rows["due"].dt.to_period("D")).astype({"price": "Sparse"}),
        lambda rows: rows.astype({"plan": "category", "seats": "category", "price": "float32"}),
    ],
)
def test_pandas_keeps_its_index_and_dtypes(trained, convert):
    given = convert(GAPPY.to_pandas()).set_axis([7, 7, 3] * 150)
    before = given.copy()
    filled = trained.impute(given)
    pd.testing.assert_frame_equal(given, before)
    assert filled.dtypes.map(str).equals(given.dtypes.map(str))
    assert filled.index.equals(given.index)
    assert filled[FEATURES].notna().all(axis=None)
    for name in given:
        held = given[name].notna().to_numpy()
        assert filled[name][held].tolist() == given[name][held].tolist()


def test_one_row_of_pandas_has_no_types_for_its_gaps(trained):
    row = pd.DataFrame(
        [WHOLE.row(0, named=True) | dict.fromkeys(["plan", "autopay", "due"], np.nan)]
    )
    filled = trained.impute(row).iloc[0]
    assert (filled["plan"], bool(filled["autopay"])) == WHOLE["plan", "autopay"].row(0)
    assert pd.Timestamp(filled["due"]).year in (2024, 2025)


def test_a_kept_column_in_another_letter_case_is_still_a_feature(run):
    WHOLE.rename({"plan": "Plan"}).write_parquet("rows.parquet")
    run("embed", "rows.parquet", "plain.parquet")
    run("embed", "rows.parquet", "kept.parquet", "--keep=Plan")
    assert pl.read_parquet("kept.parquet").drop("Plan").equals(pl.read_parquet("plain.parquet"))


def test_a_frames_audit_has_a_score_for_each_cell(trained):
    scores = trained.audit(DIRTY)
    assert scores.columns == [*FEATURES, "remark"]
    assert (scores["price"] > 0.5).arg_true().to_list() == [7, 300]
    assert scores["remark"].max() == 0
    assert trained.audit(DIRTY.to_arrow()).equals(scores.to_arrow())
    framed = trained.audit(DIRTY.to_pandas()[5:10])
    assert framed["price"].idxmax() == 7
    np.testing.assert_allclose(framed, scores[5:10], atol=1e-4)
    assert trained.audit(DIRTY[:0]).shape == (0, 9)


def test_the_list_names_each_cell_as_its_file_has_it(run):
    Path("shards").mkdir()
    rows = DIRTY.with_columns(
        pl.col("at").dt.to_string("%Y-%m-%dT%H:%M:%S%:z"), pl.col("took").dt.to_string("iso")
    )
    rows = rows.with_columns(row=pl.lit("=1+1"), odd=pl.lit("<r>x</r>"))
    rows[:200].write_csv("shards/a.csv")
    rows[200:].write_csv("shards/<b>.csv")
    said = run("audit", "shards", "odd.xlsx", "--keep=row", "--keep=odd")
    sheet = load_workbook("odd.xlsx").active
    header, *lines = sheet.values
    assert header == ("id", "row (kept)", "odd", *cleaning.LIST.names)
    prices = {
        (*line[:3], Path(line[3]).name, line[4], line[6]) for line in lines if line[5] == "price"
    }
    kept = "=1+1", "<r>x</r>"
    assert prices == {
        ("00003", *kept, "a.csv", 9, "99900.0"),
        ("00150", *kept, "<b>.csv", 102, "-5000.0"),
    }
    assert sheet["B2"].data_type == "s"
    assert min(line[-1] for line in lines) > 0.5
    assert f"Wrote {len(lines)} cells" in said
    page = Path("odd.html").read_text()
    assert ("&lt;b&gt;.csv" in page, "<b>" in page) == (True, False)


def test_the_worst_cells_do_not_depend_on_the_batches_and_a_cut_is_told(run, monkeypatch):
    pl.concat([DIRTY] * 3).write_parquet("rows.parquet")
    run("audit", "rows.parquet", "all.parquet", "--top=1000000")
    every = pl.read_parquet("all.parquet")
    assert len(every) == 3 * 450 * len(FEATURES)
    assert every["chance"].is_sorted(descending=True)
    monkeypatch.setattr(cleaning, "BATCH_ROWS", 90)
    run("audit", "rows.parquet", "top.parquet", "--top=6")
    assert_frame_equal(pl.read_parquet("top.parquet"), every[:6])
    monkeypatch.setattr(cleaning, "MOST_LISTED", 2)
    assert "cut at the worst 2" in run("audit", "rows.parquet", "cut.parquet")
    assert_frame_equal(pl.read_parquet("cut.parquet"), every[:2])


def test_a_list_that_someone_has_worked_in_stays(run):
    DIRTY.write_parquet("rows.parquet")
    for name, top in (("odd.xlsx", 3), ("odd.csv", 3), ("odd.xlsx", 4)):
        run("audit", "rows.parquet", name, f"--top={top}")
    book = load_workbook("odd.xlsx")
    book.active["F2"] = "checked"
    book.save("odd.xlsx")
    Path("notes.html").write_text("mine")
    for name in ("odd.xlsx", "notes.csv", "gappy.parquet"):
        assert "--overwrite" in run("audit", "rows.parquet", name, fails=True)
    assert load_workbook("odd.xlsx").active["F2"].value == "checked"
    run("audit", "rows.parquet", "odd.xlsx", "--overwrite")
    assert "Name the list" in run("audit", "rows.parquet", "odd/", fails=True)


def test_predict_adds_a_rows_worst_cell(run, trained, cli):
    DIRTY.drop("autopay").write_parquet("rows.parquet")  # the model ignores it
    estimator = TabTransformerClassifier("backbone", head="linear", ignore=["id", "autopay"])
    estimator.fit(WHOLE[:40], [0, 1] * 20).model_.save("model")
    for _ in range(2):
        status, _, errors = cli("predict", "model", "rows.parquet", "out.csv", "--audit")
        assert status == 0, errors
    scores = pl.read_csv("out.csv")
    assert (scores["audit_column"][7], scores["audit_chance"][7] > 0.5) == ("price", True)
    assert scores["audit_chance"].median() < 0.1
    Path("backbone").rename("moved")
    assert "--backbone" in cli("predict", "model", "rows.parquet", "again.csv", "--audit")[2]
    assert (
        cli("predict", "model", "rows.parquet", "again.csv", "--audit", "--backbone=moved")[0] == 0
    )
    assert pl.read_csv("again.csv").equals(scores)


@pytest.mark.parametrize(
    "command",
    [
        "impute backbone --draws=2 --columns=seats",
        "audit backbone --top=9",
        "predict model --audit",
    ],
)
def test_a_job_writes_what_the_command_does(run, cli, monkeypatch, command):
    shipped = []

    class Jobs:
        def __init__(self, address):
            pass

        def ship(self, name, stage, arguments, fill):
            fill(Path())
            shipped.extend(arguments)

    monkeypatch.setattr("tabtransformer.cluster.jobs.Jobs", Jobs)
    monkeypatch.setattr("tabtransformer.cli.jobs.follow", lambda jobs, job: None)
    monkeypatch.setattr(predict, "_ray_runner", lambda held, gpu: predict._run_here)
    estimator = TabTransformerClassifier("backbone", head="linear", ignore=["id"])
    estimator.fit(WHOLE[:40], [0, 1] * 20).model_.save("model")
    assert cli(*command.split(), "gappy.parquet", "here.parquet")[0] == 0
    assert cli(*command.split(), "gappy.parquet", "there.parquet", "--address=mock")[0] == 0
    assert cli(*shipped)[0] == 0
    assert_frame_equal(pl.read_parquet("there.parquet"), pl.read_parquet("here.parquet"))


@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3"])
def test_a_stored_backbone_fills_and_audits(release, cli, tmp_path):
    folder = ROOT / "tests/stored" / release
    backbone, rows = load_backbone(folder / "backbone"), pq.read_table(folder / "rows.parquet")
    names = backbone.vocabulary.columns
    given = pl.DataFrame(rows).with_columns(
        pl.when(pl.int_range(pl.len()) % len(names) != at).then(name).name.keep()
        for at, name in enumerate(names)
    )
    given.write_parquet(path := tmp_path / "rows.parquet")
    for command, output in (("impute", "out.parquet"), ("audit", "odd.csv")):
        status, _, errors = cli(command, folder / "backbone", path, tmp_path / output)
        assert status == 0, errors
    filled = pl.read_parquet(tmp_path / "out.parquet")
    assert (filled.schema, len(filled[names].drop_nulls())) == (given.schema, len(given))
    assert_frame_equal(backbone.impute(given), filled)


def test_a_backbone_that_cannot_restore_cells_is_refused(trained):
    with pytest.raises(UserError, match="restore cells"):
        trained.untrained(0).impute(GAPPY)


def test_the_guide(run, cli):
    GAPPY.rename({"id": "order_id"}).with_columns(pl.col("took").dt.to_string("iso")).write_csv(
        "orders.csv"
    )
    estimator = TabTransformerClassifier("backbone", head="linear", ignore=["id"])
    estimator.fit(WHOLE[:40], [0, 1] * 20).model_.save("model")
    page = (ROOT / "docs/guides/clean-data.md").read_text()
    page = page.replace("models:/shop-backbone@champion", "backbone")
    lines = re.findall(
        "^tabtransformer (.*)", page.replace("models:/shop-500/latest", "model"), re.M
    )
    assert len(lines) == 6
    for line in lines:
        status, _, errors = cli(*line.split())
        assert status == 0, errors
    assert pl.read_csv("filled.csv")[FEATURES].null_count().sum_horizontal().item() == 0


def test_impute_has_its_own_flag_for_a_missing_header(run):
    GAPPY.drop("took").write_csv("bare.csv", include_header=False)
    said = run("impute", "bare.csv", "out.csv", "--no-header", fails=True)
    assert "--column-names NAME" in said
    GAPPY.with_columns(pl.col("took").dt.to_string("iso")).write_csv(
        "bare.csv", include_header=False
    )
    run("impute", "bare.csv", "out.csv", f"--column-names={','.join(GAPPY.columns)}")
    assert pl.read_csv("out.csv").columns == GAPPY.columns
