"""The stream of global batches from Ray Data, dealt out to the workers. Imports no torch."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import ray

from tabtransformer.cluster.worker_resources import FEED_CPUS
from tabtransformer.settings import PretrainSettings
from tabtransformer.table.row_order import RowOrder
from tabtransformer.table.vocabulary import Vocabulary

CHUNK_ROWS = 32_768  # about this many rows travel to each worker at once
KEPT_CELLS = 64_000_000  # of 4 bytes


def _windows(order: RowOrder, vocabulary: Vocabulary, numbers: range) -> Iterator[np.ndarray]:
    """Yield windows of ids. Rows that will come again are encoded once, if they fit in memory."""
    if order.windows_per_epoch == 1:  # quicker than starting Ray Data
        whole = order.read_pieces(order.pieces_of(0), vocabulary)
        return (order.shuffled(number, whole) for number in numbers)
    from tabtransformer.cluster.ray_data_tasks import stream

    fits = order.epoch_rows * len(vocabulary.features) <= KEPT_CELLS
    if not fits or len(numbers) <= order.windows_per_epoch:
        return stream(len(numbers), lambda index: order.read_window(numbers[index], vocabulary))

    unread, first_reads = set(range(len(order.pieces))), []
    for number in numbers[: 2 * order.windows_per_epoch]:  # these hold a whole epoch
        if new := unread.intersection(order.pieces_of(number)):
            first_reads.append(sorted(new))
            unread -= new
    arriving = stream(
        len(first_reads), lambda index: order.read_pieces(first_reads[index], vocabulary)
    )
    kept: dict[int, np.ndarray] = {}

    def from_kept(number: int) -> np.ndarray:
        if not kept.keys() >= set(order.pieces_of(number)):
            kept.update(next(arriving))
        return order.shuffled(number, kept)

    return map(from_kept, numbers)


def global_batches(
    order: RowOrder, vocabulary: Vocabulary, settings: PretrainSettings, start: int, per_chunk: int
) -> Iterator[np.ndarray]:
    """Yield the batches from step `start` to the last as (steps, rows, features) chunks."""
    batch_size, left = settings.batch_size, settings.steps - start
    first, rows_done = order.locate(start * batch_size)
    last, _ = order.locate(settings.steps * batch_size - 1)
    windows = _windows(order, vocabulary, range(first, last + 1))
    rows = next(windows)[rows_done:]
    while steps := min(per_chunk, left):
        parts, held = [rows], len(rows)
        while held < steps * batch_size:
            parts.append(next(windows))
            held += len(parts[-1])
        chunk, rows = np.split(np.concatenate(parts) if parts[1:] else rows, [steps * batch_size])
        left -= steps
        yield chunk.reshape(steps, batch_size, -1)


class Chunk(NamedTuple):
    step: int  # of its first batch
    batches: np.ndarray  # (steps, rows, features)


def in_step(chunks: Iterable[Chunk], step: int) -> Iterator[np.ndarray]:
    """Refuse batches that are not those of the next steps. Training on them would go unnoticed."""
    for chunk in chunks:
        if chunk.step != step:
            raise RuntimeError(f"A worker at step {step} was given the rows of step {chunk.step}.")
        step += len(chunk.batches)
        yield chunk.batches


@ray.remote(num_cpus=FEED_CPUS)
class Feed:
    """Gives each worker its rows of every batch.

    Ray Data's own split deals whole blocks to whichever worker suits it, so a batch would depend on
    timing and on the number of workers. Workers step together, which keeps the queues here short.
    """

    def __init__(
        self,
        order: RowOrder,
        vocabulary: Vocabulary,
        settings: PretrainSettings,
        start: int,
        shares: Sequence[slice],
    ) -> None:
        per_chunk = max(1, CHUNK_ROWS * len(shares) // settings.batch_size)
        self._chunks = global_batches(order, vocabulary, settings, start, per_chunk)
        self._shares, self._step = shares, start
        self._queues: list[deque[Chunk]] = [deque() for _ in shares]

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def fill(self) -> None:
        if (chunk := next(self._chunks, None)) is not None:
            for queue, share in zip(self._queues, self._shares, strict=True):
                queue.append(Chunk(self._step, np.ascontiguousarray(chunk[:, share])))
            self._step += len(chunk)

    def take(self, rank: int) -> Chunk | None:
        """Return a worker's next chunk; None after the last."""
        if not self._queues[rank]:
            self.fill()
        return self._queues[rank].popleft() if self._queues[rank] else None
