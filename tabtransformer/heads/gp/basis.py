"""The features that the `gp` head makes of a row: embeddings, trends, and conditions on cells.

Features that share one prior variance form a term.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tabtransformer.backbone.encoder import Encoders, IdLookup
from tabtransformer.backbone.ids import FIRST_VALUE, MISSING
from tabtransformer.backbone.runtime import in_batches
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.kinds.text import LEVELS, REACH, Text
from tabtransformer.features.vocabulary import Ignored
from tabtransformer.heads.base import Pretrained, Weights
from tabtransformer.heads.gp.process import Design, FeatureMap, by_token
from tabtransformer.labels.hints import Hint
from tabtransformer.related.summaries import Output

DETAILS = 6  # numbers that describe a term to the prior network
# What each part adds to the function's variance, before the labels are seen.
EMBEDDINGS, TRENDS, STEPS, EXTRAS = 0.5, 0.25, 0.1, 0.05
# Where a table has text, it often says more than all other columns. The rounds take back the share
# of a useless one. Its strongest directions get more than their part.
TEXT, TEXT_POWER = 30.0, 3.0
HINT = 0.06  # what each hint adds to it
BANDS = (0, 1, 2, 4, 8, 16, 32)  # a token's principal directions, cut into terms
WHITENING, SHRINKAGE = 0.15, 0.1  # 1 would make all of a token's directions equally strong
LEAST_CHANCE = 1e-4
MANY_VALUES = 8  # with more, how rare a category is may matter in itself
THRESHOLDS = 24  # of a number, at which the label may step
MOST_CONDITIONS = 48  # categories of a column; rarer ones share one variance
MOST_DEVIATIONS = 6  # a number's standardised value is clipped to this

Fields = tuple[Tensor, ...]


class Kind(IntEnum):
    """The kinds of term. The prior network was trained on these numbers, so they must stay."""

    EMBEDDING = 0  # some principal directions of a token
    SURPRISE = 1  # how likely RTD finds it that the cell was replaced
    TREND = 2
    RARITY = 3
    THRESHOLD = 4
    CATEGORY = 5
    BLANK = 6  # a missing or an unseen cell
    RARE_CATEGORIES = 7
    HINT = 8


class Source(IntEnum):
    """What a term is made from."""

    OWN = 0  # the row's own cells, or looked-up ones
    TIMES = 1  # how many events there were, and when
    VALUES = 2  # the events' other columns
    MIX = 3  # the directions of a mix


# More of these features means a more unusual row, so their sign says something.
SIGNED = (Kind.SURPRISE, Kind.RARITY, Kind.THRESHOLD, Kind.CATEGORY, Kind.BLANK)
CONDITIONS = (Kind.THRESHOLD, Kind.CATEGORY, Kind.BLANK)


@dataclass(frozen=True)
class Terms:
    """What the prior network knows of each term before it sees a label."""

    kinds: Tensor
    columns: Tensor
    sizes: Tensor  # how many features it has
    variances: Tensor  # what it adds to the function's variance, before the labels are seen
    details: Tensor  # (terms, DETAILS), which mean something else for each kind

    @classmethod
    def of(
        cls, rows: Sequence[tuple[Kind, int, int, float, Sequence[float]]], units: Sequence[int]
    ) -> Self:
        """Build from one (kind, column, size, variance, details) tuple per term.

        A term is a set of features with one prior variance. Columns with the same number in `units`
        are treated as one column.
        """
        kinds, columns, sizes, variances, details = zip(*rows, strict=True)
        padded = np.array([[*each, *[0.0] * (DETAILS - len(each))] for each in details])
        return cls(
            torch.tensor(kinds),
            torch.tensor([units[column] for column in columns]).unique(return_inverse=True)[1],
            torch.tensor(sizes),
            torch.tensor(variances, dtype=torch.float32).clamp(min=1e-9),
            torch.tensor(padded, dtype=torch.float32),
        )

    def are(self, kinds: Sequence[Kind]) -> Tensor:
        return torch.isin(self.kinds, torch.tensor(kinds))

    def summed(self, per_feature: Tensor) -> Tensor:
        """Sum over each term's features: (outputs, features) -> (outputs, terms)."""
        sums = per_feature.new_zeros(len(per_feature), len(self.sizes))
        return sums.index_add(1, torch.repeat_interleave(self.sizes), per_feature)

    def spread(self, per_term: Tensor) -> Tensor:
        """Repeat for each term's features: (outputs, terms) -> (outputs, features)."""
        return per_term.index_select(1, torch.repeat_interleave(self.sizes))


