"""Store a model of related tables, with its scores: python -m tests.stored.write_related 0.4"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

from tabtransformer import TabTransformerClassifier

AS_OF = "2026-03-01"


def main(folder):
    folder.mkdir(parents=True)
    random = np.random.RandomState(0)
    ids = random.randint(40, size=400)
    tables = {
        "purchases": pl.DataFrame(
            {
                "id": ids,
                "day": np.datetime64("2026-01-01") + random.randint(80, size=400),
                "amount": (random.gamma(2, 3, 400) * (1 + ids % 2)).round(2),
                "product": random.randint(12, size=400) + 6 * (ids % 2),
            }
        ),
        "products": pl.DataFrame({"product": range(18), "brand": [*"abc"] * 6}),
    }
    links = {
        "purchases": {"by": "id", "time": "day"},
        "products": {"by": "product", "of": "purchases"},
    }
    related = {name: {"rows": tables[name], **link} for name, link in links.items()}
    rows = pl.DataFrame({"id": range(40)})
    model = (
        TabTransformerClassifier(head="linear")
        .fit(rows, rows["id"].alias("y") % 2, related=related, as_of=AS_OF)
        .model_
    )
    model.save(folder / "model")
    tables["rows"] = rows.with_columns(
        chance=model.predict_proba(rows, related=tables, as_of=AS_OF)[:, 1]
    )
    for name, frame in tables.items():
        frame.write_parquet(folder / f"{name}.parquet")


if __name__ == "__main__":
    main(Path(__file__).with_name("related") / sys.argv[1])
