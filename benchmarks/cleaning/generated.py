"""Generated tables in which no cell is wrong, though some are rare or far out."""

import numpy as np
import polars as pl

ROWS = 22_000


def shop(seed: int = 0, count: int = ROWS) -> pl.DataFrame:
    """Codes that are spelled alike, a rare segment with huge amounts, and heavy tails."""
    random = np.random.RandomState(seed)
    store, product = random.zipf(1.4, count) % 300, random.zipf(1.3, count) % 2000
    is_trade, quantity = random.rand(count) < 0.01, random.geometric(0.4, count)
    price = (1 + product % 37 * 1.5).round(2)
    columns = {
        "store": [f"S{each:03}" for each in store],
        "region": np.array(["north", "south", "east", "west"])[store % 4],
        "product": [f"p{each}" for each in product],
        "segment": np.where(is_trade, "trade", "retail"),
        "plan": random.choice(["type_a", "type_b", "type_c"], count, p=[0.95, 0.04, 0.01]),
        "quantity": quantity,
        "amount": (price * quantity * np.where(is_trade, 200, 1)).round(2),
        "balance": (100 * random.standard_t(3, count)).round(2),
        "income": random.lognormal(10, 1, count).round(),
    }
    return pl.DataFrame(columns)


def factors(seed: int = 0, count: int = ROWS) -> pl.DataFrame:
    """Numbers and categories that follow three hidden factors, with much or little noise."""
    random = np.random.RandomState(seed)
    signals = random.randn(count, 3) @ random.randn(3, 12)
    noisy = signals + random.randn(count, 12) * np.geomspace(0.1, 2, 12)
    numbers = {f"x{at}": noisy[:, at].round(3) for at in range(0, 12, 2)}
    bins = np.digitize(noisy, [-2, -1, 0, 1, 2])
    return pl.DataFrame(
        numbers | {f"c{at}": [f"v{n}" for n in bins[:, at]] for at in range(1, 12, 2)}
    )


TABLES = {"shop": shop, "factors": factors}
