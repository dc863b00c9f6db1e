"""One table gets the same roles and ids, whichever way it comes in."""

import json
import tempfile
import uuid
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tabtransformer.data.arrays import column_names, frame_columns
from tabtransformer.data.reading import read_table
from tabtransformer.data.schema import schema_of
from tabtransformer.data.values import as_series, lists_as_text
from tabtransformer.errors import UserError
from tabtransformer.features.builder import Builder
from tabtransformer.features.encoding import batch_ids, frame_ids
from tabtransformer.registry import serving
from tabtransformer.scoring import standalone
from tabtransformer.scoring.export import encoding_tables
from tabtransformer.settings import VocabularySettings
from tests.support import scan_files, vocabulary_of_shards, write_workbook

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
    "notes": lambda n: " ".join(chr(97 + (n * step) % 26) * 3 for step in (1, 3, 7)) + f" {n // 9}",
}
NESTED = {
    "tags": lambda n: ["whole milk", "équipe", 'say "hi"', "a, b", "tea"][n % 3 :][: n % 4],
    "basket": lambda n: [n % 7, None, n % 5][: n % 4],
    "slots": lambda n: [START + timedelta(hours=n % 5), START][: 1 + n % 2],
    "account": lambda n: {"spend": n * 1.5, "home": {"city": "xyz"[n % 3], "doors": [n % 4]}},
}


def of_frame(frame, **roles):
    columns = frame_columns(frame, column_names(frame))
    builder = Builder.for_table(schema_of(columns, "rows"), SETTINGS, **roles)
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


def exported(vocabulary):
    return json.loads(json.dumps(encoding_tables(vocabulary)))


def frames_of(table):
    pandas = table.to_pandas()
    return {
        "Arrow": table,
        "a batch": table.to_batches()[0],
        "pandas": pandas,
        "pandas on Arrow": table.to_pandas(types_mapper=pd.ArrowDtype),
        "objects": pandas.astype(object),
        "polars": pl.DataFrame(table),
        "lazy": pl.DataFrame(table).lazy(),
        "lists": table.to_pydict(),
    }


def entrances(table, folder):
    """Yield each one's name, vocabulary and encoder. A sheet is flat, with lists as JSON."""
    cells, flat = table.to_pylist(), table.flatten().flatten()
    for at, name in enumerate(flat.column_names):
        if pa.types.is_list(flat[name].type):
            flat = flat.set_column(at, name, lists_as_text(as_series(flat[name])).to_arrow())
    pq.write_table(table, folder / "a.parquet")
    pyarrow.feather.write_feather(table, folder / "a.feather")
    flat.to_pandas().to_csv(folder / "a.csv", index=False)
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.write(folder / "a.csv", "export/a.csv")
    (folder / "a.jsonl").write_text("\n".join(json.dumps(row, default=str) for row in cells))
    (folder / "a.json").write_text(json.dumps(cells, default=str, indent=1))
    write_workbook(
        folder / "a.xlsx", rows=[flat.column_names, *(r.values() for r in flat.to_pylist())]
    )
    for name in ("parquet", "feather", "csv", "zip", "jsonl", "json", "xlsx"):
        yield name, *of_files(folder / f"a.{name}")
    with open(folder / "a.csv", newline="") as text:
        request = serving._from_csv(text)
    read_csv = pd.read_csv(folder / "a.csv", dtype={"codes": str})
    for name, frame in (frames_of(table) | {"read_csv": read_csv, "request": request}).items():
        vocabulary, encode = of_frame(frame)
        yield name, vocabulary, encode
        yield name, vocabulary, lambda other, rows=frame: standalone.encode(rows, exported(other))


