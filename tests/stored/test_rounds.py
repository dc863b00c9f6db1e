"""The rounds of labels that each release wrote still have every label on its own row."""

import shutil
from pathlib import Path

import polars as pl
import pytest

from tabtransformer.features.encoding import frame_ids
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.labels import Labels
from tests.support import vocabulary_of

FOLDERS = sorted(Path(__file__).parent.glob("rounds/*"))


@pytest.mark.parametrize("is_rewritten", [False, True])
@pytest.mark.parametrize("key", [[], ["data.key=id"]])
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_stored_rounds(folder, key, is_rewritten, tmp_path):
    project = shutil.copytree(folder, tmp_path / "project")
    rows = pl.read_parquet(project / "shards/rows.parquet")
    if is_rewritten:
        rows[::-2].write_parquet(project / "shards/rows.parquet")
    labels, vocabulary = (
        Labels.read(load_pipeline(project / "p.yaml", key), ()),
        vocabulary_of(rows),
    )
    assert (len(labels.labeled), len(labels.random)) == (17, 8)
    for part in (labels.labeled, labels.random):
        ids, numbers = part.encode(vocabulary)
        assert (ids == frame_ids(rows[numbers.astype(int)], vocabulary)).all()
