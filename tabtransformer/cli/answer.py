"""What a command found, as the one JSON object that `--json` prints."""

import atexit
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Any

from tabtransformer.errors import Failure
from tabtransformer.storage.formats import plain

FLAG = "--json"

_fields: dict[str, Any] = {}


def answer(**fields: Any) -> None:
    """Add to the running command's answer. Values are what JSON holds, paths or dataclasses."""
    _fields.update(fields)


def forget() -> None:
    _fields.clear()


def so_far() -> dict[str, Any]:
    return dict(plain(_fields))


def as_json(failure: Failure | None) -> str:
    """Return the answer as one line of ASCII, which reads the same in every locale."""
    ending = {"ok": not failure}
    error = {"error": asdict(failure)} if failure else {}
    return json.dumps(ending | {"command": None} | so_far() | ending | error, allow_nan=False)


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send to stderr whatever this process and its children print, and later what exiting does."""

    def divert() -> None:
        sys.stdout.flush()
        os.dup2(2, 1)

    real = os.dup(1)  # children do not inherit it, so none holds a reader's pipe open
    divert()
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(real, 1)
        os.close(real)
        atexit.register(os.dup2, 2, 1)
