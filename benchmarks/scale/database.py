"""The memory that reading a query from PostgreSQL takes: `python -m benchmarks.scale.database`."""

import os
import subprocess
import sys
import tempfile

from infra.stack.postgresql import Database, running

QUERY = """
select n as id, md5(n::text) as name, 'plan ' || n % 7 as plan, (n / 7.0)::numeric(12, 2) as spend,
    sin(n) as score, date '2020-01-01' + n % 2000 as joined, n % 3 = 0 as autopay
from generate_series(1, {rows}) as n
"""
# In a process of its own. VmHWM is its peak in KiB, and unlike ru_maxrss it is not inherited.
READ = """
import re, sys, time
from tabtransformer.data.scan import scan
from tabtransformer.data.sources import Files
from tabtransformer.data.sql import Query
began = time.perf_counter()
rows = scan(Files([Query(*sys.argv[1:3])]), sys.argv[3]).rows
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(rows, peak, time.perf_counter() - began)
"""


def _read(database: Database, rows: int) -> tuple[float, float]:
    """Return the peak in MiB, and the seconds."""
    with tempfile.TemporaryDirectory(prefix="tt-database-") as folder:
        command = [sys.executable, "-c", READ, database.uri, QUERY.format(rows=rows), folder]
        said = subprocess.check_output(command, env=os.environ | {"PGPASSWORD": database.password})
    count, peak, seconds = map(float, said.split())
    assert count == rows
    return peak / 1024, seconds


def growth(rows: int = 1_000_000) -> str:
    """Return a table for so many rows, and for ten times as many."""
    with running() as database:
        found = {count: _read(database, count) for count in (rows, 10 * rows)}
    lines = [
        f"| {count:,} | {peak:.0f} MiB | {peak / found[rows][0]:.2f} | {seconds:.1f} s |"
        for count, (peak, seconds) in found.items()
    ]
    return "\n".join(["| Rows | Peak memory | Ratio | Time |", "|---|---|---|---|", *lines])


if __name__ == "__main__":
    print(growth(*map(int, sys.argv[1:])))
