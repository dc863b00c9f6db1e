"""The compiled layers against the plain ones, in every library that this processor can run."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tabtransformer.model import kernel
from tabtransformer.model.encoder import Layer
from tabtransformer.settings import ModelSettings


@pytest.fixture(params=kernel.runnable_libraries(), ids=lambda path: path.stem)
def _each_library(request, monkeypatch):
    library, threads = kernel.load(request.param), torch.get_num_threads()
    monkeypatch.setattr(kernel, "library", lambda: library)
    yield
    torch.set_num_threads(threads)


def random_layers(settings):
    torch.manual_seed(0)
    layers = nn.Sequential(*(Layer(settings) for _ in range(settings.layers)))
    for parameter in layers.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    return layers


def test_it_was_built_and_serves_only_what_it_can():
    assert kernel.suits(torch.zeros(1, 1, 32))
    assert not kernel.suits(torch.zeros(1, 1, 24))
    assert not kernel.suits(torch.zeros(1, 1, 32).double())
    with torch.autocast("cpu"):
        assert not kernel.suits(torch.zeros(1, 1, 32))


@pytest.mark.usefixtures("_each_library")
@given(
    settings=st.builds(
        ModelSettings,
        width=st.sampled_from([16, 32, 48]),
        layers=st.integers(1, 3),
        heads=st.sampled_from([1, 2, 4, 8]),
        norm=st.sampled_from(["pre", "post"]),
    ),
    rows=st.integers(0, 40),
    tokens=st.integers(1, 9),
    threads=st.integers(1, 3),
)
def test_outputs_and_gradients_are_the_plain_layers(settings, rows, tokens, threads):
    torch.set_num_threads(threads)
    layers = random_layers(settings)
    x = torch.randn(rows, tokens, settings.width, requires_grad=True)
    direction = torch.randn_like(x)

    def with_gradients(y):
        return [y, *torch.autograd.grad((y * direction).sum(), [x, *layers.parameters()])]

    ours = with_gradients(kernel.run_layers(layers, settings, x))
    for found, expected in zip(ours, with_gradients(layers(x)), strict=True):
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)
    with torch.no_grad():
        assert kernel.run_layers(layers, settings, x).equal(ours[0])


@pytest.mark.usefixtures("_each_library")
@torch.no_grad()
def test_huge_scores_are_exact_and_a_nan_stays_in_its_row():
    settings = ModelSettings(layers=1)
    layers, x = random_layers(settings), torch.randn(20, 5, 32)
    layers[0].attention.project.weight[:64] *= 10
    clean = kernel.run_layers(layers, settings, x)
    torch.testing.assert_close(clean, layers(x), atol=1e-3, rtol=1e-3)
    x[3, 0, 0] = torch.nan
    spoilt = kernel.run_layers(layers, settings, x)
    assert spoilt[3].isnan().all()
    assert spoilt[4:].equal(clean[4:])
