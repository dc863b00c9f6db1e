"""Metrics on their way to MLflow, without training ever waiting for it."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from tabtransformer.errors import UserError
from tabtransformer.registry.runs import Run

log = logging.getLogger(__name__)

PARTING_SECONDS = 5

Send = Callable[[int, Mapping[str, float]], None]


@contextmanager
def live_metrics(open_run: Callable[[], Run]) -> Iterator[Send]:
    """Yield a function that logs a step's metrics from a thread, or drops them if MLflow is down.

    If the block fails, the run is marked so. Otherwise it stays open.
    """
    waiting: queue.SimpleQueue[Callable[[Run], None] | None] = queue.SimpleQueue()

    def send_all() -> None:
        run, warned = None, False
        while action := waiting.get():
            try:
                run = run or open_run()
                action(run)
            except UserError as error:
                if not warned:
                    log.warning(
                        "%s\nTraining goes on, and its checkpoints keep the metrics.", error
                    )
                warned = True

    sending = threading.Thread(target=send_all, name="metrics", daemon=True)
    sending.start()
    waiting.put(lambda run: None)  # so that the run shows before its first metrics
    try:
        yield lambda step, metrics: waiting.put(lambda run: run.log_metrics(metrics, step))
    except BaseException as error:
        waiting.put(lambda run, error=error: run.end(error))  # type: ignore[misc]
        raise
    finally:
        waiting.put(None)
        sending.join(PARTING_SECONDS)
        with suppress(queue.Empty):  # what a store that hangs has not taken
            while True:
                waiting.get_nowait()
        waiting.put(None)
