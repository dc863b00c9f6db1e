import pytest
import torch

from tabtransformer.backbone.adamw import AdamW
from tests.support import ROOT, python


@pytest.mark.parametrize("is_scaled", [False, True])
def test_its_steps_are_torchs_own_and_an_overflow_is_skipped(is_scaled):
    gradients = torch.randn(5, 40, generator=torch.Generator().manual_seed(0))
    if is_scaled:
        gradients[2, 7] = torch.inf
    ours, theirs = (torch.nn.Parameter(torch.linspace(-1, 1, 40)) for _ in range(2))
    own, plain = AdamW(ours, 0.1), torch.optim.AdamW([theirs], 0.01, weight_decay=0.1, fused=True)
    own.rate = 0.01
    for weights, optimizer in ((ours, own), (theirs, plain)):
        scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
        for gradient in gradients:
            weights.grad = scaler.scale(gradient.clone())
            scaler.step(optimizer)
            scaler.update()
    assert torch.equal(ours, theirs)
    assert own.steps == 5 - is_scaled


def test_a_step_imports_no_compiler():
    code = """
from tabtransformer.settings import PretrainSettings
from tests.support import id_table, new_learner, train
ids, columns = id_table(2000, dependent=True)
train(learner := new_learner(columns, PretrainSettings(steps=2, batch_size=32)), ids)
print(learner.steps_done, "torch._dynamo" in sys.modules)
"""
    assert python(code, cwd=ROOT).split() == ["2", "False"]
