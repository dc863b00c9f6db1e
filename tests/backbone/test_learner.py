"""Every way to take a step gives the plain way's gradient."""

import threading

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tabtransformer.backbone import kernel
from tabtransformer.backbone import learner as learner_module
from tabtransformer.backbone.objectives import MOST_CLASSES, Noise, Share, classes
from tabtransformer.backbone.runtime import reproducible_sums
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.settings import ModelSettings, PretrainSettings
from tests.backbone.test_loop import Recorder
from tests.support import ROOT, categorical_spec, id_table, new_learner, train

IDS, COLUMNS = id_table(2000, dependent=True)
SETTINGS = PretrainSettings(steps=5, batch_size=70)
BATCH = torch.tensor(IDS[-70:])


@pytest.fixture
def _plain_layers(monkeypatch):
    monkeypatch.setattr(kernel, "suits", lambda *_: False)


def trained(settings=SETTINGS, **how):
    """Heads start at zero, and would hide the encoders' gradients."""
    learner = new_learner(COLUMNS, settings, **how)
    train(learner, IDS)
    return learner


@pytest.mark.parametrize(("memory", "parts"), [(1, 5), (300_000, 2)])
def test_micro_batches_sum_to_the_whole(monkeypatch, memory, parts):
    whole = trained()
    monkeypatch.setattr(learner_module, "MICRO_BATCH_BYTES", memory)
    cut = new_learner(COLUMNS, SETTINGS)
    cut.model.load_state_dict(whole.model.state_dict())
    cut.steps_done = whole.steps_done
    assert (len(whole.parts), len(cut.parts)) == (1, parts)
    torch.testing.assert_close(
        cut.own_gradient(BATCH), whole.own_gradient(BATCH), atol=1e-5, rtol=1e-3
    )


@pytest.mark.usefixtures("_plain_layers")
@pytest.mark.parametrize("heads", [2, 4])  # of size 8, and padded to it
def test_fused_attention_is_the_plain_one(heads):
    model = ModelSettings(width=16, layers=2, heads=heads)
    plain, fused = trained(model=model), trained(model=model, options=["fused_attention"])
    fused.model.load_state_dict(plain.model.state_dict())
    with Recorder() as recorder:
        found = fused.own_gradient(BATCH)
    assert any("scaled_dot_product" in name for name, _ in recorder.calls)
    torch.testing.assert_close(found, plain.own_gradient(BATCH), atol=1e-5, rtol=1e-3)


@pytest.mark.usefixtures("_plain_layers")
@pytest.mark.parametrize("corruption", ["dynamic", "static"])
def test_a_recorded_step_replays_for_later_steps(corruption):
    """A trace, like a CUDA graph, freezes every Python value and keeps every tensor."""
    learner = trained(PretrainSettings(steps=5, batch_size=70, corruption=corruption))
    learner.steps_done = 1
    recorded = make_fx(lambda ids, keys: learner.own_gradient(ids, keys))(
        BATCH, Noise(0, 1).all_keys()
    )
    learner.step(BATCH)
    other = torch.tensor(IDS[:70])
    torch.testing.assert_close(recorded(other, Noise(0, 2).all_keys()), learner.own_gradient(other))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_objectives_side_by_side_give_the_weights_of_one_thread(precision):
    found, before = [], torch.get_num_threads()
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        with reproducible_sums():
            found.append(trained(precision=precision).parameters.flat)
        torch.set_num_threads(before)
    assert found[0].equal(found[1])
    assert found[0].equal(found[2])
    assert any(each.name.startswith("objective") for each in threading.enumerate())


@pytest.mark.usefixtures("_plain_layers")  # the compiled ones keep all activations in one tensor
def test_a_column_of_100_000_values_adds_no_large_logits():
    large = categorical_spec((0, 0, *[5] * 100_000))
    assert classes(large, 0)[:MOST_CLASSES].tolist() == list(range(MOST_CLASSES))
    assert np.ptp(np.bincount(classes(large, 0))[MOST_CLASSES // 2 :]) <= 1
    learner = new_learner([large, *COLUMNS[1:]], PretrainSettings("mlm", batch_size=2000))
    ids = torch.tensor(IDS)
    ids[:, 0] = torch.arange(2000) * 50
    with Recorder() as recorder:
        assert learner.step(ids).isfinite().all()
    largest = max(shape.numel() for _, shape in recorder.calls if shape)
    (table,) = (each.table for each in learner.large.values())
    assert largest == table.numel() < 100_000 * 17


@pytest.mark.parametrize("attention", ["full", "grouped"])
def test_the_v100_pipeline_fits_16_gb_at_400_columns(monkeypatch, attention):
    """Counts what autograd keeps of a few rows, in the plain layers and the V100's precision."""
    pipeline = load_pipeline(ROOT / "pipelines/single-v100.yaml", [f"model.attention={attention}"])
    monkeypatch.setattr(kernel, "suits", lambda *_: False)
    columns, rows, kept = [categorical_spec([0, 0, *[5] * 30])] * 400, 4, {}
    learner = new_learner(columns, pipeline.pretrain, pipeline.model, "fp16")

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        learner._losses(torch.full((rows, 400), 2), Share(0, rows, rows), Noise(0, 0))
    parts = learner_module.micro_batches(learner.share, learner.model.encoders, 16 << 30)
    largest = max(part.stop - part.start for part in parts)
    assert 2 << 30 < largest * sum(kept.values()) / rows < 9 << 30
    assert sum(part.stop - part.start for part in parts) == pipeline.pretrain.batch_size
