"""The paper's fine-tuning: encoder and head together, at a constant rate, with early stopping."""

import copy
import math

import numpy as np
import torch
from torch import nn

from tabtransformer.errors import NonFiniteLossError
from tabtransformer.model.heads import Classifier
from tabtransformer.model.inference import in_batches
from tabtransformer.settings import HeadSettings

BATCH_ROWS = 128

Examples = tuple[np.ndarray, np.ndarray]  # (rows, columns) ids and (rows,) class numbers


def train_classifier(
    network: Classifier, train: Examples, validation: Examples, settings: HeadSettings, seed: int
) -> None:
    """Leave the network with the weights of the epoch of lowest validation loss."""
    ids, classes = map(torch.tensor, train)
    optimizer = torch.optim.AdamW(network.parameters(), lr=settings.learning_rate, fused=True)
    generator = torch.Generator().manual_seed(seed)
    best_loss, best_epoch, best_weights = math.inf, 0, network.state_dict()
    for epoch in range(settings.max_epochs):
        network.train()
        # Batches of even size: batch norm cannot train on a last batch of one row.
        order = torch.randperm(len(ids), generator=generator)
        for rows in order.tensor_split(math.ceil(len(ids) / BATCH_ROWS)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(ids[rows]), classes[rows]).backward()
            optimizer.step()
        logits = torch.from_numpy(in_batches(network.eval(), validation[0]))
        loss = nn.functional.cross_entropy(logits, torch.tensor(validation[1])).item()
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
