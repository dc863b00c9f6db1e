"""Checking that this machine or a cluster has what a job needs: CPUs, GPUs, packages and files.

Ray is imported only by the functions that ask a cluster, and torch only by those that try a GPU.
"""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

from tabtransformer.cluster import ray_internals
from tabtransformer.cluster.process import local_cores
from tabtransformer.errors import UserError, listing
from tabtransformer.settings import ComputeSettings
from tabtransformer.storage import fs

MOST_DEFAULT_THREADS = 8
ANSWER_SECONDS = 60  # how long the autoscaler gets to say no
EMBEDDED_LABEL = "tabtransformer-embedded"  # on the one node of a Ray that this process started
NEEDED = ("torch", "polars", "safetensors", "sklearn", "mlflow", "matplotlib")

Nodes = Mapping[str, Mapping[str, float]]  # each node's resources, by its id


@dataclass(frozen=True)
class WorkerResources:
    """How many pretraining workers there are, and what each takes."""

    workers: int
    cpus_per_worker: int
    gpu: bool

    def __str__(self) -> str:
        gpu = " and a GPU" if self.gpu else ""
        return f"{self.workers} worker(s) with {self.cpus_per_worker} CPU(s){gpu} each"

    @property
    def bundles(self) -> list[dict[str, int]]:
        """Each worker's resources, in the form that Ray's autoscaler takes."""
        return [{"CPU": self.cpus_per_worker} | ({"GPU": 1} if self.gpu else {})] * self.workers

    def fit(self, nodes: Nodes) -> bool:
        """Say whether these nodes have room for all the workers."""

        def room(node: Mapping[str, float]) -> float:
            by_cpus = node.get("CPU", 0) // self.cpus_per_worker
            return min(by_cpus, node.get("GPU", 0)) if self.gpu else by_cpus

        return sum(map(room, nodes.values())) >= self.workers


# This machine


