"""How fast a CSV file becomes a parquet shard, beside pyarrow alone."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import polars as pl
import pyarrow.csv
import pyarrow.parquet as pq

from tabtransformer.data.scan import scan
from tabtransformer.data.sources import Files
from tabtransformer.evaluation import speed

ROWS, REPEATS = 1_000_000, 5


def _seconds(read: Callable[[str], object]) -> float:
    """Return the best of a few runs, each of which gets an empty folder."""
    times = []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            read(folder)
            times.append(time.perf_counter() - began)
    return min(times)


def rates(table: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        pl.scan_parquet(table / "*.parquet").head(ROWS).sink_csv(file := f"{folder}/rows.csv")
        ways: dict[str, Callable[[str], object]] = {
            "pyarrow, into memory": lambda _: pyarrow.csv.read_csv(file),
            "pyarrow, to parquet": lambda to: pq.write_table(pyarrow.csv.read_csv(file), f"{to}/a"),
            "tabtransformer, to parquet": lambda to: scan(Files([file]), to),
        }
        size = Path(file).stat().st_size / 1e6
        lines = [[name, f"{size / _seconds(read):.0f}"] for name, read in ways.items()]
    return speed.table(("Reading CSV", "MB a second"), lines)
