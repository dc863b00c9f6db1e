"""Delta and Iceberg tables give exactly their live rows."""

import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from datetime import UTC, date, datetime
from pathlib import Path
from types import SimpleNamespace

import deltalake
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.types import LongType

from infra.stack import BUCKET
from tabtransformer.data import keys, readers
from tabtransformer.data.filters import scan_where
from tabtransformer.data.lakes import IcebergTable
from tabtransformer.data.listing import list_files
from tabtransformer.data.reading import read_table
from tabtransformer.data.sources import Files
from tabtransformer.data.values import ValueType
from tabtransformer.errors import UserError
from tabtransformer.storage import formats, fs
from tests.lakes import (
    LIVE,
    commit,
    create_iceberg,
    delete_by_position,
    delete_by_vector,
    write_delta,
    write_iceberg,
)
from tests.support import running_stack, scan_files, vocabulary_of, vocabulary_of_shards


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def numbers(source, name="number"):
    batches = read_table(scan_files([str(source)]), [name])
    return sorted(cell for batch in batches for cell in batch[name].to_pylist())


def rows_of(source):
    table = scan_files([str(source)])
    batches = read_table(table, list(table.columns))
    return [row for batch in batches for row in pa.table(batch).to_pylist()]


def copies(source):
    """Return each copy that a table is read from, with the time when it was written."""
    own = (s.parquet_uri for s in scan_files([source]).shards if s.parquet_uri != s.file.uri)
    return {uri: os.stat(uri).st_mtime_ns for uri in own}


def by_number(rows):
    return sorted(rows, key=lambda row: row["number"])


VECTORS = {"delta.enableDeletionVectors": "true"}
MAPPING = {"delta.columnMapping.mode": "name"}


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
        "from tabtransformer.data import lakes, scan, sources\n"
        "print(scan.scan(sources.Files([lakes.IcebergTable('prod.shop.customers')])).rows)"
    )
    variables = os.environ | {"PYICEBERG_CATALOG__PROD__URI": uri}  # read once, on import
    assert int(subprocess.check_output([sys.executable, "-c", program], env=variables)) == len(LIVE)


@pytest.mark.parametrize("name", ["shop.customers", "prod..customers", "nowhere.shop.customers"])
def test_a_wrong_catalog_name_gets_its_remedy(name):
    with pytest.raises(UserError, match=r"CATALOG\.NAMESPACE\.TABLE|CATALOG__NOWHERE__URI"):
        IcebergTable(name).files()


@pytest.mark.parametrize("settings", [VECTORS, VECTORS | MAPPING], ids=["vectors", "mapping"])
def test_delta_rows_that_a_vector_deletes_are_gone(settings):
    rows = LIVE.rename({"plan": "the plan"})
    deltalake.write_deltalake("t", rows.to_arrow(), partition_by="autopay", configuration=settings)
    delete_by_vector("t", [0, 5, 6])
    live = pl.DataFrame(deltalake.DeltaTable("t").scan().read_all()).sort("number")
    assert (numbers("t"), len(live)) == (live["number"].to_list(), len(rows) - 3)
    assert vocabulary_of_shards("t") == vocabulary_of(live)
    assert len(copies("t")) == len(settings)  # without mapping, only the file with the vector


def test_a_delta_copy_keeps_its_order_and_is_redone_only_when_its_rows_change():
    for part in LIVE.iter_slices(100):
        deltalake.write_deltalake(
            "t", part.to_arrow(), mode="append", configuration=MAPPING | VECTORS
        )
    rows, first, table = rows_of("t"), copies("t"), scan_files(["t"])
    deltalake.DeltaTable("t").alter.set_table_description("It changes no row.")
    deltalake.DeltaTable("t").create_checkpoint()
    assert copies("t") == first
    shutil.rmtree("_copies")
    assert (rows_of("t"), scan_files(["t"]).fingerprint) == (rows, table.fingerprint)
    first, names = copies("t"), pl.Series(keys.names_of(table, np.arange(table.rows)))
    delete_by_vector("t", [0])
    later = [row for row in rows if row["number"] != LIVE["number"][-100]]
    assert (rows_of("t"), len(copies("t").items() - first.items())) == (later, 1)
    assert scan_files(["t"]).fingerprint != table.fingerprint
    # The rows of the changed file lose their names, rather than pass them to their neighbours.
    found = keys.find_named(scan_files(["t"]), names)
    assert [later[at] for at in found if at >= 0] == [r for r in rows if r["number"] < 1400]


