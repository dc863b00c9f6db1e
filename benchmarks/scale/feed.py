"""How many rows the feed could serve, going by its own CPU time with stand-in workers."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import ray

from tabtransformer.profiling import markdown
from tabtransformer.settings import PretrainSettings
from tabtransformer.stages.pretrain.on_ray.feed import Feed, own_batches
from tabtransformer.table.files.scan import scan
from tabtransformer.table.row_order import RowOrder
from tabtransformer.table.vocabulary import Vocabulary

WORKERS, ROWS_EACH, ROWS, WINDOW_ROWS = (8, 64), 2048, 12_000_000, 1 << 20


def _seconds_of_the_feed() -> float:
    (feed,) = (
        p for p in psutil.Process().children(recursive=True) if "Feed" in " ".join(p.cmdline())
    )
    return float(sum(feed.cpu_times()[:2]))


def _measure(order: RowOrder, vocabulary: Vocabulary, workers: int) -> list[str]:
    """The stand-ins are threads. Each takes its rows of every batch, as a worker would."""
    size = workers * ROWS_EACH
    settings = PretrainSettings(steps=ROWS // size, batch_size=size)
    feed: Any = Feed.remote(order, vocabulary, settings, 0, workers)  # type: ignore[attr-defined]
    ray.get(feed.fill.remote())  # Ray Data's start is left out
    before, began = _seconds_of_the_feed(), time.perf_counter()

    def stand_in(rank: int) -> float:
        given = iter(lambda: ray.get(feed.take.remote(rank)), None)
        share = slice(rank * ROWS_EACH, (rank + 1) * ROWS_EACH)
        chunks = own_batches(given, 0, size, len(vocabulary.features), share)
        assert sum(len(chunk.copy()) for chunk in chunks) == settings.steps
        return time.thread_time()

    with ThreadPoolExecutor(workers) as pool:
        slowest = max(pool.map(stand_in, range(workers)))
    seconds, rows = time.perf_counter() - began, settings.steps * size
    later = rows - order.rows_in(0)
    rates = later / seconds, later / (_seconds_of_the_feed() - before), rows / workers / slowest
    ray.kill(feed)
    return [str(workers), *(f"{rate / 1e6:.1f}" for rate in rates)]


def limits(folder: Path, vocabulary: Vocabulary) -> str:
    order = RowOrder(scan([str(folder)]).row_groups, 0, WINDOW_ROWS)
    header = (
        "Stand-in workers",
        "Read here",
        "Per CPU second of the feed",
        "Per CPU second of a worker, its own",
    )
    return markdown.table(header, [_measure(order, vocabulary, workers) for workers in WORKERS])
