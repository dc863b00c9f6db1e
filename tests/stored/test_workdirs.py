"""Work directories that earlier releases finished. tests/on_ray has the interrupted ones."""

from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.stored.write_workdirs import ARCHIVE, unpack

ARCHIVES = sorted(Path(__file__).parent.glob(f"*/{ARCHIVE}"))


def scored(cli, command, model, workdir):
    store = f"--tracking-uri=sqlite:///{Path(workdir).absolute()}/mlflow.db"
    status, _, errors = cli(command, f"models:/{model}/1", "test.csv", "out.parquet", store)
    assert status == 0, errors
    return pl.read_parquet("out.parquet")


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.parent.name)
def test_a_finished_run_is_up_to_date_and_its_models_give_the_same_scores(
    archive, cli, tmp_path, monkeypatch
):
    unpack(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    status, output, errors = cli("run", "pipeline.yaml", "workdir=finished")
    assert status == 0, errors
    assert "Vocabulary: up to date" in errors
    assert "Pretraining: up to date, as models:/churn-backbone/1" in errors
    assert "models:/churn-30/" in output
    assert Path("finished/report.html").exists()
    scores = scored(cli, "predict", "churn-30", "finished")
    assert_frame_equal(scores, pl.read_parquet("predict.parquet"), abs_tol=1e-4)
