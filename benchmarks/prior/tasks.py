"""Random tasks: some rows and columns of a table, with several labels for them."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from benchmarks.accuracy.splits import RULES, Split
from benchmarks.events.sets import EventSet
from benchmarks.events.studies import Product, prepared
from benchmarks.prior.expert import chosen_rows, given_hints, possible_hints
from benchmarks.prior.labels import LabelMaker
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.kinds.text import Text
from tabtransformer.heads.gp.basis import Basis, Rows, summaries_of, surprise_weights
from tabtransformer.heads.gp.posterior import orientation
from tabtransformer.heads.gp.process import Design
from tabtransformer.scoring.backbone import Backbone

TABLE_ROWS, QUERY_ROWS = 30_000, 256
EXPERT_ROWS = 500  # on which hints rest
POOL = 6  # where labels are chosen, the rows to choose from are so many times as many
STRONG_DIRECTIONS = 4  # of a text or a mix, those that a made-up label may follow
# The shares of made-up labels that are a hidden column, rules, effects, a tree and a network.
WAYS, WAYS_IF_INDEPENDENT = (0.32, 0.22, 0.3, 0.08, 0.08), (0, 0.65, 0.2, 0.08, 0.07)


@dataclass(frozen=True)
class Source:
    """A table's training rows. Its validation and test rows are never read."""

    backbone: Backbone
    untrained: Backbone
    ids: np.ndarray
    labels: np.ndarray | None

    @classmethod
    def of(cls, split: Split, backbone: Backbone) -> Self:
        rows = split.rows("train").head(TABLE_ROWS)
        labels = rows[split.spec["label"]]
        labels = labels if split.spec["task"] == "regression" else labels.rank("dense") - 1
        own = None if split.table.startswith(RULES) else labels.to_numpy()
        if own is not None and split.spec["task"] == "regression":
            own = own.astype(float)
        return cls(backbone, backbone.untrained(0), frame_ids(rows, backbone.vocabulary), own)

    @classmethod
    def of_events(cls, events: EventSet, work: Path) -> Self:
        backbone, ids = prepared(Product(), events, work)
        labels, rows = events.labels(events.spec.labels[0]), events.unlabeled(TABLE_ROWS)
        rows = rows[labels[rows] >= 0]
        return cls(backbone, backbone.untrained(0), ids[rows], labels[rows])


@dataclass(frozen=True)
class Tasks:
    basis: Basis
    labeled: Design
    query: Design
    targets: Tensor  # (tasks, labeled rows)
    answers: Tensor  # (tasks, query rows): a sign's expected value, or a standardised value
    weights: Tensor  # (tasks,), which sum to 1
    directions: Tensor  # (tasks, hints)
    signs: bool


def _label(
    maker: LabelMaker, own: np.ndarray | None, shown: np.ndarray, first: bool, signs: bool
) -> np.ndarray:
    """Return each row's chance, or its value. `own` is the table's real label."""
    random = maker.random
    ranks = [each.rank if isinstance(each, Text) else 0 for each in maker.features]
    causes = np.flatnonzero(np.array(ranks) < STRONG_DIRECTIONS)
    hidden, shown = np.setdiff1d(causes, shown), np.intersect1d(causes, shown)
    rate = float(np.exp(random.uniform(np.log(0.05), np.log(0.55))))
    if own is not None and first:
        if own.dtype.kind == "f":
            return 1.0 * (own > np.quantile(own, 1 - rate)) if signs else own
        if signs:
            return 1.0 * (own == random.choice(np.unique(own)))
    way = random.choice(5, p=WAYS_IF_INDEPENDENT if own is None else WAYS)
    if way == 0 and len(hidden):
        at = random.choice(hidden)
        if not signs:
            return maker.column(at) + 0.05 * random.standard_normal(len(maker.ids))
        return maker.blurred(1.0 * maker.condition(at, rate))
    if way == 1 and signs:
        return maker.rules(shown, rate)
    # A hidden cause makes the label follow what the shown columns have in common.
    among = shown if random.random() < 0.5 else causes
    score = {3: maker.tree, 4: maker.network}.get(way, maker.effects)(among)
    return maker.chances(score, rate) if signs else maker.values(score)


