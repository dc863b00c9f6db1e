"""A look inside a model: each column's effect, embedding maps, layer probes and damaged rows."""

import copy
from functools import partial

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from tabtransformer.backbone.encoder import Encoders
from tabtransformer.backbone.ids import MISSING
from tabtransformer.backbone.runtime import default_settings, in_batches
from tabtransformer.evaluation.baselines import Predictor
from tabtransformer.evaluation.comparison import Methods, Trial
from tabtransformer.evaluation.metrics import metrics_of, score
from tabtransformer.evaluation.results import Analyses, Driver, EmbeddingMap, Shape
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.kinds.text import Text
from tabtransformer.heads.base import Link
from tabtransformer.heads.linear import fit_linear
from tabtransformer.labels.splits import draw_order
from tabtransformer.labels.target import Examples
from tabtransformer.scoring.model import Model

TEST_ROWS, MAP_ROWS, LEAST_MAP_ROWS = 2000, 1000, 10
DAMAGED_SHARES = (0.0, 0.2, 0.4, 0.6, 0.8)
EXPLAINED_ROWS, EXPLAINED_CLASSES = 400, 4
CHARTED_COLUMNS, BARS = 6, 8
LEAST_CHARTED_SHARE = 0.02  # of all that moves the score


@default_settings()
def column_effects(model: Model, ids: np.ndarray, labels: np.ndarray) -> list[Driver]:
    """Rank the columns by their effect on the score. Of many classes, explain the commonest."""
    target, vocabulary, ids = model.target, model.vocabulary, ids[:EXPLAINED_ROWS]
    numbers = [target.positive or 0]
    if target.task == "multiclass":
        commonest = np.argsort(-np.bincount(labels), kind="stable")
        numbers = sorted(commonest[:EXPLAINED_CLASSES].tolist())
    names = target.classes or [target.name]
    parts = {str(names[n]): model.explainer(n).contributions(ids) for n in numbers}
    sizes = sum(np.abs(each - each.mean(axis=0)).mean(axis=0) for each in parts.values())
    shares, drivers = np.asarray(sizes) / (np.sum(sizes) or 1), []
    for rank, at in enumerate(np.argsort(-shares, kind="stable")):
        column, shape = vocabulary.columns[at], None
        is_charted = rank < CHARTED_COLUMNS and shares[at] >= LEAST_CHARTED_SHARE
        if is_charted and column in vocabulary.names:
            place = vocabulary.names.index(column)
            if bars := _bars(vocabulary.features[place]):
                bar_of_row = bars[0][ids[:, place]]
                held = np.unique(bar_of_row).tolist()
                effects = {
                    name: [float(each[bar_of_row == bar, at].mean()) for bar in held]
                    for name, each in parts.items()
                }
                shape = Shape([bars[1][bar] for bar in held], effects)
        drivers.append(Driver(column, float(shares[at]), shape))
    return drivers


def _bars(feature: Feature) -> tuple[np.ndarray, list[str]] | None:
    """Return the bar of each id and the bars' names, or None for a kind that has no chart."""
    if isinstance(feature, Categorical):
        kept = feature.values[:BARS]
        bars = np.minimum(np.arange(len(feature.values)), len(kept))
        return np.array([len(kept) + 1, len(kept), *bars]), [*kept, "(others)", "(empty)"]
    if not isinstance(feature, Numeric) or isinstance(feature, Text):
        return None
    bars = np.unique((feature.mid_ranks * BARS).astype(int), return_inverse=True)[1]
    cuts = [feature.shown(feature.cuts[level]) for level in np.flatnonzero(np.diff(bars))]
    names = [f"below {cuts[0]}" if cuts else "any", *(f"from {cut}" for cut in cuts)]
    return np.array([len(names), -1, *bars]), [*names, "(empty)"]


def analyse(methods: Methods, model: Model, trial: Trial) -> Analyses:
    """Compute the report's 2-D embedding maps, layer probes, and scores on corrupted cells.

    All use a sample of the trial's test rows. `model` was fitted on its training rows.
    """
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
    """Fit a linear head on the output of the first `layers` layers; with 0, on the embeddings."""
    shallow = copy.deepcopy(encoders)
    for member in shallow.each():
        del member.layers[layers:]
    link = Link.of(len(methods.target.classes), train.labels)
    head = fit_linear(shallow, link.standardise(train), methods.settings.C)
    return partial(link.predict, lambda ids: head(shallow.features(ids)))


def _mean_filled(model: Model) -> Model:
    filled = copy.deepcopy(model)
    for member in filled.backbone.encoders.each():
        member.embedding.fill_missing_with_mean()
    return filled
