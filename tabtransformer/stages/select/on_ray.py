"""Shortlisting a large table as tasks of Ray Data."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tabtransformer.cluster.failures import unwrapped
from tabtransformer.cluster.ray_data_tasks import stream
from tabtransformer.finetuning.selection.shortlist import Shortlist

Task = TypeVar("Task")


def shortlists_on_ray(
    work: Callable[[Task], Shortlist], tasks: Sequence[Task]
) -> Iterator[Shortlist]:
    with unwrapped():
        yield from stream(len(tasks), lambda index: work(tasks[index]))
