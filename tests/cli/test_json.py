"""What a scheduler relies on: `--json`, the exit status, results.json's `run`, and `stages`."""

import json
import os
import runpy
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import typer

from tabtransformer import __version__, stages
from tabtransformer.cli import app
from tabtransformer.cli.answer import answer
from tabtransformer.errors import Failure, TemporaryError, UserError
from tabtransformer.pipeline import run
from tabtransformer.storage import fs, locking
from tests.support import ROOT, customers, write_shards

PIPELINE = """
name: churn
data: {unlabeled: shards, labeled: labeled.parquet, test: test.parquet, label: churned}
finetune: {budgets: [50], head: linear, backbone: backbone}
report: {draws: 1, baselines: [linear], analyses: false, find_groups: false}
"""
RESULTS = Path("runs/churn/results.json")
COMMANDS = [name for name, own in typer.main.get_command(app).commands.items() if not own.hidden]


def strictly(text):
    """Parse one JSON object, and nothing else."""
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture
def ask(cli):
    def ask(*arguments):
        status, output, errors = cli(*arguments, "--json")
        said = strictly(output)
        assert (said["ok"], status) == (not status, said.get("error", {}).get("exit_code", 0))
        assert ("Traceback" in errors) == (status == 70), errors
        return said

    return ask


@pytest.fixture(scope="module")
def _first_run(tmp_path_factory, backbone):
    folder = tmp_path_factory.mktemp("json")
    write_shards(folder / "shards", [customers(300)])
    customers(100, seed=1).write_parquet(folder / "labeled.parquet")
    customers(200, seed=2).write_parquet(folder / "test.parquet")
    backbone.save(folder / "backbone")
    (folder / "p.yaml").write_text(PIPELINE)
    result = stages.run(folder / "p.yaml", run_id="first")
    return folder, result, (folder / RESULTS).read_bytes()


@pytest.fixture
def first(_first_run, monkeypatch):
    """The result of a run that ended well, in the current folder."""
    folder, result, written = _first_run
    monkeypatch.chdir(folder)
    RESULTS.write_bytes(written)
    return result


def assert_first_results_remain(first, status):
    written = json.loads(RESULTS.read_text())
    assert (written["run"]["id"], written["run"]["status"]) == ("second", status)
    assert written["written_by"] == "first"
    assert written["budgets"][0]["own_scores"]["pretrained"] == first["models"][0]["scores"]
    return written["run"]


def test_the_command_the_script_and_the_function_give_one_result(first, ask, monkeypatch, capfd):
    assert ask("run", "p.yaml", "--run-id=first") == first
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--json", "p.yaml", "--run-id=first"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "jobs/finetune.py"), run_name="__main__")
    assert strictly(capfd.readouterr().out) == first | {"command": "finetune"}

    (model,), written = first["models"], json.loads(Path(first["results"]).read_text())
    assert first.keys() >= {"run_id", "tracking_uri", "workdir", "backbone", "report"}
    assert model.keys() >= {"budget", "labels", "contest", "scored_on"}
    assert (model["uri"], model["champion"], model["positive"]) == (
        *["models:/churn-50/1"] * 2,
        "yes",
    )
    assert 0.7 < model["intervals"]["auc"][0] < model["scores"]["auc"] < 1
    assert model["methods"] == written["budgets"][0]["scores"]
    assert (written["run"]["status"], written["written_by"]) == ("succeeded", "first")
    again = stages.report("p.yaml")
    assert again["run_id"] == json.loads(RESULTS.read_text())["written_by"] != "first"


def test_overrides_in_python_are_values_or_the_commands_texts(first, ask, tmp_path):
    rows = customers(300).rename({"plan": "[plan], née 'null'"})
    shards = Path(write_shards(tmp_path / "null", [rows]))
    given = {"data.unlabeled": shards, "data.ignore": [rows.columns[0]], "data.test": None}
    given |= {"vocabulary.min_count": np.int64(2), "report.analyses": True, "workdir": tmp_path}
    result = stages.vocab("p.yaml", given)
    assert (result["rows"], result["roles"]["spend"]) == (300, "numeric")
    assert rows.columns[0] in result["left_out"]
    assert Path(result["vocabulary"]).parent == tmp_path
    assert stages.vocab("p.yaml", "seed=1") == ask("vocab", "p.yaml", "seed=1")
    (rounds := tmp_path / "rounds").mkdir()
    chosen = stages.select("p.yaml", [f"data.labeled={rounds}"], output=rounds / "1.csv", count=4)
    assert (chosen["round"], chosen["rows"], len(pl.read_csv(chosen["output"]))) == (1, 4, 4)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_answers_a_misuse(ask, cli, name):
    said = ask(name, "--nonsense")
    assert (said["command"], said["error"]["kind"], said["error"]["retry"]) == (
        name,
        "usage",
        False,
    )
    assert "--nonsense" in said["error"]["message"]
    assert "--json" in cli(name, "--help")[1]


def test_the_flag_needs_no_command(ask, cli):
    assert ask("--version")["version"] == __version__
    assert [ask(*given)["error"]["exit_code"] for given in ([], ["nonsense"])] == [2, 2]
    assert ask("run", "--help")["ok"]
    assert "no pipeline file --json" in cli("run", "--", "--json")[2]


