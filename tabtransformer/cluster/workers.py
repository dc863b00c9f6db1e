"""What pretraining asks of a machine or a cluster."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tabtransformer.cluster.process import local_cores
from tabtransformer.errors import UserError
from tabtransformer.settings import ComputeSettings

MOST_DEFAULT_THREADS = 8

Nodes = Mapping[str, Mapping[str, float]]  # each node's resources, by its id


@dataclass(frozen=True)
class WorkerResources:
    """How many pretraining workers there are, and what each takes."""

    workers: int
    cpus_per_worker: int
    gpu: bool

    @classmethod
    def on_a_cluster(cls, compute: ComputeSettings) -> Self:
        return cls(compute.workers, compute.cpus_per_worker or 1, compute.gpu)

    def __str__(self) -> str:
        gpu = " and a GPU" if self.gpu else ""
        return f"{self.workers} worker(s) with {self.cpus_per_worker} CPU(s){gpu} each"

    @property
    def bundles(self) -> list[dict[str, int]]:
        """What each worker takes."""
        return [{"CPU": self.cpus_per_worker} | ({"GPU": 1} if self.gpu else {})] * self.workers

    def fit(self, nodes: Nodes) -> bool:
        def room(node: Mapping[str, float]) -> float:
            by_cpus = node.get("CPU", 0) // self.cpus_per_worker
            return min(by_cpus, node.get("GPU", 0)) if self.gpu else by_cpus

        return sum(map(room, nodes.values())) >= self.workers


def threads_per_worker(compute: ComputeSettings) -> int:
    """Share this machine's cores among the workers."""
    most = 2 if compute.gpu else MOST_DEFAULT_THREADS
    return compute.cpus_per_worker or min(max(local_cores() // compute.workers, 1), most)


def local_resources(compute: ComputeSettings) -> WorkerResources:
    """Return the workers' resources on this machine, or refuse."""
    import torch

    from tabtransformer.backbone.devices import check_gpus, install_advice

    cores = local_cores()
    if compute.gpu and (gpus := torch.cuda.device_count()) < compute.workers:
        build = "" if torch.version.cuda else " (this build of torch has no CUDA)"
        advice = "" if gpus else f" If it has a GPU, torch cannot use it. {install_advice()}"
        raise UserError(
            f"compute asks for {compute.workers} GPU worker(s), but this machine has {gpus} "
            f"GPUs{build}. Set compute.gpu=false, lower compute.workers, or set RAY_ADDRESS."
            + advice
        )
    cpus = threads_per_worker(compute)
    if compute.workers * cpus > cores:
        raise UserError(
            f"compute asks for {compute.workers} worker(s) with {cpus} CPU(s) each, but this "
            f"machine has {cores} cores. Lower compute.workers or compute.cpus_per_worker."
        )
    if compute.gpu:
        check_gpus(compute.workers)
    return WorkerResources(compute.workers, cpus, compute.gpu)
