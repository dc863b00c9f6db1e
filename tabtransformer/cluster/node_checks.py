"""Whether every node of the joined cluster sees what a job will need there."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tabtransformer.config.schema import Pipeline
from tabtransformer.errors import UserError, listing
from tabtransformer.storage import fs

NEEDED = ("torch", "polars", "safetensors", "sklearn", "mlflow", "matplotlib")


def check_every_node(
    pipeline: Pipeline, files: Sequence[str], marker: str, store: str | None
) -> None:
    """`marker` is a new file in the work directory. `store` is an identity to find."""
    _on_each_node("CPU", lambda _: _problem(pipeline, files, marker, store))


def check_gpu_nodes() -> None:
    """The tasks ask Ray for no GPU, so they need not wait for one that is in use."""

    def probe(gpus: float) -> None:
        from tabtransformer.training.gpu_probe import check_gpus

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
