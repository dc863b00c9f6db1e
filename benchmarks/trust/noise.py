"""Labels that are noisier in some rows: whether the 90% intervals hold those rows, too."""

from functools import partial

import numpy as np
import polars as pl

from benchmarks.trust.tables import Rows, Tables
from benchmarks.trust.tasks import Task, generated

DRAWS = {50: 15, 200: 5, 500: 2, 1200: 1}
# The share of the rows that are in the category.
KINDS = {
    "Even noise": 0.25,
    "Ten times in a tenth": 0.1,
    "Ten times in a tenth that is also higher": 0.1,
    "Ten times in a quarter": 0.25,
    "Ten times in half": 0.5,
    "Growing along a number": 0.1,
    "Skewed, ten times in a quarter": 0.25,
}


def noisy(kind: str, random: np.random.RandomState, rows: int) -> tuple[pl.DataFrame, np.ndarray]:
    """The noisy rows are of region `a`. Or noise grows tenfold from `x2`'s low tenth to its top."""
    x, share = random.randn(5, rows), KINDS[kind]
    region = random.choice(list("abcd"), rows, p=[share, *[(1 - share) / 3] * 3])
    scales = np.where(region == "a", 10, 1) if "times" in kind else np.ones(rows)
    if kind == "Growing along a number":
        scales = 2 * 10 ** (x[2] / 3.5)
    values = 2 * x[0] + x[1] + (region == "b") + 0.5 * scales * random.randn(rows)
    values += 8 * (region == "a") * kind.endswith("higher")
    frame = pl.DataFrame({f"x{at}": own for at, own in enumerate(x)}).with_columns(region=region)
    return frame, 100 * np.exp(values / 5) if kind.startswith("Skewed") else values


def _measured(task: Task, budget: int, seed: int) -> list[float]:
    rows, truth = task.scored, task.truth
    low, high = task.model(task.draw(budget, seed)).predict_interval(rows).T
    is_held, is_growing = (low <= truth) & (truth <= high), task.name == "Growing along a number"
    is_noisy = (rows["x2"] > 1.28 if is_growing else rows["region"] == "a").to_numpy()
    ratio = np.median((high - low)[is_noisy]) / np.median((high - low)[~is_noisy])
    return [100 * is_held[is_noisy].mean(), 100 * is_held[~is_noisy].mean(), ratio]


def noise(tables: Tables) -> Rows:
    yield "Noise", "Noisy rows: covered, %", "Others: covered, %", "Ratio of their widths"
    for kind in KINDS:
        task = generated(kind, partial(noisy, kind), tables, 3000)
        means = [np.mean([_measured(task, b, n) for n in range(k)], 0) for b, k in DRAWS.items()]
        cells = zip(np.transpose(means), (".0f", ".0f", ".1f"), strict=True)
        yield kind, *(" / ".join(format(each, form) for each in row) for row, form in cells)
