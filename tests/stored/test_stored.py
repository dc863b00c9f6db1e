"""What earlier releases stored still opens, and gives the scores that it gave then."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from tabtransformer import load_backbone, load_model
from tabtransformer.backbone.checkpoint import Checkpoint
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.registry.serving import _load_pyfunc
from tabtransformer.settings import PretrainSettings
from tabtransformer.storage import formats
from tests.support import new_learner

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/recorded.json"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def stored(request):
    folder = request.param
    recorded = json.loads((folder / "recorded.json").read_text())
    return folder, pl.read_parquet(folder / "rows.parquet"), recorded


def test_each_formats_current_version_has_a_sample():
    documents = [json.loads(path.read_text()) for f in FOLDERS for path in f.rglob("*.json")]
    found = {(each.get("format"), each.get("format_version")) for each in documents}
    assert {(k, formats.VERSIONS[k]) for k in ("vocabulary", "backbone", "model")} <= found
    stamp = json.dumps(formats.stamp("checkpoint"))[:-1].encode()
    assert any(stamp in (folder / "checkpoint.safetensors").read_bytes() for folder in FOLDERS)


def test_the_vocabulary(stored):
    folder, rows, recorded = stored
    vocabulary = Vocabulary.from_json((folder / "vocabulary.json").read_bytes(), "stored")
    assert frame_ids(rows, vocabulary).tolist() == recorded["ids"]


def test_the_checkpoint_resumes_with_its_optimiser(stored):
    folder, _, recorded = stored
    backbone, settings = (
        load_backbone(folder / "backbone"),
        PretrainSettings(**recorded["settings"]),
    )
    model = backbone.encoders.settings
    learner = new_learner(backbone.vocabulary.specs(model), settings, model)
    checkpoint = Checkpoint.from_bytes((folder / "checkpoint.safetensors").read_bytes(), "stored")
    checkpoint.restore(learner)
    assert learner.steps_done == 20
    losses = [learner.step(torch.tensor(recorded["ids"] * 4)).tolist() for _ in range(3)]
    np.testing.assert_allclose(losses, recorded["resumed_losses"], atol=1e-4)


def test_the_backbone(stored):
    folder, rows, recorded = stored
    backbone = load_backbone(folder / "backbone")
    np.testing.assert_allclose(backbone.embed(rows)[:, ::9], recorded["embeddings"], atol=1e-4)
    assert backbone.objectives


def test_the_models_also_through_mlflows_loader(stored):
    folder, rows, recorded = stored
    for name, expected in recorded["models"].items():
        served = _load_pyfunc(str(folder / name)).predict(rows.to_pandas()).to_dict("list")
        expected = {key: pytest.approx(own, abs=1e-4) for key, own in expected.items()}
        assert served == expected
        predictions = load_model(folder / name).predict(rows).tolist()
        assert predictions == expected["prediction"]
    for name, expected in recorded.get("intervals", {}).items():
        intervals = load_model(folder / name).predict_interval(rows)
        np.testing.assert_allclose(intervals, expected, rtol=1e-4, atol=1e-4)
