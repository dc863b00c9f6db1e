"""Deep feature synthesis on a folder of tables. It runs in a Python that has featuretools.

The folder has `rows.parquet`, with each row's `cut_off`, a file per related table, and
`links.json`. The result is `features.parquet`, with a row for each of those rows.
"""

import json
import sys
import warnings
from pathlib import Path
from typing import Any

import featuretools
import pandas as pd

# featuretools' own defaults, and those of its primitives that look at time.
PRIMITIVES = ["sum", "std", "max", "skew", "min", "mean", "count", "percent_true", "num_unique"]
PRIMITIVES += ["mode", "last", "trend", "time_since_last", "time_since_first", "avg_time_between"]


def _add(tables: Any, name: str, frame: pd.DataFrame, index: str, time: str | None = None) -> None:
    # featuretools infers types from a sample, and would drop rare categories or fail on a fraction.
    types = dict.fromkeys(frame.select_dtypes("object"), "Categorical")
    types |= dict.fromkeys(frame.select_dtypes("float32"), "Double")
    tables.add_dataframe(frame, name, index, types, None, index not in frame, time)


def synthesise(folder: Path) -> pd.DataFrame:
    links = json.loads((folder / "links.json").read_text())
    rows = pd.read_parquet(folder / "rows.parquet").rename_axis("row").reset_index()
    cut_offs = rows[["row"]].assign(time=rows.pop("cut_off"))
    _add(tables := featuretools.EntitySet(), "rows", rows, "row")
    for name, link in links.items():
        by, frame = link["by"], pd.read_parquet(folder / f"{name}.parquet")
        if not link["time"]:
            _add(tables, name, frame, by)
            tables.add_relationship(name, by, link["of"] or "rows", by)
            continue
        _add(tables, name, frame, f"{name}_row", link["time"])
        if (
            keys := f"{by}_keys"
        ) not in tables.dataframe_dict:  # what rows and events have in common
            _add(tables, keys, rows[[by]].drop_duplicates(), by)
            tables.add_relationship(keys, by, "rows", by)
        tables.add_relationship(keys, by, name, by)
    defined = featuretools.dfs(
        entityset=tables,
        target_dataframe_name="rows",
        agg_primitives=PRIMITIVES,
        trans_primitives=[],
        max_depth=3,
        features_only=True,
    )
    # The summaries of other rows of the main table would depend on which rows were asked for.
    defined = [each for each in defined if "(rows" not in each.get_name()]
    # With a cut-off per row, all history says little and takes hours. The last day does better.
    window = "1 day" if cut_offs["time"].nunique() > 1 else None
    return featuretools.calculate_feature_matrix(
        defined, tables, cut_offs, training_window=window, include_cutoff_time=False
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    synthesise(folder := Path(sys.argv[1])).to_parquet(folder / "features.parquet")
