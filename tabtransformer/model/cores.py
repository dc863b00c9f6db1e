"""Independent pieces of work, side by side on torch's cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from tabtransformer.model.isolation import hold_to_one_core

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_on_cores(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield the results in order. Each item gets one core, and few are taken ahead."""
    if (cores := torch.get_num_threads()) == 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(cores, "core", initializer=hold_to_one_core)
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > cores:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
