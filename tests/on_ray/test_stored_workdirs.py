"""Runs that earlier releases were stopped in. tests/stored has the finished ones."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tabtransformer import __version__
from tests.stored.test_workdirs import ARCHIVES, scored
from tests.stored.write_workdirs import unpack


def case(archive):
    """Other tests resume this release's own runs."""
    release = archive.parent.name
    marks = [pytest.mark.slow] if __version__.startswith(f"{release}.") else []
    return pytest.param(archive, id=release, marks=marks)


@pytest.mark.parametrize("archive", [case(archive) for archive in ARCHIVES])
def test_an_interrupted_run_resumes_and_ends_where_an_unbroken_one_did(
    archive, cli, tmp_path, monkeypatch
):
    unpack(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    newest = max(Path("interrupted").glob("checkpoints/*/step-*"))
    step = int(newest.stem.removeprefix("step-"))
    assert 10 <= step < 40
    status, _, errors = cli("pretrain", "pipeline.yaml", "workdir=interrupted")
    assert status == 0, errors
    assert "Vocabulary: up to date" in errors
    assert f"resuming after step {step}" in errors
    ours = scored(cli, "embed", "churn-backbone", "interrupted")["embedding"].to_numpy()
    theirs = pl.read_parquet("embed.parquet")["embedding"].to_numpy()
    assert np.abs(ours - theirs).mean() < 1e-4  # to the bit only on the same kind of processor
