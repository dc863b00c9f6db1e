"""This process's output, signals, environment and cores."""

import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tabtransformer.errors import TERMINATED

STATUS = TERMINATED

# Users' text is never read as markup.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False)


class _Handler(logging.Handler):
    """Prints log records to stderr. One with `extra={"once": True}` is not repeated."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "once", False):
            if record.getMessage() in self._shown:
                return
            self._shown.add(record.getMessage())
        if record.levelno >= logging.WARNING:
            stderr.print(f"Warning: {record.getMessage()}", style="yellow", soft_wrap=True)
        else:
            stderr.print(record.getMessage(), soft_wrap=True)


def show_logs() -> None:
    """Print this package's log on stderr."""
    logger = logging.getLogger("tabtransformer")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


@contextmanager
def progress(
    title: str, total: int, done: int = 0, log_seconds: float = math.inf
) -> Iterator[Callable[[int], None]]:
    """Show a bar with the time left on a terminal, and elsewhere a line every `log_seconds`.

    Yields a function that takes the count done.
    """
    columns = (
        TextColumn(title, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
    )
    with Progress(
        *columns,
        console=stderr,
        transient=True,
        disable=not stderr.is_terminal,
        redirect_stdout=False,
        redirect_stderr=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(title, total=total, completed=done)
        logged = time.monotonic()

        def show(count: int) -> None:
            nonlocal logged
            bar.update(task, completed=count)
            if bar.disable and time.monotonic() >= logged + log_seconds:
                stderr.print(f"{title}: {count:,} of {total:,}", soft_wrap=True)
                logged = time.monotonic()

        yield show


@contextmanager
def diverted(log_path: str) -> Iterator[None]:
    """Send stdout and stderr to a file, for child processes too. Our own log stays visible."""
    os.makedirs(os.path.dirname(log_path), exist_ok=True)

    def point(descriptors: dict[int, int]) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        for standard, target in descriptors.items():
            os.dup2(target, standard)

    with (
        open(log_path, "ab") as log,
        open(os.dup(1), "w") as real_stdout,
        open(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace") as real_stderr,
    ):
        stderr.file = real_stderr
        point({1: log.fileno(), 2: log.fileno()})
        try:
            yield
        finally:
            point({1: real_stdout.fileno(), 2: real_stderr.fileno()})
            stderr.file = None  # type: ignore[assignment]  # back to following sys.stderr


# Signals, the environment and cores


class Terminated(SystemExit):
    """Raised on SIGTERM. Ray's blocking calls let only a SystemExit out of a signal handler."""

    def __init__(self) -> None:
        super().__init__(STATUS)


def terminate(*_: Any) -> NoReturn:
    raise Terminated


@contextmanager
def handling(number: signal.Signals, handler: Callable[..., Any] | int | None) -> Iterator[Any]:
    """Use this handler for a signal within the block, and yield the one that it replaces.

    Outside the main thread, do nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield None
        return
    before = signal.signal(number, handler)
    try:
        yield before
    finally:
        signal.signal(number, before)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables within the block."""
    before = {key: os.environ[key] for key in values if key in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for key in values.keys() - before.keys():
            del os.environ[key]
        os.environ.update(before)


def brief_retries() -> AbstractContextManager[None]:
    """MLflow's own seven retries would take minutes to report a server that is down."""
    variable = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"
    return environment({variable: os.environ.get(variable, "3")})


def local_cores() -> int:
    """Return how many cores this process may use, by its affinity and its container's quota."""
    import joblib

    return int(joblib.cpu_count())


def keep_to_quota() -> None:
    """Limit torch's threads to a container's CPU quota. Call it before torch loads."""
    if hasattr(os, "sched_getaffinity") and local_cores() < len(os.sched_getaffinity(0)):
        os.environ.setdefault("OMP_NUM_THREADS", str(local_cores()))
