"""Errors that reach the user as one message, with no traceback."""

import shlex
from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Something the user can mend. The message names the cause and, where known, the remedy."""


class NonFiniteLossError(UserError):
    """Training diverged."""


class OutageError(UserError):
    """A server gave no answer, or failed. The same request may work later."""


REPORTED = (UserError, OSError)  # any other error is a bug of ours, and keeps its traceback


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
