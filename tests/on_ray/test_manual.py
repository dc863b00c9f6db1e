"""The manual's examples, run as they are written."""

import json
import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import requests

from tabtransformer import load_model
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.registry.serving import SCORING_REQUIREMENTS
from tests.support import ROOT, customers, fill_in, write_shards

SMALLER = [
    "pretrain.steps=30",
    "report={draws: 1, baselines: [linear], analyses: false}",
]
STAGES = "run", "pretrain", "finetune"
ELSEWHERE = ("make ", "source ", "pip install", "HEAD:8265")  # see test_stack.py and test_wheel.py


class Reader:
    """Follows a page. Our own commands run in this process, which saves their imports."""

    def __init__(self, cli):
        self.cli, self.names, self.servers, self.said = cli, {}, [], ""
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = str(free.getsockname()[1])

    def follow(self, page):
        text = (ROOT / page).read_text().replace("5001", self.port)
        for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
            if language == "python":
                exec(block, self.names)
                continue
            for line in block.replace("\\\n", "").splitlines():
                if not any(words in line for words in ELSEWHERE):
                    self.run(line)

    def run(self, line):
        if line.startswith("# An expert"):
            fill_in(re.search(r"labels/\S+xlsx", line)[0], customers(2000), "churned")
            return
        program, *arguments = shlex.split(line, comments=True)
        if program == "tabtransformer":
            status, output, errors = self.cli(*arguments, *SMALLER * (arguments[0] in STAGES))
            assert bool(status) == ("# fails" in line), errors
            self.said += output + errors
        elif program == "python":
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sys, "argv", arguments)
                runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        elif program == "cd":
            os.chdir(*arguments)
        elif program == "mlflow":
            self.servers.append(subprocess.Popen(line.rstrip("& "), shell=True, process_group=0))
        elif program == "kill":
            assert self.servers[-1].poll() is None  # it ends with the test
        else:
            self.said += subprocess.check_output(line, shell=True, text=True)


