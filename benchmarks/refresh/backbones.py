"""journey's purchases as monthly shards, and the backbones that the pipeline makes of them."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from tabtransformer import load_backbone
from tabtransformer.cluster.session import RaySession
from tabtransformer.pipeline.config import Pipeline, open_experiment
from tabtransformer.pipeline.pretrain.checkpoints import CheckpointManager
from tabtransformer.pipeline.pretrain.continuation import STEPS_DIVISOR, what_is_new
from tabtransformer.pipeline.pretrain.driver import TrainingDriver
from tabtransformer.pipeline.pretrain.stage import PretrainingInputs, first_weights
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import PretrainSettings
from tabtransformer.storage import locking

TIME, CODES = "transaction_timestamp", ["household_id", "store_id", "product_id"]
NEW_MONTH = 12
HELD_OUT_ROWS = 10_000  # of the old months, and again of the new one


@dataclass(frozen=True)
class Months:
    """The rows of 2017. The held-out ones are in no shard."""

    trained: pl.DataFrame
    held_out: dict[str, pl.DataFrame]

    @classmethod
    def read(cls, data: Path) -> "Months":
        rows = pl.read_parquet(data / "events/journey/purchases.parquet")
        rows = rows.filter(pl.col(TIME).dt.year() == 2017).sort(TIME, maintain_order=True)
        is_new, random = (rows[TIME].dt.month() == NEW_MONTH).to_numpy(), np.random.RandomState(0)
        picked = {
            name: random.choice(np.flatnonzero(mask), HELD_OUT_ROWS, replace=False)
            for name, mask in (("old", ~is_new), ("new", is_new))
        }
        is_kept = ~np.isin(np.arange(len(rows)), list(picked.values()))
        return cls(rows.filter(is_kept), {name: rows[own] for name, own in picked.items()})

    def shards(self, folder: Path) -> list[str]:
        """Return a file for each month, and write those that are not there."""
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{month:02}.parquet" for month in range(1, NEW_MONTH + 1)]
        for month, path in enumerate(paths, 1):
            if not path.exists():
                self.trained.filter(pl.col(TIME).dt.month() == month).write_parquet(path)
        return list(map(str, paths))


class _Here:
    """The one worker of a pretraining in this process."""

    device = torch.device("cpu")

    def report(self, step: int, metrics: dict[str, float]) -> bool:
        if metrics:
            print(f"  step {step}", file=sys.stderr)
        return False


def _pretrained(inputs: PretrainingInputs) -> Backbone:
    """Run the pipeline's stages, with no Ray. They resume, or are up to date, as ever."""
    pipeline, experiment = inputs.pipeline, open_experiment(inputs.pipeline)
    with RaySession(pipeline.workdir) as ray, locking.hold(pipeline.lock("pretrain")) as lock:
        stage = inputs.stage(ray)
        own = inputs.pretraining(stage.table, stage.build(ray), ray)
        checkpoint = own.checkpoint_to_resume()
        if (start := checkpoint.step if checkpoint else 0) < pipeline.pretrain.steps:
            own.shuffle.write(map)
            weights = first_weights(own.pipeline, own.parent, own.vocabulary) if own.parent else {}
            driver = TrainingDriver(own.pipeline, own.shuffle, weights, own.checkpoints, start)
            driver.work()(_Here())  # type: ignore[arg-type]
        return load_backbone(own.register(experiment, lock).uri, experiment.store.uri)


def _as_trained(backbone: Backbone, workdir: Path) -> Backbone:
    """Return a backbone with the output layers of its last checkpoint, whose loss a run logs.

    The stored ones are calibrated for `impute`, which hides all parts of a date at once.
    """
    inputs = backbone.lineage["inputs"]
    checkpoint = CheckpointManager(f"{workdir}/checkpoints/{inputs}", inputs).latest()
    assert checkpoint
    return replace(backbone, objectives=checkpoint.under("model/objectives."))


def backbones(months: Months, work: Path, seed: int) -> dict[str, Backbone]:
    """Return the four backbones by their titles. Those that `work` has are not made again."""
    shards, folder = months.shards(work / "shards"), work / f"seed-{seed}"
    found: dict[str, Backbone] = {}

    def pipeline(name: str, files: list[str], **pretrain: Any) -> Pipeline:
        data = {"unlabeled": files, "categorical": CODES}
        given = {"name": name, "workdir": str(folder), "seed": seed, "data": data}
        return Pipeline.model_validate(given | {"pretrain": {"checkpoint_every": 125} | pretrain})

    whole, first = pipeline("monthly", shards), str(folder / "Not refreshed")
    short = {"steps": PretrainSettings.steps // STEPS_DIVISOR, "continue_from": first}
    plans = {
        "Not refreshed": lambda: PretrainingInputs(pipeline("monthly", shards[:-1]), None),
        "Refreshed": lambda: what_is_new(whole).inputs(whole, None),
        "Afresh": lambda: PretrainingInputs(pipeline("afresh", shards), None),
        "New rows only": lambda: PretrainingInputs(pipeline("alone", shards[-1:], **short), None),
    }
    for title, plan in plans.items():
        if not (folder / title / "manifest.json").exists():
            print(title, file=sys.stderr)
            _pretrained(plan()).save(folder / title)
        found[title] = _as_trained(load_backbone(folder / title), folder)
    return found
