"""A short pretraining on a lake in time order, against the same rows shuffled beforehand."""

import re
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.scale import command

DAYS, ROWS_A_DAY, COLUMNS, VALUES = 60, 20_000, 8, 30
STEPS, SEEDS = 400, (0, 1, 2)


def _day(day: int) -> pl.DataFrame:
    """Each column has a usual value on each day, from which a row's segment and noise move it."""
    random = np.random.default_rng(day)
    usual = random.integers(VALUES, size=COLUMNS)
    segment = random.integers(2, size=(ROWS_A_DAY, 1))
    values = (usual + segment + random.poisson(0.2, (ROWS_A_DAY, COLUMNS))) % VALUES
    return pl.from_numpy(values).select(("value " + pl.all().cast(pl.String)).name.keep())


def write(folder: Path) -> tuple[Path, Path]:
    """Return the folders of the daily shards, and of the same rows shuffled."""
    rows = pl.concat(map(_day, range(DAYS)))
    tables = {
        folder / "days": rows,
        folder / "days-shuffled": rows.sample(len(rows), shuffle=True, seed=0),
    }
    for table, own in tables.items():
        table.mkdir(parents=True, exist_ok=True)
        for day, shard in enumerate(own.iter_slices(ROWS_A_DAY)):
            shard.write_parquet(table / f"{day:02}.parquet")
    by_day, shuffled = tables
    return by_day, shuffled


def held_out_losses(file: Path, seed: int) -> np.ndarray:
    """Return the last ones of MLM and of RTD."""
    log = command.run("pretrain", file, f"pretrain.steps={STEPS}", f"seed={seed}").log
    return np.array(re.findall(r"held out ([\d.]+)", log)[-2:], float)
