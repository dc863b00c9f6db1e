"""The version stamp on everything stored, and the digest that identifies a stage's inputs."""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, Literal

from tabtransformer.errors import UserError

Format = Literal[
    "vocabulary",
    "checkpoint",
    "backbone",
    "model",
    "encoding",
    "output",
    "result",
    "benchmark",
    "round",
]

VERSIONS: dict[Format, int] = {
    "vocabulary": 3,
    "checkpoint": 1,
    "backbone": 3,
    "model": 3,
    "encoding": 3,
    "output": 1,
    "result": 2,
    "benchmark": 1,
    "round": 2,  # a round of version 1 has no record, only its file
}


def stamp(kind: Format) -> dict[str, Any]:
    """Return the two keys that name a stored document's format and version."""
    return {"format": kind, "format_version": VERSIONS[kind]}


def parse(text: str | bytes, kind: Format, source: str) -> dict[str, Any]:
    """Parse a stored JSON document, refusing one of another kind or of a newer version."""
    try:
        document = json.loads(text)
        found, version = document["format"], int(document["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{source} is damaged, or is not a tabtransformer {kind}.") from error
    if found != kind:
        raise UserError(f"{source} is a {found}, but a {kind} is needed here.")
    if version > VERSIONS[kind]:
        raise UserError(
            f"{source} has {kind} format {version}, and this release reads up to "
            f"{VERSIONS[kind]}. Upgrade tabtransformer."
        )
    return dict(document)


def digest(*parts: Any) -> str:
    """Return a short, stable name for values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def plain(value: Any) -> Any:
    """Return a value in the types that strict JSON has. A number that is not finite is None."""
    if hasattr(value, "tolist"):  # numpy's and torch's
        value = value.tolist()
    if is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range):
        return [plain(each) for each in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
