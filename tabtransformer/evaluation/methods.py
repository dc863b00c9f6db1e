"""The methods that are compared on the same labels."""

from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec

import numpy as np
from threadpoolctl import ThreadpoolController

from tabtransformer.errors import UserError
from tabtransformer.evaluation import baselines
from tabtransformer.evaluation.estimates import Scored
from tabtransformer.evaluation.mlp_baselines import fit_mlp
from tabtransformer.evaluation.tabnet import fit_tabnet
from tabtransformer.evaluation.trials import Trial, Trials
from tabtransformer.finetuning.base_rates import BaseRates, shifted
from tabtransformer.finetuning.fit import fit_model
from tabtransformer.finetuning.splits import PLAIN, Layout
from tabtransformer.model.cores import map_on_cores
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
SIDE_BY_SIDE_ROWS = 20_000
_thread_pools = cache(ThreadpoolController)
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
    base_rates: BaseRates | None = None  # of the file that the rows are drawn from

    def _stopping(self, train: Examples, layout: Layout) -> tuple[Examples, Examples | None]:
        """Return a network's rows to train on and to stop early on. It splits plain rows itself."""
        if self.validation is None and (fold := layout.for_early_stopping(train.labels, self.seed)):
            return train.take(fold[0]), train.take(fold[1])
        return train, self.validation

    def model(self, train: Examples, layout: Layout = PLAIN, pretrained: bool = True) -> Model:
        backbone = self.backbone if pretrained else self.backbone.untrained(self.seed)
        stops_early = self.settings.kind(backbone.recipe) == "mlp"
        rows = self._stopping(train, layout if stops_early else PLAIN)
        model = fit_model(backbone, self.target, *rows, self.settings, self.seed)
        if self.base_rates and self.base_rates.distort(train.labels):
            offsets = self.base_rates.offsets(model.predict_encoded)
            return replace(model, link=replace(model.link, offsets=offsets))
        return model

    def fit(self, method: str, train: Examples, layout: Layout = PLAIN) -> baselines.Predictor:
        if self.target.classes and len(np.unique(train.labels)) < len(self.target.classes):
            return self._fit_some_classes(method, train, layout)
        if method in ("pretrained", "untrained"):
            return self.model(train, layout, method == "pretrained").predict_encoded
        predict = self._fit_baseline(method, train, layout)
        if self.base_rates and self.base_rates.distort(train.labels):
            offsets = self.base_rates.offsets(predict)
            return lambda ids: shifted(predict(ids), offsets)
        return predict

    def scored(
        self, method: str, trials: Trials, first: baselines.Predictor | None = None
    ) -> Scored:
        """Fit and predict in each trial. `first` is the first one's, if that is fitted already."""

        def predicted(trial: Trial) -> np.ndarray:
            if first and trial is trials.each[0]:
                return first(trial.test.ids)
            return self.fit(method, trial.train, trial.layout)(trial.test.ids)

        def on_one_core(trial: Trial) -> np.ndarray:
            with _thread_pools().limit(limits=1, user_api="openmp"):  # in this thread alone
                return predicted(trial)

        # These use all cores by themselves, or a global generator. And many labels need memory.
        most = max((len(trial.train.ids) for trial in trials.each), default=0)
        if method in _PACKAGES or len(trials.each) < 2 or most > SIDE_BY_SIDE_ROWS:
            return trials.scored(map(predicted, trials.each))
        with _thread_pools().limit(limits=1, user_api="blas"):
            return trials.scored(map_on_cores(on_one_core, trials.each))

    def _fit_some_classes(
        self, method: str, train: Examples, layout: Layout
    ) -> baselines.Predictor:
        """A fold by group or time may lack a class. That gets half a label's probability."""
        held, numbers = np.unique(train.labels, return_inverse=True)
        target = Target(self.target.name, [self.target.classes[c] for c in held], None)
        fewer = replace(self, target=target, validation=None, base_rates=None)
        predict = fewer.fit(method, Examples(train.ids, numbers), layout)

        def predict_all(ids: np.ndarray) -> np.ndarray:
            whole = np.full((len(ids), len(self.target.classes)), 0.5 / len(numbers))
            whole[:, held] = predict(ids)
            return whole / whole.sum(axis=1, keepdims=True)

        return predict_all

    def _fit_baseline(self, method: str, train: Examples, layout: Layout) -> baselines.Predictor:
        vocabulary = self.backbone.vocabulary
        match method:
            case "linear":
                return baselines.linear(vocabulary, train)
            case "boosted_trees":
                return baselines.boosted_trees(vocabulary, train, self.seed)
            case "catboost":
                return baselines.catboost(vocabulary, train, self.seed)
            case "tabnet":
                return fit_tabnet(vocabulary, *self._stopping(train, layout), self.seed)
        classes = len(self.target.classes)
        rows = self._stopping(train, layout)
        return fit_mlp(method, vocabulary, classes, *rows, self.unlabeled, self.seed)
