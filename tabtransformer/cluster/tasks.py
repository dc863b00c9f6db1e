"""Mapping a function over items as tasks of Ray Data, and unwrapping their errors."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata
from ray.exceptions import RayTaskError

from tabtransformer.cluster import capacity, process, ray_internals
from tabtransformer.errors import UserError

BUFFERED_BYTES = 256 << 20  # how far work may run ahead of its consumer
TASK_ENVIRONMENT = {
    "POLARS_MAX_THREADS": "1",
    # On Zen 4, numpy sorts ten times slower with AVX-512 than without. It ignores unknown names.
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_SKX AVX512_ICL AVX512_SPR",
}


def map_tasks(work: Callable[[Any], Any], items: Sequence[Any], gpu: bool) -> Iterator[Any]:
    """Call `work` on the items in parallel, and yield its results in their order.

    Tasks read their own row groups: Ray's parquet reader would settle a schema of its own from the
    first few files.
    """
    # An embedded Ray may have been told of more CPUs than there are.
    cores = process.local_cores() if capacity.is_embedded() else None
    compute: Any = ray.data.TaskPoolStrategy(size=cores)
    if gpu:  # Ray would start a new process for each task with a GPU, but keeps an actor
        gpus = int(ray.cluster_resources().get("GPU", 0))
        most = min(gpus or len(items), len(items))
        compute = ray.data.ActorPoolStrategy(min_size=1, max_size=most)
    with unwrapped():
        dataset = ray.data.read_datasource(
            _Numbered(len(items), ray.put(lambda index: work(items[index]))),
            override_num_blocks=len(items),
            compute=compute,
            num_gpus=int(gpu),
            runtime_env={"env_vars": TASK_ENVIRONMENT},
        )
        context = dataset.context
        context.enable_progress_bars = False
        context.execution_options.preserve_order = True
        context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
            object_store_memory=BUFFERED_BYTES
        )
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            for content in batch["result"]:
                yield pickle.loads(content.as_buffer())


class _Numbered(ray.data.Datasource):
    """A source whose task number i calls a function, kept in Ray's object store, on i."""

    def __init__(self, count: int, work: Any) -> None:
        self._count, self._work = count, work

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        about = BlockMetadata(num_rows=1, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(partial(_run, self._work, i), about) for i in range(self._count)]


@lru_cache(maxsize=1)
def _fetched(work: Any) -> Callable[[int], Any]:
    """Keep the function, so that a process loads a model, and moves it to its GPU, only once."""
    return ray.get(work)


def _run(work: Any, index: int) -> Iterator[pa.Table]:
    """Yield the result as one row, so that Ray Data neither cuts it nor joins it with another."""
    # Pickled only for the trip through Ray's object store, as any task's result is.
    content = pickle.dumps(_fetched(work)(index))
    yield pa.table({"result": pa.array([content], pa.large_binary())})


@contextmanager
def unwrapped() -> Iterator[None]:
    """Raise a UserError that Ray has wrapped in its own errors as it was first raised."""
    try:
        yield
    except Exception as error:  # Ray's errors and Ray Train's share no narrower class
        for cause in _causes(error):
            if isinstance(cause, UserError):
                raise cause from None
        raise


def root_cause(error: BaseException) -> str:
    """Return the first line of the innermost error's message."""
    *_, innermost = error, *_causes(error)
    return str(innermost).strip().partition("\n")[0] or type(innermost).__name__


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an error and all that led to it, outermost first."""
    if not isinstance(error, RayTaskError):  # that is a copy of its cause, with another message
        yield error
    for inner in ray_internals.inner_errors(error):
        yield from _causes(inner)
