"""Running torch inside a user's process: its settings, its threads and its batches."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tabtransformer.backbone import kernel

BATCH_ROWS = 256  # small enough that a batch's attention weights stay in a CPU's cache
# BLAS rounds differently for a few odd rows. Padded to a multiple of this, a row gets the same
# score alone as among others. The compiled layers skip the padding, which repeats the last row.
ROW_MULTIPLE = 16
GPU_BATCH_CELLS = 1 << 17

Item = TypeVar("Item")
Result = TypeVar("Result")


class _ProcessSettings:
    """Resets torch's process-wide settings. The last thread to leave restores the user's."""

    def __init__(self) -> None:
        self.lock, self.users, self.restore = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            self.users += 1
            if (dtype := torch.get_default_dtype()) != torch.float32:
                self.restore.callback(torch.set_default_dtype, dtype)
                torch.set_default_dtype(torch.float32)
            products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
            if (precision := products.fp32_precision) not in ("none", "ieee"):
                self.restore.callback(setattr, products, "fp32_precision", precision)
                products.fp32_precision = "ieee"

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.restore.close()


_process_settings = _ProcessSettings()


@contextmanager
def default_settings() -> Iterator[None]:
    """Compute with torch's and numpy's default settings, whatever the user's program has set."""
    with ExitStack() as held:
        held.enter_context(_process_settings)
        held.enter_context(np.errstate(all="warn", under="ignore"))
        held.enter_context(torch.inference_mode(False))
        held.enter_context(torch.enable_grad())
        held.enter_context(torch.autocast("cpu", enabled=False))
        if torch.get_default_device().type != "cpu":  # the override slows every call of torch
            held.enter_context(torch.device("cpu"))
        yield


def hold_to_one_core() -> int:
    """Give this thread's torch one core, and return how many it had."""
    with _process_settings.lock:
        own = torch.get_num_threads()
        if own > 1:
            torch.set_num_threads(1)
            # That also set what new threads start with, which only another thread can undo.
            (other := threading.Thread(target=torch.set_num_threads, args=[own])).start()
            other.join()
    return own


@contextmanager
def lending_threads() -> Iterator[None]:
    """Hold this thread's torch to one core, and let the compiled layers use all that it had.

    Torch's other operators are small. Each would wait, spinning, for a thread that has no core.
    """
    own = hold_to_one_core()
    token = kernel.reserved.set(kernel.reserved.get() or own)
    try:
        yield
    finally:
        kernel.reserved.reset(token)
        if own > 1:
            torch.set_num_threads(own)


@contextmanager
def reproducible_sums() -> Iterator[None]:
    """Sum in the same order on any number of threads. A fit would amplify the difference."""
    token = kernel.is_fixed.set(True)
    try:
        with lending_threads():
            yield
    finally:
        kernel.is_fixed.reset(token)


@cache
def _second_thread(process: int) -> ThreadPoolExecutor:
    """Each process id gets its own, since threads do not survive a fork."""
    return ThreadPoolExecutor(1, "objective", initializer=hold_to_one_core)


def side_by_side(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    """Make the calls. If there are two, and threads are lent, each gets half of those.

    Then one call's small operators, which use one core, fall beside the other's layers.
    """
    threads = kernel.reserved.get() or 1
    if len(calls) != 2 or threads == 1:
        return [call() for call in calls]
    first, second = (copy_context() for _ in calls)
    first.run(kernel.reserved.set, threads - threads // 2)
    second.run(kernel.reserved.set, threads // 2)
    aside = kernel.offer(_second_thread(os.getpid()), second.run, calls[1])
    own = first.run(calls[0])
    return [own, second.run(calls[1]) if aside.cancel() else aside.result()]


def map_on_cores(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map a function over items in threads, one per core, and yield the results in order."""
    if (cores := torch.get_num_threads()) == 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(cores, "core", initializer=hold_to_one_core)
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:  # only a few are taken ahead, which bounds the memory
            waiting.append(pool.submit(work, item))
            if len(waiting) > cores:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def batch_rows(device: torch.device, columns: int, on_cpu: int = BATCH_ROWS) -> int:
    return on_cpu if device.type == "cpu" else max(ROW_MULTIPLE, GPU_BATCH_CELLS // columns)


def padded(batch: np.ndarray, device: torch.device) -> Tensor:
    """Return a batch on a device, with its last row repeated up to a multiple of ROW_MULTIPLE."""
    rows = np.arange(len(batch) + -len(batch) % ROW_MULTIPLE)
    return torch.from_numpy(batch.take(rows, axis=0, mode="clip")).to(device)


@torch.inference_mode()
def in_batches(network: Callable[[Tensor], Tensor], ids: np.ndarray) -> np.ndarray:
    """Apply a network, already in eval mode, to (rows, columns) ids, on its own device."""
    weight = next(network.parameters(), None) if isinstance(network, nn.Module) else None
    device = torch.device("cpu") if weight is None else weight.device
    size = batch_rows(device, ids.shape[1], getattr(network, "batch_rows", BATCH_ROWS))
    outputs = None
    for start in range(0, max(len(ids), 1), size):
        batch = ids[start : start + size]
        output = network(padded(batch, device)).cpu().numpy()[: len(batch)]
        if outputs is None:
            outputs = np.empty((len(ids), output.shape[1]), dtype=output.dtype)
        outputs[start : start + size] = output
    assert outputs is not None
    return outputs
