"""The length, batch and width of a pretraining, from its table and its machine.

docs/accuracy.md has the curves that these rules follow.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tabtransformer.settings import ModelSettings, PretrainSettings

MOST_PASSES, LEAST_STEPS = 50, 600
CPU_SECONDS = 1800  # a table that would take longer is not passed over whole
LEAST_BATCHES = 16  # in a pass
MOST_RATE = 0.015
NARROW = 16  # the width for a machine on which the fewest steps would take too long


@dataclass(frozen=True)
class Size:
    steps: int
    batch_size: int
    width: int


def learning_rate_for(batch_size: int) -> float:
    """The rate grows with the square root of the batch."""
    usual = PretrainSettings()
    return round(min(usual.learning_rate * math.sqrt(batch_size / usual.batch_size), MOST_RATE), 4)


def size_for(
    rows: int, most_batch_size: int, rows_per_second: Callable[[int], float] | None
) -> Size:
    """Pass over a large table once, and over a small one no more often than pays.

    Args:
        most_batch_size: What the machine's preset has.
        rows_per_second: Measures this machine at a width. None if another machine will train.
    """
    usual, width = PretrainSettings(), ModelSettings.width
    fitting = 2 ** int(math.log2(max(rows // LEAST_BATCHES, 1)))
    batch_size = min(most_batch_size, max(fitting, usual.batch_size))
    steps = max(rows / batch_size, min(usual.steps, MOST_PASSES * rows / batch_size))
    if rows_per_second:
        affordable = CPU_SECONDS * rows_per_second(width) / batch_size
        if affordable < LEAST_STEPS:
            width = NARROW
        steps = min(steps, affordable)
    steps = max(math.ceil(steps / 100) * 100, LEAST_STEPS)
    return Size(steps, batch_size, width)
