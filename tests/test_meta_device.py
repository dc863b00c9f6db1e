"""Every path that a GPU takes, on torch's `meta` device.

Its tensors have shapes and no values. So a tensor left on the CPU fails here as it would on a GPU,
and so does a step that reads a value back.
"""

import numpy as np
import polars as pl
import pytest
import torch
from torch.overrides import TorchFunctionMode

from tabtransformer import TabTransformerClassifier, TabTransformerRegressor
from tabtransformer.backbone.devices import Hardware
from tabtransformer.backbone.learner import Learner
from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.data.arrays import frame_columns
from tabtransformer.features.encoding import frame_ids
from tabtransformer.scoring.cleaning import Auditor, Filler
from tabtransformer.scoring.scorers import Embeddings, Predictor
from tabtransformer.settings import ModelSettings, PretrainSettings
from tests.backbone.test_sparse import COLUMNS, IDS, LARGE
from tests.support import customers

ROWS = customers(300)
META = torch.device("meta")


class Strict(TorchFunctionMode):
    """Refuses what a GPU refuses, and gives zeros for results that are copied to the CPU."""

    def __init__(self, originals=()):
        """`originals` pairs tensors on the device with what they were on the CPU."""
        super().__init__()
        self.copied_back, self.originals = 0, {id(moved): own for moved, own in originals}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.cpu and args[0].is_meta:
            if id(args[0]) in self.originals:
                return self.originals[id(args[0])]
            self.copied_back += 1
            return torch.zeros_like(args[0], device="cpu")
        flat = [a for each in (*args, *kwargs.values()) for a in _listed(each)]
        devices = {a.device for a in flat if isinstance(a, torch.Tensor) and a.ndim}
        may_mix = function.__name__ in ("to", "copy_", "_has_compatible_shallow_copy_type")
        assert len(devices) < 2 or may_mix, function
        return function(*args, **kwargs)


def _listed(value):
    return value if isinstance(value, list | tuple) else [value]


@pytest.mark.parametrize("columns", [COLUMNS, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("attention", ["full", "grouped"])
@pytest.mark.parametrize("options", [[], ["fused_attention"]])
def test_a_step(columns, attention, options, monkeypatch):
    monkeypatch.setattr(Hardware, "of_all_workers", lambda device: Hardware((6, 0), 16 << 30))
    monkeypatch.setattr(Learner, "autocast", lambda self: torch.autocast("cpu", enabled=False))
    settings = PretrainSettings(steps=3, batch_size=32)
    model = PretrainingModel(columns, ModelSettings(layers=2, attention=attention), settings, 0)
    learner = Learner(model, settings, 0, META, "fp32", options)
    batch = torch.tensor(IDS[:32], device=META)
    with Strict() as strict:
        losses = [learner.step(batch) for _ in range(2)]
    assert [(each.device, each.shape) for each in losses] == [(META, (2,))] * 2
    assert not strict.copied_back


@pytest.fixture(scope="module")
def fitted():
    return TabTransformerClassifier(pretrain_steps=2).fit(
        rows := ROWS.drop("churned"), ROWS["churned"], unlabeled=rows
    )


def assert_runs(scorer_on):
    rows = ROWS[:40].with_columns(pl.when(pl.col("autopay")).then("plan"))
    vocabulary = scorer_on("cpu").source.vocabulary
    ids, cells = frame_ids(rows, vocabulary), frame_columns(rows, vocabulary.columns)
    expected, scorer = scorer_on("cpu").columns(ids, cells), scorer_on("meta")
    assert all(each.is_meta for each in scorer.on_device.network.buffers())
    buffers = (each.network.buffers() for each in (scorer.on_device, scorer.source))
    with Strict(zip(*buffers, strict=True)) as strict:
        found = scorer.columns(ids, cells)
    assert (found.schema, len(found)) == (expected.schema, 40)
    assert strict.copied_back


@pytest.mark.parametrize("head", ["gp", "linear", "mlp"])
def test_predict(fitted, head):
    rows = ROWS[:60].drop("churned")
    model = TabTransformerClassifier(fitted.backbone_, head=head).fit(rows, ROWS["churned"][:60])
    assert_runs(lambda on: Predictor(model.model_, head == "gp", 1, device=on))


def test_predict_of_amounts(fitted):
    amounts = np.exp(np.random.RandomState(0).randn(100)) * ROWS["spend"][:100].to_numpy()
    model = TabTransformerRegressor(fitted.backbone_).fit(
        ROWS[:100].drop("churned"), pl.Series("sum", amounts)
    )
    assert_runs(lambda on: Predictor(model.model_, device=on))


@pytest.mark.parametrize("width", [None, 8])
def test_embed(fitted, width):
    assert_runs(lambda on: Embeddings(fitted.backbone_, width, device=on))


@pytest.mark.parametrize("scorer", [Filler, Auditor])
def test_impute_and_audit(fitted, scorer):
    assert_runs(lambda on: scorer(fitted.backbone_, device=on))
