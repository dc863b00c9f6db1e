"""What `ray_internals` assumes of Ray, held against the installed Ray without starting it."""

import ast
import inspect
import re
import tomllib
from importlib import import_module

import pytest
import ray

from tabtransformer.cluster import ray_internals
from tests.support import ROOT

PUBLIC_MODULES = {
    *("ray", "ray.data", "ray.data.block", "ray.exceptions", "ray.job_submission"),
    *("ray.train", "ray.train.torch", "ray.util.scheduling_strategies"),
}


def found(path):
    module, _, name = path.partition(":")
    value = import_module(module)
    for part in filter(None, name.split(".")):
        value = getattr(value, part)
    return value


@pytest.mark.parametrize(
    ("path", "positional", "keywords"),
    [
        ("ray._private.node:Node.kill_all_processes", 1, ["allow_graceful"]),
        ("ray._private.services:get_node_ip_address", 1, []),
        ("ray.experimental.internal_kv:_internal_kv_put", 2, ["namespace"]),
        ("ray.experimental.internal_kv:_internal_kv_get", 1, ["namespace"]),
        ("ray.autoscaler.v2.utils:is_autoscaler_v2", 0, ["fetch_from_server"]),
        ("ray.autoscaler.v2.sdk:request_cluster_resources", 2, []),
        ("ray.train.torch:TorchTrainer._register_sigint_handler", 2, []),
        ("ray.train.torch.config:_TorchBackend.on_start", 3, []),
        ("ray.job_submission:JobSubmissionClient._do_request", 3, ["timeout"]),
        ("ray.job_submission:JobSubmissionClient._raise_error", 2, []),
    ],
)
def test_a_function_takes_what_we_pass(path, positional, keywords):
    inspect.signature(found(path)).bind(*range(positional), **dict.fromkeys(keywords))


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("ray._private.services", "ENABLE_RAY_CLUSTER"),
        ("ray._private.parameter", "DEFAULT_RUNTIME_ENV_DIR_NAME"),
        ("ray._private.worker:shutdown", "_global_node.kill_all_processes("),
        ("ray.train.v2.api.data_parallel_trainer", "self._register_sigint_handler("),
        ("ray.train.v2.api.data_parallel_trainer", "self._initialize_and_run_controller("),
        ("ray.train.v2.api.data_parallel_trainer", "scaling_policy=create_scaling_policy("),
        ("ray.train.v2._internal.execution.scaling_policy.fixed", "._maybe_send_resource_request("),
        ("ray.train.v2._internal.execution.scaling_policy:ScalingPolicy", "._send_resource_"),
        ("ray.train.v2._internal.execution.scaling_policy:ScalingPolicy", "._cancel_resource_"),
        ("ray.dashboard.modules.job.sdk", "self._do_request("),
        ("ray.dashboard.modules.job.sdk", "self._raise_error("),
        ("ray._private.state", "def get_draining_nodes(self)"),
        ("ray._private.services:start_monitor", "--autoscaling-config="),
        ("ray._private.ray_constants", "DASHBOARD_CLIENT_MAX_SIZE = 100 * 1024**2"),
        ("ray.train.v2._internal.exceptions", "self._base_exc ="),
        ("ray.train.v2._internal.exceptions", "self.health_check_failure ="),
    ],
)
def test_ray_still_uses_what_we_replace_or_read(path, name):
    assert name in inspect.getsource(found(path))


def test_the_autoscalers_status_has_the_fields_that_we_read(monkeypatch):
    assert callable(found("ray._raylet:InnerGcsClient.get_cluster_status"))
    reply = found("ray.core.generated.autoscaler_pb2:GetClusterStatusReply")()
    reply.cluster_resource_state.cluster_resource_state_version = 7
    group = reply.cluster_resource_state.cluster_resource_constraints.add().resource_requests.add()
    group.count, group.request.resources_bundle["GPU"] = 2, 1
    reply.autoscaling_state.last_seen_cluster_resource_state_version = 6
    reply.autoscaling_state.infeasible_cluster_resource_constraints.add()

    class Head:
        gcs_address = "the head"

        def __init__(self, address=None):
            self.get_cluster_status = reply.SerializeToString

    monkeypatch.setattr("ray._raylet.GcsClient", Head)
    monkeypatch.setattr(ray, "get_runtime_context", Head)
    expected = ray_internals.AutoscalerStatus([{"GPU": 1}] * 2, 7, 6, is_feasible=False)
    assert ray_internals.autoscaler_status() == expected


def test_rays_errors_give_up_their_causes():
    from ray.train import ControllerError, WorkerGroupError

    cause = ValueError()
    for error in (
        ray.exceptions.RayTaskError("task", "", cause),
        WorkerGroupError("", {0: cause}),
        ControllerError(cause),
    ):
        assert cause in list(ray_internals.inner_errors(error))


def test_no_other_module_reaches_into_ray():
    for folder in ("tabtransformer", "infra", "benchmarks", "jobs"):
        for path in (ROOT / folder).rglob("*.py"):
            if path.name == "ray_internals.py":
                continue
            text = path.read_text()
            assert not re.search(r"\bray(\.\w+)*\._|__ray_", text), path
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "ray":
                    assert node.module in PUBLIC_MODULES, path
                    assert not any(alias.name.startswith("_") for alias in node.names), path


def test_only_the_ray_that_these_tests_run_on_can_be_installed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (requirement,) = (each for each in project["dependencies"] if each.startswith("ray["))
    assert requirement.endswith(f"]=={ray.__version__}")
