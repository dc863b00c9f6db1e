"""The encoder's layers as compiled code, for a CPU: in fp32, or in bf16 under autocast.

Where there is no library, or the shape does not suit it, the plain layers run, with the same
results to rounding.
"""

import ctypes
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._utils import _unflatten_dense_tensors

from tabtransformer.settings import ModelSettings

WIDTH_MULTIPLE = 16
PER_LAYER = 12  # parameters
FIXED_PARTS = 12
_FP32 = ["avx512", "avx2", "portable"]
_COUNTS = "lanes", "kept_vectors", "all_kept_vectors", "scratch_vectors", "block_floats"
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# While torch itself is held to one thread, how many the layers may still use.
reserved: ContextVar[int | None] = ContextVar("reserved", default=None)
# Whether the result must be the same on any number of threads.
is_fixed: ContextVar[bool] = ContextVar("is_fixed", default=False)
# Fresh memory for activations costs a page fault every 4 kB, so a step reuses the last one's.
_spare_memory: list[Tensor] = []


# Finding a library


def _sources(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob("*.[ch]")}


def _folders() -> Iterator[Path]:
    """Yield this folder, then those of installed copies that were built from the same code.

    A job or a logged model brings libraries that may be for another kind of machine.
    """
    own = Path(__file__).parent
    yield own
    for entry in sys.path:
        folder = Path(entry, *own.parts[-3:])
        if folder != own and folder.is_dir() and _sources(folder) == _sources(own):
            yield folder


@cache
def _load(name: str) -> ctypes.CDLL | None:
    for folder in _folders():
        try:
            loaded = ctypes.CDLL(str(folder / f"{name}.so"))
        except OSError:
            continue
        for function in _COUNTS:
            getattr(loaded, function).restype = ctypes.c_ssize_t
        return loaded
    return None


@cache
def runnable(dtype: torch.dtype) -> dict[str, ctypes.CDLL]:
    """Return the libraries for a dtype that this processor can run, the quickest first."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    names = _FP32[_FP32.index(best if best in _FP32 else "portable") :]
    if dtype == torch.bfloat16:
        avx512 = runnable(torch.float32).get("avx512")
        first = 0 if avx512 and avx512.has_bf16() else 1
        names = [f"{name}_bf16" for name in _FP32[first:-1] if name in names]
    elif dtype != torch.float32:
        names = []
    return {name: loaded for name in names if (loaded := _load(name))}


def library(dtype: torch.dtype) -> ctypes.CDLL | None:
    return next(iter(runnable(dtype).values()), None)


def bf16_pays() -> bool:
    """Say whether bf16 is quicker than fp32 on this CPU. Only AMD's is known to be."""
    loaded = runnable(torch.bfloat16).get("avx512_bf16")
    return bool(loaded and loaded.is_amd())


# Running calls on several threads


def thread_count() -> int:
    return reserved.get() or torch.get_num_threads()


@cache
def _openmp() -> Any:
    """Return the call that runs a task on each of torch's own threads, where it is visible."""
    return getattr(ctypes.CDLL(None), "GOMP_parallel", None)


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """Return a pool of threads. Each process id gets one, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="layers")


def offer(pool: ThreadPoolExecutor, call: Callable[[Any], Any], argument: Any) -> Future[Any]:
    """Submit a call whose work the caller will do itself if it can still cancel it."""
    try:
        return pool.submit(call, argument)
    except RuntimeError:  # pools take nothing once the main thread has ended
        return Future()


def run_all(calls: Sequence[Callable[[], None]], memory: object) -> None:
    """Run the calls in parallel, on torch's threads if it has several, else on our own pool.

    Torch's threads busy-wait between operators, so they would slow a second pool. Ours sleep, so no
    call waits for a thread whose core another program has taken.

    `memory` holds all that the calls point to. After Ctrl-C, it lives until the last has ended.
    """
    waiting, errors = list(calls), []

    def work(memory: object) -> None:
        try:
            while True:
                try:
                    call = waiting.pop()
                except IndexError:
                    return
                call()
        except BaseException as error:  # such as Ctrl-C, which a callback from C would drop
            errors.append(error)
            waiting.clear()

    workers = min(len(calls), thread_count())
    if workers > 1 and torch.get_num_threads() > 1 and _openmp():
        _openmp()(_Task(work), None, thread_count(), 0)
    else:
        others = [offer(_helpers(os.getpid()), work, memory) for _ in range(workers - 1)]
        work(memory)
        for other in others:
            if not other.cancel():
                other.result()
    if errors:
        raise errors.pop()


# Muon's iteration


def can_orthogonalise(x: Tensor) -> bool:
    fits = x.is_cpu and x.dtype == torch.float32 and x.shape[1] % WIDTH_MULTIPLE == 0
    return fits and library(torch.float32) is not None


def orthogonalise(x: Tensor, iterations: int, coefficients: Sequence[float]) -> Tensor:
    """Run the iteration in place, on contiguous (n, size, size) matrices in fp32."""
    own, scratch = library(torch.float32), torch.empty(3, *x.shape[1:])
    assert own is not None
    arguments = *x.shape[:2], iterations, torch.tensor(coefficients), x, scratch
    own.orthogonalise(*map(_for_c, arguments))
    return x


# Running the layers


def library_for(settings: ModelSettings, dtype: torch.dtype) -> ctypes.CDLL | None:
    """Return the library that can run a model's layers in a dtype, if there is one."""
    whole_pairs = dtype == torch.float32 or settings.width // settings.heads % 2 == 0
    fits = settings.width % WIDTH_MULTIPLE == 0 and whole_pairs
    return library(dtype) if fits else None


