"""Whether the joined cluster has, or can add, the nodes that a job needs."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tabtransformer.cluster import ray_internals
from tabtransformer.cluster.process import local_cores
from tabtransformer.cluster.session import EMBEDDED_LABEL
from tabtransformer.cluster.workers import Nodes, WorkerResources
from tabtransformer.errors import UserError, listing
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.settings import ComputeSettings
from tabtransformer.storage import fs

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


def cluster_resources(compute: ComputeSettings) -> WorkerResources:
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


NEEDED = ("torch", "polars", "safetensors", "sklearn", "mlflow", "matplotlib")


def check_every_node(
    pipeline: Pipeline, files: Sequence[str], marker: str, store: str | None
) -> None:
    """`marker` is a new file in the work directory. `store` is an identity to find."""
    _on_each_node("CPU", lambda _: _problem(pipeline, files, marker, store))


def check_gpu_nodes() -> None:
    """The tasks ask Ray for no GPU, so they need not wait for one that is in use."""

    def probe(gpus: float) -> None:
        from tabtransformer.backbone.devices import check_gpus

        check_gpus(int(gpus))

    every_card = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    _on_each_node("GPU", probe, runtime_env={"env_vars": every_card})


def _on_each_node(resource: str, find: Callable[[float], str | None], **options: Any) -> None:
    """Refuse if `find` gives or raises a problem. It takes how much of the resource a node has."""
    look = ray.remote(num_cpus=0, max_retries=0, **options)(find)
    looks = {
        node["NodeManagerHostname"] + " " + node["NodeID"][:8]: look.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(node["Resources"][resource])
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get(resource)
    }
    for name, looking in looks.items():
        try:
            problem = ray.get(looking)
        except ray.exceptions.RayTaskError as error:
            problem = str(error.cause).strip()
            problem = problem if isinstance(error.cause, UserError) else problem.rpartition("\n")[2]
        except ray.exceptions.RayError:
            continue  # the node has gone, and a job would not run there
        if problem:
            raise UserError(f"On the node {name}: {problem}")


def _problem(
    pipeline: Pipeline, files: Sequence[str], marker: str, store: str | None
) -> str | None:
    if lacking := [name for name in NEEDED if find_spec(name) is None]:
        return f"Python lacks {listing(lacking)}. Install this package on every node."
    for uri, shown in [*zip(files, files, strict=True), (marker, pipeline.workdir)]:
        remote = fs.is_remote(uri)
        if not fs.exists(uri):
            advice = "Check its AWS_* variables." if remote else "Use s3://, or mount it there."
            return f"{shown} is not visible. {advice}"
    own = f"{marker}-{ray.get_runtime_context().get_node_id()}"
    fs.write(own, b"")
    fs.delete(own)
    if store:
        from tabtransformer.registry.store import Store

        found = Store.for_pipeline(pipeline.tracking_uri, pipeline.workdir)
        if found.identity(pipeline.experiment_name) != store:
            return "MLFLOW_TRACKING_URI names another store than on the head."
    return None
