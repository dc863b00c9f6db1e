"""Timing a call, measuring its memory, and naming the machine that it ran on."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import torch

from tabtransformer import __version__
from tabtransformer.backbone import kernel

Call = Callable[[], object]
Key = TypeVar("Key")


@dataclass(frozen=True)
class Timer:
    """Measures calls on a device, waiting for a GPU to finish each."""

    device: torch.device
    warm_ups: int = 10
    repeats: int = 50

    def once(self, call: Call) -> float:
        self._synchronise()
        began = time.perf_counter()
        call()
        self._synchronise()
        return time.perf_counter() - began

    def median(self, call: Call) -> float:
        """Return the median seconds of a call."""
        return self.interleaved({0: call})[0]

    def interleaved(self, calls: Mapping[Key, Call]) -> dict[Key, float]:
        """Time the calls in turns, so that a busy spell of the machine slows them all alike."""
        rounds = [
            {key: self.once(call) for key, call in calls.items()}
            for _ in range(self.warm_ups + self.repeats)
        ]
        return {key: statistics.median(r[key] for r in rounds[self.warm_ups :]) for key in calls}

    def peak_bytes(self, call: Call) -> int:
        """Return the most memory that a call's own tensors take at once."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            self.once(call)
            return torch.cuda.max_memory_allocated(self.device) - before
        kernel.release_memory()
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            call()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        changes = (event.nbytes() for event in events if event.name() == "[memory]")
        return max(accumulate(changes, initial=0))

    def _synchronise(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def hardware(device: torch.device) -> str:
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", details.read_text()) if details.exists() else None
    processor = named[1] if named else platform.processor() or platform.machine()
    instructions = torch.backends.cpu.get_cpu_capability()
    gpu = f"{torch.cuda.get_device_name(device)}; " if device.type == "cuda" else ""
    threads = torch.get_num_threads()
    return f"{gpu}{processor} with {instructions}, {threads} of {os.cpu_count()} threads"


def software() -> str:
    built = [next(iter(kernel.runnable(d)), "") for d in (torch.float32, torch.bfloat16)]
    return (
        f"tabtransformer {__version__} (compiled layers: {' '.join(built).strip() or 'none'}), "
        f"torch {torch.__version__}, Python {platform.python_version()}, {platform.system()}"
    )
