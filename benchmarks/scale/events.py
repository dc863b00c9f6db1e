"""The time and the memory of summarising a log, at one size and at ten times that.

The log is in time order, and one customer has a tenth of it. Each size gets a process and a Ray of
its own, which is up before the clock starts.
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from benchmarks.scale import command
from tabtransformer.cluster.session import RaySession
from tabtransformer.data.scan import scan
from tabtransformer.data.sources import Files
from tabtransformer.evaluation import speed
from tabtransformer.related import Link, fit_relations, with_related

SIZES = 1_000_000, 10_000_000
SHARD_EVENTS, EVENTS_EACH, PRODUCTS = 250_000, 50, 20_000
YEAR = 365 * 86_400_000
LINKS = {
    "purchases": Link.parse("customer_id", "bought_at"),
    "products": Link.parse("product_id", of="purchases"),
}


def write(folder: Path, events: int) -> Path:
    """Return the folder of a shop's tables, which is written once."""
    shop, random = folder / f"{events}-events", np.random.default_rng(0)
    if shop.exists():
        return shop
    ((partial := folder / f"{shop.name}.partial") / "purchases").mkdir(parents=True, exist_ok=True)

    def named(prefix: str, numbers: np.ndarray) -> pl.Series:
        return prefix + pl.Series(numbers).cast(pl.String)

    customers, products = events // EVENTS_EACH, np.arange(PRODUCTS)
    rows = pl.DataFrame({"customer_id": named("customer-", np.arange(customers))})
    rows.write_parquet(partial / "customers")
    kinds = {"brand": named("brand ", products % 400), "price": random.gamma(2, 3, PRODUCTS)}
    pl.DataFrame({"product_id": products} | kinds).write_parquet(partial / "products")
    for first in range(0, events, size := min(SHARD_EVENTS, events)):
        who = random.integers(customers, size=size) * (random.random(size) > 0.1)
        since = (first + np.arange(size)) * (YEAR // events)
        columns = {
            "customer_id": named("customer-", who),
            "bought_at": np.datetime64("2025-01-01", "ms") + since,
            "product_id": (PRODUCTS * random.random(size) ** 3 + who % 50).astype(int) % PRODUCTS,
            "channel": named("channel ", random.integers(4, size=size)),
            "quantity": random.geometric(0.5, size),
            "amount": random.lognormal(2, 1, size).round(2),
        }
        pl.DataFrame(columns).write_parquet(partial / f"purchases/{first:012}.parquet")
    return partial.rename(shop)


def summarise(shop: Path) -> list[float]:
    """Return the seconds of fitting, and of adding the columns."""
    with tempfile.TemporaryDirectory(dir=shop.parent) as folder, RaySession(folder) as ray:
        list(ray.map(abs, range(4)))
        began = time.perf_counter()
        rows = scan(Files([str(shop / "customers")]))
        tables = {name: scan(Files([str(shop / name)])) for name in LINKS}
        given = tables, "2025-12-01"
        relations = fit_relations(rows, LINKS, *given, label=None, folder=folder, run=ray.map)
        fitted = time.perf_counter()
        with_related(rows, relations, *given, folder, ray.map)
        return [fitted - began, time.perf_counter() - fitted]


def _measured(shop: Path) -> tuple[float, float, int]:
    arguments, peak = [sys.executable, "-m", __name__, str(shop)], 0
    with psutil.Popen(arguments, stdout=subprocess.PIPE) as process, ThreadPoolExecutor(1) as pool:
        reading = pool.submit(process.stdout.read)
        while not reading.done():
            peak = max(peak, command.memory(process))
            with suppress(TimeoutError):
                reading.result(0.5)
    fitting, adding = json.loads(reading.result())
    return fitting, adding, peak


def growth(folder: Path) -> str:
    found = [_measured(write(folder, events)) for events in SIZES]
    rows = [
        [
            f"{events:,}",
            *(f"{seconds:.1f}" for seconds in (fitting, adding)),
            f"{(fitting + adding) / sum(found[0][:2]):.1f}",
            f"{peak / 1e9:.2f}",
            f"{peak / found[0][2]:.2f}",
        ]
        for events, (fitting, adding, peak) in zip(SIZES, found, strict=True)
    ]
    header = "Events", "Fitting, s", "Summarising, s", "Time, ratio", "Peak GB", "Memory, ratio"
    return speed.table(header, rows)


if __name__ == "__main__":
    print(json.dumps(summarise(Path(sys.argv[1]))))
