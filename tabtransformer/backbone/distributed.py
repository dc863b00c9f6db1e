"""Data-parallel training: this worker's rank, and the sum of all workers' gradients.

Parameters are always summed in the same order, so that a resumed run gives the same weights.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from tabtransformer.backbone.objectives import Share

BUCKETS = 4


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def share_of(batch_size: int, rank: int, workers: int) -> Share:
    """Return a worker's rows of every global batch. Shares differ by at most one row."""
    return Share(rank * batch_size // workers, (rank + 1) * batch_size // workers, batch_size)


def least(tensor: Tensor) -> Tensor:
    """Take each element's minimum over all workers, in place."""
    if dist.is_initialized():
        dist.all_reduce(tensor, dist.ReduceOp.MIN)
    return tensor


def total(tensor: Tensor) -> Tensor:
    """Sum a tensor over all workers, in place."""
    if size() > 1:
        dist.all_reduce(tensor)
    return tensor


class FlatParameters:
    """Some parameters as views of one tensor, `flat`, which the optimiser updates at once."""

    def __init__(self, named: Mapping[str, nn.Parameter]) -> None:
        self.names, self.each = list(named), list(named.values())
        self.flat = nn.Parameter(_flatten_dense_tensors([p.detach() for p in self.each]))
        for parameter, view in zip(self.each, self.split(self.flat.data).values(), strict=True):
            parameter.data = view

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.names, _unflatten_dense_tensors(flat, self.each), strict=True))

    def join(self, parts: dict[str, Tensor]) -> Tensor:
        return _flatten_dense_tensors([parts[name] for name in self.names])

    def overlapped_total(self, loss: Tensor) -> Tensor:
        """Return all workers' gradient. Each bucket leaves as soon as the backward pass has it."""
        starts = accumulate((parameter.numel() for parameter in self.each), initial=0)
        places = zip(starts, self.each, strict=False)
        buckets = [
            [parameter for _, parameter in members]
            for _, members in groupby(places, lambda place: place[0] * BUCKETS // len(self.flat))
        ]
        sent: dict[int, tuple[Tensor, Any]] = {}

        def send(index: int, gradients: Sequence[Tensor | None]) -> None:
            part = torch.cat([each.flatten() for each in gradients if each is not None])
            sent[index] = part, dist.all_reduce(part, async_op=True)

        hooks = [
            torch.autograd.graph.register_multi_grad_hook(bucket, partial(send, index))
            for index, bucket in enumerate(buckets)
        ]
        loss.backward()
        for hook in hooks:
            hook.remove()
        for parameter in self.each:
            parameter.grad = None
        for _, exchange in sent.values():
            exchange.wait()
        return torch.cat([sent[index][0] for index in range(len(buckets))])
