"""One worker's model and optimiser, and the pretraining step."""

import math

import torch
from torch import Tensor

from tabtransformer.model.noise import Noise, Share
from tabtransformer.model.pretraining import PretrainingModel
from tabtransformer.settings import Precision, PretrainSettings
from tabtransformer.training import group
from tabtransformer.training.precision import dtype_for

WARM_UP_SHARE = 0.1
HELD_OUT_BATCH_ROWS = 256


def learning_rate(settings: PretrainSettings, step: int) -> float:
    """Return the rate of a step, counted from 0: constant, or a linear rise and a cosine fall."""
    if settings.schedule == "constant":
        return settings.learning_rate
    warm_up = math.ceil(WARM_UP_SHARE * settings.steps)
    if step < warm_up:
        return settings.learning_rate * (step + 1) / warm_up
    done = (step - warm_up) / (settings.steps - warm_up)
    return settings.learning_rate * (1 + math.cos(math.pi * done)) / 2


class Learner:
    """Takes steps on this worker's share of each batch. A step never waits for the device."""

    def __init__(
        self,
        model: PretrainingModel,
        settings: PretrainSettings,
        seed: int,
        device: torch.device,
        precision: Precision = "auto",
    ) -> None:
        self.model = model.to(device).train()
        self.settings = settings
        self.seed = seed
        self.device = device
        self.dtype = dtype_for(device, precision)
        self.share = group.share_of(settings.batch_size, group.rank(), group.size())
        self.parameters = list(model.parameters())
        # The fused optimiser also takes the scaler's overflow flag without a read by the host.
        self.optimizer = torch.optim.AdamW(
            self.parameters, weight_decay=settings.weight_decay, fused=True
        )
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.steps_done = 0

    def _losses(self, ids: Tensor, share: Share, step: int, guess: bool = False) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.model(ids, share, Noise(self.seed, step), guess)

    def backward(self, ids: Tensor) -> Tensor:
        """Leave the global batch's gradient in the parameters; return this share's losses.

        Losses are already divided by the global number of targets, so gradients are summed. They
        travel as one buffer of fixed layout, so the order of additions survives a resume.
        """
        self.optimizer.zero_grad()
        losses = self._losses(ids, self.share, self.steps_done)
        gradients = torch.autograd.grad(self.scaler.scale(losses.sum()), self.parameters)
        summed = group.total(torch.cat([gradient.flatten() for gradient in gradients]))
        parts = summed.split([parameter.numel() for parameter in self.parameters])
        for parameter, part in zip(self.parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)
        return losses.detach()

    def step(self, ids: Tensor) -> Tensor:
        """Train on this worker's (rows, columns) ids, and return its part of each loss."""
        losses = self.backward(ids)
        self.optimizer.param_groups[0]["lr"] = learning_rate(self.settings, self.steps_done)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.steps_done += 1
        return losses

    @torch.no_grad()
    def evaluate(self, ids: Tensor, guess: bool = False) -> list[float]:
        """Return each loss on rows that all workers hold, under the same corruption every time."""
        self.model.eval()
        losses = torch.zeros(len(self.settings.objectives), device=self.device)
        for index, batch in enumerate(ids.split(HELD_OUT_BATCH_ROWS)):
            if index % group.size() == group.rank():
                whole = Share(0, len(batch), len(batch))
                losses += self._losses(batch, whole, -1 - index, guess) * len(batch) / len(ids)
        self.model.train()
        return group.total(losses).tolist()
