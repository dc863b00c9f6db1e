"""Whole commands in processes of their own, each with its own embedded Ray."""

import os
import re
import shutil
import signal
import sys
import time
from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest

from tabtransformer.cluster.process import local_cores

RUN = [sys.executable, "-m", "tabtransformer", "run"]
WORKERS = f"compute.workers={min(2, local_cores())}"


class Watched:
    """A command in a terminal session of its own, and every process seen below it."""

    def __init__(self, command, folder):
        self.errors, self.output = folder / "stderr", folder / "stdout"
        # MLflow would keep quiet by itself if it saw that this is a test or CI.
        environment = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("MLFLOW_", "PYTEST_", "RAY_", "GITHUB_")) and key != "CI"
        }
        with self.errors.open("w") as errors, self.output.open("w") as output:
            self.process = psutil.Popen(
                [str(part) for part in command],
                stdout=output,
                stderr=errors,
                env=environment,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.seen = set()

    def wait(self, until=lambda run: False):
        deadline = time.monotonic() + 400
        while self.process.poll() is None and not until(self):
            assert time.monotonic() < deadline, self.errors.read_text()
            with suppress(psutil.NoSuchProcess):
                self.seen.update(self.process.children(recursive=True))
            time.sleep(0.1)

    def survivors(self):
        alive = []
        for process in self.seen:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive


@pytest.fixture
def watch(tmp_path):
    started = []

    def start(*command):
        started.append(Watched(command, tmp_path))
        return started[-1]

    yield start
    for watched in started:
        for process in [watched.process, *watched.survivors()]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.slow
def test_a_run_outlives_the_death_of_rays_controller(project, watch):
    """Its placement group would keep the CPUs, and the new workers would wait for ever."""
    run = watch(*RUN[:-1], "pretrain", project, "pretrain.steps=1200", "pretrain.log_every=40")
    run.wait(until=lambda run: "step 40/" in run.errors.read_text())
    (controller,) = (each for each in run.survivors() if "TrainController" in each.cmdline()[0])
    controller.kill()
    run.wait()
    assert run.process.returncode == 0, run.errors.read_text()
    assert "Restarting the workers" in run.errors.read_text()


def test_ctrl_c_leaves_no_process_and_the_rerun_resumes_on_loopback_alone(project, watch):
    """One story, because each start of Ray takes most of a minute."""
    arguments = [project, "recipe=paper", "pretrain.steps=1200", "pretrain.log_every=40"]
    moments = (lambda run: len(run.seen) >= 3, lambda run: "step 40/" in run.errors.read_text())
    for moment in moments:  # while Ray starts, then while a worker trains
        run = watch(*RUN, *arguments, "compute.workers=1")
        run.wait(until=moment)
        os.killpg(run.process.pid, signal.SIGINT)
        run.wait()
        assert run.process.returncode == 130
        assert "Traceback" not in run.errors.read_text()
        assert run.survivors() == []
    assert len(run.seen) > 8

    if not shutil.which("strace"):
        pytest.skip("the rerun needs strace")
    trace = project.with_name("trace")
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "-qq", "--seccomp-bpf", "-s", "64", "-e", calls, "-o", trace]
    quick = ["finetune.max_epochs=3", "finetune.budgets=200", "report.draws=1"]
    run = watch(*strace, *RUN, *arguments, WORKERS, *quick)
    run.wait()
    errors, output = run.errors.read_text(), run.output.read_text()
    assert run.process.returncode == 0, errors
    assert "resuming after step" in errors
    assert "models:/churn-backbone/1" in output
    assert "models:/churn-200/1" in output
    assert run.survivors() == []
    ours = ("Starting Ray", "Vocabulary", "Pretraining", "Fine-tuning", "Registered", "  ")
    assert [line for line in errors.splitlines() if not line.startswith(ours)] == []

    calls = trace.read_text(errors="replace")
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', calls)
    assert len(addresses) > 20
    assert {address for address in addresses if not ip_address(address).is_loopback} == set()
    assert "htons(53)" not in calls  # a resolver on loopback would pass a query on
