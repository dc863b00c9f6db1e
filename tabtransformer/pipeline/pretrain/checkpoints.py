"""The checkpoints of one pretraining, as files in its work directory."""

import logging
import re
from dataclasses import dataclass

from tabtransformer.backbone.checkpoint import Checkpoint, DamagedError
from tabtransformer.storage import fs

log = logging.getLogger(__name__)

KEPT = 2


@dataclass(frozen=True)
class CheckpointManager:
    """A folder that keeps a pretraining's newest checkpoints."""

    uri: str
    inputs: str  # the digest that identifies the pretraining

    def _path(self, step: int) -> str:
        return f"{self.uri}/step-{step:09}.safetensors"

    def _steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)\.safetensors", n) for n in fs.names_in(self.uri))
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
