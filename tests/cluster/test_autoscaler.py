"""Scaling from zero, on Ray's real autoscaler with nodes that are local processes."""

import os
import time

import pytest

from infra.stack import BUCKET, Stack
from tabtransformer.cluster import session
from tabtransformer.storage import fs
from tests import support

pytestmark = [pytest.mark.servers, pytest.mark.slow]
QUICK = f"workdir=s3://{BUCKET}/runs/churn", "pretrain.steps=20", "pretrain.objective=rtd"


@pytest.fixture
def stack(tmp_path):
    stack = Stack(tmp_path / "stack", token=os.environ["RAY_AUTH_TOKEN"])
    try:
        yield stack
    finally:
        stack.down()


def test_nodes_start_only_for_work_that_has_passed_every_check(stack, project, cli, monkeypatch):
    monkeypatch.setenv("RAY_DATA_AUTOSCALING_REQUEST_EXPIRE_TIME_S", "10")
    stack.up_with_autoscaler({"cpu": {"CPU": 2}, "gpu": {"CPU": 1, "GPU": 1}})
    for name, value in stack.environment.items():
        monkeypatch.setenv(name, value)

    def submit(*overrides):
        address = "--address", stack.url("jobs")
        status, _, errors = cli("submit", project, "--stage=pretrain", *address, *QUICK, *overrides)
        return status, " ".join(errors.split())

    def launches():
        nodes = stack._get("jobs", "/api/v0/nodes").json()["data"]["result"]["result"]
        return len(nodes) - 1  # the dead ones are listed too

    assert (
        "does not exist" in submit("compute.gpu=true", "data.unlabeled=s3://tabtransformer/typo")[1]
    )
    assert "its autoscaler cannot add enough" in submit("compute.gpu=true", "compute.workers=2")[1]
    assert launches() == 0

    status, errors = submit()
    assert (status, "Registered models:/churn-backbone/1" in errors) == (0, True), errors
    started, deadline = launches(), time.monotonic() + 120
    while len(stack.live_nodes()) > 1:
        assert time.monotonic() < deadline, "idle nodes stay"
        time.sleep(1)
    status, errors = submit("compute.gpu=true")
    assert (status, "Pretraining: up to date" in errors, launches()) == (0, True, started), errors

    status, errors = submit("compute.gpu=true", "seed=1")  # that node's torch finds no card
    assert (status, "pip install" in errors, "Restarting" in errors) == (1, True, False), errors
    assert len(fs.names_in(f"s3://{BUCKET}/runs/churn/checkpoints")) == 1


def test_a_cluster_of_a_fixed_size_is_not_taken_for_one_that_grows(stack):
    stack.up_with_autoscaler(None)
    code = """
import ray
from tabtransformer.cluster import capacity, ray_internals
ray.init(sys.argv[1])
print(ray_internals.reports_to_autoscaler(), capacity.autoscales())
"""
    environment = os.environ | session.ENVIRONMENT | {"RAY_AUTH_MODE": "token"}
    address = stack.url("gcs").removeprefix("http://")
    assert support.python(code, address, env=environment).endswith("True False\n")