@dataclass(frozen=True)
class Rows:
    """Some rows' ids, with their embeddings."""

    ids: np.ndarray  # (rows, columns)
    tokens: Tensor  # (rows, tokens, size): a token's embeddings from all encoders, end to end

    def __getitem__(self, rows: slice | np.ndarray) -> "Rows":
        return Rows(self.ids[rows], self.tokens[rows])


class Basis:
    """The features for some labeled rows, centred and scaled for standard normal weights.

    Args:
        token_at: Each token's column.
        members: The number of encoders.
        surprise: (tokens, size), the weights of RTD's classifiers; zeros if there are none.
        summaries: The columns that summarise events. Those of one group count as one column.
        hints: Each gets a term of its own.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        labeled: Rows,
        token_at: Sequence[int],
        members: int,
        surprise: Tensor,
        summaries: Mapping[str, Output] = {},
        hints: Sequence[Hint] = (),
    ) -> None:
        self.members, self.hints = members, hints
        self.sizes = [len(feature.id_counts) for feature in features]
        # The features of a text column count as one column, here and in the terms.
        texts = {feature.column for feature in features if isinstance(feature, Text)}
        names = [each.column if each.column in texts else each.name for each in features]
        own = [summaries.get(name) for name in names]
        groups = [(each.group,) if each and each.kind != "mix" else None for each in own]
        units = [group or name for group, name in zip(groups, names, strict=True)]
        self._units, self.width = list(map(units.index, units)), len(set(units))
        peers = Counter(filter(None, groups))  # a group's summaries share one column's variance
        self._peers = [peers[group] if group else 1 for group in groups]
        self._terms: list[tuple[Kind, int, int, float, Sequence[float]]] = []
        self._directions: list[int] = []  # the terms of texts' and mixes' directions
        self.map = FeatureMap(
            *self._embeddings(labeled.tokens, token_at, surprise),
            *self._trends(features),
            *self._steps(features, labeled.ids),
        )
        self.terms = Terms.of(self._terms, self._units)
        self.conditions = self.map.ranges[self.map.is_condition]
        self.occasions = max((output.occasions for output in own if output), default=0.0)
        sources = torch.tensor(list(map(_source, own)))[[term[1] for term in self._terms]]
        self.are_directions = torch.isin(torch.arange(len(sources)), torch.tensor(self._directions))
        self.sources = sources.where((sources != Source.MIX) | self.are_directions, Source.VALUES)

    # Each of the next three returns its fields of the `FeatureMap`, and adds its terms.

    def _embeddings(self, tokens: Tensor, token_at: Sequence[int], surprise: Tensor) -> Fields:
        centred = tokens - (mean := tokens.mean(dim=0))
        directions, variances = _principal_directions(centred, self.members)
        spreads = torch.einsum("rts,ts->rt", centred, surprise).square().mean(dim=0).sqrt()
        per_unit = Counter(self._units[column] for column in token_at)
        shares = torch.tensor([1 / len(per_unit) / per_unit[self._units[at]] for at in token_at])
        surprise = surprise * ((EXTRAS * shares).sqrt() / (spreads + 0.02)).unsqueeze(1)
        directions = directions * (EMBEDDINGS * shares).sqrt().view(-1, 1, 1)
        each = zip(token_at, variances.tolist(), spreads.tolist(), shares.tolist(), strict=True)
        for column, own, spread, share in each:
            self._add_bands(column, own, EMBEDDINGS * share)
            self._terms.append((Kind.SURPRISE, column, 1, EXTRAS * share, [_log(spread) / 3]))
        return mean, torch.cat([directions, surprise.unsqueeze(2)], dim=2)

    def _trends(self, features: Sequence[Feature]) -> Fields:
        found = []
        texts = defaultdict(list)
        for column, feature in enumerate(features):
            if isinstance(feature, Text):
                texts[feature.column, type(feature)].append((column, feature))
                continue
            share = 1 / self.width / self._peers[column]
            counts, trends = feature.id_counts, trends_of(feature, with_values=True)
            levels = math.log(len(counts)) / 4
            for order, per_id in enumerate(trends):
                skew = abs(float(np.average(per_id**3, weights=counts + 1e-9)))
                variance = TRENDS * share / (1 + 3 * order)
                found.append((column, per_id * variance**0.5))
                details = order, levels, math.log1p(skew), counts.max() / counts.sum()
                self._terms.append((Kind.TREND, column, 1, variance, details))
            if not trends and len(counts) > FIRST_VALUE + MANY_VALUES:
                found.append((column, _rarity(counts) * (EXTRAS * share) ** 0.5))
                self._terms.append((Kind.RARITY, column, 1, EXTRAS * share, [levels]))
        share = 1 / self.width
        for directions in texts.values():
            sizes = np.array([feature.spread for _, feature in directions]) ** TEXT_POWER
            parts = sizes / sizes.sum()
            for (column, feature), variance in zip(directions, parts, strict=True):
                scale = (TEXT * share * variance) ** 0.5
                found.append((column, _standard_values(feature) * scale))
            first = len(self._terms)
            self._add_bands(directions[0][0], parts.tolist(), TEXT * share)
            self._directions += range(first, len(self._terms))
        for hint in self.hints:
            counts = features[hint.place].id_counts + 1e-9
            variance, cubes = (np.average(hint.per_id**n, weights=counts) for n in (2, 3))
            found.append((hint.place, hint.per_id * HINT**0.5))
            shape = hint.is_of_value, math.log(len(counts)) / 4, math.asinh(cubes), variance
            self._terms.append((Kind.HINT, hint.place, 1, HINT * variance, shape))
        lookup = IdLookup([per_id.astype(np.float32) for _, per_id in found])
        return torch.tensor([column for column, _ in found]).long(), lookup.starts, lookup.values

    def _steps(self, features: Sequence[Feature], ids: np.ndarray) -> Fields:
        """Build the indicator features, or steps: each is 1 if a cell's id lies in a range.

        Each range from `_conditions` gets one, and so does every other category of the labeled
        rows. It also adds their terms, and sets `rates`. Returns the ranges, their shares of the
        table, their scales, and which of them are conditions.
        """
        ranges, chances, weights, is_condition = [], [], [], []
        for column, feature in enumerate(features):
            counts, trends = feature.id_counts, trends_of(feature, with_values=True)
            shares, seen = counts / counts.sum(), np.bincount(ids[:, column], minlength=len(counts))
            own = _conditions(feature, seen)
            taken = {low for low, _ in own}
            rare = [] if trends else [i for i in np.flatnonzero(seen).tolist() if i not in taken]
            every = [*own, *((i, i) for i in rare)]
            chance = np.array([shares[low : high + 1].sum() for low, high in every])
            chance = chance.clip(LEAST_CHANCE, 1 - LEAST_CHANCE)
            variation = chance * (1 - chance)
            # Every column starts with the same share, however many conditions it has.
            weight = 1 / self.width / max(variation.sum(), 0.1 if trends else 0.5)
            weight /= self._peers[column]
            variances = (STEPS * weight * variation).tolist()
            for (low, high), p, variance in zip(own, chance.tolist(), variances, strict=False):
                met = math.log1p(seen[low : high + 1].sum()) / 2
                details = [math.log(p / (1 - p)) / 2, met, math.log(len(counts)) / 4]
                kind = Kind.BLANK if low < FIRST_VALUE else Kind.CATEGORY
                if trends and low >= FIRST_VALUE:
                    kind = Kind.THRESHOLD
                    details += _shape_at(low, high, shares, *trends)
                self._terms.append((kind, column, 1, variance, details))
            if rare:
                details = [math.log(len(rare)) / 4, math.log(seen[rare].mean())]
                variance = sum(variances[len(own) :])
                self._terms.append((Kind.RARE_CATEGORIES, column, len(rare), variance, details))
            ranges += [(column, *bounds) for bounds in every]
            chances += chance.tolist()
            weights += [weight] * len(every)
            is_condition += [True] * len(own) + [False] * len(rare)
        weight_of, are_conditions = torch.tensor(weights).float(), torch.tensor(is_condition).bool()
        # How fast similarity falls when two rows differ on a condition.
        self.rates = weight_of[are_conditions]
        bounds, scales = torch.tensor(ranges).long().view(-1, 3), (STEPS * weight_of).sqrt()
        return bounds, torch.tensor(chances).float(), scales, are_conditions

    def _add_bands(self, column: int, variances: list[float], share: float) -> None:
        """Add a term for each band of a column's principal directions."""
        edges = sorted({*(edge for edge in BANDS if edge < len(variances)), len(variances)})
        for first, last in pairwise(edges):
            band = sum(variances[first:last])
            details = math.log(last) / 2, _log(band) / 3, _log(sum(variances)), _log(variances[0])
            self._terms.append((Kind.EMBEDDING, column, last - first, share * band, details))

    def design(self, rows: Rows) -> Design:
        return self.map(rows.tokens, torch.tensor(rows.ids))

    @property
    def part_sizes(self) -> list[int]:
        """How many features are embeddings, trends and steps."""
        tokens, _, directions = self.map.projection.shape
        return [tokens * directions, len(self.map.trend_at), len(self.map.ranges)]

    def fold(self, weights: Tensor) -> Weights:
        """Convert (features, outputs) weights into the tensors that a `FittedProcess` stores.

        Those are a weight on the raw embeddings, a bias, and a value per id of each column.
        """
        own, (of_tokens, slopes, steps) = self.map, weights.split(self.part_sizes)
        steps = steps * own.step_scales.unsqueeze(1)
        raw = own.projection @ of_tokens.unflatten(0, (len(own.projection), -1))
        bias = -torch.einsum("ts,tso->o", own.token_mean, raw) - own.chances @ steps
        weight = raw.unflatten(1, (self.members, -1)).transpose(0, 1).flatten(0, 2)
        per_id = [torch.zeros(size, len(bias)) for size in self.sizes]
        for column, start, slope in zip(own.trend_at, own.trend_starts, slopes, strict=True):
            per_id[column] += own.trend_values[start : start + self.sizes[column]].outer(slope)
        for (column, low, high), step in zip(own.ranges.tolist(), steps, strict=True):
            per_id[column][low : high + 1] += step
        return {"weight": weight, "bias": bias, "per_id": torch.cat(per_id)}


