"""Which of the compiled libraries this process can use. Installing builds them: see setup.py."""

import ctypes
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch

_FP32 = ["avx512", "avx2", "portable"]


def _sources(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob("*.[ch]")}


def _folders() -> Iterator[Path]:
    """A job or a logged model brings libraries that may be for another kind of machine.

    An installed copy's will do instead, if they were built from the same code.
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
        for function in (
            loaded.lanes,
            loaded.kept_vectors,
            loaded.scratch_vectors,
            loaded.block_floats,
        ):
            function.restype = ctypes.c_ssize_t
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
    """AMD's bf16 dot product has twice the rate of its fp32 one. Intel's is not known to."""
    loaded = runnable(torch.bfloat16).get("avx512_bf16")
    return bool(loaded and loaded.is_amd())
