"""Labels of 3 to 100 classes: accuracy beside logistic regression, and how sure the head is."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import polars as pl

from benchmarks.trust.tables import Rows, Tables
from benchmarks.trust.tasks import Task, generated, of_column
from tabtransformer.evaluation.baselines import linear
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning.base_rate import BaseRates, population_of, shifted

DRAWS = {200: 3, 1200: 1}
GENERATED = (
    ("Clusters", 3, False, False),
    ("Clusters", 20, False, False),
    ("Clusters", 100, False, False),
    ("Clusters, Zipf shares", 50, True, False),
    ("A column names 90%", 100, False, True),
    ("A column names 90%, Zipf shares", 50, True, True),
)
# The method was chosen on the first tables, and is judged on the others.
COLUMNS = {
    "validation": (
        ("adult", "occupation"),
        ("adult", "education"),
        ("adult", "relationship"),
        ("census_income_kdd", "detailed occupation recode"),
        ("diamonds", "cut"),
        ("diabetes130", "readmitted"),
        ("diabetes130", "medical_specialty"),
        ("airbnb_nyc", "neighbourhood"),
    ),
    "test": (
        ("shrutime", "Geography"),
        ("attrition", "JobRole"),
        ("bank_marketing", "job"),
        ("online_shoppers", "TrafficType"),
        ("employee_salaries", "department"),
        ("amazon_employee", "ROLE_FAMILY"),
        ("hotel_bookings", "agent"),
    ),
}


def clusters(
    classes: int, zipf: bool, named: bool, random: np.random.RandomState, rows: int
) -> tuple[pl.DataFrame, np.ndarray]:
    """Each class has its centre in eight numbers. Or those are noise, and a column names it."""
    shares = 1 / np.arange(1, classes + 1) ** zipf
    labels = random.choice(classes, rows, p=shares / shares.sum())
    centres = 1.5 * random.randn(classes, 8) * (not named)
    frame = pl.DataFrame(centres[labels] + random.randn(rows, 8))
    if named:
        names = np.where(random.rand(rows) < 0.9, labels, random.choice(labels, rows))
        frame = frame.with_columns(name=pl.Series([f"n{name}" for name in names]))
    return frame, labels


def _measured(task: Task, budget: int, seed: int) -> list[float]:
    """Both methods get the table's class shares, as they do in the pipeline."""
    train, vocabulary = task.draw(budget, seed), task.backbone.vocabulary
    whole = task.draw(len(task.labels), 0)
    rates = BaseRates.of(whole.labels, population_of(whole, None, 0), None)
    ids, figures = frame_ids(task.scored, vocabulary), []
    for predict in (task.model(train).predict_encoded, linear(vocabulary, train)):
        chances = predict(ids)
        if rates.apply_to(train.labels):
            chances = shifted(chances, rates.offsets(predict))
        surprise = -np.log(chances[np.arange(len(ids)), task.truth] + 1e-12).mean()
        right = (chances.argmax(axis=1) == task.truth).mean()
        figures += [100 * right, 100 * chances.max(axis=1).mean(), surprise]
    return figures


def _table(tasks: Iterable[Task]) -> Rows:
    header = "Right, %", "Top probability, %", "Linear right, %", "Log loss", "Linear log loss"
    yield "Label", "Classes", *header
    for task in tasks:
        budgets = [(b, draws) for b, draws in DRAWS.items() if b <= len(task.labels)]
        means = [np.mean([_measured(task, b, n) for n in range(k)], axis=0) for b, k in budgets]
        columns = zip(np.transpose(means)[[0, 1, 3, 2, 5]], (1, 1, 1, 2, 2), strict=True)
        cells = (" / ".join(f"{x:.{digits}f}" for x in column) for column, digits in columns)
        yield task.name, str(task.classes), *cells


def generated_classes(tables: Tables) -> Rows:
    return _table(generated(each[0], partial(clusters, *each[1:]), tables) for each in GENERATED)


def real_classes(tables: Tables) -> Rows:
    return _table(of_column(tables, *each, as_classes=True) for each in COLUMNS[tables.scored])
