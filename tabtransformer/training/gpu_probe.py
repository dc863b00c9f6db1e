"""Whether this torch can compute on this machine's GPUs. Run as a module, it tries them all."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from tabtransformer.errors import UserError

INSTALL = (
    "pip install --force-reinstall torch==2.13.0 --index-url https://download.pytorch.org/whl/{}"
)
NEWEST_IN_CU126 = (9, 0)
# Another process has the card. That says nothing against this torch.
_IN_USE = ("out of memory", "busy or unavailable")


def install_advice(capability: tuple[int, int] | None = None) -> str:
    build = "cu130" if capability and capability > NEWEST_IN_CU126 else "cu126"
    return f"Install a build for it, with a driver that supports that: {INSTALL.format(build)}"


def check_gpu(device: torch.device) -> None:
    """Multiply on the card: only that shows whether torch has code for it."""
    capability = None
    try:
        capability = torch.cuda.get_device_capability(device)
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).relu().sum().item()
    except (RuntimeError, AssertionError) as error:  # the latter from a build with no CUDA
        if any(words in str(error) for words in _IN_USE):
            return
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        card = (
            f"a GPU of compute capability {capability[0]}.{capability[1]}"
            if capability
            else "a GPU"
        )
        raise UserError(
            f"torch {torch.__version__} cannot compute on {card}: {cause}. "
            + install_advice(capability)
        ) from error


def check_gpus(count: int) -> None:
    """Try the first few, in a process of their own. A CUDA context would hold their memory."""
    here = os.pathsep.join(
        filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    )
    command = [sys.executable, "-W", "ignore", "-m", __name__, str(count)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": here}
    )
    if done.returncode:
        crashed = f"torch crashed on the GPU, with status {done.returncode}. {install_advice()}"
        raise UserError(done.stdout.strip() or crashed)


if __name__ == "__main__":
    try:
        for index in range(int(sys.argv[1])):
            check_gpu(torch.device("cuda", index))
    except UserError as refusal:
        print(refusal)
        sys.exit(1)
