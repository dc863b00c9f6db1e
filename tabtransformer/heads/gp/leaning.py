"""What the hints say of each term of the `gp` head, as its prior network takes it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tabtransformer.heads.gp.basis import SIGNED, Basis, Kind
from tabtransformer.heads.gp.process import Design

LEANINGS = 6  # numbers per term


@dataclass(frozen=True)
class Leaning:
    """A hint has a term of its own. It also tells that its column matters, and which way."""

    directions: Tensor  # (outputs, hints): 1 or -1, and 0 for another output's hint
    pooled: Tensor  # (outputs, rows), the standardised sum of each output's hints
    signs: Tensor  # (outputs, terms): which way a term is read; 0 if its sign says nothing
    is_used: Tensor  # (outputs, terms), 0 for another output's hint
    of_terms: Tensor  # (outputs, terms, LEANINGS)

    @classmethod
    def of(cls, basis: Basis, design: Design, directions: Tensor) -> Self:
        """Measure, on some rows, how each term goes with its column's hints and with all hints."""
        terms, outputs = basis.terms, len(directions)
        places = terms.are([Kind.HINT]).nonzero()[:, 0]
        signs = terms.are(SIGNED).float().repeat(outputs, 1).index_copy(1, places, directions)
        is_used = torch.ones_like(signs).index_copy(1, places, directions.abs())
        firsts = design.features[:, terms.sizes.cumsum(0) - terms.sizes]  # a feature of each term
        pooled, firsts = _standardised(directions @ firsts[:, places].T), _standardised(firsts.T)
        is_beside = (terms.columns[places].unsqueeze(1) == terms.columns).float()
        own = (directions @ (firsts[places] @ firsts.T * is_beside) / pooled.shape[1]).clamp(-1, 1)
        overall = pooled @ firsts.T / pooled.shape[1]
        is_hinted = (directions.abs() @ is_beside).clamp(max=1)
        is_left_out = (directions.abs().sum(dim=1, keepdim=True) > 0) * (1 - is_hinted)
        each = (
            is_hinted,
            is_left_out,
            own * signs,
            own.abs(),
            2 * overall * signs,
            2 * overall.abs(),
        )
        return cls(directions, pooled, signs, is_used, torch.stack(each, dim=2))

    @property
    def counts(self) -> Tensor:
        """How many hints each output has: (outputs, 1)."""
        return self.directions.abs().sum(dim=1, keepdim=True)


def _standardised(values: Tensor) -> Tensor:
    centred = values - values.mean(dim=1, keepdim=True)
    return centred / (centred.square().mean(dim=1, keepdim=True) + 1e-10).sqrt()
