"""Rounds after experts, spreadsheets and nightly exports. Each row's label is its own number."""

import shutil
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tabtransformer.data.keys import names_of
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.labels import Labels
from tabtransformer.pipeline.select import select
from tests.support import customers, scan_files, vocabulary_of, write_shards, write_workbook

COUNT = 600
ROWS = (
    customers(COUNT, seed=3)
    .drop("churned")
    .with_columns(
        id=pl.format("00{}", pl.int_range(COUNT)),
        sign=pl.Series(["+", "-x", "=a"] * (COUNT // 3)),
        day=pl.Series([date(2026, 1, 1) + timedelta(row % 90) for row in range(COUNT)]),
    )
)
SHARED = ROWS.with_columns(id=pl.format("c{}", pl.int_range(COUNT) % 20))
PIPELINE = "name: t\ndata: {unlabeled: shards, labeled: labels, label: y, task: regression%s}\n"
OWN = ["_label_id", "_round", "_order", "_chosen_by"]


@pytest.fixture(scope="module")
def handed_out(tmp_path_factory, backbone):
    """Two rounds: with a key, with one that repeats, and without."""
    root = tmp_path_factory.mktemp("rounds")
    backbone.save(root / "backbone")
    for name, key in (("key", ", key: id"), ("shared", ", key: id"), ("none", "")):
        write_shards(
            root / name / "shards", (SHARED if name == "shared" else ROWS).iter_slices(250)
        )
        (root / name / "p.yaml").write_text(PIPELINE % key)
        pipeline = load_pipeline(root / name / "p.yaml", [f"finetune.backbone={root}/backbone"])
        select(pipeline, 15, 0, f"{root}/{name}/labels/1.csv")
        select(pipeline, 10, 10, f"{root}/{name}/labels/2.csv")
    return root


@pytest.fixture
def start(handed_out, tmp_path, monkeypatch):
    def start(name="key"):
        monkeypatch.chdir(shutil.copytree(handed_out / name, tmp_path / name))
        return [pl.read_csv(f"labels/{n}.csv", infer_schema=False) for n in (1, 2)]

    return start


def answered(rows):
    """The expert goes by the cells that they see."""
    numbers = [(ROWS["spend"] - float(spend)).abs().arg_min() for spend in rows["spend"]]
    return rows.with_columns(y=pl.Series(numbers).cast(str))


def save(*rounds):
    for number, rows in enumerate(rounds, 1):
        rows.write_csv(f"labels/{number}.csv")


def read(*overrides):
    return Labels.read(load_pipeline("p.yaml", overrides), ())


def assert_on_own_rows(labels, chosen, random, rows=ROWS):
    vocabulary = vocabulary_of(rows.drop("id"))
    for part, expected in ((labels.labeled, chosen), (labels.random, random)):
        ids, numbers = part.encode(vocabulary)
        assert sorted(numbers.astype(int)) == sorted(expected)
        assert (ids == frame_ids(rows[numbers.astype(int)], vocabulary)).all()


def test_a_round_takes_hints_and_a_sample_of_the_pool(handed_out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(handed_out / "key" / "shards", "shards")
    text = PIPELINE.replace("task: regression%s", "key: id, classes: [yes, no]")
    (tmp_path / "p.yaml").write_text(text)
    overrides = [f"finetune.backbone={handed_out}/backbone", "finetune.hints.spend=down"]
    pipeline = load_pipeline("p.yaml", overrides)
    with pytest.raises(UserError, match="--pool must be at least 40"):
        select(pipeline, 20, 0, "labels/1.csv", 39)
    assert "hints" in select(pipeline, 20, 0, "labels/1.csv", 200).standing[0]
    first = pl.read_csv("labels/1.csv").sort("_order")["spend"][:5]
    assert first.median() < ROWS["spend"].median()


def by_kind(*rounds):
    rows = answered(pl.concat(rounds))
    return [rows.filter(_chosen_by=kind)["y"].cast(int).to_list() for kind in ("model", "random")]


def shuffled(rows, random):
    return rows[random.permutation(len(rows))]


def sort_some_columns(rows, random):
    """Those left of some column, or all that do not look like the product's."""
    names = rows.columns[: random.randint(1, rows.width)]
    if random.rand() < 0.3:
        names = [name for name in rows.columns if name not in OWN]
    return rows.with_columns(shuffled(rows.select(names), random))


def as_a_spreadsheet_saves(rows, random):
    return rows.with_columns(
        pl.col("id").cast(int),
        pl.col("spend").cast(float).round(2),
        pl.col("day").str.to_date().dt.to_string("%m/%d/%y"),
        pl.col("autopay").str.to_uppercase(),
        pl.col("sign").str.strip_prefix("'"),
    )


def write_as(rows, stem, random):
    match random.randint(4):
        case 0:
            write_workbook(f"{stem}.xlsx", rows=[["Round"], rows.columns, *rows.rows()])
        case 1:
            rows.write_csv(f"{stem}.csv", separator=";", include_bom=True)
        case 2:
            rows.write_parquet(f"{stem}.parquet")
        case 3:
            rows.write_csv(f"{stem}.csv")


def rewrite_shards(random):
    rows = shuffled(ROWS, random)[: random.choice([COUNT, COUNT // 3])]
    if random.rand() < 0.5:  # a month has passed, and the ids have been dealt anew
        rows = rows.with_columns(pl.col("tenure") + 1, id=pl.col("id").reverse())
    shutil.rmtree("shards")
    write_shards(Path("shards"), rows.cast({"region": float}).iter_slices(170))


@pytest.mark.parametrize("seed", range(40))
def test_every_label_ends_on_its_own_row_once_or_the_files_are_refused(start, seed):
    random = np.random.RandomState(seed)
    rounds, is_harmed, kept = start(["key", "none"][seed % 2]), False, []
    for number, rows in enumerate(rounds, 1):
        Path(f"labels/{number}.csv").unlink()
        rows = shuffled(rows, random)[: len(rows) - random.randint(3)]
        kept.append(rows)
        steps = [answered, sort_some_columns][: 1 + (is_sorted := random.rand() < 0.25)]
        for at in random.permutation(len(steps)):
            rows = steps[at](rows) if steps[at] is answered else steps[at](rows, random)
        is_harmed |= is_sorted
        if random.rand() < 0.5:
            rows = as_a_spreadsheet_saves(rows, random)
        if random.rand() < 0.2 and not is_sorted:
            rows = rows.drop(OWN[: random.choice([1, 4])])
        write_as(rows, f"labels/{number}", random)
        if random.rand() < 0.4:
            write_as(shuffled(rows, random)[:12], f"labels/copy of {number}", random)
    if random.rand() < 0.7:
        rewrite_shards(random)
    try:
        labels = read()
    except UserError as error:
        assert is_harmed, error  # noqa: PT017
        assert "sorted" in str(error)  # noqa: PT017
    else:
        assert_on_own_rows(labels, *by_kind(*kept))


def test_a_key_that_is_not_its_ids_is_refused_but_a_corrected_cell_is_not(start):
    first, second = map(answered, start())
    save(first.with_columns(first["plan"].scatter([2, 5], "gold")), second)
    assert_on_own_rows(read(), *by_kind(first, second))
    save(first.with_columns(first["id"].scatter(3, "77777")), second)
    with pytest.raises(UserError, match=r"row 5 of .*1\.csv, the key is not that of its _label_id"):
        read()


def test_the_remedy_for_sorted_columns_gives_the_right_rows(start):
    first, second = map(answered, start("none"))
    save(first, second.with_columns(second.drop(OWN).sort("spend")))
    with pytest.raises(UserError, match="delete the column _label_id"):
        read()
    pl.read_csv("labels/2.csv").drop("_label_id").write_csv("labels/2.csv")
    assert_on_own_rows(read(), *by_kind(first, second))


def test_two_labels_of_one_row_are_refused_with_both_places(start):
    first, second = map(answered, start())
    save(first, second)
    first[4:].with_columns(y=pl.lit("1.5")).write_csv("labels/again.csv")
    with pytest.raises(UserError, match=r"row \d+ of .*1\.csv, and '1.5' in row \d+ of .*again"):
        read()


@pytest.mark.parametrize("is_returned", [False, True])
def test_answers_by_key_in_another_file_keep_how_their_rows_were_picked(start, is_returned):
    rounds = start()
    pl.concat(map(answered, rounds)).select("id", "y").write_csv("labels/answers.csv")
    if not is_returned:
        for path in ("labels/1.csv", "labels/2.csv", "shards/part-000.parquet"):
            Path(path).unlink()
    assert_on_own_rows(read(), *by_kind(*rounds))


@pytest.mark.parametrize("count", [1, 200])
def test_labels_of_other_rows_with_a_handed_out_key_stay_on_their_own_rows(start, count):
    rounds = [*map(answered, start("shared"))]
    save(*rounds)
    chosen, random = by_kind(*rounds)
    others = SHARED.with_columns(y=pl.int_range(COUNT)).filter(
        pl.col("id").is_in(rounds[0]["id"].implode()), ~pl.col("y").is_in([*chosen, *random])
    )[:count]
    others.write_csv("labels/earlier.csv")
    ids, numbers = read().labeled.encode(vocabulary := vocabulary_of(ROWS.drop("id")))
    assert sorted(numbers.astype(int)) == sorted([*chosen, *others["y"]])
    assert ids.tolist() == frame_ids(ROWS[numbers.astype(int)], vocabulary).tolist()


def test_answers_by_a_key_that_was_handed_out_twice_need_a_cell_that_tells(start):
    rounds = start("shared")
    answers = pl.concat(map(answered, rounds))
    answers.select("id", "y").write_csv("labels/answers.csv")
    with pytest.raises(UserError, match="handed out several rows with the key 'c"):
        read()
    answers.select("id", "spend", "y").write_csv("labels/answers.csv")
    ids, numbers = read().labeled.encode(vocabulary := vocabulary_of(ROWS.drop("id")))
    assert sorted(numbers.astype(int)) == sorted(by_kind(*rounds)[0])
    assert ids.tolist() == frame_ids(ROWS[numbers.astype(int)], vocabulary).tolist()


def test_a_round_that_left_its_subfolder_is_missed(start):
    first, second = map(answered, start())
    save(first, second)
    record = next(Path("labels/_rounds").glob("2.csv.*"))
    Path("labels/team/_rounds").mkdir(parents=True)
    record.rename(Path("labels/team/_rounds", record.name))
    Path("labels/2.csv").unlink()
    with pytest.raises(UserError, match="Round 2 was written as"):
        read()


def test_every_sheet_that_holds_a_rounds_rows_counts(start):
    first, second = map(answered, start())
    save(first)
    Path("labels/2.csv").unlink()
    sheets = {
        "notes": [["_chosen_by", "count"], ["model", 10]],
        "hard": second[:5],
        "rows": second[5:],
    }
    write_workbook(
        "labels/2.xlsx",
        **{n: s if n == "notes" else [s.columns, *s.rows()] for n, s in sheets.items()},
    )
    assert_on_own_rows(read(), *by_kind(first, second))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.rename({"y": "answer"}), "2.csv lacks the column 'y'"),
        (lambda rows: rows.with_columns(answer="y", y=None), "the new column 'answer' is filled"),
        (
            lambda rows: rows.with_columns(rows["y"].scatter([1, 2], None), answer="y"),
            "'answer' is",
        ),
        (lambda rows: rows.with_columns(rows["_label_id"].scatter(1, None)), "a label but no _lab"),
        (lambda rows: rows.with_columns(rows["_label_id"].scatter(1, "r9")), "which no round has"),
    ],
)
def test_labels_that_would_be_lost_are_refused(start, change, message):
    first, second = map(answered, start())
    save(first, change(second))
    with pytest.raises(UserError, match=message):
        read()


@pytest.mark.parametrize("name", ["key", "none"])
def test_a_new_column_reaches_old_labels_unless_too_many_rows_are_gone(start, name):
    save(*(rounds := list(map(answered, start(name)))))
    wider = ROWS.with_columns(extra=pl.int_range(COUNT) % 7)
    write_shards(Path("shards"), wider[::-1].iter_slices(250))
    assert_on_own_rows(read(), *by_kind(*rounds), wider)
    write_shards(Path("shards"), wider[:300].iter_slices(100))
    with pytest.raises(UserError, match=r"Put 'extra' in data\.ignore"):
        assert_on_own_rows(read(), *by_kind(*rounds), wider)


@pytest.mark.parametrize("name", ["key", "none"])
def test_rounds_of_format_1_open_and_outlive_their_rows(start, name):
    rounds = [answered(rows).drop("_label_id") for rows in start(name)]
    shutil.rmtree("labels/_rounds")
    shards = scan_files(["shards"])
    rounds = [
        r.with_columns(_row=pl.Series(names_of(shards, r["y"].cast(int).to_numpy())))
        for r in rounds
    ]
    first, second = rounds
    save(first.with_columns(first.drop("_row", *OWN[1:]).sort("spend")), second)
    with pytest.raises(UserError, match=r"that of (its|another) _row"):
        read()
    save(first, second)
    assert_on_own_rows(read(), *by_kind(*rounds))
    write_shards(Path("shards"), ROWS[::2][::-1].iter_slices(100))
    assert_on_own_rows(read(), *by_kind(*rounds))


def test_a_round_has_the_semicolons_of_its_shards(handed_out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.write_csv("shards", separator=";")
    Path("p.yaml").write_text(PIPELINE % ", key: id")
    select(
        load_pipeline("p.yaml", [f"finetune.backbone={handed_out}/backbone"]), 15, 0, "labels/1.csv"
    )
    rows = answered(pl.read_csv("labels/1.csv", separator=";", infer_schema=False))
    rows.write_csv("labels/1.csv", separator=";")
    labeled = read().labeled
    assert labeled.in_shards().tolist() == labeled.labels.tolist() == rows["y"].cast(int).to_list()
