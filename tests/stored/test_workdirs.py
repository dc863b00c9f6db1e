"""Work directories that earlier releases finished, or were stopped in."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.stored.write_workdirs import ARCHIVE, unpack

ARCHIVES = sorted(Path(__file__).parent.glob(f"*/{ARCHIVE}"))


@pytest.fixture(autouse=True, params=ARCHIVES, ids=lambda archive: archive.parent.name)
def _unpacked(request, tmp_path, monkeypatch):
    unpack(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


def scored(cli, command, model, workdir):
    store = f"--tracking-uri=sqlite:///{Path(workdir).absolute()}/mlflow.db"
    status, _, errors = cli(command, f"models:/{model}/1", "test.csv", "out.parquet", store)
    assert status == 0, errors
    return pl.read_parquet("out.parquet")


def test_a_finished_run_is_up_to_date_and_its_models_give_the_same_scores(cli):
    status, output, errors = cli("run", "pipeline.yaml", "workdir=finished")
    assert status == 0, errors
    assert "Vocabulary: up to date" in errors
    assert "Pretraining: up to date, as models:/churn-backbone/1" in errors
    assert "models:/churn-30/" in output
    assert Path("finished/report.html").exists()
    scores = scored(cli, "predict", "churn-30", "finished")
    assert_frame_equal(scores, pl.read_parquet("predict.parquet"), abs_tol=1e-4)


@pytest.mark.usefixtures("shared_ray")
def test_an_interrupted_run_resumes_and_ends_where_an_unbroken_one_did(cli):
    newest = max(Path("interrupted").glob("checkpoints/*/step-*"))
    step = int(newest.stem.removeprefix("step-"))
    assert 10 <= step < 30
    status, _, errors = cli("pretrain", "pipeline.yaml", "workdir=interrupted")
    assert status == 0, errors
    assert "Vocabulary: up to date" in errors
    assert f"resuming after step {step}" in errors
    ours = scored(cli, "embed", "churn-backbone", "interrupted")["embedding"].to_numpy()
    theirs = pl.read_parquet("embed.parquet")["embedding"].to_numpy()
    assert np.abs(ours - theirs).mean() < 1e-3  # to the bit only on the same kind of processor