def test_a_replaced_copy_serves_running_jobs_for_a_day(monkeypatch):
    held = []
    for hour in (0, 1, 2, 25.5):
        monkeypatch.setattr(readers, "time", SimpleNamespace(time=lambda hour=hour: 3600 * hour))
        rows = pa.table({"number": [1]})
        deltalake.write_deltalake("t", rows, mode="overwrite", configuration=MAPPING)
        held += copies("t")
    assert [os.path.exists(each) for each in held] == [False, True, True, True]


def test_a_table_that_workers_get_holds_no_open_lake():
    deltalake.write_deltalake("t", LIVE.to_arrow(), configuration=MAPPING)
    table = pickle.loads(pickle.dumps(scan_files(["t"])))
    assert sum(len(batch["number"]) for batch in read_table(table, ["number"])) == len(LIVE)


def test_the_hidden_columns_of_row_tracking_are_no_features():
    rows = pa.table({"number": [1, 2]})
    deltalake.write_deltalake("t", rows)
    pq.write_table(rows.append_column("_row-id-col-5f3a", pa.array([0, 1])), "t/rewritten.parquet")
    size = os.path.getsize("t/rewritten.parquet")
    added = {"path": "rewritten.parquet", "size": size, "partitionValues": {}, "baseRowId": 2}
    features = ["rowTracking", "domainMetadata"]
    commit(
        "t",
        {"protocol": {"minReaderVersion": 1, "minWriterVersion": 7, "writerFeatures": features}},
        {"add": added | {"modificationTime": 0, "dataChange": True}},
    )
    assert by_number(rows_of("t")) == [{"number": n} for n in (1, 1, 2, 2)]


