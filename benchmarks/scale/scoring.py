"""The memory and the time of `predict`, as its input grows tenfold."""

import tempfile
from pathlib import Path

import polars as pl

from benchmarks.scale import command
from tabtransformer import TabTransformerClassifier
from tabtransformer.evaluation import speed

SIZES = 200_000, 2_000_000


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
