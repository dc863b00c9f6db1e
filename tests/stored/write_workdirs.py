"""Store a finished and an interrupted run: python tests/stored/write_workdirs.py FOLDER.

Only public commands are used, so any release can run this. It needs a `/tmp/churn` of its own.
"""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

ORIGIN = Path("/tmp/churn")  # MLflow's database holds absolute paths
ARCHIVE = "workdirs.tar.xz"
COMMAND = [sys.executable, "-m", "tabtransformer"]
PIPELINE = """\
name: churn
data:
  unlabeled: shards
  labeled: labeled.csv
  test: test.csv
  label: churned
  numeric: [seats]
  ignore: [notes]
model: {width: 16, layers: 1, heads: 2}
pretrain: {steps: 40, batch_size: 16384, log_every: 10, checkpoint_every: 10, shuffle_rows: 9999}
finetune: {budgets: [30]}
report: {draws: 1, baselines: [linear]}
compute: {precision: fp32, cpus_per_worker: 1}
"""


def customers(rows, seed):
    random = np.random.RandomState(seed)
    segment = random.randint(4, size=rows)
    hours = 24 * random.randint(90, size=rows) + 6 * segment
    return pl.DataFrame(
        {
            "id": [f"c{seed}-{row}" for row in range(rows)],
            "plan": np.array(["basic", "plus", "pro", "team"])[segment],
            "region": segment + random.randint(3, size=rows),
            "seats": 1 + random.randint(3, size=rows),
            "spend": np.exp(segment + random.randn(rows) / 2).round(1),
            "joined": [datetime(2025, 1, 1) + timedelta(hours=int(hour)) for hour in hours],
            "notes": "none",
            "churned": np.where(random.rand(rows) < 0.1 + 0.8 * (segment == 1), "yes", "no"),
        }
    )


def write_tables():
    Path("shards").mkdir()
    customers(400, 0).write_parquet("shards/a.parquet", row_group_size=150)
    customers(200, 1).write_csv("shards/b.csv")
    customers(60, 2).write_csv("labeled.csv")
    customers(40, 3).write_csv("test.csv")
    for shard in Path("shards").iterdir():  # whole seconds, which every file system keeps
        os.utime(shard, (1_750_000_000, 1_750_000_000))
    Path("pipeline.yaml").write_text(PIPELINE)


def run_and_interrupt():
    subprocess.run([*COMMAND, "run", "pipeline.yaml", "workdir=finished"], check=True)
    store = f"--tracking-uri=sqlite:///{ORIGIN}/finished/mlflow.db"
    for command, model in (("predict", "churn-30"), ("embed", "churn-backbone")):
        arguments = [command, f"models:/{model}/1", "test.csv", f"{command}.parquet", store]
        subprocess.run([*COMMAND, *arguments], check=True)
    command = [*COMMAND, "run", "pipeline.yaml", "workdir=interrupted"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        for line in run.stderr:
            if "step 10/" in line:
                run.terminate()
    assert run.returncode == 128 + signal.SIGTERM


def pack(archive):
    """Leave out the logs, the logged models' code and the page: nothing reads them again."""
    for database in ORIGIN.glob("*/mlflow.db"):
        with closing(sqlite3.connect(database)) as connection:
            database.with_suffix(".sql").write_text("\n".join(connection.iterdump()))

    def kept(member):
        left_out = ("logs", "code", "mlflow.db", "report.html")
        return None if Path(member.name).name in left_out else member

    with tarfile.open(archive, "w:xz") as tar:
        tar.add(ORIGIN, ".", filter=kept)


def unpack(archive, folder):
    """Put the project in another folder, as if it had been moved there."""
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    for dump in folder.glob("*/mlflow.sql"):
        with closing(sqlite3.connect(dump.with_suffix(".db"))) as connection:
            connection.executescript(dump.read_text())


if __name__ == "__main__":
    archive = Path(sys.argv[1], ARCHIVE).absolute()
    ORIGIN.mkdir()
    os.chdir(ORIGIN)
    try:
        write_tables()
        run_and_interrupt()
        pack(archive)
    finally:
        shutil.rmtree(ORIGIN)
