"""An output folder: numbered parquet files that any task may write, and a marker when whole."""

import json
import re
from dataclasses import dataclass
from typing import Self

from pyarrow.fs import FileType

from tabtransformer.errors import UserError
from tabtransformer.storage import formats, fs

INPUTS, MARKER = "_inputs.json", "_SUCCESS"  # parquet's readers skip names that start so
_PART = r"part-\d+\.parquet"


def is_folder(uri: str) -> bool:
    """Say whether an output is to be one."""
    if (held := fs.info(uri).type) == FileType.NotFound:
        return uri.endswith("/")
    if uri.endswith("/") and held != FileType.Directory:
        raise UserError(f"{uri.rstrip('/')} is a file, where a folder is to be written.")
    return bool(held == FileType.Directory)


@dataclass(frozen=True)
class Parts:
    folder: str
    count: int

    @classmethod
    def open(cls, uri: str, count: int, inputs: str, overwrite: bool) -> Self:
        """Begin an empty folder, or go on with one that was begun with the same inputs.

        `overwrite` deletes the parts of another output, or of a finished one. The caller has
        claimed the folder, so no partial file in it is a live command's.
        """
        folder = uri.rstrip("/")
        names, path = fs.names_in(folder), f"{folder}/{INPUTS}"
        if INPUTS not in names and any(not name.startswith(".") for name in names):
            raise UserError(f"{uri} is a folder with other files in it. Name a new or empty one.")
        earlier = (
            formats.parse(fs.read(path), "output", path)["inputs"] if INPUTS in names else None
        )
        if earlier not in (None, inputs) and not overwrite:
            raise UserError(
                f"{uri} holds the output of another model, input or flags. Name another folder, "
                "or give --overwrite."
            )
        starts_anew = earlier != inputs or (overwrite and MARKER in names)
        for name in names:  # the marker comes before the parts
            is_stale = starts_anew and re.fullmatch(f"{MARKER}|{_PART}", name)
            if is_stale or re.fullmatch(rf"\.({MARKER}|{INPUTS}|{_PART})\.\w+\{fs.PARTIAL}", name):
                fs.delete(f"{folder}/{name}")
        if starts_anew:
            fs.write(path, json.dumps(formats.stamp("output") | {"inputs": inputs}).encode())
        return cls(folder, count)

    def _name(self, index: int) -> str:
        return f"part-{index:0{max(5, len(str(self.count)))}}.parquet"

    def uri(self, index: int) -> str:
        return f"{self.folder}/{self._name(index)}"

    def missing(self) -> list[int]:
        """Return the parts to write. A marker that is no longer true goes."""
        names = set(fs.names_in(self.folder))
        missing = [index for index in range(self.count) if self._name(index) not in names]
        if missing and MARKER in names:
            fs.delete(f"{self.folder}/{MARKER}")
        return missing

    def finish(self) -> None:
        if self.missing():
            raise UserError(
                f"Parts of {self.folder} were written where this machine cannot see them."
            )
        fs.write(f"{self.folder}/{MARKER}", b"")
