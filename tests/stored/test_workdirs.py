"""Work directories of earlier releases. tests/pipeline/test_pretrain.py resumes one."""

from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.pipeline.config import scan_source
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.pretrain.checkpoints import CheckpointManager
from tabtransformer.pipeline.pretrain.stage import Pretraining
from tests.stored.write_workdirs import ARCHIVE, unpack

ARCHIVES = sorted(Path(__file__).parent.glob(f"*/{ARCHIVE}"))


def scored(cli, command, model, workdir):
    store = f"--tracking-uri=sqlite:///{Path(workdir).absolute()}/mlflow.db"
    status, _, errors = cli(command, f"models:/{model}/1", "test.csv", "out.parquet", store)
    assert status == 0, errors
    return pl.read_parquet("out.parquet")


def pretraining_in(workdir, *overrides):
    pipeline = load_pipeline("pipeline.yaml", [f"workdir={workdir}", *overrides])
    vocabulary = Vocabulary.from_json(Path(workdir, "vocabulary.json").read_bytes(), "")
    return Pretraining(pipeline, scan_source(pipeline, "unlabeled"), vocabulary, None)


@pytest.mark.parametrize("archive", ARCHIVES[:2], ids=["0.1", "0.2"])
@pytest.mark.parametrize("workdir", ["interrupted", "finished"])
def test_a_run_of_several_windows_resumes_if_it_was_interrupted_and_is_redone_if_not(
    archive, workdir, tmp_path, monkeypatch
):
    unpack(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    stored, inputs = pretraining_in(workdir).checkpoints.latest(), "f579959ee6e4e403"
    earlier = CheckpointManager(f"{workdir}/checkpoints/{inputs}", inputs)  # as 0.2 named it
    earlier.save(replace(stored, inputs=inputs, step=10))
    earlier.save(replace(stored, inputs=inputs))
    pretraining = pretraining_in(workdir, "pretrain.shuffle_rows=569")
    found = pretraining.checkpoint_to_resume()
    if workdir == "finished":
        assert (found, pretraining.checkpoints.latest()) == (None, None)
    else:
        own = pretraining.checkpoints.load(found.step)
        assert own.to_bytes() == replace(stored, inputs=pretraining.inputs).to_bytes()


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.parent.name)
def test_a_finished_run_is_up_to_date_and_its_models_give_the_same_scores(
    archive, cli, tmp_path, monkeypatch
):
    unpack(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    before = scored(cli, "predict", "churn-30", "finished")  # the store names another folder
    status, output, errors = cli("run", "pipeline.yaml", "workdir=finished")
    assert status == 0, errors
    assert "Vocabulary: up to date" in errors
    assert "Pretraining: up to date, as models:/churn-backbone/1" in errors
    assert "models:/churn-30/" in output
    assert Path("finished/report.html").exists()
    for scores in (before, scored(cli, "predict", "churn-30", "finished")):
        assert_frame_equal(scores, pl.read_parquet("predict.parquet"), abs_tol=1e-4)
