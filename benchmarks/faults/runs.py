"""One pretraining on the stack, over however many jobs it takes."""

import io
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
import psutil

from infra.stack import BUCKET, Stack
from tabtransformer import load_backbone
from tabtransformer.cluster.jobs import Jobs, exit_status
from tabtransformer.pipeline.config import Pipeline, open_experiment
from tabtransformer.pipeline.submit import start_job
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.storage import fs

PATIENCE_SECONDS = 600


class Broken(Exception):
    """A promise was not kept."""


def expect(holds: object, promise: str) -> None:
    if not holds:
        raise Broken(promise)


def write_table(folder: str, rows: int = 60_000, columns: int = 12, shards: int = 6) -> None:
    """Write columns that each show one hidden segment, with noise."""
    random = np.random.RandomState(0)
    values = random.randint(8, size=(rows, 1)) + random.poisson(0.4, size=(rows, columns))
    table = pl.from_numpy(values).cast(pl.String)
    for index, shard in enumerate(table.iter_slices(rows // shards)):
        shard.write_parquet(content := io.BytesIO(), row_group_size=2_500)
        fs.write(f"{folder}/{index}.parquet", content.getvalue())


class Run:
    def __init__(self, stack: Stack, template: Pipeline, name: str) -> None:
        self.stack, self.jobs = stack, Jobs(stack.url("jobs"))
        own = {"name": name, "workdir": f"s3://{BUCKET}/runs/{name}"}
        self.pipeline = template.model_copy(update=own)
        self.started: list[str] = []

    def start(self, **compute: Any) -> str:
        changed = {"compute": replace(self.pipeline.compute, **compute)}
        pipeline = self.pipeline.model_copy(update=changed)
        self.started.append(start_job(self.jobs, pipeline, "pretrain", ["job", "pretrain"]))
        return self.started[-1]

    def log(self, job: str | None = None) -> str:
        logs = (self.jobs.log(each) for each in ([job] if job else self.started))
        return "".join(f"{line}\n" for each in logs for line in each.progress)

    def until(self, holds: Callable[[], object]) -> None:
        """Wait for something that must happen while the latest job runs."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not holds():
            is_running = not self.jobs.details(self.started[-1]).status.is_terminal()
            expect(is_running or holds(), "the job ended too early")
            expect(time.monotonic() < deadline, "the job hangs")
            time.sleep(0.25)

    def until_step(self, step: int) -> None:
        """Wait until the latest set of workers has passed a step."""

        def is_past() -> bool:
            since_restart = self.log(self.started[-1]).rpartition("resuming after")[2]
            return any(int(n) >= step for n in re.findall(r"step (\d+)/", since_restart))

        self.until(is_past)

    def status(self, job: str) -> int:
        self.until(lambda: self.jobs.details(job).status.is_terminal())
        return exit_status(self.jobs.details(job))

    def processes(self, server: str, title: str) -> list[psutil.Process]:
        """Return those of a server's own processes whose command holds a text."""
        found = []
        for process in self.stack.servers[server].tree():
            with suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def steps_lost(self) -> list[int]:
        """For each time that workers started again, the logged steps that they had to repeat."""
        lost, reached = [], None
        for line in self.log().splitlines():
            if logged := re.search(r"step (\d+)/", line):
                reached = int(logged[1])
            elif reached is not None and ("steps of" in line or "Restarting" in line):
                resumed = re.search(r"resuming after step (\d+)", line)
                start = int(resumed[1]) if resumed else 0
                lost.append(max(0, reached - start))
                reached = start
        return lost

    def never_rewound(self) -> bool:
        attempts = re.split("Restarting|steps of", self.log())
        logged = [list(map(int, re.findall(r"step (\d+)/", each))) for each in attempts]
        return all(steps == sorted(set(steps)) for steps in logged)

    def backbone(self) -> Backbone:
        """Wait for the latest job, and return the one version that all the jobs registered."""
        expect(self.status(self.started[-1]) == 0, "the last job failed")
        latest = open_experiment(self.pipeline).store.latest(self.pipeline.backbone_name)
        expect(latest and latest.number == 1, "there is not exactly one version")
        return load_backbone(f"models:/{self.pipeline.backbone_name}/1")
