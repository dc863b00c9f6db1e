"""The pretraining loop, the same for one worker or many, on CPUs or GPUs."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from tabtransformer.backbone import distributed
from tabtransformer.backbone.learner import Learner
from tabtransformer.errors import NonFiniteLossError

CHUNKS_AHEAD = 2
SECONDS_BETWEEN_VOTES = 0.5

Metrics = dict[str, float]


def pretrain(
    learner: Learner,
    chunks: Iterable[np.ndarray],
    held_out: np.ndarray,
    on_step: Callable[[int, Metrics], None],
    on_checkpoint: Callable[[Metrics], None],
    wants_to_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Train from the learner's step to the last, or until a worker wants to stop, and checkpoint.

    `chunks` are this worker's shares of those steps' batches, as (steps, rows, columns) ids.
    `on_step` gets the number of steps done and, when it is time to log, the metrics.
    """
    settings = learner.settings
    batches = prefetch(chunks, learner.device)
    held_out_ids = torch.tensor(held_out, device=learner.device)
    by_frequency = learner.evaluate(held_out_ids, guess=True)
    losses = torch.zeros(len(settings.objectives), device=learner.device)
    steps, waited, began = 0, 0.0, time.perf_counter()
    vote, ending = _StopVote(learner, wants_to_stop), learner.steps_done >= settings.steps

    while not ending:
        asked = time.perf_counter()
        batch = next(batches)
        waited += time.perf_counter() - asked
        losses += learner.step(batch)
        steps += 1

        done = learner.steps_done
        ending = done == settings.steps or vote.says_stop()
        checkpoint_due = ending or done % settings.checkpoint_every == 0
        if not checkpoint_due and done % settings.log_every:
            on_step(done, {})
            continue

        # Only here and in a vote does the host read from the device. All workers see the same
        # sums, so they stop together.
        sums = distributed.total(torch.cat([losses, losses.new_tensor([waited])]))
        *train, all_waited = sums.tolist()
        seconds = time.perf_counter() - began
        held = learner.evaluate(held_out_ids)
        if not (all(map(math.isfinite, train + held)) and learner.parameters.flat.isfinite().all()):
            raise NonFiniteLossError(
                f"The loss stopped being finite between steps {done - steps + 1} and {done}, so "
                "nothing was registered. Lower pretrain.learning_rate "
                f"(now {settings.learning_rate:g}), or set compute.precision to fp32."
            )
        metrics = {
            "rows_per_second": steps * settings.batch_size / seconds,
            "data_wait_share": all_waited / distributed.size() / seconds,
            "learning_rate": learner.optimizer.rate,
        }
        for index, name in enumerate(settings.objectives):
            metrics[f"{name}_loss"] = train[index] / steps
            metrics[f"{name}_held_out_loss"] = held[index]
            metrics[f"{name}_frequency_loss"] = by_frequency[index]
        if checkpoint_due:
            on_checkpoint(metrics)
        on_step(done, metrics)
        losses.zero_()
        steps, waited, began = 0, 0.0, time.perf_counter()


def prefetch(chunks: Iterable[np.ndarray], device: torch.device) -> Iterator[Tensor]:
    """Yield (rows, columns) batches from (steps, rows, columns) chunks that a thread fetches.

    The thread starts at once. A GPU gets each chunk in one asynchronous copy from pinned memory.
    """
    ready: queue.Queue[Tensor | Exception | None] = queue.Queue(CHUNKS_AHEAD)
    on_gpu = device.type == "cuda"

    def fetch() -> None:
        try:
            with torch.cuda.device(device) if on_gpu else nullcontext():
                for chunk in chunks:
                    # A copy by torch would start a second set of OpenMP threads. With more threads
                    # than cores, those of the step sleep between operators instead of spinning.
                    tensor = torch.from_numpy(chunk.copy())
                    ready.put(tensor.pin_memory() if on_gpu else tensor)
            ready.put(None)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=fetch, name="prefetch", daemon=True).start()

    def batches() -> Iterator[Tensor]:
        while (item := ready.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield from item.to(device, non_blocking=True)

    return batches()


class _StopVote:
    """Asks whether any worker wants to stop. All vote at the same steps, about twice a second."""

    def __init__(self, learner: Learner, wants_to_stop: Callable[[], bool]) -> None:
        self.learner, self.wants_to_stop = learner, wants_to_stop
        self.last, self.steps_apart, self.last_time = learner.steps_done, 1, time.perf_counter()

    def says_stop(self) -> bool:
        if self.learner.steps_done < self.last + self.steps_apart:
            return False
        own = [float(self.wants_to_stop()), time.perf_counter() - self.last_time]
        votes, seconds = distributed.total(torch.tensor(own, device=self.learner.device)).tolist()
        fitting = self.steps_apart * SECONDS_BETWEEN_VOTES * distributed.size() / seconds
        self.steps_apart = max(1, min(int(fitting), 2 * self.steps_apart))
        self.last, self.last_time = self.learner.steps_done, time.perf_counter()
        return bool(votes)
