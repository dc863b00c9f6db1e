"""Runs that earlier releases were stopped in. tests/stored has the finished ones."""

import numpy as np
import polars as pl
import pytest
import torch

from tabtransformer import __version__
from tabtransformer.backbone.learner import Learner
from tabtransformer.features.encoding import frame_ids
from tests.stored.test_workdirs import ARCHIVES, pretraining_in, scored
from tests.stored.write_workdirs import unpack
from tests.support import train


def case(archive):
    """Other tests resume this release's own runs."""
    release = archive.parent.name
    marks = [pytest.mark.slow] if __version__.startswith(f"{release}.") else []
    return pytest.param(archive, id=release, marks=marks)


@pytest.mark.parametrize("archive", [case(archive) for archive in ARCHIVES])
def test_an_interrupted_run_resumes_and_goes_on_in_this_releases_order(
    archive, cli, tmp_path, monkeypatch
):
    unpack(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    pretraining = pretraining_in("interrupted")
    checkpoint = pretraining.checkpoints.latest()
    step = checkpoint.step
    assert 10 <= step < 40
    status, _, errors = cli("pretrain", "pipeline.yaml", "workdir=interrupted")
    assert status == 0, errors
    assert "Vocabulary: up to date" in errors
    assert f"resuming after step {step}" in errors
    ours = scored(cli, "embed", "churn-backbone", "interrupted")["embedding"].to_numpy()

    settings, shuffle = pretraining.pipeline.pretrain, pretraining.shuffle
    learner = Learner(pretraining.model, settings, 0, torch.device("cpu"), "fp32")
    checkpoint.restore(learner)
    shuffle.write(map)
    batches = np.concatenate(list(shuffle.rows.batches(0, slice(0, settings.batch_size))))
    train(learner, np.concatenate(batches))
    rows = frame_ids(pl.read_csv("test.csv", try_parse_dates=True), shuffle.vocabulary)
    expected = learner.model.encoders(torch.tensor(rows)).detach().numpy()
    assert np.abs(ours - expected).mean() < 1e-4
    unbroken = pl.read_parquet("embed.parquet")["embedding"].to_numpy()  # in the earlier order
    assert np.abs(ours - unbroken).mean() < 0.05
