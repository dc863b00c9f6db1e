"""Calls into a library, side by side."""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# While torch itself is held to one thread, how many the layers may still use.
reserved: ContextVar[int | None] = ContextVar("reserved", default=None)
# Whether the result must be the same on any number of threads.
is_fixed: ContextVar[bool] = ContextVar("is_fixed", default=False)


def count() -> int:
    return reserved.get() or torch.get_num_threads()


@cache
def _openmp() -> Any:
    """Return the call that runs a task on each of torch's own threads, where it is visible."""
    return getattr(ctypes.CDLL(None), "GOMP_parallel", None)


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """One pool per process id, because threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="layers")


def run_all(calls: Sequence[Callable[[], None]]) -> None:
    """Uses torch's threads if it has any: they spin between its operators, and would slow others.

    Ours sleep. So no call waits for a thread that another program keeps from its core.
    """
    waiting = list(calls)

    def work(_: object = None) -> None:
        while True:
            try:
                call = waiting.pop()
            except IndexError:
                return
            call()

    workers = min(len(calls), count())
    if workers > 1 and torch.get_num_threads() > 1 and _openmp():
        _openmp()(_Task(work), None, count(), 0)
        return
    others = [_helpers(os.getpid()).submit(work) for _ in range(workers - 1)]
    work()
    for other in others:
        if not other.cancel():
            other.result()
