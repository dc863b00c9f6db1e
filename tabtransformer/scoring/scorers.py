"""Scorers, which turn ids into a command's output columns.

Streaming, Ray, GPUs and resuming work for any of them. To add a scoring command, subclass `Scorer`
here, write the command in cli/scoring.py, and list it in cli/__init__.py.
"""

import copy
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.backbone.runtime import in_batches
from tabtransformer.data.values import Columns, as_series, as_written, lists_as_text
from tabtransformer.features.kinds.summaries import Mix
from tabtransformer.scoring.model import Model

if TYPE_CHECKING:
    from tabtransformer.scoring.backbone import Backbone

LEVEL = 0.9  # of the intervals
LONGEST_VALUE = 200  # characters of a cell that is given as a reason
EMBEDDINGS = "tabtransformer.embeddings"  # the key of their record in a parquet footer

Loaded = TypeVar("Loaded", bound="Backbone | Model")


@dataclass(frozen=True)
class Scorer(ABC, Generic[Loaded]):
    """What a command computes for each row. A subclass's fields travel to a Ray job as JSON."""

    source: Loaded
    device: str = field(default="cpu", kw_only=True)

    @abstractmethod
    def columns(self, ids: np.ndarray, cells: Columns) -> pa.Table:
        """Return a row of output for each row of ids. `cells` has the rows' raw values.

        It is first called with no rows and no cells, for its schema and for any refusal.
        """

    @property
    def options(self) -> dict[str, Any]:
        """The command's own options. An output folder resumes only with the same ones."""
        own = (each.name for each in fields(self) if each.name not in ("source", "device"))
        return {name: getattr(self, name) for name in own}

    def save(self, folder: Path) -> None:
        """Write what a job needs besides the `options`."""
        self.source.save(folder)

    @classmethod
    def rebuilt(cls, source: Loaded, folder: str, options: Mapping[str, Any]) -> Self:
        """Return the scorer that was saved in a folder, whose source is loaded already."""
        return cls(source, **options)

    @property
    def labels(self) -> list[str]:
        """The columns in which people may have entered labels into an earlier output."""
        return []

    @property
    def footer(self) -> dict[str, str]:
        """What a parquet output records of how it was made."""
        return {}

    def sums(self, columns: pa.Table) -> dict[str, float]:
        """Return numbers about one batch's output, which are added up for `warnings`."""
        return {}

    def warnings(self, rows: int, sums: Counter[str]) -> Iterator[str]:
        """Yield what the user should know of the whole output."""
        return iter(())

    @cached_property
    def on_device(self) -> Loaded:
        """The source or, for a GPU, a copy whose network is on it."""
        if self.device == "cpu":
            return self.source
        moved = copy.deepcopy(self.source)
        moved.network.to(self.device)
        return moved

    def schema(self) -> pa.Schema:
        return self.columns(np.zeros((0, len(self.source.vocabulary.names)), np.int32), {}).schema


@dataclass(frozen=True)
class Embeddings(Scorer["Backbone"]):
    """Each row's embedding, as one column."""

    width: int | None = None  # None for the whole one
    origin: Mapping[str, str] = field(default_factory=dict)  # its `backbone`, and any `model`
    in_each_row: bool = False  # whether columns repeat the record, since text has no footer

    @property
    def record(self) -> dict[str, Any]:
        return {**self.origin, "masked": list(self.source.vocabulary.unused)}

    @property
    def footer(self) -> dict[str, str]:
        return {EMBEDDINGS: json.dumps(self.record, ensure_ascii=False)}

    def columns(self, ids: np.ndarray, cells: Columns) -> pa.Table:
        rows = in_batches(self.on_device.embedder(self.width), ids)
        columns = {"embedding": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])}
        for key, own in self.record.items() if self.in_each_row else ():
            text = own if isinstance(own, str) else json.dumps(own, ensure_ascii=False)
            columns[f"_{key}"] = pa.repeat(text, len(ids))
        return pa.table(columns)


@dataclass(frozen=True)
class Predictor(Scorer[Model]):
    """Each row's prediction and, on request, its interval and reasons. Those stay on the CPU."""

    interval: bool = False
    reasons: int = 0

    def columns(self, ids: np.ndarray, cells: Columns) -> pa.Table:
        table = self.on_device.output_table(ids)
        columns = dict(zip(table.column_names, table.columns, strict=True))
        if self.interval:
            name = "probability" if self.source.target.classes else "prediction"
            low, high = self.source.interval_encoded(ids, LEVEL, cells).T
            columns |= {f"{name}_low": pa.array(low), f"{name}_high": pa.array(high)}
        return pa.table(columns | (self._reasons(ids, cells) if self.reasons else {}))

    def _reasons(self, ids: np.ndarray, cells: Columns) -> dict[str, pa.Array]:
        """Return the name, value and effect of the columns that move each row's score most.

        A mix has no value: its directions would tell a reader nothing.
        """
        names, parts = self.source.vocabulary.columns, self.source.explain_encoded(ids)
        roles, unsaid = self.source.vocabulary.roles, pl.Series([None] * len(ids), dtype=pl.String)
        texts = pl.concat(
            unsaid if roles[n] == Mix.role else shown(as_written(cells, n) if cells else [])
            for n in names
        ).to_arrow()
        ranked, rows = np.argsort(-np.abs(parts), axis=1, kind="stable"), np.arange(len(ids))
        columns = {}
        for rank, places in enumerate(ranked.T[: self.reasons], start=1):
            columns[f"reason_{rank}"] = pa.array(names).take(places)
            columns[f"reason_{rank}_value"] = texts.take(places * len(ids) + rows).cast(pa.string())
            columns[f"reason_{rank}_effect"] = pa.array(parts[rows, places])
        return columns

    @property
    def labels(self) -> list[str]:
        return [self.source.target.name]

    def sums(self, columns: pa.Table) -> dict[str, float]:
        if self.source.target.positive is None or self.source.only_ranks:
            return {}
        chances = columns["probability"].to_numpy()
        return {"flagged": (chances > 0.5).sum(), "expected": chances.sum()}

    def warnings(self, rows: int, sums: Counter[str]) -> Iterator[str]:
        """Warn if a model with no threshold hardly ever predicts its positive class."""
        if self.source.only_ranks:
            return
        flagged, expected, target = sums["flagged"], sums["expected"], self.source.target
        is_silent = flagged <= expected / 50 and (expected >= 2 or rows >= 100)
        if is_silent and self.source.threshold is None and target.positive is not None:
            yield (
                f"The model {'hardly ever' if flagged else 'never'} predicts "
                f"{target.positive_class!r}: {flagged:,} of {rows:,} rows reach the threshold of a "
                f"half, though it expects about {expected:,.1f} such rows. Rank them by "
                "`probability`, set finetune.threshold, or give `predict --threshold`."
            )


def shown(cells: Any) -> pl.Series:
    """Return cells as text for people to read."""
    values = lists_as_text(as_series(cells))
    text = values.dt.to_string("iso") if values.dtype == pl.Duration else values.cast(pl.String)
    return text.str.head(LONGEST_VALUE)
