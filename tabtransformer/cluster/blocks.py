"""Bytes as a block of Ray Data. Workers read them, and need not import Ray Data for that."""

import pyarrow as pa


def as_block(content: bytes) -> pa.Table:
    """One row, so that Ray Data neither cuts it nor joins it with another."""
    return pa.table({"result": pa.array([content], pa.large_binary())})


def content_of(block: pa.Table) -> pa.Buffer:
    """Return a view. Taking the cell by its index would copy it, once for every worker."""
    _, offsets, data = block["result"].chunk(0).buffers()
    start, stop = memoryview(offsets).cast("q")[:2]
    return data[start:stop]
