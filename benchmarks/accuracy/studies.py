"""What is measured: each study's tables, budgets and draws, and one draw's scores."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.accuracy.recipe import stamp
from benchmarks.accuracy.splits import RULES, Split
from tabtransformer import TabTransformerClassifier, TabTransformerRegressor
from tabtransformer.evaluation.baselines import category_positions, tree_features
from tabtransformer.evaluation.methods import Methods
from tabtransformer.evaluation.metrics import Scores, score
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.settings import HeadSettings, Recipe
from tabtransformer.storage import fs
from tabtransformer.table.target import Target
from tabtransformer.training.examples import Examples

RESULTS = Path(__file__).parent / "results"
CORE = ("adult", "bank_marketing", "online_shoppers", "blastchar", "shrutime")
OTHERS = ("spambase", "diamonds", "diabetes130", "census_income_kdd", "dota2games")
FEW = ("50", "200", "500")
SEMI_SUPERVISED = ("entropy_regularisation", "pseudo_labelling", "denoising_autoencoder")


@dataclass(frozen=True)
class Draw:
    """One set of labeled rows of a split."""

    split: Split
    budget: str
    number: int

    @property
    def train(self) -> pl.DataFrame:
        name = "train" if self.budget == "all" else f"labels/{self.budget}-{self.number}"
        return self.split.rows(name)

    @property
    def target(self) -> Target:
        label, task = self.split.spec["label"], self.split.spec["task"]
        return Target.infer(self.split.rows("train")[label], label, task=task)

    def examples(self, backbone: Backbone, rows: pl.DataFrame) -> Examples:
        labels = self.target.encode(rows[self.target.name], self.split.table)[1]
        return Examples(backbone.vocabulary.encode_frame(rows), labels)

    def on_test_rows(self, predict: Callable[[pl.DataFrame], np.ndarray]) -> Scores:
        test, target = self.split.rows("test"), self.target
        predicted = predict(test)
        if target.classes and predicted.shape[1] < len(target.classes):
            # The protocol's draws are not stratified. A class that one lacks gets half a label.
            drawn = np.unique(target.encode(self.train[target.name], self.split.table)[1])
            whole = np.full((len(test), len(target.classes)), 0.5 / len(self.train))
            whole[:, drawn] = predicted
            predicted = whole / whole.sum(axis=1, keepdims=True)
        return score(target.encode(test[target.name], self.split.table)[1], predicted)

    def estimator(self, backbone: Backbone, validated: bool = False) -> Scores:
        """Score the public estimator with default settings."""
        label, train, held = self.target.name, self.train, self.split.rows("validation")
        kind = TabTransformerClassifier if self.target.classes else TabTransformerRegressor
        began = time.perf_counter()
        fitted = kind(backbone).fit(train, train[label], (held, held[label]) if validated else None)
        seconds = time.perf_counter() - began
        predict = fitted.predict_proba if self.target.classes else fitted.predict
        return self.on_test_rows(predict) | {"fit_seconds": seconds}

    def baseline(self, method: str, backbone: Backbone, validated: bool = False) -> Scores:
        held = self.examples(backbone, self.split.rows("validation")) if validated else None
        unlabeled = backbone.vocabulary.encode_frame(self.split.rows("train"))
        methods = Methods(backbone, self.target, HeadSettings(), 0, held, unlabeled)
        predict = methods.fit(method, self.examples(backbone, self.train))
        return self.on_test_rows(lambda rows: predict(backbone.vocabulary.encode_frame(rows)))

    def lightgbm(self, backbone: Backbone) -> Scores:
        import lightgbm

        vocabulary = backbone.vocabulary
        train, held = (
            self.examples(backbone, r) for r in (self.train, self.split.rows("validation"))
        )
        trees = lightgbm.LGBMClassifier(n_estimators=2000, learning_rate=0.03, verbose=-1).fit(
            tree_features(vocabulary, train.ids),
            train.labels,
            eval_set=[(tree_features(vocabulary, held.ids), held.labels)],
            categorical_feature=category_positions(vocabulary),
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
        )
        return self.on_test_rows(
            lambda rows: np.asarray(
                trees.predict_proba(tree_features(vocabulary, vocabulary.encode_frame(rows)))
            )
        )


@cache
def _backbone(split: Split, objective: str | None = None) -> tuple[Backbone, float]:
    if objective is None:
        return split.pretrain("default")
    return split.pretrain(objective, recipe="paper", pretrain={"objective": objective})


def _default_recipe(draw: Draw) -> dict[str, Scores]:
    backbone, seconds = _backbone(draw.split)
    return {
        "pretrained": draw.estimator(backbone) | {"pretrain_seconds": seconds},
        "untrained": draw.estimator(backbone.untrained(0)),
        "linear": draw.baseline("linear", backbone),
        "catboost": draw.baseline("catboost", backbone),
    }


def _in_bf16(draw: Draw) -> dict[str, Scores]:
    return {"pretrained": draw.estimator(draw.split.pretrain("bf16", precision="bf16")[0])}


def _paper_recipe(draw: Draw) -> dict[str, Scores]:
    rtd = _backbone(draw.split, "rtd")[0]
    scores = {
        "untrained": draw.estimator(rtd.untrained(0), validated=True),
        "mlp": draw.baseline("mlp", rtd, validated=True),
    }
    if draw.budget == "all":
        return scores | {"lightgbm": draw.lightgbm(rtd)}
    scores["rtd"] = draw.estimator(rtd, validated=True)
    scores["mlm"] = draw.estimator(_backbone(draw.split, "mlm")[0], validated=True)
    return scores | {name: draw.baseline(name, rtd, validated=True) for name in SEMI_SUPERVISED}


@dataclass(frozen=True)
class Study:
    name: str
    tables: tuple[str, ...]
    budgets: tuple[str, ...]
    draws: int
    measure: Callable[[Draw], dict[str, Scores]]
    recipe: Recipe = "default"

    def read(self, path: Path) -> dict[str, Scores] | None:
        """Return a draw's scores by method; None unless the present recipe measured them."""
        if not path.exists():
            return None
        scores = json.loads(path.read_text())
        return scores if scores.pop("recipe", None) == self.stamp else None

    def write(self, path: Path, scores: dict[str, Scores]) -> None:
        rounded = {m: {k: round(v, 5) for k, v in own.items()} for m, own in scores.items()}
        fs.write(str(path), (json.dumps({"recipe": self.stamp} | rounded) + "\n").encode())

    @cached_property
    def stamp(self) -> str:
        return stamp(self.recipe)

    def files(self, table: str, budget: str) -> Iterator[tuple[int, Path]]:
        for number in range(1 if budget == "all" else self.draws):
            yield number, RESULTS / self.name / table / f"{budget}-{number}.json"


STUDIES = {
    study.name: study
    for study in (
        Study("core", CORE, (*FEW, "all"), 10, _default_recipe),
        Study("bf16", CORE, FEW, 10, _in_bf16),
        Study("rules", tuple(f"{RULES}{seed}" for seed in range(4)), FEW[1:], 5, _default_recipe),
        Study("others", OTHERS, FEW, 5, _default_recipe),
        Study("paper", CORE, (*FEW, "all"), 3, _paper_recipe, "paper"),
    )
}
