"""How the workers find each other.

torch's TCP rendezvous listens on every interface with no authentication, and asks the DNS server
for its peers' names, even on loopback. So CPU workers meet in Ray's own key-value store. NCCL keeps
using its store from native threads, and gets torch's: a file on one machine, else TCP.
"""

import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import psutil
import ray.train
import torch.distributed as dist
from ray.train.torch import TorchConfig

from tabtransformer.cluster import ray_internals
from tabtransformer.cluster.capacity import is_embedded

MEETING_SECONDS = 300


class _RayStore(dist.Store):
    """As much of a store as Gloo uses."""

    def __init__(self, meeting: str) -> None:
        super().__init__()
        self._namespace = f"tabtransformer-{meeting}"

    def set(self, key: str, value: str | bytes) -> None:
        ray_internals.kv_put(self._namespace, key, value)

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + MEETING_SECONDS
        while (value := ray_internals.kv_get(self._namespace, key)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError("A worker did not join the others.")
            time.sleep(0.02)
        return value

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


_stores: list[dist.Store] = []  # torch keeps only the native half of a store alive


def bind_gloo_to(address: str) -> None:
    """Gloo would bind what the host's name resolves to: 127.0.1.1, on Debian and Ubuntu."""
    for name, held in psutil.net_if_addrs().items():
        if address in (each.address.partition("%")[0] for each in held):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _join(meeting: str, file: str | None) -> None:
    context = ray.train.get_context()
    rank, workers = context.get_world_rank(), context.get_world_size()
    _stores.append(dist.FileStore(f"{file}-{meeting}", workers) if file else _RayStore(meeting))
    if not file:
        bind_gloo_to(ray.util.get_node_ip_address())
    backend = "nccl" if file else "gloo"
    dist.init_process_group(backend, store=_stores[-1], rank=rank, world_size=workers)


def torch_config(gpu: bool, scratch: str, prepare: Callable[[], None]) -> TorchConfig:
    """`prepare` runs first, in each worker's main thread."""
    if not gpu:
        return ray_internals.torch_config("gloo", prepare, lambda meeting: _join(meeting, None))
    if is_embedded():
        file = os.path.join(scratch, "rendezvous")
        return ray_internals.torch_config("nccl", prepare, lambda meeting: _join(meeting, file))
    return ray_internals.torch_config("nccl", prepare, join=None)
