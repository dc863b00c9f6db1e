"""What the benchmark reports, and never how fast anything is."""

import json

import pytest
import torch

from tabtransformer.backbone import kernel
from tabtransformer.backbone.learner import Learner
from tabtransformer.backbone.timing import Timer
from tabtransformer.evaluation import speed
from tabtransformer.evaluation.speed import Workload
from tabtransformer.features.encoding import frame_ids

QUICK = ("--warm-ups=0", "--repeats=1")


@pytest.fixture(autouse=True)
def _threads_stay():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_calls_take_turns_and_warm_ups_do_not_count(monkeypatch):
    seconds = iter([90, 90, 1, 10, 3, 30, 2, 50])
    order = []
    monkeypatch.setattr(Timer, "once", lambda self, call: (call(), next(seconds))[1])
    calls = {name: lambda name=name: order.append(name) for name in "ab"}
    assert Timer(torch.device("cpu"), 1, 3).interleaved(calls) == {"a": 2, "b": 30}
    assert "".join(order) == "abababab"


def test_the_peak_is_of_what_lives_at_once():
    def call():
        for _ in range(3):
            torch.empty(1000) + 1

    assert 8000 <= Timer(torch.device("cpu")).peak_bytes(call) < 8100


def test_the_generated_rows_fit_their_vocabulary():
    workload = Workload(features=4, cardinality=7)
    encoded, drawn = frame_ids(workload.frame(9000), workload.vocabulary), workload.ids(9000)
    for ids in (encoded, drawn):
        assert (ids.min(axis=0).tolist(), ids.max(axis=0).tolist()) == ([2] * 4, [8, 1001] * 2)


def test_the_report_has_four_measurements_and_a_sweep(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "EPOCH_STEPS", 2)
    monkeypatch.setattr(speed, "FIT_LABELS", 20)
    status, output, errors = cli("benchmark", "--sweep=depth", "--output", tmp_path, *QUICK)
    assert status == 0, errors
    report = json.loads((tmp_path / "benchmark.json").read_text())
    kinds = ["forward", "training step", "epoch", "full fit"]
    assert [each["kind"] for each in report["basics"]] == kinds
    assert all(kind in output for kind in kinds)
    steps = [each for each in report["sweeps"]["depth"] if each["kind"] == "training step"]
    assert [each["workload"]["depth"] for each in steps] == [1, 3, 6, 12]
    assert steps[1]["parameters"] - steps[0]["parameters"] == 2 * 2 * (12 * 32**2 + 13 * 32)
    assert steps[1]["peak_mb"] > steps[0]["peak_mb"] > 0
    assert steps[0]["rows_per_second"] == pytest.approx(256_000 / steps[0]["latency_ms"])
    assert "## By depth" in (tmp_path / "benchmark.md").read_text()
    assert (tmp_path / "sweeps.png").read_bytes().startswith(b"\x89PNG")


def test_an_estimate_counts_every_step_and_writes_no_work_directory(cli, project, monkeypatch):
    monkeypatch.setattr(Timer, "once", lambda self, call: (call(), 2.0)[1])
    overrides = ["pretrain.steps=3000", "pretrain.checkpoint_every=30", "compute.workers=2"]
    status, output, errors = cli("benchmark", project, *overrides, *QUICK)
    assert status == 0, errors
    assert "192,000 rows (64 passes)" in output
    assert "1 h 43 min 20 s" in output  # 3,000 steps of 2 s, and 200 evaluations of 1 s
    assert not project.with_name("runs").exists()


@pytest.mark.parametrize("command", ["benchmark", "init"])
def test_an_estimate_uses_threads_as_a_worker_does(cli, project, monkeypatch, command):
    """On a busy machine, torch's own threads make a step many times slower than a worker's."""
    seen, step = set(), Learner.step

    def watched(self, batch):
        seen.add((torch.get_num_threads(), kernel.thread_count()))
        return step(self, batch)

    monkeypatch.setattr(Learner, "step", watched)
    monkeypatch.chdir(project.parent)
    arguments = {
        "benchmark": [project, *QUICK],
        "init": ["--unlabeled=shards", "--output=other.yaml"],
    }
    status, _, errors = cli(command, *arguments[command], "compute.cpus_per_worker=2")
    assert status == 0, errors
    assert seen == {(1, 2)}


def test_an_estimate_times_few_of_a_wide_tables_slow_steps(cli, project, monkeypatch):
    timed = []
    monkeypatch.setattr(Timer, "once", lambda self, call: (timed.append(call), 10.0)[1])
    assert cli("benchmark", project)[0] == 0
    assert len(timed) == 5  # a first step, three in 30 seconds, and an evaluation


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sweep=widht", "Did you mean 'width'?"),
        ("pipeline.yaml --threads=2", "compute.cpus_per_worker"),
        ("pipeline.yaml compute.gpu_options=overlap", "need gpu: true"),
        ("pipeline.yaml compute.gpu=true compute.gpu_options=overlap,cuda_graphs", "one launch"),
        ("--output=pipeline.yaml/below", "Not a directory"),
        ("--output=.", "would lose 'benchmark.md'"),
        ("pipeline.yaml --output=.", "would lose 'estimate.json'"),
    ],
)
def test_a_mistake_is_refused_before_measuring(cli, project, monkeypatch, arguments, message):
    monkeypatch.chdir(project.parent)
    for name in ("benchmark.md", "estimate.json"):
        project.with_name(name).write_text("{}")
    status, output, errors = cli("benchmark", *arguments.split())
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors
