"""Timing and weighing a call. Needs only torch."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

import torch

from tabtransformer.model import kernel

Call = Callable[[], object]
Key = TypeVar("Key")


@dataclass(frozen=True)
class Timer:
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
        """Return a call's seconds."""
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
