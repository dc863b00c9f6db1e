"""One attempt at pretraining on Ray Train, from a checkpoint's step to the last."""

import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import ray
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer
from ray.util.queue import Queue

from tabtransformer import storage
from tabtransformer.cluster.failures import unwrapped
from tabtransformer.cluster.rendezvous import torch_config
from tabtransformer.cluster.resources import Demand
from tabtransformer.config import Pipeline
from tabtransformer.errors import UserError
from tabtransformer.stages.checkpoints import CheckpointFolder
from tabtransformer.stages.feed import Feed
from tabtransformer.stages.worker import Work
from tabtransformer.table.order import RowOrder
from tabtransformer.table.schema import Table
from tabtransformer.table.vocabulary import Vocabulary
from tabtransformer.training.group import share_of
from tabtransformer.training.loop import Metrics

# Otherwise glibc returns a step's activations to the kernel, and the next step faults them back in.
WORKER_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}

OnNews = Callable[[int, Metrics], None]


class _Trainer(TorchTrainer):
    def _register_sigint_handler(self, controller: Any) -> None:
        """Leave Ctrl-C alone. Ray's own handler ends the process at once, with no clean-up."""


def train_on_ray(
    pipeline: Pipeline,
    demand: Demand,
    table: Table,
    vocabulary: Vocabulary,
    checkpoints: CheckpointFolder,
    start: int,
    on_news: OnNews,
) -> None:
    """Return once the last step's checkpoint is written."""
    settings, workers = pipeline.pretrain, demand.workers
    order = RowOrder(table.row_groups, pipeline.seed, settings.shuffle_rows)
    shares = [share_of(settings.batch_size, rank, workers) for rank in range(workers)]
    rows = [slice(share.start, share.stop) for share in shares]
    feed = Feed.remote(order, vocabulary, settings, start, rows)  # type: ignore[attr-defined]
    feed.fill.remote()  # reading starts while the workers do
    news = Queue(actor_options={"num_cpus": 0})
    scratch = tempfile.TemporaryDirectory(prefix="tt-train-")
    try:
        held_out = order.read_held_out(vocabulary)
        columns, threads = vocabulary.id_counts(), demand.cpus_per_worker
        work = Work(pipeline, columns, held_out, checkpoints, start, threads, feed, news)
        filesystem, folder = storage.locate(pipeline.path("logs", "ray-train"))
        trainer = _Trainer(
            work.run,
            torch_config=torch_config(demand.gpu, scratch.name),
            scaling_config=ScalingConfig(
                num_workers=workers, use_gpu=demand.gpu, resources_per_worker={"CPU": threads}
            ),
            # A new name each time: under an old one Ray would resume by rules of its own.
            run_config=RunConfig(  # type: ignore[call-arg]  # mypy sees Train V1's class
                name=uuid.uuid4().hex[:12],
                storage_path=folder,
                storage_filesystem=filesystem,
                worker_runtime_env={"env_vars": WORKER_ENVIRONMENT},
            ),
        )
        with _relayed(news, on_news), unwrapped():
            trainer.fit()
    except TrainingFailedError as error:
        last_line = str(error).strip().splitlines()[-1]
        raise UserError(
            f"A worker failed: {last_line}\nRun the command again to resume from the last "
            "checkpoint. Ray's log has the details."
        ) from error
    finally:
        scratch.cleanup()
        ray.kill(feed)
        news.shutdown(force=True)


@contextmanager
def _relayed(news: Queue, on_news: OnNews) -> Iterator[None]:
    """Pass on what the workers send while the block runs."""
    ended = threading.Event()

    def relay() -> None:
        last_round = False
        while not last_round:
            last_round = ended.wait(0.5)
            for step, metrics in news.get_nowait_batch(news.size()):
                on_news(step, metrics)

    with ThreadPoolExecutor(1) as pool:
        relaying = pool.submit(relay)
        try:
            yield
        finally:
            ended.set()
    relaying.result()
