"""The baselines that the report compares with: linear models, boosted trees, MLPs and TabNet."""

import contextlib
import copy
import io
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import prune

from tabtransformer.backbone.encoder import IdLookup, Linear
from tabtransformer.backbone.ids import MISSING
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.heads.base import Link
from tabtransformer.heads.gp.basis import trends_of
from tabtransformer.heads.mlp import BATCH_ROWS, mlp, train_network
from tabtransformer.labels.hints import Hint, directions, ranks_of, summed
from tabtransformer.labels.splits import for_early_stopping
from tabtransformer.labels.target import Examples
from tabtransformer.settings import HeadSettings

Predictor = Callable[[np.ndarray], np.ndarray]  # ids -> (rows, classes) probabilities, or values

HINT_SCALE = 2.0  # of their standardised sum, beside a column's 1
PRIOR_ROWS = 2  # with the mean label, in each category of a single column
MANY_LABELS = 2000
TREE_CATEGORIES = 255  # scikit-learn's limit; ids fall in frequency, so the rarest are pooled

# The MLP and its variants
WIDTH = 64
MOST_CATEGORIES = 100
TRAINING = HeadSettings(learning_rate=1e-3)
ENTROPY_WEIGHT = 0.5
PSEUDO_LABEL_WEIGHT, RAMP_START, RAMP_END = 3.0, 30, 70
PRUNINGS, PRUNED_SHARE = 2, 0.68  # which leaves a tenth of the hidden weights
BOTTLENECK, BOTTLENECK_WEIGHT = 32, 0.01
SWAP_RATE, AUTOENCODER_STEPS = 0.15, 1000

# TabNet's own batch of 1,024 would give few labels one step an epoch, and its patience ten steps.
LEAST_BATCHES, MOST_BATCH_ROWS, PATIENCE, EPOCHS = 4, 1024, 15, 200
CATEGORY_WIDTH = 2


def _fit(estimator: Any, features: Callable[[np.ndarray], Any], train: Examples) -> Predictor:
    estimator.fit(features(train.ids), train.labels)
    predict = estimator.predict if train.is_regression else estimator.predict_proba
    return lambda ids: predict(features(ids))


def linear_features(feature: Feature, with_values: bool = False) -> sparse.csr_array:
    """Return a matrix with a row per id: a number's normal score, or a category one-hot."""
    if trends := trends_of(feature, with_values):
        return sparse.csr_array(np.stack(trends, axis=1))
    return sparse.eye_array(len(feature.id_counts), format="csr")


def linear(vocabulary: Vocabulary, train: Examples, hints: Sequence[Hint] = ()) -> Predictor:
    """Fit a logistic or ridge regression on one-hot categories and numbers' normal scores.

    The sum of each class's hints is one more feature, which is penalised less than the others.
    """
    by_id = [linear_features(feature, train.is_regression) for feature in vocabulary.features]
    classes = 0 if train.is_regression else int(train.labels.max()) + 1

    def features(ids: np.ndarray) -> sparse.csr_array:
        parts = [matrix[column] for matrix, column in zip(by_id, ids.T, strict=True)]
        if hints:
            counts = np.abs(directions(hints, classes)).sum(axis=1).clip(min=1)
            parts.append(sparse.csr_array(HINT_SCALE * summed(hints, classes, ids) / counts**0.5))
        return sparse.hstack(parts, format="csr", dtype=np.float64)

    estimator = Ridge() if train.is_regression else LogisticRegression(C=0.3, max_iter=2000)
    return _fit(estimator, features, train)


def single_column(vocabulary: Vocabulary, train: Examples) -> Predictor:
    """Fit a logistic or ridge regression on the `best_column` alone."""
    place, by_id = best_column(vocabulary, train)
    estimator = Ridge() if train.is_regression else LogisticRegression(max_iter=2000)
    return _fit(estimator, lambda ids: by_id[ids[:, place]], train)


def best_column(vocabulary: Vocabulary, train: Examples) -> tuple[int, Any]:
    """Return the place of the feature that best predicts each label from the other rows.

    Its matrix comes with it, with a row per id. Categories that have an order are tried both ways.
    """
    labels = train.labels
    wanted = (labels[:, None] == np.unique(labels)) * 1.0
    wanted = labels[:, None] if train.is_regression else wanted
    wanted, tried = wanted - wanted.mean(axis=0), []
    for place, feature in enumerate(vocabulary.features):
        if feature.column in vocabulary.unused:
            continue
        cells, size = train.ids[:, place], len(feature.id_counts)
        if not (trends := trends_of(feature, with_values=train.is_regression)):
            one_hot = sparse.eye_array(size, format="csr")
            sums, counts = one_hot[cells].T @ wanted, np.bincount(cells)[cells, None]
            others = (sums[cells] - wanted) / (counts - 1 + PRIOR_ROWS)
            tried.append((np.square(wanted - others).sum(), place, one_hot))
            trends = [] if (ranks := ranks_of(feature)) is None else [ranks]
        if trends:
            by_id = np.stack([*trends, np.arange(size) == MISSING], axis=1).astype(np.float64)
            own = by_id[cells] - by_id[cells].mean(axis=0)
            solved = own @ np.linalg.inv(own.T @ own + np.eye(own.shape[1]))
            unfitted = 1 - (solved * own).sum(axis=1, keepdims=True)
            errors = (wanted - solved @ (own.T @ wanted)) / unfitted
            tried.append((np.square(errors).sum(), place, by_id))
    return min(tried, key=lambda each: each[0])[1:]


