"""How often the 90% intervals hold the truth."""

import pickle
from functools import partial

import numpy as np
import polars as pl
from scipy.special import softmax

from benchmarks.accuracy.draws import encoded, examples_of, predictions
from benchmarks.accuracy.recipe import stamp
from benchmarks.accuracy.splits import Split
from benchmarks.trust.tables import Rows, Tables
from benchmarks.trust.tasks import generated
from tabtransformer import TabTransformerRegressor
from tabtransformer.data.arrays import frame_columns
from tabtransformer.evaluation.comparison import Methods, Trials
from tabtransformer.evaluation.metrics import TrialPredictions, score
from tabtransformer.finetuning.in_memory import new_backbone, vocabulary_of
from tabtransformer.storage import fs

BUDGETS, DRAWS = (50, 200), 8
# The benchmark has few regressions, so other tables' columns are labels too.
QUANTITIES = {
    "diamonds": "price",
    "employee_salaries": "",
    "adult": "age",
    "bank_marketing": "duration",
    "blastchar": "MonthlyCharges",
    "hotel_bookings": "lead_time",
    "online_shoppers": "ProductRelated_Duration",
}


def _measured(
    split: Split, methods: Methods, name: str
) -> tuple[TrialPredictions, dict[str, float]]:
    """Return the cross-validation of a draw, and the true AUC of its model. Both are kept."""
    path, backbone = split.folder / f"trust-{stamp('default')}" / name, methods.backbone
    if not path.exists():
        labeled = examples_of(split, backbone, split.rows(f"labels/{name}"))
        trials = Trials.plan(labeled, None, len(labeled.labels), 1, 0)
        predict = partial(predictions, methods.model(labeled), split, backbone)
        truths = {
            rows: score(encoded(split, backbone, rows).labels, predict(rows))["auc"]
            for rows in ("validation", "test")
        }
        fs.write(str(path), pickle.dumps((methods.scored("pretrained", trials), truths)))
    return pickle.loads(path.read_bytes())


def auc(tables: Tables) -> Rows:
    found: dict[int, list[tuple[bool, bool, float]]] = {budget: [] for budget in BUDGETS}
    for split, methods in tables.binary():
        for budget, each in found.items():
            for number in range(DRAWS):
                scored, truths = _measured(split, methods, f"{budget}-{number}")
                own, truth = scored.estimate("auc"), truths[tables.scored]
                each.append((truth < own.low, truth > own.high, own.high - own.low))
    yield "Labels", "Draws", "Holds the true AUC", "Too high", "Too low", "Mean width"
    for name, each in (*found.items(), ("Both", [d for own in found.values() for d in own])):
        over, under, width = np.mean(each, axis=0)
        shares = (f"{share:.0%}" for share in (1 - over - under, over, under))
        yield str(name), str(len(each)), *shares, f"{width:.2f}"


def values(tables: Tables) -> Rows:
    yield "Label", *(f"Covered, {budget} labels" for budget in BUDGETS)
    for table, column in QUANTITIES.items():
        split = tables.split(table)
        label = column or split.spec["label"]
        others = split.rows("train").drop(*{label, split.spec["label"], *split.text_columns})
        vocabulary = vocabulary_of(frame_columns(others, others.columns), table)
        regressor = TabTransformerRegressor(new_backbone(vocabulary, None, 0, 0))
        rows, covered = split.rows(tables.scored)[:1000], np.zeros((len(BUDGETS), DRAWS))
        truth = rows[label].to_numpy()
        for at, number in np.ndindex(covered.shape):
            train = split.rows(f"labels/{BUDGETS[at]}-{number}")
            model = regressor.fit(train[vocabulary.columns], train[label]).model_
            low, high = model.predict_interval(rows).T
            covered[at, number] = ((low <= truth) & (truth <= high)).mean()
        yield f"{table}, {label}", *(f"{share:.0%}" for share in covered.mean(axis=1))


def _chances(classes: int, rows: pl.DataFrame) -> np.ndarray:
    """Each class has linear effects, a threshold and an interaction."""
    x = rows.to_numpy()
    terms = np.c_[x[:, :4], 2 * (x[:, 4] > 0.5), (x[:, 0] > 0) * x[:, 5]]
    return softmax(0.7 * terms @ np.random.RandomState(classes).randn(6, classes), axis=1)


def _by_chance(
    classes: int, random: np.random.RandomState, count: int
) -> tuple[pl.DataFrame, np.ndarray]:
    rows = pl.DataFrame(random.randn(count, 8))
    return rows, (_chances(classes, rows).cumsum(axis=1) < random.rand(count, 1)).sum(axis=1)


def probabilities(tables: Tables) -> Rows:
    yield "Classes", "Labels", "Covered", "Mean width"
    for classes, budgets in {2: (200, 1000, 3000, 20_000), 3: (200, 3000), 20: (200, 1000)}.items():
        task = generated("", partial(_by_chance, classes), tables)
        for budget in budgets:
            found = []
            for number in range(8 if budget < 1000 else 3 if budget < 10_000 else 1):
                model = task.model(task.draw(budget, number))
                low, high = model.predict_interval(task.scored).T
                own = model.predict(task.scored) if classes > 2 else 0
                truth = _chances(classes, task.scored)[np.arange(len(low)), own]
                found.append([((low <= truth) & (truth <= high)).mean(), (high - low).mean()])
            covered, width = np.mean(found, axis=0)
            yield str(classes), f"{budget:,}", f"{covered:.0%}", f"{width:.2f}"
