"""The hardware and the software that a measurement ran on. Needs only torch."""

import os
import platform
import re
from pathlib import Path

import torch

from tabtransformer import __version__
from tabtransformer.model.kernel import libraries


def hardware(device: torch.device) -> str:
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", details.read_text()) if details.exists() else None
    processor = named[1] if named else platform.processor() or platform.machine()
    instructions = torch.backends.cpu.get_cpu_capability()
    gpu = f"{torch.cuda.get_device_name(device)}; " if device.type == "cuda" else ""
    threads = torch.get_num_threads()
    return f"{gpu}{processor} with {instructions}, {threads} of {os.cpu_count()} threads"


def software() -> str:
    built = [next(iter(libraries.runnable(d)), "") for d in (torch.float32, torch.bfloat16)]
    return (
        f"tabtransformer {__version__} (compiled layers: {' '.join(built).strip() or 'none'}), "
        f"torch {torch.__version__}, Python {platform.python_version()}, {platform.system()}"
    )
