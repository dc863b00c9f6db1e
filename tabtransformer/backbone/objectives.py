"""The tasks that pretraining learns from, MLM and RTD, and the model that trains on them.

Their random numbers are hashes, computed on the device. So a resumed run, any number of workers,
a CPU and a GPU all corrupt a batch alike, and there is no generator state to store.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from tabtransformer.backbone.encoder import ColumnEmbedding, Encoders, IdLookup, TabTransformer
from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN, ColumnSpec
from tabtransformer.settings import ModelSettings, PretrainSettings

BITS = 32
RANGE = 1 << BITS
PURPOSES = ("blank", "mask", "replace", "replacement", "row")
MOST_CLASSES = 1024
MOST_SCORE = 2.58  # no normal score is larger
# Scoring can meet a missing or an unseen value in any column, even one that had none in the
# shards. Training shows each in place of this share of cells, so that both ids are trained.
BLANK_RATE = 0.005


@dataclass(frozen=True)
class Share:
    """Rows `start` to `stop` of a global batch of `total` rows."""

    start: int
    stop: int
    total: int


@dataclass(frozen=True)
class Noise:
    """The random numbers of one training step, as a function of the seed and the step."""

    seed: int
    step: int
    static: bool = False  # a row's own ids take the place of the step and of its position
    keys: Tensor | None = None  # a step's `all_keys`: a CUDA graph would not see `step` change

    def _keys(self, purpose: str) -> tuple[int, int]:
        step = 0 if self.static else self.step
        key = hashlib.sha256(f"{self.seed}/{step}/{purpose}".encode()).digest()
        return int.from_bytes(key[:4]), int.from_bytes(key[4:8])

    def all_keys(self) -> Tensor:
        return torch.tensor([self._keys(purpose) for purpose in PURPOSES])

    def _hash(self, purpose: str, x: Tensor) -> Tensor:
        """Map distinct integers to independent, uniform integers below RANGE."""
        given = None if self.keys is None or self.static else self.keys[PURPOSES.index(purpose)]
        offset, mix = self._keys(purpose) if given is None else given
        x = (x + offset) & (RANGE - 1)
        # Two xorshift-multiply rounds. The factors are below 2**31, so int64 cannot overflow.
        x = ((x ^ (x >> 16)) * 0x21F0AAAD & (RANGE - 1)) ^ mix
        x = (x ^ (x >> 15)) * 0x735A2D97 & (RANGE - 1)
        return x ^ (x >> 15)

    def draw(self, purpose: str, start: int, stop: int, columns: int, like: Tensor) -> Tensor:
        """Return rows `start` to `stop` of an endless matrix of uniform integers below RANGE."""
        cells = torch.arange(start * columns, stop * columns, device=like.device)
        return self._hash(purpose, cells).view(stop - start, columns)

    def per_cell(self, purpose: str, ids: Tensor, share: Share) -> Tensor:
        """Return one number for each cell of this worker's (rows, tokens) ids."""
        if not self.static:
            return self.draw(purpose, share.start, share.stop, ids.shape[1], ids)
        columns = torch.arange(ids.shape[1], device=ids.device)
        rows = self._hash("row", ids * len(columns) + columns).sum(dim=1, keepdim=True)
        return self._hash(purpose, rows + columns)


# Masked language modelling


def classes(column: ColumnSpec, bins: int) -> np.ndarray:
    """Return MLM's target class for each id: its token, folded into at most MOST_CLASSES.

    The commonest tokens each keep a class in the first half. The others share the second half, by
    modulo. So a head's time and memory do not grow with the vocabulary.

    A number's levels are cut into `bins` instead, unless that is 0.
    """
    if bins and column.scores is not None:
        levels = np.arange(len(scores := column.scores[FIRST_VALUE:]))
        if len(levels) > bins:
            steps = ((scores.astype(np.float64) / MOST_SCORE + 1) / 2 * bins).astype(np.int64)
            levels = np.unique(steps, return_inverse=True)[1]
        return np.concatenate([[MISSING] * FIRST_VALUE, levels + 1])
    own, half = column.tokens, MOST_CLASSES // 2
    return np.where(own < half, own, half + own % half)


