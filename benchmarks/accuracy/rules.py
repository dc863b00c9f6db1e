"""Generated tables whose label is a few noisy rules among mostly irrelevant columns."""

import numpy as np
import polars as pl

NUMBERS, CATEGORIES, RULES = 15, 5, 3
RULE_COVERAGE = 0.13


def rule_table(seed: int, rows: int = 12_000) -> pl.DataFrame:
    """Return 20 independent columns and `label`: any of three rules holds, with 5 to 10% flipped.

    A rule is two or three thresholds on numbers, and holds for about 13% of the rows.
    """
    random = np.random.RandomState(seed)
    shapes = (random.standard_normal, random.random_sample, random.standard_exponential)
    numbers = np.stack([shapes[index % 3](rows) for index in range(NUMBERS)])
    label = np.zeros(rows, dtype=bool)
    for _ in range(RULES):
        size = random.randint(2, 4)
        shares = RULE_COVERAGE ** random.dirichlet([8] * size)
        holds = np.ones(rows, dtype=bool)
        for column, share in zip(random.choice(NUMBERS, size, replace=False), shares, strict=True):
            values = numbers[column] * random.choice([-1, 1])
            holds &= values < np.quantile(values, share)
        label |= holds
    label ^= random.rand(rows) < random.uniform(0.05, 0.1)
    columns = {f"number_{index}": values for index, values in enumerate(numbers)}
    for index in range(CATEGORIES):
        columns[f"category_{index}"] = random.choice(list("abcdefgh"[: 3 + index]), rows)
    return pl.DataFrame(columns | {"label": label.astype(int)})
