"""One table gets the same roles and ids, whichever way it comes in."""

import json
import tempfile
import uuid
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tabtransformer.data.arrays import frame_columns, keys_of
from tabtransformer.data.reading import read_table
from tabtransformer.data.schema import schema_of
from tabtransformer.errors import UserError
from tabtransformer.features.builder import Builder
from tabtransformer.features.encoding import batch_ids, frame_ids
from tabtransformer.registry import serving
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import encoding_tables
from tabtransformer.settings import VocabularySettings
from tests.support import scan_files, write_workbook

ROWS = 60
SETTINGS = VocabularySettings(min_count=2)
START = datetime(2024, 2, 27, 9, 30)
KINDS = {
    "words": lambda n: ["pro", "équipe", "a, b", 'say "hi"'][n % 4],
    "codes": lambda n: f"{n % 12:03}",
    "flags": lambda n: n % 3 == 0,
    "few": lambda n: n % 4 - 1,
    "counts": lambda n: n * n * 7,
    "amounts": lambda n: n * 1.25 + 0.1,
    "days": lambda n: START.date() + timedelta(days=9 * n),
    "moments": lambda n: START + timedelta(minutes=1501 * n),
    "clock": lambda n: time(n % 24, 7 * n % 60, n),
    "waits": lambda n: timedelta(minutes=97 * n),
}


def of_frame(frame):
    columns = frame_columns(frame, list(map(str, keys_of(frame))))
    builder = Builder.for_table(schema_of(columns, "rows"), SETTINGS)
    vocabulary = builder.build(builder.count(columns))
    return vocabulary, lambda other: frame_ids(frame, other)


def of_files(path):
    table = scan_files([str(path)], workdir=str(path.parent))

    def encode(vocabulary):
        vocabulary.check(table)
        return np.concatenate(
            [batch_ids(b, vocabulary) for b in read_table(table, vocabulary.columns)]
        )

    return Builder.for_table(table, SETTINGS).preview(table), encode


def entrances(table, folder):
    pandas, cells = table.to_pandas(), table.to_pylist()
    pq.write_table(table, folder / "a.parquet")
    pyarrow.feather.write_feather(table, folder / "a.feather")
    pandas.to_csv(folder / "a.csv", index=False)
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.write(folder / "a.csv", "export/a.csv")
    (folder / "a.jsonl").write_text("\n".join(json.dumps(row, default=str) for row in cells))
    (folder / "a.json").write_text(json.dumps(cells, default=str, indent=1))
    write_workbook(folder / "a.xlsx", rows=[table.column_names, *(r.values() for r in cells)])
    for name in ("parquet", "feather", "csv", "zip", "jsonl", "json", "xlsx"):
        yield name, *of_files(folder / f"a.{name}")
    with open(folder / "a.csv", newline="") as text:
        request = serving._from_csv(text)
    frames = {
        "pandas": pandas,
        "pandas on Arrow": table.to_pandas(types_mapper=pd.ArrowDtype),
        "objects": pandas.astype(object),
        "read_csv": pd.read_csv(folder / "a.csv", dtype={"codes": str}),
        "request": request,
        "polars": pl.DataFrame(table),
        "lazy": pl.scan_parquet(folder / "a.parquet"),
        "lists": table.to_pydict(),
    }
    for name, frame in frames.items():
        yield name, *of_frame(frame)