def test_nothing_else_reaches_stdout(first, cli, monkeypatch):
    def noisy(pipeline, real=run.report):
        print("from Python")
        os.write(1, b"from a library")
        subprocess.run(["echo", "from a child"], check=True)
        answer(odd={"nan": np.float32("nan"), 1: (float("inf"), Path("é"), np.arange(2))})
        return real(pipeline)

    monkeypatch.setattr(run, "report", noisy)
    _, output, errors = cli("report", "--json", "p.yaml")
    assert strictly(output)["odd"] == {"nan": None, "1": [None, "é", [0, 1]]}
    assert all(f"from {whom}" in errors for whom in ("Python", "a library", "a child"))
    assert "Models:" in errors
    assert cli("report", "p.yaml")[1].startswith("from Python")


def fill_the_disk(*_):
    with pa.OSFile("/dev/full", "w") as file:
        file.write(b"x")


def lose_a_worker(*_):
    from ray.exceptions import WorkerCrashedError

    raise WorkerCrashedError


def meet_a_lock(*_):
    with locking.hold("runs/held"), locking.hold("runs/held", wait=False):
        pass


@pytest.mark.parametrize(
    ("fault", "kind", "status", "raised"),
    [
        (fill_the_disk, "temporary", 75, TemporaryError),
        (lose_a_worker, "temporary", 75, TemporaryError),
        (meet_a_lock, "temporary", 75, TemporaryError),
        (lambda *_: Path("p.yaml/below").read_text(), "input", 1, UserError),
        (lambda *_: {}["oops"], "bug", 70, KeyError),
        (lambda *_: signal.raise_signal(signal.SIGINT), "interrupted", 130, KeyboardInterrupt),
        (lambda *_: signal.raise_signal(signal.SIGTERM), "terminated", 143, None),
    ],
)
def test_each_failure_has_its_status(first, ask, monkeypatch, fault, kind, status, raised):
    monkeypatch.setattr(run, "finetune", fault)
    said = ask("finetune", "p.yaml", "--run-id=second")
    error = said["error"]
    assert (said["run_id"], error["kind"], error["exit_code"]) == ("second", kind, status)
    assert error["retry"] == (status in (75, 143))
    assert assert_first_results_remain(first, "failed")["error"] == error
    if raised:
        with pytest.raises(raised) as caught:
            stages.finetune("p.yaml")
        assert caught.type is raised


@pytest.mark.parametrize(
    "arguments",
    [
        "finetune p.yaml finetune.budgets=5000",
        "refresh p.yaml finetune.budgetz=50",
        "run p.yaml seed",
        "report sub/misspelt.yaml",
        "submit p.yaml",
    ],
)
def test_an_early_refusal_shows_in_the_results(first, ask, arguments):
    fs.write("sub/misspelt.yaml", b"{name: other, workdir: ../runs/churn, sead: 1}")
    error = ask(*arguments.split(), "--run-id=second")["error"]
    assert (error["kind"], error["exit_code"], error["retry"]) == ("input", 1, False)
    assert assert_first_results_remain(first, "failed")["error"] == error


def test_other_runs_and_other_files_leave_the_results_alone(first, ask):
    before = RESULTS.read_bytes()
    assert not ask("finetune", "p.yaml", "name=other", "sead=1")["ok"]
    assert not ask("pretrain", "p.yaml", "sead=1")["ok"]
    assert (RESULTS.read_bytes(), Path("runs/other").exists()) == (before, False)
    RESULTS.write_text("half a fi")
    assert not ask("finetune", "p.yaml", "sead=1")["ok"]
    assert RESULTS.read_text() == "half a fi"
    assert ask("finetune", "p.yaml")["run_id"] == json.loads(RESULTS.read_text())["written_by"]


def test_results_that_a_full_disk_keeps_from_being_signed_are_set_aside(first, ask, monkeypatch):
    before = RESULTS.read_bytes()
    monkeypatch.setattr(fs, "write", fill_the_disk)
    assert ask("finetune", "p.yaml")["error"]["retry"]
    assert (RESULTS.exists(), RESULTS.with_suffix(".earlier.json").read_bytes()) == (False, before)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_real_process_that_is_ended(first, number):
    line = [sys.executable, ROOT / "jobs/finetune.py", "p.yaml", "--json", "--run-id=second"]
    with (
        locking.hold("runs/churn/locks/finetune-50"),  # so that it cannot finish
        subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job,
    ):
        while job.poll() is None and "second" not in RESULTS.read_text():
            time.sleep(0.02)
        job.send_signal(number)
        output = job.communicate(timeout=120)[0]
    if number == signal.SIGKILL:
        assert (output, assert_first_results_remain(first, "running")["ended"]) == (b"", None)
    else:
        assert job.returncode == strictly(output)["error"]["exit_code"] == 143
        assert_first_results_remain(first, "failed")


def test_a_cause_counts_but_not_a_cell_that_reads_like_one(tmp_path):
    def may_pass(fault):
        try:
            try:
                fault()
            except Exception as error:
                raise UserError(f"Cannot read it: {error}") from None
        except UserError as error:
            return Failure.of(error).retry

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        assert may_pass(lambda: socket.create_connection(closed.getsockname()))
    with (
        closing(sqlite3.connect(tmp_path / "db")) as one,
        closing(sqlite3.connect(tmp_path / "db", timeout=0)) as other,
    ):
        assert not may_pass(lambda: other.execute("select * from nowhere"))
        one.execute("begin exclusive")
        assert may_pass(lambda: other.execute("create table t (x)"))
    assert may_pass(lambda: pl.DataFrame({"x": [1]}).write_csv("/dev/full"))
    assert not may_pass(lambda: pl.Series(["Connection refused"]).cast(int))
    assert not may_pass(lambda: pa.array(["No space left on device"]).cast(pa.int8()))
    assert not may_pass(lambda: (tmp_path / "database is locked").read_text())
