"""The encoder's layers as compiled code, for a CPU: in fp32, or in bf16 under autocast.

Where there is no library, or the shape does not suit it, the plain layers run, with the same
results to rounding.
"""

import ctypes
import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from tabtransformer.model.kernel import libraries, threads
from tabtransformer.settings import ModelSettings

WIDTH_MULTIPLE = 16
FIXED_PARTS = 12


def library_for(settings: ModelSettings, dtype: torch.dtype) -> ctypes.CDLL | None:
    """Return the library that runs such layers on a CPU, if one does."""
    whole_pairs = dtype == torch.float32 or settings.width // settings.heads % 2 == 0
    fits = settings.width % WIDTH_MULTIPLE == 0 and whole_pairs
    return libraries.library(dtype) if fits else None


def _dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


def suits(settings: ModelSettings, x: Tensor) -> bool:
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and library_for(settings, _dtype()) is not None
    )


def run_layers(layers: nn.Sequential, settings: ModelSettings, x: Tensor) -> Tensor:
    """Return `layers(x)`, for (rows, tokens, width) that `suits` accepts."""
    parameters = list(layers.parameters())
    shape = (*x.shape[1:], settings.heads, len(layers), settings.norm == "pre")
    keep = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *parameters))
    library = library_for(settings, _dtype())
    assert library is not None
    return _Layers.apply(_Plan(library, shape, len(x)), keep, x.contiguous(), *parameters)


# Fresh memory of this size costs a page fault every 4 kB, so a step reuses the last one's.
_spare_memory: list[Tensor] = []


def release_memory() -> None:
    _spare_memory.clear()


def _borrow(floats: int) -> Tensor:
    try:
        spare = _spare_memory.pop()
    except IndexError:
        return torch.empty(floats)
    return spare if len(spare) >= floats else torch.empty(floats)


class _Plan:
    """One batch's rows, split among the threads at multiples of the lanes."""

    def __init__(self, library: ctypes.CDLL, shape: tuple[int, ...], rows: int) -> None:
        self.library = library
        self.shape = (ctypes.c_ssize_t * len(shape))(*shape)
        self.layers = shape[3]
        self.lanes = self.library.lanes()
        self.kept_floats = self.library.kept_vectors(self.shape) * self.lanes
        self.scratch_floats = self.library.scratch_vectors(self.shape) * self.lanes
        self.blocks = math.ceil(rows / self.lanes)
        # Gradients are summed part by part, so a fixed number gives the same on any threads.
        parts = FIXED_PARTS if threads.is_fixed.get() else threads.count()
        count = max(1, min(parts, self.blocks))
        edges = [min(rows, i * self.blocks // count * self.lanes) for i in range(count + 1)]
        self.parts = list(pairwise(edges))

    def kept_from(self, kept: Tensor, row: int) -> Tensor:
        return kept[row // self.lanes * self.layers * self.kept_floats :]

    def run(self, function: Callable[..., None], arguments: list[list[int | Tensor]]) -> None:
        """Call a library function once per part, side by side, each with its own scratch."""
        arguments = [[*own, torch.empty(self.scratch_floats)] for own in arguments]
        calls = []
        for own in arguments:
            numbers = (a.data_ptr() if isinstance(a, Tensor) else a for a in own)
            calls.append(partial(function, self.shape, *map(ctypes.c_ssize_t, numbers)))
        threads.run_all(calls)


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, keep: bool, x: Tensor, *each: Tensor) -> Tensor:
        y, parameters = torch.empty_like(x), _flatten_dense_tensors(each)
        if keep:
            ctx.parameters, ctx.each = parameters, each
            ctx.plan, ctx.kept = plan, _borrow(plan.blocks * plan.layers * plan.kept_floats)
        arguments: list[list[int | Tensor]] = []
        for start, stop in plan.parts:
            kept = plan.kept_from(ctx.kept, start) if keep else torch.empty(plan.kept_floats)
            arguments.append([stop - start, keep, parameters, x[start:], y[start:], kept])
        plan.run(plan.library.forward, arguments)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        parameters, plan, kept = ctx.parameters, ctx.plan, ctx.kept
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
        return None, None, d_x, *_unflatten_dense_tensors(gradients.sum(dim=0), ctx.each)
