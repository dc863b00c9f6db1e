"""`pretrain` and its bare step in turns, so that a slow spell of the machine slows both alike."""

import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.scale import command
from tabtransformer.backbone.runtime import lending_threads
from tabtransformer.features.encoding import sample_ids
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.pipeline.config import scan_source
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.sizing import bare_step
from tabtransformer.pipeline.vocabulary import FILE

WARM_UPS, STEPS = 3, 40  # in each turn, which must end before Ray takes a process for dead


@contextmanager
def _frozen(process: psutil.Process) -> Iterator[None]:
    processes = (process, *process.children(recursive=True))

    def send(number: int) -> None:
        for each in processes:
            with suppress(psutil.NoSuchProcess):
                each.send_signal(number)

    try:
        send(signal.SIGSTOP)
        yield
    finally:
        send(signal.SIGCONT)


def against_the_bare_step(file: Path, overrides: list[str]) -> tuple[float, float, float]:
    """Return the command's rows a second, the bare step's, and the command's other seconds."""
    pipeline = load_pipeline(file, overrides)
    settings = pipeline.pretrain
    vocabulary = Vocabulary.from_json(Path(pipeline.path(FILE)).read_bytes(), FILE)
    ids = sample_ids(scan_source(pipeline, "unlabeled"), vocabulary, settings.batch_size, seed=0)
    learner, batch = bare_step(pipeline, vocabulary, ids)

    @lending_threads()  # as in a worker
    def seconds_for(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            learner.step(batch)
        return time.perf_counter() - began

    began, frozen, log = time.perf_counter(), 0.0, ""
    logged, bare = [], []
    process = command.start("pretrain", file, *overrides)
    for line in process.stdout:
        log += line
        if step := re.search(r"step (\d+)/", line):
            now = time.perf_counter()
            logged.append((now - frozen, int(step[1])))
            with _frozen(process):
                seconds_for(WARM_UPS)
                bare.append(seconds_for(STEPS))
            frozen += time.perf_counter() - now
    if process.wait():
        sys.exit(log)
    (start, first), (end, last) = logged[0], logged[-1]
    rate = (last - first) * settings.batch_size / (end - start)
    fixed = time.perf_counter() - began - frozen - last * settings.batch_size / rate
    return rate, len(bare) * STEPS * settings.batch_size / sum(bare), fixed
