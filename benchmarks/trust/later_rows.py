"""How later rows score, with a stand-in for their time and with the last labeled level."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import expit

from benchmarks.trust.tables import Rows, Tables
from tabtransformer import TabTransformerClassifier
from tabtransformer.evaluation.metrics import score

WEEKS, LATER_WEEKS, LABELS, DRAWS = 39, 5, 300, 12
Lift = Callable[[np.ndarray, np.random.RandomState], np.ndarray]  # of the log odds, by week
LIFTS: dict[str, Lift] = {
    "Nothing": lambda week, _: 0 * week,
    "Each week has its own luck": lambda week, random: 0.7 * random.randn(len(week)),
    "A sale in the last four labeled weeks": lambda week, _: 2.0 * ((week > 35) & (week <= WEEKS)),
    "A sale in the last eight": lambda week, _: 1.5 * ((week > 31) & (week <= WEEKS)),
    "A steady rise": lambda week, _: 2.0 * (week / WEEKS - 0.5),
    "A lasting step in week 20": lambda week, _: 1.5 * (week >= 20),
    "A lasting step in week 36": lambda week, _: 1.5 * (week >= 36),
}


def _log(lift: Lift, seed: int) -> pl.DataFrame:
    random, weeks = np.random.RandomState(seed), np.arange(1, WEEKS + LATER_WEEKS + 1)
    week = weeks.repeat(200)
    price, basket, shop = random.randn(len(week)), *random.randint(6, size=(2, len(week)))
    odds = -1.2 + price - 0.3 * (basket - 2.5) + (shop == 0) + lift(weeks, random)[week - 1]
    days = np.datetime64("2025-12-29") + 7 * week + random.randint(7, size=len(week))
    cells = {"week": week, "day": days, "price": np.exp(price), "basket": basket, "shop": shop}
    return pl.DataFrame(cells | {"returned": random.rand(len(week)) < expit(odds)})


def later_rows(tables: Tables) -> Rows:
    yield "What time does", "Log loss, last level", "Stand-in", "AUC, last level", "Stand-in"
    for name, lift in LIFTS.items():
        found = []
        for seed in range(DRAWS):
            rows = _log(lift, seed)
            earlier, later = (
                rows.filter(pl.col("week") <= WEEKS),
                rows.filter(pl.col("week") > WEEKS),
            )
            labeled = earlier.gather_every(len(earlier) // LABELS)
            model = TabTransformerClassifier().fit(labeled, labeled["returned"]).model_
            truth = later["returned"].to_numpy().astype(int)
            both = [
                score(truth, m.predict_proba(later)) for m in (replace(model, stand_in=None), model)
            ]
            found.append([each[key] for key in ("log_loss", "auc") for each in both])
        yield name, *(f"{value:.3f}" for value in np.mean(found, axis=0))
