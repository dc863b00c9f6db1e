"""Generated tables whose label is a few noisy rules among mostly irrelevant columns."""

import numpy as np
import polars as pl

NUMBERS, CATEGORIES, RULES = 15, 5, 3


def rule_table(seed: int, rows: int = 12_000, rare: bool = True) -> pl.DataFrame:
    """Return 20 independent columns, the same for every seed, and `label`."""
    random = np.random.RandomState(0)
    shapes = (random.standard_normal, random.random_sample, random.standard_exponential)
    columns = {f"number_{index}": shapes[index % 3](rows) for index in range(NUMBERS)}
    for index in range(CATEGORIES):
        columns[f"category_{index}"] = random.choice(list("abcdefgh"[: 3 + index]), rows)
    label = np.zeros(rows, dtype=bool)
    for rule in rules(seed, rare):
        holds = np.ones(rows, dtype=bool)
        for name, sign, share in rule:
            holds &= sign * columns[name] < np.quantile(sign * columns[name], share)
        label |= holds
    label ^= random.rand(rows) < (0.025 if rare else 0.07)
    return pl.DataFrame(columns | {"label": label.astype(int)})


def rules(seed: int, rare: bool = True) -> list[list[tuple[str, int, float]]]:
    """Return each rule's two or three thresholds: a column, a side, and the share that passes.

    A rule holds for 3 to 6% of the rows if the label is `rare`, and otherwise for 13%.
    """
    random, found = np.random.RandomState(seed), []
    coverage = random.uniform(0.03, 0.06) if rare else 0.13
    for size in random.randint(2, 4, RULES):
        names = [f"number_{index}" for index in random.choice(NUMBERS, size, replace=False)]
        shares = coverage ** random.dirichlet([8] * size)
        found.append(list(zip(names, random.choice([-1, 1], size), shares, strict=True)))
    return found
