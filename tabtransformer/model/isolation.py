"""Running inside a user's process, whatever torch and numpy have been set to there."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from tabtransformer.model.kernel import threads


class _ProcessSettings:
    """Torch keeps these per process, so the last thread to leave gives the user's back."""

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
    """Use the libraries' defaults in the block. Every public method that computes has this."""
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
    token = threads.reserved.set(threads.reserved.get() or own)
    try:
        yield
    finally:
        threads.reserved.reset(token)
        if own > 1:
            torch.set_num_threads(own)


@contextmanager
def reproducible_sums() -> Iterator[None]:
    """Sum in the same order on any number of threads. A fit would amplify the difference."""
    token = threads.is_fixed.set(True)
    try:
        with lending_threads():
            yield
    finally:
        threads.is_fixed.reset(token)