def test_delta_columns_follow_the_schema_through_swaps_and_drops():
    """Mapping was turned on later, so the file has the columns' first names."""
    deltalake.write_deltalake("t", pa.table({"a": [1], "b": [2], "c": [3]}))
    log = map(json.loads, next(Path("t/_delta_log").glob("*.json")).read_text().splitlines())
    metadata = next(action["metaData"] for action in log if "metaData" in action)

    def describe(**physical):
        fields = [
            {"name": name, "type": "long", "nullable": True}
            | {
                "metadata": {
                    "delta.columnMapping.physicalName": own,
                    "delta.columnMapping.id": ord(own),
                }
            }
            for name, own in physical.items()
        ]
        schema = json.dumps({"type": "struct", "fields": fields})
        protocol = {"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}}
        commit(
            "t",
            protocol,
            {"metaData": metadata | {"schemaString": schema, "configuration": MAPPING}},
        )
        return rows_of("t")

    assert (describe(a="a", b="b", c="c"), copies("t")) == ([{"a": 1, "b": 2, "c": 3}], {})
    assert describe(a="b", b="a", c="c") == [{"a": 2, "b": 1, "c": 3}]
    assert describe(a="a", b="b") == [{"a": 1, "b": 2}]
    assert describe(a="a", b="b", c="d") == [{"a": 1, "b": 2, "c": None}]


@pytest.mark.parametrize(
    "values",
    [
        ["it's", 'a "b" \\', "x' or ''='", "", None],
        [-1, 2**62 + 1, 2**62, None],
        [True, False],
        [date(2026, 1, 31), None],
        [0.1, 1e20],
        [datetime(2026, 1, 31, 5, tzinfo=UTC), datetime(2026, 1, 31, 6, tzinfo=UTC)],
    ],
    ids=lambda values: type(values[0]).__name__,
)
def test_copied_delta_partitions_of_any_type_hold_every_row_once(values):
    rows = pa.table({'The "key"': values, "number": range(len(values))})
    deltalake.write_deltalake("t", rows, partition_by='The "key"', configuration=MAPPING)
    live = [row | {'The "key"': None} if "" in row.values() else row for row in rows.to_pylist()]
    assert by_number(rows_of("t")) == live  # to Delta, empty text is a missing partition value


def test_a_delta_partition_of_text_stays_text():
    rows = pl.DataFrame({"zip": ["01", "02"], "month": [1, 2], "number": [1, 2]})
    deltalake.write_deltalake("t", rows.to_arrow(), partition_by=["zip", "month"])
    assert (vocabulary_of_shards("t"), copies("t")) == (vocabulary_of(rows), {})
    assert list(scan_files(["t"]).columns["zip"].value_types) == [ValueType.TEXT]


@pytest.mark.parametrize(("value", "was_right"), [("2026-01-31", True), ("6", True), ("06", False)])
def test_a_text_partition_has_another_fingerprint_only_if_it_was_misread(value, was_right):
    deltalake.write_deltalake("t", pa.table({"key": [value], "number": [1]}), partition_by="key")
    shutil.copytree("t", "folders", ignore=shutil.ignore_patterns("_delta_log"))
    assert (scan_files(["t"]).fingerprint == scan_files(["folders"]).fingerprint) == was_right


def test_a_column_that_no_file_holds_yet_is_empty(tmp_path):
    rows = pa.table({"number": [1]})
    deltalake.write_deltalake("d", rows)
    deltalake.DeltaTable("d").alter.add_columns(deltalake.Field("new", "long"))
    with create_iceberg(f"{tmp_path}/i", rows).update_schema() as update:
        update.add_column("new", LongType())
    for root in "di":
        assert (rows_of(root), copies(root)) == ([{"new": None, "number": 1}], {})


def test_a_table_with_no_rows_has_its_columns(tmp_path):
    rows = pa.table({"number": [1], "key": ["a"]})
    deltalake.DeltaTable.create("d", rows.schema, partition_by="key")
    create_iceberg(f"{tmp_path}/i", rows).delete()
    for root in "di":
        assert (scan_files([root]).rows, list(scan_files([root]).columns)) == (0, ["key", "number"])


@pytest.mark.parametrize("mode", ["none", "name", "id"])
def test_a_copied_delta_file_has_the_rows_of_deltalakes_own_scan(mode, tmp_path):
    """Its path needs escapes, it has several batches, and the table is reached through a link."""
    cells = [
        {
            "nest": {"a b": 1, "in": {"c": "x"}},
            "list": [{"d": 1.5}, None],
            "map": [("k", {"e": 1})],
        },
        {"nest": {"a b": None, "in": None}, "list": [], "map": []},
        {"nest": None, "list": None, "map": None},
    ]
    kind = pa.map_(pa.string(), pa.struct([("e", pa.int64())]))
    columns = {
        n: pa.array([c[n] for c in cells] * 7000, kind if n == "map" else None) for n in cells[0]
    }
    rows = pa.table(columns | {"number": range(21_000), "city": ["São 100%"] * 21_000})
    settings = VECTORS | {"delta.columnMapping.mode": mode}
    deltalake.write_deltalake("the lake", rows, partition_by="city", configuration=settings)
    delete_by_vector("the lake", [0, 16_383, 16_384, 17_000])
    (tmp_path / "t").symlink_to("the lake")
    live = pa.table(deltalake.DeltaTable("t").scan().read_all())
    assert (pq.read_table(*copies("t")).to_pylist(), len(live)) == (live.to_pylist(), 20_996)


@pytest.mark.parametrize("write", [write_delta, write_iceberg])
def test_a_lost_data_file_is_named(tmp_path, write):
    write(f"{tmp_path}/t")
    os.remove(lost := list_files(["t"])[0].uri)
    with pytest.raises(UserError, match=Path(lost).name):
        scan_files(["t"])


def test_a_delta_feature_that_the_library_lacks_is_named():
    deltalake.write_deltalake("t", LIVE.to_arrow())
    features = {"readerFeatures": ["ofTomorrow"], "writerFeatures": ["ofTomorrow"]}
    commit("t", {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features})
    with pytest.raises(UserError, match="ofTomorrow"):
        scan_files(["t"])


def test_plain_tables_are_read_in_place_with_the_fingerprint_of_earlier_releases(tmp_path):
    write_delta(f"{tmp_path}/d")
    deltalake.write_deltalake(
        "d", LIVE.with_columns(new=1).to_arrow(), mode="append", schema_mode="merge"
    )
    files = sorted(map(Path, deltalake.DeltaTable("d").file_uris()))
    marks = [
        (f.name, [f.parent.name.split("=")], f.stat().st_size, f.stat().st_mtime_ns) for f in files
    ]
    assert (scan_files(["d"]).fingerprint, copies("d")) == (formats.digest(marks), {})
    create_iceberg(f"{tmp_path}/i", LIVE.to_arrow(), by=["plan"])
    marks = [(f.name, (), f.stat().st_size, None) for f in sorted(Path("i/data").glob("*/*"))]
    assert (scan_files(["i"]).fingerprint, copies("i")) == (formats.digest(marks), {})


def test_iceberg_files_have_the_partition_values_that_hold_in_every_row(tmp_path):
    rows = pa.table({"day": [date(2026, 1, 31), None], "on": [True, False], "number": [1, 2]})
    table = create_iceberg(f"{tmp_path}/t", rows, by=["day", "on"])
    with table.update_schema() as update:
        update.rename_column("on", "off")
    assert {file.partition for file in list_files(["t"])} == {
        (("day", "2026-01-31"), ("off", "true")),
        (("day", None), ("off", "false")),
    }
    assert numbers("t/data/day=2026-01-31") == [1]


@pytest.mark.parametrize("seed", range(3))
def test_an_iceberg_table_is_what_its_library_reads_after_any_changes(tmp_path, seed):
    dice = random.Random(seed)
    first = {"number": [0], "a": [1], "b": [2], "nest": [{"x": 1, "y": 2}]}
    table = create_iceberg(f"{tmp_path}/t", pa.table(first))
    for step in range(1, 7):
        names = [name for name in table.schema().column_names if name not in ("number", "nest")]
        free = dice.choice([name for name in ("a", "b", "c", "c d", "e-f") if name not in names])
        with table.update_schema() as update:
            match dice.choice(["rename", "drop", "add"] if len(names) > 3 else ["rename", "add"]):
                case "rename":
                    update.rename_column(dice.choice(names), free)
                case "drop":
                    update.delete_column(dice.choice([n for n in names if "." not in n]))
                case "add":
                    update.add_column(free, LongType())
        if dice.random() < 0.5:
            row = {name: step for name in table.schema().column_names if name != "nest"}
            table.append(pa.Table.from_pylist([row], table.schema().as_arrow()))
        pq.write_table(table.scan().to_arrow(), "live.parquet")
        assert by_number(rows_of("t")) == by_number(rows_of("live.parquet"))


def test_only_the_iceberg_file_with_deleted_rows_is_copied(tmp_path):
    table = create_iceberg(f"{tmp_path}/t", pa.table({"number": [1, 2, 3]}))
    (task,) = table.scan().plan_files()
    table.append(pa.table({"number": [4]}))
    delete_by_position(table, task.file.file_path, [1])
    assert (numbers("t"), len(first := copies("t"))) == ([1, 3, 4], 1)
    table.append(pa.table({"number": [5]}))
    assert (numbers("t"), copies("t")) == ([1, 3, 4, 5], first)
    delete_by_position(table, task.file.file_path, [0])
    assert numbers("t") == [3, 4, 5]


def in_hadoops_names(root):
    for number, file in enumerate(sorted(Path(root, "metadata").glob("0*.metadata.json")), 1):
        file.rename(file.with_name(f"v{number}.metadata.json"))


def test_an_iceberg_table_that_is_rebuilt_in_place_is_read_anew(tmp_path):
    found = []
    for number in (1, 2):
        shutil.rmtree("t", ignore_errors=True)
        create_iceberg(f"{tmp_path}/t", pa.table({"the number": [number]}))
        in_hadoops_names("t")
        metadata = Path("t/metadata/v2.metadata.json")
        metadata.write_text(metadata.read_text().ljust(10_000))
        assert numbers("t", "the number") == [number]
        found.append(scan_files(["t"]).fingerprint)
    assert found[0] != found[1]


@pytest.mark.parametrize("hint", ["2", "2\n", "v2.metadata.json", "9", ""])
def test_an_iceberg_hint_is_followed_up_within_its_own_table(tmp_path, hint):
    create_iceberg(f"{tmp_path}/t", pa.table({"number": [1]})).overwrite(pa.table({"number": [2]}))
    in_hadoops_names("t")
    Path("t/metadata/version-hint.text").write_text(hint)
    assert numbers("t") == [2]
    earlier = create_iceberg(f"{tmp_path}/earlier", pa.table({"number": [0]}))
    shutil.copy(earlier.metadata_location, "t/metadata/v4.metadata.json")
    if "2" in hint:
        assert numbers("t") == [2]
    else:
        with pytest.raises(UserError, match="Only its catalog knows"):
            scan_files(["t"])


@pytest.mark.servers
def test_copied_tables_on_s3(tmp_path):
    with running_stack(tmp_path / "stack", "minio") as stack:
        rows, workdir = pa.table({"the number": [1, 2, 3], "key": ["a b"] * 3}), f"s3://{BUCKET}/w"
        deltalake.write_deltalake("t", rows, partition_by="key", configuration=VECTORS)
        delete_by_vector("t", [1])
        for file in filter(Path.is_file, Path("t").rglob("*")):
            fs.write(f"s3://{BUCKET}/{file}", file.read_bytes())
        service = {"s3.endpoint": stack.environment["AWS_ENDPOINT_URL"], "s3.region": "us-east-1"}
        create_iceberg(f"s3://{BUCKET}/i", rows.take([0, 2]), by=["key"], **service)
        for root in "ti":
            table = scan_files([f"s3://{BUCKET}/{root}"], workdir=workdir)
            (batch,) = read_table(table, ["the number"])
            assert batch["the number"].to_pylist() == [1, 3]
            assert table.shards[0].parquet_uri.startswith(workdir)


def test_a_filter_prunes_lake_files_before_they_are_copied_and_follows_deletes(tmp_path):
    rows = pa.table({"zip": ["1", "01", "01", "01"], "the number": [0, 1, 2, 3]})
    create_iceberg(f"{tmp_path}/i", rows, by=["zip"])
    for part in (rows[:1], rows[1:]):
        deltalake.write_deltalake(
            "d", part, mode="append", partition_by="zip", configuration=VECTORS
        )

    def kept(root):
        table = scan_where(Files([root]), """zip = '01' and "the number" > 1""", ".", [])
        return [
            n
            for batch in read_table(table, ["the number"])
            for n in batch["the number"].to_pylist()
        ]

    for root in "di":
        Path(next(f.uri for f in list_files([root]) if f.partition == (("zip", "1"),))).unlink()
        assert kept(root) == [2, 3]
    delete_by_vector("d", [1])
    assert kept("d") == [3]
