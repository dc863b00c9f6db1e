"""What a worker's device can do, and what the devices of all workers can."""

from dataclasses import dataclass
from typing import Self

import torch

from tabtransformer.model import kernel
from tabtransformer.training import distributed


@dataclass(frozen=True)
class Hardware:
    capability: tuple[int, int] | None = None  # a GPU's compute capability
    gpu_bytes: int | None = None  # its whole memory, so that a resume sums alike
    cpu_bf16_pays: bool = False

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls(cpu_bf16_pays=kernel.libraries.bf16_pays())
        card = torch.cuda.get_device_properties(device)
        return cls((card.major, card.minor), card.total_memory)

    @classmethod
    def of_all_workers(cls, device: torch.device) -> Self:
        """Return the least of each ability. Every worker must call this, and gets the same.

        Workers that chose by their own devices would sum a scaled gradient with an unscaled one, or
        issue unlike collectives.
        """
        own = cls.of(device)
        major, minor = own.capability or (0, 0)
        abilities = [100 * major + minor, own.gpu_bytes or 0, int(own.cpu_bf16_pays)]
        least = distributed.least(torch.tensor(abilities, device=device))
        capability, gpu_bytes, bf16_pays = least.tolist()
        return cls(
            divmod(capability, 100) if capability else None, gpu_bytes or None, bool(bf16_pays)
        )
