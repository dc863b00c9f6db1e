"""A look inside one budget's model: maps, a probe per layer, and damage to the test rows."""

import copy
from functools import partial

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from tabtransformer.backbone.encoder import Encoders
from tabtransformer.backbone.ids import MISSING
from tabtransformer.backbone.runtime import in_batches
from tabtransformer.evaluation.baselines import Predictor
from tabtransformer.evaluation.comparison import Methods, Trial
from tabtransformer.evaluation.metrics import metrics_of, score
from tabtransformer.evaluation.results import Analyses, EmbeddingMap
from tabtransformer.heads.base import Link, Network
from tabtransformer.heads.linear import fit_linear
from tabtransformer.labels.splits import draw_order
from tabtransformer.labels.target import Examples
from tabtransformer.scoring.model import Model

TEST_ROWS, MAP_ROWS, LEAST_MAP_ROWS = 2000, 1000, 10
DAMAGED_SHARES = (0.0, 0.2, 0.4, 0.6, 0.8)


def analyse(methods: Methods, model: Model, trial: Trial) -> Analyses:
    """`model` was fitted on the trial's training rows. Scores are of the task's first metric."""
    train = trial.train
    test = trial.test.take(draw_order(trial.test.labels, methods.seed)[:TEST_ROWS])
    metric = metrics_of(methods.target.task)[0].key

    def rate(predict: Predictor, ids: np.ndarray) -> float:
        return score(test.labels, predict(ids))[metric]

    mlp = methods.fit("mlp", train)
    backbones = {
        "pretrained": methods.backbone,
        "untrained": methods.backbone.untrained(methods.seed),
    }
    mapped = test.take(slice(MAP_ROWS))
    layers = range(methods.backbone.encoders.settings.layers + 1)

    random = np.random.RandomState(methods.seed)
    damaged = [random.rand(*test.ids.shape) < share for share in DAMAGED_SHARES]
    others = np.stack([random.permutation(cells) for cells in test.ids.T], axis=1)
    noisy = [np.where(cells, others, test.ids) for cells in damaged]
    blanked = [np.where(cells, MISSING, test.ids) for cells in damaged]

    def curves(tables: list[np.ndarray], **predictors: Predictor) -> dict[str, list[float]]:
        return {name: [rate(each, ids) for ids in tables] for name, each in predictors.items()}

    points = {
        name: _map(in_batches(backbone.encoders, mapped.ids), methods.seed)
        for name, backbone in backbones.items()
        if len(mapped.labels) >= LEAST_MAP_ROWS
    }
    probe = {
        name: [rate(_probe(methods, each.encoders, layer, train), test.ids) for layer in layers]
        for name, each in backbones.items()
    }
    return Analyses(
        labels=len(train.labels),
        rows=len(test.labels),
        map=EmbeddingMap(mapped.labels.tolist(), points),
        probe=probe | {"mlp": [rate(mlp, test.ids)] * len(layers)},
        shares=list(DAMAGED_SHARES),
        noisy=curves(noisy, pretrained=model.predict_encoded, mlp=mlp),
        missing=curves(
            blanked,
            pretrained=model.predict_encoded,
            mean_filled=_mean_filled(model).predict_encoded,
            mlp=mlp,
        ),
    )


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
    link = Link.of(len(methods.target.classes), train.labels)
    head = fit_linear(shallow, link.standardise(train), methods.settings.C)
    return partial(link.predict, Network(shallow, "linear", head))


def _mean_filled(model: Model) -> Model:
    filled = copy.deepcopy(model)
    for member in filled.backbone.encoders.each():
        member.embedding.fill_missing_with_mean()
    return filled
