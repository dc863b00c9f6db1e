"""A command's time, its log, and the memory of all its processes."""

import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_bytes: int
    log: str


def memory(process: psutil.Process) -> int:
    """Sum proportional set sizes, so that a page which processes share counts once."""
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def python_seconds(*arguments: object) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - began


def importing_torch() -> float:
    """Return the seconds of a Python that does only that: a unit that suits any machine."""
    return statistics.median(python_seconds("-c", "import torch") for _ in range(5))


def start(*arguments: object) -> psutil.Popen:
    command = [sys.executable, "-m", "tabtransformer", *map(str, arguments)]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def run(*arguments: object, weigh_every: float | None = None) -> Finished:
    """`weigh_every` is in seconds."""
    began, peak, process = time.perf_counter(), 0, start(*arguments)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(process.stdout.read)
        while weigh_every and process.poll() is None:
            peak = max(peak, memory(process))
            with suppress(TimeoutError):
                reading.result(weigh_every)
    if process.wait():
        sys.exit(reading.result())
    return Finished(time.perf_counter() - began, peak, reading.result())
