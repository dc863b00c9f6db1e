"""One worker's model and optimiser, and the pretraining step."""

import math
from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from tabtransformer.backbone import distributed, objectives, sparse
from tabtransformer.backbone.adamw import AdamW
from tabtransformer.backbone.devices import Hardware
from tabtransformer.backbone.distributed import FlatParameters
from tabtransformer.backbone.encoder import GROUP_TOKENS, Attention, ColumnEmbedding, Encoders
from tabtransformer.backbone.muon import Muon
from tabtransformer.backbone.objectives import Noise, PretrainingModel, Share
from tabtransformer.backbone.runtime import side_by_side
from tabtransformer.settings import GpuOption, Precision, PretrainSettings

WARM_UP_SHARE = 0.1
HELD_OUT_BATCH_ROWS = 256
MICRO_BATCH_BYTES = 128 << 20
ACTIVATIONS_PER_LAYER = 12  # that the backward pass needs, per number of a token
GPU_SHARE = 0.5  # of its memory, for activations; the backward pass and the allocator need room
BLOCK_ROWS = 16  # the compiled layers take up to so many rows at once
WARM_UPS = 3  # calls before a CUDA graph is recorded


def learning_rate(settings: PretrainSettings, step: int) -> float:
    """Return the rate of a step, counted from 0: constant, or a linear rise and a cosine fall."""
    if settings.schedule == "constant":
        return settings.learning_rate
    warm_up = math.ceil(WARM_UP_SHARE * settings.steps)
    if step < warm_up:
        return settings.learning_rate * (step + 1) / warm_up
    done = (step - warm_up) / (settings.steps - warm_up)
    return settings.learning_rate * (1 + math.cos(math.pi * done)) / 2


def gpu_bytes_per_row(encoders: Encoders) -> int:
    """Return a bound on the bytes per row that torch's layers keep for the backward pass."""
    settings, tokens = encoders.settings, len(encoders.token_at)
    span = min(tokens, GROUP_TOKENS) if settings.attention == "grouped" else tokens
    per_layer = 4 * (ACTIVATIONS_PER_LAYER + 4) * settings.width + 6 * settings.heads * span
    per_token = settings.layers * per_layer + 24 * settings.width
    each = (objectives.classes(column, settings.output_bins) for column in encoders.token_columns)
    classes = sum(int(own.max()) + 1 for own in each)
    return len(encoders.members) * tokens * per_token + 12 * classes


