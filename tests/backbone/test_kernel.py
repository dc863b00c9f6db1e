"""The compiled layers against the plain ones, in every library that this processor can run."""

import shutil
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tabtransformer.backbone import kernel, runtime
from tabtransformer.backbone.encoder import Layer
from tabtransformer.backbone.muon import orthogonalised
from tabtransformer.settings import ModelSettings
from tests.support import python


@pytest.fixture(params=kernel.runnable(torch.float32))
def _each_library(request, monkeypatch):
    library, threads = kernel.runnable(torch.float32)[request.param], torch.get_num_threads()
    monkeypatch.setattr(kernel, "library", lambda dtype: library)
    yield
    torch.set_num_threads(threads)


def random_layers(settings, last_norm=False):
    torch.manual_seed(0)
    layers = nn.Sequential(
        *(Layer(settings, torch.default_generator) for _ in range(settings.layers)),
        *([nn.LayerNorm(settings.width)] if last_norm else []),
    )
    for parameter in layers.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    return layers


def test_it_was_built_and_serves_only_what_it_can():
    x = torch.zeros(1, 1, 32)
    assert kernel.suits(ModelSettings(), x)
    assert not kernel.suits(ModelSettings(width=24), torch.zeros(1, 1, 24))
    assert not kernel.suits(ModelSettings(), x.double())
    with torch.autocast("cpu", torch.float16):
        assert not kernel.suits(ModelSettings(), x)
    with torch.autocast("cpu", torch.bfloat16):
        assert kernel.suits(ModelSettings(), x) == torch.cpu._is_avx2_supported()
        assert not kernel.suits(ModelSettings(heads=32), x)


@pytest.mark.parametrize("same_code", [True, False])
def test_code_from_another_kind_of_machine_uses_the_installed_library(tmp_path, same_code):
    package = Path(kernel.__file__).parents[2]
    shipped = shutil.copytree(package, tmp_path / package.name) / "backbone/kernel"
    for path in shipped.glob("*.so"):
        path.write_bytes(b"for another machine")
    if not same_code:
        (shipped / "lanes.h").write_text("")
    code = """
sys.path[:0] = sys.argv[1:]
from tabtransformer.backbone.kernel import library, torch
print(library(torch.float32))"""
    assert (str(package) in python(code, tmp_path, package.parent)) == same_code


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
    tokens=st.integers(1, 19),
    threads=st.integers(1, 3),
    last_norm=st.booleans(),
)
def test_outputs_and_gradients_are_the_plain_layers(settings, rows, tokens, threads, last_norm):
    torch.set_num_threads(threads)
    layers = random_layers(settings, last_norm)
    x = torch.randn(rows, tokens, settings.width, requires_grad=True)
    direction, sums = torch.randn_like(x), []
    for layer in layers[: settings.layers]:
        layer.feed_forward[0].register_forward_hook(lambda *call: sums.append(call[-1].detach()))
    plain = layers(x)
    # At ReLU's kink, rounding decides the gradient.
    direction[(torch.cat(sums, dim=2).abs() < 1e-5).any(dim=(1, 2))] = 0

    def with_gradients(y):
        return [y, *torch.autograd.grad((y * direction).sum(), [x, *layers.parameters()])]

    ours = with_gradients(kernel.run_layers([*layers.parameters()], settings, x))
    for found, expected in zip(ours, with_gradients(plain), strict=True):
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)
    with torch.no_grad():
        assert kernel.run_layers([*layers.parameters()], settings, x).equal(ours[0])


@pytest.mark.usefixtures("_each_library")
@torch.no_grad()
def test_huge_scores_are_exact_and_a_nan_stays_in_its_row():
    settings = ModelSettings(layers=1)
    layers, x = random_layers(settings), torch.randn(20, 5, 32)
    layers[0].attention.project.weight[:64] *= 10
    clean = kernel.run_layers([*layers.parameters()], settings, x)
    torch.testing.assert_close(clean, layers(x), atol=1e-3, rtol=1e-3)
    x[3, 0, 0] = torch.nan
    spoilt = kernel.run_layers([*layers.parameters()], settings, x)
    assert spoilt[3].isnan().all()
    assert spoilt[4:].equal(clean[4:])


