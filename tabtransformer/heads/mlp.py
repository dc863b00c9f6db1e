"""The `mlp` head, which is the paper's: the encoders and an MLP train together, and stop early."""

import copy
import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Generator, Tensor, nn

from tabtransformer.backbone.encoder import Linear
from tabtransformer.backbone.runtime import in_batches
from tabtransformer.errors import NonFiniteLossError
from tabtransformer.heads.base import EncoderHead, Link, Manifest, Pretrained, Training, Weights
from tabtransformer.labels.splits import for_early_stopping
from tabtransformer.labels.target import Examples
from tabtransformer.settings import HeadSettings

BATCH_ROWS = 128


class MlpHead(EncoderHead):
    """An MLP on the encoders' features. Fitting it tunes the encoders too."""

    name = "mlp"

    def __init__(self, backbone: Pretrained, outputs: int, seed: int = 0) -> None:
        width = backbone.encoders.feature_width
        super().__init__(backbone, mlp(width, width, outputs, Generator().manual_seed(seed)))
        # A number gets the size of a whole token, or an MLP on few labels would overlook it.
        self.plain_weight = backbone.encoders.settings.width**0.5

    @classmethod
    def fit(cls, backbone: Pretrained, training: Training) -> tuple[Self, Link]:
        classes, train, validation, settings, seed, _ = training
        link = Link.of(classes, train.labels, train.weights)
        head, held = cls(backbone, link.outputs, seed), validation and link.standardise(validation)
        train_network(
            head, *for_early_stopping(link.standardise(train), held, seed), settings, seed
        )
        return head, link.floored_for(head, train)

    @classmethod
    def blank(cls, backbone: Pretrained, manifest: Manifest, weights: Weights) -> Self:
        return cls(backbone, Link(**manifest["link"]).outputs)


def mlp(inputs: int, width: int, outputs: int, generator: Generator) -> nn.Sequential:
    """The paper's MLP: (rows, inputs) -> (rows, outputs), through 4 and 2 times the width."""
    return nn.Sequential(
        Linear(inputs, 4 * width, generator),
        nn.BatchNorm1d(4 * width),
        nn.SELU(),
        Linear(4 * width, 2 * width, generator),
        nn.BatchNorm1d(2 * width),
        nn.SELU(),
        Linear(2 * width, outputs, generator),
    )


def train_network(
    network: nn.Module,
    train: Examples,
    validation: Examples,
    settings: HeadSettings,
    seed: int,
    penalty: Callable[[int], Tensor] | None = None,
) -> None:
    """Train a network, and leave it with the weights of the epoch of lowest validation loss.

    `penalty` takes the epoch, and is added to each batch's loss.
    """
    ids, labels = map(torch.tensor, train)
    weights, held_weights = _weights(train), _weights(validation)
    _start_from_the_mean(network, labels, weights)
    optimizer = torch.optim.AdamW(network.parameters(), lr=settings.learning_rate, fused=True)
    generator = torch.Generator().manual_seed(seed)
    best_loss, best_epoch, best_weights = math.inf, 0, network.state_dict()
    for epoch in range(settings.max_epochs):
        network.train()
        # Batches of even size: batch norm cannot train on a last batch of one row.
        order = torch.randperm(len(ids), generator=generator)
        for rows in order.tensor_split(math.ceil(len(ids) / BATCH_ROWS)):
            optimizer.zero_grad()
            error = _loss(
                network(ids[rows]), labels[rows], None if weights is None else weights[rows]
            )
            (error + penalty(epoch) if penalty else error).backward()
            optimizer.step()
        outputs = torch.from_numpy(in_batches(network.eval(), validation.ids))
        loss = _loss(outputs, torch.tensor(validation.labels), held_weights).item()
        if not math.isfinite(loss):
            raise NonFiniteLossError(
                f"The fine-tuning loss stopped being finite in epoch {epoch + 1}. "
                f"Lower finetune.learning_rate (now {settings.learning_rate:g})."
            )
        if loss < best_loss:
            best_loss, best_epoch, best_weights = loss, epoch, copy.deepcopy(network.state_dict())
        elif epoch - best_epoch >= settings.patience:
            break
    network.load_state_dict(best_weights)


def _weights(rows: Examples) -> Tensor | None:
    return None if rows.is_even else torch.tensor(rows.relative_weights).float()


def _loss(outputs: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    reduction = "mean" if weights is None else "none"
    if labels.is_floating_point():
        loss = nn.functional.mse_loss(outputs[:, 0], labels.float(), reduction=reduction)
    else:
        loss = nn.functional.cross_entropy(outputs, labels, reduction=reduction)
    return loss if weights is None else (weights * loss).mean()


@torch.no_grad()
def _start_from_the_mean(network: nn.Module, labels: Tensor, weights: Tensor | None) -> None:
    """Make the network predict the mean label. Few labels would overfit before it learned that."""
    *_, last = (module for module in network.modules() if isinstance(module, nn.Linear))
    last.weight.zero_()
    last.bias.zero_()
    if not labels.is_floating_point():
        last.bias.copy_((labels.bincount(weights, minlength=len(last.bias)) + 0.5).log())
