"""What real machines do and this one does not: other GPUs, quotas, networks and slow starts."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tabtransformer.backbone.devices import check_gpu
from tabtransformer.cluster import jobs, ray_internals, session
from tabtransformer.cluster.capacity import local_resources
from tabtransformer.cluster.joblog import JobLog
from tabtransformer.errors import OutageError, UserError
from tabtransformer.pipeline import submit
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.settings import ComputeSettings
from tests.support import ROOT, can_unshare

needs_namespaces = pytest.mark.skipif(not can_unshare(), reason="needs Linux namespaces")


@pytest.mark.parametrize(("capability", "build"), [((7, 0), "cu126"), ((12, 0), "cu130")])
def test_a_torch_with_no_code_for_the_card_gets_the_install_command(monkeypatch, capability, build):
    errors = ["CUDA error: no kernel image is available for execution on the device\nmore"]

    def fail(*_, **__):
        raise RuntimeError(errors[-1])

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(UserError, match=rf"no kernel image.*pip install .*/whl/{build}$") as error:
        check_gpu(torch.device("cuda"))
    command = str(error.value).partition("supports that: ")[2]
    assert build != "cu126" or command in (ROOT / "docs/guides/gpu.md").read_text()
    assert command.split()[3] in (ROOT / "constraints.txt").read_text().split()
    errors.append("CUDA out of memory")
    check_gpu(torch.device("cuda"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_card_that_is_counted_is_also_tried(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UserError, match="cannot compute on a GPU"):
        local_resources(ComputeSettings(gpu=True))


@needs_namespaces
def test_a_containers_quota_bounds_workers_readers_and_torch():
    quota = "mount -t tmpfs none /sys/fs/cgroup && echo 100000 100000 > /sys/fs/cgroup/cpu.max"
    code = """
from tabtransformer.cli import _options; _options()
import torch
from tabtransformer.cluster import capacity
threads = capacity.threads_per_worker(capacity.ComputeSettings())
print(threads, capacity.local_cores(), torch.get_num_threads())
"""
    command = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'{quota} && exec "$0" -c "$1"',
        sys.executable,
        code,
    ]
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    assert subprocess.check_output(command, env=environment, text=True) == "1 1 1\n"


HOST = """
import sys, time, datetime, torch, torch.distributed as dist
from tabtransformer.cluster.training import bind_gloo_to
rank, store = int(sys.argv[1]), sys.argv[2]
bind_gloo_to(f"10.9.0.{rank + 1}")
patience = datetime.timedelta(seconds=120)
dist.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=rank)
dist.all_reduce(total := torch.tensor([rank + 1]))
print(f"sum {int(total)} ")
"""
TWO_HOSTS = """
set -e
mount -t tmpfs none /run
echo "127.0.1.1 $(hostname)" > /run/hosts && mount --bind /run/hosts /etc/hosts
ip link add eth0 type veth peer name eth1
for rank in 0 1; do
  ip netns add host$rank && ip link set eth$rank netns host$rank
  ip -n host$rank address add 10.9.0.$((rank + 1))/24 dev eth$rank
  ip -n host$rank link set eth$rank up && ip -n host$rank link set lo up
done
for rank in 0 1; do ip netns exec host$rank "$0" -c "$1" $rank "$2" & done
wait
"""


@needs_namespaces
@pytest.mark.skipif(not shutil.which("ip"), reason="needs iproute2")
def test_workers_on_two_hosts_meet_though_their_names_resolve_to_loopback(tmp_path):
    command = ["unshare", "--mount", "--net", "bash", "-c", TWO_HOSTS, sys.executable, HOST]
    environment = {k: v for k, v in os.environ.items() if k != "GLOO_SOCKET_IFNAME"}
    done = subprocess.run(
        [*command, tmp_path / "store"], env=environment, capture_output=True, text=True
    )
    assert re.findall(r"sum (\d+)", done.stdout) == ["3", "3"], done.stderr


def test_a_ray_that_is_slow_to_start_is_one_message(monkeypatch):
    def time_out(**_):
        raise Exception("The current node timed out during startup.\nMore.")

    monkeypatch.setattr("ray.init", time_out)
    monkeypatch.setattr(ray_internals, "shut_down_without_waiting", lambda: None)
    with (
        pytest.raises(UserError, match="Ray did not start: The current node timed out"),
        session.embedded_ray(1),
    ):
        pass


def test_a_check_whose_log_is_lost_submits_nothing(project):
    ended = SimpleNamespace(status="SUCCEEDED", driver_exit_code=0)
    cluster = SimpleNamespace(
        address="http://head",
        ship=lambda *_: "job",
        wait=lambda _: ended,
        last_log=lambda _: JobLog.parse(""),
    )
    with pytest.raises(OutageError, match="did not give its log"):
        submit.preflight(cluster, load_pipeline(project), "run")


def test_a_job_too_large_for_ray_is_refused_before_it_is_sent():
    def write(folder):
        with (folder / "weights").open("wb") as file:
            file.truncate(ray_internals.MOST_UPLOAD_BYTES)

    with pytest.raises(UserError, match="Ray takes at most 100"):
        object.__new__(jobs.Jobs).ship("rows", "score", [], write)
