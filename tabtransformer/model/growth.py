"""Moving what a network has learned into one with more columns, or more values in a column."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tabtransformer.ids import UNSEEN
from tabtransformer.model.embedding import ColumnEmbedding
from tabtransformer.model.mlm import MaskedLanguageModelling
from tabtransformer.model.pretraining import PretrainingModel


@torch.no_grad()
def carry_over(old: PretrainingModel, new: PretrainingModel, places: Sequence[int]) -> None:
    """`places` has, for each of the old network's tokens, its place among the new one's."""
    at = list(places)
    for theirs, ours in zip(old.encoders.each(), new.encoders.each(), strict=True):
        ours.layers.load_state_dict(theirs.layers.state_dict())
        ours.norm.load_state_dict(theirs.norm.state_dict())
        _carry_embedding(theirs.embedding, ours.embedding, at)
    for name, before in old.objectives.items():
        after = new.objectives[name]
        if isinstance(before, MaskedLanguageModelling):
            assert isinstance(after, MaskedLanguageModelling)
            heads = dict(_heads(after))
            for token, parts in _heads(before):
                for source, target in zip(parts, heads[at[token]], strict=True):
                    classes = min(source.shape[1], target.shape[1])
                    target[:, :classes] = source[:, :classes]
            continue
        for source, target in zip(before.parameters(), after.parameters(), strict=True):
            target[at if len(target) > 1 else [0]] = source


def _carry_embedding(old: ColumnEmbedding, new: ColumnEmbedding, at: list[int]) -> None:
    """A new value starts as an unseen one, which is how the old network took it."""
    theirs, ours = (each.row_of.values.tensor_split(each.row_of.starts[1:]) for each in (old, new))
    for rows, place in zip(theirs, at, strict=True):
        new.table[ours[place][len(rows) :]] = old.table[rows[UNSEEN]]
        new.table[ours[place][: len(rows)]] = old.table[rows]
    new.table[new.mask_rows[at]] = old.table[old.mask_rows]
    for source, target in ((old.direction, new.direction), (old.identifier, new.identifier)):
        if source is not None and target is not None:
            target[at] = source


def _heads(objective: MaskedLanguageModelling) -> Iterator[tuple[int, list[Tensor]]]:
    """Yield each token with its head's weight and bias, whose last axis is the classes."""
    for group, tokens in zip(
        objective.groups, objective.grouped.split(objective.sizes), strict=True
    ):
        for row, token in enumerate(tokens.tolist()):
            yield token, [parameter[row] for parameter in group.parameters()]
