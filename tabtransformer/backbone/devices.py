"""Checking that torch can use a GPU, and choosing the precision. As a script, it tries GPUs."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from tabtransformer.backbone import distributed, kernel
from tabtransformer.errors import UserError
from tabtransformer.settings import ModelSettings, Precision

INSTALL = (
    "pip install --force-reinstall torch==2.13.0 --index-url https://download.pytorch.org/whl/{}"
)
NEWEST_IN_CU126 = (9, 0)
# Another process has the card. That says nothing against this torch.
_IN_USE = ("out of memory", "busy or unavailable")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def install_advice(capability: tuple[int, int] | None = None) -> str:
    build = "cu130" if capability and capability > NEWEST_IN_CU126 else "cu126"
    return f"Install a build for it, with a driver that supports that: {INSTALL.format(build)}"


def check_gpu(device: torch.device) -> None:
    """Refuse a GPU that this build of torch has no code for. Only computing on it shows that."""
    capability = None
    try:
        capability = torch.cuda.get_device_capability(device)
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).relu().sum().item()
    except (RuntimeError, AssertionError) as error:  # the latter from a build with no CUDA
        if any(words in str(error) for words in _IN_USE):
            return
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        card = "a GPU"
        if capability:
            card += f" of compute capability {capability[0]}.{capability[1]}"
        raise UserError(
            f"torch {torch.__version__} cannot compute on {card}: {cause}. "
            + install_advice(capability)
        ) from error


def check_gpus(count: int) -> None:
    """Check the first `count` GPUs in a subprocess: a CUDA context would hold their memory."""
    paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-W", "ignore", "-m", __name__, str(count)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        crashed = f"torch crashed on the GPU, with status {done.returncode}. {install_advice()}"
        raise UserError(done.stdout.strip() or crashed)


@dataclass(frozen=True)
class Hardware:
    """What a device offers for training."""

    capability: tuple[int, int] | None = None  # a GPU's compute capability
    gpu_bytes: int | None = None  # its whole memory, so that a resume sums alike
    cpu_bf16_pays: bool = False

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls(cpu_bf16_pays=kernel.bf16_pays())
        card = torch.cuda.get_device_properties(device)
        return cls((card.major, card.minor), card.total_memory)

    @classmethod
    def of_all_workers(cls, device: torch.device) -> Self:
        """Return what all workers' devices offer. Every worker must call this.

        Workers that chose by their own devices would sum a scaled gradient with an unscaled one, or
        issue unlike collectives.
        """
        own = cls.of(device)
        major, minor = own.capability or (0, 0)
        abilities = [100 * major + minor, own.gpu_bytes or 0, int(own.cpu_bf16_pays)]
        least = distributed.least(torch.tensor(abilities, device=device))
        capability, gpu_bytes, bf16_pays = least.tolist()
        version = divmod(capability, 100) if capability else None
        return cls(version, gpu_bytes or None, bool(bf16_pays))

    def dtype(self, precision: Precision, model: ModelSettings) -> torch.dtype:
        """Return the type to compute in. On a GPU, `auto` goes by the compute capability.

        `torch.cuda.is_bf16_supported()` is no guide: it says yes on a V100, which emulates bf16.
        """
        capability = self.capability
        if precision == "auto":
            if self.cpu_bf16_pays and kernel.library_for(model, torch.bfloat16):
                return torch.bfloat16
            if capability is None or capability < (7, 0):
                return torch.float32
            return torch.bfloat16 if capability >= (8, 0) else torch.float16
        if precision == "bf16" and capability is not None and capability < (8, 0):
            raise UserError("A worker's GPU has no bf16. Set compute.precision to auto or fp16.")
        return _DTYPES[precision]


if __name__ == "__main__":
    try:
        for index in range(int(sys.argv[1])):
            check_gpu(torch.device("cuda", index))
    except UserError as refusal:
        print(refusal)
        sys.exit(1)
