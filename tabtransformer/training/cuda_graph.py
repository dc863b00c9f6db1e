"""A function's GPU kernels, recorded once and then launched as one. Has never run on a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

WARM_UPS = 3


class CudaGraph:
    """Whatever changes between calls must be an argument, or a tensor that is changed in place."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], *examples: Tensor) -> None:
        self._inputs = [example.clone() for example in examples]
        aside = torch.cuda.Stream()
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):
            for _ in range(WARM_UPS):
                function(*self._inputs)
        torch.cuda.current_stream().wait_stream(aside)
        self._graph = torch.cuda.CUDAGraph()
        # Other threads go on using CUDA: the prefetcher's and NCCL's.
        with torch.cuda.graph(self._graph, stream=aside, capture_error_mode="thread_local"):
            self._outputs = function(*self._inputs)

    def __call__(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        """The next call overwrites the results."""
        for place, argument in zip(self._inputs, arguments, strict=True):
            place.copy_(argument)
        self._graph.replay()
        return self._outputs
