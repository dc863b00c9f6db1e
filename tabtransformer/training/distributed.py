"""This process's place among the data-parallel workers. With no process group it is alone."""

import torch.distributed as dist
from torch import Tensor

from tabtransformer.model.noise import Share


def exists() -> bool:
    return dist.is_initialized()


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
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor
