"""A learner's whole state as the bytes of one safetensors file.

The step is also the position in the data and in the corruption, which are functions of it.
"""

import json
import zlib
from dataclasses import dataclass
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from tabtransformer.backbone.learner import Learner
from tabtransformer.storage import formats

_HEADER = "header"  # JSON, as a tensor of bytes
_CHECKSUM = "checksum"  # CRC-32 of each other tensor's name and bytes, in the order of the names
_SQUARES = "optimizer/exp_avg_sq/"  # a large table has only this moment

History = dict[int, dict[str, float]]  # the metrics of each step that was logged


class DamagedError(ValueError):
    """The bytes are not those of a whole checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    """The weights, the optimiser's state and the metrics after a step, on the CPU."""

    inputs: str  # the digest of everything that shaped these weights
    step: int
    history: History
    scaler: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, learner: Learner, inputs: str, history: History) -> Self:
        tensors = {f"model/{name}": value for name, value in learner.model.state_dict().items()}
        tensors["optimizer/step"] = learner.optimizer.steps
        for moment, flat in learner.optimizer.moments.items():
            parts = learner.parameters.split(flat)
            tensors |= {f"optimizer/{moment}/{name}": value for name, value in parts.items()}
        tensors |= {_SQUARES + name: each.squares for name, each in learner.large.items()}
        copies = {name: value.to("cpu", copy=True) for name, value in tensors.items()}
        return cls(inputs, learner.steps_done, history, learner.scaler.state_dict(), copies)

    @property
    def metrics(self) -> dict[str, float]:
        return self.history[self.step]

    def under(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors whose names start with a prefix, by the rest of their names."""
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}

    def restore(self, learner: Learner) -> None:
        """Put a learner in this state. Its device, precision and number of peers may differ."""
        learner.model.load_state_dict(self.under("model/"))
        learner.optimizer.steps.copy_(self.tensors["optimizer/step"])
        for moment, flat in learner.optimizer.moments.items():
            flat.copy_(learner.parameters.join(self.under(f"optimizer/{moment}/")))
        for name, each in learner.large.items():
            each.squares.copy_(self.tensors[_SQUARES + name])
        if self.scaler:
            learner.scaler.load_state_dict(self.scaler)
        learner.steps_done = self.step

    def to_bytes(self) -> bytes:
        fields = {key: value for key, value in vars(self).items() if key != "tensors"}
        header = bytearray(json.dumps(formats.stamp("checkpoint") | fields).encode())
        tensors = self.tensors | {_HEADER: torch.frombuffer(header, dtype=torch.uint8)}
        return safetensors.torch.save(tensors | {_CHECKSUM: torch.tensor(_checksum(tensors))})

    @classmethod
    def from_bytes(cls, content: bytes, source: str) -> Self:
        try:
            tensors = safetensors.torch.load(content)
        except safetensors.SafetensorError as error:
            raise DamagedError(source) from error
        if _CHECKSUM not in tensors or tensors.pop(_CHECKSUM) != _checksum(tensors):
            raise DamagedError(source)
        header = formats.parse(tensors.pop(_HEADER).numpy().tobytes(), "checkpoint", source)
        history = {int(step): metrics for step, metrics in header["history"].items()}
        return cls(header["inputs"], header["step"], history, header["scaler"], tensors)


def _checksum(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum
