"""Every use of a private or experimental API of Ray.

tests/cluster/test_ray_internals.py fails when Ray changes one. Each function imports what it needs:
Ray must not load before its variables are set, and a client must not wait for torch.
"""

import logging
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient
    from ray.train.torch import TorchConfig, TorchTrainer

HEAD_RESOURCE = "node:__internal_head__"
MOST_UPLOAD_BYTES = 100 << 20  # the dashboard's limit on a request

Bundle = Mapping[str, float]  # resources that must lie on one node


# Nodes


def stay_on_loopback() -> None:
    """Do what RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 does, in case Ray was imported without it."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False


def shut_down_without_waiting() -> None:
    """Shut Ray down at once. It would wait a second for each process, as ours block SIGTERM."""
    import ray

    if (node := ray._private.worker._global_node) is not None:
        kill_all = node.kill_all_processes
        node.kill_all_processes = lambda **how: kill_all(**how | {"allow_graceful": False})
    ray.shutdown()


def head_address() -> str:
    """Return the HOST:PORT of the head of the cluster that this process has joined."""
    import ray

    return str(ray.get_runtime_context().gcs_address)


def draining_nodes() -> set[str]:
    """Return the ids of the nodes that are about to go, as after SIGTERM to `ray start --block`."""
    import ray

    return set(ray._private.state.state.get_draining_nodes())


def inner_errors(error: BaseException) -> Iterator[BaseException]:
    """Yield the errors of a task, of workers or of a controller that Ray has wrapped in one."""
    names = ("cause", "_base_exc", "__cause__", "health_check_failure", "controller_failure")
    inner = [getattr(error, name, None) for name in names]
    inner += getattr(error, "worker_failures", {}).values()
    return (each for each in inner if isinstance(each, BaseException))


# The cluster's key-value store


def kv_put(namespace: str, key: str, value: str | bytes) -> None:
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(key, value, namespace=namespace)


def kv_get(namespace: str, key: str) -> bytes | None:
    from ray.experimental.internal_kv import _internal_kv_get

    return _internal_kv_get(key, namespace=namespace)


# The autoscaler


@dataclass(frozen=True)
class AutoscalerStatus:
    """What the autoscaler has been asked for, and whether it can give that."""

    requested: list[Bundle]  # the cluster's one standing request
    version: int  # of the cluster's state
    seen_version: int  # the last that the autoscaler has looked at
    is_feasible: bool  # what it made of the request then


def reports_to_autoscaler() -> bool:
    """Say whether an autoscaler runs, even one that only watches a cluster of a fixed size."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    return is_autoscaler_v2(fetch_from_server=True)


def has_watching_monitor(port: str) -> bool:
    """Say whether this node, the head, runs an autoscaler with no config, which adds no nodes."""
    import psutil

    for process in psutil.process_iter(["cmdline"]):
        line = " ".join(process.info["cmdline"] or ())
        if "autoscaler/v2/monitor.py" in line and re.search(rf"--gcs-address=\S+:{port}\b", line):
            return "--autoscaling-config" not in line
    return False


def autoscaler_status() -> AutoscalerStatus:
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.core.generated import autoscaler_pb2

    client = GcsClient(address=head_address())
    reply = autoscaler_pb2.GetClusterStatusReply  # type: ignore[attr-defined]
    status = reply.FromString(client.get_cluster_status())
    cluster, autoscaler = status.cluster_resource_state, status.autoscaling_state
    return AutoscalerStatus(
        requested=[
            dict(group.request.resources_bundle)
            for constraint in cluster.cluster_resource_constraints
            for group in constraint.resource_requests
            for _ in range(group.count)
        ],
        version=cluster.cluster_resource_state_version,
        seen_version=autoscaler.last_seen_cluster_resource_state_version,
        is_feasible=not autoscaler.infeasible_cluster_resource_constraints,
    )


def request_resources(bundles: Sequence[Bundle]) -> None:
    """Ask the autoscaler for these resources in all, in place of any earlier request."""
    from ray.autoscaler.v2.sdk import request_cluster_resources

    request_cluster_resources(head_address(), [{"resources": bundle} for bundle in bundles])


# Ray Train


def torch_config(
    backend: str, prepare: Callable[[], None], join: Callable[[str], None] | None
) -> "TorchConfig":
    """Return a Ray Train config that makes each worker's main thread run `prepare`, then `join`.

    `join` takes a name that is new for each group of workers, and sets up torch's process group.
    Without it, Ray does that.
    """
    from ray.train.torch import TorchConfig
    from ray.train.torch.config import _TorchBackend

    class Backend(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            worker_group.execute(prepare)
            if join:
                worker_group.execute(join, uuid.uuid4().hex)
            else:
                super().on_start(worker_group, backend_config)

    class Config(TorchConfig):
        @property
        def backend_cls(self) -> type[Backend]:
            return Backend

    return Config(backend)


def spare_actors(trainer: "TorchTrainer", is_embedded: bool) -> None:
    """Keep a trainer from starting actors that it has no use for. Each costs seconds.

    One hands out datasets. Two need what an embedded Ray lacks: an autoscaler, and the API through
    which a dead controller's workers are released. There, call `release_workers` instead.
    """
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import (
        PlacementGroupCleanerCallback,
    )
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    class WithoutAutoscaler(FixedScalingPolicy):
        def _send_resource_request(self) -> None: ...
        def _maybe_send_resource_request(self) -> None: ...
        def _cancel_resource_request(self) -> None: ...

    control = trainer._initialize_and_run_controller  # type: ignore[attr-defined]

    def control_with_less(callbacks: list[Any], scaling_policy: Any, **others: Any) -> Any:
        needless: list[type] = [DatasetsCallback]
        if is_embedded:
            needless.append(PlacementGroupCleanerCallback)
            scaling_policy = WithoutAutoscaler(scaling_policy.scaling_config)
        callbacks = [each for each in callbacks if type(each) not in needless]
        return control(callbacks=callbacks, scaling_policy=scaling_policy, **others)

    vars(trainer)["_initialize_and_run_controller"] = control_with_less


def release_workers() -> None:
    """Remove all placement groups. That of a controller that has died would keep its CPUs."""
    import ray
    from ray.util.placement_group import PlacementGroup

    for each in ray.util.placement_group_table():
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(each)))


def leave_ctrl_c_alone(trainer: "TorchTrainer") -> None:
    """Keep a trainer from handling Ctrl-C: it would end the process with no clean-up."""
    vars(trainer)["_register_sigint_handler"] = lambda controller: None


# The Jobs API


def job_client(address: str) -> "JobSubmissionClient":
    """Return a Jobs client that logs nothing, times out, and raises with the HTTP response."""
    import requests
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **options: Any) -> requests.Response:
            return super()._do_request(method, endpoint, timeout=(10, 60), **options)

        def _raise_error(self, r: requests.Response) -> None:
            raise requests.HTTPError(response=r)

    for chatty in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    return Client(address)
