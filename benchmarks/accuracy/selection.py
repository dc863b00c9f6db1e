"""Labels that are chosen in rounds, by `select`'s method or by the margin."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from benchmarks.accuracy.draws import Draw, encoded, target_of
from benchmarks.accuracy.splits import Split
from tabtransformer.backbone.ids import row_hashes
from tabtransformer.finetuning.selector import Selector
from tabtransformer.finetuning.shortlist import Shortlist, first_distinct, size_for
from tabtransformer.heads.gp.basis import Rows, embedded
from tabtransformer.labels.hints import Hint, hints_of
from tabtransformer.labels.target import Examples
from tabtransformer.scoring.backbone import Backbone

ROUNDS = (20, 30, 40, 50, 75, 100, 150, 200)
POOL_ROWS = 4000
RARITY, RARE_POSITIVES = 500, 20
PLAIN_DRAWS = 8  # per seed


@lru_cache(maxsize=1)
def _pool(split: Split, backbone: Backbone) -> tuple[Rows, np.ndarray]:
    ids, labels = encoded(split, backbone, "train").take(slice(POOL_ROWS))
    return embedded(backbone.encoders, ids), labels


def next_round(
    backbone: Backbone,
    pool: Rows,
    labels: np.ndarray,
    chosen: list[int],
    count: int,
    random: np.random.RandomState,
    by_margin: bool = False,
    hints: Sequence[Hint] = (),
) -> list[int]:
    """Do what `select_rows` does, on a pool that is embedded already."""
    selector = Selector.of(backbone, Examples(pool.ids[chosen], labels[chosen]), 0, hints)
    hashes = row_hashes(pool.ids)
    left = np.flatnonzero(~np.isin(hashes, hashes[chosen]))
    if by_margin and selector.scores_rows:
        margins = np.abs(selector.scores(pool[left])).min(axis=0)
        return first_distinct(left[margins.argsort()], hashes, count).tolist()
    interest = selector.interest(pool.ids[left])
    shortlist = Shortlist.of(size_for(count), left, pool.ids[left], interest, random)
    picked = selector.pick(shortlist, pool[shortlist.positions], count)
    return shortlist.positions[picked].tolist()


@lru_cache(maxsize=64)
def _chosen(split: Split, backbone: Backbone, seed: int, by_margin: bool, end: int) -> list[int]:
    """Both ways have the same first round."""
    done = max((each for each in ROUNDS if each < end), default=0)
    earlier = _chosen(split, backbone, seed, by_margin and done > ROUNDS[0], done) if done else []
    random = np.random.RandomState([seed, end])
    return earlier + next_round(
        backbone, *_pool(split, backbone), earlier, end - done, random, by_margin
    )


@lru_cache(maxsize=1)
def _by_class(split: Split, backbone: Backbone) -> tuple[Rows, np.ndarray]:
    """Return the negatives of a thinned pool, and then positives for many such pools."""
    ids, labels = encoded(split, backbone, "train")
    negatives = np.flatnonzero(labels == 0)[: RARE_POSITIVES * (RARITY - 1)]
    rows = np.concatenate([negatives, np.flatnonzero(labels)[: 25 * RARE_POSITIVES]])
    return embedded(backbone.encoders, ids[rows]), labels[rows]


def rare_positives(draw: Draw, backbone: Backbone, are_hinted: bool) -> dict[str, float]:
    """Count the positives among the chosen labels, with 1 in RARITY and none known at first."""
    rows, labels = _by_class(draw.split, backbone)
    random = np.random.RandomState(draw.number)
    positives = random.choice(np.flatnonzero(labels), RARE_POSITIVES, replace=False)
    kept = random.permutation(np.append(np.flatnonzero(labels == 0), positives))
    pool, labels, given = rows[kept], labels[kept], draw.split.hints if are_hinted else None
    hints = hints_of(given, backbone.vocabulary, target_of(draw.split))
    chosen: list[int] = []
    for end in ROUNDS:
        count = end - len(chosen)
        chosen += next_round(backbone, pool, labels, chosen, count, random, hints=hints)
    return {"found": float(labels[chosen].sum()), "by_chance": len(chosen) * labels.mean()}


@dataclass(frozen=True)
class ChosenDraw(Draw):
    rows: tuple[int, ...] = ()

    @property
    def train(self) -> pl.DataFrame:
        return self.split.rows("train")[list(self.rows)]


def chosen_draw(draw: Draw, backbone: Backbone, by_margin: bool) -> Draw:
    rows = _chosen(draw.split, backbone, draw.number, by_margin, int(draw.budget))
    return ChosenDraw(draw.split, draw.budget, draw.number, draw.scored, tuple(rows))


def plain_draws(draw: Draw, backbone: Backbone) -> dict[str, float]:
    """Score random labels from the same pool. Unlike the protocol's, they may lack a class."""
    random, scores = np.random.RandomState(draw.number), []
    pool = min(POOL_ROWS, len(draw.split.rows("train")))
    for _ in range(PLAIN_DRAWS):
        rows = tuple(random.choice(pool, int(draw.budget), replace=False).tolist())
        own = ChosenDraw(draw.split, draw.budget, draw.number, draw.scored, rows)
        scores.append(own.estimator(backbone)["auc"])
    return {"auc": float(np.mean(scores))}
