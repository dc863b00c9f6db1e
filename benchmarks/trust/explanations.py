"""Explanations, against the rules that made a label and against Shapley values."""

import time
from collections.abc import Callable

import numpy as np

from benchmarks.accuracy.draws import encoded
from benchmarks.accuracy.rules import rules
from benchmarks.accuracy.splits import RULES
from benchmarks.accuracy.studies import CORE, RULE_TABLES, short_backbone
from benchmarks.trust.tables import Rows, Tables
from tabtransformer import TabTransformerClassifier
from tabtransformer.scoring.model import Model

EXPLAINED, COMPARED, PERMUTATIONS = 1000, 30, 40


def shapley_values(model: Model, rows: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return (rows, features), of the log odds. Each background row gets one random order."""
    random, (count, width) = np.random.RandomState(0), rows.shape
    values, positive = np.zeros(rows.shape), model.target.positive
    for start in background:
        turns = random.permutation(width)
        has_arrived = turns < np.arange(width + 1)[:, None]
        mixed = np.where(has_arrived, rows[:, None], start).reshape(-1, width)
        chances = model.predict_encoded(mixed)
        odds = np.log(chances[:, positive] / chances[:, 1 - (positive or 0)]).reshape(count, -1)
        values += np.diff(odds)[:, turns] / len(background)
    return values


def _seconds(call: Callable[[object], object], rows: object) -> float:
    began = time.process_time()
    call(rows)
    return time.process_time() - began


def explanations(tables: Tables) -> Rows:
    yield "Table", "Rules' columns ranked first", "Correlation with Shapley", "Cost, in scorings"
    for table in (*RULE_TABLES, *CORE[:2]):
        split = tables.split(table)
        backbone, label = short_backbone(split), split.spec["label"]
        train, rows = split.rows("labels/500-0"), split.rows(tables.scored)[:EXPLAINED].drop(label)
        model = TabTransformerClassifier(backbone).fit(train, train[label]).model_
        parts = model.explain(rows)[backbone.vocabulary.names].to_numpy()
        cost = _seconds(model.explain, rows) / _seconds(model.predict_proba, rows)
        ids, background = (encoded(split, backbone, name).ids for name in (tables.scored, "train"))
        exact = shapley_values(model, ids[:COMPARED], background[:PERMUTATIONS])
        correlation, first = np.corrcoef(parts[:COMPARED].ravel(), exact.ravel())[0, 1], ""
        if table in RULE_TABLES:
            used = {name for rule in rules(int(table.removeprefix(RULES))) for name, *_ in rule}
            ranked = np.array(backbone.vocabulary.names)[np.argsort(-np.abs(parts).mean(axis=0))]
            first = f"{len(used & set(ranked[: len(used)]))} of {len(used)}"
        yield table, first, f"{correlation:.2f}", f"{cost:.0f}"