def embedded(encoders: Encoders, ids: np.ndarray) -> Rows:
    return Rows(ids, by_token(encoders, torch.from_numpy(in_batches(encoders, ids))))


def surprise_weights(backbone: Pretrained) -> Tensor:
    """Return (tokens, size) weights that give RTD's log odds of each cell; zeros without RTD."""
    encoders = backbone.encoders
    weights = torch.zeros(len(encoders.token_at), len(encoders.members), encoders.settings.width)
    if "rtd.weight" in backbone.objectives:
        weights[:, list(encoders.members).index("rtd")] = backbone.objectives["rtd.weight"]
    return weights.flatten(1)


def summaries_of(backbone: Pretrained) -> dict[str, Output]:
    outputs = relations.outputs if (relations := backbone.vocabulary.relations) else {}
    return {name: output for name, output in outputs.items() if output.kind != "cell"}


def basis_for(backbone: Pretrained, labeled: Rows, hints: Sequence[Hint] = ()) -> Basis:
    token_at, members = backbone.encoders.token_at.tolist(), len(backbone.encoders.members)
    features, surprise = backbone.vocabulary.features, surprise_weights(backbone)
    return Basis(features, labeled, token_at, members, surprise, summaries_of(backbone), hints)


# What the head makes of each column kind


def trends_of(feature: Feature, with_values: bool = False) -> list[np.ndarray]:
    """Return arrays of a number per id that a label may rise or fall with.

    A number has its normal scores, and `with_values` its standardised values too. Any kind that is
    not a `Numeric` has none, and is treated as categories.
    """
    if isinstance(feature, Text):  # the strongest direction has a spread of about a sixth
        return [6 * feature.spread * _standard_values(feature)]
    if not isinstance(feature, Numeric):
        return []
    return [feature.normal_scores, *([_standard_values(feature)] if with_values else [])]