@pytest.mark.parametrize("name", kernel.runnable(torch.bfloat16))
@given(
    settings=st.builds(
        ModelSettings,
        width=st.sampled_from([16, 32, 48]),
        layers=st.integers(1, 2),
        heads=st.sampled_from([1, 4, 8]),
        norm=st.sampled_from(["pre", "post"]),
    ),
    rows=st.integers(10, 40),
    tokens=st.integers(1, 35),
)
def test_bf16_is_as_near_to_fp32_as_torchs_own_is(name, settings, rows, tokens):
    layers = random_layers(settings, last_norm=settings.norm == "pre")
    x = torch.randn(rows, tokens, settings.width, requires_grad=True)
    direction = torch.randn_like(x)

    def with_gradients(run, bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            y = run(x)
        return [y, *torch.autograd.grad((y * direction).sum(), [x, *layers.parameters()])]

    with mock.patch.object(kernel, "library", lambda dtype: kernel.runnable(dtype)[name]):
        ours = with_gradients(
            lambda x: kernel.run_layers([*layers.parameters()], settings, x), bf16=True
        )
    exact, theirs = with_gradients(layers, bf16=False), with_gradients(layers, bf16=True)
    assert 0 < (ours[0] - exact[0]).norm() < 1.5 * (theirs[0] - exact[0]).norm()
    # A ReLU that rounding flips moves a gradient by a few percent, in either version.
    for found, plain, expected in zip(ours, theirs, exact, strict=True):
        assert (found - expected).norm() < (plain - expected).norm() + 0.08 * expected.norm()


@pytest.mark.usefixtures("_each_library")
@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("tokens", [3, 16, 41])
@torch.no_grad()
def test_a_row_gets_the_same_bits_alone_padded_and_among_others(tokens, norm):
    settings = ModelSettings(layers=2, norm=norm)
    weights = [*random_layers(settings, last_norm=norm == "pre").parameters()]
    x = torch.randn(35, tokens, 32)
    among_others = kernel.run_layers(weights, settings, x[:32])
    for rows in ([7], [7] * 16, [3, 9, 9, 9], [*range(17), 16, 16]):
        assert kernel.run_layers(weights, settings, x[rows]).equal(among_others[rows])


@pytest.mark.usefixtures("_each_library")
@pytest.mark.parametrize("size", [16, 32, 48])
def test_muons_iteration_is_the_plain_one(size):
    matrices = torch.randn(5, size, size, generator=torch.Generator().manual_seed(0))
    assert kernel.can_orthogonalise(matrices)
    expected = orthogonalised(matrices.double()).float()
    torch.testing.assert_close(orthogonalised(matrices), expected, atol=1e-4, rtol=0)


@pytest.fixture
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_two_threads")
def test_ctrl_c_on_torchs_threads_is_not_lost():
    both = threading.Barrier(2, timeout=30)

    def call():
        both.wait()
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kernel.run_all([call, call], None)


@pytest.mark.usefixtures("_two_threads")
def test_memory_outlives_a_caller_that_is_interrupted_while_it_waits():
    both, caught, held = threading.Barrier(2, timeout=30), threading.Event(), [torch.zeros(1)]
    memory = weakref.ref(held[0])

    def call():
        both.wait()
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            caught.wait(30)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with runtime.lending_threads(), suppress(KeyboardInterrupt):
        kernel.run_all([call, call], held.pop())
    signal.signal(signal.SIGINT, before)
    is_alive = memory() is not None
    caught.set()
    assert is_alive


@pytest.mark.usefixtures("_two_threads")
def test_a_thread_that_outlives_the_pools_does_all_the_work(monkeypatch):
    (closed := ThreadPoolExecutor(1)).shutdown()  # as all are once the main thread has ended
    monkeypatch.setattr(kernel, "_helpers", lambda process: closed)
    monkeypatch.setattr(runtime, "_second_thread", lambda process: closed)
    done = []
    with runtime.lending_threads():
        kernel.run_all([lambda: done.append(1)] * 3, None)
        assert (runtime.side_by_side([lambda: 1, lambda: 2]), done) == ([1, 2], [1, 1, 1])