@settings(max_examples=12)
@given(
    st.sets(st.sampled_from(list(KINDS)), min_size=3),
    st.sets(st.sampled_from(list(NESTED))),
    st.integers(0, 2**32 - 1),
)
@example(set(KINDS), set(NESTED), 0)
def test_a_table_is_the_same_through_every_entrance(kinds, nested, seed):
    random = np.random.RandomState(seed)
    columns = {"plan": ["a", "b"] * (ROWS // 2)}
    for kind in sorted(kinds | nested):
        gaps = random.rand(ROWS) < random.choice([0, 0.2])
        numbers = zip(random.randint(60, size=ROWS).tolist(), gaps, strict=True)
        columns[kind] = [None if gap else (KINDS | NESTED)[kind](n) for n, gap in numbers]
    expected, encode = of_frame(table := pa.table(columns))
    assert set(expected.columns) == set(table.flatten().flatten().column_names)
    ids = encode(expected)
    assert (standalone.encode(table.to_pylist(), exported(expected)) == ids).all()
    with tempfile.TemporaryDirectory() as folder:
        for name, vocabulary, encode in entrances(table, Path(folder)):
            if not nested or name not in ("csv", "zip", "xlsx", "read_csv", "request"):
                assert vocabulary == expected, name  # only a model can say that text holds lists
            assert (encode(expected) == ids).all(), name


ODD_CELLS = [
    *(None, np.nan, pd.NA, "", " NaN", "NAN", "NA", " n/a ", "-", "#DIV/0!", "none of it"),
    *(True, "TRUE", 0, 2, " 2.0", "002", "1_0", "\uff11", "1e2", "-inf", 0.1, np.float32(0.1)),
    *(Decimal("2.00"), 2**70, 45292, "20240101", -1.7e12, 1_712_000_000_000, " 1712000000000.0"),
    *(START, START.date(), START.replace(tzinfo=UTC), np.datetime64(START), "2024-03-01T09:30+05"),
    *("2024-03-01 09:30:00 UTC", "2024-02-30", "01/02/2024", "1969-12-31T23:59:59.5"),
    *(time(9, 30), "9:30 pm", "-0:05", "-1 days +23:00:00", "2 days", "2 days,", "-PT5M"),
    *(timedelta(minutes=97), timedelta(minutes=-5), "pro", "e\u0301quipe", "aaa DDD new", b"pro"),
    *([], ["tea", None, " tea"], ("a, b", 2.0), {"tea"}, np.array([1, 2]), [[1]], [{"a": 1}]),
    *('["tea", 1.0]', "[tea]", '{"a": 1}', {}, {"a": 1}, object()),
]


def outcome(encode, refusal):
    try:
        return encode().tolist()
    except refusal:
        return "refused"


@pytest.mark.parametrize(
    ("kind", "role"),
    [
        *((kind, None) for kind in (*KINDS, "tags", "basket")),
        *((kind, "categorical") for kind in ("amounts", "moments", "waits")),
    ],
)
def test_the_exported_script_gives_any_cell_the_models_ids_or_its_refusal(kind, role):
    usual = [(KINDS | NESTED)[kind](n % 50) for n in range(2 * ROWS)]
    vocabulary, _ = of_frame({"x": usual}, **({role: ["x"]} if role else {}))
    tables, differing = exported(vocabulary), []
    for cell in ODD_CELLS:
        rows = {"x": [cell]}
        ours = outcome(partial(frame_ids, rows, vocabulary), UserError)
        if ours != (theirs := outcome(partial(standalone.encode, rows, tables), ValueError)):
            differing.append((cell, ours, theirs))
    assert not differing


def test_a_cells_ids_do_not_depend_on_the_types_of_its_neighbours():
    vocabulary, _ = of_frame({"x": [KINDS["moments"](n) for n in range(ROWS)]})
    cells = [1_712_000_000_000, "1712000000000", "2024-04-01T19:33:20", "NA", START]
    alone = [frame_ids({"x": [cell]}, vocabulary)[0].tolist() for cell in cells]
    assert alone[0] == alone[1] == alone[2] != alone[3]
    assert frame_ids({"x": cells}, vocabulary).tolist() == alone
    with pytest.raises(UserError, match="45292 is a number"):
        frame_ids({"x": [*cells, 45292]}, vocabulary)


ROW = {"a": {"b": 0.1, "c": [0.1]}, "d": "x"}
NARROW = pa.struct({"b": pa.float32(), "c": pa.list_(pa.float32())})


@pytest.mark.parametrize(
    ("table", "refusal"),
    [
        (pa.table({"a": pa.array([ROW["a"], None], NARROW), "d": ["x", None]}), None),
        (pa.table({"a.b": [0.1], "a": [{"c": [0.1]}], "d": ["x"]}), None),
        (pa.table({"a": [None], "d": ["x"]}), None),
        (pa.table({"a": [ROW["a"]]}), "'d'"),
        (pa.table({"a": [{"b": 0.1}], "d": ["x"]}), "'a.c'"),
        (pa.table({"a": [1], "d": ["x"]}), "'a.b'"),
        (pa.table({"a": [ROW["a"]], "a.b": [0.1], "d": ["x"]}), "'a.b' twice"),
        (pa.table({"a": [ROW["a"]], "d": [["x"]]}), "'d'"),
        (pa.table({"a": [ROW["a"]], "d": [{"e": 1}]}), "'d'"),
    ],
)
def test_the_exported_script_finds_and_misses_the_columns_that_the_model_does(table, refusal):
    known = pa.Table.from_pylist([ROW, {"a": {"b": 0.2, "c": [0.2, 1]}, "d": "y"}] * 9)
    vocabulary, _ = of_frame(known, categorical=["a.b"])
    for frame in (*frames_of(table).values(), table.to_pylist()):
        as_frame = pd.DataFrame(frame) if isinstance(frame, list) else frame
        if refusal is None:
            ids = standalone.encode(frame, exported(vocabulary))
            assert (ids == frame_ids(as_frame, vocabulary)).all()
            continue
        with pytest.raises(UserError, match=refusal):
            frame_ids(as_frame, vocabulary)
        with pytest.raises((KeyError, ValueError), match=refusal):
            standalone.encode(frame, exported(vocabulary))


@pytest.mark.parametrize("kind", ["few", "counts", "days"])
@pytest.mark.parametrize("is_listed", [False, True])
def test_a_marker_in_a_column_of_text_is_a_missing_number(tmp_path, kind, is_listed):
    clean = [None] * 9 + [KINDS[kind](n % 20) for n in range(ROWS)]
    marked = pa.table({"x": ["NA" if cell is None else str(cell) for cell in clean]})
    roles = {"categorical" if kind == "few" else "numeric": ["x"]} if is_listed else {}
    expected, encode = of_frame({"x": clean}, **roles)
    pq.write_table(marked.slice(0, 9).cast(pa.schema({"x": pa.large_string()})), tmp_path / "a.pq")
    pq.write_table(marked.slice(9), tmp_path / "b.pq")  # so that the markers are counted alone
    assert vocabulary_of_shards(tmp_path, SETTINGS, **roles) == expected
    assert of_frame(marked, **roles)[0] == expected
    assert (frame_ids(marked, expected) == encode(expected)).all()
    assert (standalone.encode(marked, exported(expected)) == encode(expected)).all()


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
    assert (standalone.encode({"x": column}, exported(expected)) == ids(expected)).all()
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
        pa.array([[[1]]] * ROWS),
        pa.array([[{"a": 1}]] * ROWS),
        [{f"{row} {key}": 1 for key in range(20)} for row in range(ROWS)],
        pa.array([[("a", 1)]] * ROWS, pa.map_(pa.string(), pa.int8())),
        pa.array([b"\xff"] * ROWS, pa.binary_view()),
        [np.ones((2, 2))] * ROWS,
        pl.Series([[1, 2]] * ROWS, dtype=pl.Array(pl.Int128, 2)),
        pd.Series([object(), "a"] * (ROWS // 2)),
        pd.Series([1, [2]] * (ROWS // 2)),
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