def _source(summary: Output | None) -> Source:
    if summary is None:
        return Source.OWN
    if summary.kind == "mix":
        return Source.MIX
    return Source.VALUES if "." in summary.group else Source.TIMES


def _standard_values(feature: Numeric) -> np.ndarray:
    """Return, per id, the middle of its level, in standard deviations from the mean."""
    values = np.zeros(len(feature.id_counts), dtype=np.float32)
    if isinstance(feature, Text):  # its levels are even steps of standard deviations
        values[FIRST_VALUE:] = (np.arange(LEVELS) - (LEVELS - 1) / 2) * 2 * REACH / (LEVELS - 2)
    elif feature.cuts:
        cuts = np.array(feature.cuts) / (np.abs(feature.cuts).max() or 1)
        gaps = np.diff(cuts) if len(cuts) > 1 else np.ones(1)
        edges = np.concatenate([cuts[:1] - gaps[0], cuts, cuts[-1:] + gaps[-1]])
        middles = (edges[1:] + edges[:-1]) / 2
        middles -= np.average(middles, weights=feature.counts)
        spread = np.sqrt(np.average(middles**2, weights=feature.counts))
        values[FIRST_VALUE:] = (middles / (spread or 1)).clip(-MOST_DEVIATIONS, MOST_DEVIATIONS)
    return values


