"""The columns that `predict --interval` and `--explain` add."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from tabtransformer.scoring.model import Model
from tabtransformer.table.values import Columns, as_series, as_written

LEVEL, LONGEST_VALUE = 0.9, 200


@dataclass(frozen=True)
class Extras:
    interval: bool = False
    reasons: int = 0

    def columns(self, model: Model, batch: Columns | None, ids: np.ndarray) -> dict[str, pa.Array]:
        """With no rows there need be no batch."""
        columns: dict[str, pa.Array] = {}
        if self.interval:
            name = "probability" if model.target.classes else "prediction"
            low, high = model.interval_encoded(ids, LEVEL, batch).T
            columns |= {f"{name}_low": pa.array(low), f"{name}_high": pa.array(high)}
        return columns | (self._reasons(model, batch, ids) if self.reasons else {})

    def _reasons(self, model: Model, batch: Columns | None, ids: np.ndarray) -> dict[str, pa.Array]:
        names, parts = model.vocabulary.columns, model.explain_encoded(ids)
        cells = pl.concat(_text(batch, name) for name in names).to_arrow()
        ranked, rows = np.argsort(-np.abs(parts), axis=1, kind="stable"), np.arange(len(ids))
        columns = {}
        for rank, places in enumerate(ranked.T[: self.reasons], start=1):
            columns[f"reason_{rank}"] = pa.array(names).take(places)
            columns[f"reason_{rank}_value"] = cells.take(places * len(ids) + rows).cast(pa.string())
            columns[f"reason_{rank}_effect"] = pa.array(parts[rows, places])
        return columns


def _text(batch: Columns | None, name: str) -> pl.Series:
    cells = as_series(as_written(batch, name) if batch else [])
    text = cells.dt.to_string("iso") if cells.dtype == pl.Duration else cells.cast(pl.String)
    return text.str.head(LONGEST_VALUE)
