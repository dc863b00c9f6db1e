"""The memory and the time of `predict`, `impute` and `audit`, as their input grows tenfold."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.scale import command
from tabtransformer import TabTransformerClassifier
from tabtransformer.evaluation import speed

SIZES = 200_000, 2_000_000
CLEANED = 100_000, 1_000_000


def growth(table: Path) -> str:
    rows = pl.scan_parquet(table / "*.parquet").head(max(SIZES)).collect()
    labeled, lines = rows[:500], []
    model = TabTransformerClassifier(pretrain_steps=1)
    model.fit(labeled, (labeled["whole_0"] > 1).alias("label"), unlabeled=rows[:100_000])
    with tempfile.TemporaryDirectory() as name:
        model.model_.save((folder := Path(name)) / "model")
        for form in ("parquet", "csv"):
            for size in SIZES:
                source, output = folder / f"rows.{form}", folder / f"scores.{form}"
                if form == "csv":
                    rows[:size].write_csv(source)
                else:
                    rows[:size].write_parquet(source, row_group_size=size)
                arguments = folder / "model", source, output, "--keep=id"
                done = command.run("predict", *arguments, weigh_every=1)
                figures = f"{done.seconds:.0f}", f"{done.peak_bytes / 1e9:.2f}"
                lines.append([f"{size:,} rows, {form} to {form}", *figures])
    return speed.table(("predict", "Seconds", "Peak GB"), lines)


def cleaning(table: Path) -> str:
    """Run the three commands on the same rows, in which a twentieth of the cells are gaps."""
    rows, lines = pl.scan_parquet(table / "*.parquet").head(max(CLEANED)).collect(), []
    model = TabTransformerClassifier(ignore=["id"], pretrain_steps=600)
    model.fit(rows[:500], (rows[:500]["whole_0"] > 1).alias("label"), unlabeled=rows[:100_000])
    is_kept = np.random.RandomState(0).rand(rows.width, len(rows)) > 0.05
    rows = rows.select(
        pl.when(pl.Series(own)).then(n) for n, own in zip(rows.columns, is_kept, strict=True)
    )
    with tempfile.TemporaryDirectory() as name:
        model.model_.save((folder := Path(name)) / "model")
        model.backbone_.save(folder / "backbone")
        for size in CLEANED:
            rows[:size].write_parquet(source := folder / "rows.parquet")
            for job, stored in {
                "predict": "model",
                "impute": "backbone",
                "audit": "backbone",
            }.items():
                output = folder / f"{job}-{size}.parquet"
                done = command.run(job, folder / stored, source, output, weigh_every=1)
                lines.append(
                    [job, f"{size:,}", f"{done.seconds:.1f}", f"{done.peak_bytes / 1e9:.2f}"]
                )
    return speed.table(("Command", "Rows", "Seconds", "Peak GB"), lines)
