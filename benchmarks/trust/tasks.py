"""Labels that the benchmark lacks: generated ones, and other columns of its tables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from benchmarks.trust.tables import Tables
from tabtransformer.data.arrays import frame_columns
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.kinds import ROLES
from tabtransformer.finetuning.fit import fine_tune
from tabtransformer.finetuning.in_memory import new_backbone, vocabulary_of
from tabtransformer.labels.splits import draw_order
from tabtransformer.labels.target import MOST_CLASSES, Examples, Target
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.settings import HeadSettings

POOL_ROWS, SCORED_ROWS = 20_000, 2000
LEAST_CLASS_ROWS = 20

Generator = Callable[[np.random.RandomState, int], tuple[pl.DataFrame, np.ndarray]]


@dataclass(frozen=True)
class Task:
    """Labels are class numbers or floats. The encoders are untrained."""

    name: str
    pool: pl.DataFrame
    labels: np.ndarray
    scored: pl.DataFrame
    truth: np.ndarray
    roles: dict[str, list[str]]

    @cached_property
    def backbone(self) -> Backbone:
        columns = frame_columns(self.pool, self.pool.columns)
        return new_backbone(vocabulary_of(columns, self.name, None, None, **self.roles), None, 0, 0)

    @property
    def classes(self) -> int:
        return 0 if self.labels.dtype.kind == "f" else int(self.labels.max()) + 1

    def draw(self, budget: int, seed: int) -> Examples:
        """Classes are drawn as the pipeline draws them, and values at random."""
        shuffled = np.random.RandomState(seed).permutation(len(self.labels))
        rows = (draw_order(self.labels, seed) if self.classes else shuffled)[:budget]
        return Examples(frame_ids(self.pool[rows], self.backbone.vocabulary), self.labels[rows])

    def model(self, train: Examples) -> Model:
        target = Target("y", list(range(self.classes)), 0 if self.classes == 2 else None)
        return fine_tune(self.backbone, target, train, HeadSettings(), 0)


def generated(name: str, generator: Generator, tables: Tables, count: int = SCORED_ROWS) -> Task:
    """A trial has other tables than the published run."""
    random = np.random.RandomState(tables.scored == "test")
    rows, labels = generator(random, POOL_ROWS + count)
    pool, scored = slice(POOL_ROWS), slice(POOL_ROWS, None)
    return Task(name, rows[pool], labels[pool], rows[scored], labels[scored], {})


def of_column(tables: Tables, table: str, column: str, as_classes: bool = False) -> Task:
    """As classes, the column's commonest values are kept, and the rows of others left out."""
    split = tables.split(table)
    pool, scored = (split.rows(n).drop_nulls(column) for n in ("train", tables.scored))
    pool, label = pool[:POOL_ROWS], pl.col(column).cast(pl.Float64)
    if as_classes:
        counts = pool[column].value_counts().sort("count", column, descending=True)
        kept = counts.filter(pl.col("count") >= LEAST_CLASS_ROWS)[column][:MOST_CLASSES]
        pool, scored = (
            rows.filter(pl.col(column).is_in(kept.implode())) for rows in (pool, scored)
        )
        label = pl.col(column).replace_strict(kept, range(len(kept)), return_dtype=pl.Int64)
    scored, others = scored[:SCORED_ROWS], {column, split.spec["label"], *split.text_columns}
    labels, truth = (rows.select(label).to_series().to_numpy() for rows in (pool, scored))
    roles = {r: [n for n in split.spec[r] if n not in others] for r in ROLES if r in split.spec}
    return Task(f"{table}, {column}", pool.drop(others), labels, scored.drop(others), truth, roles)
