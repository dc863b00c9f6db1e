"""Pretraining and fitting, while another program takes one core."""

import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.scale.wide import LABELS, learner_for, numbers
from tabtransformer import TabTransformerClassifier
from tabtransformer.backbone.runtime import lending_threads
from tabtransformer.evaluation import speed
from tabtransformer.features.encoding import frame_ids

SECONDS, TURNS = 2.5, 3


def _rate(call: Callable[[], object]) -> float:
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        call()
        calls += 1
    return calls / (time.perf_counter() - began)


def _beside_another(call: Callable[[], object]) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            return _rate(call)
        finally:
            other.kill()


def shares() -> str:
    rows, labels, backbone = numbers(20)
    learner, batch = (
        learner_for(backbone),
        torch.tensor(frame_ids(rows[:192], backbone.vocabulary)),
    )

    def steps() -> None:
        with lending_threads():  # as a worker does
            for _ in range(5):
                learner.step(batch)

    work: dict[str, tuple[Callable[[], object], int]] = {
        "Pretraining, steps": (steps, 5),
        "The same on torch's own threads": (lambda: learner.step(batch), 1),
        "Fits on 500 labels": (
            lambda: TabTransformerClassifier(backbone).fit(rows[:LABELS], labels[:LABELS]),
            1,
        ),
    }
    lines = []
    for name, (call, count) in work.items():
        call()
        idle, busy = count * np.median(
            [(_rate(call), _beside_another(call)) for _ in range(TURNS)], axis=0
        )
        lines.append([name, f"{idle:.1f}", f"{busy:.1f}", f"{busy / idle:.0%}"])
    return speed.table(("A second", "Idle", "One core taken", "Kept"), lines)
