"""What earlier releases stored still opens, and gives the scores that it gave then."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from tabtransformer import load_backbone, load_model
from tabtransformer.backbone.checkpoint import Checkpoint
from tabtransformer.backbone.ids import MISSING, UNSEEN
from tabtransformer.data.reading import read_table
from tabtransformer.features.encoding import batch_ids, frame_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.registry.serving import _load_pyfunc
from tabtransformer.settings import PretrainSettings
from tabtransformer.storage import formats
from tests.support import customers, new_learner, scan_files, vocabulary_of

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/recorded.json"))

EARLIER_DEFAULTS = {"optimizer": "adamw", "corruption_rate": 0.5}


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
        PretrainSettings(**EARLIER_DEFAULTS | recorded["settings"]),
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


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_marker_among_coded_categories_stays_unseen_for_a_stored_vocabulary(release, tmp_path):
    path = Path(__file__).with_name(release) / "vocabulary.json"
    stored = Vocabulary.from_json(path.read_bytes(), "")
    rows = pl.read_parquet(path.with_name("rows.parquet"))
    rows = rows.with_columns(region=pl.Series(["NA", *["10"] * (len(rows) - 1)]))
    rows.select(stored.columns).write_csv(file := tmp_path / "a.csv")
    (batch,) = read_table(scan_files([str(file)], workdir=str(tmp_path)), stored.columns)
    place = stored.names.index("region")
    assert frame_ids(rows, stored)[0, place] == batch_ids(batch, stored)[0, place] == UNSEEN
    new = vocabulary_of(customers(200).select("region"))
    assert frame_ids(rows, new)[0, 0] == batch_ids(batch, new)[0, 0] == MISSING


@pytest.mark.parametrize("folder", sorted(Path(__file__).with_name("related").iterdir()))
def test_a_model_with_related_tables(folder):
    rows = pl.read_parquet(folder / "rows.parquet")
    related = {name: folder / f"{name}.parquet" for name in ("purchases", "products")}
    chances = load_model(folder / "model").predict_proba(rows, related=related, as_of="2026-03-01")
    np.testing.assert_allclose(chances[:, 1], rows["chance"], atol=1e-4)
