"""A Delta and an Iceberg table, each after an overwrite and a delete."""

import tempfile

import polars as pl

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


def write_iceberg(root, **properties):
    from pyiceberg.catalog.sql import SqlCatalog

    with tempfile.TemporaryDirectory() as folder:
        catalog = SqlCatalog("c", uri="sqlite://", warehouse=folder, **properties)
    catalog.create_namespace("n")
    table = catalog.create_table("n.t", ROWS.to_arrow().schema, location=root)
    table.append(STALE.to_arrow())
    table.overwrite(ROWS.to_arrow())
    table.delete("number < 300")
    return table
