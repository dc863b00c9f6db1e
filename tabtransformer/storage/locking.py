"""Locks on a disk or on S3, so that two runs take turns. A killed run leaves none for long.

A command that writes the output NAME keeps three hidden things beside it: a lock, a scratch folder
and a partial file. Whoever holds the lock may delete the other two, as no live command owns them.
"""

import logging
import os
import posixpath
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

import filelock
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from tabtransformer.errors import REPORTED, OutageError, TemporaryError, UserError
from tabtransformer.storage import fs, s3

log = logging.getLogger(__name__)

LOCK, SCRATCH = ".tt-lock", ".tt-scratch"
LEASE_SECONDS = 30
RENEWALS_PER_LEASE = 6
_LOST_THE_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


@dataclass(frozen=True)
class HeldLock:
    """A lock that this run has taken."""

    lock: "_FileLock | _Lease"
    uri: str

    def confirm(self) -> None:
        """Refuse to go on if the lock is lost, as a lease is when its run was frozen for long."""
        if not self.lock.take():
            raise TemporaryError(f"Another run has taken over {self.uri}, so this one ends here.")


@contextmanager
def hold(uri: str, wait: bool = True, remove: bool = False) -> Iterator[HeldLock]:
    """Wait until no other run holds the lock at a path or s3:// URI, and hold it for the block.

    `remove` deletes its file afterwards.
    """
    lock = _Lease(uri) if fs.is_remote(uri) else _FileLock(uri)
    if not lock.take():
        if not wait:
            raise TemporaryError(f"Another run holds {uri}.")
        log.info("Waiting for another run, which holds %s.", uri)
        while not lock.take():
            time.sleep(1)
    ended = threading.Event()

    def renew() -> None:
        while not ended.wait(LEASE_SECONDS / RENEWALS_PER_LEASE):
            with suppress(UserError):
                lock.take()

    renewing = threading.Thread(target=renew, name="lock", daemon=True)
    renewing.start()
    try:
        yield HeldLock(lock, uri)
    finally:
        ended.set()
        renewing.join()
        lock.release(remove)


@contextmanager
def claim(uri: str) -> Iterator[str]:
    """Lock an output, clear up what killed commands left beside it, and yield a scratch folder."""
    folder, name = posixpath.split(fs.identity(uri))
    with hold(f"{folder}/.{name}{LOCK}", remove=True):
        found = fs.names_in(folder)
        _clear(folder, name, found)
        others = {each[1 : -len(LOCK)] for each in found if re.fullmatch(rf"\..+\{LOCK}", each)}
        for other in others - {name}:
            lock = hold(f"{folder}/.{other}{LOCK}", wait=False, remove=True)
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
    """Yield a folder to fill, which replaces a missing or empty `directory` if all goes well."""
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


# The two kinds of lock. `take` takes or renews one, and returns False while another run has it.


class _FileLock:
    """The operating system's lock, which ends with its process."""

    def __init__(self, path: str) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._lock = filelock.FileLock(path, blocking=False, thread_local=False)

    def take(self) -> bool:
        with suppress(filelock.Timeout):
            self._lock.acquire()
        return self._lock.is_locked

    def release(self, remove: bool) -> None:
        if remove:  # while it is held: filelock takes no lock on a file that has lost its name
            with suppress(OSError):
                os.unlink(self._lock.lock_file)
        self._lock.release(force=True)


class _Lease:
    """An S3 object that names its holder, changes only by conditional writes, and expires.

    Its age is read from the server's clock alone, so the nodes' clocks need not agree.
    """

    def __init__(self, uri: str) -> None:
        self._uri = uri
        bucket, key = fs.bucket_and_key(uri)
        self._client = s3.client(bucket, attempts=1)  # its own pauses are random, and may be none
        self._object = {"Bucket": bucket, "Key": key}
        self._holder = f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}"
        self._writing = threading.Lock()

    def take(self) -> bool:
        content = f"{self._holder} {uuid.uuid4().hex}"  # new, so a new ETag
        for pause in s3.pauses():
            with suppress(OutageError):
                return self._write(content)
            time.sleep(pause)
        return self._write(content)

    def release(self, remove: bool) -> None:
        with suppress(UserError, BotoCoreError, ClientError):  # it expires by itself
            if not remove:
                self._write("")
            elif self._write(f"{self._holder} leaving"):  # or it is another run's by now
                self._client.delete_object(**self._object)

    def _write(self, content: str) -> bool:
        try:
            with self._writing:
                if condition := self._condition():
                    self._client.put_object(**self._object, **condition, Body=content.encode())
                return bool(condition)
        except ClientError as error:
            if error.response["Error"]["Code"] in _LOST_THE_RACE:
                return self._write(content)  # look again: a retried write may have lost to itself
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            kind = OutageError if status >= 500 or status == 429 else UserError
            raise kind(f"Cannot write {self._uri}: {error}") from error
        except NoCredentialsError as error:
            raise UserError(f"Cannot write {self._uri}: {error}") from error
        except BotoCoreError as error:
            raise OutageError(f"Cannot write {self._uri}: {error}") from error

    def _condition(self) -> dict[str, str] | None:
        """Return the condition for S3's conditional write, or None if another run has the lease."""
        try:
            found: Any = self._client.get_object(**self._object)
        except self._client.exceptions.NoSuchKey:
            return {"IfNoneMatch": "*"}
        holder = found["Body"].read().decode(errors="replace")
        now = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])
        expired = (now - found["LastModified"]).total_seconds() > LEASE_SECONDS
        is_free = not holder or expired or holder.startswith(self._holder)
        return {"IfMatch": found["ETag"]} if is_free else None
