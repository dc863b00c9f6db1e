"""What is measured: each method, with the sets that it runs on, and the stamp of its recipe."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from benchmarks.accuracy import recipe
from benchmarks.events import rival
from benchmarks.events.sets import SPECS, EventSet
from tabtransformer.data.arrays import frame_columns
from tabtransformer.features.encoding import frame_ids
from tabtransformer.finetuning.fit import fine_tune
from tabtransformer.finetuning.in_memory import new_backbone, vocabulary_of
from tabtransformer.labels.target import Examples, Target
from tabtransformer.related import fit_relations, related_columns
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import HeadSettings, PretrainSettings
from tabtransformer.storage import formats

REVISION = 1  # raise it when code changes the scores, and no setting or listed constant does
SIZES = (200, 1000)  # of unlabeled rows, beside all of them
# The constants that shape a result: each line has a module, and then some of its names.
_FEATURES = (
    "related.planning SHORTEST_GAPS LONGEST_SHARE SCALE_STEP MOST_SCALES FEW_VALUES MOST_SHARES",
    "related.planning LEAST_EVENTS MOST_LAST_VALUES MOST_NAMES MOST_MIXES LEAST_MIXED_KEYS",
    "related.planning LEAST_EXPLAINED STEADY_SHARE SAME_RANKS PERIODS LEAST_IN_PERIOD",
    "related.planning CALENDAR_SHARE LEAST_JUDGED OF_EVENTS OF_NUMBER OF_VALUE",
    "related.mixes DIRECTIONS MOST_TERMS LEAST_KEYS LEAST_COVERED LEAST_PHRASES",
    "related.summaries MOST_OUTPUTS MOST_TOKENS JUDGED_ROWS",
    "related.accumulators PRIOR_EVENTS",
    "features.builder MOST_SUMMARY_TOKENS MIX_TOKENS",
)
_HEAD = ("heads.gp.posterior RIVALS OCCASIONS_POWER SUMMARIES_PER_OWN BALANCE MOST_BALANCE",)


def _digest(constants: tuple[str, ...]) -> str:
    values = sorted(
        (name, getattr(import_module(f"tabtransformer.{module}"), name))
        for module, *names in map(str.split, constants)
        for name in names
    )
    return formats.digest(REVISION, recipe.stamp("default"), values)


def stamp() -> str:
    """Return a digest of the default recipe, and of how summaries are made and weighed."""
    return _digest(_FEATURES + _HEAD)


# Takes a set, the work folder, a label, and the places of the labeled and the scored rows.
# Returns a score for each scored row, which is higher for the class 1.
Predict = Callable[[EventSet, Path, str, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Product:
    """The product with its default settings: its features, its pretraining and its head."""

    has_events: bool = True
    is_long: bool = False
    unlabeled: int | None = None  # rows to fit the features and to pretrain on; None for all
    is_pretrained: bool = True

    def __call__(
        self, events: EventSet, work: Path, label: str, labeled: np.ndarray, scored: np.ndarray
    ) -> np.ndarray:
        backbone, ids = prepared(self, events, work)
        labels = events.labels(label)[labeled]
        target = Target.infer(pl.Series(labels), label)
        model = fine_tune(backbone, target, Examples(ids[labeled], labels), HeadSettings(), 0)
        return model.predict_encoded(ids[scored])[:, 1]


@lru_cache(maxsize=1)
def prepared(product: Product, events: EventSet, work: Path) -> tuple[Backbone, np.ndarray]:
    """Return a backbone, which is kept in `work`, and the ids of all the set's rows."""
    events, spec = replace(events, is_long=product.is_long), events.spec
    known, relations = events.unlabeled(product.unlabeled), None
    columns = frame_columns(events.rows, [c for c in events.rows.columns if c != spec.key])
    if product.has_events:
        rows, tables = events.rows, events.tables
        relations = fit_relations(rows[known], spec.links, tables, spec.as_of, label=None)
        columns |= related_columns(rows, relations, tables, spec.as_of)
    unlabeled = {name: cells.take(known) for name, cells in columns.items()}
    vocabulary = vocabulary_of(unlabeled, events.name, None, relations)
    if not product.is_pretrained:
        return new_backbone(vocabulary, None, 0, 0), frame_ids(columns, vocabulary)
    kept = work / f"{events.name}-{formats.digest(_digest(_FEATURES), vocabulary.digest)}"
    if not (kept / "done").exists():
        tokens, began = vocabulary.for_pretraining(), time.perf_counter()
        trained = new_backbone(tokens, frame_ids(unlabeled, tokens), PretrainSettings().steps, 0)
        trained.with_vocabulary(vocabulary).save(kept / "backbone")
        (kept / "done").touch()
        seconds = time.perf_counter() - began
        print(f"Pretrained {len(tokens.features)} tokens in {seconds:.0f} s", file=sys.stderr)
    return Backbone.load(kept / "backbone"), frame_ids(columns, vocabulary)


@lru_cache(maxsize=1)
def _deep_features(events: EventSet, work: Path) -> pd.DataFrame:
    python = Path(os.environ.get("FEATURETOOLS_PYTHON", sys.executable))
    return rival.features_of(events, work / "featuretools" / events.name, python)


def _catboost(
    events: EventSet, work: Path, label: str, labeled: np.ndarray, scored: np.ndarray
) -> np.ndarray:
    return rival.catboost(_deep_features(events, work), events.labels(label), labeled, scored)


@dataclass(frozen=True)
class Method:
    predict: Predict
    sets: tuple[str, ...] = tuple(SPECS)
    stamp: Callable[[], str] = stamp


METHODS = {
    "model": Method(Product()),
    "long": Method(Product(is_long=True), ("icu",)),
    # A household's own row has only its key.
    "own_row": Method(
        Product(has_events=False), tuple(name for name in SPECS if name != "journey")
    ),
    "featuretools": Method(_catboost, stamp=lambda: "featuretools-1.31"),
    "untrained": Method(Product(is_pretrained=False)),
    **{f"unlabeled_{size}": Method(Product(unlabeled=size)) for size in SIZES},
}