def threads_per_worker(compute: ComputeSettings) -> int:
    """Return one worker's share of this machine's cores."""
    most = 2 if compute.gpu else MOST_DEFAULT_THREADS
    return compute.cpus_per_worker or min(max(local_cores() // compute.workers, 1), most)


def local_resources(compute: ComputeSettings) -> WorkerResources:
    """Return the workers' resources on this machine, or refuse if it has too few."""
    import torch

    from tabtransformer.backbone.devices import check_gpus, install_advice

    if compute.gpu and (gpus := torch.cuda.device_count()) < compute.workers:
        build = "" if torch.version.cuda else " (this build of torch has no CUDA)"
        advice = "" if gpus else f" If it has a GPU, torch cannot use it. {install_advice()}"
        raise UserError(
            f"compute asks for {compute.workers} GPU worker(s), but this machine has {gpus} "
            f"GPUs{build}. Set compute.gpu=false, lower compute.workers, or set RAY_ADDRESS."
            + advice
        )
    cpus = threads_per_worker(compute)
    if compute.workers * cpus > local_cores():
        raise UserError(
            f"compute asks for {compute.workers} worker(s) with {cpus} CPU(s) each, but this "
            f"machine has {local_cores()} cores. Lower compute.workers or compute.cpus_per_worker."
        )
    if compute.gpu:
        check_gpus(compute.workers)
    return WorkerResources(compute.workers, cpus, compute.gpu)


# The cluster that this process has joined


def cluster_resources(compute: ComputeSettings) -> WorkerResources:
    """Return the workers' resources on the cluster, or refuse if it can never have them."""
    if compute.gpu:
        # These tasks ask Ray for no GPU, so they need not wait for one that is in use.
        every_card = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        _on_each_node("GPU", _try_gpus, runtime_env={"env_vars": every_card})
    resources = WorkerResources(compute.workers, compute.cpus_per_worker or 1, compute.gpu)
    if not _can_hold(resources):
        raise UserError(
            f"compute asks for {resources}. {describe()} Lower compute.workers, or add nodes."
        )
    return resources


def require_cpus(cpus: int) -> None:
    """Refuse a job that needs this many CPUs on one node, if no node can have them."""
    if not _can_hold(WorkerResources(1, cpus, gpu=False)):
        raise UserError(f"This needs a node with {cpus} CPU(s). {describe()}")


def _nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def live_nodes() -> Nodes:
    """Return the nodes that are alive and are not being drained."""
    going = ray_internals.draining_nodes()
    return {node["NodeID"]: node["Resources"] for node in _nodes() if node["NodeID"] not in going}


def is_embedded() -> bool:
    """Say whether the cluster is the private Ray that a command starts on its own machine."""
    return all(EMBEDDED_LABEL in node["Labels"] for node in _nodes())


def describe() -> str:
    """Return a sentence on the cluster's size, for a message that it is too small."""
    nodes = live_nodes()
    cpus, gpus = (sum(node.get(key, 0) for node in nodes.values()) for key in ("CPU", "GPU"))
    growth = ", and its autoscaler cannot add enough" if autoscales() else ""
    return f"The Ray cluster has {cpus:g} CPUs and {gpus:g} GPUs on {len(nodes)} node(s){growth}."


def autoscales() -> bool:
    """Say whether the cluster has an autoscaler that can add nodes."""
    return ray_internals.reports_to_autoscaler() and _can_launch(ray_internals.head_address())


@cache
def _can_launch(address: str) -> bool:
    import ray

    look = ray.remote(num_cpus=0, resources={ray_internals.HEAD_RESOURCE: 0.001})
    return not ray.get(look(ray_internals.has_watching_monitor).remote(address.rpartition(":")[2]))


def _can_hold(resources: WorkerResources) -> bool:
    """Say whether the cluster has these resources, or its autoscaler can add them.

    Ray offers no way to read an autoscaler's limits, so this requests the resources, and that
    starts the nodes. Call it only once there is work for them.
    """
    if resources.fit(live_nodes()):
        return True
    if not autoscales():
        return False
    before = ray_internals.autoscaler_status().requested
    deadline, asked = time.monotonic() + ANSWER_SECONDS, None
    try:
        while time.monotonic() < deadline:
            # Again and again: a cluster holds one such request, and Ray Data keeps replacing it.
            ray_internals.request_resources(resources.bundles)
            status = ray_internals.autoscaler_status()
            asked = asked or status.version
            if status.seen_version > asked:
                return status.is_feasible
            time.sleep(0.5)
    finally:
        ray_internals.request_resources(before)
    return True  # an autoscaler that is busy has not said no


# Checks that run on every node


def check_every_node(
    files: Sequence[str],
    workdir: str,
    marker: str,
    store: tuple[str | None, str, str | None] | None,
) -> None:
    """Refuse if a node lacks a package or a file, or cannot write to the work directory.

    Args:
        marker: A file that was just written in the work directory.
        store: A tracking URI, an experiment's name, and the `Store.identity` that every node must
            find under them. None if the nodes need no MLflow.
    """

    def check(_: float) -> None:
        if lacking := [name for name in NEEDED if find_spec(name) is None]:
            raise UserError(f"Python lacks {listing(lacking)}. Install this package on every node.")
        for uri, shown in [*zip(files, files, strict=True), (marker, workdir)]:
            if not fs.exists(uri):
                on_s3, on_disk = "Check its AWS_* variables.", "Use s3://, or mount it there."
                raise UserError(
                    f"{shown} is not visible. {on_s3 if fs.is_remote(uri) else on_disk}"
                )
        fs.write(own := f"{marker}-{uuid.uuid4().hex}", b"")
        fs.delete(own)
        if store:
            from tabtransformer.registry.store import Store

            tracking_uri, experiment, identity = store
            if Store.for_pipeline(tracking_uri, workdir).identity(experiment) != identity:
                raise UserError("MLFLOW_TRACKING_URI names another store than on the head.")

    _on_each_node("CPU", check)


def _try_gpus(count: float) -> None:
    from tabtransformer.backbone.devices import check_gpus

    check_gpus(int(count))


def _on_each_node(resource: str, check: Callable[[float], None], **options: Any) -> None:
    """Call `check` with the amount of a resource on each node that has some, and name a failure."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0, max_retries=0, **options)(check)
    running = {
        node["NodeManagerHostname"] + " " + node["NodeID"][:8]: task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(node["Resources"][resource])
        for node in _nodes()
        if node["Resources"].get(resource)
    }
    for name, result in running.items():
        try:
            ray.get(result)
        except ray.exceptions.RayTaskError as error:
            problem = str(error.cause).strip()
            problem = problem if isinstance(error.cause, UserError) else problem.rpartition("\n")[2]
            raise UserError(f"On the node {name}: {problem}") from None
        except ray.exceptions.RayError:
            continue  # the node has gone, and a job would not run there
