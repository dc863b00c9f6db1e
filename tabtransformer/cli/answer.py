"""What a command found, as the one JSON object that `--json` prints."""

from typing import Any

_fields: dict[str, Any] = {}


def answer(**fields: Any) -> None:
    """Add to the running command's answer. Values are what JSON holds, or paths."""
    _fields.update(fields)
