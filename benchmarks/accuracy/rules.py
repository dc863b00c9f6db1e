"""Generated data: labels that are a few noisy rules, and a column of random words."""

import zlib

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


def random_words(rows: int, seed: str) -> pl.Series:
    """Return texts of 5 to 20 made-up words, of which a few are common and most are rare."""
    letters = np.random.RandomState(0).choice(list("abcdefghiklmnoprstu"), (2000, 6))
    words, shares = np.array(list(map("".join, letters))), 1 / np.arange(5, 2005)
    random = np.random.RandomState(zlib.crc32(seed.encode()))
    drawn = random.choice(words, (rows, 20), p=shares / shares.sum()).tolist()
    return pl.Series([" ".join(own[: random.randint(5, 21)]) for own in drawn])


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
