"""Generated tables with a column of remarks, hardly two of which are alike."""

from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.accuracy.rules import random_words

SHARD_ROWS = 100_000


def write(folder: Path, rows: int) -> Path:
    """Return a table's folder, which is written once."""
    table = folder / f"{rows}-with-text"
    if not table.exists():
        (partial := folder / f"{table.name}.partial").mkdir(parents=True, exist_ok=True)
        for index in range(rows // SHARD_ROWS):
            amounts = np.random.default_rng(index).random(SHARD_ROWS)
            shard = pl.DataFrame(
                {"remark": random_words(SHARD_ROWS, str(index)), "amount": amounts}
            )
            shard.write_parquet(partial / f"{index:05}.parquet")
        partial.rename(table)
    return table
