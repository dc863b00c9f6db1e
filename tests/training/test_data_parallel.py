from concurrent.futures import ThreadPoolExecutor

import safetensors.torch
import torch

from tabtransformer.cluster.embedded import LOOPBACK
from tabtransformer.settings import PretrainSettings
from tests.support import ROOT, id_table, new_learner, python, train

WORKER = """
import torch.distributed as dist
from tests.training.test_data_parallel import outcome, safetensors
folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/meet", 2), rank=rank, world_size=2)
safetensors.torch.save_file(outcome(), f"{folder}/{rank}")
safetensors.torch.save_file(outcome(["overlap"]), f"{folder}/overlapped-{rank}")
dist.destroy_process_group()
"""


def outcome(options=()):
    """Train a little, since heads start at zero, then take the gradient of one global batch."""
    ids, columns = id_table(2000, dependent=True)
    settings = PretrainSettings(steps=5, batch_size=51)  # unequal shares
    learner = new_learner(columns, settings, options=options)
    metrics = train(learner, ids, held_out=ids[:600])[5]
    learner.backward(torch.tensor(ids[-51:][learner.share.start : learner.share.stop]))
    gradients = learner.parameters.split(learner.parameters.flat.grad)
    return gradients | {k: torch.tensor(v) for k, v in metrics.items() if k.endswith("loss")}


def test_two_workers_compute_the_gradient_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: python(WORKER, tmp_path, rank, cwd=ROOT), range(2)))
    first, second = (safetensors.torch.load_file(tmp_path / str(rank)) for rank in range(2))
    alone = outcome()
    assert all(value.abs().max() > 1e-5 for value in alone.values())
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    overlapped = safetensors.torch.load_file(tmp_path / "overlapped-1")
    torch.testing.assert_close(first, overlapped, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=1e-3, atol=1e-6)
