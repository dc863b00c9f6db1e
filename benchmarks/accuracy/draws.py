"""One draw of a table's labels, and each method's scores on it."""

import time
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
import polars as pl
import torch

from benchmarks.accuracy.splits import Split
from tabtransformer import TabTransformerClassifier, TabTransformerRegressor
from tabtransformer.backbone.runtime import in_batches
from tabtransformer.evaluation.baselines import category_positions, tree_features
from tabtransformer.evaluation.comparison import Methods
from tabtransformer.evaluation.metrics import Scores, score
from tabtransformer.features.encoding import frame_ids
from tabtransformer.labels.hints import Given
from tabtransformer.labels.target import Examples, Target
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.settings import HeadSettings

Scored = Literal["test", "validation"]


@lru_cache(maxsize=1)
def target_of(split: Split) -> Target:
    label, task = split.spec["label"], split.spec["task"]
    return Target.infer(split.rows("train")[label], label, task=task)


def examples_of(split: Split, backbone: Backbone, rows: pl.DataFrame) -> Examples:
    target = target_of(split)
    labels = target.encode(rows[target.name], split.table)[1]
    return Examples(frame_ids(rows, backbone.vocabulary), labels)


@lru_cache(maxsize=3)
def encoded(split: Split, backbone: Backbone, name: str) -> Examples:
    return examples_of(split, backbone, split.rows(name))


@lru_cache(maxsize=1)
def _embeddings(split: Split, backbone: Backbone, name: str) -> torch.Tensor:
    return torch.from_numpy(in_batches(backbone.encoders, encoded(split, backbone, name).ids))


def predictions(model: Model, split: Split, backbone: Backbone, name: str) -> np.ndarray:
    """Return the model's predictions for some rows. Frozen encoders embed them only once."""
    ids = encoded(split, backbone, name).ids
    network: Any = model.network
    if network.name != "gp":
        return model.predict_encoded(ids)
    embeddings, cells = _embeddings(split, backbone, name), torch.tensor(ids)

    def head(places: torch.Tensor) -> torch.Tensor:
        return network.head(embeddings[places[:, 0]], cells[places[:, 0]])

    return model.link.predict(head, np.arange(len(ids))[:, None])


@dataclass(frozen=True)
class Draw:
    split: Split
    budget: str
    number: int
    scored: Scored = "test"

    @cached_property
    def train(self) -> pl.DataFrame:
        name = "train" if self.budget == "all" else f"labels/{self.budget}-{self.number}"
        return self.split.rows(name)

    def _scores(self, backbone: Backbone, predicted: np.ndarray) -> Scores:
        classes = len(target_of(self.split).classes)
        if classes and predicted.shape[1] < classes:
            # The protocol's draws are not stratified. A class that one lacks gets half a label.
            drawn = np.unique(examples_of(self.split, backbone, self.train).labels)
            whole = np.full((len(predicted), classes), 0.5 / len(self.train))
            whole[:, drawn] = predicted
            predicted = whole / whole.sum(axis=1, keepdims=True)
        return score(encoded(self.split, backbone, self.scored).labels, predicted)

    def estimator(self, backbone: Backbone, validated: bool = False, hints: Given = None) -> Scores:
        """Score the public estimator with default settings."""
        target, train = target_of(self.split), self.train
        if target.classes and train[target.name].n_unique() == 1:  # chosen labels may be
            rows = len(encoded(self.split, backbone, self.scored).ids)
            return self._scores(backbone, np.ones((rows, 1)))
        held = self.split.rows("validation") if validated else None
        kind = TabTransformerClassifier if target.classes else TabTransformerRegressor
        began = time.perf_counter()
        validation = None if held is None else (held, held[target.name])
        model = kind(backbone, hints=hints).fit(train, train[target.name], validation).model_
        seconds = time.perf_counter() - began
        predicted = predictions(model, self.split, backbone, self.scored)
        return self._scores(backbone, predicted) | {"fit_seconds": seconds}

    def baseline(self, method: str, backbone: Backbone, validated: bool = False) -> Scores:
        split = self.split
        held = encoded(split, backbone, "validation") if validated else None
        unlabeled = encoded(split, backbone, "train").ids
        methods = Methods(backbone, target_of(split), HeadSettings(), 0, held, unlabeled)
        predict = methods.fit(method, examples_of(split, backbone, self.train))
        return self._scores(backbone, predict(encoded(split, backbone, self.scored).ids))

    def lightgbm(self, backbone: Backbone) -> Scores:
        import lightgbm

        vocabulary = backbone.vocabulary
        train, held, scored = (
            encoded(self.split, backbone, name) for name in ("train", "validation", self.scored)
        )
        trees = lightgbm.LGBMClassifier(n_estimators=2000, learning_rate=0.03, verbose=-1).fit(
            tree_features(vocabulary, train.ids),
            train.labels,
            eval_set=[(tree_features(vocabulary, held.ids), held.labels)],
            categorical_feature=category_positions(vocabulary),
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
        )
        predicted = trees.predict_proba(tree_features(vocabulary, scored.ids))
        return self._scores(backbone, np.asarray(predicted))
