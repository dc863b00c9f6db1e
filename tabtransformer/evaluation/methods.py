"""The methods that are compared on the same labels."""

from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from tabtransformer.errors import UserError
from tabtransformer.evaluation import baselines
from tabtransformer.evaluation.mlp_baselines import fit_mlp
from tabtransformer.evaluation.tabnet import fit_tabnet
from tabtransformer.finetuning.fit import fit_model
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model
from tabtransformer.settings import HeadSettings
from tabtransformer.table.target import Target, Task
from tabtransformer.training.examples import Examples

_TITLES = {
    "pretrained": "Pretrained",
    "untrained": "No pretraining",
    "linear": "Logistic regression",
    "boosted_trees": "Boosted trees",
    "catboost": "CatBoost",
    "mlp": "MLP",
    "sparse_mlp": "Sparse MLP",
    "tabnet": "TabNet",
    "vib": "VIB",
    "entropy_regularisation": "Entropy regularisation",
    "pseudo_labelling": "Pseudo-labelling",
    "denoising_autoencoder": "Denoising autoencoder",
}
_PACKAGES = {"catboost": "catboost", "tabnet": "pytorch-tabnet"}
NEED_CLASSES = {"entropy_regularisation", "pseudo_labelling"}
NEED_UNLABELED = NEED_CLASSES | {"denoising_autoencoder"}


def title(method: str, task: Task) -> str:
    return "Ridge regression" if (method, task) == ("linear", "regression") else _TITLES[method]


def check_methods(methods: tuple[str, ...], task: Task, has_unlabeled: bool) -> None:
    for method in methods:
        if method in NEED_CLASSES and task == "regression":
            raise UserError(f"The baseline {method} needs classes, but the task is a regression.")
        if method in NEED_UNLABELED and not has_unlabeled:
            raise UserError(f"The baseline {method} needs data.unlabeled.")
        if method in _PACKAGES and find_spec(_PACKAGES[method].replace("-", "_")) is None:
            raise UserError(
                f"The baseline {method} needs a package: pip install {_PACKAGES[method]}."
            )


@dataclass(frozen=True)
class Methods:
    """Fits any method on some labeled rows."""

    backbone: Backbone
    target: Target
    settings: HeadSettings
    seed: int
    validation: Examples | None = None  # labels beyond the budget, for networks to stop early on
    unlabeled: np.ndarray | None = None

    def model(self, train: Examples, pretrained: bool = True) -> Model:
        backbone = self.backbone if pretrained else self.backbone.untrained(self.seed)
        return fit_model(backbone, self.target, train, self.validation, self.settings, self.seed)

    def fit(self, method: str, train: Examples) -> baselines.Predictor:
        vocabulary = self.backbone.vocabulary
        match method:
            case "pretrained" | "untrained":
                return self.model(train, method == "pretrained").predict_encoded
            case "linear":
                return baselines.linear(vocabulary, train)
            case "boosted_trees":
                return baselines.boosted_trees(vocabulary, train, self.seed)
            case "catboost":
                return baselines.catboost(vocabulary, train, self.seed)
            case "tabnet":
                return fit_tabnet(vocabulary, train, self.validation, self.seed)
        classes = len(self.target.classes)
        return fit_mlp(
            method, vocabulary, classes, train, self.validation, self.unlabeled, self.seed
        )
