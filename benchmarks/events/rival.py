"""What a user might do instead: CatBoost on the features that featuretools makes of the events."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from benchmarks.events.sets import BUDGETS, DRAWS, EventSet

SCRIPT = Path(__file__).with_name("deep_features.py")


def _as_time(cells: pl.Series) -> pl.Series:
    """featuretools' primitives need real times, so a number counts as so many days."""
    if cells.dtype.is_numeric():
        return pl.from_epoch(cells.cast(pl.Int64), "d").cast(pl.Datetime("ns"))
    cells = cells.str.to_datetime() if cells.dtype == pl.String else cells
    return cells.cast(pl.Datetime("ns")).dt.replace_time_zone(None)


def features_of(own: EventSet, folder: Path, python: Path) -> pd.DataFrame:
    """Return the features of the rows that are drawn or scored, by their places.

    `python` has featuretools. The features are kept in `folder`.
    """
    spec, file = own.spec, folder / "features.parquet"
    drawn = [own.draw(n, b, d) for n in spec.labels for b in BUDGETS for d in range(DRAWS)]
    places = np.unique(np.concatenate([*drawn, *map(own.scored, spec.labels)]))
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        rows, links = own.rows[places], {}
        cut_offs = rows.get_column(str(spec.as_of), default=pl.Series([spec.as_of] * len(rows)))
        rows = rows.drop(str(spec.as_of), strict=False).with_columns(cut_off=_as_time(cut_offs))
        rows.write_parquet(folder / "rows.parquet")
        for name, link in spec.links.items():
            (by,), table = link.by, own.tables[name]
            if link.time:
                table = table.with_columns(_as_time(table[link.time])).join(rows, by, "semi")
            table.write_parquet(folder / f"{name}.parquet")
            links[name] = {"by": by, "time": link.time, "of": link.of}
        (folder / "links.json").write_text(json.dumps(links))
        subprocess.run([python, "-P", SCRIPT, folder], check=True)
    features = pd.read_parquet(file).sort_index().set_axis(places)
    return features.drop(columns=spec.key, errors="ignore")


def catboost(
    features: pd.DataFrame, labels: np.ndarray, draw: np.ndarray, scored: np.ndarray
) -> np.ndarray:
    """Return the scored rows' probabilities, from the trees that the report's baseline has."""
    from catboost import CatBoostClassifier

    texts = features.select_dtypes(exclude="number").columns
    rows = features.drop(columns=texts).astype(float).replace([np.inf, -np.inf], np.nan)
    rows = rows.join(features[texts].astype(object).fillna("").astype(str))
    trees = CatBoostClassifier(
        300,
        0.03,
        cat_features=list(texts),
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    )
    return trees.fit(rows.loc[draw], labels[draw]).predict_proba(rows.loc[scored])[:, 1]
