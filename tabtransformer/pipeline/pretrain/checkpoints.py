"""The checkpoints of one pretraining, as files in its work directory."""

import logging
import re
from dataclasses import dataclass
from typing import Self

from pyarrow.fs import FileInfo

from tabtransformer.backbone.checkpoint import Checkpoint, DamagedError
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

KEPT = 2
_FILE = re.compile(r"step-(\d+)\.safetensors")


@dataclass(frozen=True)
class CheckpointManager:
    """A folder that keeps a pretraining's newest checkpoints."""

    uri: str
    inputs: str  # the digest that identifies the pretraining

    @classmethod
    def all_in(cls, folder: str) -> list[Self]:
        """Return each pretraining's, the one that was written last at the end."""
        names = (name for name in fs.names_in(folder) if re.fullmatch("[0-9a-f]{16}", name))
        found = [cls(uri, name) for name in names if not fs.is_file(uri := f"{folder}/{name}")]
        written = {own: max(f.mtime_ns for f in files) for own in found if (files := own._files())}
        return sorted(written, key=written.__getitem__)

    def _files(self) -> list[FileInfo]:
        names = (n for n in fs.names_in(self.uri) if _FILE.fullmatch(n) or n.endswith(fs.PARTIAL))
        return [file for name in names if (file := fs.info(f"{self.uri}/{name}")).is_file]

    def size(self) -> int:
        return sum(file.size for file in self._files())

    def delete(self) -> None:
        """Delete the checkpoints, and their folder if it holds nothing else."""
        for file in self._files():
            fs.delete(f"{self.uri}/{file.base_name}")
        if not fs.names_in(self.uri):
            fs.delete_folder(self.uri)

    def _path(self, step: int) -> str:
        return f"{self.uri}/step-{step:09}.safetensors"

    def _steps(self) -> list[int]:
        matches = (_FILE.fullmatch(name) for name in fs.names_in(self.uri))
        return [int(match[1]) for match in matches if match]

    def load(self, step: int) -> Checkpoint:
        return Checkpoint.from_bytes(fs.read(self._path(step)), self._path(step))

    def latest(self, quietly: bool = False) -> Checkpoint | None:
        """Return the newest checkpoint that is whole and belongs to these inputs."""
        for step in reversed(self._steps()):
            try:
                if (checkpoint := self.load(step)).inputs == self.inputs:
                    return checkpoint
            except DamagedError:
                pass
            if not quietly:
                log.warning("Passing over %s: it is damaged or from another run.", self._path(step))
        return None

    def sweep(self) -> None:
        """Delete the partial files of writes that were cut off."""
        for name in fs.names_in(self.uri):
            if name.endswith(fs.PARTIAL):
                fs.delete(f"{self.uri}/{name}")

    def save(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint, and delete the older ones beyond the `KEPT` newest."""
        fs.write(self._path(checkpoint.step), checkpoint.to_bytes())
        for step in [step for step in self._steps() if step <= checkpoint.step][:-KEPT]:
            fs.delete(self._path(step))
