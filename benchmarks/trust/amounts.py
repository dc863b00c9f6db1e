"""Skewed amounts: whether each segment's predictions have its mean, and their error."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import polars as pl

from benchmarks.trust.tables import Rows, Tables
from benchmarks.trust.tasks import Task, generated, of_column
from tabtransformer.evaluation.baselines import linear
from tabtransformer.features.encoding import frame_ids

DRAWS = {50: 10, 500: 4, 3000: 1}
SEGMENTS = "Segment", "Others"
# The method was chosen on the first tables, and is judged on the others. See README.md here.
COLUMNS = {
    "validation": (
        ("diamonds", "price"),
        ("employee_salaries", "current_annual_salary"),
        ("bank_marketing", "duration"),
        ("bank_marketing", "balance"),
        ("hotel_bookings", "lead_time"),
        ("online_shoppers", "ProductRelated_Duration"),
        ("online_shoppers", "Administrative_Duration"),
        ("adult", "capital-gain"),
        ("airbnb_nyc", "price"),
    ),
    "test": (
        ("credit_default", "PAY_AMT1"),
        ("credit_default", "BILL_AMT1"),
        ("diabetes130", "number_inpatient"),
        ("census_income_kdd", "wage per hour"),
        ("attrition", "MonthlyIncome"),
        ("htru2", "meandmsnr"),
        ("spambase", "capital_run_length_total"),
        ("clothing_reviews", "PositiveFeedbackCount"),
        ("shrutime", "Age"),
    ),
}
KINDS = ("Many zeros", "Unequal spreads", "Refunds", "Log-normal", "Additive", "A steep trend")


def amounts(kind: str, random: np.random.RandomState, rows: int) -> tuple[pl.DataFrame, np.ndarray]:
    """Three rows in ten are of a segment that differs in that way."""
    numbers, noise = random.randn(rows, 5), random.randn(rows)
    is_odd, chance = random.rand(rows) < 0.3, random.rand(rows)
    usual = 100 * np.exp(0.5 * numbers[:, 0] + 0.2 * numbers[:, 1])
    values = {
        "Many zeros": usual * np.exp(0.3 * noise) * np.where(is_odd, 10 * (chance < 0.2), 1),
        "Unequal spreads": usual * np.exp(np.where(is_odd, 1.3, 0.2) * noise),
        "Refunds": usual * np.exp(0.3 * noise) * np.where(is_odd & (chance < 0.2), -1, 1),
        "Log-normal": usual * np.exp(0.7 * is_odd + 0.8 * noise),
        "Additive": usual + 100 * is_odd + 30 * random.exponential(size=rows),
        "A steep trend": usual**2 / 100 * np.exp(0.7 * is_odd + 0.3 * noise),
    }
    return pl.DataFrame(numbers).with_columns(segment=is_odd), values[kind]


def _measured(task: Task, budget: int, seed: int) -> list[float]:
    train, truth = task.draw(budget, seed), task.truth
    model, ridge = task.model(train), linear(task.backbone.vocabulary, train)
    predicted, (low, high) = model.predict(task.scored), model.predict_interval(task.scored).T
    theirs = ridge(frame_ids(task.scored, task.backbone.vocabulary))
    figures = [np.sqrt(np.square(each - truth).mean()) for each in (predicted, theirs)]
    is_odd = task.scored.get_column("segment", default=pl.Series([True] * len(truth))).to_numpy()
    for rows in (is_odd, ~is_odd) if task.name in KINDS else (is_odd,):
        is_held = (low <= truth) & (truth <= high)
        figures += [100 * predicted[rows].mean() / truth[rows].mean(), 100 * is_held[rows].mean()]
    return figures


def _table(tasks: Iterable[Task]) -> Rows:
    for task in tasks:
        budgets = [(b, draws) for b, draws in DRAWS.items() if b <= len(task.labels)]
        means = [np.mean([_measured(task, b, n) for n in range(k)], axis=0) for b, k in budgets]
        cells = [
            [f"{x:,.0f}" if x >= 30 else f"{x:.3g}" for x in row] for row in np.transpose(means)
        ]
        yield task.name, *map(" / ".join, cells)


def segments(tables: Tables) -> Rows:
    odd, others = ([f"{whose}: {what}, %" for what in ("mean", "covered")] for whose in SEGMENTS)
    yield "Label", "RMSE", "Ridge's", *odd, *others
    yield from _table(generated(kind, partial(amounts, kind), tables, 12_000) for kind in KINDS)


def skewed(tables: Tables) -> Rows:
    yield "Label", "RMSE", "Ridge's", "Mean, %", "Covered, %"
    yield from _table(of_column(tables, *each) for each in COLUMNS[tables.scored])
