"""How the workers of an embedded Ray find each other without touching the network.

torch's TCP rendezvous listens on every interface and asks the DNS server for its peers' names,
even on loopback. Workers on one machine can meet in a file instead.
"""

import os
from dataclasses import dataclass
from typing import Any

import ray.train
import torch.distributed as dist
from ray.train.torch import TorchConfig
from ray.train.torch.config import _TorchBackend

from tabtransformer.cluster.embedded import EMBEDDED_LABEL


def _join(backend: str, path: str) -> None:
    context = ray.train.get_context()
    workers = context.get_world_size()
    store = dist.FileStore(path, workers)
    dist.init_process_group(backend, store=store, rank=context.get_world_rank(), world_size=workers)


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_join, backend_config.backend, backend_config.path)


@dataclass
class _FileConfig(TorchConfig):
    path: str = ""

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _FileBackend


def torch_config(gpu: bool, scratch: str) -> TorchConfig:
    backend = "nccl" if gpu else "gloo"
    if all(EMBEDDED_LABEL in node["Labels"] for node in ray.nodes()):
        return _FileConfig(backend, path=os.path.join(scratch, "rendezvous"))
    return TorchConfig(backend)
