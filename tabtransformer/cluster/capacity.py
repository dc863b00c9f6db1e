"""What the joined Ray cluster has, and whether its autoscaler can add the rest."""

import time
from collections.abc import Sequence
from functools import cache

import ray

from tabtransformer.cluster import ray_internals
from tabtransformer.cluster.embedded import EMBEDDED_LABEL
from tabtransformer.cluster.worker_resources import Nodes, WorkerResources
from tabtransformer.config.schema import Compute
from tabtransformer.errors import UserError
from tabtransformer.process.cores import local_cores

ANSWER_SECONDS = 60


def live_nodes() -> Nodes:
    """Leave out those that are being drained."""
    going = ray_internals.draining_nodes()
    nodes = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in going)
    return {node["NodeID"]: node["Resources"] for node in nodes}


def is_embedded() -> bool:
    return all(EMBEDDED_LABEL in node["Labels"] for node in ray.nodes())


def real_cores() -> int | None:
    """Return this machine's cores, if Ray is the embedded one: it may be told of more."""
    return local_cores() if is_embedded() else None


def autoscales() -> bool:
    """Say whether something can add nodes."""
    return ray_internals.reports_to_autoscaler() and _can_launch(
        ray.get_runtime_context().gcs_address
    )


@cache
def _can_launch(address: str) -> bool:
    look = ray.remote(num_cpus=0, resources={ray_internals.HEAD_RESOURCE: 0.001})
    return not ray.get(look(ray_internals.has_watching_monitor).remote(address.rpartition(":")[2]))


def cluster_resources(compute: Compute) -> WorkerResources:
    """Return the workers' resources, or refuse those that the cluster can never give."""
    resources, nodes = WorkerResources.on_a_cluster(compute), live_nodes()
    if resources.fit(nodes) or can_grow_to(resources.bundles):
        return resources
    raise UserError(
        f"compute asks for {resources}. {describe(nodes)} Lower compute.workers, or add nodes."
    )


def require_cpus(cpus: int) -> None:
    """Refuse a job that needs this many CPUs on one node, if no node can have them."""
    nodes = live_nodes()
    if not any(node.get("CPU", 0) >= cpus for node in nodes.values()) and not can_grow_to(
        [{"CPU": cpus}]
    ):
        raise UserError(f"This needs a node with {cpus} CPU(s). {describe(nodes)}")


def describe(nodes: Nodes) -> str:
    cpus, gpus = (sum(node.get(key, 0) for node in nodes.values()) for key in ("CPU", "GPU"))
    growth = ", and its autoscaler cannot add enough" if autoscales() else ""
    return f"The Ray cluster has {cpus:g} CPUs and {gpus:g} GPUs on {len(nodes)} node(s){growth}."


def can_grow_to(bundles: Sequence[dict[str, int]]) -> bool:
    """Ask the autoscaler for this much in all. Ray offers no way to read its limits.

    If it can, it starts the nodes. So ask only once there is work for them.
    """
    if not autoscales():
        return False
    before = ray_internals.autoscaler_status().requested
    deadline, asked = time.monotonic() + ANSWER_SECONDS, None
    try:
        while time.monotonic() < deadline:
            # Again and again: a cluster holds one such request, and Ray Data keeps replacing it.
            ray_internals.request_resources(bundles)
            status = ray_internals.autoscaler_status()
            asked = asked or status.version
            if status.seen_version > asked:
                return status.is_feasible
            time.sleep(0.5)
    finally:
        ray_internals.request_resources(before)
    return True  # an autoscaler that is busy has not said no
