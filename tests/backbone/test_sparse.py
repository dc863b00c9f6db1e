"""Large embedding tables, which a step updates only where its batch has touched them."""

import pytest
import torch

from tabtransformer.backbone import learner as learner_module
from tabtransformer.backbone import sparse
from tabtransformer.backbone.checkpoint import Checkpoint
from tabtransformer.settings import PretrainSettings
from tests.support import categorical_spec, id_table, new_learner, train

IDS, COLUMNS = id_table(2000, dependent=True)
LARGE = [categorical_spec((0, 0, *[300] * 6, *[1] * 20_000)), *COLUMNS[1:]]
SETTINGS = PretrainSettings(steps=12, batch_size=70, checkpoint_every=5)


def dense_learner(settings, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sparse, "LEAST_TABLE_ROWS", 10**9)
        return new_learner(LARGE, settings)


def test_the_cells_gradients_sum_to_the_tables(monkeypatch):
    train(dense := dense_learner(SETTINGS, monkeypatch), IDS)
    monkeypatch.setattr(learner_module, "MICRO_BATCH_BYTES", 300_000)
    ours, batch = new_learner(LARGE, SETTINGS), torch.tensor(IDS[:70])
    Checkpoint.of(dense, "", {}).restore(ours)  # as one of release 0.2 is
    assert (len(ours.parts), len(ours.large), len(dense.large)) == (2, 2, 0)
    expected, found = dense.parameters.split(dense.own_gradient(batch)[1]), ours.own_gradient(batch)
    for name, rows, by_cell in zip(ours.large, found[2::2], found[3::2], strict=True):
        summed = torch.zeros_like(expected[name]).index_add_(0, rows, by_cell)
        assert summed.abs().max() > 1e-5
        torch.testing.assert_close(summed, expected[name], atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_it_learns_as_well_as_adamw(monkeypatch, precision):
    settings = PretrainSettings(steps=60, batch_size=70)
    ours = train(new_learner(LARGE, settings, precision=precision), IDS)[60]
    theirs = train(dense_learner(settings, monkeypatch), IDS)[60]
    for name in ("mlm", "rtd"):
        loss = ours[f"{name}_held_out_loss"]
        assert loss == pytest.approx(theirs[f"{name}_held_out_loss"], rel=0.1)
        assert loss < 0.9 * ours[f"{name}_frequency_loss"]


def test_rows_that_no_batch_has_only_decay():
    steps = sparse.SWEEP_STEPS
    settings = PretrainSettings("mlm", steps=steps, batch_size=8, schedule="constant")
    (large,) = (learner := new_learner(LARGE, settings)).large.values()
    before = large.table.detach().clone()
    train(learner, IDS)
    ratios = (large.table / before).detach()
    whole_sweep = (1 - settings.learning_rate * settings.weight_decay) ** steps
    assert (ratios[100:20_000].std(dim=1) < 1e-6).all()
    assert ratios[19_950, 0] == pytest.approx(whole_sweep, rel=1e-4)
    assert (ratios[2:8].std(dim=1) > 1e-3).all()


def test_a_resume_ends_on_the_same_bits():
    whole, saved = new_learner(LARGE, SETTINGS), []
    train(whole, IDS, on_checkpoint=lambda _: saved.append(Checkpoint.of(whole, "", {})))
    resumed = new_learner(LARGE, SETTINGS)
    Checkpoint.from_bytes(saved[0].to_bytes(), "").restore(resumed)
    train(resumed, IDS)
    found = Checkpoint.of(resumed, "", {}).tensors
    torch.testing.assert_close(found, saved[-1].tensors, rtol=0, atol=0)