def micro_batches(share: Share, encoders: Encoders, gpu_bytes: int | None = None) -> list[Share]:
    """Cut a worker's share into even parts whose activations fit a CPU's cache or its GPU."""
    room = MICRO_BATCH_BYTES
    bytes_per_row = encoders.width * encoders.settings.layers * ACTIVATIONS_PER_LAYER * 4
    if gpu_bytes:
        room, bytes_per_row = int(GPU_SHARE * gpu_bytes), gpu_bytes_per_row(encoders)
    blocks = math.ceil((share.stop - share.start) / BLOCK_ROWS)
    count = min(blocks, math.ceil(blocks * BLOCK_ROWS * bytes_per_row / room))
    starts = [share.start + index * blocks // count * BLOCK_ROWS for index in range(count)]
    return [Share(start, stop, share.total) for start, stop in pairwise([*starts, share.stop])]


class Learner:
    """Trains a model on this worker's share of each batch. A step never waits for the device."""

    def __init__(
        self,
        model: PretrainingModel,
        settings: PretrainSettings,
        seed: int,
        device: torch.device,
        precision: Precision = "auto",
        options: Collection[GpuOption] = (),
    ) -> None:
        self.model = model.to(device).train()
        self.settings = settings
        self.seed = seed
        self.device = device
        self.options = options
        hardware = Hardware.of_all_workers(device)
        self.dtype = hardware.dtype(precision, model.encoders.settings)
        workers = distributed.size()
        self.share = distributed.share_of(settings.batch_size, distributed.rank(), workers)
        self.parts = micro_batches(self.share, model.encoders, hardware.gpu_bytes)
        # All workers must sum in the same way, and the last has the largest share.
        largest = distributed.share_of(settings.batch_size, workers - 1, workers)
        self.is_whole = len(micro_batches(largest, model.encoders, hardware.gpu_bytes)) == 1
        for module in model.modules():
            if isinstance(module, Attention):
                module.fused = "fused_attention" in options
        self.large = {
            f"{name}.table": sparse.SparseTable(module, settings.weight_decay)
            for name, module in model.named_modules()
            if isinstance(module, ColumnEmbedding) and sparse.is_large(module, settings.batch_size)
        }
        dense = {name: own for name, own in model.named_parameters() if name not in self.large}
        self.parameters = FlatParameters(dense)
        self._parameters_of = {name: model.parameters_of(name) for name in model.objectives}
        self.optimizer = AdamW(self.parameters.flat, settings.weight_decay)
        self.muon = Muon(self.parameters, self.optimizer) if settings.optimizer == "muon" else None
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.steps_done = 0
        self._graph: CudaGraph | None = None

    def autocast(self) -> torch.autocast:
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype, enabled=mixed, cache_enabled=False)

    def _losses(self, ids: Tensor, share: Share, noise: Noise, guess: bool = False) -> Tensor:
        with self.autocast():
            return self.model(ids, share, noise, guess)

    def own_gradient(self, ids: Tensor, keys: Tensor | None = None) -> tuple[Tensor, ...]:
        """Return this worker's losses and gradient, summed over its micro-batches.

        For each of the `large` tables there follow its row of each cell, and each cell's gradient.
        `keys`, if given, seed the cells' corruption in place of the step number: see `Noise`.
        """
        noise, first = Noise(self.seed, self.steps_done, keys=keys), self.share.start
        scale, by_cell = self.scaler.scale(torch.ones((), device=self.device)), []

        def of_objective(name: str, task: Callable[[], Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
            with self.autocast():
                loss, own = task().sum(), self._parameters_of[name]
            found = torch.autograd.grad(loss, list(own.values()), scale)
            return loss.detach(), dict(zip(own, found, strict=True))

        def of(part: Share) -> tuple[Tensor, Tensor]:
            tasks = self.model.tasks(ids[part.start - first : part.stop - first], part, noise)
            calls = [partial(of_objective, *each) for each in tasks.items()]
            done = side_by_side(calls) if ids.is_cpu else [call() for call in calls]
            found = {name: each for _, own in done for name, each in own.items()}
            large = (found[name] for name in self.large)
            by_cell.append([own for each in large for own in (each._indices()[0], each._values())])
            return torch.stack([loss for loss, _ in done]), self.parameters.join(found)

        losses, gradient = of(self.parts[0])
        for more_losses, more_gradient in map(of, self.parts[1:]):
            losses, gradient = losses + more_losses, gradient.add_(more_gradient)
        return losses, gradient, *map(torch.cat, zip(*by_cell, strict=True))

    def backward(self, ids: Tensor) -> tuple[Tensor, ...]:
        """Leave the global batch's gradient in `parameters`; return the rest of `own_gradient`.

        Losses are already divided by the global number of targets, so gradients are summed.
        """
        parameters, noise = self.parameters, Noise(self.seed, self.steps_done)
        can_overlap = torch.distributed.is_initialized() and self.is_whole and not self.large
        if "overlap" in self.options and can_overlap:
            losses = self._losses(ids, self.share, noise)
            parameters.flat.grad = parameters.overlapped_total(self.scaler.scale(losses.sum()))
            return (losses.detach(),)
        if "cuda_graphs" in self.options:
            keys = noise.all_keys().pin_memory().to(self.device, non_blocking=True)
            self._graph = self._graph or CudaGraph(self.own_gradient, ids, keys)
            losses, gradient, *by_cell = (each.clone() for each in self._graph(ids, keys))
        else:
            losses, gradient, *by_cell = self.own_gradient(ids)
        parameters.flat.grad = distributed.total(gradient)
        return losses, *by_cell

    def step(self, ids: Tensor) -> Tensor:
        """Train on this worker's (rows, columns) ids, and return its part of each loss."""
        losses, *by_cell = self.backward(ids)
        rate = self.optimizer.rate = learning_rate(self.settings, self.steps_done)
        for table, rows, own in zip(self.large.values(), by_cell[::2], by_cell[1::2], strict=True):
            if self.scaler.is_enabled():  # what has overflowed in fp16 is left out
                own = (own / self.scaler.scale(own.new_ones(()))).nan_to_num(0, 0, 0)
            table.step(rows, own, self.share, self.steps_done, rate)
        with self.muon.replacing_step() if self.muon else nullcontext():
            self.scaler.step(self.optimizer)  # type: ignore[arg-type]
        self.scaler.update()
        self.steps_done += 1
        return losses

    @torch.no_grad()
    def evaluate(self, ids: Tensor, guess: bool = False) -> list[float]:
        """Return each loss on rows that all workers hold, under the same corruption every time."""
        self.model.eval()
        losses = torch.zeros(len(self.settings.objectives), device=self.device)
        for index, batch in enumerate(ids.split(HELD_OUT_BATCH_ROWS)):
            if index % distributed.size() == distributed.rank():
                whole, noise = Share(0, len(batch), len(batch)), Noise(self.seed, -1 - index)
                losses += self._losses(batch, whole, noise, guess) * len(batch) / len(ids)
        self.model.train()
        return distributed.total(losses).tolist()


class CudaGraph:
    """Records a function's GPU work and replays it. Only tensors may change between calls."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], *examples: Tensor) -> None:
        self._inputs = [example.clone() for example in examples]
        aside = torch.cuda.Stream()
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):
            for _ in range(WARM_UPS):
                function(*self._inputs)
        torch.cuda.current_stream().wait_stream(aside)
        self._graph = torch.cuda.CUDAGraph()
        # Other threads go on using CUDA: the prefetcher's and NCCL's.
        with torch.cuda.graph(self._graph, stream=aside, capture_error_mode="thread_local"):
            self._outputs = function(*self._inputs)

    def __call__(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        """Replay the function on new arguments. The next call overwrites the results."""
        for place, argument in zip(self._inputs, arguments, strict=True):
            place.copy_(argument)
        self._graph.replay()
        return self._outputs
