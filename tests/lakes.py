"""Delta and Iceberg tables, with the deletes that Spark writes and the Python libraries do not."""

import json
import os
import struct
import tempfile
import uuid
import zlib
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import customers

ROWS = customers(1500).with_columns(number=pl.int_range(1500))
LIVE = ROWS.filter(pl.col("number") >= 300)
STALE = ROWS.with_columns(plan=pl.lit("stale"))


def write_delta(root, **options):
    from deltalake import DeltaTable, write_deltalake

    for rows in (STALE, ROWS):
        write_deltalake(
            root,
            rows.to_arrow(),
            mode="overwrite",
            partition_by=["autopay"],
            storage_options=options,
        )
    DeltaTable(root, storage_options=options).delete("number < 300")


def commit(root, *actions):
    log = Path(root, "_delta_log")
    version = len(list(log.glob("*.json")))
    (log / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def delete_by_vector(root, places):
    """Delete rows of a Delta table's newest file, as the protocol describes. Return its path."""
    from pyroaring import BitMap

    logs = sorted(Path(root, "_delta_log").glob("*.json"), reverse=True)
    actions = (json.loads(line) for log in logs for line in log.read_text().splitlines())
    added = next(action["add"] for action in actions if "add" in action)
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + BitMap(places).serialize()
    content = struct.pack(">BI", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    Path(root, f"deletion_vector_{uuid.UUID(int=0)}.bin").write_bytes(content)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": len(places)}
    removed = {"path": added["path"], "dataChange": True, "deletionTimestamp": 0}
    commit(root, {"remove": removed}, {"add": added | {"deletionVector": vector}})
    return added["path"]


def create_iceberg(root, rows, by=(), **properties):
    from pyiceberg.catalog.sql import SqlCatalog

    with tempfile.TemporaryDirectory() as folder:
        catalog = SqlCatalog("c", uri="sqlite://", warehouse=folder, **properties)
    catalog.create_namespace("n")
    table = catalog.create_table("n.t", rows.schema, location=root)
    for name in by:
        table.update_spec().add_identity(name).commit()
    table.append(rows)
    return table


def write_iceberg(root, **properties):
    table = create_iceberg(root, STALE.to_arrow(), **properties)
    table.overwrite(ROWS.to_arrow())
    table.delete("number < 300")
    return table


def delete_by_position(table, data_file, places):
    """Commit a file of positional deletes to an Iceberg table."""
    from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
    from pyiceberg.typedef import Record

    path = f"{table.location()}/data/{uuid.uuid4()}-deletes.parquet"
    pq.write_table(pa.table({"file_path": [data_file] * len(places), "pos": places}), path)
    bounds = {2147483546: data_file.encode()}  # the field id of file_path
    deletes = DataFile.from_args(
        content=DataFileContent.POSITION_DELETES,
        file_path=path,
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=len(places),
        file_size_in_bytes=os.path.getsize(path),
        lower_bounds=bounds,
        upper_bounds=bounds,
    )
    with table.transaction() as change, change.update_snapshot().fast_append() as snapshot:
        snapshot.append_data_file(deletes)
