"""What pretraining asks of a machine or a cluster, refused at once if it can never be had."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil
import torch

from tabtransformer.config import Compute
from tabtransformer.errors import UserError

MOST_DEFAULT_THREADS = 8


@dataclass(frozen=True)
class Demand:
    workers: int
    cpus_per_worker: int
    gpu: bool


def local_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def local_demand(compute: Compute) -> Demand:
    """Share this machine's cores among the workers."""
    cores = local_cores()
    if compute.gpu and (gpus := torch.cuda.device_count()) < compute.workers:
        build = "" if torch.version.cuda else " (this build of torch has no CUDA)"
        raise UserError(
            f"compute asks for {compute.workers} GPU worker(s), but this machine has {gpus} "
            f"GPUs{build}. Set compute.gpu=false, lower compute.workers, or set RAY_ADDRESS."
        )
    even_share = min(max(cores // compute.workers, 1), 2 if compute.gpu else MOST_DEFAULT_THREADS)
    cpus = compute.cpus_per_worker or even_share
    if compute.workers * cpus > cores:
        raise UserError(
            f"compute asks for {compute.workers} worker(s) with {cpus} CPU(s) each, but this "
            f"machine has {cores} cores. Lower compute.workers or compute.cpus_per_worker."
        )
    return Demand(compute.workers, cpus, compute.gpu)


def cluster_demand(compute: Compute, nodes: Sequence[Mapping[str, float]]) -> Demand:
    """Check against each node's resources. Workers that held every CPU would starve Ray Data."""
    cpus = compute.cpus_per_worker or 1
    room = sum(
        int(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) if compute.gpu else float("inf")))
        for node in nodes
    )
    all_cpus, all_gpus = (sum(node.get(key, 0) for node in nodes) for key in ("CPU", "GPU"))
    if room < compute.workers or all_cpus < compute.workers * cpus + 1:
        each = f"{cpus} CPU(s)" + " and a GPU" * compute.gpu
        raise UserError(
            f"compute asks for {compute.workers} worker(s) with {each} each, and reading needs one "
            f"more CPU. The Ray cluster has {all_cpus:g} CPUs and {all_gpus:g} GPUs on "
            f"{len(nodes)} node(s). Lower compute.workers, or add nodes."
        )
    return Demand(compute.workers, cpus, compute.gpu)
