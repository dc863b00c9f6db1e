"""The TabNet baseline (Arik and Pfister, arXiv 1908.07442), from the package pytorch-tabnet."""

import contextlib
import io
import math
import warnings

import numpy as np
import torch

from tabtransformer.evaluation.baselines import Predictor, category_positions
from tabtransformer.evaluation.mlp_baselines import MOST_CATEGORIES
from tabtransformer.finetuning.draws import for_early_stopping
from tabtransformer.scoring.link import Link
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.training.examples import Examples

# The package's batch of 1,024 would give few labels one step an epoch, and its patience ten steps.
LEAST_BATCHES, MOST_BATCH_ROWS, PATIENCE, EPOCHS = 4, 1024, 15, 200
CATEGORY_WIDTH = 2


def fit_tabnet(
    vocabulary: Vocabulary, train: Examples, validation: Examples | None, seed: int
) -> Predictor:
    """Fit with the package's own network and optimiser, on categories and normal scores."""
    from pytorch_tabnet.tab_model import TabNetClassifier, TabNetRegressor

    is_regression = train.is_regression
    link = Link.of(0 if is_regression else int(train.labels.max()) + 1, train.labels)
    train, held = map(link.standardise, for_early_stopping(train, validation, seed))
    by_id = [
        (feature.trends() or [np.arange(len(feature.id_counts)).clip(max=MOST_CATEGORIES - 1)])[0]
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
