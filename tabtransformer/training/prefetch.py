"""Batches on the device before the step asks for them."""

import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

CHUNKS_AHEAD = 2


def prefetch(chunks: Iterable[np.ndarray], device: torch.device) -> Iterator[Tensor]:
    """Yield (rows, columns) batches from (steps, rows, columns) chunks that a thread fetches.

    The thread starts at once. A GPU gets each chunk in one asynchronous copy from pinned memory.
    """
    ready: queue.Queue[Tensor | Exception | None] = queue.Queue(CHUNKS_AHEAD)
    on_gpu = device.type == "cuda"

    def fetch() -> None:
        try:
            with torch.cuda.device(device) if on_gpu else nullcontext():
                for chunk in chunks:
                    # A copy by torch would start a second set of OpenMP threads. With more threads
                    # than cores, those of the step sleep between operators instead of spinning.
                    tensor = torch.from_numpy(chunk.copy())
                    ready.put(tensor.pin_memory() if on_gpu else tensor)
            ready.put(None)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=fetch, name="prefetch", daemon=True).start()

    def batches() -> Iterator[Tensor]:
        while (item := ready.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield from item.to(device, non_blocking=True)

    return batches()