def tree_features(vocabulary: Vocabulary, ids: np.ndarray, most: int | None = None) -> pd.DataFrame:
    """Return ids as a frame for trees. A number's id keeps its order, which is all trees need."""
    categories = set(category_positions(vocabulary))
    columns = {}
    for position, cells in enumerate(ids.T):
        if position in categories:
            columns[position] = cells.clip(0, most)
        else:
            columns[position] = np.where(cells == MISSING, np.nan, cells)
    return pd.DataFrame(columns)


def category_positions(vocabulary: Vocabulary) -> list[int]:
    """Return the places of the features whose ids have no order."""
    return [i for i, feature in enumerate(vocabulary.features) if not trends_of(feature)]


def boosted_trees(vocabulary: Vocabulary, train: Examples, seed: int) -> Predictor:
    """Fit scikit-learn's boosted trees, with leaves small enough to split 50 rows."""
    rows = len(train.labels)
    kind = HistGradientBoostingRegressor if train.is_regression else HistGradientBoostingClassifier
    estimator = kind(
        learning_rate=0.05,
        max_iter=100 if rows < MANY_LABELS else 300,
        max_depth=4 if rows < MANY_LABELS else 6,
        min_samples_leaf=min(max(rows // 50, 3), 20),
        l2_regularization=1.0,
        max_features=0.3,
        categorical_features=category_positions(vocabulary) or None,
        early_stopping=False,
        random_state=seed,
    )
    # A number that no labeled row has cannot be binned.
    empty = {int(i): 0 for i in np.flatnonzero((train.ids == MISSING).all(axis=0))}
    return _fit(
        estimator,
        lambda ids: tree_features(vocabulary, ids, TREE_CATEGORIES - 1).fillna(empty),
        train,
    )


def catboost(vocabulary: Vocabulary, train: Examples, seed: int) -> Predictor:
    """Fit 300 slow trees on few labels, and with CatBoost's own defaults on many."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    few = {"iterations": 300, "learning_rate": 0.03} if len(train.labels) < MANY_LABELS else {}
    estimator = (CatBoostRegressor if train.is_regression else CatBoostClassifier)(
        cat_features=category_positions(vocabulary),
        random_seed=seed,
        verbose=False,
        allow_writing_files=False,
        **few,
    )
    return _fit(estimator, lambda ids: tree_features(vocabulary, ids), train)


class OneHotMlp(nn.Module):
    """(rows, columns) ids -> (rows, outputs), from one-hot categories and normal scores."""

    def __init__(self, vocabulary: Vocabulary, outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        places, values, self.inputs = [], [], 0  # per id: which input it sets, and to what
        for feature in vocabulary.features:
            ids = np.arange(len(feature.id_counts))
            if trends := trends_of(feature):
                place, value = np.zeros_like(ids), trends[0]
            else:
                place, value = ids.clip(max=MOST_CATEGORIES - 1), np.ones(len(ids), np.float32)
            places.append(self.inputs + place)
            values.append(value)
            self.inputs += int(place.max()) + 1
        self.place_of, self.value_of = IdLookup(places), IdLookup(values)
        self.layers = mlp(self.inputs, WIDTH, outputs, generator)

    def features(self, ids: Tensor) -> Tensor:
        return torch.zeros(len(ids), self.inputs).scatter(1, self.place_of(ids), self.value_of(ids))

    def forward(self, ids: Tensor) -> Tensor:
        return self.layers(self.features(ids))


class Bottleneck(nn.Module):
    """The variational information bottleneck (Alemi and others, arXiv 1612.00410).

    (rows, inputs) -> (rows, outputs), through a code that is noisy in training.
    """

    divergence: Tensor  # of the last batch's codes from a standard normal

    def __init__(self, inputs: int, outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator
        self.encode = Linear(inputs, 2 * BOTTLENECK, generator)
        self.decode = Linear(BOTTLENECK, outputs, generator)

    def forward(self, hidden: Tensor) -> Tensor:
        mean, log_variance = self.encode(hidden).chunk(2, dim=1)
        if not self.training:
            return self.decode(mean)
        self.divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        noise = torch.randn(mean.shape, generator=self.generator)
        return self.decode(mean + noise * (log_variance / 2).exp())


def fit_mlp(
    method: str,
    vocabulary: Vocabulary,
    classes: int,
    train: Examples,
    validation: Examples | None,
    unlabeled: np.ndarray | None,
    seed: int,
) -> Predictor:
    """Fit the plain MLP, or the variant of it that `method` names."""
    link = Link.of(classes, train.labels)
    train, held = map(link.standardise, for_early_stopping(train, validation, seed))
    generator = torch.Generator().manual_seed(seed)

    def some_rows() -> Tensor:
        assert unlabeled is not None
        rows = torch.randint(len(unlabeled), (BATCH_ROWS,), generator=generator)
        return torch.tensor(unlabeled[rows])

    def entropy(epoch: int) -> Tensor:
        logits = network(some_rows())
        return ENTROPY_WEIGHT * cross_entropy(logits, logits.softmax(dim=1))

    def pseudo_labels(epoch: int) -> Tensor:
        ramp = min(max((epoch - RAMP_START) / (RAMP_END - RAMP_START), 0), 1)
        logits = network(some_rows())
        return PSEUDO_LABEL_WEIGHT * ramp * cross_entropy(logits, logits.argmax(dim=1))

    def divergence(epoch: int) -> Tensor:
        return BOTTLENECK_WEIGHT * bottleneck.divergence

    settings, penalty = TRAINING, None
    if method == "entropy_regularisation":
        penalty = entropy
    elif method == "pseudo_labelling":  # early stopping must not end it before the ramp does
        settings, penalty = replace(TRAINING, patience=RAMP_END), pseudo_labels
    network = OneHotMlp(vocabulary, link.outputs, generator)
    if method == "denoising_autoencoder":
        _denoise(network, some_rows, generator)
    elif method == "sparse_mlp":
        _prune(network, train, held, seed)
    elif method == "vib":
        network.layers[-1] = bottleneck = Bottleneck(2 * WIDTH, link.outputs, generator)
        penalty = divergence
    train_network(network, train, held, settings, seed, penalty)
    return partial(link.predict, network.eval())


def _prune(network: OneHotMlp, train: Examples, held: Examples, seed: int) -> None:
    """Train, remove the smallest hidden weights, and take the rest back to where they started."""
    *hidden, _ = (layer for layer in network.layers if isinstance(layer, nn.Linear))
    for layer in hidden:
        prune.identity(layer, "weight")
    start = {k: v for k, v in copy.deepcopy(network.state_dict()).items() if "mask" not in k}
    for _ in range(PRUNINGS):
        train_network(network, train, held, TRAINING, seed)
        for layer in hidden:
            sizes = layer.get_parameter("weight_orig").detach()
            prune.l1_unstructured(layer, "weight", PRUNED_SHARE, sizes)
        network.load_state_dict(start, strict=False)


def _denoise(
    network: OneHotMlp, some_rows: Callable[[], Tensor], generator: torch.Generator
) -> None:
    """Train the hidden layers to restore rows in which some cells come from other rows."""
    autoencoder = nn.Sequential(network.layers[:-1], Linear(2 * WIDTH, network.inputs, generator))
    optimizer = torch.optim.AdamW(autoencoder.parameters(), TRAINING.learning_rate, fused=True)
    for _ in range(AUTOENCODER_STEPS):
        ids = some_rows()
        is_swapped = torch.rand(ids.shape, generator=generator) < SWAP_RATE
        noisy = torch.where(is_swapped, some_rows(), ids)
        optimizer.zero_grad()
        restored = autoencoder(network.features(noisy))
        mse_loss(restored, network.features(ids)).backward()
        optimizer.step()


def fit_tabnet(
    vocabulary: Vocabulary, train: Examples, validation: Examples | None, seed: int
) -> Predictor:
    """Fit pytorch-tabnet's network with its own optimiser, on categories and normal scores."""
    from pytorch_tabnet.tab_model import TabNetClassifier, TabNetRegressor

    is_regression = train.is_regression
    link = Link.of(0 if is_regression else int(train.labels.max()) + 1, train.labels)
    train, held = map(link.standardise, for_early_stopping(train, validation, seed))
    by_id = [
        (trends_of(feature) or [np.arange(len(feature.id_counts)).clip(max=MOST_CATEGORIES - 1)])[0]
        for feature in vocabulary.features
    ]

    def features(ids: np.ndarray) -> np.ndarray:
        return np.stack([own[cells] for own, cells in zip(by_id, ids.T, strict=True)], 1)

    def arrays(rows: Examples) -> tuple[np.ndarray, np.ndarray]:
        return features(rows.ids), rows.labels[:, None] if is_regression else rows.labels

    categories, rows = category_positions(vocabulary), len(train.labels)
    batch_rows = min(max(math.ceil(rows / LEAST_BATCHES), min(rows, 16)), MOST_BATCH_ROWS)
    # The package seeds torch's own generator, prints its progress and warns of the best epoch.
    with (
        torch.random.fork_rng(devices=[]),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        network = (TabNetRegressor if is_regression else TabNetClassifier)(
            cat_idxs=categories,
            cat_dims=[int(by_id[at].max()) + 1 for at in categories],
            cat_emb_dim=CATEGORY_WIDTH,
            seed=seed,
            device_name="cpu",
        )
        network.fit(
            *arrays(train),
            eval_set=[arrays(held)],
            eval_metric=["mse" if is_regression else "logloss"],
            max_epochs=EPOCHS,
            patience=PATIENCE,
            batch_size=batch_rows,
            compute_importance=False,
        )
    if is_regression:
        return lambda ids: link.mean + link.spread * network.predict(features(ids))[:, 0]
    return lambda ids: network.predict_proba(features(ids))