@pytest.fixture
def reader(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.syspath_prepend("")
    yield (reader := Reader(cli))
    for server in reader.servers:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_the_readme(reader):
    Path("shards").mkdir()
    customers(2000).drop("churned").with_row_index("customer_id").write_csv("shards/rows.csv")
    (new := customers(30, seed=2)).with_row_index("customer_id").write_csv("new.csv")
    reader.follow("README.md")
    expected = load_model("models:/churn-all/latest").predict_proba(new)[:, 1]
    assert "Scored on 50 random rows" in reader.said
    np.testing.assert_allclose(pl.read_csv("scores.csv")["probability"], expected, atol=1e-6)
    assert '{"predictions": [{"prediction": "' in reader.said
    assert re.search(r"plan: \{plus: up\} +borne out", reader.said)
    reader.follow("docs/guides/give-hints.md")
    assert pl.read_csv("ranked.csv").columns == ["customer_id", "hint_score"]

    def post(body):
        return requests.post(f"http://127.0.0.1:{reader.port}/invocations", json=body, timeout=60)

    records = new.to_dicts()
    for body in (
        {"dataframe_records": records},
        {"dataframe_split": {"columns": new.columns, "data": new.rows()}},
        {"inputs": records},
        {"inputs": new.to_dict(as_series=False)},
        {"instances": records},
        {"dataframe_records": [{k: v for k, v in row.items() if v is not None} for row in records]},
        {"dataframe_records": new.cast(pl.String).to_dicts()},
    ):
        answer = post(body)
        assert answer.ok, answer.text
        scores = [row["probability"] for row in answer.json()["predictions"]]
        np.testing.assert_allclose(scores, expected, atol=1e-6)
    assert post({"dataframe_records": [dict.fromkeys(new.columns)]}).ok
    params = {"explain": 2, "interval": True, "threshold": 0}
    answer = post({"dataframe_records": records[:1], "params": params}).json()["predictions"][0]
    assert answer["probability_low"] < answer["probability"] < answer["probability_high"]
    assert answer["reason_2"] in new.columns
    assert post({"dataframe_records": records, "params": {"treshold": 0}}).status_code == 400
    for row, message in ((records[0] | {"spend": "lots"}, "holds 'lots'"), ({"a": 1}, "plan")):
        answer = post({"dataframe_records": [row]})
        assert (answer.status_code, message in answer.json()["message"]) == (400, True)
    pinned = Path("churn-model/requirements.txt").read_text().split()
    assert sorted(line.partition("==")[0] for line in pinned) == sorted(SCORING_REQUIREMENTS)


@pytest.mark.slow
def test_the_tutorial_and_the_python_page(reader):
    reader.follow("docs/tutorial.md")
    page = (ROOT / "docs/tutorial.md").read_text()
    said = re.sub(r"\s+", " ", reader.said.replace(f"{Path.cwd()}/", ""))
    for block in re.findall(r"```text\n(.*?)```", page, re.DOTALL):
        for line in block.splitlines():
            assert re.sub(r"\s+", " ", line).strip() in said
    assert re.search(r"churn-backbone/1 .* models:/churn-50/1 50 AUC 0\.\d+ \(.*\) champion", said)
    scores = pl.read_csv("scores.csv", infer_schema=False)
    assert scores["customer_id"].equals(pl.read_csv("new.csv", infer_schema=False)["customer_id"])
    served = json.loads(re.search(r'\{"predictions".*\}', said)[0])["predictions"][0]
    assert served["probability"] == pytest.approx(float(scores["probability"][0]), abs=1e-6)
    assert reader.names["exported"][0, 1] == pytest.approx(served["probability"], abs=1e-4)
    reader.follow("docs/reference/python.md")


@pytest.mark.slow
def test_the_guide_to_events(reader):
    shutil.copytree(ROOT / "pipelines", "pipelines")
    reader.follow("docs/guides/events.md")
    assert float(re.search(r"Pretrained +(0\.\d+)", reader.said)[1]) > 0.75
    scores = pl.read_csv("scores.csv", infer_schema=False)
    buyers = pl.read_parquet("runs/events/purchases")["customer_id"]
    assert scores["customer_id"].equals(buyers.unique().sort())
    assert scores["reason_1"].str.starts_with("purchases.").all()
    written, stock = (load_pipeline(f).data for f in ("pipeline.yaml", "pipelines/events.yaml"))
    assert (written.related, written.as_of) == (stock.related, stock.as_of)


@pytest.mark.slow
def test_the_guide_to_sharing(reader, monkeypatch):
    write_shards(Path("shards"), customers(2000).drop("churned").iter_slices(1000))
    customers(200, seed=1).write_csv("churn.csv")
    customers(200, seed=2).drop("churned").write_csv("spend.csv")
    customers(30, seed=3).drop("churned", "spend").write_csv("new.csv")
    reader.follow("docs/guides/share-a-backbone.md")
    assert len(pl.read_csv("spend-scores.csv")) == 30
    assert re.search(r"shop-backbone/2 .*restores .*objective=mlm", reader.said)
    said = json.loads(re.search(r'^\{"ok".*', reader.said, re.MULTILINE)[0])
    waits = []

    def wait_out_the_outage(seconds):
        waits.append(seconds)
        if seconds:
            monkeypatch.delenv("MLFLOW_TRACKING_URI")

    nightly, reader.names["sleep"] = reader.names["nightly"], wait_out_the_outage
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))  # ours, and not listening
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://{}:{}".format(*down.getsockname()))
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        assert nightly("churn.yaml", "nightly-8") == said["models"][-1]["champion"]
    written = json.loads(Path(said["results"]).read_text())
    assert (written["run"]["id"], written["written_by"]) == ("nightly-8", "nightly-7")
    with pytest.raises(ValueError, match="no pipeline file"):
        nightly("misspelt.yaml", "nightly-9")
    assert waits == [0, 300, 0]
