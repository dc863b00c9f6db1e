"""This process: its terminal, its signals and its cores."""

import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import joblib
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

# Users' text is never read as markup.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False)


class _Handler(logging.Handler):
    """A record with `extra={"once": True}` is shown only the first time."""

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
    """Append all output but our own to a file, that of native code and child processes too."""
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


STATUS = 128 + signal.SIGTERM


class Terminated(SystemExit):
    """A SystemExit, because Ray's blocking calls let no other exception out of a signal handler."""

    def __init__(self) -> None:
        super().__init__(STATUS)


def terminate(*_: Any) -> NoReturn:
    raise Terminated


@contextmanager
def handling(number: signal.Signals, handler: Callable[..., Any] | int | None) -> Iterator[None]:
    """Handle a signal so in the block, then as before. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def local_cores() -> int:
    """Go by its affinity and by its container's quota."""
    return int(joblib.cpu_count())


def keep_to_quota() -> None:
    """Call before torch loads. It would start a thread for each of the host's cores."""
    if hasattr(os, "sched_getaffinity") and local_cores() < len(os.sched_getaffinity(0)):
        os.environ.setdefault("OMP_NUM_THREADS", str(local_cores()))
