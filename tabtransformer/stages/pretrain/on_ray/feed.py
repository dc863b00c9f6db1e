"""The stream of rows, from Ray Data to the workers. Imports no torch."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import ray

from tabtransformer.cluster.blocks import as_block, content_of
from tabtransformer.cluster.worker_resources import FEED_CPUS
from tabtransformer.settings import PretrainSettings
from tabtransformer.table.row_order import RowOrder
from tabtransformer.table.vocabulary import Vocabulary

CHUNK_ROWS = 32_768  # about this many go to a worker's device at once
KEPT_CELLS = 64_000_000  # of 4 bytes


class Stretch(NamedTuple):
    """Rows of the stream: a part of a block of ids in Ray's object store."""

    position: int  # of its first row
    block: Any
    rows: slice


def _from_memory(order: RowOrder, vocabulary: Vocabulary, numbers: range) -> Iterator[np.ndarray]:
    """Yield windows of ids, for which each row is encoded once."""
    if order.windows_per_epoch == 1:  # quicker than starting Ray Data
        whole = order.read_pieces(order.pieces_of(0), vocabulary)
        return (order.shuffled(number, whole) for number in numbers)
    from tabtransformer.cluster.ray_data_tasks import stream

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


def _blocks(order: RowOrder, vocabulary: Vocabulary, numbers: range) -> Iterator[tuple[Any, int]]:
    """Yield each block's reference and its number of rows."""
    fits = order.epoch_rows * len(vocabulary.features) <= KEPT_CELLS
    if order.windows_per_epoch > 1 and not (fits and len(numbers) > order.windows_per_epoch):
        from tabtransformer.cluster.ray_data_tasks import stream_blocks

        blocks = stream_blocks(
            len(numbers), lambda i: order.read_window(numbers[i], vocabulary).tobytes()
        )
        yield from zip(blocks, map(order.rows_in, numbers), strict=True)
        return
    held, rows = [], 0
    for number, window in zip(numbers, _from_memory(order, vocabulary, numbers), strict=True):
        held.append(window)
        if (rows := rows + len(window)) >= CHUNK_ROWS or number == numbers[-1]:
            yield ray.put(as_block(b"".join(each.tobytes() for each in held))), rows
            held, rows = [], 0


def stretches(
    order: RowOrder, vocabulary: Vocabulary, settings: PretrainSettings, start: int
) -> Iterator[Stretch]:
    """Yield the rows from step `start` to the last."""
    position, end = start * settings.batch_size, settings.steps * settings.batch_size
    (first, skipped), (last, _) = order.locate(position), order.locate(end - 1)
    for block, rows in _blocks(order, vocabulary, range(first, last + 1)):
        taken = min(rows - skipped, end - position)
        yield Stretch(position, block, slice(skipped, skipped + taken))
        position, skipped = position + taken, 0


def own_batches(
    given: Iterable[Stretch], start: int, batch_size: int, features: int, share: slice
) -> Iterator[np.ndarray]:
    """Yield a worker's rows of each batch from step `start`, as (steps, rows, features) chunks."""
    position, begun = start * batch_size, np.zeros((0, features), np.int32)
    per_chunk = max(1, CHUNK_ROWS // (share.stop - share.start))
    for stretch in given:
        if stretch.position != position:  # training on them would go unnoticed
            steps = position // batch_size, stretch.position // batch_size
            raise RuntimeError("A worker at step {} was given the rows of step {}.".format(*steps))
        ids = np.frombuffer(content_of(ray.get(stretch.block)), np.int32)
        rows = ids.reshape(-1, features)[stretch.rows]
        position += len(rows)
        if len(begun):
            lacking = batch_size - len(begun)
            begun, rows = np.concatenate([begun, rows[:lacking]]), rows[lacking:]
            if len(begun) < batch_size:
                continue
            yield begun[None, share]
        whole, begun = np.split(rows, [len(rows) - len(rows) % batch_size])
        batches = whole.reshape(-1, batch_size, features)
        for first in range(0, len(batches), per_chunk):
            yield batches[first : first + per_chunk, share]


@ray.remote(num_cpus=FEED_CPUS)
class Feed:
    """Tells every worker the same blocks, in the same order. The rows do not pass through here.

    Ray Data's own split deals whole blocks to whichever worker suits it, so a batch would depend on
    timing and on the number of workers. Workers step together, which keeps the queues here short.
    """

    def __init__(
        self,
        order: RowOrder,
        vocabulary: Vocabulary,
        settings: PretrainSettings,
        start: int,
        workers: int,
    ) -> None:
        self._stretches = stretches(order, vocabulary, settings, start)
        self._queues: list[deque[Stretch]] = [deque() for _ in range(workers)]

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def fill(self) -> None:
        if (stretch := next(self._stretches, None)) is not None:
            for queue in self._queues:
                queue.append(stretch)

    def take(self, rank: int) -> Stretch | None:
        """Return a worker's next stretch; None after the last."""
        if not self._queues[rank]:
            self.fill()
        return self._queues[rank].popleft() if self._queues[rank] else None
