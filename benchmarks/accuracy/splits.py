"""A benchmark table's split, and its backbones, made with the public commands."""

import json
import runpy
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import polars as pl

from benchmarks.accuracy.recipe import backbone_stamp
from benchmarks.accuracy.rules import random_words, rule_table
from tabtransformer import load_backbone
from tabtransformer.data.arrays import frame_columns
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.kinds import ROLES
from tabtransformer.finetuning.in_memory import pretrained, vocabulary_of
from tabtransformer.pipeline.config_file import load_pipeline, settle
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.storage import fs

RULES = "rules_"  # then a seed


@dataclass(frozen=True)
class Split:
    table: str
    source: Path  # the folder that holds split.py, tables.json and the tables
    work: Path
    text_as: Literal["ignore", "categorical", "inferred"] = "ignore"  # the last infers every role
    random_words: bool = False  # it gets a column of them

    @cached_property
    def spec(self) -> dict[str, Any]:
        if self.table.startswith(RULES):
            return {"task": "binary", "label": "label"}
        spec = json.loads((self.source / "tables.json").read_text())[self.table]
        roles = () if self.text_as == "inferred" else ("categorical", "numeric")
        return {key: spec[key] for key in ("task", "label", *roles)}

    @cached_property
    def text_columns(self) -> list[str]:
        return (
            json.loads((self.source / "tables.json").read_text())
            .get(self.table, {})
            .get("text", [])
        )

    @cached_property
    def hints(self) -> dict[str, Any]:
        return json.loads((self.source / "hints.json").read_text())[self.table]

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
        rows = pl.read_parquet(self.folder / "data" / f"{name}.parquet")
        return rows.with_columns(words=random_words(len(rows), name)) if self.random_words else rows

    def pretrain(
        self, name: str, precision: str = "fp32", **settings: Any
    ) -> tuple[Backbone, float]:
        """Return a backbone, and how many seconds the command that made it took."""
        store = f"sqlite:///{self.folder.absolute()}/mlflow.db"
        config: dict[str, Any] = {"name": name, "workdir": name, "tracking_uri": store}
        config |= {"data": self.spec | {"unlabeled": "data/unlabeled"}}
        config |= {"compute": {"precision": precision, "cpus_per_worker": 1}, **settings}
        pipeline = self.folder / f"{name}.yaml"
        fs.write(str(pipeline), json.dumps(config).encode())
        kept = self.folder / f"{name}-{backbone_stamp(load_pipeline(pipeline))}"
        timing = kept / "seconds"
        if not timing.exists():
            began = time.perf_counter()
            command = [sys.executable, "-m", "tabtransformer", "pretrain", str(pipeline)]
            subprocess.run(command, check=True, stdout=sys.stderr)
            seconds = time.perf_counter() - began
            load_backbone(f"models:/{name}-backbone/latest", store).save(kept / "backbone")
            fs.write(str(timing), f"{seconds:.1f}".encode())
        return Backbone.load(kept / "backbone"), float(timing.read_text())

    def pretrain_here(self, name: str, rows: int | None = None, **settings: Any) -> Backbone:
        """Return a backbone of the first `rows` unlabeled rows. It saves the start of Ray."""
        pipeline = settle({"name": name, "workdir": name, **settings}, [], self.folder, "")
        kept = self.folder / f"{name}-{backbone_stamp(pipeline)}"
        if not (kept / "done").exists():
            roles = {role: self.spec[role] for role in ROLES if role in self.spec}
            frame = self.rows("train").drop(self.spec["label"])[:rows]
            if self.text_as == "categorical":
                roles["categorical"] = [*roles["categorical"], *self.text_columns]
            elif self.text_as == "ignore":
                frame = frame.drop(self.text_columns)
            columns, text_model = (
                frame_columns(frame, frame.columns),
                pipeline.vocabulary.text_model,
            )
            vocabulary = vocabulary_of(columns, self.table, text_model, **roles)
            ids = frame_ids(frame, tokens := vocabulary.for_pretraining())
            shape = pipeline.recipe, pipeline.model, pipeline.pretrain
            backbone = pretrained(tokens, ids, *shape, pipeline.seed)
            backbone.with_vocabulary(vocabulary).save(kept / "backbone")
            (kept / "done").touch()
        return Backbone.load(kept / "backbone")
