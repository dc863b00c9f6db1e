"""Other packages, from files to a scored table: python rivals.py NAME SPEC LABELED ROWS OUTPUT.

It imports nothing of ours, so it runs in their own environments too.
"""

import json
import sys
import tempfile
from typing import Any

import pandas as pd


def for_catboost(rows: Any, spec: dict[str, Any]) -> pd.DataFrame:
    """It takes no missing category, and no fraction as one."""
    frame = rows if isinstance(rows, pd.DataFrame) else rows.to_pandas()
    wrong = [n for n in spec["categorical"] if frame[n].hasnans or frame[n].dtype.kind == "f"]
    frame = frame.assign(**{name: frame[name].astype(str).fillna("") for name in wrong})
    return frame[spec["categorical"] + spec["numeric"]]


def catboost_on(labeled: Any, label: str, spec: dict[str, Any]) -> Any:
    """With its own defaults."""
    from catboost import CatBoostClassifier

    trees = CatBoostClassifier(
        cat_features=spec["categorical"], verbose=False, allow_writing_files=False
    )
    return trees.fit(for_catboost(labeled, spec), labeled[label].to_numpy())


def main(name: str, spec_json: str, labeled_file: str, rows_file: str, output: str) -> None:
    spec = json.loads(spec_json)
    labeled, rows, label = pd.read_parquet(labeled_file), pd.read_parquet(rows_file), spec["label"]
    if name == "CatBoost":
        chances = catboost_on(labeled, label, spec).predict_proba(for_catboost(rows, spec))
    else:
        from autogluon.tabular import TabularPredictor

        with tempfile.TemporaryDirectory() as folder:
            predictor = TabularPredictor(label, eval_metric="roc_auc", path=folder, verbosity=0)
            chances = (
                predictor.fit(labeled)
                .predict_proba(rows)[sorted(labeled[label].unique())]
                .to_numpy()
            )
    pd.DataFrame({"probability": chances[:, 1]}).to_parquet(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
