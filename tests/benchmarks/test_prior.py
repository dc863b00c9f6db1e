import numpy as np
import safetensors.torch
import torch

from benchmarks.prior import __main__ as training
from benchmarks.prior.loss import losses
from benchmarks.prior.tasks import Source, draw_tasks
from tabtransformer.features.encoding import frame_ids
from tabtransformer.heads.gp.prior import PriorNetwork, trained_network
from tests.support import customers


def source_of(backbone):
    rows = customers(1500, seed=9)
    labels = (rows["churned"].rank("dense") - 1).to_numpy()
    return Source(backbone, backbone.untrained(0), frame_ids(rows, backbone.vocabulary), labels)


def test_the_shipped_network_beats_its_starting_prior_on_a_table_that_it_never_saw(backbone):
    source, random = source_of(backbone), np.random.default_rng(0)
    tasks = [draw_tasks(source, 60, 8, signs, random) for signs in (True, True, True, False)]
    with torch.no_grad():
        trained, start = (
            torch.cat([losses(network, each) for each in tasks]).mean()
            for network in (trained_network(), PriorNetwork())
        )
    assert trained < start - 0.02


def test_training_writes_weights_that_have_moved(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "TABLES", {"customers": (1.0, 0)})
    monkeypatch.setattr(training, "EVENTS", {})
    monkeypatch.setattr(training, "HINTED", 1.0)
    monkeypatch.setattr(training, "CHOSEN", 0.5)
    monkeypatch.setattr(training, "SIZES", [(30, 40, 2, 1.0)])
    training.train(PriorNetwork(), [source_of(backbone)], 3, 0, tmp_path / "weights")
    weights = safetensors.torch.load_file(tmp_path / "weights")
    assert weights["term_outputs"].abs().min() > 0
    assert weights["hint_outputs"].abs().min() > 0
    assert all(tensor.isfinite().all() for tensor in weights.values())
