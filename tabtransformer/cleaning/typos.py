"""How likely a category is a misspelling of a commoner one, going by the column's spellings.

Codes such as `c12` and `c13` lie near each other by design. So nearness counts only as far as few
of the column's real values would lie as near by chance.
"""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

from tabtransformer.backbone.ids import FIRST_VALUE
from tabtransformer.features.kinds.categorical import Categorical

MOST_VALUES, COMPARED_VALUES = 2000, 300  # the commonest: that may be meant; that show the density
MOST_EDITS, EDITED_SHARE = 20, 0.4  # of a value's characters
RARER = 50  # a known value may be a typo of one that is so many times as common
LEAST_LETTERS = 3  # of such a value
WORD_TYPOS, CODE_TYPOS = 0.5, 0.1  # distinct ones that a value is expected to have
LEAST_ODDS, MOST_MEANINGS = 0.001, 8  # of one spelling
CHUNK_VALUES = 1000
_CODE = re.compile(r"\d+|(?<![^\W\d_])[^\W\d_](?![^\W\d_])")  # digits, or a letter on its own


class Spellings:
    def __init__(self, feature: Categorical) -> None:
        self.feature, self.values = feature, feature.values[:MOST_VALUES]
        self.counts = np.array(feature.counts[:MOST_VALUES])
        self.lengths = np.array([len(value) for value in self.values])
        self.shapes = set(map(_shape, feature.values))

    def _pairs(self, texts: Sequence[str], values: int) -> tuple[np.ndarray, ...]:
        """Return the near pairs' places, their edits, and whether only a code in them differs."""
        known, lengths = self.values[:values], self.lengths[:values]
        edits = cdist(
            texts, known, scorer=Levenshtein.distance, processor=_folded, score_cutoff=MOST_EDITS
        )
        most = np.minimum(np.clip(EDITED_SHARE * lengths, 1, MOST_EDITS), lengths - 1)
        ours, theirs = np.nonzero(edits <= most)
        edits = edits[ours, theirs].astype(np.int64)
        spelled = [_CODE.sub("0", text) for text in (*known, *texts)]
        _, stems = np.unique(spelled, return_inverse=True)
        return ours, theirs, edits, (stems[len(known) + ours] == stems[theirs]) & (edits > 0)

    @cached_property
    def _density(self) -> np.ndarray:
        """The share of the pairs of real values within so many edits: (words or codes, edits)."""
        count = min(len(self.values), COMPARED_VALUES)
        ours, theirs, edits, is_code = self._pairs(self.values[:count], count)
        suspects = ours[~is_code & (RARER * self.counts[ours] <= self.counts[theirs])]
        real = (ours != theirs) & ~np.isin(ours, suspects) & ~np.isin(theirs, suspects)
        found = np.zeros((2, MOST_EDITS + 1))
        np.add.at(found, (is_code[real].astype(int), edits[real]), 1 / count**2)
        return found.cumsum(axis=1)

    def _weighed(self, texts: Sequence[str]) -> pl.DataFrame:
        """Return each `text` with the values that it may stand for, by the id `meant`.

        `odds` are those of a typo, in a row that makes that value as likely as it is overall.
        """
        ours, theirs, edits, is_code = self._pairs(texts, MOST_VALUES)
        lengths = self.lengths[theirs]
        by_length = 0.08 * np.where(is_code, 0.7, 0.2) ** (lengths - 2 * edits)
        by_chance = np.maximum(by_length.clip(1e-4, 0.5), self._density[is_code.astype(int), edits])
        is_misshapen = np.array([_shape(text) not in self.shapes for text in texts], dtype=bool)
        by_chance /= np.where(is_misshapen[ours] & ~is_code, 10, 1)
        odds = np.where(is_code, CODE_TYPOS, WORD_TYPOS) / ((self.feature.distinct + 1) * by_chance)
        pairs = {"text": pl.Series(texts, dtype=pl.String).gather(ours), "odds": odds}
        pairs |= {"meant": FIRST_VALUE + theirs, "count": self.counts[theirs], "edits": edits}
        return pl.DataFrame(pairs | {"is_code": is_code, "length": lengths}).filter(
            odds > LEAST_ODDS
        )

    def of_unseen(self, texts: Sequence[str]) -> pl.DataFrame:
        """Return the likeliest meanings of distinct spellings, as `_weighed` does."""
        ranks = (pl.col("odds") * pl.col("count")).rank("ordinal", descending=True).over("text")
        starts = range(0, max(len(texts), 1), CHUNK_VALUES)
        parts = (self._weighed(texts[start : start + CHUNK_VALUES]) for start in starts)
        return pl.concat(each.filter(ranks <= MOST_MEANINGS) for each in parts)

    @cached_property
    def of_known(self) -> pl.DataFrame:
        """The typos that are common enough to have an `id`.

        One such neighbour may be a real value, as Iceland is beside Ireland. Several are not.
        """
        feature, edits, length = self.feature, pl.col("edits"), pl.col("length")
        known = pl.DataFrame(
            {"text": feature.values, "own": feature.counts}, {"text": pl.String, "own": pl.Int64}
        )
        rare = known.with_row_index("id", FIRST_VALUE).filter(
            RARER * pl.col("own") <= self.counts.max()
        )
        pairs = self.of_unseen(rare["text"].head(CHUNK_VALUES).to_list()).join(rare, on="text")
        pairs = pairs.filter(
            RARER * pl.col("own") <= pl.col("count"),
            length >= LEAST_LETTERS,
            edits <= (length // 10).clip(1),
            ~pl.col("is_code"),
        )
        return pairs.filter((edits == 0) | (pl.len().over("meant") > 1)).sort("id", "meant")


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def _shape(text: str) -> str:
    """Return `a-0` for `ami-4`."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", text))
