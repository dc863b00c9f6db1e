"""Delta and Iceberg tables give exactly their live rows."""

import os
import subprocess
import sys

import deltalake
import polars as pl
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from tabtransformer.data.reading import read_table
from tabtransformer.errors import UserError
from tests.lakes import LIVE, write_delta, write_iceberg
from tests.support import scan_files, vocabulary_of, vocabulary_of_shards


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def numbers(source, name="number"):
    batches = read_table(scan_files([str(source)]), [name])
    return sorted(cell for batch in batches for cell in batch[name].to_pylist())


@pytest.mark.parametrize("write", [write_delta, write_iceberg])
def test_only_live_rows_count_however_the_table_is_named(tmp_path, write):
    write(root := f"{tmp_path}/lake/t")
    for source in (root, "lake", "lake/*", "lake/t/**/*.parquet"):
        assert numbers(source) == LIVE["number"].to_list(), source
    assert vocabulary_of_shards(root) == vocabulary_of(LIVE)


def test_a_partition_of_a_delta_table(tmp_path):
    write_delta(f"{tmp_path}/t")
    assert numbers("t/autopay=true") == LIVE.filter("autopay")["number"].to_list()
    assert scan_files(["t"]).snapshots == "Delta version 2"


def test_a_delta_partition_may_have_any_name():
    rows = pl.DataFrame({"city": ["São Paulo", "a/b%20", None], "number": [1, 2, 3]})
    deltalake.write_deltalake("t", rows.to_arrow(), partition_by=["city"])
    batches = read_table(scan_files(["t"]), ["number", "city"])
    found = {batch["number"][0].as_py(): batch["city"][0].as_py() for batch in batches}
    assert found == dict(rows.select("number", "city").rows())


def test_deletion_vectors_are_refused_by_name():
    settings = {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake("t", LIVE.to_arrow(), configuration=settings)
    with pytest.raises(UserError, match="deletion vectors"):
        scan_files(["t"])


def test_an_iceberg_column_keeps_its_values_when_renamed(tmp_path):
    table = write_iceberg(f"{tmp_path}/t")
    before = table.metadata_location
    with table.update_schema() as update:
        update.rename_column("number", "row")
    assert numbers("t", "row") == numbers(before) == LIVE["number"].to_list()
    assert scan_files(["t"]).snapshots == f"Iceberg snapshot {table.current_snapshot().snapshot_id}"


def test_an_iceberg_table_that_was_made_twice_needs_its_metadata_file(tmp_path):
    write_iceberg(f"{tmp_path}/t")
    write_iceberg(f"{tmp_path}/t")
    with pytest.raises(UserError, match="metadata_location"):
        scan_files(["t"])


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    write_delta(f"{tmp_path}/t")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UserError, match=r"is a Delta table.*\[delta\]"):
        scan_files(["t"])


def test_a_hudi_table_is_refused(tmp_path):
    (tmp_path / "t/.hoodie").mkdir(parents=True)
    (tmp_path / "t/.hoodie/hoodie.properties").touch()
    LIVE.write_parquet("t/a.parquet")
    with pytest.raises(UserError, match="is a Hudi table"):
        scan_files(["t"])


def test_an_iceberg_table_by_its_name_in_a_catalog(tmp_path):
    uri = f"sqlite:///{tmp_path}/catalog.db"
    catalog = SqlCatalog("prod", uri=uri, warehouse=str(tmp_path))
    catalog.create_namespace("shop")
    catalog.create_table("shop.customers", LIVE.to_arrow().schema).append(LIVE.to_arrow())
    program = (
        "from tabtransformer.data import lakes, scan\n"
        "print(scan.scan(lakes.IcebergTable('prod.shop.customers')).rows)"
    )
    variables = os.environ | {"PYICEBERG_CATALOG__PROD__URI": uri}  # read once, on import
    assert int(subprocess.check_output([sys.executable, "-c", program], env=variables)) == len(LIVE)
