"""How likely a category is a misspelling of a commoner one, going by the column's spellings.

Codes such as `c12` and `c13` lie near each other by design. So nearness counts only as far as few
of the column's real values would lie as near by chance.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

from tabtransformer.backbone.ids import FIRST_VALUE
from tabtransformer.features.kinds.categorical import Categorical

MOST_VALUES, COMPARED_VALUES = 2000, 300  # the commonest: that may be meant; that show the density
MOST_EDITS, EDITED_SHARE = 20, 0.4  # of a value's characters
RARER = 50  # a known value may be a typo of one that is so many times as common
LEAST_LETTERS = 3  # of such a value
WORD_TYPOS, CODE_TYPOS = 0.5, 0.1  # distinct ones that a value is expected to have
CHUNK_VALUES = 1000
_CODE = re.compile(r"\d+|(?<![^\W\d_])[^\W\d_](?![^\W\d_])")  # digits, or a letter on its own


class Neighbours(NamedTuple):
    """Pairs of a spelling and a known value that it may stand for."""

    spellings: np.ndarray  # places among those asked about, rising
    meant: np.ndarray  # ids
    odds: np.ndarray  # of a typo, in a row that makes that value as likely as it is overall


class Spellings:
    def __init__(self, feature: Categorical) -> None:
        self.feature, self.values = feature, feature.values[:MOST_VALUES]
        self.counts = np.array(feature.counts[:MOST_VALUES])
        self.lengths = np.array([len(value) for value in self.values])
        self.shapes = set(map(_shape, feature.values))

    def _pairs(self, texts: Sequence[str], values: int) -> tuple[np.ndarray, ...]:
        """Return the near pairs' places, their edits, and whether only a code in them differs."""
        known, found = self.values[:values], []
        most = np.clip(EDITED_SHARE * self.lengths[:values], 1, MOST_EDITS)
        for start in range(0, max(len(texts), 1), CHUNK_VALUES):
            edits = cdist(
                texts[start : start + CHUNK_VALUES],
                known,
                scorer=Levenshtein.distance,
                processor=_folded,
                score_cutoff=MOST_EDITS,
            )
            ours, theirs = np.nonzero((edits <= most) & (edits < self.lengths[:values]))
            found.append(np.c_[start + ours, theirs, edits[ours, theirs]])
        ours, theirs, edits = np.concatenate(found).astype(np.int64).T
        stems = np.unique([_CODE.sub("0", text) for text in (*known, *texts)], return_inverse=True)[
            1
        ]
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

    def neighbours(self, texts: Sequence[str], ids: np.ndarray) -> Neighbours:
        """Return the values that distinct spellings, with these ids, may be typos of."""
        ours, theirs, edits, is_code = self._pairs(texts, MOST_VALUES)
        lengths, counts = self.lengths[theirs], self.feature.id_counts[ids[ours]]
        by_length = 0.08 * np.where(is_code, 0.7, 0.2) ** (lengths - 2 * edits)
        by_chance = np.maximum(by_length.clip(1e-4, 0.5), self._density[is_code.astype(int), edits])
        is_misshapen = np.array([_shape(text) not in self.shapes for text in texts], dtype=bool)
        by_chance /= np.where(is_misshapen[ours] & ~is_code, 10, 1)
        is_rarer = (RARER * counts <= self.counts[theirs]) & (lengths >= LEAST_LETTERS)
        is_rarer &= (edits <= np.maximum(lengths // 10, 1)) & ~is_code
        kept = (ids[ours] < FIRST_VALUE) | is_rarer
        odds = np.where(is_code, CODE_TYPOS, WORD_TYPOS) / ((self.feature.distinct + 1) * by_chance)
        return Neighbours(ours[kept], FIRST_VALUE + theirs[kept], odds[kept])


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def _shape(text: str) -> str:
    """Return `a-0` for `ami-4`."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", text))
