"""Tables with a log, whose folders also hold files that are no longer part of them."""

import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from tabtransformer.errors import UserError
from tabtransformer.storage import fs
from tabtransformer.table.files import delta, iceberg
from tabtransformer.table.readers.base import File
from tabtransformer.table.readers.iceberg import IcebergReader

_HUDI = ".hoodie"


@dataclass(frozen=True)
class Lake:
    root: str
    kind: Literal["Delta", "Iceberg", "Hudi"]

    def live_files(self) -> list[File]:
        if self.kind == "Hudi":
            raise UserError(f"{self.root} is a Hudi table, which is not supported. Export it.")
        if self.kind == "Delta":
            return delta.live_files(self.root)
        return iceberg.live_files(iceberg.current_metadata(self.root))


def lakes_among(uris: Iterable[str]) -> list[Lake]:
    """Return the tables whose logs these files are. A table with two logs counts as Delta."""
    found: dict[str, Lake] = {}
    for uri in uris:
        folder = posixpath.dirname(uri)
        root, name = posixpath.split(folder)
        if name == delta.LOG:
            found[root] = Lake(root, "Delta")
        elif name == _HUDI:
            found.setdefault(root, Lake(root, "Hudi"))
        elif name == iceberg.METADATA and uri.endswith(IcebergReader.suffixes):
            found.setdefault(root, Lake(root, "Iceberg"))
    return list(found.values())


def lakes_above(folder: str) -> list[Lake]:
    """Return the table that a folder is a partition of, if any."""

    def logs(folder: str) -> Iterator[str]:
        while "=" in posixpath.basename(folder) or posixpath.basename(folder) == "data":
            folder = posixpath.dirname(folder)
            for name in (delta.LOG, _HUDI, iceberg.METADATA):
                with suppress(OSError):  # the user may have access to the partition alone
                    yield from (f"{folder}/{name}/{x}" for x in fs.names_in(f"{folder}/{name}"))

    return lakes_among(logs(folder))
