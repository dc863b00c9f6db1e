"""Labels that are chosen in rounds, by `select`'s method or by the margin."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from benchmarks.accuracy.draws import Draw, encoded
from benchmarks.accuracy.splits import Split
from tabtransformer.backbone.ids import row_hashes
from tabtransformer.finetuning.selector import Selector
from tabtransformer.finetuning.shortlist import Shortlist, first_distinct, size_for
from tabtransformer.heads.gp.basis import Rows, embedded
from tabtransformer.labels.hints import Hint
from tabtransformer.labels.target import Examples
from tabtransformer.scoring.backbone import Backbone

ROUNDS = (20, 30, 40, 50, 75, 100, 150, 200)
POOL_ROWS = 4000
RARITY, RARE_POSITIVES = 500, 20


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
    interest = selector.interest_in(pool.ids, pool)[left]
    if by_margin and selector.scores_rows:
        return first_distinct(left[(-interest).argsort()], hashes, count).tolist()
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
def _thinned_pool(split: Split, backbone: Backbone) -> tuple[Rows, np.ndarray]:
    """Return the negatives first, then the positives."""
    ids, labels = encoded(split, backbone, "train")
    negatives = np.flatnonzero(labels == 0)[: RARE_POSITIVES * (RARITY - 1)]
    rows = np.concatenate([negatives, np.flatnonzero(labels)[:RARE_POSITIVES]])
    return embedded(backbone.encoders, ids[rows]), labels[rows]


def rare_positives(draw: Draw, backbone: Backbone) -> dict[str, float]:
    """Count the positives that are found beyond the two in a first round, with 1 in RARITY."""
    pool, labels = _thinned_pool(draw.split, backbone)
    random = np.random.RandomState(draw.number)
    sides = zip((0, 1), (ROUNDS[0] - 2, 2), strict=True)
    chosen = [
        i for c, n in sides for i in random.choice(np.flatnonzero(labels == c), n, replace=False)
    ]
    by_chance = (ROUNDS[-1] - len(chosen)) * (RARE_POSITIVES - 2) / (len(labels) - len(chosen))
    for end in ROUNDS[1:]:
        chosen += next_round(backbone, pool, labels, chosen, end - len(chosen), random)
    return {"found": float(labels[chosen].sum() - 2), "by_chance": by_chance}


@dataclass(frozen=True)
class ChosenDraw(Draw):
    rows: tuple[int, ...] = ()

    @property
    def train(self) -> pl.DataFrame:
        return self.split.rows("train")[list(self.rows)]


def chosen_draw(draw: Draw, backbone: Backbone, by_margin: bool) -> Draw:
    rows = _chosen(draw.split, backbone, draw.number, by_margin, int(draw.budget))
    return ChosenDraw(draw.split, draw.budget, draw.number, draw.scored, tuple(rows))