@settings(max_examples=12)
@given(st.sets(st.sampled_from(list(KINDS)), min_size=3), st.integers(0, 2**32 - 1))
def test_a_table_is_the_same_through_every_entrance(kinds, seed):
    random = np.random.RandomState(seed)
    columns = {"plan": ["a", "b"] * (ROWS // 2)}
    for kind in kinds:
        gaps = random.rand(ROWS) < random.choice([0, 0.2])
        numbers = zip(random.randint(60, size=ROWS).tolist(), gaps, strict=True)
        columns[kind] = [None if gap else KINDS[kind](n) for n, gap in numbers]
    expected, encode = of_frame(table := pa.table(columns))
    assert set(expected.columns) == set(columns)
    ids = encode(expected)
    assert (standalone.encode(table.to_pylist(), encoding_tables(expected)) == ids).all()
    with tempfile.TemporaryDirectory() as folder:
        for name, vocabulary, encode in entrances(table, Path(folder)):
            assert vocabulary == expected, name
            assert (encode(expected) == ids).all(), name


@pytest.mark.parametrize("kind", ["words", "flags", "few", "counts", "days", "codes"])
def test_a_partition_folder_gives_what_a_column_does(tmp_path, kind):
    rows = pa.table({"key": [KINDS[kind](n % 15) for n in range(ROWS)], "x": np.arange(ROWS) / 7})
    pq.write_to_dataset(rows, tmp_path / "t", partition_cols=["key"])
    assert of_files(tmp_path / "t")[0] == of_frame(rows)[0]


@pytest.mark.parametrize("months", [3, 12])
def test_padded_months_in_folders_are_the_numbers(tmp_path, months):
    rows = pl.DataFrame({"month": np.arange(ROWS) % months + 1, "x": np.arange(ROWS) / 7})
    for (month,), part in rows.group_by("month"):
        (folder := tmp_path / f"t/month={month:02}").mkdir(parents=True)
        part.drop("month").write_parquet(folder / "a.parquet")
    (vocabulary, encode), (expected, _) = of_files(tmp_path / "t"), of_frame(rows)
    assert vocabulary == expected
    assert sorted(encode(expected).tolist()) == sorted(frame_ids(rows, expected).tolist())


N = np.arange(ROWS) % 20
NUMBERS, SECONDS = pa.array(N * 3.0), pa.array(N * 3, pa.duration("s"))
WORDS = pa.array([f"w{n % 5}" for n in N])
DAYS = pa.array([date(2024, 1, 1) + timedelta(int(n)) for n in N])
MOMENTS = pa.array([datetime(2024, 1, 1, int(n), tzinfo=UTC) for n in N])
IDS = [uuid.UUID(int=int(n % 5)) for n in N]
BANDS = pd.cut(N, [-1, 5, 12, 30])
READINGS = [
    *((NUMBERS.cast(t), NUMBERS) for t in ("int8", "uint64", "float16", "float32", "string")),
    *(
        (pa.array([Decimal(int(n * 3)) for n in N], t), NUMBERS)
        for t in (pa.decimal32(5, 2), pa.decimal128(38, 9), pa.decimal256(76, 38))
    ),
    (pa.compute.run_end_encode(NUMBERS), NUMBERS),
    (pd.Series(N * 3).astype("Sparse[int]"), NUMBERS),
    (pd.Series(N * 3, dtype="UInt8"), NUMBERS),
    (pl.Series(N * 3, dtype=pl.Int128), NUMBERS),
    ((N * 3).astype(">i4"), NUMBERS),
    ((N * 3).astype(np.longdouble), NUMBERS),
    ([int(n * 3) if n % 2 else f" {n * 3}.0" for n in N], NUMBERS),
    *((WORDS.cast(t), WORDS) for t in (pa.large_string(), pa.string_view())),
    (WORDS.dictionary_encode(), WORDS),
    (pa.chunked_array([WORDS[:7].dictionary_encode(), WORDS[7:].dictionary_encode()]), WORDS),
    (pl.Series(WORDS).cast(pl.Enum([f"w{n}" for n in range(9)])), WORDS),
    (pl.Series(WORDS).cast(pl.Categorical), WORDS),
    (pl.Series(WORDS.to_pylist(), dtype=pl.Object), WORDS),
    (np.array(WORDS.to_pylist()), WORDS),
    (pa.array(IDS, pa.uuid()), list(map(str, IDS))),
    (pd.Series(IDS), list(map(str, IDS))),
    (pd.Series(BANDS), BANDS.astype(str)),
    (pd.Series(pd.arrays.IntervalArray(BANDS)), BANDS.astype(str)),
    (pa.ExtensionArray.from_storage(pa.bool8(), pa.array(N % 2, pa.int8())), N % 2 == 1),
    (DAYS.cast(pa.date64()), DAYS),
    (pd.Series(pd.PeriodIndex(DAYS.to_pylist(), freq="D")), DAYS),
    (np.array(DAYS.to_pylist(), "M8[D]"), DAYS),
    (DAYS.dictionary_encode(), DAYS),
    *((MOMENTS.cast(pa.timestamp("ns", z)), MOMENTS) for z in (None, "Asia/Tokyo", "+05:30")),
    ([f"{each:%Y-%m-%d %H:%M:%S} UTC" for each in MOMENTS.to_pylist()], MOMENTS),
    (SECONDS.cast(pa.duration("ns")), SECONDS),
    (pa.array(N * 3, pa.int32()).cast(pa.time32("s")), SECONDS),
    (pa.array([(0, 0, int(n) * 3 * 10**9) for n in N], pa.month_day_nano_interval()), SECONDS),
    ([f"PT{n * 3}S" for n in N], SECONDS),
]


@pytest.mark.parametrize(("column", "plain"), READINGS, ids=range(len(READINGS)))
def test_each_type_has_the_value_that_a_person_expects(tmp_path, column, plain):
    (vocabulary, encode), (expected, ids) = of_frame({"x": column}), of_frame({"x": plain})
    assert vocabulary == expected
    assert (encode(expected) == ids(expected)).all()
    if isinstance(column, pa.Array):
        pyarrow.feather.write_feather(pa.table({"x": column}), tmp_path / "a.arrow")
        assert of_files(tmp_path / "a.arrow")[0] == expected


@pytest.mark.parametrize("column", [pd.PeriodIndex(DAYS.to_pylist(), freq="D"), pd.Categorical(N)])
def test_pandas_own_types_survive_parquet(tmp_path, column):
    (frame := pd.DataFrame({"x": column})).to_parquet(tmp_path / "a.parquet")
    assert of_files(tmp_path / "a.parquet")[0] == of_frame(frame)[0]


def test_declared_categories_of_numbers_are_codes():
    assert of_frame(pd.DataFrame({"x": pd.Categorical(N)}))[0].features[0].role == "categorical"


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[1]] * ROWS),
        pa.array([[1]] * ROWS, pa.list_view(pa.int8())),
        pa.array([{"a": 1}] * ROWS),
        pa.array([[("a", 1)]] * ROWS, pa.map_(pa.string(), pa.int8())),
        pa.array([b"\xff"] * ROWS, pa.binary_view()),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((ROWS, 2))),
        pl.Series([[1, 2]] * ROWS, dtype=pl.Array(pl.Int128, 2)),
        pd.Series([object(), "a"] * (ROWS // 2)),
        pd.Series([{1}, [2]] * (ROWS // 2)),
        N * 1j,
    ],
    ids=range(10),
)
def test_what_is_no_single_value_is_left_out_with_the_reason(column):
    vocabulary, _ = of_frame({"x": column, "y": WORDS})
    assert vocabulary.left_out == {"x": "nested or binary values"}
    with pytest.raises(UserError, match="'y' holds nested or binary"):
        frame_ids({"y": column}, vocabulary)


@pytest.mark.parametrize("dates", [DAYS, DAYS.cast(pa.string())])
def test_dates_are_refused_where_the_model_knows_plain_numbers(dates):
    with pytest.raises(UserError, match=r"'x' holds .* knows it as plain numbers"):
        frame_ids({"x": dates}, of_frame({"x": NUMBERS})[0])


def test_serial_dates_are_refused_where_the_model_knows_dates(tmp_path):
    (tmp_path / "a.csv").write_text("x\n45292\n45293\n45293\n")
    with pytest.raises(UserError, match="'x' holds times, but 45292 is a number"):
        of_files(tmp_path / "a.csv")[1](of_frame({"x": DAYS})[0])
