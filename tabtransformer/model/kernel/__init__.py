"""The encoder's layers as compiled code, for fp32 on a CPU.

Installing builds one library per instruction set (see setup.py). Where there is none, or the shape
does not suit it, the plain layers run, with the same results to rounding.
"""

import ctypes
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tabtransformer.settings import ModelSettings

WIDTH_MULTIPLE = 16


def runnable_libraries() -> list[Path]:
    """Return the libraries that were built and that this processor can run, the quickest first."""
    names = ["avx512", "avx2", "portable"]
    best = torch.backends.cpu.get_cpu_capability().lower()
    names = names[names.index(best if best in names else "portable") :]
    return [path for name in names if (path := Path(__file__).with_name(f"{name}.so")).is_file()]


def load(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    for function in (loaded.lanes, loaded.kept_vectors, loaded.scratch_vectors):
        function.restype = ctypes.c_ssize_t
    return loaded


@cache
def library() -> ctypes.CDLL | None:
    try:
        return next(map(load, runnable_libraries()), None)
    except OSError:  # a logged model carries the libraries of the machine that logged it
        return None


def suits(x: Tensor) -> bool:
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and x.shape[-1] % WIDTH_MULTIPLE == 0
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and library() is not None
    )


def run_layers(layers: nn.Sequential, settings: ModelSettings, x: Tensor) -> Tensor:
    """Return `layers(x)`, for (rows, tokens, width) that `suits` accepts."""
    parameters = torch.cat([parameter.flatten() for parameter in layers.parameters()])
    shape = (*x.shape[1:], settings.heads, len(layers), settings.norm == "pre")
    keep = torch.is_grad_enabled() and (x.requires_grad or parameters.requires_grad)
    return _Layers.apply(x.contiguous(), parameters, _Plan(shape, len(x)), keep)


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """One pool per process id, because threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="layers")


# Fresh memory of this size costs a page fault every 4 kB, so a step reuses the last one's.
_spare_memory: list[Tensor] = []


def _borrow(floats: int) -> Tensor:
    try:
        spare = _spare_memory.pop()
    except IndexError:
        return torch.empty(floats)
    return spare if len(spare) >= floats else torch.empty(floats)


class _Plan:
    """One batch's rows, split among torch's number of threads at multiples of the lanes."""

    def __init__(self, shape: tuple[int, ...], rows: int) -> None:
        loaded = library()
        assert loaded is not None
        self.library = loaded
        self.shape = (ctypes.c_ssize_t * len(shape))(*shape)
        self.layers = shape[3]
        self.lanes = self.library.lanes()
        self.kept_floats = self.library.kept_vectors(self.shape) * self.lanes
        self.scratch_floats = self.library.scratch_vectors(self.shape) * self.lanes
        self.blocks = math.ceil(rows / self.lanes)
        threads = max(1, min(torch.get_num_threads(), self.blocks))
        edges = [min(rows, i * self.blocks // threads * self.lanes) for i in range(threads + 1)]
        self.parts = list(pairwise(edges))

    def kept_from(self, kept: Tensor, row: int) -> Tensor:
        return kept[row // self.lanes * self.layers * self.kept_floats :]

    def run(self, function: Callable[..., None], arguments: list[list[int | Tensor]]) -> None:
        """Call a library function once per part, side by side, each with its own scratch."""

        def call(own: list[int | Tensor]) -> None:
            own = [*own, torch.empty(self.scratch_floats)]
            numbers = (a.data_ptr() if isinstance(a, Tensor) else a for a in own)
            function(self.shape, *map(ctypes.c_ssize_t, numbers))

        others = [_helpers(os.getpid()).submit(call, own) for own in arguments[1:]]
        call(arguments[0])
        for other in others:
            other.result()


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parameters: Tensor, plan: _Plan, keep: bool) -> Tensor:
        y = torch.empty_like(x)
        if keep:
            ctx.save_for_backward(parameters)
            ctx.plan, ctx.kept = plan, _borrow(plan.blocks * plan.layers * plan.kept_floats)
        arguments: list[list[int | Tensor]] = []
        for start, stop in plan.parts:
            kept = plan.kept_from(ctx.kept, start) if keep else torch.empty(plan.kept_floats)
            arguments.append([stop - start, keep, parameters, x[start:], y[start:], kept])
        plan.run(plan.library.forward, arguments)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (parameters,), plan, kept = ctx.saved_tensors, ctx.plan, ctx.kept
        assert kept is not None, "the compiled layers go back only once"
        d_y = d_y.contiguous()
        d_x, gradients = torch.empty_like(d_y), torch.zeros(len(plan.parts), len(parameters))
        arguments = [
            [stop - start, parameters, own, d_y[start:], d_x[start:], plan.kept_from(kept, start)]
            for (start, stop), own in zip(plan.parts, gradients, strict=True)
        ]
        plan.run(plan.library.backward, arguments)
        ctx.kept = None
        _spare_memory.append(kept)
        return d_x, gradients.sum(dim=0), None, None
