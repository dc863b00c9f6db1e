"""A network with a way to feed it, and the two calls that are timed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tabtransformer.backbone.timing import Call

VALUES = 10  # per categorical column

Forward = Callable[[], Tensor]


@dataclass(frozen=True)
class Contender:
    network: nn.Module
    on_rows: Callable[[Tensor], Forward]  # from (rows, columns) values to a call for the logits

    def call(self, kind: str, rows: int, columns: int, dtype: torch.dtype) -> Call:
        """Inputs are put into the network's own form beforehand. All use one optimiser."""
        random = torch.Generator().manual_seed(0)
        values = torch.randint(VALUES, (rows, columns), generator=random)
        labels, logits = (values[:, 0] % 2).float(), self.on_rows(values)
        optimizer = torch.optim.AdamW(self.network.parameters(), lr=1e-4, fused=True)
        autocast = torch.autocast("cpu", dtype, enabled=dtype != torch.float32)

        def forward() -> None:
            with torch.inference_mode(), autocast:
                logits()

        def step() -> None:
            optimizer.zero_grad()
            with autocast:
                output = logits().float().reshape(rows, -1).mean(dim=1)
            nn.functional.binary_cross_entropy_with_logits(output, labels).backward()
            optimizer.step()

        self.network.train(kind != "forward")
        return forward if kind == "forward" else step

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())
