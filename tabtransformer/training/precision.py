"""Which floating-point type a device computes in."""

import torch

from tabtransformer.errors import UserError
from tabtransformer.model import kernel
from tabtransformer.settings import ModelSettings, Precision
from tabtransformer.training.hardware import Hardware

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_dtype(precision: Precision, capability: tuple[int, int] | None) -> torch.dtype:
    """Choose by a GPU's compute capability, which is None for a CPU.

    `torch.cuda.is_bf16_supported()` is no guide: it says yes on a V100, which only emulates bf16.
    """
    if precision == "auto":
        if capability is None or capability < (7, 0):
            return torch.float32
        return torch.bfloat16 if capability >= (8, 0) else torch.float16
    if precision == "bf16" and capability is not None and capability < (8, 0):
        raise UserError("A worker's GPU has no bf16. Set compute.precision to auto or fp16.")
    return _DTYPES[precision]


def dtype_for(hardware: Hardware, precision: Precision, model: ModelSettings) -> torch.dtype:
    if precision == "auto" and hardware.cpu_bf16_pays:
        return torch.bfloat16 if kernel.library_for(model, torch.bfloat16) else torch.float32
    return choose_dtype(precision, hardware.capability)
