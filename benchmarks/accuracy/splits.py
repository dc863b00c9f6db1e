"""A benchmark table's split, and its backbones, made with the public commands."""

import json
import runpy
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from benchmarks.accuracy.recipe import stamp
from benchmarks.accuracy.rules import rule_table
from tabtransformer import load_backbone
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.storage import fs

RULES = "rules_"  # then a seed


@dataclass(frozen=True)
class Split:
    table: str
    source: Path  # the folder that holds split.py, tables.json and the tables
    work: Path

    @cached_property
    def spec(self) -> dict[str, Any]:
        if self.table.startswith(RULES):
            return {"task": "binary", "label": "label"}
        spec = json.loads((self.source / "tables.json").read_text())[self.table]
        return {key: spec[key] for key in ("task", "label", "categorical", "numeric")}

    @cached_property
    def folder(self) -> Path:
        folder = self.work / self.table
        if not (folder / "data").exists():
            protocol = runpy.run_path(str(self.source / "split.py"))
            if self.table.startswith(RULES):
                rows = rule_table(int(self.table.removeprefix(RULES)))
            else:
                rows = protocol["read_table"](self.table)[0]
            protocol["write_split"](rows, self.spec["label"], folder / "partial")
            (folder / "partial").rename(folder / "data")
        return folder

    def rows(self, name: str) -> pl.DataFrame:
        return pl.read_parquet(self.folder / "data" / f"{name}.parquet")

    def pretrain(
        self, name: str, precision: str = "fp32", **settings: Any
    ) -> tuple[Backbone, float]:
        """Return a backbone, and how many seconds the command that made it took."""
        name = f"{name}-{stamp(settings.get('recipe', 'default'))}"  # never a stale backbone
        pipeline, timing = self.folder / f"{name}.yaml", self.folder / f"{name}.seconds"
        store = f"sqlite:///{self.folder.absolute()}/mlflow.db"
        if not timing.exists():
            data = self.spec | {"unlabeled": "data/unlabeled"}
            config = {"name": name, "tracking_uri": store, "data": data}
            config |= {"compute": {"precision": precision, "cpus_per_worker": 1}, **settings}
            pipeline.write_text(json.dumps(config))
            began = time.perf_counter()
            command = [sys.executable, "-m", "tabtransformer", "pretrain", str(pipeline)]
            subprocess.run(command, check=True, stdout=sys.stderr)
            fs.write(str(timing), f"{time.perf_counter() - began:.1f}".encode())
        return load_backbone(f"models:/{name}-backbone/latest", store), float(timing.read_text())
