"""Scoring as tasks of Ray Data."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TypeVar

from tabtransformer.cluster.session import RaySession
from tabtransformer.config.schema import Compute

Result = TypeVar("Result")


def map_on_ray(
    work: Callable[[int], list[Result]], count: int, on_gpus: bool, held: ExitStack
) -> Iterator[Result]:
    """Yield the tasks' results in order. Ray runs until `held` closes."""
    if not count:
        return iter(())
    logs = held.enter_context(tempfile.TemporaryDirectory(prefix="tt-score-"))
    held.enter_context(RaySession(logs, Compute())).start()
    from tabtransformer.cluster.failures import unwrapped
    from tabtransformer.cluster.ray_data_tasks import stream

    held.enter_context(unwrapped())
    return (each for results in stream(count, work, on_gpus) for each in results)