def _shown(backbone: Backbone, rows: int, random: np.random.Generator) -> np.ndarray:
    """Return the places of some columns' features. One of them at least is a token."""
    features = backbone.vocabulary.features
    names = [each.column if isinstance(each, Text) else each.name for each in features]
    columns = np.unique(names, return_inverse=True)[1]
    kept = 1.0 if random.random() < 0.25 else random.uniform(0.6, 0.95) ** random.choice([1, 1, 4])
    most = 150 if rows < 120 and random.random() < 0.3 else 32
    count = np.clip(round(kept * (columns.max() + 1)), 1, most)
    token = columns[random.choice(backbone.encoders.token_at.numpy())]
    others = random.permutation(np.setdiff1d(columns, token))[: count - 1]
    return np.flatnonzero(np.isin(columns, [token, *others]))


@torch.no_grad()
def _embedded(backbone: Backbone, ids: np.ndarray, shown: np.ndarray, tokens: np.ndarray) -> Rows:
    """The encoders see only the shown columns' tokens."""
    cells = backbone.encoders.token_ids(torch.tensor(ids).long())
    members = [copy.copy(member) for member in backbone.encoders.each()]
    for member in members:  # a wide table's groups are made for all its tokens
        member.settings = replace(member.settings, attention="full")
    each = [member.contextualise(member.embedding(cells)[:, tokens]) for member in members]
    return Rows(ids[:, shown], torch.cat(each, dim=2))


def draw_tasks(
    source: Source,
    rows: int,
    count: int,
    signs: bool,
    random: np.random.Generator,
    are_hinted: bool = False,
    are_chosen: bool = False,
) -> Tasks | None:
    """Return up to `count` tasks on `rows` labeled rows; None if no label had both classes."""
    backbone = source.untrained if random.random() < 0.06 else source.backbone
    features, shown = backbone.vocabulary.features, _shown(backbone, rows, random)
    token_at = backbone.encoders.token_at.numpy()
    tokens = np.flatnonzero(np.isin(token_at, shown))
    pool = POOL * rows if are_chosen else rows
    query, seen = slice(pool, pool + QUERY_ROWS), slice(pool + QUERY_ROWS, None)
    size = query.stop + EXPERT_ROWS * are_hinted
    drawn = np.resize(random.permutation(len(source.ids)), size)
    ids, own = source.ids[drawn], None if source.labels is None else source.labels[drawn]

    maker, targets, labels, weights = LabelMaker(features, ids, random), [], [], []
    for attempt in range(3 * count):
        first = attempt == 0 and random.random() < 0.25 * count
        label = _label(maker, own, shown, first, signs)
        if signs:
            given = 2.0 * (random.random(pool) < label[:pool]) - 1
            label, usable = 2 * label - 1, abs(given.sum()) <= pool - 2 * random.integers(1, 3)
            usable &= 0.01 < (label[query].mean() + 1) / 2 < 0.99
        else:
            usable = label[:pool].std() > 0.1 * label.std() > 0
            label = (label - label[:pool].mean()) / (label[:pool].std() + 1e-9)
            given = label[:pool]
        if usable:
            targets.append(given)
            labels.append(label)
            weights.append(max(count / 3, 1) if first and own is not None and signs else 1)
        if len(targets) == count:
            break
    if not targets:
        return None

    own_features = [features[at] for at in shown]
    possible = possible_hints(own_features) if are_hinted else []
    each = [given_hints(possible, ids[seen, shown], y[seen], random) for y in labels if possible]
    owners = torch.tensor([task for task, hints in enumerate(each) for _ in hints])
    directions = (torch.arange(len(labels)).unsqueeze(1) == owners).float()
    embedded = _embedded(backbone, ids[: query.stop], shown, tokens)
    labeled, known = embedded[:pool], np.array(targets)
    basis_of = partial(
        Basis,
        own_features,
        token_at=np.searchsorted(shown, token_at[tokens]).tolist(),
        members=len(backbone.encoders.members),
        surprise=surprise_weights(backbone)[tokens],
        summaries=summaries_of(backbone),
        hints=list(chain(*each)),
    )
    if are_chosen:
        matrix = basis_of(labeled).design(labeled).features.numpy()
        chosen = chosen_rows(matrix, known, rows, random)
        labeled, known = labeled[chosen], known[:, chosen]
        if not np.ptp(known, axis=1).all():
            return None
    basis, flip = basis_of(labeled), orientation(answered := torch.tensor(known).float())
    asked = torch.tensor(np.array(labels)[:, query]).float()
    designs = basis.design(labeled), basis.design(embedded[query])
    shares = torch.tensor(weights) / sum(weights)
    return Tasks(basis, *designs, answered * flip, asked * flip, shares, directions * flip, signs)
