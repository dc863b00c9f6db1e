"""A look inside one budget's model: maps, a probe per layer, and damage to the test rows."""

import copy
from functools import partial
from typing import Any

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from tabtransformer.evaluation.baselines import Predictor
from tabtransformer.evaluation.methods import Methods
from tabtransformer.evaluation.metrics import metrics_of, score
from tabtransformer.finetuning.draws import draw_order
from tabtransformer.finetuning.linear import fit_linear
from tabtransformer.ids import MISSING
from tabtransformer.model.encoder import Encoders
from tabtransformer.model.heads import Network
from tabtransformer.model.inference import in_batches
from tabtransformer.scoring.link import Link
from tabtransformer.scoring.model import Model
from tabtransformer.training.supervised import Examples, take

TEST_ROWS, MAP_ROWS, LEAST_MAP_ROWS = 2000, 1000, 10
DAMAGED_SHARES = (0.0, 0.2, 0.4, 0.6, 0.8)


def analyse(methods: Methods, train: Examples, test: Examples) -> dict[str, Any]:
    """Return what the report draws, as JSON values. Scores are of the task's first metric."""
    test = take(test, draw_order(test[1], methods.seed)[:TEST_ROWS])
    metric = metrics_of(methods.target.task)[0].key

    def rate(predict: Predictor, ids: np.ndarray) -> float:
        return score(test[1], predict(ids))[metric]

    model, perceptron = methods.model(train), methods.fit("mlp", train)
    backbones = {
        "pretrained": methods.backbone,
        "untrained": methods.backbone.untrained(methods.seed),
    }
    mapped = take(test, slice(MAP_ROWS))
    layers = range(methods.backbone.encoders.settings.layers + 1)

    random = np.random.RandomState(methods.seed)
    damaged = [random.rand(*test[0].shape) < share for share in DAMAGED_SHARES]
    others = np.stack([random.permutation(cells) for cells in test[0].T], axis=1)
    noisy = [np.where(cells, others, test[0]) for cells in damaged]
    blanked = [np.where(cells, MISSING, test[0]) for cells in damaged]

    def curves(tables: list[np.ndarray], **predictors: Predictor) -> dict[str, list[float]]:
        return {name: [rate(each, ids) for ids in tables] for name, each in predictors.items()}

    return {
        "labels": len(train[1]),
        "rows": len(test[1]),
        "map": {
            "labels": mapped[1].tolist(),
            "points": {
                name: _map(in_batches(backbone.encoders, mapped[0]), methods.seed)
                for name, backbone in backbones.items()
                if len(mapped[1]) >= LEAST_MAP_ROWS
            },
        },
        "probe": {
            name: [rate(_probe(methods, b.encoders, layer, train), test[0]) for layer in layers]
            for name, b in backbones.items()
        }
        | {"mlp": [rate(perceptron, test[0])] * len(layers)},
        "shares": DAMAGED_SHARES,
        "noisy": curves(noisy, pretrained=model.predict_encoded, mlp=perceptron),
        "missing": curves(
            blanked,
            pretrained=model.predict_encoded,
            mean_filled=_mean_filled(model).predict_encoded,
            mlp=perceptron,
        ),
    }


def _map(embeddings: np.ndarray, seed: int) -> list[list[float]]:
    rows = len(embeddings)
    # The jitter keeps identical rows apart, which t-SNE needs.
    jitter = 1e-4 * np.random.RandomState(seed).randn(*embeddings.shape)
    reduced = PCA(min(50, *embeddings.shape), random_state=seed).fit_transform(embeddings + jitter)
    tsne = TSNE(perplexity=min(30, rows / 4), max_iter=500, init="random", random_state=seed)
    return tsne.fit_transform(reduced).astype(float).round(2).tolist()


def _probe(methods: Methods, encoders: Encoders, layers: int, train: Examples) -> Predictor:
    """Fit a linear head on what the first few layers give; on none, the column embeddings."""
    shallow = copy.deepcopy(encoders)
    for member in shallow.each():
        del member.layers[layers:]
    link = Link.of(len(methods.target.classes), train[1])
    ids, labels = link.standardise(train)
    head = fit_linear(shallow, in_batches(shallow.features, ids), labels, methods.settings.C)
    return partial(link.predict, Network(shallow, "linear", head))


def _mean_filled(model: Model) -> Model:
    filled = copy.deepcopy(model)
    for member in filled.network.encoders.each():
        member.embedding.fill_missing_with_mean()
    return filled
