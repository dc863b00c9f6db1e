"""Whether every node of the joined cluster sees what a job will need there."""

from collections.abc import Sequence
from importlib.util import find_spec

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
    look = ray.remote(num_cpus=0, max_retries=0)(_problem)
    looks = {
        node["NodeManagerHostname"] + " " + node["NodeID"][:8]: look.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(pipeline, files, marker, store)
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    }
    for name, looking in looks.items():
        try:
            problem = ray.get(looking)
        except ray.exceptions.RayTaskError as error:
            problem = str(error.cause).strip().rpartition("\n")[2]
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
        if found.identity(pipeline.name) != store:
            return "MLFLOW_TRACKING_URI names another store than on the head."
    return None
