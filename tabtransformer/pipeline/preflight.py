"""What `submit` and `schedule` check first, as a short job on the cluster itself.

The stages are imported last, because they load torch, which takes seconds.
"""

import os
import uuid
from contextlib import suppress

from tabtransformer.cluster import capacity
from tabtransformer.cluster.joblog import Answer
from tabtransformer.cluster.session import join_quietly
from tabtransformer.data.listing import list_files
from tabtransformer.errors import UserError
from tabtransformer.pipeline.config import Pipeline, open_experiment
from tabtransformer.pipeline.config_data import LABELED
from tabtransformer.registry.store import Store, database_path
from tabtransformer.storage import fs

_SHARE = "Use s3://, or a folder that every node has mounted."


def preflight(pipeline: Pipeline, purpose: str, store_uri: str, store_identity: str) -> Answer:
    """Refuse a job that would fail for want of a file, the MLflow store, or resources.

    Args:
        purpose: A stage's name, `refresh` or `schedule`.
        store_uri: The client's MLFLOW_TRACKING_URI, or "" if the nodes need not find that store.
        store_identity: The `Store.identity` of that store.
    """
    join_quietly()
    on_any_node = purpose in ("finetune", "report", "schedule")  # other jobs run on the head
    sources = _sources(pipeline, purpose, on_any_node)
    if not fs.is_remote(pipeline.workdir) and not os.path.isdir(pipeline.workdir):
        raise UserError(f"The cluster cannot see the work directory {pipeline.workdir}. {_SHARE}")
    files = [_first_file(source) for source in sources]
    if (on_any_node or purpose == "run") and os.path.isdir(pipeline.backbone_uri):
        files.append(pipeline.backbone_uri)

    name = pipeline.experiment_name
    uri = _address_of(store_uri, store_identity, name) if store_uri else None
    pipeline = pipeline.model_copy(update={"tracking_uri": uri or pipeline.tracking_uri})
    _refuse_sqlite(pipeline)
    store = pipeline.tracking_uri, name, open_experiment(pipeline).store.identity(name)
    marker = pipeline.path(f".seen-{uuid.uuid4().hex}")
    try:
        fs.write(marker, b"")
    except OSError as error:
        raise UserError(f"The cluster cannot write to {pipeline.workdir}: {error}") from error
    try:
        capacity.check_every_node(files, pipeline.workdir, marker, store if on_any_node else None)
    finally:
        fs.delete(marker)

    from tabtransformer.pipeline import refresh, run

    if purpose == "schedule":
        answer = run.plan_schedule(pipeline)
        has_work = len(answer.done) < len(pipeline.finetune.budgets)
    elif purpose == "refresh":
        answer, has_work = Answer(), refresh.will_pretrain(pipeline)
    else:  # `select` checks first thing, and is short
        answer, has_work = Answer(), purpose == "select" or run.check(pipeline, purpose)
    answer.tracking_uri = uri
    local = [path for path in (*sources, pipeline.workdir) if not fs.is_remote(path)]
    if local and capacity.autoscales():
        answer.warnings.append(f"Nodes that the autoscaler adds must see {local[0]} too.")
    # These come last, because an autoscaler answers by starting nodes.
    if has_work and (
        purpose in ("pretrain", "refresh") or (purpose == "run" and pipeline.pretrains)
    ):
        capacity.cluster_resources(pipeline.compute)
    elif has_work:
        capacity.require_cpus(pipeline.compute.cpus_per_finetune if on_any_node else 1)
    return answer


def _sources(pipeline: Pipeline, purpose: str, only_finetunes: bool) -> list[str]:
    """Return the paths and URIs of the rows that a job reads."""
    data, aim = pipeline.data, pipeline.finetune.threshold
    labeled = [path for own in LABELED for path in data.source(own).paths]
    if pipeline.finetune.budgets == (0,):  # it needs no labels, but reads the shards' columns
        labeled, only_finetunes = [], False
    flags_a_share = isinstance(aim, dict) and "share" in aim
    if only_finetunes and not (data.key or flags_a_share or pipeline.finetune.base_rate):
        return [*labeled, *data.related_paths]
    return [
        *(labeled if only_finetunes or purpose == "run" else ()),
        *data.source("unlabeled").paths,
        *data.related_paths,
    ]


def _first_file(source: str) -> str:
    try:
        return list_files([source])[0].uri
    except (UserError, OSError) as error:
        advice = "" if fs.is_remote(source) else f" {_SHARE}"
        raise UserError(f"On the cluster's head: {error}{advice}") from error


def _address_of(client_uri: str, identity: str, experiment: str) -> str | None:
    """Return the nodes' URI for the client's store; None if that is their MLFLOW_TRACKING_URI."""
    own = os.environ.get("MLFLOW_TRACKING_URI")
    for uri in filter(None, (own, client_uri)):
        with suppress(UserError):
            is_there = not (path := database_path(uri)) or path.exists()
            if is_there and Store(uri).identity(experiment) == identity:
                return None if uri == own else uri
    theirs = f"Their own, {fs.without_credentials(own)}, is not it. " if own else ""
    raise UserError(
        f"The cluster's nodes cannot reach the MLflow store {client_uri}. {theirs}Set "
        "tracking_uri to an address that they reach, or unset MLFLOW_TRACKING_URI to use theirs."
    )


def _refuse_sqlite(pipeline: Pipeline) -> None:
    uri = pipeline.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    is_sqlite = database_path(uri) if uri else not fs.is_remote(pipeline.workdir)
    if is_sqlite and (len(capacity.live_nodes()) > 1 or capacity.autoscales()):
        raise UserError(
            f"The MLflow store would be an SQLite file, {uri or 'in the work directory'}, which "
            "several nodes cannot share. Set MLFLOW_TRACKING_URI or tracking_uri to a server."
        )