def _dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


def suits(settings: ModelSettings, x: Tensor) -> bool:
    """Say whether the compiled layers can take this input."""
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and library_for(settings, _dtype()) is not None
    )


def run_layers(parameters: Sequence[Tensor], settings: ModelSettings, x: Tensor) -> Tensor:
    """Pass (rows, tokens, width) that `suits` accepts through the layers with these parameters.

    Those of a last norm may follow the layers'.
    """
    layers, of_norm = divmod(len(parameters), PER_LAYER)
    shape = (*x.shape[1:], settings.heads, layers, settings.norm == "pre", of_norm > 0, 0)
    library = library_for(settings, _dtype())
    assert library is not None
    plan, x = _Plan(library, shape, len(x)), x.contiguous()
    if torch.is_grad_enabled() and any(each.requires_grad for each in (x, *parameters)):
        return _Layers.apply(plan, x, *parameters)
    return plan.forward(x, parameters, None)


def _addresses(tensors: Sequence[Tensor]) -> Any:
    return (ctypes.c_void_p * len(tensors))(*map(Tensor.data_ptr, tensors))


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
        self.lanes = self.library.lanes()
        self.kept_floats = self.library.kept_vectors(self.shape) * self.lanes
        self.all_kept_floats = self.library.all_kept_vectors(self.shape) * self.lanes
        self.scratch_floats = self.library.scratch_vectors(self.shape) * self.lanes
        self.blocks = math.ceil(rows / self.lanes)
        # Gradients are summed part by part, so a fixed number gives the same on any threads.
        parts = FIXED_PARTS if is_fixed.get() else thread_count()
        count = max(1, min(parts, self.blocks))
        edges = [min(rows, i * self.blocks // count * self.lanes) for i in range(count + 1)]
        self.parts = list(pairwise(edges))

    def kept_from(self, kept: Tensor, row: int) -> Tensor:
        return kept[row // self.lanes * self.all_kept_floats :]

    def run(self, function: Callable[..., None], arguments: list[list[Any]], *held: object) -> None:
        """Call a library function once per part, side by side, each with its own scratch.

        `held` has the tensors of which the arguments have only the addresses.
        """
        arguments = [[*own, torch.empty(self.scratch_floats)] for own in arguments]
        calls = [partial(function, self.shape, *map(_for_c, own)) for own in arguments]
        run_all(calls, (arguments, held))

    def forward(self, x: Tensor, parameters: Sequence[Tensor], kept: Tensor | None) -> Tensor:
        """Return the layers' output. `kept`, if given, gets what the way back needs."""
        y, weights, arguments = torch.empty_like(x), _addresses(parameters), []
        for start, stop in self.parts:
            own = torch.empty(self.kept_floats) if kept is None else self.kept_from(kept, start)
            arguments.append([stop - start, kept is not None, weights, x[start:], y[start:], own])
        self.run(self.library.forward, arguments, parameters)
        return y


def _for_c(argument: Any) -> Any:
    if isinstance(argument, ctypes.Array):
        return argument
    return ctypes.c_ssize_t(argument.data_ptr() if isinstance(argument, Tensor) else argument)


class _Layers(torch.autograd.Function):
    """All layers as one operator: (rows, tokens, width) -> the same."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, x: Tensor, *each: Tensor) -> Tensor:
        ctx.each, ctx.plan = each, plan
        ctx.kept = _borrow(plan.blocks * plan.all_kept_floats)
        return plan.forward(x, each, ctx.kept)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        each, plan, kept = ctx.each, ctx.plan, ctx.kept
        assert kept is not None, "the compiled layers go back only once"
        d_y, weights = d_y.contiguous(), _addresses(each)
        *starts, size = accumulate(map(Tensor.numel, each), initial=0)
        d_x, gradients, arguments = torch.empty_like(d_y), torch.zeros(len(plan.parts), size), []
        for (start, stop), own in zip(plan.parts, gradients, strict=True):
            first = own.data_ptr()
            sums = (ctypes.c_void_p * len(each))(*(first + 4 * at for at in starts))
            rest = d_y[start:], d_x[start:], plan.kept_from(kept, start)
            arguments.append([stop - start, weights, sums, *rest])
        plan.run(plan.library.backward, arguments, each, gradients)
        ctx.kept = None
        _spare_memory.append(kept)
        return None, d_x, *_unflatten_dense_tensors(gradients.sum(dim=0), each)
