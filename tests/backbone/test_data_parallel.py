import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import pytest
import safetensors.torch
import torch

from tabtransformer.backbone.devices import Hardware
from tabtransformer.cluster.session import LOOPBACK
from tabtransformer.errors import UserError
from tabtransformer.settings import PretrainSettings
from tests.backbone.test_sparse import IDS, LARGE
from tests.support import ROOT, id_table, new_learner, python, train

WORKER = """
import torch.distributed as dist
from tests.backbone.test_data_parallel import on_unlike_devices, outcome, safetensors, tables
folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/meet", 2), rank=rank, world_size=2)
safetensors.torch.save_file(outcome(), f"{folder}/{rank}")
safetensors.torch.save_file(outcome(["overlap"]), f"{folder}/overlapped-{rank}")
safetensors.torch.save_file(tables(), f"{folder}/tables-{rank}")
safetensors.torch.save_file(on_unlike_devices(rank), f"{folder}/unlike-{rank}")
dist.destroy_process_group()
"""
V100, A10G = Hardware((7, 0), 16 << 30), Hardware((8, 6), 24 << 30)
UNLIKE = {  # two devices, and the type and the number of parts that both must take
    "V100 and A10G": ((V100, A10G), torch.float16, 1),
    "A10G and P100": ((A10G, Hardware((6, 0), 16 << 30)), torch.float32, 1),
    "one with little memory": ((A10G, Hardware((8, 0), 100_000)), torch.bfloat16, 2),
    "two kinds of CPU": ((Hardware(cpu_bf16_pays=True), Hardware()), torch.float32, 1),
}


def outcome(options=()):
    """Train a little, since heads start at zero, then take the gradient of one global batch."""
    ids, columns = id_table(2000, dependent=True)
    settings = PretrainSettings(steps=5, batch_size=51)  # unequal shares
    learner = new_learner(columns, settings, options=options)
    metrics = train(learner, ids, held_out=ids[:600])[5]
    learner.backward(torch.tensor(ids[-51:][learner.share.start : learner.share.stop]))
    gradients = learner.parameters.split(learner.parameters.flat.grad)
    return gradients | {k: torch.tensor(v) for k, v in metrics.items() if k.endswith("loss")}


def tables():
    """Train large tables, and return their first rows: those of the values in the batches."""
    learner = new_learner(LARGE, PretrainSettings(steps=5, batch_size=51), options=["overlap"])
    train(learner, IDS)
    return {name: each.squares[:8] for name, each in learner.large.items()} | {
        f"{name} weights": each.table.data[:8] for name, each in learner.large.items()
    }


def on_unlike_devices(rank):
    """Train on CPUs that each describe themselves as another device."""
    ids, columns = id_table(500, dependent=True)
    settings, found = PretrainSettings(steps=3, batch_size=64), {}
    for name, (devices, _, _) in UNLIKE.items():
        with patch.object(Hardware, "of", return_value=devices[rank]):
            learner = new_learner(columns, settings, precision="auto", options=["overlap"])
        train(learner, ids, held_out=ids[:8])
        found[name] = learner.parameters.flat.detach()
        found[f"{name}, parts"] = torch.zeros(len(learner.parts), dtype=learner.dtype)
    with (
        patch.object(Hardware, "of", return_value=(V100, A10G)[rank]),
        pytest.raises(UserError, match="no bf16"),  # on both, or one would wait for the other
    ):
        new_learner(columns, settings, precision="bf16")
    return found


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Run two workers, and return a function that loads what they saved."""
    folder, environment = tmp_path_factory.mktemp("workers"), {"GLOO_SOCKET_IFNAME": LOOPBACK}
    run = partial(python, WORKER, folder, cwd=ROOT, env=os.environ | environment)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))
    return lambda name: safetensors.torch.load_file(folder / name)


@pytest.mark.parametrize("name", UNLIKE)
def test_workers_on_unlike_devices_take_the_same_steps(saved, name):
    first, second = saved("unlike-0"), saved("unlike-1")
    _, dtype, parts = UNLIKE[name]
    for own in (first, second):
        assert (own[f"{name}, parts"].dtype, len(own[f"{name}, parts"])) == (dtype, parts)
    assert first[name].equal(second[name])


def test_two_workers_compute_the_gradient_of_one(saved):
    first, second = saved("0"), saved("1")
    alone = outcome()
    assert all(value.abs().max() > 1e-5 for value in alone.values())
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    overlapped = saved("overlapped-1")
    torch.testing.assert_close(first, overlapped, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=1e-3, atol=1e-6)


def test_two_workers_move_a_large_table_as_one_does(saved):
    first = saved("tables-0")
    assert len(first) == 4
    torch.testing.assert_close(first, saved("tables-1"), rtol=0, atol=0)
    torch.testing.assert_close(first, tables(), rtol=1e-2, atol=1e-4)
