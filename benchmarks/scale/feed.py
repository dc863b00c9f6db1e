"""How quickly the rows are shuffled, and how quickly stand-in workers read their shares."""

import tempfile
import time
from pathlib import Path

from tabtransformer.cluster.ray_data_tasks import stream
from tabtransformer.profiling import markdown
from tabtransformer.settings import PretrainSettings
from tabtransformer.stages.pretrain.shuffle import Shuffle
from tabtransformer.table.files.scan import scan
from tabtransformer.table.schema import Table
from tabtransformer.table.vocabulary import Vocabulary

WORKERS, ROWS_EACH, WINDOW_ROWS = (8, 64), 2048, 1 << 20


def _measure(table: Table, vocabulary: Vocabulary, workers: int) -> list[str]:
    """One pass. The last worker stands for all."""
    size = workers * ROWS_EACH
    settings = PretrainSettings(steps=table.rows // size, batch_size=size, shuffle_rows=WINDOW_ROWS)
    with tempfile.TemporaryDirectory() as workdir:
        shuffle = Shuffle.of(workdir, "", table, vocabulary, 0, settings)
        began = time.perf_counter()
        shuffle.write(on_ray=stream)
        shuffled = shuffle.rows.order.used_rows / (time.perf_counter() - began)
        began = time.process_time()
        steps = sum(map(len, shuffle.rows.batches(0, slice(size - ROWS_EACH, size))))
        read = steps * ROWS_EACH / (time.process_time() - began)
    return [str(workers), f"{shuffled / 1e6:.1f}", f"{read / 1e6:.1f}"]


def limits(folder: Path, vocabulary: Vocabulary) -> str:
    table = scan([str(folder)])
    header = ("Workers", "Shuffled here", "Per CPU second of a worker, its own rows")
    return markdown.table(header, [_measure(table, vocabulary, workers) for workers in WORKERS])
