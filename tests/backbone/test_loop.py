from random import Random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tabtransformer.backbone.checkpoint import Checkpoint, DamagedError
from tabtransformer.backbone.devices import Hardware
from tabtransformer.backbone.learner import learning_rate
from tabtransformer.backbone.loop import pretrain
from tabtransformer.errors import NonFiniteLossError, UserError
from tabtransformer.pipeline.pretrain.checkpoints import CheckpointManager
from tabtransformer.settings import ModelSettings, PretrainSettings
from tests.support import id_table, new_learner, python, train

IDS, COLUMNS = id_table(2000, dependent=True)
SETTINGS = PretrainSettings(steps=12, batch_size=32, log_every=5, checkpoint_every=4)


def train_with_checkpoints(learner, folder):
    def save(metrics):
        folder.save(Checkpoint.of(learner, folder.inputs, {learner.steps_done: metrics}))

    return train(learner, IDS, on_checkpoint=save)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resume_passes_over_a_torn_checkpoint_and_ends_on_the_same_bits(tmp_path, precision):
    folder = CheckpointManager(str(tmp_path), "inputs")
    logged = train_with_checkpoints(new_learner(COLUMNS, SETTINGS, precision=precision), folder)
    assert list(logged) == [4, 5, 8, 10, 12]
    uninterrupted = folder.latest()
    _, last = sorted(tmp_path.iterdir())
    last.write_bytes(last.read_bytes()[:-10])

    resumed = new_learner(COLUMNS, SETTINGS, precision=precision)
    folder.latest().restore(resumed)
    assert list(train_with_checkpoints(resumed, folder)) == [10, 12]
    torch.testing.assert_close(folder.latest().tensors, uninterrupted.tensors, rtol=0, atol=0)
    assert folder.latest().scaler == uninterrupted.scaler
    assert CheckpointManager(str(tmp_path), "other inputs").latest() is None


def test_any_damaged_byte_is_noticed():
    learner = new_learner(COLUMNS, SETTINGS)
    train(learner, IDS)
    whole = Checkpoint.of(learner, "inputs", {12: {}}).to_bytes()
    for place in Random(0).sample(range(len(whole)), 200):
        with pytest.raises(DamagedError):
            Checkpoint.from_bytes(
                whole[:place] + bytes([whole[place] ^ 64]) + whole[place + 1 :], ""
            )


def test_a_wish_to_stop_ends_training_with_a_checkpoint():
    learner, saved = new_learner(COLUMNS, SETTINGS), []
    batches = [IDS[:384].reshape(12, 32, -1)]
    pretrain(learner, batches, IDS[:9], print, saved.append, wants_to_stop=lambda: True)
    assert (learner.steps_done, len(saved)) == (1, 1)


def test_a_non_finite_loss_stops_training_before_a_checkpoint(tmp_path):
    learner = new_learner(
        COLUMNS, PretrainSettings(steps=50, learning_rate=1e30, checkpoint_every=5)
    )
    with pytest.raises(NonFiniteLossError, match="between steps 1 and 5"):
        train_with_checkpoints(learner, CheckpointManager(str(tmp_path), "inputs"))
    assert not list(tmp_path.iterdir())


def test_a_failure_to_read_reaches_the_loop():
    def chunks():
        yield IDS[:32].reshape(1, 32, -1)
        raise UserError("a shard is gone")

    with pytest.raises(UserError, match="a shard is gone"):
        pretrain(new_learner(COLUMNS, SETTINGS), chunks(), IDS[:9], print, print)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls.append((function.overloadpacket.__name__, getattr(result, "shape", None)))
        return result


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_has_static_shapes_and_reads_nothing_back(precision):
    learner = new_learner(COLUMNS, SETTINGS, precision=precision)
    steps = []
    for batch in torch.tensor(IDS[:96]).split(32):
        with Recorder() as recorder:
            learner.step(batch)
        steps.append(recorder.calls)
    assert steps[1] == steps[2]
    names = [name for name, _ in steps[2]]
    assert not {"_local_scalar_dense", "nonzero", "masked_select", "equal"} & set(names)
    assert (names.count("embedding"), names.count("_fused_adamw_")) == (2, 1)  # two encoders


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(None, "float32"), ((6, 1), "float32"), ((7, 0), "float16"), ((8, 0), "bfloat16")],
)
def test_precision_follows_the_device(capability, dtype):
    assert Hardware(capability).dtype("auto", ModelSettings()) == getattr(torch, dtype)


def test_bf16_is_refused_on_a_v100():
    with pytest.raises(UserError, match="no bf16"):
        Hardware((7, 0)).dtype("bf16", ModelSettings())


def test_one_cycle_rises_to_the_rate_and_falls_toward_zero():
    settings = PretrainSettings(steps=100, learning_rate=1)
    rates = [learning_rate(settings, step) for step in (0, 9, 55, 99)]
    assert rates == pytest.approx([0.1, 1, 0.5, 0], abs=1e-3)
    assert learning_rate(PretrainSettings(steps=1, learning_rate=1), 0) == 1


def test_fetching_starts_no_second_set_of_threads():
    """They would outnumber the cores, and OpenMP would then put the step's own to sleep."""
    script = """
import numpy as np, psutil, torch
from tabtransformer.backbone.loop import prefetch
torch.set_num_threads(4)
torch.ones(1 << 20).sum()
before = psutil.Process().num_threads()
batches = prefetch([np.ones((64, 256, 20), np.int32)] * 9, torch.device("cpu"))
next(batches)
print(psutil.Process().num_threads() - before)
"""
    assert python(script).strip() == "1"
