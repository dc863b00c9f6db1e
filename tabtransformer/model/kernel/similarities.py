"""The `gp` head's similarities as compiled code, by lookup.

A column's ids fall into a few cases that meet the same conditions. So an exponent is a sum of one
entry per column, and not of one per condition.
"""

import ctypes
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from tabtransformer.model.kernel import threads


class Similarities:
    """(rows, columns) ids -> (rows, outputs). The tensors are those of `GaussianProcessHead`."""

    def __init__(
        self,
        library: ctypes.CDLL,
        edges: Sequence[int],
        conditions: Tensor,
        anchors: Tensor,
        rates: Tensor,
        coefficients: Tensor,
    ) -> None:
        """`edges` has the start of each column's ids among all, and then their end."""
        self.library, self.columns = library, conditions[:, 0].unique()
        self.starts = torch.tensor(edges)[self.columns]
        self.case_of, tables, count = torch.zeros(edges[-1], dtype=torch.long), [], 0
        for column in self.columns.tolist():
            own, ids = conditions[:, 0] == column, torch.arange(edges[column + 1] - edges[column])
            lows, highs = conditions[own, 1], conditions[own, 2]
            # What is met changes only where a condition begins or ends.
            firsts = torch.cat([ids[:1], lows, highs + 1]).unique().unsqueeze(1)
            met, cases = ((firsts >= lows) & (firsts <= highs)).unique(dim=0, return_inverse=True)
            runs = torch.searchsorted(firsts[:, 0], ids, right=True) - 1
            self.case_of[edges[column] : edges[column + 1]] = count + cases[runs]
            differs = (met.unsqueeze(1) != anchors[:, own]).float()
            exponents = torch.einsum("kac,sc->ksa", differs, rates[:, own]) / -math.log(2)
            tables.append(self._in_blocks(exponents.flatten(1)))
            count += len(met)
        self.tables = torch.cat(tables, dim=1).contiguous()
        self.coefficients = self._in_blocks(coefficients.flatten(0, 1).T).contiguous()

    def _in_blocks(self, by_pair: Tensor) -> Tensor:
        """(n, pairs) -> (blocks, n, pairs of a block)."""
        size = self.library.block_floats()
        padded = nn.functional.pad(by_pair, (0, -by_pair.shape[1] % size))
        return padded.unflatten(1, (-1, size)).transpose(0, 1)

    def __call__(self, ids: Tensor) -> Tensor:
        cases = self.case_of.take(ids.index_select(1, self.columns) + self.starts).contiguous()
        (blocks, size, _), outputs = self.tables.shape, self.coefficients.shape[1]
        sums, calls = torch.zeros(len(ids), outputs, self.library.lanes()), []
        for rows, own in zip(*(each.chunk(threads.count()) for each in (cases, sums)), strict=True):
            pointers = (each.data_ptr() for each in (rows, self.tables, self.coefficients, own))
            numbers = len(rows), len(self.columns), blocks, size, outputs, *pointers
            calls.append(partial(self.library.add_similarities, *map(ctypes.c_ssize_t, numbers)))
        threads.run_all(calls)
        return sums.sum(dim=2)
