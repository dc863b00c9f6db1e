"""A made-up purchase log, and a made-up expert who labels its customers.

purchases.py FOLDER      writes a year of purchases/, a file per month, and products.csv
purchases.py ROUND.csv   fills in whether each customer of a round bought nothing after its cut-off
"""

import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

CUSTOMERS, DAYS, START = 2000, 365, datetime(2025, 6, 1)
AISLES = "baby", "bakery", "drinks", "garden", "pets", "produce", "snacks", "tools"
PRODUCTS = 80


def purchases(customers: int = CUSTOMERS) -> pl.DataFrame:
    """A hidden kind of household sets what a customer buys, and how soon they leave for good."""
    random = np.random.RandomState(0)
    kind, joined = random.randint(4, size=customers), random.uniform(-100, 300, customers).clip(0)
    left = (joined + random.exponential(np.array([90, 200, 700, 2000])[kind])).clip(max=DAYS)
    counts = random.poisson((left - joined) * random.lognormal(-2.5, 0.5, customers))
    who = np.arange(customers).repeat(counts)
    seconds = 86_400 * random.uniform(joined[who], left[who])
    favourite = 2 * kind[who] + random.randint(2, size=len(who))
    aisle = np.where(random.rand(len(who)) < 0.5, favourite, random.randint(8, size=len(who)))
    return pl.DataFrame(
        {
            "customer_id": [f"c{number:05}" for number in who],
            "bought_at": np.datetime64(START, "ms") + 1000 * seconds.astype(int),
            "product_id": aisle + 8 * random.randint(PRODUCTS // 8, size=len(who)),
            "amount": random.lognormal(2 + aisle / 8, 0.6).round(2),
            "channel": np.where(random.rand(len(who)) < 0.2 + 0.15 * kind[who], "shop", "web"),
        }
    ).sort("bought_at", "customer_id")


def write_log(folder: Path) -> None:
    (folder / "purchases").mkdir(parents=True, exist_ok=True)
    months = purchases().group_by(pl.col("bought_at").dt.strftime("%Y-%m").alias("month"))
    for (month,), rows in months:
        rows.write_parquet(folder / "purchases" / f"{month}.parquet")
    aisles = [AISLES[number % 8] for number in range(PRODUCTS)]
    products = pl.DataFrame({"product_id": range(PRODUCTS), "aisle": aisles})
    products.write_csv(folder / "products.csv")


def fill_in(path: Path) -> None:
    rows = pl.read_csv(path, infer_schema=False)
    last = dict(purchases().group_by("customer_id").agg(pl.col("bought_at").max()).rows())
    churned = [
        "yes" if last[customer] < datetime.fromisoformat(cut_off) else "no"
        for customer, cut_off in rows["customer_id", "_as_of"].rows()
    ]
    rows.with_columns(churned=pl.Series(churned)).write_csv(path)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    (fill_in if sys.argv[1].endswith(".csv") else write_log)(Path(sys.argv[1]))
