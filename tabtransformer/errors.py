"""Errors that reach the user as one message, and the exit status that each kind gets."""

import errno
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Self


class UserError(ValueError):
    """Something the user can mend. The message names the cause and, where known, the remedy."""


class NonFiniteLossError(UserError):
    """Training diverged."""


class TemporaryError(UserError):
    """A failure that is not the input's, so that the same command may work later."""


class OutageError(TemporaryError):
    """A server gave no answer, or failed."""


class JobError(UserError):
    """A job on a cluster failed. The command that waited for it ends with the same status."""

    def __init__(self, message: str, status: int = 1, is_shown: bool = False) -> None:
        super().__init__(message)
        self.status, self.is_shown = status, is_shown


REPORTED = (UserError, OSError)  # any other error keeps its traceback, unless it is temporary

INPUT, USAGE, BUG, TEMPORARY = 1, 2, 70, 75  # the last two are those of sysexits.h
INTERRUPTED, KILLED, TERMINATED = 130, 137, 143  # 128 and the signal's number
_KINDS = {
    INPUT: "input",
    USAGE: "usage",
    TEMPORARY: "temporary",
    INTERRUPTED: "interrupted",
    KILLED: "terminated",
    TERMINATED: "terminated",
}


@dataclass(frozen=True)
class Failure:
    """How a command ended, if not well."""

    kind: str
    message: str
    exit_code: int
    retry: bool  # whether the same command may work later

    @classmethod
    def with_status(cls, status: int, message: str) -> Self:
        kind = _KINDS.get(status, "bug")
        return cls(kind, message, status, retry=kind in ("temporary", "terminated"))

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, KeyboardInterrupt):
            return cls.with_status(INTERRUPTED, "It was interrupted.")
        if isinstance(error, SystemExit) and error.code == TERMINATED:
            return cls.with_status(TERMINATED, "It was stopped.")
        if isinstance(error, JobError):
            return cls.with_status(error.status, str(error))
        is_reported = isinstance(error, REPORTED)
        message = str(error) if is_reported else f"{type(error).__name__}: {error}".rstrip(": ")
        if any(map(_is_temporary, _causes(error))):
            return cls.with_status(TEMPORARY, message)
        return cls.with_status(INPUT if is_reported else BUG, message)


_TEMPORARY_NUMBERS = {
    *(errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE),
    *(errno.EIO, errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH),
    *(errno.ECONNREFUSED, errno.ECONNRESET, errno.ECONNABORTED, errno.ETIMEDOUT),
}
# Other libraries' errors go by name, since this module imports none of them.
_TEMPORARY_CLASSES = {
    *("MemoryError", "TimeoutError", "Timeout", "ConnectionError", "gaierror"),
    *("WorkerCrashedError", "ActorDiedError", "NodeDiedError", "LocalRayletDiedError"),
    *("ObjectLostError", "ObjectStoreFullError", "OutOfDiskError", "OutOfMemoryError"),
}
# These tell their cause only in words. Any other error might be quoting a cell.
_WORDY_CLASSES = {"OSError", "OperationalError", "MlflowException", "SafetensorError"}
_TEMPORARY_WORDS = re.compile(
    "No space left on device|Disk quota exceeded|disk is full|database is locked"
    "|Connection (refused|reset|timed out)|could not translate host name|too many clients"
    "|server closed the connection|database system is (starting up|shutting down)"
    "|error sending request"
)
# These count in any message, which is all that is left of a cause in another process.
_TEMPORARY_CODES = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SLOW_DOWN|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|THROTTLING"
    rf"|REQUEST_TIMEOUT|\w+ \(HTTP status 5\d\d\))|\[Errno ({errno.ENOSPC}|{errno.EDQUOT})\]"
)


def _is_temporary(error: BaseException) -> bool:
    classes = {each.__name__ for each in type(error).__mro__}
    if "AuthenticationError" in classes:  # Ray's is a ConnectionError
        return False
    if isinstance(error, TemporaryError) or classes & _TEMPORARY_CLASSES:
        return True
    if isinstance(error, OSError) and error.errno:
        return error.errno in _TEMPORARY_NUMBERS
    in_words = classes & _WORDY_CLASSES and _TEMPORARY_WORDS.search(str(error))
    return bool(in_words or _TEMPORARY_CODES.search(str(error)))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those that it was raised in place of."""
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        is_reworded = isinstance(error, UserError) and error.__suppress_context__  # `from None`
        error = error.__cause__ or (error.__context__ if is_reworded else None)


def missing_extra(what: str, extra: str) -> UserError:
    return UserError(f"{what} To read it, install the extra: pip install '.[{extra}]'.")


def setting(key: str, value: object) -> str:
    """Spell a setting of text files, both as a flag and as a key of the pipeline file."""
    flag = key.replace("_", "-")
    if value is False:
        return f"--no-{flag} (data.csv.{key}: false)"
    text = "tab" if value == "\t" else str(value)
    return f"--{flag} {shlex.quote(text)} (data.csv.{key})"


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest known word, or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def nearest(word: str, known: Iterable[str]) -> str:
    """Return the known word that is most like this one, for an example in a message."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    return by_lower_case.get(
        next(iter(get_close_matches(word.lower(), by_lower_case, 1, 0)), ""), ""
    )


def listing(items: Iterable[object], most: int = 8) -> str:
    """Quote a few items for a message, and count the rest."""
    quoted = [repr(item) for item in items]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest
