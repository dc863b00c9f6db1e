"""The rows that a refresh trains on: the new ones, with a sample of the old that is replayed."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tabtransformer.backbone.row_order import held_out_rows
from tabtransformer.data.schema import Piece, Table
from tabtransformer.pipeline.identity import fingerprint
from tabtransformer.pipeline.pretrain.new_rows import MOST_HASHES, NewRows
from tabtransformer.settings import MOST_PASSES, PretrainSettings

NEW_SHARE = 0.25  # of the rows that are trained on, or more if the table has more
MOST_COPIES = 8  # of a new row


@dataclass(frozen=True)
class Mix:
    """A table of the rows to hold out and then those to train on. A new row may occur again."""

    table: Table
    held_out: int
    new_rows: int  # in the whole table
    digest: str  # of which rows it has

    @classmethod
    def of(cls, table: Table, found: NewRows, settings: PretrainSettings, seed: int) -> Self:
        random, new, old = np.random.RandomState(seed), found.rows, found.rows.others(table.rows)
        held_out = _held_out(table, found, random)
        budget = settings.steps * settings.batch_size
        new_draws = min(NEW_SHARE * budget, MOST_PASSES * len(new))
        new_draws = max(new_draws, budget * len(new) / table.rows)
        # A table with few old rows is gone round several times, so one pass needs fewer new ones.
        passes = max((budget - new_draws) / len(old), 1) if len(old) else budget / len(new)
        wanted = min(math.ceil(new_draws / max(passes, 1)), MOST_COPIES * len(new))
        parts = [old.drawn(budget - wanted if passes <= 1 else len(old), random)]
        while wanted > 0:
            parts.append(new.drawn(wanted, random))
            wanted -= len(new)
        parts = [np.setdiff1d(rows, held_out) for rows in parts]
        if not any(map(len, parts)):  # a step or two of a tiny batch
            parts = [np.setdiff1d(np.arange(len(held_out) + 1), held_out)]
        pieces = [piece for rows in (held_out, *parts) for piece in pieces_of(table, rows)]
        mixed = replace(table, row_groups=pieces, rows=sum(piece.rows for piece in pieces))
        return cls(mixed, len(held_out), len(new), fingerprint(held_out, *parts))


def _held_out(table: Table, found: NewRows, random: np.random.RandomState) -> np.ndarray:
    """Return rows from all over the table that, where it matters, the backbone never trained on.

    It matters in a small table, whose rows are learned by heart.
    """
    count, new = held_out_rows(table.rows), found.rows
    of_old = count - math.ceil(count * len(new) / table.rows)
    if found.held_out is not None:
        old = random.permutation(found.held_out)[:of_old]
    elif table.rows - len(new) <= MOST_HASHES and len(new) >= 4 * count:
        old = np.zeros(0, int)
    else:
        old = new.others(table.rows).drawn(of_old, random)
    rows = np.union1d(old, new.drawn(min(count - len(old), math.ceil(len(new) / 4)), random))
    return rows if len(rows) else new.others(table.rows).drawn(count, random)


def pieces_of(table: Table, rows: np.ndarray) -> list[Piece]:
    """Return the pieces that hold these rows, which are numbered through the whole table."""
    firsts = np.cumsum([0, *(group.rows for group in table.row_groups)])
    parts = np.split(rows, rows.searchsorted(firsts[1:]))
    each = zip(table.row_groups, firsts, parts, strict=False)
    return [group.only(own - first) for group, first, own in each if len(own)]
