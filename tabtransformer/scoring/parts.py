"""An output folder: numbered parquet files that any task may write, and a marker when whole."""

import json
from dataclasses import dataclass
from typing import Self

from tabtransformer.errors import UserError
from tabtransformer.storage import formats, fs

INPUTS, MARKER = "_inputs.json", "_SUCCESS"  # parquet's readers skip names that start so


def is_folder(uri: str) -> bool:
    return uri.endswith("/") or (fs.exists(uri) and not fs.is_file(uri))


@dataclass(frozen=True)
class Parts:
    folder: str
    count: int

    @classmethod
    def open(cls, uri: str, count: int, inputs: str) -> Self:
        """Begin an empty folder, or go on with one that was begun with the same inputs."""
        folder = uri.rstrip("/")
        if fs.is_file(folder):
            raise UserError(f"{folder} is a file, where a folder is to be written.")
        names, path = fs.names_in(folder), f"{folder}/{INPUTS}"
        if INPUTS in names:
            if formats.parse(fs.read(path), "output", path)["inputs"] != inputs:
                raise UserError(
                    f"{uri} holds the output of another model, input or flags. Name another "
                    "folder, or delete that one."
                )
            for name in (name for name in names if name.endswith(fs.PARTIAL)):
                fs.delete(f"{folder}/{name}")
        elif any(not name.startswith(".") for name in names):
            raise UserError(f"{uri} is a folder with other files in it. Name a new or empty one.")
        else:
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
