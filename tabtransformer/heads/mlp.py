"""The paper's supervised training: all weights together, at a constant rate, stopped early."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor, nn

from tabtransformer.backbone.encoder import Linear
from tabtransformer.backbone.runtime import in_batches
from tabtransformer.errors import NonFiniteLossError
from tabtransformer.labels.target import Examples
from tabtransformer.settings import HeadSettings

BATCH_ROWS = 128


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


def _loss(outputs: Tensor, labels: Tensor) -> Tensor:
    if labels.is_floating_point():
        return nn.functional.mse_loss(outputs[:, 0], labels.float())
    return nn.functional.cross_entropy(outputs, labels)


@torch.no_grad()
def _start_from_the_mean(network: nn.Module, labels: Tensor) -> None:
    """Otherwise few labels overfit before the output has even found the classes' frequencies."""
    *_, last = (module for module in network.modules() if isinstance(module, nn.Linear))
    last.weight.zero_()
    last.bias.zero_()
    if not labels.is_floating_point():
        last.bias.copy_((labels.bincount(minlength=len(last.bias)) + 0.5).log())


def train_network(
    network: nn.Module,
    train: Examples,
    validation: Examples,
    settings: HeadSettings,
    seed: int,
    penalty: Callable[[int], Tensor] | None = None,
) -> None:
    """Leave the network with the weights of the epoch of lowest validation loss.

    `penalty` takes the epoch, and is added to each batch's loss.
    """
    ids, labels = map(torch.tensor, train)
    _start_from_the_mean(network, labels)
    optimizer = torch.optim.AdamW(network.parameters(), lr=settings.learning_rate, fused=True)
    generator = torch.Generator().manual_seed(seed)
    best_loss, best_epoch, best_weights = math.inf, 0, network.state_dict()
    for epoch in range(settings.max_epochs):
        network.train()
        # Batches of even size: batch norm cannot train on a last batch of one row.
        order = torch.randperm(len(ids), generator=generator)
        for rows in order.tensor_split(math.ceil(len(ids) / BATCH_ROWS)):
            optimizer.zero_grad()
            (
                _loss(network(ids[rows]), labels[rows]) + (penalty(epoch) if penalty else 0)
            ).backward()
            optimizer.step()
        outputs = torch.from_numpy(in_batches(network.eval(), validation.ids))
        loss = _loss(outputs, torch.tensor(validation.labels)).item()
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
