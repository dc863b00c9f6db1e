"""SIGTERM ends a command as cleanly as Ctrl-C does."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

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
