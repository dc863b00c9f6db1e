"""A scorer that is defined here streams and resumes, and any scorer travels to a job."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest

from tabtransformer import TabTransformerClassifier
from tabtransformer.backbone.ids import MISSING
from tabtransformer.data.sources import Files
from tabtransformer.errors import UserError
from tabtransformer.pipeline import predict
from tabtransformer.pipeline.predict import Request, score_files
from tabtransformer.scoring.scorers import Scorer
from tests.support import customers

ROWS = customers(300)


@dataclass(frozen=True)
class Gaps(Scorer):
    each: int = 1

    def columns(self, ids, cells):
        return pa.table({"gaps": self.each * (ids == MISSING).sum(axis=1)})

    def sums(self, columns):
        return {"gaps": columns["gaps"].to_numpy().sum()}

    def warnings(self, rows, sums):
        yield f"{sums['gaps']} gaps in {rows} rows"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.write_parquet("rows.parquet")


@pytest.mark.parametrize("output", ["out.parquet", "out/"])
def test_a_new_scorer_writes_its_columns_and_its_warning(backbone, caplog, output):
    score_files(Gaps(backbone), Request(Files(["rows.parquet"]), output, ["plan"]))
    gaps = ROWS.select(pl.sum_horizontal(pl.all().is_null())).to_series()
    written = pl.read_parquet(output + "*.parquet" * output.endswith("/"))
    assert written.to_dict(as_series=False) == {"plan": [*ROWS["plan"]], "gaps": [*gaps]}
    assert f"{gaps.sum()} gaps in 300 rows" in caplog.text


def test_parts_are_not_resumed_with_other_options(backbone):
    request = Request(Files(["rows.parquet"]), "out/", [])
    for _ in range(2):
        score_files(Gaps(backbone), request)
    with pytest.raises(UserError, match="another model, input or flags"):
        score_files(Gaps(backbone, each=2), request)


@pytest.mark.parametrize("command", [("predict", "--interval", "--explain=1"), ("embed",)])
def test_a_job_writes_what_the_command_does(backbone, cli, monkeypatch, command):
    shipped = []

    class Jobs:
        def __init__(self, address):
            pass

        def ship(self, name, stage, arguments, fill):
            fill(Path())
            shipped.extend(arguments)

    monkeypatch.setattr("tabtransformer.cluster.jobs.Jobs", Jobs)
    monkeypatch.setattr("tabtransformer.cli.jobs.follow", lambda jobs, job: None)
    monkeypatch.setattr(predict, "_ray_runner", lambda held, gpu: predict._run_here)
    TabTransformerClassifier(backbone).fit(ROWS[:40], ROWS["churned"][:40]).model_.save("model")
    name, *flags = *command, "--keep=plan"
    assert cli(name, "model", "rows.parquet", "here.parquet", *flags)[0] == 0
    assert cli(name, "model", "rows.parquet", "there.parquet", *flags, "--address=mock")[0] == 0
    status, output, errors = cli(*shipped)
    assert (status, "Wrote 300 rows" in output) == (0, True), errors
    assert pl.read_parquet("there.parquet").equals(pl.read_parquet("here.parquet"))
