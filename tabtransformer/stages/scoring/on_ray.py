"""Scoring as tasks of Ray Data."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import TypeVar

import torch

from tabtransformer.cluster.session import RaySession
from tabtransformer.config.schema import Compute

Result = TypeVar("Result")


def map_on_ray(
    work: Callable[[int], Iterable[Result]],
    count: int,
    held: ExitStack,
    needs_gpu: bool,
) -> Iterator[Result]:
    """Yield the tasks' results in order. Ray runs until `held` closes."""
    if not count:
        return iter(())
    logs = held.enter_context(tempfile.TemporaryDirectory(prefix="tt-score-"))
    compute = (
        Compute(gpu=True, workers=max(torch.cuda.device_count(), 1)) if needs_gpu else Compute()
    )
    ray = held.enter_context(RaySession(logs, compute))
    ray.start()
    if needs_gpu:
        ray.resources()  # or refuses a cluster that can never have one
    from tabtransformer.cluster.failures import unwrapped
    from tabtransformer.cluster.ray_data_tasks import stream

    held.enter_context(unwrapped())
    streamed = stream(count, lambda index: list(work(index)), needs_gpu)
    return (each for results in streamed for each in results)
