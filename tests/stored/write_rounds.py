"""Write a release's rounds of labels into a new folder: write_rounds.py FOLDER, with that release.

Each row's label is its own number, so that a label on another row shows.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl

from tabtransformer import TabTransformerRegressor
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.select import select

PIPELINE = "name: t\ndata: {unlabeled: shards, labeled: labels, label: y, task: regression}\n"


def main(folder):
    random = np.random.RandomState(0)
    rows = pl.DataFrame(
        {
            "id": [f"00{number}" for number in range(100)],
            "sign": random.choice(["+", "-x", "b"], 100),
            "spend": random.lognormal(size=100).round(3),
        }
    )
    (folder / "shards").mkdir(parents=True)
    os.chdir(folder)
    rows.write_parquet("shards/rows.parquet")
    Path("p.yaml").write_text(PIPELINE)
    with tempfile.TemporaryDirectory() as scratch:
        fitted = TabTransformerRegressor(ignore=["id"]).fit(rows, random.randn(100))
        fitted.backbone_.save(scratch)
        pipeline = load_pipeline("p.yaml", [f"finetune.backbone={scratch}", f"workdir={scratch}"])
        select(pipeline, 12, 0, "labels/1.xlsx")
        book = openpyxl.load_workbook("labels/1.xlsx")
        header, *lines = book["rows"].rows
        names = [cell.value for cell in header]
        for line in lines:
            line[names.index("y")].value = int(line[names.index("id")].value)
        book.save("labels/1.xlsx")
        select(pipeline, 5, 8, "labels/2.csv")
    second = pl.read_csv("labels/2.csv", infer_schema=False)
    second.with_columns(y=pl.col("id").cast(int)).write_csv("labels/2.csv")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