def _conditions(feature: Feature, seen: np.ndarray) -> list[tuple[int, int]]:
    """Return the ranges of ids, ends included, at which a label may step.

    `seen` counts the labeled rows of each id. Categories give their commonest ids, one at a time.
    A number gives its missing cells, and the rarer side of each threshold.
    """
    if isinstance(feature, Ignored) or (isinstance(feature, Text) and feature.rank):
        return []
    if not isinstance(feature, Numeric):
        commonest = np.argsort(-seen, kind="stable")[:MOST_CONDITIONS].tolist()
        return [(each, each) for each in commonest if seen[each]]
    ranges, counts = [(MISSING, MISSING)] if seen[MISSING] else [], np.array(feature.counts)
    if isinstance(feature, Text) or len(counts) < 2:
        return ranges
    below = counts.cumsum()[:-1] / counts.sum()
    # Half by rows and half by levels, so that a mostly zero column has thresholds in its tail.
    ranks = (below + np.arange(1, len(counts)) / len(counts)) / 2
    wanted = (np.arange(THRESHOLDS) + 0.5) / THRESHOLDS
    for level in np.unique(np.abs(ranks - wanted[:, None]).argmin(axis=1)).tolist():
        last = FIRST_VALUE + level
        ranges.append((FIRST_VALUE, last) if below[level] <= 0.5 else (last + 1, len(seen) - 1))
    return ranges


# Statistics that describe terms


def _log(value: float) -> float:
    return math.log(value + 1e-4)


def _principal_directions(centred: Tensor, members: int) -> tuple[Tensor, Tensor]:
    """Return (tokens, size, directions) maps, strongest first, and the variance along each.

    They whiten a little, so that a token's few strong directions do not drown the others. A token's
    variances sum to 1, on average.
    """
    rows, tokens, size = centred.shape
    per_member = centred.view(rows, tokens, members, -1).square().mean(dim=(0, 1, 3))
    even = per_member.clamp(min=1e-8).rsqrt().repeat_interleave(size // members)
    scaled = (centred * even).transpose(0, 1)
    variances, directions = torch.linalg.eigh((scaled.mT @ scaled / rows).double())
    variances = variances.flip(1)[:, : BANDS[-1]].clamp(min=0)
    # A direction in which no labeled row varies is arbitrary.
    factors = (variances + SHRINKAGE) ** -WHITENING * (variances > 1e-4)
    factors /= (variances * factors).sum(dim=1).mean().clamp(min=1e-6)
    maps = directions.flip(2)[:, :, : BANDS[-1]] * factors.sqrt().unsqueeze(1)
    return even.unsqueeze(1) * maps.float(), (variances * factors).float()


def _rarity(counts: np.ndarray) -> np.ndarray:
    """Return, per id, minus the log of its count, standardised. Unseen ones count as single."""
    rarity = -np.log1p(counts.astype(np.float64))
    rarity[FIRST_VALUE - 1] = rarity[FIRST_VALUE:].max() + 1
    rarity[0] = rarity[0] if counts[0] else np.average(rarity, weights=counts)
    rarity -= np.average(rarity, weights=counts)
    return (rarity / (np.sqrt(np.average(rarity**2, weights=counts)) + 0.1)).clip(-4, 4)


def _shape_at(
    low: int, high: int, shares: np.ndarray, scores: np.ndarray, values: np.ndarray
) -> list[float]:
    """Describe the unlabeled values around a threshold, as three inputs of the prior network.

    They measure the share of rows just outside the ids `low` to `high`, how sparse values are at
    the threshold, and how far the mean value in that range lies from the overall mean.
    """
    inside, outside = (high, high + 1) if low == FIRST_VALUE else (low, low - 1)
    reach = len(shares) // 100
    first = max(min(inside, outside) - reach, FIRST_VALUE)
    last = min(max(inside, outside) + reach, len(shares) - 1)
    gap = (values[last] - values[first] + 1e-3) / (scores[last] - scores[first] + 1e-3)
    own = shares[low : high + 1]
    tail = abs(own @ values[low : high + 1]) / (own.sum() + 1e-9)
    return [3 * shares[outside], math.log(gap) / 2, tail / 2]
