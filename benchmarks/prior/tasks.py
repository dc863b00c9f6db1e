"""Random tasks: some rows and columns of a table, with several labels for them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from benchmarks.accuracy.splits import RULES, Split
from benchmarks.prior.labels import LabelMaker
from tabtransformer.features.encoding import frame_ids
from tabtransformer.heads.gp.basis import Basis, Rows, surprise_weights
from tabtransformer.heads.gp.posterior import orientation
from tabtransformer.heads.gp.process import Design
from tabtransformer.scoring.backbone import Backbone

TABLE_ROWS, QUERY_ROWS = 30_000, 256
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


@dataclass(frozen=True)
class Tasks:
    basis: Basis
    labeled: Design
    query: Design
    targets: Tensor  # (tasks, labeled rows)
    answers: Tensor  # (tasks, query rows): a sign's expected value, or a standardised value
    weights: Tensor  # (tasks,), which sum to 1
    signs: bool


def _label(
    maker: LabelMaker, own: np.ndarray | None, shown: np.ndarray, first: bool, signs: bool
) -> np.ndarray:
    """Return each row's chance, or its value. `own` is the table's real label."""
    random = maker.random
    hidden = np.setdiff1d(np.arange(len(maker.features)), shown)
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
    among = shown if random.random() < 0.5 else np.arange(len(maker.features))
    score = {3: maker.tree, 4: maker.network}.get(way, maker.effects)(among)
    return maker.chances(score, rate) if signs else maker.values(score)


@torch.no_grad()
def _embedded(backbone: Backbone, ids: np.ndarray, shown: np.ndarray) -> Rows:
    """The encoders see only the shown columns."""
    cells = torch.tensor(ids).long()
    members = backbone.encoders.each()
    tokens = [member.contextualise(member.embedding(cells)[:, shown]) for member in members]
    return Rows(ids[:, shown], torch.cat(tokens, dim=2))


def draw_tasks(
    source: Source, rows: int, count: int, signs: bool, random: np.random.Generator
) -> Tasks | None:
    """Return up to `count` tasks on `rows` labeled rows; None if no label had both classes."""
    backbone = source.untrained if random.random() < 0.06 else source.backbone
    features = backbone.vocabulary.features
    kept = 1.0 if random.random() < 0.25 else random.uniform(0.6, 0.95) ** random.choice([1, 1, 4])
    most = 150 if rows < 120 and random.random() < 0.3 else 32
    shown = np.sort(
        random.permutation(len(features))[: np.clip(round(kept * len(features)), 1, most)]
    )
    chosen = random.choice(
        len(source.ids), rows + QUERY_ROWS, replace=rows + QUERY_ROWS > len(source.ids)
    )
    ids, own = source.ids[chosen], None if source.labels is None else source.labels[chosen]

    maker, targets, answers, weights = LabelMaker(features, ids, random), [], [], []
    for attempt in range(3 * count):
        first = attempt == 0 and random.random() < 0.25 * count
        label = _label(maker, own, shown, first, signs)
        if signs:
            drawn = 2.0 * (random.random(rows) < label[:rows]) - 1
            label, usable = 2 * label - 1, abs(drawn.sum()) <= rows - 2 * random.integers(1, 3)
            usable &= 0.01 < (label[rows:].mean() + 1) / 2 < 0.99
        else:
            usable = label[:rows].std() > 0.1 * label.std() > 0
            label = (label - label[:rows].mean()) / (label[:rows].std() + 1e-9)
            drawn = label[:rows]
        if usable:
            targets.append(drawn)
            answers.append(label[rows:])
            weights.append(max(count / 3, 1) if first and own is not None and signs else 1)
        if len(targets) == count:
            break
    if not targets:
        return None

    embedded = _embedded(backbone, ids, shown)
    basis = Basis(
        [features[at] for at in shown],
        embedded[:rows],
        range(len(shown)),
        len(backbone.encoders.members),
        surprise_weights(backbone)[shown],
    )
    known, asked = (torch.tensor(np.array(each)).float() for each in (targets, answers))
    flip = orientation(known)
    designs = basis.design(embedded[:rows]), basis.design(embedded[rows:])
    shares = torch.tensor(weights) / sum(weights)
    return Tasks(basis, *designs, known * flip, asked * flip, shares, signs)
