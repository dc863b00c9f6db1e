"""The TabTransformer encoder: ids to tokens, and tokens through the transformer's layers."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Generator, Tensor, nn

from tabtransformer.backbone import kernel
from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, ColumnSpec
from tabtransformer.errors import UserError
from tabtransformer.settings import ModelSettings

INITIAL_SCALE = 0.3
MOST_ONE_HOT = 100
GROUP_TOKENS = 32  # at most; stored networks depend on it
_NO_NORM = nn.Identity()


class Linear(nn.Linear):
    """An `nn.Linear` that draws its first weights from a given generator, not the global one."""

    def __init__(self, inputs: int, outputs: int, generator: Generator) -> None:
        super().__init__(inputs, outputs)
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5), generator=generator)
        bound = 1 / math.sqrt(inputs)
        nn.init.uniform_(self.bias, -bound, bound, generator=generator)

    def reset_parameters(self) -> None:
        """Draw nothing: `nn.Linear` calls this, and would use the global generator."""


class IdLookup(nn.Module):
    """A fixed table per column, with a value per id: (rows, columns) ids -> the same shape."""

    def __init__(self, per_column: Sequence[np.ndarray]) -> None:
        super().__init__()
        values = np.concatenate(per_column) if per_column else np.zeros(0, dtype=np.float32)
        starts = np.cumsum([0, *map(len, per_column)])[:-1]
        self.values = nn.Buffer(torch.from_numpy(values), persistent=False)
        self.starts = nn.Buffer(torch.from_numpy(starts), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.values[ids + self.starts]

    def per_column(self) -> tuple[Tensor, ...]:
        return self.values.tensor_split(self.starts[1:])


# Ids to tokens


def _scores(column: ColumnSpec) -> np.ndarray:
    return np.zeros(len(column.counts), np.float32) if column.scores is None else column.scores


class ColumnEmbedding(nn.Module):
    """A learned vector for each cell: (rows, columns) ids -> (rows, columns, width).

    A cell is its token's vector, plus a learned direction times its score, if it has one. The
    paper's column identifier, if it has a width, is concatenated in front; its ablation adds a
    whole-width one instead.
    """

    is_sparse = False  # whether the table's gradient has an entry per cell, and not per row

    def __init__(
        self, columns: Sequence[ColumnSpec], settings: ModelSettings, generator: Generator
    ) -> None:
        super().__init__()
        local = [column.tokens for column in columns]
        own_mask = settings.mask_with == "mask"
        bounds = np.cumsum([0, *(int(t.max()) + 1 + own_mask for t in local)])
        starts = bounds[:-1]
        mask_rows = bounds[1:] - 1 if own_mask else starts + MISSING
        self.mask_rows = nn.Buffer(torch.from_numpy(mask_rows), persistent=False)
        self.row_of = IdLookup([t + start for t, start in zip(local, starts, strict=True)])
        self.score_of = IdLookup([_scores(column) for column in columns])

        def vectors(count: int, width: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(count, width, generator=generator) * INITIAL_SCALE)

        self.added = settings.column_id_added
        id_width = settings.width if self.added else settings.column_id_width
        value_width = settings.width if self.added else settings.width - id_width
        has_scores = any(column.scores is not None for column in columns)
        self.table = vectors(int(bounds[-1]), value_width)
        self.direction = vectors(len(columns), value_width) if has_scores else None
        self.identifier = vectors(len(columns), id_width) if id_width else None

    def forward(self, ids: Tensor, masked: Tensor | None = None) -> Tensor:
        """Embed the ids, hiding the cells where the (rows, columns) `masked` is true."""
        rows = self.row_of(ids)
        if masked is not None:
            rows = torch.where(masked, self.mask_rows, rows)
        vectors = nn.functional.embedding(rows, self.table, sparse=self.is_sparse)
        if self.direction is not None:
            scores = self.score_of(ids)
            if masked is not None:
                scores = scores.masked_fill(masked, 0)
            vectors = torch.addcmul(vectors, scores.unsqueeze(-1), self.direction)
        if self.identifier is None:
            return vectors
        if self.added:
            return vectors + self.identifier
        return torch.cat([self.identifier.expand(ids.shape[0], -1, -1), vectors], dim=-1)

    @torch.no_grad()
    def fill_missing_with_mean(self) -> None:
        """Replace each column's learned vector for a missing cell by the mean of its values'."""
        for rows in self.row_of.per_column():
            if len(rows) > FIRST_VALUE:
                self.table[rows[MISSING]] = self.table[rows[FIRST_VALUE:].unique()].mean(dim=0)


# Tokens through the layers


class Attention(nn.Module):
    """Self-attention among a row's tokens: (rows, tokens, width) -> the same.

    Written out, because heads of size 4 are quicker this way on a CPU. `fused` is for GPUs.
    """

    fused = False

    def __init__(self, width: int, heads: int, generator: Generator) -> None:
        super().__init__()
        self.heads = heads
        self.project = Linear(width, 3 * width, generator)
        self.combine = Linear(width, width, generator)

    def forward(self, x: Tensor) -> Tensor:
        rows, tokens, width = x.shape
        size = width // self.heads
        projected = self.project(x).view(rows, tokens, 3, self.heads, size)
        if self.fused:  # those kernels want a multiple of 8, and zeros change no score
            query, key, value = nn.functional.pad(projected, (0, -size % 8)).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(query, key, value, scale=size**-0.5)
            return self.combine(mixed[..., :size].transpose(1, 2).flatten(2))
        query, key, value = projected.permute(2, 0, 3, 4, 1).flatten(1, 2)  # (rows*heads, size, t)
        weights = torch.bmm(query.mT * size**-0.5, key).softmax(dim=-1)
        mixed = torch.bmm(value, weights.mT)
        return self.combine(mixed.view(rows, width, tokens).mT)


class Layer(nn.Module):
    """Attention, then a feed-forward block, with residuals: (rows, tokens, width) -> the same."""

    def __init__(self, settings: ModelSettings, generator: Generator) -> None:
        super().__init__()
        width = settings.width
        self.pre_norm = settings.norm == "pre"
        self.attention = Attention(width, settings.heads, generator)
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward = nn.Sequential(
            Linear(width, 4 * width, generator), nn.ReLU(), Linear(4 * width, width, generator)
        )
        self.feed_forward_norm = nn.LayerNorm(width)
        self._weighted = [each for each in self.modules() if hasattr(each, "weight")]

    def weights(self) -> list[Tensor]:
        """Return the `parameters()`, far quicker than that does."""
        return [own for each in self._weighted for own in each._parameters.values()]  # type: ignore[misc]

    def forward(self, x: Tensor) -> Tensor:
        if self.pre_norm:
            x = x + self.attention(self.attention_norm(x))
            return x + self.feed_forward(self.feed_forward_norm(x))
        x = self.attention_norm(x + self.attention(x))
        return self.feed_forward_norm(x + self.feed_forward(x))


class TabTransformer(nn.Module):
    """Embeds each cell in the context of its row: (rows, tokens) ids -> (rows, tokens, width)."""

    def __init__(
        self, columns: Sequence[ColumnSpec], settings: ModelSettings, generator: Generator
    ) -> None:
        super().__init__()
        self.settings = settings
        self.embedding = ColumnEmbedding(columns, settings, generator)
        self.layers = nn.Sequential(*(Layer(settings, generator) for _ in range(settings.layers)))
        self.norm = nn.LayerNorm(settings.width) if settings.norm == "pre" else nn.Identity()
        self.groups = math.ceil(len(columns) / GROUP_TOKENS)
        # The order that deals the tokens to the groups in turn, and the one that undoes it.
        dealt = (torch.arange(len(columns)) % self.groups).argsort(stable=True)
        self.dealt = nn.Buffer(dealt, persistent=False)
        self.gathered = nn.Buffer(dealt.argsort(), persistent=False)

    def forward(self, ids: Tensor, masked: Tensor | None = None) -> Tensor:
        return self.contextualise(self.embedding(ids, masked))

    def contextualise(self, x: Tensor) -> Tensor:
        """Pass (rows, tokens, width) column embeddings through all layers."""
        if self.settings.attention != "grouped":
            return self._through(self.layers, x, self.norm)
        # Layers take turns: groups of neighbours, then groups with a token from each of those.
        for index, layer in enumerate(self.layers):
            if index % 2:
                x = self._in_groups(layer, x.index_select(1, self.dealt))
                x = x.index_select(1, self.gathered)
            else:
                x = self._in_groups(layer, x)
        return self.norm(x)

    def _through(self, layers: nn.Sequential, x: Tensor, norm: nn.Module = _NO_NORM) -> Tensor:
        if layers and kernel.suits(self.settings, x):
            weights = [own for layer in layers for own in cast(Layer, layer).weights()]
            return kernel.run_layers([*weights, *norm.parameters()], self.settings, x)
        return norm(layers(x))

    def _in_groups(self, layer: nn.Module, x: Tensor) -> Tensor:
        """Apply a layer to each group of neighbouring tokens. The first few are one longer."""
        rows, tokens, width = x.shape
        size, longer = divmod(tokens, self.groups)
        parts, done = x.split([longer * (size + 1), (self.groups - longer) * size], 1), []
        for part, group_size in zip(parts, (size + 1, size), strict=True):
            if part.shape[1]:
                output = self._through(nn.Sequential(layer), part.reshape(-1, group_size, width))
                done.append(output.reshape(rows, part.shape[1], width))
        return torch.cat(done, dim=1) if longer else done[0]


# A backbone's encoders


def token_positions(columns: Sequence[ColumnSpec], settings: ModelSettings) -> list[int]:
    """Return the positions of the columns that become tokens."""
    positions = [
        position
        for position, column in enumerate(columns)
        if column.is_token and (settings.numeric_tokens or column.scores is None)
    ]
    if not positions:
        raise UserError(
            "The paper's recipe embeds only categories, and this table has none. "
            "Use `recipe: default`, which embeds numbers too, or list some in data.categorical."
        )
    return positions


class Encoders(nn.Module):
    """One TabTransformer per objective, side by side: (rows, columns) ids -> (rows, width).

    The initial weights are a function of the seed.
    """

    def __init__(
        self,
        columns: Sequence[ColumnSpec],
        settings: ModelSettings,
        names: Sequence[str],
        seed: int,
    ) -> None:
        super().__init__()
        token_at = token_positions(columns, settings)
        settings = settings.for_tokens(len(token_at))
        scores = {i: each.scores for i, each in enumerate(columns) if each.scores is not None}
        self.token_at = nn.Buffer(torch.tensor(token_at).long(), persistent=False)
        self.number_at = nn.Buffer(torch.tensor(list(scores)).long(), persistent=False)
        # A (column, id) pair for each category of the columns that are no token.
        one_hot = [
            (position, value)
            for position, column in enumerate(columns)
            if column.scores is None and not column.is_token
            for value in range(min(len(column.counts), MOST_ONE_HOT))
        ]
        self.one_hot = nn.Buffer(torch.tensor(one_hot).long().view(-1, 2), persistent=False)
        self.settings = settings
        self.token_columns = [columns[i] for i in token_at]
        self.score_of = IdLookup(list(scores.values()))
        generator = Generator().manual_seed(seed)
        self.members = nn.ModuleDict(
            {name: TabTransformer(self.token_columns, settings, generator) for name in names}
        )
        self.width = len(names) * len(token_at) * settings.width
        self.feature_width = self.width + len(scores) + len(one_hot)

    def each(self) -> list[TabTransformer]:
        return cast(list[TabTransformer], list(self.members.values()))

    def token_ids(self, ids: Tensor) -> Tensor:
        """Keep the columns that are tokens: (rows, columns) -> (rows, tokens)."""
        return ids.index_select(1, self.token_at).long()

    def forward(self, ids: Tensor) -> Tensor:
        token_ids = self.token_ids(ids)
        return torch.cat([member(token_ids).flatten(1) for member in self.each()], dim=1)

    def plain_features(self, ids: Tensor) -> Tensor:
        """Return each row's normal scores, then its one-hot categories that are no token."""
        scores = self.score_of(ids.index_select(1, self.number_at))
        if not len(self.one_hot):
            return scores
        is_held = ids.index_select(1, self.one_hot[:, 0]) == self.one_hot[:, 1]
        return torch.cat([scores, is_held.float()], dim=1)

    def features(self, ids: Tensor, number_weight: float = 1.0) -> Tensor:
        """Return (rows, feature_width): each row's embedding, then its plain features."""
        return torch.cat([self(ids), number_weight * self.plain_features(ids)], dim=1)
