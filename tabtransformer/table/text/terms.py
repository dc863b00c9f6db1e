"""The default embedding: TF-IDF of words, pairs and spellings, in its principal directions."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from tabtransformer.table.text.directions import packed, principal_directions, unpacked
from tabtransformer.table.text.sample import TextSample
from tabtransformer.table.text.words import grams_of, hash_of, is_pair, terms_of

MOST_TERMS, MOST_GRAMS = 12_000, 6_000
LEAST_ROWS = 5  # that a term needs if only one distinct text has it
SPELLING_WEIGHT = 0.5  # of a word's grams together, beside the word's own 1


def _incidence(lists: Iterable[Iterable[str]]) -> tuple[sparse.csr_array, list[str]]:
    """Return a matrix with a row per list and a column per distinct item, and those items."""
    places: dict[str, int] = {}
    indices, ends = [], [0]
    for items in lists:
        indices += [places.setdefault(item, len(places)) for item in items]
        ends.append(len(indices))
    shape = len(ends) - 1, len(places)
    return sparse.csr_array((np.ones(len(indices)), indices, ends), shape), list(places)


def _commonest(counts: Iterable[tuple[str, float]], most: int) -> list[str]:
    return [term for term, _ in sorted(counts, key=lambda pair: (-pair[1], pair[0]))[:most]]


@dataclass(frozen=True)
class TermEmbedder:
    """A text's vector is the sum of its terms', each times its weight, over the weights' length.

    A word that is no term has the vectors of its grams, and the weight `unseen`.
    """

    terms: list[str]  # words, pairs and grams
    weights: list[float]  # the inverse document frequency of each but the grams, which come last
    unseen: float
    vectors: str  # packed, a row per term
    hashed: bool = False  # `terms` holds their hashes

    @classmethod
    def fit(cls, sample: TextSample) -> Self:
        present, found = _incidence(map(terms_of, sample.texts))
        rows = sample.kept["count"].to_numpy()
        importance = 1 + np.log(rows)
        texts, frequency = present.sum(axis=0), importance @ present
        is_common = (texts > 1) | (rows @ present >= LEAST_ROWS)
        kept = _commonest(((found[i], frequency[i]) for i in np.flatnonzero(is_common)), MOST_TERMS)
        in_words = Counter(g for term in found if not is_pair(term) for g in set(grams_of(term)))
        in_kept = {g for term in kept if not is_pair(term) for g in grams_of(term)}
        shared = ((g, count) for g, count in in_words.items() if count > 1 or g in in_kept)
        terms = [*kept, *_commonest(shared, MOST_GRAMS)]

        total, frequency_of = importance.sum(), dict(zip(found, frequency.tolist(), strict=True))
        weights = [round(1 + math.log((1 + total) / (1 + frequency_of[t])), 2) for t in kept]
        blank = cls(terms, weights, round(1 + math.log((1 + total) / 2), 2), "")
        if not kept:
            return blank
        weighted, own = blank._weighted(present, found)
        composed = own + SPELLING_WEIGHT * blank._spellings(found)
        directions = principal_directions(
            lambda basis: weighted @ (composed @ basis),
            lambda scores: composed.T @ (weighted.T @ scores),
            importance,
        )
        vectors = SPELLING_WEIGHT * directions
        vectors[: len(kept)] = directions[: len(kept)] + blank._spellings(kept) @ vectors
        return cls(terms, weights, blank.unseen, packed(vectors))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {term: place for place, term in enumerate(self.terms)}

    def _place(self, term: str) -> int:
        """Return -1 for what is no term."""
        return self._places.get(hash_of(term) if self.hashed else term, -1)

    def _spellings(self, found: Sequence[str]) -> sparse.csr_array:
        """Return (found, terms): each word's known grams, which together have one length."""
        values, indices, ends = [], [], [0]
        for term in found:
            grams = [] if is_pair(term) else grams_of(term)
            known = [place for place in map(self._place, grams) if place >= 0]
            indices += known
            values += [1 / math.sqrt(len(grams)) for _ in known]
            ends.append(len(indices))
        return sparse.csr_array((np.array(values), indices, ends), (len(found), len(self.terms)))

    @cached_property
    def _vectors(self) -> np.ndarray:
        return unpacked(self.vectors, len(self.terms))

    def _weighted(
        self, present: sparse.csr_array, found: list[str]
    ) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return (texts, found) TF-IDF, and the (found, terms) place of each that is a term."""
        places = np.array(list(map(self._place, found)), dtype=np.int64)
        others = np.where([is_pair(term) for term in found], 0.0, self.unseen)
        weights = np.where(places < 0, others, np.array([*self.weights, 0.0])[places])
        lengths = np.sqrt(present @ weights**2).clip(min=1e-9)
        known = np.flatnonzero(places >= 0)
        own = sparse.csr_array(
            (np.ones(len(known)), (known, places[known])), (len(found), len(self.terms))
        )
        return sparse.csr_array(present * weights / lengths[:, None]), own

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Return (texts, directions)."""
        present, found = _incidence(
            [term for term in terms_of(text) if not is_pair(term) or self._place(term) >= 0]
            for text in texts
        )
        weighted, own = self._weighted(present, found)
        unseen = [term if self._place(term) < 0 else " " for term in found]  # a pair has no grams
        return weighted @ ((own + self._spellings(unseen)) @ self._vectors)

    def stored(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("terms", "weights", "unseen", "vectors")}

    def stored_as_hashes(self) -> dict[str, Any]:
        terms = self.terms if self.hashed else list(map(hash_of, self.terms))
        return self.stored() | {"terms": terms, "hashed": True}
