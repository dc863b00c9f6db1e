import shutil

import pandas as pd
import polars as pl
import pytest

from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tests.support import customers, scan_files, vocabulary_of, vocabulary_of_shards, write_shards


def test_shards_of_differing_types_are_one_table(tmp_path):
    frame = customers(400)
    a, b, c, d = frame.iter_slices(100)
    shards = [
        a.with_columns(pl.col("region").cast(pl.Float32), pl.col("plan").cast(pl.Categorical)),
        b.with_columns(pl.col("region").cast(pl.Int8), plan=" " + pl.col("plan")),
        c.select(reversed(c.columns)).with_columns(pl.col("tenure").cast(pl.Float64)),
        d,
        pl.DataFrame(schema={"region": pl.String, "other": pl.Int64}),
    ]
    assert vocabulary_of_shards(write_shards(tmp_path, shards)) == vocabulary_of(frame)


def test_a_column_that_early_shards_lack_or_leave_null_is_missing_there(tmp_path):
    early = [pl.DataFrame({"a": ["x", "y"], "null": [None, None]})] * 20
    late = pl.DataFrame({"a": ["x"] * 12, "late": ["k"] * 12, "null": [i / 7 for i in range(12)]})
    _, late, null = vocabulary_of_shards(write_shards(tmp_path, [*early, late])).features
    assert (late.missing, late.counts, null.role, null.missing) == (40, [12], "numeric", 40)


def test_bookkeeping_is_skipped_and_hive_folders_are_a_column(tmp_path):
    for country in ("DE", "C%C3%B4te", "__HIVE_DEFAULT_PARTITION__"):
        (tmp_path / f"country={country}").mkdir()
        pl.DataFrame({"a": ["x", "y"] * 5}).write_parquet(tmp_path / f"country={country}/000_0")
    for name in ("_SUCCESS", ".part.crc", "README.md"):
        (tmp_path / name).touch()
    country = vocabulary_of_shards(tmp_path).features[1]
    assert (country.name, country.values, country.missing) == ("country", ["Côte", "DE"], 10)
    assert scan_files([f"{tmp_path}/country=D*"]).rows == 10


@pytest.mark.parametrize("kept_bytes", [0, 200])
def test_a_truncated_shard_is_named(tmp_path, kept_bytes):
    write_shards(tmp_path, customers(200).iter_slices(100))
    shard = tmp_path / "part-001.parquet"
    shard.write_bytes(shard.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match=r"part-001\.parquet (as parquet|is empty)"):
        scan_files([str(tmp_path)])


def test_text_in_one_shard_and_numbers_in_another_need_a_role(tmp_path):
    write_shards(tmp_path, [pl.DataFrame({"zip": ["3"] * 5}), pl.DataFrame({"zip": [3] * 5})])
    with pytest.raises(UserError, match=r"'zip' is text in .*000.parquet and number in .*001"):
        vocabulary_of_shards(tmp_path)
    assert vocabulary_of_shards(tmp_path, categorical=["zip"]).features[0].counts == [10]


def test_the_fingerprint_follows_the_shards_and_not_their_folder(tmp_path):
    before = scan_files([write_shards(tmp_path / "a", [customers(50)])]).fingerprint
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert scan_files([str(tmp_path / "b")]).fingerprint == before
    assert scan_files([write_shards(tmp_path / "b", [customers(50, seed=1)])]).fingerprint != before


def test_odd_names_are_just_names(tmp_path):
    names = ["*", "^a.*$", "a", "a.b", "count", "value", "é t"]
    frame = pd.DataFrame({name: [f"{name}1", f"{name}2"] * 5 for name in names})
    frame.to_parquet(tmp_path / "odd.parquet")
    vocabulary = vocabulary_of_shards(tmp_path)
    assert [f.values for f in vocabulary.features] == [[f"{n}1", f"{n}2"] for n in names]
    for rows in (frame, pl.from_pandas(frame)):
        assert frame_ids(rows, vocabulary)[:2].tolist() == [[2] * 7, [3] * 7]


def test_a_name_as_icebergs_files_escape_it_finds_the_tables_own(tmp_path):
    table = scan_files([write_shards(tmp_path, [pl.DataFrame({"Monthly Charges": [1, 2]})])])
    assert table.require(["Monthly_x20Charges"], "") == {"Monthly_x20Charges": "Monthly Charges"}