def choose_masked(ids: Tensor, share: Share, noise: Noise, rate: float) -> tuple[Tensor, int]:
    """Choose the same number of rows to mask in every column of the global batch.

    The batch is cut into that many runs of rows, and each column masks one row of each run. A
    worker's share overlaps a fixed set of runs, which keeps shapes static. Returns the chosen rows
    of those runs, (runs, tokens), counted from the share's start, and the number of runs in the
    whole batch. In a run that straddles two shares, the chosen row may be the other worker's.
    """
    runs = max(1, round(rate * share.total))
    first = ((share.start + 1) * runs - 1) // share.total
    last = (share.stop * runs - 1) // share.total
    edges = (torch.arange(first, last + 2, device=ids.device) * share.total // runs).unsqueeze(1)
    draws = noise.draw("mask", first, last + 1, ids.shape[1], ids)
    return edges[:-1] - share.start + (draws * edges.diff(dim=0) >> BITS), runs


class _HeadGroup(nn.Module):
    """The heads of columns of similar size, padded to the largest and applied in one product."""

    def __init__(self, counts: dict[int, np.ndarray], width: int) -> None:
        super().__init__()
        size = max(map(len, counts.values()))
        log_frequency = torch.full((len(counts), 1, size), -math.inf)
        for row, column in zip(log_frequency, counts.values(), strict=True):
            smoothed = torch.from_numpy(column + 0.5)
            row[0, : len(column)] = (smoothed / smoothed.sum()).log()
        self.log_frequency = nn.Buffer(log_frequency, persistent=False)
        # Logits are added to the log frequencies, so training starts from guessing by frequency.
        self.weight = nn.Parameter(torch.zeros(len(counts), width, size))
        self.bias = nn.Parameter(torch.zeros(len(counts), 1, size))

    def forward(self, hidden: Tensor | None, targets: Tensor, counted: Tensor) -> Tensor:
        """Sum each token's loss on (tokens, cells) targets, from (tokens, cells, width) hidden."""
        log_chances = self.log_frequency.expand(-1, targets.shape[1], -1)
        if hidden is not None:
            logits = torch.baddbmm(self.bias, hidden, self.weight)
            log_chances = (logits.float() + log_chances).log_softmax(dim=-1)
        picked = log_chances.gather(2, targets.unsqueeze(-1)).squeeze(-1)
        return -(picked * counted).sum(dim=1)


class MaskedLanguageModelling(nn.Module):
    """Hides some cells, and predicts each with its column's head: ids -> (tokens,) losses."""

    def __init__(self, columns: Sequence[ColumnSpec], settings: ModelSettings, rate: float) -> None:
        super().__init__()
        self.rate = rate
        local = [classes(column, settings.output_bins) for column in columns]
        self.token_of = IdLookup(local)
        # Sizes within a group differ at most fourfold, so no small column pays for a large one.
        by_size: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
        for position, (column, column_tokens) in enumerate(zip(columns, local, strict=True)):
            counts = np.bincount(column_tokens, weights=column.counts)
            by_size[max(len(counts), 32).bit_length() // 2][position] = counts
        self.groups = nn.ModuleList(_HeadGroup(group, settings.width) for group in by_size.values())
        grouped = torch.tensor([position for group in by_size.values() for position in group])
        self.sizes = [len(group) for group in by_size.values()]
        self.grouped = nn.Buffer(grouped, persistent=False)
        self.ungrouped = nn.Buffer(grouped.argsort(), persistent=False)

    def forward(
        self, encoder: TabTransformer | None, ids: Tensor, shown: Tensor, share: Share, noise: Noise
    ) -> Tensor:
        """Return, per token, this share's part of the global batch's mean loss.

        `ids` are the true (rows, tokens) cells and `shown` those that the encoder may see. With no
        encoder, the loss is that of guessing by frequency.
        """
        rows, columns = ids.shape
        if noise.static:  # any number of a column's cells may be masked, so all get logits
            chosen = torch.arange(rows, device=ids.device).unsqueeze(1).expand_as(ids)
            ours = noise.per_cell("mask", ids, share) < int(self.rate * RANGE)
            runs = max(1, round(self.rate * share.total))
        else:
            chosen, runs = choose_masked(ids, share, noise, self.rate)
            ours = (chosen >= 0) & (chosen < rows)
        # (tokens, cells) places among all cells, with each group's tokens together
        at = (chosen.clamp(0, rows - 1).T[self.grouped]) * columns + self.grouped.unsqueeze(1)
        hidden: Sequence[Tensor | None] = [None] * len(self.sizes)
        if encoder is not None:
            masked = ids.new_zeros(rows + 1, columns, dtype=torch.bool)  # a spare row for the rest
            masked.scatter_(0, chosen.masked_fill(~ours, rows), True)
            output = encoder(shown, masked[:rows]).flatten(0, 1).index_select(0, at.flatten())
            hidden = output.unflatten(0, at.shape).split(self.sizes)
        targets = self.token_of(ids).take(at).split(self.sizes)
        counted = ours.T[self.grouped].split(self.sizes)
        each = zip(self.groups, hidden, targets, counted, strict=True)
        losses = [group(*arguments) for group, *arguments in each]
        return torch.cat(losses)[self.ungrouped] / (runs * columns)

    def heads(self) -> Iterator[tuple[int, list[Tensor]]]:
        """Yield each token with its head's weight and bias, whose last axis is the classes."""
        for group, tokens in zip(self.groups, self.grouped.split(self.sizes), strict=True):
            for row, token in enumerate(tokens.tolist()):
                yield token, [parameter[row] for parameter in group.parameters()]


# Replaced token detection


class ReplacedTokenDetection(nn.Module):
    """Replaces some cells, and spots them with a classifier per column: ids -> (tokens,) losses.

    Replacements follow the vocabulary's counts, which is the same as taking the cell of a random
    other row but does not depend on which rows a worker holds. `uniform` makes all values that
    occur equally likely. A draw equal to the true value counts as not replaced.
    """

    def __init__(
        self, columns: Sequence[ColumnSpec], width: int, settings: PretrainSettings
    ) -> None:
        super().__init__()
        self.rate = rate = settings.corruption_rate
        thresholds, log_odds = [], []
        for position, column in enumerate(columns):
            counts = column.counts.astype(np.float64)
            weights = np.sign(counts) if settings.replacement == "uniform" else counts
            cumulative = weights.cumsum() / weights.sum()
            thresholds.append(position * RANGE + (cumulative * RANGE).round().astype(np.int64))
            # The chance that a cell was replaced, given only the value that it shows.
            true, drawn = counts / counts.sum(), weights / weights.sum()
            shown = np.maximum((1 - rate) * true + rate * drawn, 1e-12)
            chance = np.where(counts > 0, rate * drawn * (1 - true) / shown, rate).clip(1e-6)
            log_odds.append(np.log(chance / (1 - chance)).astype(np.float32))
        self.log_odds_of = IdLookup(log_odds)
        # Column c owns the integers from c * RANGE up, so one sorted search serves all columns.
        all_thresholds = torch.from_numpy(np.concatenate(thresholds))
        self.thresholds = nn.Buffer(all_thresholds, persistent=False)
        self.floors = nn.Buffer(torch.arange(len(columns)) * RANGE, persistent=False)
        # Logits are added to those log odds, so training starts from guessing by frequency.
        heads = 1 if settings.rtd_head == "shared" else len(columns)
        self.weight = nn.Parameter(torch.zeros(heads, width))
        self.bias = nn.Parameter(torch.zeros(heads))

    def corrupt(self, ids: Tensor, shown: Tensor, share: Share, noise: Noise) -> Tensor:
        """Return `shown`, (rows, tokens), with a random part of its cells drawn anew."""
        draws = noise.per_cell("replacement", ids, share) + self.floors
        drawn = torch.searchsorted(self.thresholds, draws, right=True) - self.log_odds_of.starts
        chosen = noise.per_cell("replace", ids, share) < int(self.rate * RANGE)
        return torch.where(chosen & (drawn != ids), drawn, shown)

    def forward(
        self, encoder: TabTransformer | None, ids: Tensor, shown: Tensor, share: Share, noise: Noise
    ) -> Tensor:
        """Return, per token, this share's part of the mean loss; the arguments are MLM's."""
        corrupted = self.corrupt(ids, shown, share, noise)
        logits = self.log_odds_of(corrupted)
        if encoder is not None:
            logits = logits + (encoder(corrupted).float() * self.weight).sum(dim=-1) + self.bias
        replaced = (corrupted != shown).float()
        loss = nn.functional.binary_cross_entropy_with_logits(logits, replaced, reduction="none")
        return loss.sum(dim=0) / (share.total * ids.shape[1])


# The model that pretraining trains


class PretrainingModel(nn.Module):
    """An encoder and a head for each objective: (rows, columns) ids -> (objectives,) losses."""

    def __init__(
        self,
        columns: Sequence[ColumnSpec],
        model: ModelSettings,
        settings: PretrainSettings,
        seed: int,
    ) -> None:
        super().__init__()
        self.encoders = Encoders(columns, model, settings.objectives, seed)
        tokens, rate = self.encoders.token_columns, settings.corruption_rate
        self.static = settings.corruption == "static"
        self.objectives = nn.ModuleDict()
        if "mlm" in settings.objectives:
            self.objectives["mlm"] = MaskedLanguageModelling(tokens, model, rate)
        if "rtd" in settings.objectives:
            self.objectives["rtd"] = ReplacedTokenDetection(tokens, model.width, settings)

    def forward(self, ids: Tensor, share: Share, noise: Noise, guess: bool = False) -> Tensor:
        """Return this share's part of each loss; with `guess`, of guessing by frequency."""
        return self.by_token(ids, share, noise, guess).sum(dim=1)

    def by_token(self, ids: Tensor, share: Share, noise: Noise, guess: bool = False) -> Tensor:
        """Return each objective's loss per token: (objectives, tokens)."""
        return torch.stack([task() for task in self.tasks(ids, share, noise, guess).values()])

    def tasks(
        self, ids: Tensor, share: Share, noise: Noise, guess: bool = False
    ) -> dict[str, Callable[[], Tensor]]:
        """Return, for each objective, the call that gives its loss per token."""
        shown = ids = self.encoders.token_ids(ids)
        if self.training:
            draws, limit = noise.per_cell("blank", ids, share), int(BLANK_RATE * RANGE)
            shown = ids.masked_fill(draws < 2 * limit, UNSEEN).masked_fill(draws < limit, MISSING)
        noise = replace(noise, static=self.static and self.training)
        members = self.encoders.members
        return {
            name: partial(objective, None if guess else members[name], ids, shown, share, noise)
            for name, objective in self.objectives.items()
        }

    def parameters_of(self, objective: str) -> dict[str, nn.Parameter]:
        """Return, by name, the parameters of an objective's encoder and head. None is shared."""
        own = f"encoders.members.{objective}.", f"objectives.{objective}."
        return {name: each for name, each in self.named_parameters() if name.startswith(own)}


# Continuing from an earlier backbone


@torch.no_grad()
def carry_over(
    old: PretrainingModel,
    new: PretrainingModel,
    places: Sequence[int],
    sources: Sequence[np.ndarray],
) -> None:
    """Copy a trained model's weights into one whose vocabulary has grown.

    Old token i is `places[i]`, and `sources[i]` has the old id of each of its ids. So a new value
    starts as the old network took it: a category as unseen, a number as the level that held it.
    """
    at, ids = list(places), [torch.from_numpy(own) for own in sources]
    counts = [torch.from_numpy(new.encoders.token_columns[place].counts + 1e-6) for place in at]
    for theirs, ours in zip(old.encoders.each(), new.encoders.each(), strict=True):
        ours.layers.load_state_dict(theirs.layers.state_dict())
        ours.norm.load_state_dict(theirs.norm.state_dict())
        _carry_embedding(theirs.embedding, ours.embedding, at, ids, counts)
    for name, before in old.objectives.items():
        after = new.objectives[name]
        if isinstance(before, MaskedLanguageModelling):
            assert isinstance(after, MaskedLanguageModelling)
            heads = dict(after.heads())
            old_classes, new_classes = before.token_of.per_column(), after.token_of.per_column()
            for token, parts in before.heads():
                for source, target in zip(parts, heads[at[token]], strict=True):
                    by_id = source.T[old_classes[token][ids[token]]]
                    _set_to_means(target.T, new_classes[at[token]], by_id, counts[token])
            continue
        for source, target in zip(before.parameters(), after.parameters(), strict=True):
            target[at if len(target) > 1 else [0]] = source


def _carry_embedding(
    old: ColumnEmbedding,
    new: ColumnEmbedding,
    at: list[int],
    ids: Sequence[Tensor],
    counts: Sequence[Tensor],
) -> None:
    """Copy the vectors. Where a number's ranks have moved, its bins' vectors make up for that."""
    old_rows, new_rows = old.row_of.per_column(), new.row_of.per_column()
    old_scores, new_scores = old.score_of.per_column(), new.score_of.per_column()
    for token, place in enumerate(at):
        by_id = old.table[old_rows[token][ids[token]]]
        if old.direction is not None:
            moved = old_scores[token][ids[token]] - new_scores[place]
            by_id = by_id + moved.unsqueeze(1) * old.direction[token]
        _set_to_means(new.table, new_rows[place], by_id, counts[token])
    new.table[new.mask_rows[at]] = old.table[old.mask_rows]
    for source, target in ((old.direction, new.direction), (old.identifier, new.identifier)):
        if source is not None and target is not None:
            target[at] = source


def _set_to_means(table: Tensor, rows: Tensor, by_id: Tensor, counts: Tensor) -> None:
    """Set each row of a table to the mean vector of the ids that share it, by their counts."""
    rows, group = rows.unique(return_inverse=True)
    sums = counts.new_zeros(len(rows), by_id.shape[1]).index_add_(0, group, counts[:, None] * by_id)
    table[rows] = (sums / group.bincount(counts)[:, None]).to(table.dtype)
