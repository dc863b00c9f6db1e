"""Layers whose first weights come from a generator of ours, so that torch's own is never used."""

import math

from torch import Generator, nn


class Linear(nn.Linear):
    """It draws what `nn.Linear` would."""

    def __init__(self, inputs: int, outputs: int, generator: Generator) -> None:
        super().__init__(inputs, outputs)
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5), generator=generator)
        bound = 1 / math.sqrt(inputs)
        nn.init.uniform_(self.bias, -bound, bound, generator=generator)

    def reset_parameters(self) -> None:
        """`nn.Linear` calls this, and would draw from torch's generator."""
