"""Store a small sample of each format, with its scores: python -m tests.stored.write NAME.

Run it when a format's version rises. A folder that is committed never changes again.
"""

import json
import sys
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import torch

from tabtransformer import TabTransformerClassifier, TabTransformerRegressor
from tabtransformer.backbone.checkpoint import Checkpoint
from tabtransformer.features.encoding import frame_ids
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.export import distil
from tabtransformer.settings import PAPER, PretrainSettings
from tests.support import SMALL, SMALL_PAPER, new_learner, remarks, train, vocabulary_of

SETTINGS = {"objective": "both", "steps": 30, "batch_size": 32, "checkpoint_every": 20}
SETTINGS |= {"optimizer": "muon", "corruption_rate": 0.2}


def main(folder):
    folder.mkdir()
    days = [date(2025, 1, 1) + timedelta(days=17 * row % 40) for row in range(300)]
    rows = remarks(300).with_columns(pl.col("spend").round(), joined=pl.Series(days))
    vocabulary = vocabulary_of(rows.drop("churned", "remark", "angry"))
    many = {f"flag_{n}": rows["spend"] % (n + 2) > n / 2 for n in range(35)}  # two groups
    rows = rows.with_columns(**many)
    (folder / "vocabulary.json").write_text(vocabulary.to_json())
    new = rows[:8].with_columns(rows[:8]["plan"].scatter([0, 1], ["new", None]))
    new.write_parquet(folder / "rows.parquet")
    ids, columns = frame_ids(rows, vocabulary), vocabulary.specs(SMALL)
    recorded = {"ids": frame_ids(new, vocabulary).tolist(), "settings": SETTINGS}

    learner = new_learner(columns, PretrainSettings(**SETTINGS), SMALL)

    def on_checkpoint(metrics):
        if learner.steps_done == 20:
            checkpoint = Checkpoint.of(learner, "inputs", {20: metrics})
            (folder / "checkpoint.safetensors").write_bytes(checkpoint.to_bytes())

    train(learner, ids, on_checkpoint=on_checkpoint)
    resumed = new_learner(columns, learner.settings, SMALL)
    Checkpoint.from_bytes((folder / "checkpoint.safetensors").read_bytes(), "").restore(resumed)
    batch = torch.tensor(recorded["ids"] * 4)
    recorded["resumed_losses"] = [resumed.step(batch).tolist() for _ in range(3)]
    heads = {name: value.clone() for name, value in learner.model.objectives.state_dict().items()}
    backbone = Backbone(vocabulary, learner.model.encoders, "default", objectives=heads)
    backbone.save(folder / "backbone")
    recorded["embeddings"] = backbone.embed(new)[:, ::9].round(6).tolist()

    paper = new_learner(columns, PretrainSettings(**PAPER["pretrain"] | {"steps": 9}), SMALL_PAPER)
    train(paper, ids)
    paper = Backbone(vocabulary, paper.model.encoders, "paper")
    wide, grouped = vocabulary_of(pl.DataFrame(many)), replace(SMALL, layers=2, attention="grouped")
    learner = new_learner(wide.specs(grouped), PretrainSettings(steps=9), grouped)
    train(learner, frame_ids(rows, wide))
    wide = Backbone(wide, learner.model.encoders, "default")
    labeled = rows[-40:]
    models = {
        "binary-gp": (TabTransformerClassifier(backbone, threshold=0.3), labeled["churned"]),
        "grouped-gp": (TabTransformerRegressor(wide), (labeled["spend"] / 100 + 0.01).alias("y")),
        "text-gp": (TabTransformerClassifier(backbone, text=["remark"]), labeled["angry"]),
        "multiclass-gp": (
            TabTransformerClassifier(backbone),
            np.digitize(labeled["tenure"], [15, 30]),
        ),
        "skewed-gp": (
            TabTransformerRegressor(backbone),
            (labeled["tenure"] / 12).exp().alias("y") / 100,
        ),
        "multiclass-mlp": (TabTransformerClassifier(paper), np.digitize(labeled["spend"], [2, 9])),
        "regression-linear": (
            TabTransformerRegressor(backbone, head="linear"),
            labeled["spend"].log1p().alias("value"),
        ),
    }
    fitted = {name: own.fit(labeled, labels).model_ for name, (own, labels) in models.items()}
    recorded["intervals"] = {
        name: model.predict_interval(new).tolist() for name, model in fitted.items() if "gp" in name
    }
    fitted["fast"] = distil(fitted["binary-gp"], ids)[0]
    recorded["models"] = {}
    for name, model in fitted.items():
        model.save(folder / name)
        recorded["models"][name] = model.output_table(frame_ids(new, model.vocabulary)).to_pydict()
    (folder / "recorded.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main(Path(__file__).with_name(sys.argv[1]))
