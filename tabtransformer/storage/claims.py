"""One command at a time writes an output, and clears what killed ones left in its folder.

All that a command puts beside the output NAME is hidden, and named for it: a lock, a scratch folder
and a partial file. Whoever gets the lock knows that no live command owns the rest.
"""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tabtransformer.errors import REPORTED, UserError
from tabtransformer.storage import fs, locking

LOCK, SCRATCH = ".tt-lock", ".tt-scratch"


@contextmanager
def claim(uri: str) -> Iterator[str]:
    """Wait until no other command writes `uri`. Yields the name of a scratch folder."""
    folder, name = posixpath.split(fs.identity(uri))
    with locking.hold(f"{folder}/.{name}{LOCK}", remove=True):
        found = fs.names_in(folder)
        _clear(folder, name, found)
        others = {each[1 : -len(LOCK)] for each in found if re.fullmatch(rf"\..+\{LOCK}", each)}
        for other in others - {name}:
            lock = locking.hold(f"{folder}/.{other}{LOCK}", wait=False, remove=True)
            with suppress(*REPORTED), lock:  # a live command's, or another user's
                _clear(folder, other, fs.names_in(folder))
        scratch = f"{folder}/.{name}{SCRATCH}"
        try:
            yield scratch
        finally:
            fs.delete_folder(scratch)


def _clear(folder: str, name: str, found: list[str]) -> None:
    for each in found:
        if each == f".{name}{SCRATCH}":
            fs.delete_folder(f"{folder}/{each}")
        elif fs.is_partial(each, name):
            fs.delete(f"{folder}/{each}")


@contextmanager
def new_folder(directory: str | Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes a new or empty local one if the block ends well."""
    if fs.is_remote(str(directory)):
        raise UserError(f"Give a local folder, not {directory}.")
    directory = Path(directory).resolve()
    with claim(str(directory)) as scratch:
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise UserError(f"{directory} exists and is not an empty folder. Name another one.")
        Path(scratch).mkdir(0o700)
        (folder := Path(scratch, "new")).mkdir()
        yield folder
        fs.keep_mode(str(directory), str(folder))
        folder.replace(directory)
