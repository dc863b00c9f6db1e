"""The paper's MLP baselines: plain, sparse, with a bottleneck, and using unlabeled rows."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from tabtransformer.evaluation.baselines import Predictor
from tabtransformer.finetuning.draws import for_early_stopping
from tabtransformer.model.columns import IdLookup
from tabtransformer.model.heads import mlp
from tabtransformer.model.seeded import Linear
from tabtransformer.scoring.link import Link
from tabtransformer.settings import HeadSettings
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.training.examples import Examples
from tabtransformer.training.supervised import BATCH_ROWS, train_network

WIDTH = 64
MOST_CATEGORIES = 100
TRAINING = HeadSettings(learning_rate=1e-3)
ENTROPY_WEIGHT = 0.5
PSEUDO_LABEL_WEIGHT, RAMP_START, RAMP_END = 3.0, 30, 70
PRUNINGS, PRUNED_SHARE = 2, 0.68  # which leaves a tenth of the hidden weights
BOTTLENECK, BOTTLENECK_WEIGHT = 32, 0.01
SWAP_RATE, AUTOENCODER_STEPS = 0.15, 1000


class OneHotMlp(nn.Module):
    """(rows, columns) ids -> (rows, outputs), from one-hot categories and normal scores."""

    def __init__(self, vocabulary: Vocabulary, outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        places, values, self.inputs = [], [], 0  # per id: which input it sets, and to what
        for feature in vocabulary.features:
            ids = np.arange(len(feature.id_counts))
            if trends := feature.trends():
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
    """Fit the baseline of that name."""
    link = Link.of(classes, train.labels)
    train, held = map(link.standardise, for_early_stopping(train, validation, seed))
    generator = torch.Generator().manual_seed(seed)

    def some_rows() -> Tensor:
        assert unlabeled is not None
        rows = torch.randint(len(unlabeled), (BATCH_ROWS,), generator=generator)
        return torch.tensor(unlabeled[rows])

    def entropy(epoch: int) -> Tensor:
        logits = network(some_rows())
        return ENTROPY_WEIGHT * nn.functional.cross_entropy(logits, logits.softmax(dim=1))

    def pseudo_labels(epoch: int) -> Tensor:
        ramp = min(max((epoch - RAMP_START) / (RAMP_END - RAMP_START), 0), 1)
        logits = network(some_rows())
        return (
            PSEUDO_LABEL_WEIGHT * ramp * nn.functional.cross_entropy(logits, logits.argmax(dim=1))
        )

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
        noisy = torch.where(
            torch.rand(ids.shape, generator=generator) < SWAP_RATE, some_rows(), ids
        )
        optimizer.zero_grad()
        restored = autoencoder(network.features(noisy))
        nn.functional.mse_loss(restored, network.features(ids)).backward()
        optimizer.step()
